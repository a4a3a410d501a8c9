"""Each hyperparameter is declared here once, and `Hyperparameters.prior` says what it does.

The search, the model's parameters, `model.hyperparameters` and the saved file all follow the declarations.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gpytorch_kb.data.scales import Scales
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.kernels.product import Slack
from gpytorch_kb.kernels.stationary import KERNELS
from gpytorch_kb.kernels.warp import Warp
from gpytorch_kb.processes.posterior import Posterior
from gpytorch_kb.processes.prior import Prior

LAYER = 3e-3
"""The typical thickness of a slack boundary's layer, over the box's width."""
SLACK_PENALTY = 6.0
"""Prior odds of about 20 to 1 that the simulator is smooth right up to its boundaries."""

Values = Mapping[str, Tensor]


class Hyperparameter(NamedTuple):
    """It is searched as z, between the `limits`. Its value is `unit * exp(z)` if it is positive, and otherwise z."""

    unit: Tensor
    positive: bool
    limits: tuple[float, float]
    stride: float = 1.0
    """About how far z moves in a search's first step."""
    penalty: Any = None
    """The function from a `... x size` z to minus twice its log prior."""
    start: float = 0.0
    optional: bool = False
    """Whether a model may do without it. It is then stored as zeros."""

    def encode(self, value: Tensor) -> Tensor:
        return (value / self.unit).log() if self.positive else value

    def decode(self, z: Tensor) -> Tensor:
        return self.unit * z.exp() if self.positive else z

    @property
    def default(self) -> Tensor:
        return self.decode(torch.full_like(self.unit, self.start))


class StudentT(NamedTuple):
    """A prior under which most entries are near zero, and a few far from it."""

    degrees_of_freedom: float
    scale: float

    def __call__(self, z: Tensor) -> Tensor:
        return (self[0] + 1) * torch.log1p(z.square() / (self[0] * self.scale**2)).sum(-1)


WARP_PRIORS = {"bend": StudentT(3, 0.6), "growth": StudentT(2, 0.1)}


def _about_a_common_factor(z: Tensor) -> Tensor:
    common = z.mean(-1, keepdim=True)
    return (common[..., 0] / 1.5).square() + ((z - common) / 0.8).square().sum(-1)


def _thin_layer(z: Tensor) -> Tensor:
    return SLACK_PENALTY + ((z[..., 1] - math.log(LAYER)) / 1.5).square()


def declarations(scales: Scales) -> dict[str, Hyperparameter]:
    width, variance = scales.width, scales.width.new_tensor([scales.spread**2])
    typical = 0.5 * math.sqrt(len(width)) * width
    return {
        "lengthscale": Hyperparameter(typical, True, (-7, 7), 1.0, _about_a_common_factor),
        "outputscale": Hyperparameter(variance, True, (-20, 25), 3.0),
        "noise": Hyperparameter(variance, True, (-25, 2), 3.0, start=math.log(1e-2)),
        # The log of how much longer each lengthscale is on the boundaries. Only the fit's objective uses it.
        "smoother": Hyperparameter(width, False, (0, 12), 1.5, lambda z: 2 * z.sum(-1), optional=True),
        "bend": Hyperparameter(width, False, (-5, 5), 1.0, WARP_PRIORS["bend"], optional=True),
        "growth": Hyperparameter(width, False, (-4, 4), 0.4, WARP_PRIORS["growth"], optional=True),
        # The share of the boundaries' values that fades within a layer, and its thickness over the box's width.
        "slack": Hyperparameter(width.new_ones(2), True, (-20, 0), 2.0, _thin_layer, optional=True),
    }


class OwnKernel(Protocol):
    """A kernel that the user built, with hyperparameters of its own in place of the lengthscale."""

    kernel: Any

    def declarations(self, typical_lengthscale: Tensor) -> dict[str, Hyperparameter]: ...

    def prior(self, values: Values) -> Prior:
        """With any of its hyperparameters that are among the `values` replaced."""

    def log_prior(self, values: Values) -> Tensor | float: ...


class Calibration(NamedTuple):
    """What turns the fitted process's variance into an honest one. It leaves the mean unchanged."""

    variance_factor: float = 1.0
    student_t: bool = False
    """Whether the outputscale is an estimate from exact runs, which makes predictions Student-t."""


@dataclass(frozen=True)
class Hyperparameters:
    """`values` holds `... x size` tensors in raw units. The warp and the slack are relative to `box`."""

    kernel: str | OwnKernel
    values: Values
    box: Tensor
    straight: Tensor | None = None
    """As for `Warp`."""
    calibration: Calibration = Calibration()

    def updated(self, kernel: Any = None, **values: Tensor | None) -> Hyperparameters:
        """None removes an optional value."""
        kept = {name: value for name, value in {**self.values, **values}.items() if value is not None}
        return replace(self, kernel=kernel or self.kernel, values=kept)

    def prior(self, data: TrainingData, scale: Tensor | None = None) -> Prior:
        """The process given the boundaries, with variance `scale`, by default 1."""
        values, width = {name: value[..., None, :] for name, value in self.values.items()}, self.box[1] - self.box[0]
        if isinstance(self.kernel, str):
            prior = Prior([KERNELS[self.kernel](range(len(width)), values["lengthscale"])])
        else:
            prior = self.kernel.prior(self.values)
        if "bend" in values or "growth" in values:
            bend, growth = (values.get(name, 0 * width) for name in WARP_PRIORS)
            prior = prior.warped(Warp(self.box[0], width, bend, growth, self.straight))
        slack = Slack(values["slack"][..., :1], values["slack"][..., 1:] * width) if "slack" in values else None
        return prior.scaled(scale).with_trend(data.trend).on_boundaries(data.boundaries, slack)

    @property
    def variance(self) -> Tensor:
        """The calibrated prior variance."""
        return self.calibration.variance_factor * self.values["outputscale"][..., 0]

    def posterior(self, data: TrainingData) -> Posterior:
        """The calibrated process given the boundaries and the runs."""
        return data.observations.assimilated(self.prior(data, self.variance), self.values["noise"])
