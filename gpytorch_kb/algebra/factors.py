"""Products of one-dimensional covariances, with their derivatives in closed form.

A factor can *pin* some of its columns: condition them on the value at one site. It does so
without subtracting nearly equal numbers, so the variance stays accurate beside a boundary.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import mul
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.polynomial import Polynomial
from scipy.special import stdtrit
from torch import Tensor

from gpytorch_kb.algebra.rows import Pair, as_pair, inner, restrict, take, total
from gpytorch_kb.inputs import Wrt


class Pin(NamedTuple):
    """Columns conditioned on the value at `site`, a full-width `... x 1 x d` point."""

    columns: tuple[int, ...]
    site: Tensor


@cache
def _mask(columns: tuple[int, ...], dim: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor([column in columns for column in range(dim)], device=device)


class Factor(ABC):
    """The covariance in some `columns` of full-width points."""

    columns: tuple[int, ...]
    name: str
    max_order: float

    @abstractmethod
    def pair(self, x1: Tensor, x2: Tensor, columns: Sequence[int], diag: bool, pins: Sequence[Pin] = ()) -> Pair:
        """The product over `columns`, which include the pinned ones."""

    def require_smooth(self, wrt: Wrt) -> None:
        for column in restrict(wrt, self.columns):
            if wrt.count(column) > self.max_order:
                raise ValueError(
                    f"The derivative wrt={wrt} has order {wrt.count(column)} in column {column}, but the {self.name} "
                    f"kernel gives at most order {self.max_order}. Use a smoother kernel: the RBF gives every order."
                )


class Stationary(Factor):
    """A correlation that depends on differences over the `... x 1 x d` lengthscale."""

    def __init__(self, columns: Sequence[int], lengthscale: Tensor) -> None:
        self.columns, self.lengthscale = tuple(columns), lengthscale

    @abstractmethod
    def correlation(self, u1: Tensor, u2: Tensor, diag: bool) -> Tensor:
        """k(u1 - u2), for points in lengthscales."""

    @abstractmethod
    def log_correlation(self, offset: Tensor) -> Tensor:
        """log k(offset) in each column, accurate near zero."""

    @abstractmethod
    def ratio(self, order: int, offset: Tensor) -> Tensor:
        """The `order`-th derivative of k at `offset`, over k there."""

    @abstractmethod
    def frequencies(self, uniform: Tensor) -> Tensor:
        """Quantiles of the spectral density, in inverse lengthscales."""

    def leak(self, a1: Tensor, a2: Tensor, diag: bool) -> Tensor:
        """k(a1) k(a2) / k(a1 - a2) - 1, for offsets from a site."""
        ends = as_pair(total(self.log_correlation(a1)), total(self.log_correlation(a2)), diag)
        between = a1 - a2 if diag else a1[..., :, None, :] - a2[..., None, :, :]
        return (ends[0] + ends[1] - total(self.log_correlation(between))).expm1_()

    def offsets(self, x: Tensor, site: Tensor, columns: Sequence[int]) -> Tensor:
        return (take(x, columns) - take(site, columns)) / take(self.lengthscale, columns)

    def slopes(self, offsets: Tensor, columns: Sequence[int], wrt: Wrt) -> Tensor:
        """The `... x n` derivative `wrt` of k at `offsets`, over k there."""
        ratios = [
            self.ratio(order, offsets[..., k]) / self.lengthscale[..., column] ** order
            for k, column in enumerate(columns)
            if (order := wrt.count(column))
        ]
        return reduce(mul, ratios) if ratios else offsets.new_ones(offsets.shape[:-1])

    def _envelope(
        self, x1: Tensor, x2: Tensor, columns: Sequence[int], diag: bool, pins: Sequence[Pin]
    ) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """The unpinned correlation of the values, and both sides' offsets from each pin."""
        origin = x2.detach()[..., :1, :] if x2.shape[-2] else x2.new_zeros(())
        for pin in pins:
            origin = torch.where(_mask(pin.columns, x1.shape[-1], x1.device), pin.site, origin)
        u1 = (x1 - origin) / self.lengthscale
        u2 = u1 if x2 is x1 else (x2 - origin) / self.lengthscale

        def both(chosen: Sequence[int]) -> tuple[Tensor, Tensor]:
            first = take(u1, chosen)
            return first, first if x2 is x1 else take(u2, chosen)

        envelope = u1.new_ones(u1.shape[:-1]) if diag and x1 is x2 else self.correlation(*both(columns), diag)
        return envelope, [both(pin.columns) for pin in pins]

    def pair(self, x1: Tensor, x2: Tensor, columns: Sequence[int], diag: bool, pins: Sequence[Pin] = ()) -> Pair:
        envelope, offsets = self._envelope(x1, x2, columns, diag, pins)
        leaks = [self.leak(a1, a2, diag) for a1, a2 in offsets]
        pin_of = {column: number for number, pin in enumerate(pins) for column in pin.columns}

        @cache
        def column_ratio(column: int, order1: int, order2: int) -> Tensor:
            left, right = as_pair(x1[..., column], x2[..., column], diag)
            length = self.lengthscale[..., column] if diag else self.lengthscale[..., column, None]
            return self.ratio(order1 + order2, (left - right) / length) * ((-1) ** order2 / length ** (order1 + order2))

        def ratios(wrt1: Wrt, wrt2: Wrt) -> list[Tensor]:
            return [column_ratio(c, wrt1.count(c), wrt2.count(c)) for c in sorted({*wrt1, *wrt2})]

        @cache
        def pinned(wrt1: Wrt, wrt2: Wrt) -> Tensor:
            product, sign = envelope, 1
            for pin, (a1, a2), leak in zip(pins, offsets, leaks, strict=True):
                own1, own2 = restrict(wrt1, pin.columns), restrict(wrt2, pin.columns)
                if own1 or own2:
                    ends = mul(*as_pair(self.slopes(a1, pin.columns, own1), self.slopes(a2, pin.columns, own2), diag))
                    product = product * (reduce(mul, ratios(own1, own2)) - ends - ends * leak)
                else:
                    spare = product is not envelope and not (product.requires_grad or leak.requires_grad)
                    product, sign = product.mul_(leak) if spare else product * leak, -sign
            return product if sign > 0 else product.neg_()

        def covariance(wrt1: Wrt, wrt2: Wrt) -> Tensor:
            free = [column for column in columns if column not in pin_of] if wrt1 or wrt2 else []
            start = pinned(restrict(wrt1, tuple(pin_of)), restrict(wrt2, tuple(pin_of)))
            return reduce(mul, ratios(restrict(wrt1, free), restrict(wrt2, free)), start)

        return covariance


