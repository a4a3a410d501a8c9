"""The combinatorics of a set of boundaries: which sites they use, and which projections they know.

A *block* is a set of columns that act as one. A *site* is a place in a block's columns, with a
derivative order. A *group* is a set of blocks joined by boundaries; groups do not interact.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from gpytorch_kb.boundaries.boundary import KnownBoundary
from gpytorch_kb.boundaries.samples import BoundarySamples
from gpytorch_kb.inputs import Wrt
from gpytorch_kb.lazy import lazy

MAX_PROJECTIONS = 20_000
MAX_GRID = 10 * MAX_PROJECTIONS


class Site(NamedTuple):
    location: tuple[float, ...]
    wrt: Wrt


class Block(NamedTuple):
    columns: tuple[int, ...]
    sites: tuple[Site, ...]


class Projection(NamedTuple):
    """Moves the columns in `fixed` to a place where `boundary` gives the derivative `wrt`. The identity has none."""

    fixed: dict[int, float]
    wrt: Wrt
    boundary: Any


def _precedence(boundary: KnownBoundary) -> tuple:
    """The greatest gives a corner. The least exact must, so that it cancels on the others. Else the cheapest does."""
    return () if boundary.exact else boundary.rank, boundary.function.constant is not None, len(boundary.wrt)


@dataclass
class Group:
    """Blocks, and for each boundary among them the site it takes in each block that it fixes."""

    blocks: list[Block]
    boundaries: list[KnownBoundary]
    takes: list[dict[int, int]]

    @lazy
    def shape(self) -> tuple[int, ...]:
        """The grid of projections. Along each block, 0 keeps the point's own place and s + 1 is site s."""
        return tuple(1 + len(block.sites) for block in self.blocks)

    @lazy
    def owners(self) -> np.ndarray:
        """For each grid point, the boundary that gives it, or -1. See `_precedence`."""
        if math.prod(self.shape) > MAX_GRID:
            raise ValueError(
                f"These overlapping boundaries span a grid of {math.prod(self.shape):,} projections per point, past "
                f"the limit of {MAX_GRID:,}. Keep the most informative boundaries, and add isolated points as runs."
            )
        owners = np.full(self.shape, -1)
        for number in sorted(range(len(self.takes)), key=lambda number: _precedence(self.boundaries[number])):
            takes = self.takes[number]
            owners[tuple(takes[b] + 1 if b in takes else slice(None) for b in range(len(self.blocks)))] = number
        return owners

    @lazy
    def known(self) -> np.ndarray:
        """The flat indices of the grid points that lie on a boundary."""
        return np.flatnonzero(self.owners >= 0)

    @lazy
    def partly_known(self) -> list[tuple[tuple[int, ...], np.ndarray, np.ndarray]]:
        """Each set of blocks whose sites are known only in part: the blocks, the flat indices, which are known."""
        flat = np.arange(self.owners.size).reshape(self.shape)
        found = []
        for on_sites in itertools.product((False, True), repeat=len(self.blocks)):
            indices = flat[tuple(slice(1, None) if on else slice(1) for on in on_sites)].ravel()
            known = self.owners.flat[indices] >= 0
            if known.any() and not known.all():
                found.append((tuple(np.flatnonzero(on_sites).tolist()), indices, known))
        return found

    @lazy
    def projections(self) -> list[Projection]:
        """The known grid points, in the order of `known`."""
        projections = []
        for index in zip(*np.unravel_index(self.known, self.shape), strict=True):
            chosen = [(block, block.sites[i - 1]) for block, i in zip(self.blocks, index, strict=True) if i]
            fixed = {c: at for block, site in chosen for c, at in zip(block.columns, site.location, strict=True)}
            wrt = tuple(sorted(column for _, site in chosen for column in site.wrt))
            projections.append(Projection(fixed, wrt, self.boundaries[self.owners[index]]))
        return projections


