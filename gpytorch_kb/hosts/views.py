"""A fitted model's process as an ordinary mean and kernel."""

from typing import Any

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, RBFKernel, ScaleKernel
from gpytorch.means import ConstantMean, Mean
from torch import Tensor, nn

from gpytorch_kb.hosts.bases import read_kernel
from gpytorch_kb.hosts.kernel import BoundaryAdjustedKernel
from gpytorch_kb.hosts.mean import KnownBoundaryMean
from gpytorch_kb.hosts.stationary import StationaryProductKernel
from gpytorch_kb.hosts.units import InModelUnits
from gpytorch_kb.hosts.warped import WarpedKernel
from gpytorch_kb.kernels.stationary import KERNELS
from gpytorch_kb.processes.trend import Trend
from gpytorch_kb.state.current import ModelState

TREND_VAGUENESS = 300.0
"""The trend's prior variance over its posterior one. Larger would be nearer the flat prior, but add round-off."""


class FittedKernel(BoundaryAdjustedKernel):
    """A model's kernel, with its calibration, its slack and the uncertainty of its trend.

    Its hyperparameters stay in the simulator's units, whatever transforms the model that holds it has.
    """

    is_view = True

    def __init__(self, base_kernel: Kernel, state: ModelState) -> None:
        super().__init__(base_kernel, state.data.layout.given)
        hyper, posterior = state.stored.read(), state.process()
        prior: Any = posterior.prior
        self.token, self.limits, self.nugget = state.stored.token, state.data.scales.bounds, posterior.nugget
        self.calibration, self.slack, self.trend, self.trend_root = hyper.calibration, prior.slack, prior.trend, None
        if posterior.layers and prior.trend.degree >= 0:
            variances, directions = torch.linalg.eigh(TREND_VAGUENESS * posterior.trend.covariance / prior.scale)
            self.trend_root = directions * variances.clamp_min(0).sqrt()

    def process(self, x: Tensor) -> InModelUnits:
        units, dim = self.current_units(x), x.shape[-1]
        factor = x.new_tensor(self.calibration.variance_factor, dtype=torch.float64)
        prior = read_kernel(self.base_kernel, self.columns or tuple(range(dim)), dim).with_trend(self.trend)
        prior = prior.scaled(factor if units is None else factor / units.y_scale[..., 0].square())
        return InModelUnits(prior.on_boundaries(self.boundary_set(x), self.slack), units, self.trend_root, self.nugget)


class _TrendMean(Mean):
    def __init__(self, trend: Trend) -> None:
        super().__init__()
        self.trend = trend

    def forward(self, x: Tensor) -> Tensor:
        return self.trend.mean(x.double(), ())[..., 0].to(x.dtype)


def _share(module: nn.Module, name: str, state: ModelState, hyperparameter: str) -> None:
    """Make one of the module's parameters the very memory that the model reads."""
    stored = state.stored.raw(hyperparameter).detach().view_as(module.get_parameter(name))
    setattr(module, name, nn.Parameter(stored, requires_grad=hyperparameter in state.stored.free))


@torch.no_grad()
def modules_of(state: ModelState) -> tuple[KnownBoundaryMean, BoundaryAdjustedKernel]:
    hyper, posterior, dim = state.stored.read(), state.process(), state.data.boundaries.dim
    if isinstance(hyper.kernel, str):
        options = {"ard_num_dims": dim, "lengthscale_constraint": Positive(torch.exp, torch.log)}
        base = (
            RBFKernel(**options) if hyper.kernel == "rbf" else StationaryProductKernel(KERNELS[hyper.kernel], **options)
        )
        _share(base, "raw_lengthscale", state, "lengthscale")
    else:
        base = hyper.kernel.kernel
    if hyper.values.keys() & {"bend", "growth"}:
        base = WarpedKernel(base, hyper.box)
        base.straight = hyper.straight
        for name in ("bend", "growth"):
            _share(base, name, state, name)
    base = ScaleKernel(base, outputscale_constraint=Positive(torch.exp, torch.log))
    _share(base, "raw_outputscale", state, "outputscale")
    trend = state.data.trend.given(posterior.trend.coefficients) if posterior.layers else state.data.trend
    base_mean: Mean = _TrendMean(trend)
    if isinstance(trend.known, Tensor):
        base_mean = ConstantMean().to(hyper.box).initialize(raw_constant=trend.known)
    mean = KnownBoundaryMean(base_mean, kernel := FittedKernel(base, state).to(hyper.box))
    mean.is_view = True
    return mean, kernel
