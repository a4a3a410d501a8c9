"""Products of one-column correlations, with their derivatives in closed form."""

import math
from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import torch
from numpy.polynomial import Polynomial
from scipy.special import stdtrit
from torch import Tensor

from gpytorch_kb.kernels.by_column import anova_product, in_strips, is_small, matern_product
from gpytorch_kb.kernels.distances import exponent
from gpytorch_kb.kernels.factors import Pin, Stationary
from gpytorch_kb.kernels.rows import Side, inner, matmul, once_per_side, square, take

LARGE = 100_000
"""With more entries, a way round the slow transcendental functions pays for its further operations."""


def _lower_tail(normal: Tensor) -> Tensor:
    return torch.special.log_ndtr(-normal.abs()).exp()


class Gaussian(Stationary):
    """exp(-offset^2 / 2) in each column: the RBF kernel."""

    name, max_order, is_radial = "RBF", math.inf, True

    between = staticmethod(exponent)

    def correlation(self, x1: Side, x2: Side, columns: tuple[int, ...], diag: bool) -> Tensor:
        return self.exponent(x1, x2, columns, diag).exp_()

    def log_correlation(self, offset: Tensor) -> Tensor:
        return -0.5 * square(offset)

    def leak(self, x1: Side, x2: Side, pin: Pin, diag: bool, between: Tensor | None) -> Tensor:
        if diag and x1 is x2:
            return super().leak(x1, x2, pin, diag, between)
        a1 = self.offsets(x1, pin)
        a2 = self.offsets(x2, pin)
        large = not diag and a1.shape[-1] == 1 and a1.numel() * a2.shape[-2] > LARGE
        if large and (largest := (a1.abs().max() * a2.abs().max()).item()) < 4:
            # Taylor's series, as one matrix product, is three times as quick as expm1.
            count = next(n for n in range(1, 40) if largest**n < 1e-17 * math.factorial(n + 1))
            divided = a2 / torch.arange(-1, -count - 1, -1).to(a2)
            return a1.expand(*a1.shape[:-1], count).cumprod(-1) @ divided.cumprod(-1).mT
        # On opposite sides of a site this could overflow. By then the correlation is below exp(-600).
        return inner(a1, -a2, diag).clamp_max_(300).expm1_()

    def ratio(self, order: int, offset: Tensor) -> Tensor:
        return _hermite(order, offset)

    def frequencies(self, normal: Tensor) -> Tensor:
        return normal / take(self.lengthscale, self.columns)


def _hermite(order: int, offset: Tensor) -> Tensor:
    below: Tensor | float = 1.0
    current = -offset
    for degree in range(1, order):  # Hermite's recurrence, with alternating signs.
        below, current = current, -offset * current - degree * below
    return current


class Anova(Stationary):
    """1 - share + share * RBF in each column. Small shares make the simulator nearly a sum of one-input effects."""

    name, max_order = "ANOVA", math.inf

    def __init__(self, columns: Sequence[int], lengthscale: Tensor, share: Tensor) -> None:
        super().__init__(columns, lengthscale)
        self.share = share

    def on(self, columns: Sequence[int]) -> Stationary:
        return Anova(columns, self.lengthscale, take(self.share, columns))

    def correlation(self, x1: Side, x2: Side, columns: tuple[int, ...], diag: bool) -> Tensor:
        u1, u2 = self.sides(x1, x2, columns)
        if diag:
            return self.on(columns).between(u1, u2, diag).exp_()
        return in_strips(partial(anova_product, share=take(self.share, columns)), u1, None if x1 is x2 else u2)

    def log_correlation(self, offset: Tensor) -> Tensor:
        return (self.share * (-0.5 * square(offset)).expm1()).log1p()

    def ratio(self, order: int, offset: Tensor) -> Tensor:
        varying = self.share * (-0.5 * offset.square()).exp()
        return _hermite(order, offset) * varying / (1 - self.share + varying)

    def frequencies(self, normal: Tensor) -> Tensor:
        chance = (_lower_tail(normal) / take(self.share, self.columns)).clamp_max(0.5)  # The rest are zero.
        return normal.sign() * torch.special.ndtri(chance) / take(self.lengthscale, self.columns)


