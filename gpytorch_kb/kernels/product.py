"""A product kernel, warped and conditioned on a set of boundaries: its covariance, and the weights of its mean."""

from collections.abc import Sequence
from functools import cache, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.boundaries.layout import Block
from gpytorch_kb.boundaries.projected import BoundarySet
from gpytorch_kb.inputs import across
from gpytorch_kb.kernels.factors import Factor, Stationary
from gpytorch_kb.kernels.groups import GroupAlgebra
from gpytorch_kb.kernels.rows import Pair, Rows, Segment, Side, join, pad_one, restrict, row_kronecker, take, total
from gpytorch_kb.kernels.series import gaussian_sites
from gpytorch_kb.kernels.sites import AnchoredSites, OneSite, Sites, SlackSites, with_lengthscale
from gpytorch_kb.kernels.slopes import Curvature, SlopeTiles
from gpytorch_kb.kernels.stationary import Gaussian
from gpytorch_kb.kernels.warp import Warp, Warped


class Slack(NamedTuple):
    """The `... x 1 x 1` share of the boundaries' values that fades within a layer, and its `... x 1 x d` thickness."""

    share: Tensor
    thickness: Tensor


@cache
def _keep_working_memory() -> None:
    """Until glibc has freed one block this large, it gives back each matrix's pages, which can double our time."""
    np.empty(30_000_000, np.uint8)  # Never touched, so it costs no memory.


def _sites(factor: Factor, block: Block, locations: Tensor) -> Sites:
    if isinstance(factor, Stationary) and [site.wrt for site in block.sites] == [()]:
        return OneSite(factor, block, locations)
    if isinstance(factor, Gaussian) and len(block.columns) == 1:
        return gaussian_sites(factor, block, locations)
    return AnchoredSites(factor, block, locations)


def _amplitudes(warped: Warped, block: Block, own: slice) -> Tensor:
    """The `... x 1 x p` factors from what the unwarped process has at a block's sites to what is known there."""
    if (squeeze := warped.warp.squeeze) is None or not any(site.wrt for site in block.sites):
        return warped.terms((), block.columns)[0][1][..., None, own]
    if any(site.wrt.count(column) > 1 and squeeze.limits[column] for site in block.sites for column in site.wrt):
        raise ValueError("An input with a limit can have a boundary of slopes, but not of curvatures. Use Derivatives.")
    each = [warped.terms(site.wrt, block.columns)[-1][1][..., own.start + s] for s, site in enumerate(block.sites)]
    return torch.stack(each, -1)[..., None, :]


