"""The prior mean before any boundary: a known part, and a polynomial with unknown coefficients."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache, partial, reduce
from operator import mul

import numpy as np
import torch
from numpy.polynomial import Legendre, Polynomial
from torch import Tensor

from gpytorch_kb.boundaries.projected import Function
from gpytorch_kb.inputs import Wrt
from gpytorch_kb.lazy import lazy
from gpytorch_kb.levels import Levels


@dataclass(frozen=True)
class Trend:
    known: Tensor | Function
    """One level for each member of a batch, or a function that gives `... x n` values."""
    degree: int = -1
    """Of the unknown polynomial: -1 for none, 0 for a constant, 1 for a plane, 2 for any other."""
    box: Tensor | None = None
    """The `2 x d` box over which the plane's coefficients are scaled."""
    tilt: Tensor | float = 1.0
    """`... x 1 x 1`: zero for the members of a batch that have no plane."""
    categories: Levels = field(default_factory=Levels)
    """In place of a slope, each of their levels has a constant of its own."""

    def mean(self, x: Tensor, wrt: Wrt) -> Tensor:
        """The `... x n x 1` known part."""
        if isinstance(self.known, Tensor):
            return self.known[..., None, None] * x.new_full((*x.shape[:-1], 1), float(not wrt))
        return self.known(x, wrt)[..., None]

    @lazy
    def width(self) -> Tensor:
        assert self.box is not None
        return self.box[1] - self.box[0]

    @lazy
    def _centre(self) -> Tensor:
        assert self.box is not None
        return self.box.mean(0)

    def basis(self, x: Tensor, wrt: Wrt) -> Tensor:
        """The plane's `... x n x q` basis functions, with the constant first."""
        if wrt:
            slopes = x.new_tensor([wrt == (column,) for column in range(x.shape[-1])]).expand_as(x)
        else:
            slopes = x - self._centre
        if self.categories:
            constants = [own[..., 1:] * (not wrt) for own in self.categories.indicators(x)]
            terms = torch.cat([(slopes / self.width)[..., ~self.categories.flags(x)], *constants], -1) * self.tilt
        else:
            terms = slopes * (self.tilt / self.width)
        return torch.nn.functional.pad(terms, (1, 0), value=float(not wrt))

    def given(self, coefficients: Tensor) -> Trend:
        """The trend with its `q` coefficients known."""
        if self.degree < 0 or not isinstance(self.known, Tensor):
            return self
        if self.degree == 0:
            return Trend(self.known + coefficients[..., 0])
        return Trend(partial(self._with_coefficients, coefficients[..., None]))

    def _with_coefficients(self, coefficients: Tensor, x: Tensor, wrt: Wrt) -> Tensor:
        return (self.mean(x, wrt) + self.basis(x, wrt) @ coefficients)[..., 0]


@cache
def _legendre(degree: int, order: int) -> np.ndarray:
    """Column j has the coefficients of the powers in a derivative of the j-th orthonormal Legendre polynomial."""
    table = np.zeros((degree + 1, degree + 1))
    for own in range(degree + 1):
        coefficients = Legendre.basis(own).deriv(order).convert(kind=Polynomial).coef
        table[: len(coefficients), own] = coefficients * (2 * own + 1) ** 0.5
    return table


def legendre_products(x: Tensor, wrt: Wrt, box: Tensor, terms: Tensor) -> Tensor:
    """`... x n x q` derivatives of products of Legendre polynomials over the box. `terms` has their `q x d` degrees."""
    degree = int(terms.max())
    half = (box[1] - box[0]) / 2
    powers = ((x - box.mean(0)) / half)[..., None] ** torch.arange(degree + 1).to(x)
    orders = [wrt.count(column) for column in range(len(half))]
    tables = x.new_tensor(np.stack([_legendre(degree, order) for order in orders]))
    by_column = torch.einsum("...cp,cpj->...cj", powers, tables / (half ** x.new_tensor(orders))[:, None, None])
    # Each term has few columns in which it is not 1, so only those are gathered.
    matters = (terms > 0) | terms.new_tensor(orders, dtype=torch.bool)
    columns = matters.argsort(stable=True, descending=True)[:, : max(1, int(matters.sum(1).max()))]
    places = columns * (degree + 1) + terms.gather(1, columns)
    return reduce(mul, [by_column.flatten(-2).index_select(-1, own) for own in places.T])


@dataclass(frozen=True, kw_only=True)
class PolynomialTrend(Trend):
    terms: Tensor
    """As for `legendre_products`, with the constant first. They and the box are over the one-hot columns."""

    def basis(self, x: Tensor, wrt: Wrt) -> Tensor:
        assert self.box is not None
        return legendre_products(self.categories.one_hot(x), wrt, self.box, self.terms)