def _largest(values: Tensor) -> float:
    return values.detach().abs().max().item() if values.numel() else 0.0


class Gaussian(Stationary):
    """exp(-offset^2 / 2) in each column: the RBF kernel."""

    name, max_order = "RBF", math.inf

    def correlation(self, u1: Tensor, u2: Tensor, diag: bool) -> Tensor:
        if diag or u1.shape[-1] == 1:
            return (-0.5 * (total((u1 - u2).square()) if diag else (u1 - u2.mT).square())).exp_()
        # One matrix product gives all the squared distances. Centring keeps its terms small.
        centre = u2.detach().mean(-2, keepdim=True)

        def extended(u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            centred = (u - centre).mT
            half = -0.5 * centred.square().sum(-2, keepdim=True)
            return centred, half, torch.ones_like(half)

        first = extended(u1)
        centred, half, ones = first if u2 is u1 else extended(u2)
        return (torch.cat(first, -2).mT @ torch.cat([centred, ones, half], -2)).exp_()

    def log_correlation(self, offset: Tensor) -> Tensor:
        return -0.5 * offset.square()

    def leak(self, a1: Tensor, a2: Tensor, diag: bool) -> Tensor:
        largest = _largest(a1) * _largest(a2)
        if not diag and a1.shape[-1] == 1 and largest < 4 and a1.numel() * a2.shape[-2] > 100_000:
            # Taylor's series, as one matrix product, is three times as quick as expm1.
            count = next(n for n in range(1, 40) if largest**n < 1e-17 * math.factorial(n + 1))
            divided = a2 / torch.arange(-1, -count - 1, -1).to(a2)
            return a1.expand(*a1.shape[:-1], count).cumprod(-1) @ divided.cumprod(-1).mT
        exponent = inner(a1, -a2, diag)
        # On opposite sides of a site this could overflow. By then the correlation is below exp(-600).
        return (exponent.clamp_max(300) if largest > 300 else exponent).expm1_()

    def ratio(self, order: int, offset: Tensor) -> Tensor:
        below: Tensor | float = 1.0
        current = -offset
        for degree in range(1, order):  # Hermite's recurrence, with alternating signs.
            below, current = current, -offset * current - degree * below
        return current

    def frequencies(self, uniform: Tensor) -> Tensor:
        return torch.special.ndtri(uniform)


class Matern(Stationary):
    """p(r) exp(-r) in each column, with r = sqrt(2 nu) |offset| and p a polynomial."""

    def __init__(self, columns: Sequence[int], lengthscale: Tensor, nu: float) -> None:
        super().__init__(columns, lengthscale)
        self.nu, self.rate = nu, math.sqrt(2 * nu)
        self.name, self.max_order = f"Matern {2 * nu:g}/2", int(nu)

    def correlation(self, u1: Tensor, u2: Tensor, diag: bool) -> Tensor:
        left, right = (u1, u2) if diag else (u1[..., :, None, :], u2[..., None, :, :])
        return _MaternProduct.apply(left, right, self)

    def distance(self, offset: Tensor) -> tuple[Tensor, Tensor]:
        """r and its slope. Unlike abs, this picks a side at zero, so that autograd is right there."""
        slope = offset.new_tensor(self.rate).copysign(offset.detach())
        return offset * slope, slope

    def log_correlation(self, offset: Tensor) -> Tensor:
        r, _ = self.distance(offset)
        return torch.log1p(r * _horner(_matern_polynomial(self.nu, 0)[1:] or (0.0,), r)) - r

    def ratio(self, order: int, offset: Tensor) -> Tensor:
        r, slope = self.distance(offset)
        return (
            _horner(_matern_polynomial(self.nu, order), r) / _horner(_matern_polynomial(self.nu, 0), r) * slope**order
        )

    def frequencies(self, uniform: Tensor) -> Tensor:
        return torch.from_numpy(stdtrit(2 * self.nu, uniform.cpu().numpy())).to(uniform)


@cache
def _matern_polynomial(nu: float, order: int) -> tuple[float, ...]:
    """The coefficients of q, lowest first, where q(r) exp(-r) is the `order`-th derivative in r."""
    polynomial = Polynomial([1, 1, 1 / 3][: int(nu) + 1])
    for _ in range(order):
        polynomial = polynomial.deriv() - polynomial
    return tuple(np.real(polynomial.coef).tolist())


def _horner(coefficients: Sequence[float], r: Tensor) -> Any:
    value: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        value = (value * r).add_(coefficient)
    return value


def _column_chunks(left: Tensor, right: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Columns first, and as many at a time as fit in the cache."""
    size = max(1, 40_000 * left.shape[-1] // max(1, torch.broadcast_tensors(left, right)[0].numel()))
    left, right = (side[(None,) * (max(left.ndim, right.ndim) - side.ndim)] for side in (left, right))
    left, right = left.movedim(-1, 0).contiguous(), right.movedim(-1, 0).contiguous()
    return list(zip(left.split(size), right.split(size), strict=True))


class _MaternProduct(torch.autograd.Function):
    """Keeps one matrix in memory, where autograd would keep several for each column."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, factor: Matern) -> Tensor:
        total: Any = None
        product: Any = None
        for u1, u2 in _column_chunks(factor.rate * left, factor.rate * right):
            r = (u1 - u2).abs_()
            polynomial = _horner(_matern_polynomial(factor.nu, 0), r) if factor.nu > 1 else torch.ones_like(r)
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
            slopes = weighted * ctx.factor.ratio(1, u1 - u2)
            to_left.append(slopes.sum_to_size(u1.shape))
            to_right.append(slopes.sum_to_size(u2.shape))
        first, second = (torch.cat(parts).movedim(0, -1) for parts in (to_left, to_right))
        return first.reshape(left.shape), -second.reshape(right.shape), None


class Opaque(Factor):
    """Any covariance of one column, known only by its values: `function(x1, x2, diag)`."""

    max_order = 0

    def __init__(self, column: int, name: str, function: Callable[[Tensor, Tensor, bool], Tensor]) -> None:
        self.columns, self.name, self.function = (column,), name, function

    def pair(self, x1: Tensor, x2: Tensor, columns: Sequence[int], diag: bool, pins: Sequence[Pin] = ()) -> Pair:
        x1, x2 = take(x1, columns), take(x2, columns)
        covariance = self.function(x1, x2, diag)
        for pin in pins:
            site = take(pin.site, columns)
            weights = self.function(x1, site, False) / self.function(site, site, False)
            covariance = covariance - inner(weights, self.function(x2, site, False), diag)
        return lambda wrt1, wrt2: covariance
