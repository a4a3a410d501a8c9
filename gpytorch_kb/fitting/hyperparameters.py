"""Each hyperparameter is declared here once, and `Hyperparameters` says what it does.

The search, the model's parameters, `model.hyperparameters` and the saved file all follow the declarations.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import mul
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from gpytorch_kb.data.observations import RESOLUTION, Observations
from gpytorch_kb.data.scales import Scales
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.kernels.families import KERNELS, STATIONARY
from gpytorch_kb.kernels.product import Slack
from gpytorch_kb.kernels.rows import Rows, as_pair, join, square
from gpytorch_kb.kernels.squeeze import Squeeze
from gpytorch_kb.kernels.warp import Warp
from gpytorch_kb.processes.errors import ErrorSizes, discrepancies, with_errors
from gpytorch_kb.processes.gaussian import FIT_NUGGET, LEAST_NUGGET
from gpytorch_kb.processes.mapped import Mapped
from gpytorch_kb.processes.outputs import BoxCox, Departure, OutputMap
from gpytorch_kb.processes.posterior import Posterior
from gpytorch_kb.processes.prior import Prior
from gpytorch_kb.processes.process import VARIANCE_FLOOR, Process
from gpytorch_kb.processes.trend import Trend

DIRECTIONS = 6
UNBOUNDED = 1e8
"""The factor on a variance that the data say nothing about."""
NOISES = frozenset({"noise", "gradient_noise", "sample_noise"})

Values = Mapping[str, Tensor]


class Hyperparameter(NamedTuple):
    """It is searched as z, between the `limits`. Its value is `unit * exp(z)` if it is positive, and otherwise z."""

    unit: Tensor
    positive: bool = False
    limits: tuple[float, float] | None = None
    """None for a constant, which is set from the data and never searched."""
    stride: float = 1.0
    """About how far z moves in a search's first step."""
    penalty: Any = None
    """The function from a `... x size` z to minus twice its log prior."""
    start: float = 0.0
    neutral: float = 0.0
    """The value at which it has no effect."""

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
        return (self[0] + 1) * torch.log1p(square(z) / (self[0] * self.scale**2)).sum(-1)


class Shared(NamedTuple):
    """A prior under which the entries scatter by 1 about a common value, which scatters by `spread` about `centre`."""

    centre: float
    spread: float

    def __call__(self, z: Tensor) -> Tensor:
        common = z.mean(-1, keepdim=True)
        return square((common.squeeze(-1) - self.centre) / self.spread) + square(z - common).sum(-1)


def flat_in_root(z: Tensor) -> Tensor:
    return -z.sum(-1)


WARP_PRIORS = {"stretch": StudentT(3, 1.2), "growth": StudentT(2, 0.2)}


