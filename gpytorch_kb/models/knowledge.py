"""What is known before any run, and the scales of the problem. None of it depends on a hyperparameter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpytorch_kb.algebra.conditioned import Interpolation, site_locations
from gpytorch_kb.algebra.evidence import BoundarySamples
from gpytorch_kb.algebra.rows import Segment
from gpytorch_kb.boundaries import KnownBoundary, KnownFunction
from gpytorch_kb.boundaries.agreement import require_agreement
from gpytorch_kb.boundaries.layout import Layout
from gpytorch_kb.boundaries.projected import Projector
from gpytorch_kb.inputs import Wrt
from gpytorch_kb.models.runs import Runs


class Scales(NamedTuple):
    """Fixed when a model is built, and kept when it is conditioned."""

    bounds: Tensor
    box: Tensor
    """Where the runs are expected. Unlike the default `bounds`, it ignores a distant boundary."""
    level: float
    spread: float
    bounds_stated: bool
    run_count: int
    """How many runs these scales come from."""

    @property
    def width(self) -> Tensor:
        return self.box[1] - self.box[0]

    def of_derivative(self, wrt: Wrt) -> float:
        """The typical size of a derivative."""
        return self.spread / self.width[list(wrt)].prod().item()


@dataclass(frozen=True)
class Knowledge:
    layout: Layout
    trend: str | KnownFunction
    scales: Scales
    samples: BoundarySamples

    @classmethod
    def gather(
        cls, boundaries: Sequence[KnownBoundary], trend: Any, runs: Runs, bounds: Tensor | None, spread: float = 1.0
    ) -> Knowledge:
        """`spread` stands for the output's if nothing that is known varies."""
        if isinstance(trend, str) and trend not in ("constant", "linear"):
            raise ValueError(f'trend is {trend!r}. Use "constant", "linear", a number or a function.')
        trend = trend if isinstance(trend, str | KnownFunction) else KnownFunction(trend, "The trend")
        layout = Layout(boundaries)
        layout.require_within_limit(_is_flat(trend))
        stated = bounds is not None
        bounds, box = _boxes(runs.sites, boundaries, bounds)
        samples = BoundarySamples(layout.boundaries, box, bounds)
        level, seen = _level_and_spread(runs, boundaries, samples.levels, box[1] - box[0])
        scales = Scales(bounds, box, level, seen or max(spread, 1e-6 * abs(level)), stated, len(runs.X))
        require_agreement(boundaries, samples.probes, bounds, scales.spread)
        return cls(layout, trend, scales, samples)

    @classmethod
    def at_scales(cls, layout: Layout, trend: str | KnownFunction, scales: Scales) -> Knowledge:
        return cls(layout, trend, scales, BoundarySamples(layout.boundaries, scales.box, scales.bounds))

    @property
    def dim(self) -> int:
        return self.scales.box.shape[1]

    @cached_property
    def locations(self) -> Tensor:
        return site_locations(self.layout, self.dim).to(self.scales.box)

    @cached_property
    def warpable(self) -> Tensor:
        """0 for a column in which a boundary gives a derivative, which a warp would mix with the value, else 1."""
        fixed = {column for boundary in self.layout.boundaries for column in boundary.wrt}
        return self.scales.box.new_tensor([column not in fixed for column in range(self.dim)])

    @cached_property
    def projector(self) -> Projector:
        return Projector(self.layout, self.dim)

    @cached_property
    def projection_count(self) -> int:
        needed = self.layout.level is None or not _is_flat(self.trend)
        return len(self.layout.projections) - 1 if needed else 0

    def _trend_functions(self, x: Tensor, wrt: Wrt) -> Tensor:
        """The default mean, then the basis functions."""
        if isinstance(self.trend, KnownFunction):
            return self.trend(x, wrt, self.scales.bounds)[..., None]
        level = x.new_tensor([0.0, 0.0] if wrt else [self.scales.level, 1.0]).expand(*x.shape[:-1], 2)
        if self.trend == "constant":
            return level
        width = self.scales.width
        if wrt:
            slopes = x.new_tensor([wrt == (column,) for column in range(self.dim)]) / width
            return torch.cat([level, slopes.expand_as(x)], -1)
        return torch.cat([level, (x - self.scales.box.mean(0)) / width], -1)

    def table(self, segment: Segment, mean: bool = True) -> Tensor:
        """The `... x n x (1 + J) x (1 + q)` default mean, less the boundaries' values, and basis at the projections.

        Without `mean`, only the basis is right, and none of the user's functions is called.
        """
        x, wrt = segment
        if not mean and isinstance(self.trend, KnownFunction):
            return x.new_zeros(*x.shape[:-1], 1 + self.projection_count, 1)
        if not self.projection_count:
            return self._trend_functions(x, wrt)[..., None, :]
        if _is_flat(self.trend):
            table = self.projector.of_one(wrt).to(x)[:, None] * self._trend_functions(x.new_empty(self.dim), ())
        else:
            table = self.projector.evaluate(self._trend_functions, x, wrt)
        if mean:
            known = self.projector.known(x, wrt, self.scales.bounds)
            table = table.expand(*known.shape, -1)
            # With the points innermost, the sums over projections run along long rows.
            gaps, basis = (table[..., 0] - known).movedim(-1, 0)[None], table[..., 1:].movedim((-1, -2), (0, 1))
            return torch.cat([gaps, basis]).movedim((0, 1), (-1, -2))
        return table.expand(*x.shape[:-1], -1, -1)

    def mean_and_basis(self, interpolation: Interpolation, table: Tensor) -> Tensor:
        """The `... x n x (1 + q)` prior mean and basis, given the boundaries."""
        if self.projection_count or not self.layout.boundaries:
            return interpolation.remainder(table)
        x, wrt = interpolation.segment
        flat = self._trend_functions(x, ())
        known = flat.new_tensor([self.layout.level, 0.0][: flat.shape[-1]])
        return (not wrt) * known + (flat - known) * interpolation.remainder_of_one()[..., None]


