"""A product kernel conditioned on a set of boundaries: its covariance, and the weights of its mean."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import add, mul

import torch
from torch import Tensor

from gpytorch_kb.algebra.factors import Factor, Gaussian, Pin, Stationary
from gpytorch_kb.algebra.groups import GroupAlgebra
from gpytorch_kb.algebra.rows import Pair, Rows, Segment, join, pad_one, restrict, row_kronecker
from gpytorch_kb.algebra.series import gaussian_sites
from gpytorch_kb.algebra.sites import AnchoredSites, OneSite, Sites, SlackSites, with_lengthscale
from gpytorch_kb.algebra.warp import Warp, Warped
from gpytorch_kb.boundaries.layout import Block, Layout
from gpytorch_kb.inputs import Wrt

Tiles = Callable[[Segment, Segment], Tensor]


def site_locations(layout: Layout, dim: int) -> Tensor:
    """Every block's sites in turn, as `S x dim` raw points. Other blocks' columns hold 0."""
    places = [dict(zip(block.columns, site.location, strict=True)) for block in layout.blocks for site in block.sites]
    rows = [[place.get(column, 0.0) for column in range(dim)] for place in places]
    return torch.tensor(rows, dtype=torch.float64).view(-1, dim)


def _sites(factor: Factor, block: Block, locations: Tensor) -> Sites:
    if isinstance(factor, Stationary) and [site.wrt for site in block.sites] == [()]:
        return OneSite(factor, block, locations)
    if isinstance(factor, Gaussian) and len(block.columns) == 1:
        return gaussian_sites(factor, block, locations)
    return AnchoredSites(factor, block, locations)


class ConditionedKernel:
    """The algebra for one setting of the hyperparameters.

    Args:
        factors: The base kernel, as factors over disjoint columns.
        layout: The boundaries.
        locations: `site_locations`, in the units of the points.
        warp: Applied to the points before the factors see them.
        slack: The share of the boundaries' values that fades within a layer, and its `1 x d` thickness.
    """

    def __init__(
        self,
        factors: Sequence[Factor],
        layout: Layout,
        locations: Tensor,
        warp: Warp | None = None,
        slack: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        self.factors, self.layout, self.warp = factors, layout, warp
        self._site_amplitudes: dict[Block, Tensor] = {}
        warped = warp(locations) if warp and layout.blocks else None
        locations = warped.points if warped else locations
        factor_of = {column: factor for factor in factors for column in factor.columns}
        sites, first, self._round_off = {}, 0, 0.0
        for block in layout.blocks:
            own = slice(first, first := first + len(block.sites))
            factor = factor_of[block.columns[0]]
            for site in block.sites:
                factor.require_smooth(site.wrt)
            sites[block] = _sites(factor, block, locations[..., own, :])
            # Only the RBF's own closed forms keep their relative accuracy everywhere.
            inexact = 1e-2 if isinstance(sites[block], AnchoredSites) else 0.0 if isinstance(factor, Gaussian) else 1e-8
            self._round_off = max(self._round_off, inexact)
            if slack is not None and isinstance(factor, Stationary):
                layer = _sites(with_lengthscale(factor, slack[1]), block, locations[..., own, :])
                sites[block] = SlackSites(sites[block], layer, slack[0])
            if warped:
                self._site_amplitudes[block] = warped.amplitude(block.columns)[own]
        self.groups = [GroupAlgebra(group, [sites[block] for block in group.blocks]) for group in layout.groups]
        # A lone site folds into its factor's own product, which saves an exponential.
        lone = [g.sites[0] for g in self.groups if len(g.sites) == 1 and isinstance(g.sites[0], OneSite)]
        self._separate = [group for group in self.groups if group.sites[0] not in lone]
        taken = {column for group in self._separate for column in group.columns}
        self._folded = [
            (factor, columns, [Pin(site.columns, site.locations) for site in lone if site.factor is factor])
            for factor in factors
            if (columns := [column for column in factor.columns if column not in taken])
        ]

    def _pair(self, x1: Tensor, x2: Tensor, diag: bool) -> Pair:
        parts = [(columns, factor.pair(x1, x2, columns, diag, pins)) for factor, columns, pins in self._folded]
        parts += [(list(group.columns), group.residual(x1, x2, diag)) for group in self._separate]
        active = {column for factor in self.factors for column in factor.columns}

        @cache
        def covariance(wrt1: Wrt, wrt2: Wrt) -> Tensor:
            product = reduce(mul, (pair(restrict(wrt1, columns), restrict(wrt2, columns)) for columns, pair in parts))
            return product if active.issuperset(wrt1 + wrt2) else 0 * product

        return covariance

    def round_off(self, rows: Rows) -> Tensor | float:
        """What to add to the rows' variances before taking a nugget from them, to cover the kernel's own error."""
        if not self._round_off:
            return 0.0
        lengths = self.factors[0].lengthscale.detach()[0]  # type: ignore[attr-defined]
        return torch.cat(
            [(self._round_off / lengths[list(wrt)].prod() ** 2).expand(points.shape[-2]) for points, wrt in rows]
        )

    def session(self) -> Session:
        return Session(self)


class Session:
    """Evaluations of a `ConditionedKernel` that share work between segments with the same points."""

    def __init__(self, kernel: ConditionedKernel) -> None:
        self.kernel = kernel
        # Tensors hash by identity, which is the sharing that is wanted.
        self._pair = cache(kernel._pair)
        self._warped: Callable[[Tensor], Warped] | None = cache(kernel.warp) if kernel.warp else None
        self._terms: dict[tuple[int, Wrt], list[tuple[Wrt, Tensor]]] = {}

    def _expand(self, warped: Warped, wrt: Wrt) -> list[tuple[Wrt, Tensor]]:
        if (id(warped), wrt) not in self._terms:
            self._terms[id(warped), wrt] = warped.terms(wrt)
        return self._terms[id(warped), wrt]

    def tile(self, first: Segment, second: Segment, diag: bool = False) -> Tensor:
        """The `... x n x m` covariance of two segments, or with `diag` its `... x n` row-by-row values."""
        for factor in self.kernel.factors:
            factor.require_smooth(first.wrt)
            factor.require_smooth(second.wrt)
        if self._warped is None:
            return self._pair(first.points, second.points, diag)(first.wrt, second.wrt)
        left, right = self._warped(first.points), self._warped(second.points)
        pair = self._pair(left.points, right.points, diag)
        terms = []
        for wrt1, scale1 in self._expand(left, first.wrt):
            across = [
                pair(wrt1, wrt2) * (s if diag else s[..., None, :]) for wrt2, s in self._expand(right, second.wrt)
            ]
            terms.append(reduce(add, across) * (scale1 if diag else scale1[..., None]))
        return reduce(add, terms)

    def covariance(self, rows1: Rows, rows2: Rows) -> Tensor:
        return join([join([self.tile(first, second) for second in rows2], -1) for first in rows1], -2)

    def variance(self, rows: Rows) -> Tensor:
        return join([self.tile(segment, segment, diag=True) for segment in rows], -1, 1).clamp_min(0)

    def weights(self, segment: Segment) -> list[Tensor]:
        """For each group, the `... x n x J` weights with which its projections enter the conditional mean."""
        warped = self._warped(segment.points) if self._warped else None
        by_group = []
        for group in self.kernel.groups:
            by_block = []
            for sites in group.sites:
                wrt = restrict(segment.wrt, sites.columns)
                if warped is None:
                    by_block.append(sites.weights(segment.points, wrt))
                else:
                    terms = warped.terms(wrt, sites.columns)
                    by_block.append(reduce(add, (k[..., None] * sites.weights(warped.points, w) for w, k in terms)))
            weights = group.weights(by_block)
            if warped is not None:
                scales = [self.kernel._site_amplitudes[sites.block] for sites in group.sites]
                if len(scales) > 1:
                    scales = [row_kronecker([pad_one(scale) for scale in scales])[group.group.known]]
                weights = weights / scales[0]
            by_group.append(weights)
        return by_group

    def interpolation(self, segment: Segment) -> Interpolation:
        return Interpolation(self.kernel.layout, segment, self.weights(segment))


class Interpolation:
    """P, which carries what is known on the boundaries to a segment's points. I - P is a product over groups."""

    def __init__(self, layout: Layout, segment: Segment, by_group: list[Tensor]) -> None:
        self.layout, self.segment, self.by_group = layout, segment, by_group

    def remainder(self, values: Tensor) -> Tensor:
        """(I - P) of `k` functions, from their `... x n x (1 + J) x k` values at the points and their projections.

        Taking one group at a time makes the cancellation on a boundary exact.
        """
        for weights in self.by_group:
            grid = values.unflatten(-2, (1 + weights.shape[-1], -1))
            if weights.shape[-1] == 1:  # The usual case, in one pass.
                own, projected = grid.unbind(-3)
                values = torch.addcmul(own, weights[..., None], projected, value=-1)
            else:
                values = (pad_one(-weights)[..., None, None] * grid).sum(-3)
        return values[..., 0, :]

    def remainder_of_one(self) -> Tensor:
        """The `... x n` values of (I - P) 1, at a cost that is linear in the number of groups."""
        points, wrt = self.segment
        moved = {column for block in self.layout.blocks for column in block.columns}
        remainder = points.new_full(points.shape[:-1], float(moved.issuperset(wrt)))
        for group, weights in zip(self.layout.groups, self.by_group, strict=True):
            own = {column for block in group.blocks for column in block.columns}.intersection(wrt)
            # A constant survives only the projections that take no derivative of it.
            survives = [not p.wrt and own <= p.fixed.keys() for p in group.projections]
            carried = weights if all(survives) else weights[..., survives]
            remainder = remainder * (float(not own) - carried.sum(-1))
        return remainder
