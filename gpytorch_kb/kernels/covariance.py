"""The covariance of one GP, or of a batch: a warp, then product kernels that may be conditioned on the boundaries.

The members of a batch are its last batch dimension. They share the warp's operations, and those with the same kind of
kernel form a *branch*, which shares that kernel's.
"""

from collections.abc import Sequence
from functools import cache, reduce
from operator import add
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gpytorch_kb.boundaries.layout import Block, Group
from gpytorch_kb.boundaries.projected import BoundarySet
from gpytorch_kb.inputs import Wrt, across
from gpytorch_kb.kernels.derived import DerivedInput, located
from gpytorch_kb.kernels.factors import Factor
from gpytorch_kb.kernels.product import Product, ProductPair, SitesOf
from gpytorch_kb.kernels.rows import (
    Rows,
    Segment,
    Side,
    along_batch,
    join,
    once_per_side,
    pad_one,
    restrict,
    row_kronecker,
    take,
)
from gpytorch_kb.kernels.slopes import Curvature, SlopedPair, SlopeTiles
from gpytorch_kb.kernels.warp import Warp, Warped


class Branch(NamedTuple):
    factors: Sequence[Factor]
    members: int = 1
    on_boundaries: bool = True
    """False for a kernel that is left as it is, because a map of the output makes its GP exact instead."""


@cache
def _keep_working_memory() -> None:
    """Until glibc has freed one block this large, it gives back each matrix's pages, which can double our time."""
    np.empty(30_000_000, np.uint8)  # Never touched, so it costs no memory.


def _block_amplitudes(warped: Warped, block: Block, first: int) -> Tensor:
    """The `... x 1 x p` factors from what the unwarped process has at a block's sites to what is known there."""
    if (squeeze := warped.warp.squeeze) is None or not any(site.wrt for site in block.sites):
        return warped.terms((), block.columns)[0][1][..., None, first : first + len(block.sites)]
    if any(site.wrt.count(column) > 1 and squeeze.limits[column] for site in block.sites for column in site.wrt):
        raise ValueError("An input with a limit can have a boundary of slopes, but not of curvatures. Use Derivatives.")
    each = [warped.terms(site.wrt, block.columns)[-1][1][..., first + s] for s, site in enumerate(block.sites)]
    return torch.stack(each, -1)[..., None, :]


def _site_amplitudes(warped: Warped, groups: Sequence[Group]) -> list[Tensor]:
    """Those factors for each group's projections."""
    found = []
    first = 0
    for group in groups:
        amplitudes = []
        for block in group.blocks:
            amplitudes.append(_block_amplitudes(warped, block, first))
            first += len(block.sites)
        if len(amplitudes) > 1:
            amplitudes = [row_kronecker([pad_one(amplitude) for amplitude in amplitudes])[..., group.known]]
        found += amplitudes
    return found


class _BranchPairs:
    """The branches' covariances, joined along the members."""

    def __init__(self, pairs: Sequence[ProductPair], sizes: Sequence[int], diag: bool) -> None:
        self.pairs = pairs
        self.sizes = sizes
        self.events = 1 if diag else 2
        self._joined: dict[tuple[Wrt, Wrt], Tensor] = {}

    def __call__(self, wrt1: Wrt, wrt2: Wrt) -> Tensor:
        if (wrt1, wrt2) not in self._joined:
            self._joined[wrt1, wrt2] = along_batch([pair(wrt1, wrt2) for pair in self.pairs], self.sizes, self.events)
        return self._joined[wrt1, wrt2]

    def _vectors(self, each: Sequence[Tensor]) -> Tensor:
        return along_batch(each, self.sizes, self.events + 1)

    def slopes(self, wrt: Wrt, columns: tuple[int, ...]) -> Tensor:
        return self._vectors([pair.slopes(wrt, columns) for pair in self.pairs])

    def curvature(self, columns: tuple[int, ...]) -> Curvature:
        each = [pair.curvature(columns) for pair in self.pairs]
        rank = max(len(own.terms) for own in each)
        terms = []
        for of_branches in zip(*(own.padded(rank) for own in each), strict=True):
            weights, lefts, rights = zip(*of_branches, strict=True)
            terms.append((self._vectors(weights), self._vectors(lefts), self._vectors(rights)))
        return Curvature(terms, self._vectors([own.diagonal for own in each]))