def declarations(scales: Scales) -> dict[str, Hyperparameter]:
    width, variance, one = scales.width, scales.width.new_tensor([scales.spread**2]), scales.width.new_ones(1)
    return {
        "lengthscale": Hyperparameter(0.5 * math.sqrt(len(width)) * width, True, (-7, 8), 1.0, Shared(0.7, 1.5)),
        "outputscale": Hyperparameter(variance, True, (-20, 25), 3.0),
        # The variance of a run's value; that of a slope, times its column's width squared.
        "noise": Hyperparameter(variance, True, (-30, 2), 3.0, start=-6),
        "gradient_noise": Hyperparameter(variance, True, (-30, 4), 3.0, start=-8),
        "sample_noise": Hyperparameter(variance, True, (-30, 2), 3.0, start=-10),
        # The power of a run's size to which its noise's standard deviation is proportional.
        # A weaker prior lets one large, exact run pass for noise.
        "noise_growth": Hyperparameter(one, False, (0, 1), 0.5, lambda z: 6 * z.sum(-1), start=0.3),
        # Of each error that is inferred: its variance, with a prior that is flat in its root. Its lengthscale.
        "error": Hyperparameter(variance.repeat(scales.errors), True, (-16, 1), 2.0, flat_in_root, start=-6),
        "error_length": Hyperparameter(one.repeat(scales.errors), True, (-2, 2), 0.5, StudentT(5, 0.5)),
        # 1 for a GP that does without the boundaries whose error is inferred.
        "sceptical": Hyperparameter(one),
        # As for Squeeze.
        "limits": Hyperparameter(width),
        "tail": Hyperparameter(width, False, (-2, 1.5), 0.4, StudentT(5, 0.6)),
        "middle": Hyperparameter(width, False, (-1.5, 1.5), 0.3, StudentT(5, 0.6)),
        # A logarithmic warp, or else a rational one, and the growth of the amplitude along it.
        "stretch": Hyperparameter(width, False, (-15, 15), 4.0, WARP_PRIORS["stretch"]),
        "bend": Hyperparameter(width, False, (-5, 5), 1.0, StudentT(3, 0.6)),
        "growth": Hyperparameter(width, False, (-4, 4), 0.4, WARP_PRIORS["growth"]),
        # A radial kernel's oblique direction, per width; the logits of the ANOVA kernel's shares.
        "ridge": Hyperparameter(width, False, (-50, 50), 0.5, StudentT(3, 0.5)),
        "importance": Hyperparameter(width, False, (-14, 6), 2.0, Shared(-1, 3)),
        # Further directions, per width, in which the gradients mostly lie, and how quickly it changes along each.
        "directions": Hyperparameter(width.repeat(DIRECTIONS)),
        "sharpness": Hyperparameter(one.repeat(DIRECTIONS), True, (-12, 3), 1.0, StudentT(1, 3)),
        # With directions, the slopes' columns have these lengthscales, times the first sharpness. Others hold 0.
        "remainder": Hyperparameter(width),
        # A factor on every lengthscale, by which a search moves very many at once.
        "reach": Hyperparameter(one, True, (-6, 6), 2.0, neutral=1.0),
        # 1 if the trend has a plane.
        "plane": Hyperparameter(one),
        # As for BoxCox.
        "power": Hyperparameter(one, False, (-1, 2), 0.3, start=0.5, neutral=1.0),
        "anchors": Hyperparameter(width.new_ones(3)),
        # As for Departure: its size, the bend of its closeness in each face's column, and its fade.
        "departure": Hyperparameter(one),
        "approach": Hyperparameter(width, False, (0, 12), 1.0, start=1.3),
        "fade": Hyperparameter(one),
        # Only in models from format 1: the share of the boundaries' values that fades in a layer, and its thickness.
        "slack": Hyperparameter(width.new_ones(2), True),
    }


class OwnKernel(Protocol):
    """A kernel that the user built, with hyperparameters of its own in place of the lengthscale."""

    def declarations(self, typical_lengthscale: Tensor) -> dict[str, Hyperparameter]: ...

    def prior(self, values: Values) -> Prior:
        """With any of its hyperparameters that are among the `values` replaced."""

    def log_prior(self, values: Values) -> Tensor | float: ...


class Calibration(NamedTuple):
    """What turns a fitted process's variance into an honest one."""

    variance_factor: float = 1.0
    student_t: bool = False
    """Whether the outputscale is an estimate in closed form, which makes predictions Student-t."""


