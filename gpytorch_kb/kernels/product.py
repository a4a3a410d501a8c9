"""A product kernel conditioned on a set of boundaries: its covariance, and the weights of its mean."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import mul

from torch import Tensor

from gpytorch_kb.boundaries.layout import Block, Group
from gpytorch_kb.inputs import Wrt
from gpytorch_kb.kernels.factors import Factor, Stationary
from gpytorch_kb.kernels.groups import GroupAlgebra
from gpytorch_kb.kernels.rows import Pair, Side, pad_one, restrict, total
from gpytorch_kb.kernels.series import gaussian_sites
from gpytorch_kb.kernels.sites import AnchoredSites, OneSite, Sites
from gpytorch_kb.kernels.slopes import Curvature, SlopedPair
from gpytorch_kb.kernels.stationary import Gaussian

SitesOf = Callable[[Factor, Block, Tensor], Sites]
"""Conditions a factor on a block's sites, which lie at some full-width points."""


def exact_sites(factor: Factor, block: Block, locations: Tensor) -> Sites:
    if isinstance(factor, Stationary) and [site.wrt for site in block.sites] == [()]:
        return OneSite(factor, block, locations)
    if isinstance(factor, Gaussian) and len(block.columns) == 1:
        return gaussian_sites(factor, block, locations)
    return AnchoredSites(factor, block, locations)


class Product:
    """The formula of docs/mathematics.md, for points that have been warped. `locations` holds every block's sites."""

    def __init__(
        self, factors: Sequence[Factor], groups: Sequence[Group], locations: Tensor | None, sites_of: SitesOf
    ) -> None:
        self.factors = factors
        self.factor_of = {column: factor for factor in factors for column in factor.columns}
        self.groups = [] if locations is None else self._conditioned(groups, locations, sites_of)
        self.round_off = max((sites.round_off for group in self.groups for sites in group.sites), default=0.0)
        # A lone site folds into its factor's own product, which saves an exponential.
        lone = [g.sites[0] for g in self.groups if len(g.sites) == 1 and isinstance(g.sites[0], OneSite)]
        self._separate = [group for group in self.groups if group.sites[0] not in lone]
        taken = {column for group in self._separate for column in group.columns}
        self._folded = [
            (factor, columns, [site.pin for site in lone if site.factor is factor])
            for factor in factors
            if (columns := tuple(column for column in factor.columns if column not in taken))
        ]

    def _conditioned(self, groups: Sequence[Group], locations: Tensor, sites_of: SitesOf) -> list[GroupAlgebra]:
        counts = [len(block.sites) for group in groups for block in group.blocks]
        places = iter(locations.split(counts, -2) if len(counts) > 1 else [locations])

        def sites(block: Block) -> Sites:
            factor = self.factor_of[block.columns[0]]
            for site in block.sites:
                factor.require_smooth(site.wrt)
            return sites_of(factor, block, next(places))

        return [GroupAlgebra(group, [sites(block) for block in group.blocks]) for group in groups]

    def pair(self, x1: Side, x2: Side, diag: bool) -> "ProductPair":
        parts = [(columns, factor.pair(x1, x2, columns, diag, pins)) for factor, columns, pins in self._folded]
        parts += [(group.columns, group.residual(x1, x2, diag)) for group in self._separate]
        return ProductPair(parts)


class ProductPair:
    """The product of the covariances in disjoint columns. One of them must hold any slopes that are asked for."""

    def __init__(self, parts: Sequence[tuple[tuple[int, ...], Pair]]) -> None:
        self.parts = parts
        self._products: dict[tuple[Wrt, Wrt], Tensor] = {}

    def __call__(self, wrt1: Wrt, wrt2: Wrt) -> Tensor:
        if (wrt1, wrt2) not in self._products:
            each = [pair(restrict(wrt1, columns), restrict(wrt2, columns)) for columns, pair in self.parts]
            product = reduce(mul, each)
            idle = (wrt1 or wrt2) and {*wrt1, *wrt2}.difference(*(columns for columns, _ in self.parts))
            self._products[wrt1, wrt2] = 0 * product if idle else product
        return self._products[wrt1, wrt2]

    def _split(self, columns: tuple[int, ...]) -> tuple[tuple[int, ...], SlopedPair, "ProductPair | None"]:
        """The part that holds these columns, with all of its own, and the product of the others."""
        ((own_columns, own),) = [part for part in self.parts if columns[0] in part[0]]
        others = [part for part in self.parts if part[1] is not own]
        return own_columns, own, ProductPair(others) if others else None  # type: ignore[return-value]

    def slopes(self, wrt: Wrt, columns: tuple[int, ...]) -> Tensor:
        own_columns, own, others = self._split(columns)
        slopes = own.slopes(restrict(wrt, own_columns), columns)
        rest = tuple(column for column in wrt if column not in own_columns)
        if others is None:
            return 0 * slopes if rest else slopes
        return slopes * others(rest, ())[..., None]

    def curvature(self, columns: tuple[int, ...]) -> Curvature:
        _, own, others = self._split(columns)
        return own.curvature(columns) if others is None else own.curvature(columns).times(others((), ())[..., None])


def remainder(by_group: list[Tensor], values: Tensor) -> Tensor:
    """(I - P) of `k` functions, from their `... x n x (1 + J) x k` values at the points and their projections.

    P carries what is known on the boundaries to the points, and I - P is a product over groups.
    Taking one group at a time makes the cancellation on a boundary exact.
    """
    for weights in by_group:
        if weights.shape[-1] == 1:  # The usual case, in one pass.
            own, projected = values.chunk(2, -2)
            values = own.addcmul(weights[..., None], projected, value=-1)
        else:
            values = (pad_one(-weights)[..., None, None] * values.unflatten(-2, (1 + weights.shape[-1], -1))).sum(-3)
    return values.squeeze(-2)


def remainder_of_one(by_group: list[Tensor], groups: Sequence[Group], points: Tensor, wrt: Wrt) -> Tensor:
    """The `... x n` values of (I - P) 1, at a cost that is linear in the number of groups."""
    each = []
    elsewhere = set(wrt)
    for group, weights in zip(groups, by_group, strict=True):
        own = elsewhere.intersection(column for block in group.blocks for column in block.columns)
        # A constant survives only the projections that take no derivative of it.
        survives = [not p.wrt and own <= p.fixed.keys() for p in group.projections]
        each.append(float(not own) - total(weights if all(survives) else weights[..., survives]))
        elsewhere -= own
    product = reduce(mul, each) if each else points.new_ones(points.shape[:-1])
    return 0 * product if elsewhere else product
