"""RBF sites that lie within one lengthscale of each other, where their covariance is nearly singular.

In one column the RBF is the sum over n of phi_n(u) phi_n(u'), with phi_n(u) = exp(-u^2 / 2) u^n /
sqrt(n!). The functions that vanish at the sites are exp(-u^2 / 2) times multiples of the polynomial
with those roots. An orthonormal basis of them gives the residual covariance with no subtraction.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpytorch_kb.boundaries.layout import Block
from gpytorch_kb.inputs import Wrt
from gpytorch_kb.kernels.factors import Pin
from gpytorch_kb.kernels.rows import Pair, Side, as_pair, inner, once_per_side, take
from gpytorch_kb.kernels.sites import AnchoredSites, Sites
from gpytorch_kb.kernels.stationary import Gaussian
from gpytorch_kb.lazy import lazy

TERMS = 36
"""Within one lengthscale of the centre, the terms beyond this many are below round-off."""


class SeriesSites(Sites):
    factor: Gaussian

    def __init__(self, factor: Gaussian, block: Block, locations: Tensor) -> None:
        super().__init__(factor, block, locations)
        self.centre = Pin(self.columns, torch.add(*locations.detach().aminmax(dim=-2, keepdim=True)) / 2)
        self.length = take(factor.lengthscale, self.columns)
        self.degrees = torch.arange(TERMS + len(self.orders)).to(locations)
        self.norms = torch.exp(-0.5 * torch.lgamma(self.degrees + 1))

    @once_per_side
    def _position(self, x: Side) -> Tensor:
        return self.factor.offsets(x, self.centre).clamp(-40, 40)

    @once_per_side
    def _powers(self, x: Side, count: int) -> Tensor:
        u = self._position(x)
        return torch.cat([torch.exp(-0.5 * u.square()), u.expand(*u.shape[:-1], count - 1)], -1).cumprod(-1)

    @once_per_side
    def _features(self, x: Side, wrt: Wrt) -> Tensor:
        powers = self._powers(x, len(self.degrees) + len(wrt))
        for _ in wrt:
            lower = pad(powers[..., :-2], (1, 0)) * torch.arange(powers.shape[-1] - 1).to(powers)
            powers = (lower - powers[..., 1:]) / self.length
        return powers * self.norms

    @lazy
    def _span(self) -> tuple[Tensor, Tensor]:
        by_order = {order: self._features(Side(self.locations), order) for order in set(self.orders)}
        return torch.linalg.qr(torch.stack([by_order[order][..., s, :] for s, order in enumerate(self.orders)], -1))

    @property
    def root(self) -> Tensor:
        return self._span[1].mT

    @lazy
    def _complement(self) -> tuple[Tensor, Tensor]:
        """The orthonormal basis, as combinations of the multiples u^j and as combinations of the phi_n."""
        scaled = torch.diag(self.norms[len(self.orders) :])
        multiples = scaled
        for root in self._position(Side(self.locations)).unbind(-2):
            multiples = pad(multiples, (0, 0, 1, 0)) - root[..., None] * pad(multiples, (0, 0, 0, 1))
        basis, triangle = torch.linalg.qr(multiples / self.norms[:, None])
        return torch.linalg.solve_triangular(triangle, scaled, upper=True, left=False), basis

    @lazy
    def _interpolator(self) -> Tensor:
        basis, triangle = self._span
        return torch.linalg.solve_triangular(triangle.mT, basis, upper=False, left=False)

    @once_per_side
    def _vanishing(self, x: Side, wrt: Wrt) -> Tensor:
        of_multiples, of_features = self._complement
        if wrt:
            return self._features(x, wrt) @ of_features
        gaps = (take(x.points, self.columns) - take(self.locations, self.columns).mT) / self.length
        return gaps.prod(-1, keepdim=True) * (self._powers(x, len(self.degrees))[..., :TERMS] @ of_multiples)

    def _weights(self, x: Side, wrt: Wrt) -> Tensor:
        return self._features(x, wrt) @ self._interpolator

    def _residual(self, x1: Side, x2: Side, diag: bool) -> Pair:
        far1, far2 = as_pair(self._position(x1)[..., 0].abs() > 1, self._position(x2)[..., 0].abs() > 1, diag)
        whole = self.factor.pair(x1, x2, self.columns, diag) if far1.any() and far2.any() else None

        def covariance(wrt1: Wrt, wrt2: Wrt) -> Tensor:
            series = inner(self._vanishing(x1, wrt1), self._vanishing(x2, wrt2), diag)
            if whole is None:
                return series
            tail = whole(wrt1, wrt2) - inner(self._features(x1, wrt1), self._features(x2, wrt2), diag)
            return series + (far1 & far2) * tail

        return covariance


class MixedSites(Sites):
    """A batch of kernels in which only some have their sites within one lengthscale."""

    def __init__(self, factor: Gaussian, block: Block, locations: Tensor, span: Tensor) -> None:
        super().__init__(factor, block, locations)
        self.close = take(factor.lengthscale, self.columns) >= span
        long = factor.lengthscale.where(self.close, span)
        short = factor.lengthscale.where(~self.close, span)
        self.series = SeriesSites(Gaussian(factor.columns, long), block, locations)
        self.anchored = AnchoredSites(Gaussian(factor.columns, short), block, locations)

    @property
    def root(self) -> Tensor:
        return torch.where(self.close, self.series.root, self.anchored.root)

    def _weights(self, x: Side, wrt: Wrt) -> Tensor:
        return torch.where(self.close, self.series.weights(x, wrt), self.anchored.weights(x, wrt))

    def _residual(self, x1: Side, x2: Side, diag: bool) -> Pair:
        series = self.series.residual(x1, x2, diag)
        anchored = self.anchored.residual(x1, x2, diag)
        close = self.close[..., 0] if diag else self.close
        return lambda wrt1, wrt2: torch.where(close, series(wrt1, wrt2), anchored(wrt1, wrt2))


def gaussian_sites(factor: Gaussian, block: Block, locations: Tensor) -> Sites:
    """The accurate way to condition one RBF column on several sites."""
    # A root of the polynomial stands for a derivative only if every lower one is known there too.
    if all((location, wrt[1:]) in block.sites for location, wrt in block.sites):
        places = take(locations, block.columns).detach()
        span = places.amax(-2, keepdim=True) - places.amin(-2, keepdim=True)
        close = take(factor.lengthscale, block.columns) >= span
        if close.all():
            return SeriesSites(factor, block, locations)
        if close.any():
            return MixedSites(factor, block, locations, span)
    return AnchoredSites(factor, block, locations)
