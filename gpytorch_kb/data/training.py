"""Everything that a model has been told."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from gpytorch_kb.boundaries import KnownFunction
from gpytorch_kb.boundaries.agreement import require_agreement
from gpytorch_kb.boundaries.layout import Layout
from gpytorch_kb.boundaries.projected import BoundarySet
from gpytorch_kb.data.evidence import EvidenceSamples
from gpytorch_kb.data.gradient_check import warn_of_contradictions
from gpytorch_kb.data.observations import Observations, observe
from gpytorch_kb.data.runs import Runs
from gpytorch_kb.data.scales import Scales, boxes, level_and_spread
from gpytorch_kb.inputs import Names, Wrt
from gpytorch_kb.processes.prior import Prior
from gpytorch_kb.processes.trend import Trend

WIDE = 1500
DEGREES = {"auto": 0, "constant": 0, "linear": 1}


@dataclass(frozen=True)
class TrainingData:
    runs: Runs
    boundaries: BoundarySet
    stated_trend: str | KnownFunction
    scales: Scales
    samples: EvidenceSamples
    names: Names
    new_variance: float
    """The noise variance of a further run. NaN stands for the inferred one."""

    @classmethod
    def gather(
        cls,
        runs: Runs,
        layout: Layout,
        trend: Any,
        bounds: Tensor | None,
        names: Names,
        new_variance: float,
        spread: float,
    ) -> TrainingData:
        """Check it all, and find its scales. `spread` stands for the output's if nothing that is known varies."""
        if isinstance(trend, str) and trend not in DEGREES:
            raise ValueError(f'trend is {trend!r}. Use "auto", "constant", "linear", a number or a function.')
        trend = trend if isinstance(trend, str | KnownFunction) else KnownFunction(trend, "The trend")
        boundaries, stated = layout.given, bounds is not None
        layout.require_within_limit(trend != "linear" if isinstance(trend, str) else trend.constant is not None)
        bounds, box = boxes(runs.sites, layout, bounds)
        samples = EvidenceSamples(layout.boundaries, box, bounds)
        level, seen = level_and_spread(
            runs, boundaries, torch.cat([samples.levels, *(s.y.to(box) for s in layout.samples)]), box[1] - box[0]
        )
        errors = sum(bool(each.error) for each in layout.stated)
        scales = Scales(bounds, box, level, seen or max(spread, 1e-6 * abs(level)), stated, len(runs.X), errors)
        require_agreement(boundaries, samples.probes, bounds, scales.spread)
        data = cls(runs, BoundarySet(layout, bounds), trend, scales, samples, names, new_variance)
        len(data.observations)  # Runs that contradict each other or a boundary are refused at once.
        warn_of_contradictions(runs, scales.width, names)
        return data

    @classmethod
    def at_scales(
        cls, runs: Runs, layout: Layout, trend: str | KnownFunction, scales: Scales, names: Names, new_variance: float
    ) -> TrainingData:
        """For data that has been checked before."""
        samples = EvidenceSamples(layout.boundaries, scales.box, scales.bounds)
        return cls(runs, BoundarySet(layout, scales.bounds), trend, scales, samples, names, new_variance)

    def rescaled(self, runs: Runs, keep_bounds: bool = False) -> TrainingData:
        """The same problem with other runs, which set its scales anew."""
        bounds = self.scales.bounds if self.scales.bounds_stated or keep_bounds else None
        return self.gather(
            runs, self.layout, self.stated_trend, bounds, self.names, self.new_variance, self.scales.spread
        )

    def plus(self, more: Runs) -> TrainingData:
        """With further runs, at the same scales."""
        return replace(self, runs=self.runs.plus(more))

    def with_noise(self, inferred: bool) -> TrainingData:
        """With every run that has no stated variance taken as noisy, or as exact."""
        unstated, variance = self.runs.variance.nan_to_num(0.0) == 0, math.nan if inferred else 0.0
        if self.new_variance > 0 or math.isnan(self.new_variance) == inferred:
            return self
        runs = replace(self.runs, variance=self.runs.variance.masked_fill(unstated, variance))
        return replace(self, runs=runs, new_variance=variance)

    @cached_property
    def _trusted(self) -> TrainingData | None:
        kept = [each for each in self.layout.stated if each.error != "infer" or each in self.layout.samples]
        if len(kept) == len(self.layout.stated):
            return None
        layout = Layout(kept, self.layout.separate)
        return self.at_scales(self.runs, layout, self.stated_trend, self.scales, self.names, self.new_variance)

    @property
    def trusted(self) -> TrainingData:
        """Without the boundaries whose error is inferred, since they may be plain wrong."""
        return self._trusted or self

    @property
    def layout(self) -> Layout:
        return self.boundaries.layout

    @cached_property
    def observations(self) -> Observations:
        return observe(self.runs, self.boundaries, self.scales)

    @cached_property
    def fitted_observations(self) -> Observations:
        """Rows beside a boundary do not steer a fit, since they may disagree with it, unless they are most of them."""
        rows = self.observations[~self.observations.spare]
        return away if 2 * len(away := rows[~rows.beside]) >= len(rows) else rows

    @cached_property
    def trend(self) -> Trend:
        stated, box = self.stated_trend, self.scales.box
        if isinstance(stated, str):
            return Trend(box.new_tensor(self.scales.level), DEGREES[stated], box)
        return Trend(
            partial(stated, box=self.scales.bounds) if stated.constant is None else box.new_tensor(stated.constant)
        )

    @cached_property
    def projected_coordinates(self) -> int:
        """How many numbers a point and the projections that its mean needs take up."""
        projects = Prior([], trend=self.trend).on_boundaries(self.boundaries).projects or self.trend.degree > 0
        return self.boundaries.dim * (len(self.layout.projections) if projects else 1)

    @cached_property
    def level_is_unknown(self) -> bool:
        """Whether there are derivatives, but no value to fix the constant that they leave open."""
        rows = self.observations
        sloped = len(rows) > 0 and (rows.kind > 0).all() and not len(self.samples.levels)
        return bool(sloped) and self.trend.degree >= 0

    @property
    def is_wide(self) -> bool:
        """Whether there are so many slopes that only the GPs that can reduce them are affordable."""
        return len(self.observations) > WIDE and self.observations.span is not None

    @property
    def orders(self) -> list[Wrt]:
        """Every derivative that the kernel must be able to give."""
        return [*self.observations.wrts, *(boundary.wrt for boundary in self.layout.boundaries)]
