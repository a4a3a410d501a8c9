"""A GPyTorch mean conditioned on known boundaries."""

from dataclasses import replace
from functools import partial

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean, Mean, ZeroMean
from torch import Tensor

from gpytorch_kb.boundaries.agreement import require_agreement
from gpytorch_kb.boundaries.projected import BoundarySet, known_on
from gpytorch_kb.hosts.kernel import BoundaryAdjustedKernel, adjusted_part
from gpytorch_kb.hosts.link import Linked
from gpytorch_kb.hosts.units import Units
from gpytorch_kb.inputs import Wrt
from gpytorch_kb.kernels.rows import Rows, Segment
from gpytorch_kb.processes.trend import Trend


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


def _in_raw_units(mean: Mean, units: Units | None, dtype: torch.dtype, x: Tensor, wrt: Wrt) -> Tensor:
    if units is None:
        return mean_derivative(mean, x.to(dtype), wrt).double()
    values = mean_derivative(mean, units.from_raw(x).to(dtype), wrt)
    return (not wrt) * units.y_offset + units.y_scale * values / units.chain(wrt)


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

    role = "mean"
    kernel: BoundaryAdjustedKernel

    def __init__(self, base_mean: Mean | None, covar_module: Kernel) -> None:
        super().__init__()
        # Not a submodule, or GPyTorch would count the kernel's priors twice.
        self.__dict__["kernel"] = adjusted_part(covar_module)
        self.base_mean = ConstantMean(batch_shape=covar_module.batch_shape) if base_mean is None else base_mean
        if not isinstance(self.base_mean, torch.nn.Module):
            raise TypeError(f"base_mean is {base_mean!r}. Give a GPyTorch mean, such as ConstantMean().")
        self.kernel.layout.require_within_limit(is_constant(self.base_mean))
        self.token = self.kernel.token
        self._checked = len(self.kernel.layout.given) < 2
        self._last: Segment | None = None

    def forward(self, x: Tensor) -> Tensor:
        return self.derivatives([Segment(x)])

    def derivatives(self, rows: Rows) -> Tensor:
        """The `... x m` means of the rows."""
        if self.link is not None:
            self.link.require_pair(self.token)
        like = rows[0].points
        reading = self.kernel.read(like)
        dtype = like.dtype if like.is_floating_point() else self.kernel.dtype
        known = self._trend(None if self.kernel.is_view else reading.units, like, dtype).known
        prior = reading.prior.with_trend(replace(reading.prior.trend, known=known))  # A view's needs its basis.
        process = self.kernel.process(reading._replace(prior=prior), like, has_mean=True)
        rows = process.raw(rows)
        if prior.boundaries and prior.mean_function.projects and like.numel():
            rows = [self._with_known(segment, prior.boundaries) for segment in rows]
        return process.mean(process.process.at(rows)).to(dtype)

    def _trend(self, units: Units | None, like: Tensor, dtype: torch.dtype) -> Trend:
        if not is_constant(self.base_mean):
            return Trend(partial(_in_raw_units, self.base_mean, units, dtype))
        level = self.base_mean(like.new_zeros(1, 1, dtype=dtype)).double()
        return Trend((level if units is None else units.y_offset + units.y_scale * level)[..., 0])

    def _with_known(self, segment: Segment, boundaries: BoundarySet) -> Segment:
        """Add the boundaries' values at the projections. Training asks for the same ones at every step."""
        x = segment.points
        last = self._last
        if last and not x.requires_grad and last.points.device == x.device and last.points.equal(x):
            return segment._replace(known=last.known)
        points = x.detach().flatten(0, -2)
        box = self.kernel.limits
        # Where no bounds are known, the box around the rows, which include the runs, stands in for them.
        box = torch.stack(points.aminmax(dim=0)) if box is None else box
        if not self._checked:
            given = self.kernel.layout.given
            values = [known_on(b, b.project(points[:16]), (), box, True) for b in given if not b.wrt]
            size = torch.cat([x.new_zeros(1), *values]).abs().max().item()  # It stands in for the output's spread.
            require_agreement(given, points[:16], box, size or 1.0)
            self._checked = True
        keep = self.training and not x.requires_grad and not torch.is_inference_mode_enabled()
        known = boundaries.jet(x.clone() if keep else x, limits=box, remember=True)
        if keep:
            self._last = Segment(x.clone(), known=known)
        return segment._replace(known=known)