@dataclass(frozen=True)
class Hyperparameters:
    """Those of one GP, or of a batch. `values` holds `... x size` tensors in raw units, and shapes are over `box`."""

    kernel: str | OwnKernel
    values: Values
    box: Tensor
    straight: Tensor | None = None
    """As for `Warp`."""
    calibration: Calibration = Calibration()
    weight: float = 1.0
    """Its share of an average."""

    def updated(self, kernel: Any = None, **values: Tensor | None) -> Hyperparameters:
        """None removes a value."""
        kept = {name: value for name, value in {**self.values, **values}.items() if value is not None}
        return replace(self, kernel=kernel or self.kernel, values=kept)

    @property
    def variance(self) -> Tensor:
        """The calibrated prior variance."""
        return self.calibration.variance_factor * self.values["outputscale"][..., 0]

    @property
    def is_plain(self) -> bool:
        """Whether the simulator itself is the GP."""
        return not self.values.keys() & {"power", "departure"}

    @property
    def has_one_sign(self) -> bool:
        return "departure" in self.values and bool(self.values["departure"].any())

    def told(self, data: TrainingData) -> TrainingData:
        """What of the data this GP uses."""
        return data.trusted if "sceptical" in self.values else data

    @property
    def squeeze(self) -> Squeeze | None:
        if (limits := self.values.get("limits")) is None:
            return None
        tail, middle = (self.values.get(name, 0 * limits)[..., None, :] for name in ("tail", "middle"))
        return Squeeze(self.box[0], self.box[1], limits, tail, middle)

    def error_sizes(self, factor: Tensor | float) -> ErrorSizes:
        """`factor` is that on the outputscale. An inferred error was estimated with it, and so shares it."""
        inferred, unit = self.values.get("error"), 0.3 * math.sqrt(self.box.shape[1]) * self.box.diff(dim=0)
        inferred = None if inferred is None else inferred * torch.as_tensor(factor)[..., None]
        return ErrorSizes(inferred, self.values.get("error_length"), unit)

    def output(self, data: TrainingData) -> OutputMap:
        values, departure, data = self.values, None, self.told(data)
        if "departure" in values:
            columns = [block.columns[0] for block in data.layout.blocks]
            at, blank = self.box.new_tensor([b.sites[0].location[0] for b in data.layout.blocks]), 0 * self.box[0]
            (lower, upper), squeeze = self.box[:, columns], self.squeeze and self.squeeze.on(columns)
            far, at = torch.where(2 * at > lower + upper, lower, upper), squeeze(at) if squeeze else at
            bend = values.get("approach", blank)[..., None, columns]
            fade = values["fade"][..., None] if "fade" in values else None
            closeness = Warp(at, far - at, bend, 0 * at, squeeze=squeeze)
            departure = Departure(data.boundaries, columns, closeness, fade, values["departure"])
        return OutputMap(BoxCox(values["power"], values["anchors"]) if "power" in values else None, departure)

    def prior(self, data: TrainingData, scale: Tensor | None = None, output: OutputMap | None = None) -> Prior:
        """The latent process before any run, with variance `scale`, by default 1."""
        values, width = {name: value[..., None, :] for name, value in self.values.items()}, self.box[1] - self.box[0]
        transform, departure = output = output or self.output(data)
        data = self.told(data)
        if "directions" in values:
            values["ridge"] = self.values["directions"].unflatten(-1, (DIRECTIONS, -1)) * values["sharpness"].mT
            remainder = values["remainder"] / values["sharpness"][..., :1]
            values["lengthscale"] = remainder.where(remainder > 0, values["lengthscale"])
        if "reach" in values:
            values["lengthscale"] = values["lengthscale"] * values["reach"]
        if "ridge" in values:
            values["ridge"] = values["ridge"] / width
        if isinstance(self.kernel, str):
            prior = Prior(KERNELS[self.kernel](values, () if departure else data.boundaries.fixed_columns))
        else:
            prior = self.kernel.prior(self.values)
        if values.keys() & {"stretch", "bend", "growth", "limits"}:
            bend, growth = values.get("stretch", values.get("bend", 0 * width)), values.get("growth", 0 * width)
            warp = Warp(self.box[0], width, bend, growth, self.straight, "stretch" in values, self.squeeze)
            prior = prior.warped(warp)
        trend: Any = Trend(data.trend.known, 1, data.trend.box, values["plane"]) if "plane" in values else data.trend
        if departure or transform:  # The flat prior makes the level immaterial, and the latent one is near zero.
            trend = replace(trend, known=0 * trend.known)
        if data.layout.approximate and not self.has_one_sign:
            own = self.values["outputscale"][..., 0]
            sizes, variance = self.error_sizes(1.0 if scale is None else scale / own), own if scale is None else scale
            variance = variance if prior.scale is None else variance * prior.scale
            prior = replace(prior, errors=discrepancies(data.boundaries, prior, output, sizes, variance))
        prior = prior.scaled(scale).with_trend(trend)
        slack = Slack(values["slack"][..., :1], values["slack"][..., 1:] * width) if "slack" in values else None
        return prior if departure else prior.on_boundaries(data.boundaries, slack, transform)

    def noise_of(self, values: Tensor, scales: Scales) -> Any:
        """The estimated variance of runs that gave these values."""
        if "noise_growth" not in self.values:
            return self.values.get("noise", 0.0)
        sizes = values.square() / (scales.level**2 + scales.spread**2) + 0.01  # A run near zero still has some.
        return self.values["noise"] * sizes ** self.values["noise_growth"]

    def noise(self, data: TrainingData, observations: Observations) -> Tensor:
        """The `... x N` variances of the rows, in raw units."""
        unstated = self.noise_of(observations.values, data.scales)
        noise = torch.where(observations.variance.isnan(), unstated, observations.variance)
        if "gradient_noise" in self.values:
            per_width = observations.from_gradients * observations.floor / (RESOLUTION * data.scales.spread) ** 2
            noise = noise + self.values["gradient_noise"] * per_width
        if "sample_noise" in self.values:
            noise = noise + self.values["sample_noise"] * (observations.source >= 0)
        return noise + observations.floor

    def main_directions(self, columns: tuple[int, ...]) -> Tensor:
        """The `... x c x r` raw steps along them."""
        steps = self.values["directions"].unflatten(-1, (DIRECTIONS, -1)) * self.box.diff(dim=0)
        return steps[..., : self.rank, list(columns)].mT

    @property
    def rank(self) -> int:
        directions = self.values.get("directions")
        return 0 if directions is None else int(directions.view(-1, DIRECTIONS, self.box.shape[1]).any(2).sum(1).max())

    def span(self, observations: Observations) -> Tensor | None:
        """`Observations.span`, if the slopes are exact and the other rows' errors independent."""
        shared = any(samples.error for samples in observations.boundaries.layout.samples)
        return None if shared or "gradient_noise" in self.values else observations.span

    def shared_errors(self, observations: Observations, gains: Any) -> Tensor | None:
        """The `... x N x N` latent covariance of the errors in samples, if they have any."""
        found: Any = None
        for source, samples in enumerate(observations.boundaries.layout.samples):
            if samples.error and (own := observations.source == source).any():
                sizes = self.error_sizes(self.calibration.variance_factor)
                block = sizes.of_samples(samples, observations.points) * mul(*as_pair(own * gains, own * gains, False))
                found = block if found is None else found + block
        return found

    def latent(self, observations: Observations, rows: Rows, output: OutputMap) -> tuple[Tensor, Any]:
        """The `... x N` latent values of the rows, and their changes per unit of the raw ones."""
        if self.is_plain:
            return observations.values, 1.0
        sizes = [segment.size for segment in rows]
        parts = map(output.latent, rows, observations.values.split(sizes, -1), observations.level.split(sizes, -1))
        values, gains = zip(*parts, strict=True)
        return join(values, -1, 1), join(gains, -1, 1)

    def posterior(
        self, data: TrainingData, observations: Observations, onto: Posterior | None = None
    ) -> Posterior | None:
        """The latent process given some rows, and any in `onto`. None if the output's map cannot represent them."""
        output = self.output(data)
        if onto is None:
            precision = data.level_is_unknown / (UNBOUNDED * self.variance.item())
            # The variance of a GP in an average may have grown until the fit's nugget absorbs the rounding of the runs.
            nugget = LEAST_NUGGET if self.kernel in STATIONARY or not isinstance(self.kernel, str) else FIT_NUGGET
            onto = Posterior(self.prior(data, self.variance, output), nugget=nugget, trend_precision=precision)
        if not len(observations):
            return onto
        values, gains = self.latent(observations, observations.rows, output)
        one_sign = output.transform is None or bool((observations.level * output.transform.typical > 0).all())
        if not (one_sign and math.isfinite((values * gains).sum())):
            return None
        noise = self.noise(data, observations) * gains**2
        return observations.assimilated(
            onto, values, noise, self.shared_errors(observations, gains), self.span(observations)
        )

    def process(self, data: TrainingData, latent: Posterior, centre: Posterior | None = None) -> Process:
        """The simulator's process, from the latent one."""
        if self.is_plain:
            return latent
        output, prior, boundaries = self.output(data), cast(Any, latent.prior), self.told(data).boundaries
        if boundaries.layout.approximate and self.has_one_sign and centre is None:
            errors = discrepancies(boundaries, prior, output, self.error_sizes(1.0), prior.scale)
            latent, centre = with_errors(latent, errors, self.values["departure"]), latent
        return Mapped(latent, output, VARIANCE_FLOOR * data.scales.spread**2, centre)