def _is_flat(trend: str | KnownFunction) -> bool:
    return trend == "constant" if isinstance(trend, str) else trend.constant is not None


def _with_room(box: Tensor) -> Tensor:
    """Widen any column in which nothing varies."""
    margin = (box[0] == box[1]) * box[0].abs().where(box[0] != 0, 1.0) / 2
    return torch.stack([box[0] - margin, box[1] + margin])


def _boxes(sites: Tensor, boundaries: Sequence[KnownBoundary], bounds: Tensor | None) -> tuple[Tensor, Tensor]:
    if bounds is not None:
        return bounds, torch.stack(torch.cat([bounds, sites]).aminmax(dim=0))
    box = (
        torch.stack(sites.aminmax(dim=0)) if len(sites) else sites.new_tensor([[0.0], [1.0]]).repeat(1, sites.shape[1])
    )
    bounds, (lower, upper) = box.clone(), box.clone()
    for column, at in (item for boundary in boundaries for item in boundary.fixed.items()):
        width = upper[column] - lower[column]
        distant = len(sites) > 4 and width > 0 and not lower[column] - width <= at <= upper[column] + width
        for grown in [bounds] if distant else [bounds, box]:
            grown[0, column].clamp_(max=at)
            grown[1, column].clamp_(min=at)
    return _with_room(bounds), _with_room(box)


def _level_and_spread(
    runs: Runs, boundaries: Sequence[KnownBoundary], sampled: Tensor, width: Tensor
) -> tuple[float, float]:
    """From the runs; failing that from the boundaries too, then the derivatives; failing all, 0 for both."""
    informative = ~runs.Y.isnan()
    for boundary in boundaries:
        informative &= bool(boundary.wrt) | (boundary.offset(runs.X, width) > 0)
    values = runs.Y[informative].unique()
    pooled = torch.cat([values, sampled])
    level = (values if len(values) > 2 else pooled).mean().nan_to_num(0.0).item()
    changes = [(runs.gradients * width).flatten(), *(d.values * width[list(d.wrt)].prod() for d in runs.derivatives)]
    for spread in (
        values.std() if len(values) > 2 else 0,
        pooled.std() if len(pooled) > 1 else 0,
        torch.cat(changes).square().nanmean().sqrt() / 3,
    ):
        if spread > 1e-14 * abs(level):
            return level, float(spread)
    return level, 0.0
