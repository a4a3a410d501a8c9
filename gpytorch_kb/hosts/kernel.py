"""A GPyTorch kernel conditioned on known boundaries."""

import copy
import uuid
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel, ProductKernel
from linear_operator.operators import LinearOperator
from torch import Tensor, nn

from gpytorch_kb.boundaries import resolve_boundaries
from gpytorch_kb.boundaries.agreement import disagrees
from gpytorch_kb.boundaries.layout import Layout
from gpytorch_kb.boundaries.projected import BoundarySet
from gpytorch_kb.hosts.bases import active_columns, innermost, leaves, lengthscales, read_kernel, spread_out, unscaled
from gpytorch_kb.hosts.deferred import LARGEST_EAGER, DeferredCovariance
from gpytorch_kb.hosts.link import Link, Linked
from gpytorch_kb.hosts.stationary import refuse_last_dim_is_batch
from gpytorch_kb.hosts.units import InModelUnits, Units
from gpytorch_kb.kernels.rows import Segment, broadcast
from gpytorch_kb.processes.errors import ErrorSizes, discrepancies
from gpytorch_kb.processes.gaussian import FIT_NUGGET
from gpytorch_kb.processes.maps import OutputMap
from gpytorch_kb.processes.posterior import Posterior
from gpytorch_kb.processes.prior import Prior
from gpytorch_kb.processes.process import Process


