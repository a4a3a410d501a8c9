"""Conditioning the covariance of one block of columns on the sites in it."""

from abc import ABC, abstractmethod
from functools import cache

import torch
from torch import Tensor

from gpytorch_kb.boundaries.layout import Block
from gpytorch_kb.inputs import Wrt
from gpytorch_kb.kernels.factors import Factor, Pin, Stationary
from gpytorch_kb.kernels.rows import Pair, Side, as_pair, inner, once_per_side, take, total
from gpytorch_kb.kernels.stationary import Gaussian
from gpytorch_kb.lazy import lazy


class Sites(ABC):
    """The `p` sites of a block, at the full-width `... x p x d` points `locations`."""

    round_off = 0.0
    """The share of the unconditioned variance by which the residual covariance may be off, over machine precision."""

    def __init__(self, factor: Factor, block: Block, locations: Tensor) -> None:
        self.factor = factor
        self.block = block
        self.columns = block.columns
        self.locations = locations
        self.orders = [site.wrt for site in block.sites]
        self.side = Side(locations)

    @property
    @abstractmethod
    def root(self) -> Tensor:
        """A lower triangular square root of the sites' `... x p x p` covariance."""

    @abstractmethod
    def _weights(self, x: Side, wrt: Wrt) -> Tensor: ...

    @abstractmethod
    def _residual(self, x1: Side, x2: Side, diag: bool) -> Pair: ...

    @once_per_side
    def _hits(self, x: Side, wrt: Wrt) -> Tensor | None:
        """Which site each row is, as `... x n x p`, or None if no row is one."""
        there = take(x.points, self.columns).unsqueeze(-2) == take(self.locations, self.columns).unsqueeze(-3)
        if not there.any():
            return None
        return there.all(-1) & x.points.new_tensor([order == wrt for order in self.orders], dtype=torch.bool)

    @once_per_side
    def weights(self, x: Side, wrt: Wrt) -> Tensor:
        """The `... x n x p` kriging weights of the derivative `wrt` on the sites."""
        weights = self._weights(x, wrt)
        hits = self._hits(x, wrt)
        return weights if hits is None else _settle(weights, hits.any(-1, keepdim=True), hits)

    def residual(self, x1: Side, x2: Side, diag: bool) -> Pair:
        """The covariance that the sites leave."""
        pair = self._residual(x1, x2, diag)

        @cache
        def covariance(wrt1: Wrt, wrt2: Wrt) -> Tensor:
            found = pair(wrt1, wrt2)
            for side, hits in enumerate((self._hits(x1, wrt1), self._hits(x2, wrt2))):
                if hits is not None:
                    on_site = hits.any(-1)
                    found = _settle(found, as_pair(on_site, on_site, diag)[side], 0.0)
            return found

        return covariance


def _settle(values: Tensor, where: Tensor, exact: Tensor | float) -> Tensor:
    """Remove round-off where the answer is known exactly, and keep the gradient."""
    return torch.where(where, values - values.detach() + exact, values)


class OneSite(Sites):
    """The value at one site, under a stationary kernel: the papers' case, in closed form."""

    factor: Stationary

    @property
    def round_off(self) -> float:  # type: ignore[override]
        """Only the RBF's own closed forms keep their relative accuracy everywhere."""
        return 0.0 if isinstance(self.factor, Gaussian) else 1e-8

    @lazy
    def pin(self) -> Pin:
        return Pin(self.columns, self.locations)

    @property
    def root(self) -> Tensor:
        return self.locations.new_ones(1, 1)

    def _weights(self, x: Side, wrt: Wrt) -> Tensor:
        weights = self.factor.log_from(x, self.pin).exp()
        return (weights * self.factor.slopes(x, self.pin, wrt) if wrt else weights).unsqueeze(-1)

    def _residual(self, x1: Side, x2: Side, diag: bool) -> Pair:
        return self.factor.pair(x1, x2, self.columns, diag, [self.pin])

    weights, residual = _weights, _residual  # Already exact on the site.


