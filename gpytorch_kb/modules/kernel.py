"""A GPyTorch kernel conditioned on known boundaries."""

from __future__ import annotations

import copy
import uuid
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel, ProductKernel
from linear_operator.operators import LinearOperator
from torch import Tensor, nn

from gpytorch_kb.algebra.conditioned import ConditionedKernel, site_locations
from gpytorch_kb.algebra.deferred import LARGEST_EAGER, DeferredCovariance
from gpytorch_kb.algebra.posterior import VARIANCE_FLOOR
from gpytorch_kb.algebra.rows import Segment, broadcast
from gpytorch_kb.boundaries import KnownBoundary, resolve_boundaries
from gpytorch_kb.boundaries.layout import NO_BOUNDARIES, Layout
from gpytorch_kb.boundaries.projected import Projector
from gpytorch_kb.modules.bases import active_columns, factors_of, leaves, total_scale, unscaled
from gpytorch_kb.modules.link import Link, Linked, Units
from gpytorch_kb.modules.matern import refuse_last_dim_is_batch


class WrapperKernel(Kernel):
    """A kernel whose parameters and batch shape are all those of `base_kernel`."""

    base_kernel: Kernel

    @property
    def is_stationary(self) -> bool:
        return False

    @property
    def batch_shape(self) -> torch.Size:
        return (
            broadcast(self._batch_shape, self.base_kernel.batch_shape)
            if self._batch_shape
            else self.base_kernel.batch_shape
        )

    @batch_shape.setter
    def batch_shape(self, shape: torch.Size) -> None:
        self._batch_shape = shape

    def _around(self, base: Kernel) -> Any:
        wrapper = copy.copy(self)
        wrapper.__dict__ = {**self.__dict__, "_modules": {"base_kernel": base}, "_buffers": dict(self._buffers)}
        wrapper._batch_shape = torch.Size()
        return wrapper

    # GPyTorch's own versions index every buffer, active_dims included, as if it were batched.
    def __getitem__(self, index: Any) -> Kernel:
        return self._around(self.expand_batch(self.batch_shape).base_kernel[index]) if self.batch_shape else self

    def expand_batch(self, *sizes: Any) -> Kernel:
        return self._around(self.base_kernel.expand_batch(*sizes))


