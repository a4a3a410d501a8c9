"""Kernels of one distance over several columns. Not being products, they serve the columns that no boundary fixes."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Sequence
from fractions import Fraction
from functools import cache
from typing import Any

import torch
from scipy.special import chdtri
from torch import Tensor

from gpytorch_kb.inputs import Wrt
from gpytorch_kb.kernels.factors import Factor, Pin
from gpytorch_kb.kernels.rows import Pair, Side, as_pair, restrict, square, take
from gpytorch_kb.kernels.slopes import Curvature
from gpytorch_kb.lazy import lazy


class Radial(Factor):
    """A profile of e = -(|offset / lengthscale|^2 + |ridge @ offset|^2) / 2. They are `... x 1 x d` and `... x r x d`.

    A ridge lets the simulator change quickly along an oblique direction.
    """

    is_radial = True

    def __init__(self, columns: Sequence[int], lengthscale: Tensor, ridge: Tensor | None = None) -> None:
        self.columns = tuple(columns)
        self.lengthscale = lengthscale
        self.lengths = take(lengthscale, self.columns) if columns else lengthscale
        self.ridge = None if ridge is None or not columns else take(ridge, self.columns)
        self.normals = len(self.columns) + 1 + (1 if ridge is None else ridge.shape[-2])

    @abstractmethod
    def profile(self, order: int, e: Tensor) -> Tensor:
        """The `order`-th derivative of the correlation in e."""

    @abstractmethod
    def mixing(self, normal: Tensor) -> Tensor:
        """The kernel is a mixture of RBFs. This draws their inverse lengthscales."""

    def require_smooth(self, wrt: Wrt) -> None:
        if len(restrict(wrt, self.columns)) > self.max_order:
            raise ValueError(
                f"The derivative wrt={wrt} has order {len(wrt)}, but the {self.name} kernel gives at most order "
                f'{self.max_order}. Use a smoother kernel: kernel="rbf" gives every order.'
            )

    def frequencies(self, normal: Tensor) -> Tensor:
        own = normal[:, : len(self.columns)]
        along = 0 if self.ridge is None else normal[:, len(self.columns) : -1] @ self.ridge
        return self.mixing(normal[:, -1:]) * (own / take(self.lengthscale, self.columns) + along)

    def coordinates(self, offset: Tensor, columns: tuple[int, ...]) -> Tensor:
        offset = take(offset, columns)
        scaled = offset / self.lengths
        return scaled if self.ridge is None else torch.cat([scaled, offset @ self.ridge.mT], -1)

    def pair(self, x1: Side, x2: Side, columns: tuple[int, ...], diag: bool, pins: Sequence[Pin] = ()) -> Pair:
        return _RadialPair(self, x1, x2, diag)


class _RadialPair:
    def __init__(self, factor: Radial, x1: Side, x2: Side, diag: bool) -> None:
        self.factor = factor
        self.diag = diag
        self.still = diag and x1 is x2
        self.x1 = x1
        self.x2 = x2
        self.e = (
            x1.points.new_zeros(x1.points.shape[:-1]) if self.still else factor.exponent(x1, x2, factor.columns, diag)
        )
        self._found: dict[Hashable, Tensor] = {}

    @lazy
    def _sides(self) -> tuple[Tensor, Tensor]:
        return self.factor.sides(self.x1, self.x2, self.factor.columns)

    def _ends(self, columns: tuple[int, ...]) -> list[Tensor]:
        """At each side, the `... x n x c` terms whose difference is minus the slope of e at the first points."""
        factor = self.factor
        count = len(self.factor.columns)
        own = [*map(factor.columns.index, columns)] if len(columns) < count else range(count)
        ends = [take(u, own) / take(factor.lengthscale, columns) for u in self._sides]
        if factor.ridge is None:
            return ends
        return [end + u[..., count:] @ take(factor.ridge, own) for end, u in zip(ends, self._sides, strict=True)]

    def _slope(self, column: int) -> Tensor:
        if column not in self._found:
            first, second = self._ends((column,))
            self._found[column] = torch.sub(*as_pair(first[..., 0], second[..., 0], self.diag))
        return self._found[column]

    def _slopes(self, columns: tuple[int, ...]) -> Tensor:
        if ("across", columns) not in self._found:
            first, second = self._ends(columns)
            self._found["across", columns] = (
                first - second if self.diag else first[..., :, None, :] - second[..., None, :, :]
            )
        return self._found["across", columns]

    def _curvature(self, first: int, second: int) -> Tensor:
        curvature = (first == second) / self.factor.lengthscale[..., first].square()
        ridge = self.factor.ridge
        if ridge is not None:
            one, other = (ridge[..., self.factor.columns.index(column)] for column in (first, second))
            curvature = curvature + (one * other).sum(-1, keepdim=True)
        return curvature if self.diag else curvature[..., None]

    def _for_pairs(self, vector: Tensor) -> Tensor:
        return vector if self.diag else vector[..., None, :]

    def _ridge(self, columns: tuple[int, ...]) -> Tensor:
        ridge = self.factor.ridge
        own = self.factor.columns
        assert ridge is not None
        return ridge if len(columns) == len(own) else ridge[..., [*map(own.index, columns)]]

    def slopes(self, wrt: Wrt, columns: tuple[int, ...]) -> Tensor:
        """The `... x n x m x c` covariances of a derivative with each slope at the second points."""
        slopes = self._slopes(columns) * self._derivative(wrt, 1)[..., None]
        for k, column in enumerate(wrt):
            row = self.e.new_tensor([c == column for c in columns]) / take(self.factor.lengthscale, columns).square()
            if self.factor.ridge is not None:
                row = row + self._ridge((column,)).mT @ self._ridge(columns)
            slopes = slopes - self._for_pairs(row) * self._derivative(wrt[:k] + wrt[k + 1 :], 1)[..., None]
        return -slopes if len(wrt) % 2 else slopes

    def curvature(self, columns: tuple[int, ...]) -> Curvature:
        slopes, first, second = self._slopes(columns), *(self._derivative((), order)[..., None] for order in (1, 2))
        ridges = () if self.factor.ridge is None else map(self._for_pairs, self._ridge(columns).split(1, -2))
        diagonal = first / self._for_pairs(take(self.factor.lengthscale, columns).square())
        return Curvature([(-second, slopes, slopes), *((first, ridge, ridge) for ridge in ridges)], diagonal)

    def _derivative(self, wrt: Wrt, order: int) -> Tensor:
        """The derivative `wrt` of the profile's `order`-th derivative, times (-1)^len(wrt)."""
        if (wrt, order) in self._found:
            return self._found[wrt, order]
        if not wrt:
            found = self.factor.profile(order, self.e)
        else:
            found = self._slope(wrt[-1]) * self._derivative(wrt[:-1], order + 1)
            for k, column in enumerate(wrt[:-1]):
                lower = self._derivative(wrt[:k] + wrt[k + 1 : -1], order + 1)
                found = torch.addcmul(found, self._curvature(column, wrt[-1]), lower, value=-1)
        self._found[wrt, order] = found
        return found

    def __call__(self, wrt1: Wrt, wrt2: Wrt) -> Tensor:
        if self.still and not (wrt1 or wrt2):
            return torch.ones_like(self.e)
        found = self._derivative(tuple(sorted(wrt1 + wrt2)), 0)
        return -found if len(wrt1) % 2 else found


