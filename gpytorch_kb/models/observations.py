"""The rows that carry information: missing, repeated and redundant ones are checked and left out."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.algebra.rows import Segment, restrict
from gpytorch_kb.boundaries.agreement import GROSS_DISAGREEMENT
from gpytorch_kb.boundaries.projected import known_on, without
from gpytorch_kb.inputs import Wrt
from gpytorch_kb.models.knowledge import Knowledge
from gpytorch_kb.models.runs import Runs

BESIDE = 5e-3
"""A run within this share of the box's width of a boundary may be found to disagree with it."""
RESOLUTION = 1e-10
"""No observation is taken to be more precise than this share of its typical size."""


@dataclass(frozen=True)
class Observations:
    """`N` rows, sorted by `kind`, which indexes `wrts`."""

    wrts: tuple[Wrt, ...]
    kind: Tensor
    points: Tensor
    values: Tensor
    variance: Tensor
    """NaN where it is to be inferred."""
    floor: Tensor
    run: Tensor
    """The index of the row's run, or -1."""
    beside: Tensor

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, chosen: Tensor) -> Observations:
        return Observations(self.wrts, *(getattr(self, field.name)[chosen] for field in fields(self)[1:]))

    def noise(self, inferred: Tensor) -> Tensor:
        return torch.where(self.variance.isnan(), inferred, self.variance) + self.floor

    @cached_property
    def rows(self) -> list[Segment]:
        return self.segments(len(self))

    def segments(self, longest: int) -> list[Segment]:
        """The rows in pieces of at most `longest`. Pieces at the same points hold the same tensor."""
        segments: list[Segment] = []
        counts = self.kind.bincount(minlength=len(self.wrts)).tolist()
        for wrt, points in zip(self.wrts, self.points.split(counts), strict=True):
            for piece in points.tensor_split(-(-len(points) // longest)) if len(points) else ():
                twins = (seen for seen, _ in segments if seen.shape == piece.shape and torch.equal(seen, piece))
                segments.append(Segment(next(twins, piece), wrt))
        return segments


def observe(runs: Runs, knowledge: Knowledge) -> Observations:
    numbers, exact = torch.arange(len(runs.X), device=runs.X.device), torch.zeros_like(runs.Y)
    sources: dict[Wrt, list[tuple[Tensor, ...]]] = defaultdict(list)
    sources[()].append((runs.X, runs.Y, runs.variance, numbers))
    for column in (~runs.gradients.isnan()).any(0).nonzero().flatten().tolist():
        sources[column,].append((runs.X, runs.gradients[:, column], exact, numbers))
    for extra in runs.derivatives:
        sources[extra.wrt].append((extra.X, extra.values, extra.variance, numbers.new_full(extra.values.shape, -1)))
    parts = []
    for kind, (wrt, found) in enumerate(sources.items()):
        points, values, variance, run = (torch.cat(column) for column in zip(*found, strict=True))
        offset = _offset_from_known(points, values, variance, wrt, knowledge)
        typical = knowledge.scales.of_derivative(wrt)
        keep = ~values.isnan() & (offset > 0)
        values = _merge_repeats(points, values, keep & (variance == 0), keep, typical)
        floor = torch.full_like(values, (RESOLUTION * typical) ** 2)
        beside = offset < min(BESIDE, 4 * BESIDE / max(1, len(knowledge.layout.boundaries)))
        parts.append(
            [part[keep] for part in (torch.full_like(run, kind), points, values, variance, floor, run, beside)]
        )
    return Observations(tuple(sources), *(torch.cat(column) for column in zip(*parts, strict=True)))


def _offset_from_known(points: Tensor, values: Tensor, variance: Tensor, wrt: Wrt, knowledge: Knowledge) -> Tensor:
    """Each row's distance from a boundary that would make it redundant. Rows right on one must agree with it."""
    scales = knowledge.scales
    nearest = torch.full_like(values, torch.inf)
    for boundary in knowledge.layout.boundaries:
        if restrict(wrt, list(boundary.fixed)) != boundary.wrt:
            continue
        offset = boundary.offset(points, scales.width)
        nearest = nearest.minimum(offset)
        on = ((offset == 0) & ~values.isnan() & ~variance.isnan()).nonzero()[:, 0]
        known = known_on(boundary, points[on], without(wrt, boundary.wrt), scales.bounds)
        allowed = GROSS_DISAGREEMENT * scales.of_derivative(wrt) + 5 * variance[on].sqrt()
        if wrt:  # Slopes can be far above their typical size, and may have been differenced.
            allowed = allowed + GROSS_DISAGREEMENT * known.abs() + boundary.function.error(without(wrt, boundary.wrt))
        for row in ((values[on] - known).abs() > allowed).nonzero()[:1, 0]:
            raise ValueError(
                f"The run at {points[on[row]].tolist()} lies on {boundary} and disagrees with it: the "
                f"{f'derivative wrt={wrt}' if wrt else 'value'} is {values[on[row]]:.9g}, but the boundary gives "
                f"{known[row]:.9g}. Check the boundary's function and units, or state the run's noise."
            )
    return nearest


def _merge_repeats(points: Tensor, values: Tensor, exact: Tensor, keep: Tensor, typical: float) -> Tensor:
    """Average exact rows at one point into the first of them, and clear `keep` for the others."""
    rows = exact.nonzero()[:, 0]
    first_column = points[rows, 0].cpu().numpy()
    if len(np.unique(first_column)) == len(rows):
        return values
    _, first, group = np.unique(points[rows].cpu().numpy() + 0.0, axis=0, return_index=True, return_inverse=True)
    leaders, values = rows[first[group]], values.clone()
    gaps = values[rows] - values[leaders]
    for row in (gaps.abs() > GROSS_DISAGREEMENT * typical).nonzero()[:1, 0]:
        raise ValueError(
            f"The point {points[rows[row]].tolist()} was observed twice, as {values[leaders[row]]:.9g} and "
            f'{values[rows[row]]:.9g}. If the simulator is noisy, pass train_Yvar="infer" or the variances.'
        )
    keep[rows[rows != leaders]] = False
    return values.index_add_(0, leaders, gaps / leaders.bincount()[leaders])