class BoundaryAdjustedKernel(WrapperKernel, Linked):
    """A product kernel, conditioned exactly on the simulator being known on some boundaries.

    Use it with a `KnownBoundaryMean`. Its variance on a boundary is 1e-30 of the base's.

    Args:
        base_kernel: `RBFKernel`, `ProductMaternKernel`, or a product of one-column kernels, each with
            or without `ScaleKernel`.
        boundaries: In the simulator's units, with columns counted in the full input. BoTorch's
            `Normalize` and `Standardize` are allowed for automatically.
        units: Any scaling of the data that you did by hand.
        **kwargs: `active_dims` (by default the base's) and `batch_shape`.

    Example:
        >>> from gpytorch.kernels import RBFKernel
        >>> covar = BoundaryAdjustedKernel(RBFKernel(), [KnownBoundary({0: 0.0}, 1.5)])
        >>> covar(torch.tensor([[0.0, 0.3], [5.0, 0.3]]), diag=True).detach().round()
        tensor([0., 1.])
    """

    def __init__(
        self, base_kernel: Kernel, boundaries: Iterable[KnownBoundary], units: Units | None = None, **kwargs: Any
    ) -> None:
        adopted = active_columns(base_kernel) if isinstance(base_kernel, Kernel) else None
        super().__init__(
            **{"active_dims": adopted, **{key: value for key, value in kwargs.items() if value is not None}}
        )
        # A private copy, because GPyTorch clears active_dims while it evaluates a kernel.
        self.columns = active_columns(self)
        if adopted not in (None, self.columns):
            raise ValueError(f"active_dims is {self.columns} here but {adopted} on the base. Set it in one place.")
        leaves(base_kernel, self.columns or ())
        self.base_kernel, self.units, self.token = base_kernel, units, uuid.uuid4().hex
        known_width = None if self.columns else unscaled(base_kernel)[0].ard_num_dims
        self.boundaries = resolve_boundaries(boundaries, known_width)
        self.fixed_columns = {column for boundary in self.boundaries for column in boundary.fixed}
        separate = type(unscaled(base_kernel)[0]) is ProductKernel
        self.layout = Layout(self.boundaries, {column: column for column in self.fixed_columns if separate})
        self._projectors: dict[int, Projector] = {}
        self._require_covered(self.columns or self.fixed_columns)

    def _require_covered(self, columns: Iterable[int]) -> None:
        if missing := sorted(self.fixed_columns.difference(columns)):
            raise ValueError(
                f"A boundary fixes column {missing[0]}, but the kernel acts on columns {sorted(columns)}. "
                "Boundaries count columns in the full input, from 0, and may fix only active ones."
            )

    @property
    def lengthscale(self) -> Tensor:
        """The base's lengthscale, in the units that the kernel sees."""
        return unscaled(self.base_kernel)[0].lengthscale

    @lengthscale.setter
    def lengthscale(self, value: Tensor) -> None:
        unscaled(self.base_kernel)[0].lengthscale = value

    def register(self, link: Link, modules: list[Any]) -> None:
        link.kernel_tokens.add(self.token)
        for outer in modules:
            if (
                isinstance(outer, Kernel)
                and self in outer.modules()
                and active_columns(outer) not in (None, self.columns)
            ):
                raise ValueError(
                    f"A {type(outer).__name__} around the BoundaryAdjustedKernel has active_dims of its own, which "
                    "the mean would not see. Set active_dims on the BoundaryAdjustedKernel instead."
                )

    def __getitem__(self, index: Any) -> Kernel:
        indexed = super().__getitem__(index)
        transform = (self.link or Link()).transforms.get("input_transform")
        if indexed is not self and transform is not None and transform.coefficient.ndim > 2:
            # A batched transform must be indexed too, so its present coefficients become stated units.
            units: Any = (self.link or Link()).units(self.units, transform.coefficient.new_empty(transform._d))
            offset, scale = (part.expand(*self.batch_shape, -1, -1)[index] for part in units[:2])
            indexed.link, indexed.units = None, Units(offset, scale)
        return indexed

    def projector(self, dim: int) -> Projector:
        if dim not in self._projectors:
            self._projectors[dim] = Projector(self.layout, dim)
        return self._projectors[dim]

    def current_units(self, x: Tensor) -> Units | None:
        return (self.link or Link()).units(self.units, x)

    def to_model_units(self, raw: Tensor, x: Tensor) -> Tensor:
        """Raw points in the units of `x`, rounded as `x` was, so that a point on a boundary stays on it."""
        raw, units = raw.to(x), self.current_units(x)
        return (raw if units is None else (raw - units.x_offset.to(x)) / units.x_scale.to(x)).double()

    def conditioned(self, x: Tensor) -> tuple[ConditionedKernel, Tensor | None]:
        """The algebra at the current hyperparameters for full-width points like `x`, and the base's variance."""
        if self.link is not None:
            self.link.require_pair(self.token)
        dim = x.shape[-1]
        factors, scale = factors_of(self.base_kernel, self.columns or tuple(range(dim)), dim)
        self._require_covered([column for factor in factors for column in factor.columns])
        return ConditionedKernel(factors, self.layout, self.to_model_units(site_locations(self.layout, dim), x)), scale

    def widen(self, x: Tensor) -> Tensor:
        """Put the active columns back in their places in the full input."""
        if self.columns is None:
            return x
        transform = (self.link or Link()).transforms.get("input_transform")
        stated = [torch.atleast_1d(torch.as_tensor(part)).shape[-1] for part in (self.units or Units())[:2]]
        width = max(max(self.columns) + 1, getattr(transform, "_d", 0), *stated)
        return x.new_zeros(*x.shape[:-1], width).index_copy(-1, torch.tensor(self.columns, device=x.device), x)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor | LinearOperator:
        refuse_last_dim_is_batch(params)
        same = x1 is x2 or (x1.shape == x2.shape and torch.equal(x1, x2))
        wide = self.widen(x1)
        kernel, scale = self.conditioned(wide)
        first = Segment(wide.double())
        shared = x1 is x2 or (same and not (x1.requires_grad or x2.requires_grad))
        second = first if shared else Segment(self.widen(x2).double())

        def evaluate(diag: bool) -> Tensor:
            covariance = kernel.session().tile(first, second, diag)
            if same:
                covariance = floored(covariance, diag)
            return scaled(covariance, scale, diag, self.batch_shape).to(
                x1.dtype if x1.is_floating_point() else self.dtype
            )

        if same and not diag and not self.training and x1.shape[-2] > LARGEST_EAGER:
            return DeferredCovariance(evaluate(True), lambda: evaluate(False))
        return evaluate(diag)

    def prediction_strategy(
        self, train_inputs: Any, train_prior_dist: MultivariateNormal, train_labels: Tensor, likelihood: Any
    ) -> Any:
        with torch.no_grad():
            variance = train_prior_dist.lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1)
            total = likelihood(train_prior_dist, train_inputs).lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1)
            beside = variance < 1e-4 * variance.amax(-1, keepdim=True) if variance.numel() else variance.bool()
            disagrees = beside & ((train_labels - train_prior_dist.mean).square() > 25 * total)
        if disagrees.any():
            warnings.warn(
                f"Run {disagrees.nonzero()[0, -1]} is on or beside a boundary and disagrees with it, which can spoil "
                "predictions. Check the boundary, its units and that the model is trained, or give the run more noise.",
                stacklevel=2,
            )
        return super().prediction_strategy(train_inputs, train_prior_dist, train_labels, likelihood)