class ProductCovariance:
    """The formula of docs/mathematics.md, at one value of the hyperparameters. Its methods take located rows."""

    def __init__(
        self,
        factors: Sequence[Factor],
        warp: Warp | None,
        boundaries: BoundarySet | None = None,
        slack: Slack | None = None,
    ) -> None:
        _keep_working_memory()
        self.factors, self.warp, self._round_off = factors, warp, 0.0
        self._factor_of: dict[int, Any] = {column: factor for factor in factors for column in factor.columns}
        self.groups = self._condition(boundaries, slack) if boundaries else []
        # A lone site folds into its factor's own product, which saves an exponential.
        lone = [g.sites[0] for g in self.groups if len(g.sites) == 1 and isinstance(g.sites[0], OneSite)]
        self._separate = [group for group in self.groups if group.sites[0] not in lone]
        taken = {column for group in self._separate for column in group.columns}
        self._folded = [
            (factor, columns, [site.pin for site in lone if site.factor is factor])
            for factor in factors
            if (columns := tuple(column for column in factor.columns if column not in taken))
        ]

    def _condition(self, boundaries: BoundarySet, slack: Slack | None) -> list[GroupAlgebra]:
        boundaries.layout.require_covered(self._factor_of)
        warped = Warped(self.warp, boundaries.locations) if self.warp else None
        locations, first = warped.points if warped else boundaries.locations, 0
        groups, self._site_amplitudes = [], []
        for group in boundaries.layout.groups:
            members, amplitudes = [], []
            for block in group.blocks:
                own, factor = slice(first, first := first + len(block.sites)), self._factor_of[block.columns[0]]
                for site in block.sites:
                    factor.require_smooth(site.wrt)
                sites = _sites(factor, block, locations[..., own, :])
                # Only the RBF's own closed forms keep their relative accuracy everywhere.
                inexact = 1e-2 if isinstance(sites, AnchoredSites) else 0.0 if isinstance(factor, Gaussian) else 1e-8
                self._round_off = max(self._round_off, inexact)
                if slack is not None and isinstance(factor, Stationary):
                    layer = _sites(with_lengthscale(factor, slack.thickness), block, sites.locations)
                    sites = SlackSites(sites, layer, slack.share)
                members.append(sites)
                amplitudes += [_amplitudes(warped, block, own)] if warped else []
            if len(amplitudes) > 1:
                amplitudes = [row_kronecker([pad_one(amplitude) for amplitude in amplitudes])[..., group.known]]
            groups.append(GroupAlgebra(group, members))
            self._site_amplitudes += amplitudes
        return groups

    def locate(self, rows: Rows) -> Rows:
        """The rows with their warped points, which every later step shares."""
        located: list[Segment] = []
        found: dict[int, tuple[Warped | None, Side]] = {}
        for points, wrt, known, *_, along in rows:
            for factor in self.factors if wrt else ():
                factor.require_smooth(wrt)
            if id(points) not in found:
                warped = Warped(self.warp, points) if self.warp else None
                found[id(points)] = warped, Side(warped.points if warped else points)
            located.append(Segment(points, wrt, known, *found[id(points)], along))
        return located

    def factor_across(self, columns: tuple[int, ...]) -> Any:
        """The one factor that can give the slopes across these columns, if there is one."""
        factor = self._factor_of.get(columns[0])
        return factor if factor and factor.max_order and set(factor.columns).issuperset(columns) else None

    def _parts(self, x1: Side, x2: Side, diag: bool) -> list[tuple[tuple[int, ...], Any]]:
        parts: list[tuple[tuple[int, ...], Any]] = []
        for factor, columns, pins in self._folded:
            parts.append((columns, factor.pair(x1, x2, columns, diag, pins)))
        for group in self._separate:
            parts.append((group.columns, group.residual(x1, x2, diag)))
        return parts

    def slope_tiles(self, parts: Any, second: Segment, scale: Tensor | None, diag: bool) -> SlopeTiles:
        ((columns, own),) = [part for part in parts if across(second.wrt)[0] in part[0]]
        others = [part for part in parts if part[1] is not own]
        return SlopeTiles(
            own, columns, self._pair(others) if others else lambda *_: second.points.new_ones(()), scale, diag
        )

    def curvature(self, segment: Segment, scale: Tensor | None) -> Curvature:
        """Among the slopes of one located segment."""
        parts = self._parts(segment.side, segment.side, False)
        return self.slope_tiles(parts, segment, scale, False).curvature(segment, segment)

    def _pair(self, parts: Sequence[tuple[tuple[int, ...], Pair]]) -> Pair:
        products: dict[tuple, Tensor] = {}

        def covariance(wrt1: Any, wrt2: Any) -> Tensor:
            if (wrt1, wrt2) not in products:
                product: Any = None
                for columns, pair in parts:
                    own = pair(restrict(wrt1, columns), restrict(wrt2, columns))
                    product = own if product is None else product * own
                products[wrt1, wrt2] = product if self._factor_of.keys() >= {*wrt1, *wrt2} else 0 * product
            return products[wrt1, wrt2]

        return covariance

    def tiles(self, pairs: Sequence[tuple[Segment, Segment]], scale: Tensor | None, diag: bool = False) -> list[Tensor]:
        """The `... x n x m` covariance of each pair of segments, or with `diag` its `... x n` row-by-row values."""
        shared: dict[tuple[Side, Side], tuple[Any, Pair]] = {}
        tiles = []
        for first, second in pairs:
            if flipped := bool(first.wrt and across(first.wrt) and not across(second.wrt)):
                first, second = second, first
            x1, x2 = first.side, second.side
            if (x1, x2) not in shared:
                shared[x1, x2] = (parts := self._parts(x1, x2, diag)), self._pair(parts)
            parts, pair = shared[x1, x2]
            if second.wrt and across(second.wrt):
                sloped = self.slope_tiles(parts, second, scale, diag)
                tile = sloped.with_slopes(first, second) if across(first.wrt) else sloped.with_one(first, second)
                tiles.append(tile.mT if flipped else tile)
                continue
            if first.warped is None:
                tile = pair(first.wrt, second.wrt)
                tiles.append(tile if scale is None else tile * (scale[..., None] if diag else scale[..., None, None]))
                continue
            terms = []
            for wrt1, left in first.warped.terms(first.wrt):
                row = []
                for wrt2, right in second.warped.terms(second.wrt):
                    right = right if scale is None else right * scale[..., None]
                    row.append(pair(wrt1, wrt2) * (right if diag else right[..., None, :]))
                terms.append(reduce(add, row) * (left if diag else left[..., None]))
            tiles.append(reduce(add, terms))
        return tiles

    def weights(self, segment: Segment) -> list[Tensor]:
        """For each group, the `... x n x J` weights with which its projections enter the conditional mean."""
        by_group, warped = [], segment.warped
        for number, group in enumerate(self.groups):
            by_block = []
            for sites in group.sites:
                wrt = restrict(segment.wrt, sites.columns)
                if warped is None:
                    by_block.append(sites.weights(segment.side, wrt))
                else:
                    terms = warped.terms(wrt, sites.columns)
                    by_block.append(reduce(add, [k[..., None] * sites.weights(segment.side, w) for w, k in terms]))
            weights = group.weights(by_block)
            by_group.append(weights if warped is None else weights / self._site_amplitudes[number])
        return by_group

    def round_off(self, rows: Rows) -> Tensor | float:
        """What to add to the rows' unit variances before taking a nugget from them, to cover the kernel's own error."""
        if not self._round_off:
            return 0.0
        parts = []
        for segment in rows:
            part = segment.points.new_full(segment.points.shape[-2:-1], self._round_off)
            if columns := across(segment.wrt):
                part = (part / take(self._factor_of[columns[0]].lengthscale.detach(), columns).mT.square()).flatten(-2)
            for column in () if columns else segment.wrt:
                part = part / self._factor_of[column].lengthscale.detach()[..., column].square()
            parts.append(part)
        return join(parts, -1, 1)