class Multiquadric(Stationary):
    """1 / sqrt(1 + offset^2) in each column."""

    name, max_order = "inverse multiquadric", math.inf

    def __init__(self, columns: Sequence[int], lengthscale: Tensor) -> None:
        super().__init__(columns, lengthscale)
        self.normals *= 2

    def log_correlation(self, offset: Tensor) -> Tensor:
        return -0.5 * square(offset).log1p()

    @once_per_side
    def _near_site(self, x: Side, pin: Pin) -> tuple[Tensor, Tensor]:
        """For a site in one column: the `... x n x 1` correlations k(a), and `... x n x 2` terms (a, a^2) k(a)^2."""
        offsets = self.offsets(x, pin)
        squares = square(offsets)
        inverse = squares + 1.0
        return inverse.rsqrt(), torch.cat([offsets, squares], -1) / inverse

    @once_per_side
    def _as_second_at_site(self, x: Side, pin: Pin) -> tuple[Tensor, Tensor, Tensor]:
        correlations, terms = self._near_site(x, pin)
        return self.offsets(x, pin).mT, correlations.mT, (terms * terms.new_tensor([2.0, 1.0])).mT

    def given_site(self, x1: Side, x2: Side, pin: Pin, diag: bool) -> Tensor | None:
        """With k = k(a - b) and w = k(a) k(b), k - w is (2 a b + a^2 b^2) k^2 w^2 / (k + w). Nothing cancels."""
        if diag or len(pin.columns) > 1 or self.offsets(x1, pin).numel() * x2.points.shape[-2] < LARGE:
            return None
        correlations, terms = self._near_site(x1, pin)
        other_offsets, other_correlations, other_terms = self._as_second_at_site(x2, pin)
        between = self.offsets(x1, pin) - other_offsets
        between = torch.addcmul(between.new_ones(()), between, between).rsqrt_()
        share = between / torch.addcmul(between, correlations, other_correlations)
        return matmul(terms, other_terms).mul_(between).mul_(share)

    def ratio(self, order: int, offset: Tensor) -> Tensor:
        below: Tensor | float = 1.0
        size = 1 + offset.square()
        current = -offset / size
        for degree in range(1, order):
            below, current = current, -((2 * degree + 1) * offset * current + degree**2 * below) / size
        return current

    def frequencies(self, normal: Tensor) -> Tensor:
        return torch.mul(*normal.chunk(2, -1)) / take(self.lengthscale, self.columns)


class Matern(Stationary):
    """p(r) exp(-r) in each column, with r = sqrt(2 nu) |offset| and p a polynomial."""

    def __init__(self, columns: Sequence[int], lengthscale: Tensor, nu: float) -> None:
        super().__init__(columns, lengthscale)
        self.nu = nu
        self.rate = math.sqrt(2 * nu)
        self.name = f"Matern {2 * nu:g}/2"
        self.max_order = int(nu)

    def correlation(self, x1: Side, x2: Side, columns: tuple[int, ...], diag: bool) -> Tensor:
        u1, u2 = self.sides(x1, x2, columns)
        if diag or is_small(u1, u2):
            return self.between(u1, u2, diag).exp_()
        return in_strips(partial(matern_product, nu=self.nu), self.rate * u1, None if x1 is x2 else self.rate * u2)

    def _polynomial(self, order: int, lowest: int = 0) -> list[float]:
        """That of `_matern_polynomial` in |offset|, from its `lowest` power up, for a derivative in the offset."""
        return [c * self.rate ** (k + order) for k, c in enumerate(_matern_polynomial(self.nu, order))][lowest:]

    def log_correlation(self, offset: Tensor) -> Tensor:
        size = _magnitude(offset)
        return torch.sub(_horner([0.0, *self._polynomial(0, 1)], size).log1p(), size, alpha=self.rate)

    def ratio(self, order: int, offset: Tensor) -> Tensor:
        size, smooth = _magnitude(offset), order % 2 and order < 2 * self.nu  # Then it has the offset as a factor.
        ratio = _horner(self._polynomial(order, smooth), size) / _horner(self._polynomial(0), size)
        return ratio * offset if smooth else ratio * _sign(offset) if order % 2 else ratio

    def frequencies(self, normal: Tensor) -> Tensor:
        quantiles = torch.from_numpy(stdtrit(2 * self.nu, _lower_tail(normal).cpu().numpy())).to(normal)
        return normal.sign() * quantiles / take(self.lengthscale, self.columns)


@cache
def _matern_polynomial(nu: float, order: int) -> tuple[float, ...]:
    """The coefficients of q, lowest first, where q(r) exp(-r) is the `order`-th derivative in r."""
    polynomial = Polynomial([1, 1, 1 / 3][: int(nu) + 1])
    for _ in range(order):
        polynomial = polynomial.deriv() - polynomial
    return tuple(np.real(polynomial.coef).tolist())


def _sign(offset: Tensor) -> Tensor:
    return offset.new_ones(()).copysign(offset.detach())


def _magnitude(offset: Tensor) -> Tensor:
    """Unlike abs, this picks a side at zero, so that autograd is right there."""
    return offset * _sign(offset) if offset.requires_grad else offset.abs()


def _horner(coefficients: Sequence[float], x: Tensor) -> Tensor:
    if len(coefficients) == 1:
        return torch.full_like(x, coefficients[0])
    *lower, last, highest = coefficients
    value = torch.rsub(x, last, alpha=-highest)
    for coefficient in reversed(lower):
        value = (value * x).add_(coefficient) if coefficient else value * x
    return value
