"""Products of one-column correlations, with their derivatives in closed form."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.polynomial import Polynomial
from scipy.special import stdtrit
from torch import Tensor

from gpytorch_kb.kernels.factors import Pin, Stationary
from gpytorch_kb.kernels.rows import Side, inner, matmul, square, take, total

SMALL = 10_000
"""With fewer entries, the number of operations matters more than their size."""


def exponent(u1: Tensor, u2: Tensor, diag: bool) -> Tensor:
    """Minus half the squared distances."""
    if diag or u1.shape[-1] == 1:
        return -0.5 * (total(square(u1 - u2)) if diag else square(u1 - u2.mT))
    if u1.numel() * u2.shape[-2] < SMALL and u2.numel() * u1.shape[-2] < SMALL:
        return square(u1.unsqueeze(-2) - u2.unsqueeze(-3)).sum(-1).mul(-0.5)
    # One matrix product gives them all. Centring keeps its terms small.
    centre = u2.detach().mean(-2, keepdim=True)
    first = _with_half_squares(u1 - centre)
    centred, half, ones = first if u2 is u1 else _with_half_squares(u2 - centre)
    return matmul(torch.cat(first, -2).mT, torch.cat([centred, ones, half], -2))


def _with_half_squares(u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    half = -0.5 * square(u.mT).sum(-2, keepdim=True)
    return u.mT, half, torch.ones_like(half)


def _lower_tail(normal: Tensor) -> Tensor:
    return torch.special.log_ndtr(-normal.abs()).exp()


class Gaussian(Stationary):
    """exp(-offset^2 / 2) in each column: the RBF kernel."""

    name, max_order, is_radial = "RBF", math.inf, True

    between = staticmethod(exponent)

    def log_correlation(self, offset: Tensor) -> Tensor:
        return -0.5 * square(offset)

    def leak(self, x1: Side, x2: Side, pin: Pin, diag: bool, between: Tensor | None) -> Tensor:
        if diag and x1 is x2:
            return super().leak(x1, x2, pin, diag, between)
        a1, a2 = self.offsets(x1, pin), self.offsets(x2, pin)
        large = not diag and a1.shape[-1] == 1 and a1.numel() * a2.shape[-2] > 100_000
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

    def correlation(self, u1: Tensor, u2: Tensor, diag: bool) -> Tensor:
        return super().correlation(u1, u2, diag) if diag else _AnovaProduct.apply(u1, u2, self.share)

    def log_correlation(self, offset: Tensor) -> Tensor:
        return (self.share * (-0.5 * square(offset)).expm1()).log1p()

    def ratio(self, order: int, offset: Tensor) -> Tensor:
        varying = self.share * (-0.5 * offset.square()).exp()
        return _hermite(order, offset) * varying / (1 - self.share + varying)

    def frequencies(self, normal: Tensor) -> Tensor:
        chance = (_lower_tail(normal) / take(self.share, self.columns)).clamp_max(0.5)  # The rest are zero.
        return normal.sign() * torch.special.ndtri(chance) / take(self.lengthscale, self.columns)


class _AnovaProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u1: Tensor, u2: Tensor, share: Tensor) -> Tensor:
        product: Any = None
        for left, right, own in _column_chunks(u1[..., :, None, :], u2[..., None, :, :], share[..., None, :]):
            varying = (left - right).square_().mul_(-0.5).exp_()
            varying = torch.addcmul(1 - own, own, varying)
            varying = varying[0] if len(varying) == 1 else varying.prod(0)
            product = varying if product is None else product.mul_(varying)
        ctx.save_for_backward(u1, u2, share, product)
        return product

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        u1, u2, share, product = ctx.saved_tensors
        weighted, slopes = upstream * product, []
        for left, right, own in _column_chunks(u1[..., :, None, :], u2[..., None, :, :], share[..., None, :]):
            offset = left - right
            varying = (-0.5 * offset.square()).exp()
            others = weighted / torch.addcmul(1 - own, own, varying)
            changing = others * varying
            to_own, changing = changing.sum_to_size(own.shape) - others.sum_to_size(own.shape), changing * offset
            to_left, to_right = -own * changing.sum(-1, keepdim=True), own * changing.sum(-2, keepdim=True)
            slopes.append((to_left.sum_to_size(left.shape), to_right.sum_to_size(right.shape), to_own))
        gathered = (torch.cat(parts).movedim(0, -1) for parts in zip(*slopes, strict=True))
        return tuple(slope.reshape(like.shape) for slope, like in zip(gathered, (u1, u2, share), strict=True))


class Multiquadric(Stationary):
    """1 / sqrt(1 + offset^2) in each column."""

    name, max_order = "inverse multiquadric", math.inf

    def __init__(self, columns: Sequence[int], lengthscale: Tensor) -> None:
        super().__init__(columns, lengthscale)
        self.normals *= 2

    def log_correlation(self, offset: Tensor) -> Tensor:
        return -0.5 * square(offset).log1p()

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
        self.nu, self.rate = nu, math.sqrt(2 * nu)
        self.name, self.max_order = f"Matern {2 * nu:g}/2", int(nu)

    def correlation(self, u1: Tensor, u2: Tensor, diag: bool) -> Tensor:
        left, right = (u1, u2) if diag else (u1[..., :, None, :], u2[..., None, :, :])
        return _MaternProduct.apply(left, right, self)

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
    """With one pass over `x` for each power."""
    if len(coefficients) == 1:
        return torch.full_like(x, coefficients[0])
    *lower, last, _ = x.new_tensor(coefficients).unbind()
    value = torch.add(last, x, alpha=coefficients[-1])
    for coefficient in reversed(lower):
        value = torch.addcmul(coefficient, value, x)
    return value


def _column_chunks(*sides: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Columns first, and as many at a time as fit in the cache."""
    whole = torch.broadcast_tensors(*sides)[0]
    size = max(1, 40_000 * whole.shape[-1] // max(1, whole.numel()))
    columns = (side[(None,) * (whole.ndim - side.ndim)].movedim(-1, 0).contiguous().split(size) for side in sides)
    return zip(*columns, strict=True)


class _MaternProduct(torch.autograd.Function):
    """Keeps one matrix in memory, where autograd would keep several for each column."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, factor: Matern) -> Tensor:
        total: Any = None
        product: Any = None
        for u1, u2 in _column_chunks(factor.rate * left, factor.rate * right):
            r = (u1 - u2).abs_()
            polynomial = _horner(_matern_polynomial(factor.nu, 0), r)
            r, polynomial = (r[0], polynomial[0]) if len(r) == 1 else (r.sum(0), polynomial.prod(0))
            total, product = (r, polynomial) if total is None else (total.add_(r), product.mul_(polynomial))
        correlation = total.neg_().exp_().mul_(product).nan_to_num_(0.0)  # Zero times an overflow is zero.
        ctx.save_for_backward(left, right, correlation)
        ctx.factor = factor
        return correlation

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        left, right, correlation = ctx.saved_tensors
        weighted = upstream * correlation
        to_left, to_right = [], []
        for u1, u2 in _column_chunks(left, right):
            slopes = ctx.factor.ratio(1, u1 - u2) * weighted
            to_left.append(slopes.sum_to_size(u1.shape))
            to_right.append(slopes.sum_to_size(u2.shape))
        first, second = (torch.cat(parts).movedim(0, -1) for parts in (to_left, to_right))
        return first.reshape(left.shape), -second.reshape(right.shape), None