def remainder(by_group: list[Tensor], values: Tensor) -> Tensor:
    """(I - P) of `k` functions, from their `... x n x (1 + J) x k` values at the points and their projections.

    P carries what is known on the boundaries to the points, and I - P is a product over groups.
    Taking one group at a time makes the cancellation on a boundary exact.
    """
    for weights in by_group:
        if weights.shape[-1] == 1:  # The usual case, in one pass.
            own, projected = values.chunk(2, -2)
            values = torch.addcmul(own, weights[..., None], projected, value=-1)
        else:
            values = (pad_one(-weights)[..., None, None] * values.unflatten(-2, (1 + weights.shape[-1], -1))).sum(-3)
    return values.squeeze(-2)


def remainder_of_one(by_group: list[Tensor], groups: list[GroupAlgebra], segment: Segment) -> Tensor:
    """The `... x n` values of (I - P) 1, at a cost that is linear in the number of groups."""
    product: Any = None if groups else segment.points.new_ones(segment.points.shape[:-1])
    elsewhere = set(segment.wrt)
    for algebra, weights in zip(groups, by_group, strict=True):
        own = elsewhere.intersection(algebra.columns)
        # A constant survives only the projections that take no derivative of it.
        survives = [not p.wrt and own <= p.fixed.keys() for p in algebra.group.projections]
        left = float(not own) - total(weights if all(survives) else weights[..., survives])
        product = left if product is None else product * left
        elsewhere -= own
    return 0 * product if elsewhere else product