class RadialMultiquadric(Radial):
    """1 / sqrt(1 + r^2). It is as smooth as the RBF, but expects detail at many scales."""

    name, max_order = "inverse multiquadric", math.inf

    def profile(self, order: int, e: Tensor) -> Tensor:
        value = torch.rsub(e, 1.0, alpha=2.0).rsqrt_()
        for factor in [square(value)] * order if order else ():
            value = value * factor
        return value.mul_(math.prod(range(1, 2 * order, 2))) if order > 1 else value

    def mixing(self, normal: Tensor) -> Tensor:
        return normal.abs()


@cache
def _matern_terms(order: int) -> dict[int, Fraction]:
    """The coefficient of each power of r in the profile's derivative, over exp(-r)."""
    if not order:
        return {0: Fraction(1), 1: Fraction(1), 2: Fraction(1, 3)}
    terms = defaultdict[int, Fraction](Fraction)
    for power, coefficient in _matern_terms(order - 1).items():  # d/de is -5/r d/dr.
        terms[power - 2] -= 5 * power * coefficient
        terms[power - 1] += 5 * coefficient
    return {power: coefficient for power, coefficient in terms.items() if coefficient}


class _MaternProfile(torch.autograd.Function):
    """Autograd through a square root would be wrong at zero distance."""

    @staticmethod
    def forward(ctx: Any, e: Tensor, order: int) -> Tensor:
        ctx.save_for_backward(e)
        ctx.order = order
        r = (-10.0 * e).clamp_min_(1e-16).sqrt_()
        terms = _matern_terms(order)
        value = torch.full_like(r, float(terms[max(terms)]))
        for power in range(max(terms) - 1, min(terms) - 1, -1):
            value.mul_(r).add_(float(terms.get(power, 0)))
        return (value.mul_(r.pow(min(terms))) if min(terms) else value).mul_(r.neg_().exp_())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return upstream * _MaternProfile.apply(*ctx.saved_tensors, ctx.order + 1), None


class RadialMatern(Radial):
    """(1 + r + r^2 / 3) exp(-r), with r the distance times sqrt(5)."""

    name, max_order = "radial Matern 5/2", 2

    def profile(self, order: int, e: Tensor) -> Tensor:
        return _MaternProfile.apply(e, order)

    def mixing(self, normal: Tensor) -> Tensor:
        chance = torch.special.log_ndtr(normal).exp().clamp(1e-300, 1 - 1e-15).cpu().numpy()
        return torch.from_numpy(5 / chdtri(5, chance)).sqrt().to(normal)