class Layout:
    """A set of boundaries, sorted into groups.

    Args:
        stated: Boundaries and samples, with their columns as indices.
        separate: Whether each column is a block of its own, as it must be if each has its own factor.
    """

    def __init__(self, stated: Sequence[KnownBoundary | BoundarySamples], separate: bool = False) -> None:
        self.stated = tuple(stated)
        self.separate = separate
        self.given = tuple(each for each in stated if isinstance(each, KnownBoundary))
        self.samples = tuple(each for each in stated if isinstance(each, BoundarySamples))
        self.boundaries = _essential(self.given)
        self.approximate = [boundary for boundary in self.boundaries if not boundary.exact]
        self.groups = _groups(self.boundaries, separate)
        self.blocks = [block for group in self.groups for block in group.blocks]
        levels = {boundary.function.constant for boundary in self.boundaries if not boundary.wrt} or {0.0}
        flat = len(levels) == 1 and all(b.function.constant == 0 for b in self.boundaries if b.wrt)
        self.level: float | None = levels.pop() if flat else None
        """The one number that agrees with every boundary, if there is one. It needs no projections."""
        self.require_within_limit(constant_trend=True)

    @property
    def originals(self) -> tuple[Any, ...]:
        """What the user gave, with samples in place of the boundaries that emulate them."""
        return tuple(getattr(each, "samples", None) or each for each in self.stated)

    @lazy
    def emulated_samples(self) -> int:
        return sum(len(boundary.samples.X) for boundary in self.boundaries if boundary.samples)

    def require_covered(self, columns: Collection[int]) -> None:
        if missing := sorted({column for block in self.blocks for column in block.columns}.difference(columns)):
            raise ValueError(
                f"A boundary fixes column {missing[0]}, but the kernel acts on columns {sorted(columns)}. "
                "Boundaries count columns in the full input, from 0, and may fix only active ones."
            )

    def require_within_limit(self, constant_trend: bool) -> None:
        count = math.prod(1 + len(group.known) for group in self.groups) - 1
        if count > MAX_PROJECTIONS and not (constant_trend and self.level is not None):
            raise ValueError(
                f"These boundaries need {count:,} evaluations per point, past the limit of {MAX_PROJECTIONS:,}. Keep "
                "the most informative ones. Boundaries that all equal one number, under a constant trend, need none."
            )

    @lazy
    def projections(self) -> list[Projection]:
        """Every combination of the groups' projections, from the identity on, with the last group fastest."""
        combined = [Projection({}, (), None)]
        for choice in itertools.product(*([None, *group.projections] for group in self.groups)):
            if parts := [part for part in choice if part]:
                fixed = {column: at for part in parts for column, at in part.fixed.items()}
                wrt = tuple(sorted(column for part in parts for column in part.wrt))
                combined.append(Projection(fixed, wrt, max((part.boundary for part in parts), key=_precedence)))
        return combined


def _site(boundary: KnownBoundary, columns: Sequence[int]) -> Site:
    return Site(tuple(boundary.fixed[c] for c in columns), tuple(c for c in boundary.wrt if c in columns))


def contains(outer: KnownBoundary, inner: KnownBoundary) -> bool:
    return all(column in inner.fixed and _site(outer, [column]) == _site(inner, [column]) for column in outer.fixed)


def _essential(boundaries: Sequence[KnownBoundary]) -> list[KnownBoundary]:
    """The boundaries that no other contains, in an order that does not depend on the order given."""
    kept: list[KnownBoundary] = []
    for boundary in sorted(boundaries, key=lambda b: (len(b.fixed), list(b.fixed.items()), b.wrt, b.doubt)):
        if not (around := [other for other in kept if contains(other, boundary)]):
            kept.append(boundary)
        elif all(other.doubt > boundary.doubt for other in around):
            raise ValueError(
                f"{boundary} lies within {around[0]}, which is less exact. Give the first as samples, with "
                ".sampled(bounds, n)."
            )
    return kept


def _groups(boundaries: list[KnownBoundary], separate: bool) -> list[Group]:
    joined = DisjointSet(sorted({column for boundary in boundaries for column in boundary.fixed}))
    for boundary in boundaries:
        for pair in itertools.pairwise(boundary.fixed):
            joined.merge(*pair)
    groups = []
    for columns in joined.subsets():
        members = [boundary for boundary in boundaries if columns & boundary.fixed.keys()]
        alike = defaultdict(list)  # Columns that tell the boundaries apart in the same way act as one.
        for column in sorted(columns):
            sites = [_site(boundary, [column]) if column in boundary.fixed else None for boundary in members]
            alike[separate and column, *(site and sites.index(site) for site in sites)].append(column)
        blocks = [
            Block(tuple(block), tuple(dict.fromkeys(_site(b, block) for b in members if block[0] in b.fixed)))
            for block in alike.values()
        ]
        takes = [
            {i: sites.index(_site(b, block)) for i, (block, sites) in enumerate(blocks) if block[0] in b.fixed}
            for b in members
        ]
        groups.append(Group(blocks, members, takes))
    return groups