class Reading(NamedTuple):
    """A kernel at its present hyperparameters, before any samples. Variances are in the model's units."""

    prior: Prior
    units: Units | None
    errors: ErrorSizes | None = None
    sample_noise: Tensor | float = 0.0
    """In raw units, like the `errors`."""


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
            or without `ScaleKernel` and `WarpedKernel`.
        boundaries: `KnownBoundary` and `BoundarySamples` objects, in the simulator's units, with columns counted in
            the full input. BoTorch's `Normalize` and `Standardize` are allowed for automatically. Each that has an
            error gets an entry in the parameters `log_error`, for its standard deviation if that is inferred, and
            `log_error_length`, for its lengthscale over the base's.
        units: Any scaling of the data that you did by hand.
        **kwargs: `active_dims` (by default the base's) and `batch_shape`.

    Example:
        >>> from gpytorch.kernels import RBFKernel
        >>> from gpytorch_kb import KnownBoundary
        >>> covar = BoundaryAdjustedKernel(RBFKernel(), [KnownBoundary({0: 0.0}, 1.5)])
        >>> covar(torch.tensor([[0.0, 0.3], [5.0, 0.3]]), diag=True).detach().round()
        tensor([0., 1.])
    """

    role = "kernel"
    limits: Tensor | None = None
    """The raw box that finite differences stay within, if one is known."""

    def __init__(
        self, base_kernel: Kernel, boundaries: Iterable[Any], units: Units | None = None, **kwargs: Any
    ) -> None:
        adopted = active_columns(base_kernel) if isinstance(base_kernel, Kernel) else None
        super().__init__(
            **{"active_dims": adopted, **{key: value for key, value in kwargs.items() if value is not None}}
        )
        # A private copy, because GPyTorch clears active_dims while it evaluates a kernel.
        self.columns = active_columns(self)
        if adopted not in (None, self.columns):
            raise ValueError(f"active_dims is {self.columns} here but {adopted} on the base. Set it in one place.")
        inner = innermost(base_kernel)
        leaves(inner, self.columns or ())
        self.base_kernel = base_kernel
        self.units = units
        self.token = uuid.uuid4().hex
        stated = resolve_boundaries(boundaries, None if self.columns else inner.ard_num_dims)
        self.layout = Layout(stated, separate=type(inner) is ProductKernel)
        self.boundaries = self.layout.originals
        if (errors := sum(bool(each.error) for each in stated)) and not self.is_view:
            self.register_parameter("log_error", nn.Parameter(torch.full((errors,), -3.0)))
            self.register_parameter("log_error_length", nn.Parameter(torch.zeros(errors)))
        self._boundary_sets: dict[tuple, BoundarySet] = {}
        if self.columns:
            self.layout.require_covered(self.columns)

    @property
    def lengthscale(self) -> Tensor:
        """The base's lengthscale, in the units that the kernel sees."""
        return innermost(self.base_kernel).lengthscale

    @lengthscale.setter
    def lengthscale(self, value: Tensor) -> None:
        innermost(self.base_kernel).lengthscale = value

    def __getitem__(self, index: Any) -> Kernel:
        indexed = super().__getitem__(index)
        link = self.link or Link()
        if indexed is not self and link.input_width:
            units: Any = link.units(self.units, torch.empty(link.input_width, device=self.device))
            if units.x_scale.ndim > 2:  # A batched transform is indexed too, so its coefficients become stated units.
                offset, scale = (part.expand(*self.batch_shape, -1, -1)[index] for part in units[:2])
                indexed.link = None
                indexed.units = Units(offset, scale)
        return indexed

    def boundary_set(self, x: Tensor) -> BoundarySet:
        if (key := (x.shape[-1], x.device)) not in self._boundary_sets:
            self.layout.require_covered(range(x.shape[-1]))
            with torch.inference_mode(False):
                self._boundary_sets[key] = BoundarySet(self.layout, x.new_zeros(2, x.shape[-1], dtype=torch.float64))
        return self._boundary_sets[key]

    def current_units(self, x: Tensor) -> Units | None:
        if self.link is not None:
            self.link.require_pair(self.token)
        return (self.link or Link()).units(self.units, x)

    def read(self, x: Tensor) -> Reading:
        """For full-width points like `x`."""
        units = self.current_units(x)
        dim = x.shape[-1]
        boundaries = self.boundary_set(x)
        prior = read_kernel(self.base_kernel, self.columns or tuple(range(dim)), dim, units, boundaries.infinite)
        if "log_error" not in self._parameters:
            return Reading(prior.on_boundaries(boundaries), units)
        unit_of_variance = x.new_ones((), dtype=torch.float64) if units is None else units.y_scale[..., 0].square()
        inferred = (2 * self.log_error.double()).exp() * unit_of_variance[..., None]
        sizes = ErrorSizes(inferred, self.log_error_length.double().exp(), lengthscales(prior, boundaries.limits))
        variance = unit_of_variance if prior.scale is None else unit_of_variance * prior.scale
        errors = discrepancies(boundaries, prior, OutputMap(None, None), sizes, variance)
        return Reading(replace(prior, errors=errors).on_boundaries(boundaries), units, sizes)

    def of_simulator(self, prior: Prior) -> Process:
        """The simulator's process before any samples."""
        return prior

    def _given_samples(self, process: Process, reading: Reading, like: Tensor, has_mean: bool) -> Posterior:
        sets = self.layout.samples
        X, y = (torch.cat([getattr(samples, name).to(like.device) for samples in sets]) for name in "Xy")
        if X.shape[1] != like.shape[-1] or X.isinf().any():
            raise ValueError(f"{sets[0]} needs {like.shape[-1]} finite columns here. For a limit, use KnownBoundaryGP.")
        source = torch.arange(len(sets)).repeat_interleave(torch.tensor([len(samples.X) for samples in sets])).to(X)
        errors = reading.sample_noise * torch.eye(len(X)).to(X)
        for number, samples in enumerate(sets):
            if samples.error and reading.errors:
                errors = errors + reading.errors.of_samples(samples, X) * torch.outer(
                    source == number, source == number
                )
        errors = errors if reading.units is None else errors / reading.units.y_scale[..., None].square()
        before = Posterior(process, nugget=FIT_NUGGET)
        moments = before.at([Segment(X)])
        floor = FIT_NUGGET * moments.variance.amax(-1, keepdim=True).expand_as(moments.variance)
        return before.given(moments, y if has_mean else None, floor, errors)

    def process(self, reading: Reading, like: Tensor, has_mean: bool = False) -> InModelUnits:
        """Without `has_mean`, none of the user's functions is called."""
        process = self.of_simulator(reading.prior)
        if self.layout.samples:
            process = self._given_samples(process, reading, like, has_mean)
        return InModelUnits(process, reading.units, reading.prior.boundaries)

    def widen(self, x: Tensor) -> Tensor:
        """Put the active columns back in their places in the full input."""
        if self.columns is None:
            return x
        stated = [torch.atleast_1d(torch.as_tensor(part)).shape[-1] for part in (self.units or Units())[:2]]
        width = max(max(self.columns) + 1, (self.link or Link()).input_width, *stated)
        return spread_out(x, self.columns, width, 0.0).to(x.dtype)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor | LinearOperator:
        refuse_last_dim_is_batch(params)
        first = self.widen(x1)
        second = first if x1 is x2 else self.widen(x2)
        process = self.process(self.read(first), first)

        def evaluate(diag: bool) -> Tensor:
            covariance = process.between(first, second, diag, self.batch_shape)
            return covariance.to(x1.dtype if x1.is_floating_point() else self.dtype)

        if not (diag or self.training) and x1.shape[-2] > LARGEST_EAGER and x1.shape == x2.shape and x1.equal(x2):
            return DeferredCovariance(evaluate(True), lambda: evaluate(False))
        return evaluate(diag)

    def prediction_strategy(
        self, train_inputs: Any, train_prior_dist: MultivariateNormal, train_labels: Tensor, likelihood: Any
    ) -> Any:
        with torch.no_grad():
            variance = train_prior_dist.lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1)
            total = likelihood(train_prior_dist, train_inputs).lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1)
            beside = variance < 1e-4 * variance.amax(-1, keepdim=True) if variance.numel() else variance.bool()
            suspect = beside & disagrees(train_labels - train_prior_dist.mean, total)
        if suspect.any():
            warnings.warn(
                f"Run {suspect.nonzero()[0, -1]} is on or beside a boundary and disagrees with it, which can spoil "
                "predictions. Check the boundary, its units and that the model is trained, or give the run more noise.",
                stacklevel=2,
            )
        return super().prediction_strategy(train_inputs, train_prior_dist, train_labels, likelihood)


def adjusted_part(kernel: nn.Module) -> BoundaryAdjustedKernel:
    """The one `BoundaryAdjustedKernel` in a kernel, which may be scaled or combined with others."""
    modules = list(kernel.modules()) if isinstance(kernel, nn.Module) else []
    found = [module for module in modules if isinstance(module, BoundaryAdjustedKernel)]
    if len(found) != 1:
        raise TypeError(
            f"Expected a kernel that holds one BoundaryAdjustedKernel, but {type(kernel).__name__} holds {len(found)}."
        )
    return found[0]


def process_of(kernel: Kernel, x: Tensor) -> InModelUnits:
    """The process of an adjusted or a plain kernel, for full-width points like `x`."""
    inner, scale = unscaled(kernel)
    if isinstance(inner, BoundaryAdjustedKernel):
        reading = inner.read(x)
        return inner.process(reading._replace(prior=reading.prior.scaled(scale)), x)
    return InModelUnits(read_kernel(kernel, active_columns(kernel) or tuple(range(x.shape[-1])), x.shape[-1]))
