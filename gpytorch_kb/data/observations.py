"""The rows that carry information: missing, repeated and redundant ones are checked and left out."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.boundaries.agreement import GROSS_DISAGREEMENT, disagrees
from gpytorch_kb.boundaries.layout import Layout
from gpytorch_kb.boundaries.projected import BoundarySet, known_on, without
from gpytorch_kb.data.replicates import first_alike, pooled
from gpytorch_kb.data.runs import Runs, is_reducible, require_few_rows
from gpytorch_kb.data.scales import Scales
from gpytorch_kb.inputs import Wrt, across
from gpytorch_kb.kernels.rows import Rows, Segment, restrict
from gpytorch_kb.lazy import lazy
from gpytorch_kb.processes.posterior import Posterior, PosteriorMoments
from gpytorch_kb.processes.prior import with_known

BESIDE = 5e-3
"""A run within this share of the box's width of a boundary may be found to disagree with it."""
RESOLUTION = 1e-10
"""No observation is taken to be more precise than this share of its typical size."""
MOST_LAYERS, MOST_MERGED_ROWS = 4, 1000
FITTED_SAMPLES = 12
"""For each input, and for at least four: how many of a set of samples steer a fit."""


@dataclass(frozen=True)
class Observations:
    """`N` rows, sorted by `kind`, which indexes `wrts`. For `k` outputs, the numbers that differ are `k x 1 x N`."""

    boundaries: BoundarySet
    wrts: tuple[Wrt, ...]
    sites: Tensor
    """The `P x d` points at which anything was observed."""
    kind: Tensor
    site: Tensor
    values: Tensor
    variance: Tensor
    """NaN where it is to be inferred."""
    floor: Tensor
    run: Tensor
    """The index of the row's run, or -1."""
    beside: Tensor
    level: Tensor
    """The value of the row's run, or NaN."""
    source: Tensor
    """The index of the row's `BoundarySamples`, or -1."""
    spare: Tensor
    """Whether it is a sample that a fit does without."""
    place: Tensor
    """Its row among the runs, or among its samples or `Derivatives`."""
    repeats: Tensor
    """A row is the mean of the noisy runs at its point. This many of unknown variance came after the first."""
    scatter: Tensor
    """Their sum of squares about it."""

    def __len__(self) -> int:
        return len(self.kind)

    def __getitem__(self, chosen: Tensor) -> Observations:
        if chosen.dtype == torch.bool and chosen.all():
            return self
        return replace(self, **{field.name: getattr(self, field.name)[..., chosen] for field in fields(self)[3:]})

    @property
    def points(self) -> Tensor:
        return self.sites[self.site]

    @property
    def from_gradients(self) -> Tensor:
        return (self.run >= 0) & (self.kind > 0)

    @property
    def run_values(self) -> Tensor:
        return (self.source < 0) & (self.kind == 0)

    @property
    def has_outputs(self) -> bool:
        return self.values.ndim > 1

    @property
    def layer(self) -> Tensor:
        """The order in which the rows are assimilated. Samples that share an error stay together."""
        exact = self.beside.new_tensor([not each.error for each in self.boundaries.layout.samples] + [True])
        return (self.beside + 2 * self.spare) * exact[self.source]

    @lazy
    def rows(self) -> Rows:
        return self.segments(len(self))

    def segments(self, longest: int) -> Rows:
        """The rows in pieces of at most `longest`. Pieces at the same points hold the same tensor."""
        segments: list[Segment] = []
        held: dict[bytes, Tensor] = {}
        each = zip(self.wrts, self.site.split(self.kind.bincount(minlength=len(self.wrts)).tolist()), strict=True)

        def run_of(item: tuple[Wrt, Tensor]) -> Hashable:
            free = len(item[0]) == 1 and item[0][0] not in self.boundaries.fixed_columns
            return item[1].cpu().numpy().tobytes() if free else item[0]

        for _, group in itertools.groupby(((wrt, site) for wrt, site in each if len(site)), run_of):
            wrts, (site, *others) = zip(*group, strict=True)
            wrt = (tuple(own[0] for own in wrts),) if others else wrts[0]
            for piece in site.tensor_split(1 if others else -(-len(site) // longest)):
                points = self.sites[piece]
                segments.append(Segment(held.setdefault(points.cpu().numpy().tobytes(), points), wrt))
        return with_known(segments, self.boundaries)

    @lazy
    def span(self) -> Tensor | None:
        """For a `Reduction`, if one would save at least half of the slopes: a basis of the points' differences."""
        if not len(self) or not (columns := list(across(self.rows[-1].wrt))) or self.variance[self.kind > 0].any():
            return None
        points = self.sites[self.site.unique()][:, columns]
        derived = {c for s in self.rows[:-1] for c in s.wrt}
        if not is_reducible(len(points), len(columns)) or not derived.issubset(self.boundaries.fixed_columns):
            return None
        width = self.boundaries.limits.diff(dim=0)[:, columns]
        _, sizes, directions = torch.linalg.svd((points - points[:1]) / width, full_matrices=False)
        return (directions[: max(1, int((sizes > 1e-13 * sizes[0]).sum()))] * width).T

    @property
    def reduced_size(self) -> int:
        return len(self) - (
            0 if self.span is None else (len(self.span) - self.span.shape[1]) * len(self.rows[-1].points)
        )

    def assimilated(
        self, posterior: Posterior, values: Tensor, noises: Tensor, shared: Tensor | None, span: Tensor | None
    ) -> Posterior:
        """Condition on these rows: those away from the boundaries, those beside them, and spare samples."""
        may_reduce = span is not None and not posterior.layers
        if may_reduce and (reduced := posterior.given_reduced(self.rows, values, noises, span)):
            return reduced
        require_few_rows(len(self) + posterior.size)
        layers = self.layer
        for layer in layers.unique().tolist():
            part = self[layers == layer]
            chosen = slice(None) if part is self else layers == layer
            moments = posterior.at(part.rows)
            own = values[..., chosen]
            noise = noises[..., chosen]
            if layer and posterior.layers:
                noise = noise + part._disagreement(moments, own, noise)
            errors = None if layer or shared is None else shared[..., chosen, :][..., chosen]
            posterior = posterior.given(moments, own, noise, errors)
        # Each layer costs a little on every prediction, and merging copies the whole factor.
        is_worth_keeping = len(posterior.layers) <= MOST_LAYERS and posterior.size > MOST_MERGED_ROWS
        return posterior if is_worth_keeping else posterior.merged()

    def _disagreement(self, before: PosteriorMoments, values: Tensor, noise: Tensor) -> Tensor:
        """If any of these rows disagrees with the earlier ones, those of its kind get the largest squared error.

        Beside a boundary the prior variance is tiny, so a solver's small error would pass for a huge slope. So would
        the rounding of dense samples.
        """
        gaps = values - before.mean
        if self.has_outputs:  # Each has a variance of its own.
            ratios = before.process.squares() / before.process.degrees_of_freedom
            gaps = (gaps / ratios.sqrt()[..., None]).nan_to_num(0, 0, 0).abs().amax(0).view(-1, len(self)).squeeze(0)
        squares = gaps.square() * disagrees(gaps, before.variance + noise)
        kinds = self.kind.expand_as(squares)
        largest = squares.new_zeros(*squares.shape[:-1], len(self.wrts)).scatter_reduce(-1, kinds, squares, "amax")
        return largest.gather(-1, kinds)


class Contradiction(ValueError):
    """A run that is taken to be exact is not what is known at its point. Noise might explain the `gap`."""

    def __init__(self, message: str, gap: float = math.inf) -> None:
        super().__init__(message)
        self.gap = gap


class RepeatsDiffer(Contradiction):
    """Two exact runs at one point have different values."""


def observe(runs: Runs, boundaries: BoundarySet, scales: Scales) -> Observations:
    layout = boundaries.layout
    levels = torch.nn.functional.pad(runs.values, (0, 1), value=torch.nan)
    tables = [runs.X, *(extra.X for extra in runs.derivatives), *(samples.X.to(runs.X) for samples in layout.samples)]
    sites = torch.cat(tables)
    groups = defaultdict[Wrt, list[tuple[Tensor, ...]]](list)
    numbers, *others = torch.arange(len(sites), device=sites.device).split([*map(len, tables)])

    def add(wrt: Wrt, site: Tensor, values: Tensor, variance: Tensor, source: int = -1) -> None:
        none = torch.full_like(site, -1)
        place = torch.arange(len(site), device=site.device)
        order = place[np.random.default_rng(0).permutation(len(site))] if source >= 0 else none
        run = site if site is numbers else none
        spare = order >= FITTED_SAMPLES * max(4, boundaries.dim)
        groups[wrt].append((site, values, variance, run, none + 1 + source, spare, place))

    add((), numbers, runs.values, runs.variance[:, 0])
    sloped = (~runs.slopes.isnan()).any(0).nonzero().flatten().tolist()
    for column in sorted(sloped, key=lambda column: column not in boundaries.fixed_columns):
        add((column,), numbers, runs.slopes[:, column], torch.zeros_like(runs.values))
    for extra in runs.derivatives:
        add(extra.wrt, others.pop(0), extra.values, extra.variance)
    for number, samples in enumerate(layout.samples):
        y = samples.y.to(runs.values)
        add((), others.pop(0), y, torch.full_like(y, torch.nan if samples.error else 0.0), number)
    parts = []
    widths = scales.width.tolist()
    is_noisy = torch.nn.functional.pad(runs.variance[:, 0], (0, 1)) != 0
    for kind, (wrt, found) in enumerate(groups.items()):
        site, values, variance, run, source, spare, place = (torch.cat(column) for column in zip(*found, strict=True))
        points = sites[site]
        typical = scales.spread / math.prod(widths[column] for column in wrt)
        offset = _offset_from_known(points, values, variance, wrt, layout, scales)
        keep = ~values.isnan() & (offset > 0)
        may_differ = is_noisy[run] & bool(wrt)  # The gradients of noisy replicates are averaged.
        values = _merge_repeats(points, values, keep & (variance == 0), keep, may_differ, typical)
        is_first, values, variance, repeats, scatter = pooled(points, values, variance.masked_fill(source >= 0, 0.0))
        levels = levels if wrt else torch.cat([values[: len(runs.X)], levels[-1:]])
        floor = torch.full_like(values, (RESOLUTION * typical) ** 2)
        beside = offset < min(BESIDE, 4 * BESIDE / max(1, len(layout.boundaries)))
        kinds = torch.full_like(run, kind)
        level = levels[run].where(bool(wrt) & keep, values)
        columns = kinds, site, values, variance, floor, run, beside, level, source, spare, place, repeats, scatter
        parts.append((keep & is_first, *columns))
    keep, *joined = (torch.cat(column) for column in zip(*parts, strict=True))
    return Observations(boundaries, tuple(groups), sites, *joined)[keep]


def _offset_from_known(
    points: Tensor, values: Tensor, variance: Tensor, wrt: Wrt, layout: Layout, scales: Scales
) -> Tensor:
    """Each row's distance from a boundary that would make it redundant. Rows right on one must agree with it."""
    nearest = torch.full_like(values, torch.inf)
    for boundary in layout.boundaries:
        if restrict(wrt, tuple(boundary.fixed)) != boundary.wrt or boundary.error:
            continue
        offset = boundary.offset(points, scales.width) + 1e-100 * (not boundary.exact)  # Samples leave gaps.
        nearest = nearest.minimum(offset)
        on = ((offset == 0) & ~values.isnan() & ~variance.isnan()).nonzero()[:, 0]
        if not len(on):
            continue
        known = known_on(boundary, points[on], without(wrt, boundary.wrt), scales.bounds)
        # Slopes can be far above their typical size, and may have been differenced.
        gaps = ((values[on] - known).abs() - boundary.function.error(without(wrt, boundary.wrt))).clamp_min(0)
        if (wrong := disagrees(gaps, variance[on], scales.of_derivative(wrt) + bool(wrt) * known.abs())).any():
            row = (gaps * wrong).argmax()
            raise Contradiction(
                f"The run at {points[on[row]].tolist()} lies on {boundary} and disagrees with it: the "
                f"{f'derivative wrt={wrt}' if wrt else 'value'} is {values[on[row]]:.9g}, but the boundary gives "
                f"{known[row]:.9g}. Check the boundary's function and units, state the run's noise, or give the "
                'boundary error="infer".',
                math.inf if wrt else gaps[row].item(),
            )
    return nearest


def _merge_repeats(
    points: Tensor, values: Tensor, exact: Tensor, keep: Tensor, may_differ: Tensor, typical: float
) -> Tensor:
    """Average exact rows at one point into the first of them, and clear `keep` for the others."""
    rows = exact.nonzero()[:, 0]
    leaders = rows[first_alike(points[rows])]
    values = values.clone()
    gaps = values[rows] - values[leaders]
    for row in ((gaps.abs() > GROSS_DISAGREEMENT * typical) & ~may_differ[rows]).nonzero()[:1, 0]:
        raise RepeatsDiffer(
            f"The point {points[rows[row]].tolist()} was observed twice, as {values[leaders[row]]:.9g} and "
            f'{values[rows[row]]:.9g}. If the simulator is noisy, pass train_Yvar="infer" or the variances.'
        )
    keep[rows[rows != leaders]] = False
    return values.index_add_(0, leaders, gaps / leaders.bincount()[leaders])