class Covariance:
    """At one value of the hyperparameters, and with a variance of 1. Its methods take located rows."""

    def __init__(
        self,
        branches: Sequence[Branch],
        warp: Warp | None,
        derived: DerivedInput | None,
        boundaries: BoundarySet | None,
        sites_of: SitesOf,
    ) -> None:
        _keep_working_memory()
        self.warp = warp
        self.derived = derived
        self.sizes = [branch.members for branch in branches]
        self.groups = boundaries.layout.groups if boundaries else []
        locations: Sequence[Tensor | None] = [None] * len(branches)
        if boundaries:
            boundaries.layout.require_covered({c for factor in branches[0].factors for c in factor.columns})
            warped = Warped(warp, boundaries.locations) if warp else None
            places = warped.points if warped else boundaries.locations
            locations = self._by_branch(places if derived is None else pad(places, (0, 1)))
            self._site_amplitudes = _site_amplitudes(warped, self.groups) if warped else []
        self.products = [
            Product(branch.factors, self.groups, own if branch.on_boundaries else None, sites_of)
            for branch, own in zip(branches, locations, strict=True)
        ]

    def _by_branch(self, points: Tensor) -> Sequence[Tensor]:
        """Only a warp gives each member points of its own."""
        if self.warp is None or len(self.sizes) == 1:
            return [points] * len(self.sizes)
        return points.split(self.sizes, -3)

    @once_per_side
    def _sides(self, side: Side) -> list[Side]:
        return [side if points is side.points else Side(points) for points in self._by_branch(side.points)]

    def _joined(self, each: Sequence[Tensor], events: int) -> Tensor:
        return each[0] if len(each) == 1 else along_batch(each, self.sizes, events)

    def locate(self, rows: Rows) -> Rows:
        """The rows with their warped points, which every later step shares."""
        segments: list[Segment] = []
        found: dict[int, tuple[Warped | None, Side]] = {}
        for points, wrt, known, *_, along in rows:
            for product in self.products if wrt else ():
                for factor in product.factors:
                    factor.require_smooth(wrt)
            if id(points) not in found:
                warped = located(self.warp, Segment(points, (), known), self.derived) if self.warp else None
                found[id(points)] = warped, Side(warped.points if warped else points)
            segments.append(Segment(points, wrt, known, *found[id(points)], along))
        return segments

    def factors_across(self, columns: tuple[int, ...]) -> list[Factor]:
        """For each branch, the one factor that can give the slopes across these columns. Empty if a branch has none."""
        factors = [product.factor_of.get(columns[0]) for product in self.products]
        able = [factor for factor in factors if factor and factor.max_order and set(factor.columns).issuperset(columns)]
        return able if len(able) == len(factors) and self.derived is None else []

    def _pair(self, x1: Side, x2: Side, diag: bool) -> SlopedPair:
        if len(self.products) == 1:
            return self.products[0].pair(x1, x2, diag)
        each = zip(self.products, self._sides(x1), self._sides(x2), strict=True)
        return _BranchPairs([product.pair(first, second, diag) for product, first, second in each], self.sizes, diag)

    def curvature(self, segment: Segment, scale: Tensor | None) -> Curvature:
        """Among the slopes of one located segment."""
        return SlopeTiles(self._pair(segment.side, segment.side, False), scale, False).curvature(segment, segment)

    def tiles(self, pairs: Sequence[tuple[Segment, Segment]], scale: Tensor | None, diag: bool = False) -> list[Tensor]:
        """The `... x n x m` covariance of each pair of segments, or with `diag` its `... x n` row-by-row values."""
        shared: dict[tuple[Side, Side], SlopedPair] = {}
        tiles = []
        for first, second in pairs:
            if flipped := bool(first.wrt and across(first.wrt) and not across(second.wrt)):
                first, second = second, first
            if (sides := (first.side, second.side)) not in shared:
                shared[sides] = self._pair(*sides, diag)
            if second.wrt and across(second.wrt):
                tile = SlopeTiles(shared[sides], scale, diag).tile(first, second)
                tiles.append(tile.mT if flipped else tile)
            else:
                tiles.append(_tile(shared[sides], first, second, scale, diag))
        return tiles

    def _weights_of(self, number: int, segment: Segment) -> Tensor:
        group = self.groups[number]
        warped = segment.warped
        each = []
        terms = [
            warped.terms(wrt, block.columns) if warped else [(wrt, None)]
            for block in group.blocks
            for wrt in [restrict(segment.wrt, block.columns)]
        ]
        by_branch = [[self._by_member(k) for _, k in own] for own in terms]
        for branch, (product, side) in enumerate(zip(self.products, self._sides(segment.side), strict=True)):
            if not product.groups:
                each.append(side.points.new_zeros(side.points.shape[-2], len(group.known)))
                continue
            by_block = []
            for sites, own, factors in zip(product.groups[number].sites, terms, by_branch, strict=True):
                weights = [sites.weights(side, wrt) for wrt, _ in own]
                if warped:
                    weights = [k[branch] * weight for k, weight in zip(factors, weights, strict=True)]
                by_block.append(reduce(add, weights))
            each.append(product.groups[number].weights(by_block))
        joined = self._joined(each, 2)
        return joined / self._site_amplitudes[number] if warped else joined

    def _by_member(self, coefficients: Tensor | None) -> Sequence[Tensor]:
        return () if coefficients is None else self._by_branch(coefficients[..., None])

    def weights(self, segment: Segment) -> list[Tensor]:
        """For each group, the `... x n x J` weights with which its projections enter the conditional mean."""
        return [self._weights_of(number, segment) for number in range(len(self.groups))]

    def round_off(self, rows: Rows) -> Tensor | float:
        """What to add to the rows' unit variances before taking a nugget from them, to cover the kernel's own error."""
        if not any(product.round_off for product in self.products):
            return 0.0
        return self._joined([join([_round_off(product, s) for s in rows], -1, 1) for product in self.products], 1)


