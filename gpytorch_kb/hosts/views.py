"""A model's leading GP as an ordinary mean and kernel."""

from dataclasses import replace
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean, Mean
from torch import Tensor, nn

from gpytorch_kb.fitting.hyperparameters import Hyperparameters
from gpytorch_kb.hosts.kernel import BoundaryAdjustedKernel
from gpytorch_kb.hosts.mean import KnownBoundaryMean
from gpytorch_kb.hosts.units import InModelUnits
from gpytorch_kb.kernels.rows import Segment
from gpytorch_kb.processes.mapped import Mapped
from gpytorch_kb.processes.trend import Trend
from gpytorch_kb.state.current import Member, ModelState

TREND_VAGUENESS = 300.0
"""The trend's prior variance over its posterior one. Larger would be nearer the flat prior, but add round-off."""
_SHAPES = frozenset({"stretch", "bend", "growth", "ridge", "importance"})


class LearntKernel(Kernel):
    """A GP's kernel before the boundaries, warp included. Its tensors are the very memory that the model reads."""

    is_product = True

    def __init__(self, state: ModelState, member: Member) -> None:
        super().__init__()
        stored, self.data, self.own_kernel = state.stored, state.data, state.stored.own_kernel
        self.__dict__["stored"] = stored  # Not a submodule: it only decodes.
        free = (stored.options.free & {"lengthscale", "outputscale"}) | (
            _SHAPES if "shape" in stored.options.free else set()
        )
        tensors = stored.of_member(member.number)
        self.names = list(tensors)
        for name, tensor in tensors.items():
            self.register_parameter(f"raw_{name}", nn.Parameter(tensor.detach(), requires_grad=name in free))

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

    def hyperparameters(self) -> Hyperparameters:
        return self.stored.decode({name: getattr(self, f"raw_{name}").double() for name in self.names}, self.own_kernel)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        hyper = self.hyperparameters()
        process = InModelUnits(replace(hyper.prior(self.data, hyper.variance), boundaries=None, errors=()), None)
        first, second = (process.locate([Segment(x)]) for x in (x1, x2))
        return process.covariance(first, second, diag).to(x1.dtype)


class FittedKernel(BoundaryAdjustedKernel):
    """A GP's kernel given the boundaries, with its calibration and the uncertainty of its trend.

    Its hyperparameters stay in the simulator's units, whatever transforms the model that holds it has.
    """

    is_view = True
    base_kernel: LearntKernel

    def __init__(self, state: ModelState, member: Member) -> None:
        super().__init__(LearntKernel(state, member), member.hyper.told(state.data).layout.stated)
        latent, process = member.latent, member.hyper.process(state.data, member.latent)
        self.token, self.limits, self.nugget = state.stored.token, state.data.scales.bounds, latent.nugget
        self.mapped, self.trend_root = process if isinstance(process, Mapped) else None, None
        if latent.layers and member.prior.trend.degree >= 0:
            variances, directions = torch.linalg.eigh(TREND_VAGUENESS * latent.trend.covariance / member.prior.scale)
            self.trend_root = directions * variances.clamp_min(0).sqrt()

    def process(self, x: Tensor) -> Any:
        units, hyper = self.current_units(x), self.base_kernel.hyperparameters()
        prior = hyper.prior(self.base_kernel.data, hyper.variance).scaled(units and units.y_scale[..., 0] ** -2)
        process = InModelUnits(prior, units, self.trend_root, self.nugget, self.mapped)
        sizes = hyper.error_sizes(hyper.calibration.variance_factor)
        return self.given_samples(process, sizes, x, hyper.values.get("sample_noise", 0.0))


class _TrendMean(Mean):
    def __init__(self, trend: Trend) -> None:
        super().__init__()
        self.trend = trend

    def forward(self, x: Tensor) -> Tensor:
        return self.trend.mean(x.double(), ())[..., 0].to(x.dtype)


def modules_of(state: ModelState) -> tuple[KnownBoundaryMean, BoundaryAdjustedKernel]:
    member = state.members()[0]
    base_mean: Mean = _TrendMean(trend := member.estimated_trend)
    if isinstance(trend.known, Tensor):
        base_mean = ConstantMean().to(member.hyper.box).initialize(raw_constant=trend.known)
    mean = KnownBoundaryMean(base_mean, kernel := FittedKernel(state, member))
    mean.is_view = True
    return mean, kernel
