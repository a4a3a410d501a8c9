"""A model's leading member as an ordinary mean and kernel."""

from dataclasses import replace
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean, Mean
from torch import Tensor, nn

from gpytorch_kb.hosts.kernel import BoundaryAdjustedKernel, Reading
from gpytorch_kb.hosts.mean import KnownBoundaryMean
from gpytorch_kb.hosts.units import InModelUnits
from gpytorch_kb.members.conditioned import Conditioned
from gpytorch_kb.members.member import Member
from gpytorch_kb.processes.mapped import Mapped
from gpytorch_kb.processes.posterior import Posterior, UncertainTrend
from gpytorch_kb.processes.prior import Prior
from gpytorch_kb.processes.process import Process
from gpytorch_kb.processes.trend import Trend
from gpytorch_kb.state.group import Group
from gpytorch_kb.state.state import State
from gpytorch_kb.state.stored import decode

TREND_VAGUENESS = 300.0
"""The trend's prior variance over its posterior one. Larger would be nearer the flat prior, but add round-off."""
TRAINED_SLOTS = {"kernel", "variance", "warp", "growth"}
"""The parts that another model can train further. The others must stay as the fitted map of the output has them."""


class LearntKernel(Kernel):
    """A member's kernel before the boundaries, warp included. Its tensors are the very memory that the model reads."""

    is_product = True

    def __init__(self, group: Group, place: int) -> None:
        super().__init__()
        self.data = group.data
        self.own_kernel = group.stored.own_kernel
        problem = group.problem
        parts = [part for part in group.stored.read()[place].parts if part.slot in TRAINED_SLOTS]
        free = {f"{part.saved_as}:{name}" for part in parts for name in part.ranges(problem)}
        tensors = group.stored.of_member(place)
        self.names = {key: f"raw_{key.replace(':', '_')}" for key in tensors}
        self.names |= {key: f"raw_{name}" for key in tensors if (name := key.rpartition(":")[2]).endswith("scale")}
        for key, name in self.names.items():
            self.register_parameter(name, nn.Parameter(tensors[key].detach(), requires_grad=key in free))

    @property
    def lengthscale(self) -> Tensor:
        return self.raw_lengthscale.exp()[None] if self.own_kernel is None else self.own_kernel.kernel.lengthscale

    @lengthscale.setter
    def lengthscale(self, value: Any) -> None:
        self.raw_lengthscale.data.copy_(torch.as_tensor(value, dtype=torch.float64).log().flatten())

    @property
    def outputscale(self) -> Tensor:
        """The prior variance, before calibration."""
        return self.raw_outputscale.exp()[0]

    def member(self) -> Member:
        return decode({key: getattr(self, name).double() for key, name in self.names.items()}, self.own_kernel)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        member = self.member()
        prior = replace(member.prior(self.data, member.calibration.variance_factor), boundaries=None, errors=())
        return InModelUnits(prior).between(x1, x2, diag, self.batch_shape).to(x1.dtype)


class FittedKernel(BoundaryAdjustedKernel):
    """A member's kernel given the boundaries, with its calibration and the uncertainty of its trend.

    Its hyperparameters stay in the simulator's units, whatever transforms the model that holds it has.
    """

    is_view = True
    base_kernel: LearntKernel

    def __init__(self, group: Group, place: int, fitted: Conditioned) -> None:
        super().__init__(LearntKernel(group, place), fitted.member.told(group.data).layout.stated)
        self.token = group.stored.token
        self.limits = group.data.scales.bounds
        self.fitted = fitted
        self.trend_root: Tensor | None = None
        """Of the covariance of the trend's coefficients, over the prior's scale."""
        if fitted.latent.trend is not None and fitted.prior.scale is not None:
            variances, directions = torch.linalg.eigh(fitted.latent.trend.covariance / fitted.prior.scale)
            self.trend_root = directions * (TREND_VAGUENESS * variances).clamp_min(0).sqrt()

    def read(self, x: Tensor) -> Reading:
        units = self.current_units(x)
        member = self.base_kernel.member()
        factor = member.calibration.variance_factor
        prior = member.prior(self.base_kernel.data, factor).scaled(units and units.y_scale[..., 0] ** -2)
        noise = 0.0 if member.sample_noise is None else member.sample_noise.variance
        return Reading(prior, units, member.error_sizes(factor), noise)

    def of_simulator(self, prior: Prior) -> Process:
        """Any map of the output is linearised at the fitted mean."""
        assert prior.scale is not None
        spread = None if self.trend_root is None else self.trend_root * prior.scale.sqrt()[..., None, None]
        latent = UncertainTrend(prior, nugget=self.fitted.latent.nugget, spread=spread)
        output = self.fitted.output
        return latent if output.is_identity else Mapped(latent, output, 0.0, self.fitted.latent)


class _TrendMean(Mean):
    def __init__(self, trend: Trend) -> None:
        super().__init__()
        self.trend = trend

    def forward(self, x: Tensor) -> Tensor:
        return self.trend.mean(x.double(), ())[..., 0].to(x.dtype)


def _estimated_trend(fitted: Conditioned) -> Trend:
    estimate = fitted.latent.trend
    return fitted.prior.trend if estimate is None else fitted.prior.trend.given(estimate.coefficients)


def modules_of(state: State) -> tuple[KnownBoundaryMean, BoundaryAdjustedKernel]:
    ensemble = state.ensemble()
    fitted = ensemble.alone(ensemble.leader)
    trend = _estimated_trend(fitted)
    base_mean: Mean = _TrendMean(trend)
    if isinstance(trend.known, Tensor):
        base_mean = ConstantMean().to(fitted.member.box).initialize(raw_constant=trend.known)
    kernel = FittedKernel(state.groups[0], ensemble.leader, fitted)
    mean = KnownBoundaryMean(base_mean, kernel)
    mean.is_view = True
    return mean, kernel


def without_values(state: State) -> Process:
    """The leading member given the boundaries, samples and derivatives, with its trend at its estimate."""
    ensemble = state.ensemble()
    rows = state.data.observations
    fitted = ensemble.alone(ensemble.leader)
    member = state.groups[0].stored.read()[ensemble.leader]
    before = Conditioned.before_any_row(member, state.data, member.calibration.variance_factor)
    latent = Posterior(before.prior.with_trend(_estimated_trend(fitted)), nugget=fitted.latent.nugget)
    return before.mapped(replace(before, latent=latent).given(rows[~rows.run_values]).latent, fitted.latent)
