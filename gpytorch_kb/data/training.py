"""Everything that a model has been told of one output."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpytorch_kb import tuning
from gpytorch_kb.boundaries import KnownFunction
from gpytorch_kb.boundaries.agreement import GROSS_DISAGREEMENT, require_agreement
from gpytorch_kb.boundaries.layout import Layout
from gpytorch_kb.boundaries.projected import BoundarySet, known_on
from gpytorch_kb.data.evidence import EvidenceSamples
from gpytorch_kb.data.gradient_check import warn_of_contradictions
from gpytorch_kb.data.observations import Observations, observe
from gpytorch_kb.data.runs import Runs
from gpytorch_kb.data.scales import Scales, boxes, level_and_spread
from gpytorch_kb.inputs import Names, Wrt
from gpytorch_kb.lazy import lazy
from gpytorch_kb.levels import Levels
from gpytorch_kb.processes.mean import ConditionalMean
from gpytorch_kb.processes.trend import Trend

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
        levels: Levels,
    ) -> TrainingData:
        """Check the boundaries, and find the scales. `spread` stands for the output's if nothing known varies."""
        if isinstance(trend, str) and trend not in DEGREES:
            raise ValueError(f'trend is {trend!r}. Use "auto", "constant", "linear", a number or a function.')
        trend = trend if isinstance(trend, str | KnownFunction) else KnownFunction(trend, "The trend")
        boundaries = layout.given
        stated = bounds is not None
        runs.require_few_rows()
        layout.require_within_limit(trend != "linear" if isinstance(trend, str) else trend.constant is not None)
        bounds, box = boxes(runs.sites, layout, bounds, levels)
        samples = EvidenceSamples(layout.boundaries, box, bounds, levels)
        level, seen = level_and_spread(
            runs, boundaries, torch.cat([samples.levels, *(s.y.to(box) for s in layout.samples)]), box[1] - box[0]
        )
        errors = sum(bool(each.error) for each in layout.stated)
        spread = seen or max(spread, 1e-6 * abs(level))
        scales = Scales(bounds, box, level, spread, stated, len(runs.X), errors, levels)
        require_agreement(boundaries, samples.probes, bounds, scales.spread)
        warn_of_contradictions(runs, scales.width, names)
        return cls(runs, BoundarySet(layout, bounds), trend, scales, samples, names, new_variance)

    @classmethod
    def at_scales(
        cls, runs: Runs, layout: Layout, trend: str | KnownFunction, scales: Scales, names: Names, new_variance: float
    ) -> TrainingData:
        """For data that has been checked before."""
        samples = EvidenceSamples(layout.boundaries, scales.box, scales.bounds, scales.levels)
        return cls(runs, BoundarySet(layout, scales.bounds), trend, scales, samples, names, new_variance)

    def rescaled(self, runs: Runs, keep_bounds: bool = False) -> TrainingData:
        """The same problem with other runs, which set its scales anew."""
        bounds = self.scales.bounds if self.scales.bounds_stated or keep_bounds else None
        spread = self.scales.spread
        levels = self.scales.levels
        return self.gather(runs, self.layout, self.stated_trend, bounds, self.names, self.new_variance, spread, levels)

    def plus(self, more: Runs) -> TrainingData:
        """With further runs, at the same scales."""
        runs = self.runs.plus(more)
        runs.require_few_rows()
        return replace(self, runs=runs)

    def for_outputs(self, boundaries: BoundarySet) -> TrainingData:
        """With boundaries that give the values of several outputs. The runs, and so the rows, stay those of one."""
        data = replace(self, boundaries=boundaries)
        data.__dict__["observations"] = self.observations
        return data

    def to(self, device: torch.device) -> TrainingData:
        scales = self.scales._replace(bounds=self.scales.bounds.to(device), box=self.scales.box.to(device))
        return self.at_scales(
            self.runs.to(device), self.layout, self.stated_trend, scales, self.names, self.new_variance
        )

    def with_noise(self, inferred: bool) -> TrainingData:
        """With every run that has no stated variance taken as noisy, or as exact."""
        unstated = self.runs.variance.nan_to_num(0.0) == 0
        variance = math.nan if inferred else 0.0
        if self.new_variance > 0 or math.isnan(self.new_variance) == inferred:
            return self
        runs = replace(self.runs, variance=self.runs.variance.masked_fill(unstated, variance))
        return replace(self, runs=runs, new_variance=variance)

    @lazy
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

    @lazy
    def observations(self) -> Observations:
        return observe(self.runs, self.boundaries, self.scales)

    @lazy
    def fitted_observations(self) -> Observations:
        """Rows beside a boundary do not steer a fit, since they may disagree with it, unless they are most of them."""
        rows = self.observations[~self.observations.spare]
        away = rows[~rows.beside]
        return away if 2 * len(away) >= len(rows) else rows

    @lazy
    def noise_on_boundaries(self) -> tuple[Tensor, Tensor]:
        """The points of the noisy runs that lie on an exact boundary and differ from it, and their gaps from it.

        They are no rows, since they say nothing of the simulator. A run that agrees may have come from the formula.
        """
        runs = self.runs
        known = self.runs.values.clone()
        for boundary in self.layout.boundaries if math.isnan(self.new_variance) else ():
            if boundary.exact and not boundary.wrt:
                on = (boundary.offset(runs.X, self.scales.width) == 0) & runs.variance[:, 0].isnan()
                known[on] = known_on(boundary, runs.X[on], (), self.scales.bounds)
        gaps = runs.values - known
        differs = gaps.abs() > GROSS_DISAGREEMENT * self.scales.spread
        return runs.X[differs], gaps[differs]

    @lazy
    def trend(self) -> Trend:
        stated = self.stated_trend
        box = self.scales.box
        categories = self.scales.levels.categories
        if isinstance(stated, str):
            return Trend(box.new_tensor(self.scales.level), DEGREES[stated], box, categories=categories)
        return Trend(
            partial(stated, box=self.scales.bounds) if stated.constant is None else box.new_tensor(stated.constant)
        )

    @property
    def plane_coefficients(self) -> int:
        further = sum(len(choice.labels) - 2 for choice in self.scales.levels.categories.values())
        return 1 + self.boundaries.dim + further

    @lazy
    def projected_coordinates(self) -> int:
        """How many numbers a point and the projections that its mean needs take up."""
        projects = ConditionalMean(self.trend, self.boundaries, None).projects or self.trend.degree > 0
        return self.boundaries.dim * (len(self.layout.projections) if projects else 1)

    @lazy
    def level_is_unknown(self) -> bool:
        """Whether there are derivatives, but no value to fix the constant that they leave open."""
        rows = self.observations
        sloped = len(rows) > 0 and (rows.kind > 0).all() and not len(self.samples.levels)
        return bool(sloped) and self.trend.degree >= 0

    @property
    def is_wide(self) -> bool:
        """Whether there are so many slopes that only the GPs that can reduce them are affordable."""
        return len(self.observations) > tuning.WIDE_ROWS and self.observations.span is not None

    @property
    def orders(self) -> list[Wrt]:
        """Every derivative that the kernel must be able to give."""
        return [*self.observations.wrts, *(boundary.wrt for boundary in self.layout.boundaries)]
