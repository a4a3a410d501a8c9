"""A GPyTorch mean conditioned on known boundaries."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean, Mean, ZeroMean
from torch import Tensor

from gpytorch_kb.algebra.rows import Rows, Segment
from gpytorch_kb.boundaries.agreement import require_agreement
from gpytorch_kb.boundaries.projected import known_on
from gpytorch_kb.inputs import Wrt
from gpytorch_kb.modules.kernel import BoundaryAdjustedKernel, adjusted_part
from gpytorch_kb.modules.link import Link, Linked, Units


def is_constant(mean: Mean) -> bool:
    return type(mean) in (ConstantMean, ZeroMean)


def mean_derivative(mean: Mean, x: Tensor, wrt: Wrt) -> Tensor:
    """The `... x n` derivative of any single-output mean, by autograd."""
    values = mean(x)
    if values.shape[-1:] != x.shape[-2:-1] or type(mean).__name__.endswith("Grad"):
        raise ValueError(
            f"{type(mean).__name__} gave shape {tuple(values.shape)} for {x.shape[-2]} points. The base mean must give "
            "one value per point, as ConstantMean and LinearMean do; its derivatives are taken for you."
        )
    if not wrt or is_constant(mean):
        return 0 * values if wrt else values
    with torch.enable_grad():
        shift = x.new_zeros(*values.shape, x.shape[-1], requires_grad=True)
        values = mean(x + shift)
        for column in wrt:
            values = torch.autograd.grad(values.sum() + 0 * shift.square().sum(), shift, create_graph=True)[0][
                ..., column
            ]
    return values + 0  # Leaves the graph behind if gradients are off.


class _Answer(NamedTuple):
    wrt: Wrt
    question: list[Tensor]
    known: Tensor

    def answers(self, x: Tensor, wrt: Wrt, units: Units | None) -> bool:
        asked = [x, *(units or ())]
        alike = (wrt, len(asked), x.device) == (self.wrt, len(self.question), self.known.device)
        return alike and all(map(torch.equal, asked, self.question))


class KnownBoundaryMean(Mean, Linked):
    """A prior mean, conditioned exactly on the boundaries of a `BoundaryAdjustedKernel`.

    It maps `... x n x d` inputs to `... x n` means. If the pair already belongs to another model,
    a new model holds copies that share their parameters.

    Args:
        base_mean: Any single-output GPyTorch mean, or None for a `ConstantMean` with the kernel's batch shape.
        covar_module: The kernel that the same model holds.

    Example:
        >>> from gpytorch.kernels import RBFKernel
        >>> from gpytorch_kb import KnownBoundary
        >>> covar = BoundaryAdjustedKernel(RBFKernel(), [KnownBoundary({0: 0.0}, lambda x: 2 * x[:, 1])])
        >>> KnownBoundaryMean(ConstantMean(), covar)(torch.tensor([[0.0, 0.25]])).item()
        0.5
    """

    kernel: BoundaryAdjustedKernel

    def __init__(self, base_mean: Mean | None, covar_module: Kernel) -> None:
        super().__init__()
        # Not a submodule, or GPyTorch would count the kernel's priors twice.
        self.__dict__["kernel"] = adjusted_part(covar_module)
        self.base_mean = ConstantMean(batch_shape=covar_module.batch_shape) if base_mean is None else base_mean
        if not isinstance(self.base_mean, torch.nn.Module):
            raise TypeError(f"base_mean is {base_mean!r}. Give a GPyTorch mean, such as ConstantMean().")
        self.kernel.layout.require_within_limit(is_constant(self.base_mean))
        self._checked = False
        self._last: _Answer | None = None

    def register(self, link: Link, modules: list[Any]) -> None:
        link.mean_tokens.add(self.kernel.token)
        for module in modules:  # Hosts copy a mean apart from its kernel, which would untie their lengthscales.
            if isinstance(module, BoundaryAdjustedKernel) and module.token == self.kernel.token:
                self.__dict__["kernel"] = module

    def forward(self, x: Tensor) -> Tensor:
        return self.derivatives([Segment(x)])[0]

    def derivatives(self, rows: Rows) -> list[Tensor]:
        """The `... x n` means of each segment."""
        if self.link is not None:
            self.link.require_pair(self.kernel.token)
        layout, like = self.kernel.layout, rows[0].points
        session, units = self.kernel.conditioned(like)[0].session(), self.kernel.current_units(like)
        means = []
        for x, wrt in rows:
            interpolation = session.interpolation(Segment(x.double(), wrt))
            if not layout.boundaries or not x.numel():
                own = mean_derivative(self.base_mean, x, wrt)
            elif layout.level is not None and is_constant(self.base_mean):
                level = layout.level if units is None else (layout.level - units.y_offset) / units.y_scale
                own = (not wrt) * level + (self.base_mean(x).double() - level) * interpolation.remainder_of_one()
            else:
                gaps = self._base_at_projections(x, wrt) - self._known(x, wrt, units)
                own = interpolation.remainder(gaps[..., None])[..., 0]
            means.append(own.to(x.dtype if x.is_floating_point() else torch.get_default_dtype()))
        return means

    def _base_at_projections(self, x: Tensor, wrt: Wrt) -> Tensor:
        projector = self.kernel.projector(x.shape[-1])
        if is_constant(self.base_mean):
            return self.base_mean(x)[..., None] * projector.of_one(wrt).to(x.device)
        places = self.kernel.to_model_units(projector.places, x)
        return projector.evaluate(lambda at, of: mean_derivative(self.base_mean, at, of)[..., None], x, wrt, places)[
            ..., 0
        ]

    def _known(self, x: Tensor, wrt: Wrt, units: Units | None) -> Tensor:
        """The boundaries' values at the projections, in the model's units. Training asks the same each step."""
        last = self._last
        if x.requires_grad or last is None or not last.answers(x, wrt, units):
            known = self._compute_known(x, wrt, units)
            if x.requires_grad or not self.training:
                return known
            last = self._last = _Answer(wrt, [part.clone() for part in (x, *(units or ()))], known)
        return last.known

    def _compute_known(self, x: Tensor, wrt: Wrt, units: Units | None) -> Tensor:
        projector = self.kernel.projector(x.shape[-1])
        raw = x.double() if units is None else units.x_offset + units.x_scale * x
        # No bounds are known here. The box around the rows, which include the runs, stands in for them.
        box = torch.stack(raw.detach().flatten(0, -2).aminmax(dim=0))
        if not self._checked and len(self.kernel.boundaries) > 1:
            self._check_agreement(raw.detach().flatten(0, -2)[:16], box)
        known = projector.known(raw, wrt, box, remember=True)
        if units is None:
            return known
        orders = projector.orders(wrt).to(known)
        chain = units.x_scale[..., None, :].pow(orders).prod(-1) if orders.any() else 1.0
        is_known_value = (orders.sum(-1) == 0) & (torch.arange(len(orders), device=x.device) > 0)
        return (known * chain - units.y_offset[..., None] * is_known_value) / units.y_scale[..., None]

    def _check_agreement(self, raw: Tensor, box: Tensor) -> None:
        values = [known_on(b, b.project(raw), (), box, remember=True) for b in self.kernel.boundaries if not b.wrt]
        # The output's spread is not known here either, so their size stands in for it.
        size = torch.cat([raw.new_zeros(1), *values]).abs().max().item()
        require_agreement(self.kernel.boundaries, raw, box, size or 1.0)
        self._checked = True