class AnchoredSites(Sites):
    """Any sites. Where it matters, points are first pinned to their nearest value site, to avoid cancellation."""

    round_off = 1e-2

    def _at_sites(self, pair: Pair, wrt: Wrt) -> Tensor:
        by_order = {order: pair(wrt, order) for order in set(self.orders)}
        if len(by_order) == 1:
            return by_order[self.orders[0]]
        return torch.stack([by_order[order][..., s] for s, order in enumerate(self.orders)], -1)

    @lazy
    def root(self) -> Tensor:
        pair = self.factor.pair(self.side, self.side, self.columns, False)
        rows = {order: self._at_sites(pair, order) for order in set(self.orders)}
        covariance = torch.stack([rows[order][..., s, :] for s, order in enumerate(self.orders)], -2)
        for nugget in (0.0, 1e-14, 1e-12, 1e-10) if isinstance(self.factor, Stationary) else (0.0,):
            diagonal = covariance.diagonal(dim1=-2, dim2=-1)
            root, failed = torch.linalg.cholesky_ex(covariance + torch.diag_embed(nugget * diagonal))
            if not failed.any():
                return root
        raise ValueError(
            f"The {self.factor.name} kernel cannot take independent values at the boundaries "
            f"{[site.location for site in self.block.sites]} of columns {self.columns}. Use another kernel there."
        )

    @lazy
    def _pins(self) -> list[Pin]:
        return [Pin(self.columns, site) for site in self.locations.split(1, -2)]

    @once_per_side
    def _nearest(self, x: Side) -> list[tuple[int, Tensor]]:
        """Each value site, with a `... x n` mask of the points nearest to it. None if plain subtraction will do."""
        anchors = [s for s, order in enumerate(self.orders) if not order]
        if not anchors or not isinstance(self.factor, Stationary):
            return []
        with torch.no_grad():
            gaps = take(x.points, self.columns)[..., :, None, :] - take(self.locations, self.columns)[..., None, :, :]
            squared = total((gaps / take(self.factor.lengthscale, self.columns)[..., None, :]).square())
            variance = squared.clamp_max(1).prod(-1)  # Roughly.
            if not ((variance > 0) & (variance < 1e-7)).any():
                return []
            nearest = squared[..., anchors].argmin(-1)
        return [(s, nearest == k) for k, s in enumerate(anchors)]

    def _anchored(self, x1: Side, x2: Side, diag: bool) -> Pair:
        """The covariance of x2 with what is left at x1 once its nearest value site is known."""
        pairs = [(mask, self.factor.pair(x1, x2, self.columns, diag, [self._pins[s]])) for s, mask in self._nearest(x1)]
        if not pairs:
            return self.factor.pair(x1, x2, self.columns, diag)

        def covariance(wrt1: Wrt, wrt2: Wrt) -> Tensor:
            chosen = pairs[0][1](wrt1, wrt2)
            for mask, pair in pairs[1:]:
                chosen = torch.where(mask if diag else mask[..., None], pair(wrt1, wrt2), chosen)
            return chosen

        return covariance

    @once_per_side
    def _to_sites(self, x: Side, wrt: Wrt) -> Tensor:
        return self._at_sites(self._anchored(x, self.side, False), wrt)

    @once_per_side
    def _weights(self, x: Side, wrt: Wrt) -> Tensor:
        left = self._to_sites(x, wrt)
        if self.root.ndim == 2:  # One solve, in place of one for each t-batch.
            weights = torch.cholesky_solve(left.flatten(0, -2).T, self.root).T.reshape(left.shape)
        else:
            weights = torch.cholesky_solve(left.mT, self.root).mT
        if nearest := dict(self._nearest(x)):
            none = torch.zeros_like(next(iter(nearest.values())))
            masks = torch.stack([nearest.get(s, none) for s in range(len(self.orders))], -1)
            direct = self.factor.pair(x, self.side, self.columns, False)(wrt, ())
            weights = weights + masks * direct / self.root.square().sum(-1)[..., None, :]
        return weights

    def _residual(self, x1: Side, x2: Side, diag: bool) -> Pair:
        anchored = self._anchored(x1, x2, diag)
        return lambda wrt1, wrt2: anchored(wrt1, wrt2) - inner(self._to_sites(x1, wrt1), self._weights(x2, wrt2), diag)