def floored(covariance: Tensor, diag: bool) -> Tensor:
    """The covariance of some rows with themselves, with no variance below the floor."""
    if diag:
        return covariance.clamp_min(0) + VARIANCE_FLOOR
    variance = covariance.diagonal(dim1=-2, dim2=-1)
    if variance.numel() == 0 or variance.min() > 1e16 * VARIANCE_FLOOR:
        return covariance
    return covariance.diagonal_scatter(floored(variance, True), dim1=-2, dim2=-1)


def scaled(covariance: Tensor, scale: Tensor | None, diag: bool, batch_shape: torch.Size) -> Tensor:
    events = 1 if diag else 2
    if scale is not None:
        covariance = covariance * scale[(..., *[None] * events)]
    if batch_shape:
        batch = broadcast(batch_shape, covariance.shape[:-events])
        covariance = covariance.expand(*batch, *covariance.shape[-events:])
    return covariance


def adjusted_part(kernel: nn.Module) -> BoundaryAdjustedKernel:
    """The one `BoundaryAdjustedKernel` in a kernel, which may be scaled or combined with others."""
    modules = list(kernel.modules()) if isinstance(kernel, nn.Module) else []
    found = [module for module in modules if isinstance(module, BoundaryAdjustedKernel)]
    if len(found) != 1:
        raise TypeError(
            f"Expected a kernel that holds one BoundaryAdjustedKernel, but {type(kernel).__name__} holds {len(found)}."
        )
    return found[0]


def algebra_of(kernel: Kernel, x: Tensor) -> tuple[ConditionedKernel, Tensor | None]:
    """The algebra and variance of an adjusted or a plain kernel, for full-width points like `x`."""
    inner, scales = unscaled(kernel)
    if isinstance(inner, BoundaryAdjustedKernel):
        algebra, scale = inner.conditioned(x)
        outer = total_scale(scales)
        return algebra, scale if outer is None else outer if scale is None else outer * scale
    factors, scale = factors_of(kernel, active_columns(kernel) or tuple(range(x.shape[-1])), x.shape[-1])
    return ConditionedKernel(factors, NO_BOUNDARIES, x), scale