def _round_off(product: Product, segment: Segment) -> Tensor:
    sizes = segment.points.new_full(segment.points.shape[-2:-1], product.round_off)
    if columns := across(segment.wrt):
        lengths = take(product.factor_of[columns[0]].lengthscale.detach(), columns)
        return (sizes / lengths.mT.square()).flatten(-2)
    for column in segment.wrt:
        sizes = sizes / product.factor_of[column].lengthscale.detach()[..., column].square()
    return sizes


def _tile(pair: SlopedPair, first: Segment, second: Segment, scale: Tensor | None, diag: bool) -> Tensor:
    """For one derivative at each side, by the chain rule through any warp."""
    if first.warped is None or second.warped is None:
        tile = pair(first.wrt, second.wrt)
        return tile if scale is None else tile * (scale[..., None] if diag else scale[..., None, None])
    terms = []
    rights = _right_terms(second.warped.terms(second.wrt), scale, diag)
    for wrt1, left in first.warped.terms(first.wrt):
        row = reduce(add, [pair(wrt1, wrt2) * right for wrt2, right in rights])
        left = left if diag else left.unsqueeze(-1)
        terms.append(row * left if row.requires_grad else row.mul_(left))
    return reduce(add, terms)


def _right_terms(terms: list[tuple[Wrt, Tensor]], scale: Tensor | None, diag: bool) -> list[tuple[Wrt, Tensor]]:
    terms = terms if scale is None else [(wrt, right * scale[..., None]) for wrt, right in terms]
    return terms if diag else [(wrt, right.unsqueeze(-2)) for wrt, right in terms]
