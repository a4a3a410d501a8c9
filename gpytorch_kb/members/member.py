"""One GP of an average, as its parts, and the processes that they make."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import partial
from operator import mul

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpytorch_kb.data.observations import RESOLUTION, Observations
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.kernels.product import SitesOf
from gpytorch_kb.kernels.rows import Rows, as_pair, join
from gpytorch_kb.kernels.squeeze import Squeeze
from gpytorch_kb.kernels.warp import Warp
from gpytorch_kb.lazy import lazy
from gpytorch_kb.members.categories import Likeness, with_categories
from gpytorch_kb.members.departures import Departure
from gpytorch_kb.members.errors import BoundaryErrors, Distrust
from gpytorch_kb.members.formula import FormulaInput
from gpytorch_kb.members.kernels import Columns, CommonFactor, Kernel
from gpytorch_kb.members.limits import Limits
from gpytorch_kb.members.loudness import Loudness
from gpytorch_kb.members.noise import GradientNoise, Noise, NoiseAllowance, PossibleNoise, RunNoise, SampleNoise
from gpytorch_kb.members.part import Part
from gpytorch_kb.members.transform import OutputTransform
from gpytorch_kb.members.trends import AddedTrend
from gpytorch_kb.members.variance import Calibration, Variance
from gpytorch_kb.members.warps import Bend, Growth, InputWarp
from gpytorch_kb.members.withheld import Withheld
from gpytorch_kb.processes.errors import Discrepancy, ErrorSizes, discrepancies
from gpytorch_kb.processes.maps import OutputMap
from gpytorch_kb.processes.prior import Prior


@dataclass(frozen=True, eq=False)
class Conditioning(Part):
    """Another way than the exact formula for a kernel to meet the boundaries."""

    slot = "conditioning"

    def sites_of(self, width: Tensor) -> SitesOf:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Member:
    """The simulator as `transform^-1(departure(trend + warped kernel))`, seen through noise. None leaves a step out.

    A batch of members is one `Member` whose parts' numbers have a batch dimension: see `batches`.
    """

    box: Tensor
    """The `2 x d` box over which its shapes are measured."""
    kernel: Kernel
    variance: Variance
    common_factor: CommonFactor | None = None
    likeness: Likeness | None = None
    warp: InputWarp | None = None
    growth: Growth | None = None
    limits: Limits | None = None
    formula: FormulaInput | None = None
    trend: AddedTrend | None = None
    transform: OutputTransform | None = None
    departure: Departure | None = None
    run_noise: RunNoise | None = None
    loudness: Loudness | None = None
    noise_allowance: NoiseAllowance | None = None
    possible_noise: PossibleNoise | None = None
    gradient_noise: GradientNoise | None = None
    sample_noise: SampleNoise | None = None
    errors: BoundaryErrors | None = None
    distrust: Distrust | None = None
    conditioning: Conditioning | None = None
    withheld: Withheld | None = None
    calibration: Calibration = Calibration()
    weight: float = 1.0
    """Its share of an average."""

    @classmethod
    def of(cls, box: Tensor, parts: Iterable[Part], calibration: Calibration, weight: float) -> Member:
        return cls(box, calibration=calibration, weight=weight, **{part.slot: part for part in parts})  # type: ignore[arg-type]

    @lazy
    def parts(self) -> list[Part]:
        return [part for field in fields(self) if isinstance(part := getattr(self, field.name), Part)]

    def with_parts(self, *parts: Part | None) -> Member:
        """Each takes its own slot. None changes nothing."""
        return replace(self, **{part.slot: part for part in parts if part is not None})  # type: ignore[arg-type]

    def rescaled(self, ratio: Tensor | float) -> Member:
        """With every variance that it has learnt multiplied by `ratio`."""
        return self.with_parts(*(part.rescaled(ratio) for part in self.parts))

    def widened(self, factor: float) -> Member:
        return replace(self, calibration=self.calibration.widened(factor))

    def uncalibrated(self) -> Member:
        return replace(self, calibration=Calibration(), weight=1.0, noise_allowance=None, possible_noise=None)

    def settled(self) -> Member:
        """With any common factor taken into the lengthscales."""
        if self.common_factor is None:
            return self
        return replace(self, kernel=self.kernel.shortened(self.common_factor.factor), common_factor=None)

    @property
    def noises(self) -> list[Noise]:
        return [part for part in self.parts if isinstance(part, Noise)]

    @property
    def is_plain(self) -> bool:
        """Whether the simulator itself is the GP."""
        return self.transform is None and self.departure is None

    @property
    def outputscale(self) -> Tensor:
        """`...`, before calibration."""
        return self.variance.outputscale[..., 0]

    def told(self, data: TrainingData) -> TrainingData:
        """What of the data this GP uses."""
        return data if self.distrust is None else data.trusted

    @property
    def _squeeze(self) -> Squeeze | None:
        return None if self.limits is None else self.limits.squeeze(self.box)

    def output(self, data: TrainingData) -> OutputMap:
        if self.departure is None:
            return OutputMap(self.transform, None)
        return OutputMap(self.transform, self.departure.from_faces(self.told(data), self.box, self._squeeze))

    def _warp(self) -> Warp | None:
        if not (self.warp or self.growth or self.limits or self.formula or self.loudness or self.likeness):
            return None
        none = torch.zeros_like(self.variance.outputscale * self.box[0])
        growth = none if self.growth is None else self.growth.growth
        growth = growth if self.loudness is None else self.loudness.added_to(growth)
        return (self.warp or Bend(none)).warp(self.box, growth[..., None, :], self._squeeze)

    def error_sizes(self, factor: Tensor | float) -> ErrorSizes:
        """`factor` is that on the outputscale. With no part, no error is inferred or has a length to learn."""
        none = self.box.new_empty(0)
        return (self.errors or BoundaryErrors(none, none)).sizes(self.box, factor)

    def discrepancies(self, data: TrainingData, prior: Prior, output: OutputMap, factor: Tensor) -> list[Discrepancy]:
        """Those of the approximate boundaries, for a `prior` that has yet to be scaled by `factor` outputscales."""
        variance = factor * self.outputscale * (1 if prior.scale is None else prior.scale)
        return discrepancies(self.told(data).boundaries, prior, output, self.error_sizes(factor), variance)

    @property
    def has_one_sign(self) -> bool:
        return self.departure is not None and self.departure.has_one_sign

    def _correlation(self, data: TrainingData, width: Tensor) -> Prior:
        """The kernel's columns are the inputs', then the places of any categories' levels, then any formula."""
        kernel = self.settled().kernel
        categories = data.scales.levels.categories
        boundaries = data.boundaries
        fixed = [column for column in boundaries.fixed_columns if column not in categories]
        free = [column for column in range(len(width)) if column not in fixed and column not in categories]
        warp = self._warp()
        derived = None
        if warp and self.likeness and (placed := [c for c in categories if c not in boundaries.fixed_columns]):
            warp = replace(warp, further=partial(self.likeness.coordinates, categories, placed, width))
            kernel = kernel.with_copies_of(placed)
            width = torch.cat([width, width[placed]])
        if self.formula is not None:
            derived = self.formula.derived_input(boundaries, self.transform)
            kernel = kernel.with_further_column()
            width = pad(width, (0, 1), value=1.0)
        columns = Columns([*free, *range(boundaries.dim, len(width))], fixed)
        prior = kernel.prior(width, columns, on_boundaries=self.departure is None)
        prior = replace(prior, warp=warp or prior.warp, derived=derived)
        return with_categories(prior, self, categories, boundaries.fixed_columns) if categories else prior

    def prior(self, data: TrainingData, factor: Tensor | float | None = None, output: OutputMap | None = None) -> Prior:
        """The latent process before any run. Its variance is `factor` times the outputscale, or 1 with no factor."""
        data = self.told(data)
        width = self.box[1] - self.box[0]
        prior = self._correlation(data, width)
        trend = data.trend if self.trend is None else self.trend.added_to(data.trend)
        if not self.is_plain:  # The flat prior makes the level immaterial, and the latent one is near zero.
            trend = replace(trend, known=self._level(data))
        prior = prior.with_trend(trend)
        if data.layout.approximate and not self.has_one_sign:
            own = torch.as_tensor(1.0 if factor is None else factor).to(width)
            prior = replace(prior, errors=self.discrepancies(data, prior, output or self.output(data), own))
        if self.conditioning is not None:
            prior = replace(prior, sites_of=self.conditioning.sites_of(width))
        scale = None if factor is None else factor * self.outputscale
        return prior.scaled(scale).on_boundaries(data.boundaries, self.transform)

    def _level(self, data: TrainingData) -> Tensor:
        """In a batch with no transform, the members that are no departure keep the runs' own."""
        if self.transform is None and self.departure is not None and self.departure.used.ndim > 1:
            return data.scales.level * (1 - self.departure.used[..., 0])
        return self.box.new_zeros(())

    def latent_rows(self, rows: Observations, segments: Rows, output: OutputMap) -> tuple[Tensor, Tensor | None]:
        """The `... x N` latent values of the rows, and any changes in them per unit of the raw ones."""
        if output.is_identity:
            return rows.values, None
        sizes = [segment.size for segment in segments]
        each = map(output.latent, segments, rows.values.split(sizes, -1), rows.level.split(sizes, -1))
        values, gains = zip(*each, strict=True)
        return join(values, -1, 1), join(gains, -1, 1)

    def latent(self, data: TrainingData, rows: Observations | None = None) -> Tensor:
        """What it emulates, at some rows, by default all."""
        rows = data.observations if rows is None else rows
        return self.latent_rows(rows, rows.rows, self.output(data))[0]

    def floor(self, data: TrainingData, rows: Observations) -> Tensor:
        """The variance of an exact row. A map magnifies it without limit in a far tail, so there it is relative."""
        if self.transform is None or rows.has_outputs:
            return rows.floor
        return rows.floor * (rows.level / (RESOLUTION * data.scales.spread)).square().clamp_max(1)

    def noise(self, data: TrainingData, rows: Observations) -> Tensor:
        """The `... x N` variances of the rows, in raw units."""
        stated = rows.variance.nan_to_num(0.0) + self.floor(data, rows)
        learnt = {noise.slot: noise.of(rows, data.scales) for noise in self.noises}
        if self.loudness is not None:
            learnt[RunNoise.slot] = learnt[RunNoise.slot] * self.loudness.of(rows, data.scales)
        return sum(learnt.values(), stated)

    def loudness_at(self, points: Tensor) -> Tensor:
        return (self.loudness or Loudness()).at(points)

    def noise_at(self, points: Tensor) -> Tensor:
        """The `... x m` variances that it has learnt for single runs at `m x d` points."""
        return self.loudness_at(points) * (0.0 if self.run_noise is None else self.run_noise.variance)

    def span(self, rows: Observations) -> Tensor | None:
        """`Observations.span`, if the slopes are exact and the other rows' errors independent."""
        shared = any(samples.error for samples in rows.boundaries.layout.samples)
        return None if shared or self.gradient_noise is not None else rows.span

    def shared_errors(self, rows: Observations, gains: Tensor | None, factor: Tensor | float = 1.0) -> Tensor | None:
        """The `... x N x N` latent covariance of the errors in samples, if they have any."""
        blocks = []
        for source, samples in enumerate(rows.boundaries.layout.samples):
            if samples.error and (own := rows.source == source).any():
                sizes = own if gains is None else own * gains
                covariance = self.error_sizes(factor).of_samples(samples, rows.points)
                blocks.append(covariance * mul(*as_pair(sizes, sizes, False)))
        return sum(blocks[1:], blocks[0]) if blocks else None
