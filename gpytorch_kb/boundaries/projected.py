"""Values at the projections of points onto the boundaries. None depends on a hyperparameter."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.boundaries.boundary import KnownBoundary
from gpytorch_kb.boundaries.layout import Layout
from gpytorch_kb.inputs import Wrt

Function = Callable[[Tensor, Wrt], Tensor]
"""Maps `... x n x d` points and a derivative to `... x n x k` values."""


def without(wrt: Wrt, taken: Wrt) -> Wrt:
    """What is left of the derivative `wrt` once `taken` has been done."""
    return tuple(sorted((Counter(wrt) - Counter(taken)).elements()))


class Projector:
    """Evaluates functions at each point and then at its `J` projections, in as few calls as possible."""

    def __init__(self, layout: Layout, dim: int) -> None:
        self.projections = layout.projections
        places = np.array([[p.fixed.get(column, np.nan) for column in range(dim)] for p in self.projections])
        self.places = torch.from_numpy(np.nan_to_num(places))
        self.moved = torch.from_numpy(~np.isnan(places))
        self._plans: dict[tuple[Wrt, bool], Any] = {}
        self._orders: dict[Wrt, Tensor] = {}

    def _plan(self, wrt: Wrt, by_boundary: bool) -> tuple[dict[tuple[Any, Wrt], np.ndarray], np.ndarray]:
        """The projections that can share a call, and the permutation that restores their order."""
        if (wrt, by_boundary) not in self._plans:
            calls = defaultdict(list)
            for j, (fixed, site_wrt, boundary) in enumerate(self.projections):
                needed = tuple(sorted((*site_wrt, *(column for column in wrt if column not in fixed))))
                key = (boundary, without(needed, boundary.wrt)) if by_boundary and boundary else (None, needed)
                calls[key].append(j)
            indices = {key: np.array(members) for key, members in calls.items()}
            self._plans[wrt, by_boundary] = indices, np.concatenate(list(indices.values())).argsort()
        return self._plans[wrt, by_boundary]

    def known(self, X: Tensor, wrt: Wrt, box: Tensor, remember: bool = False) -> Tensor:
        """The `... x n x (1 + J)` values that the boundaries give at raw points `X`, with 0 for the point itself."""
        calls, order = self._plan(wrt, by_boundary=True)
        values = [X.new_zeros(1, *X.shape[:-1])]
        for (boundary, needed), chosen in list(calls.items())[1:]:
            shape = (len(chosen), *[1] * (X.ndim - 1), -1)
            points = torch.where(self.moved[chosen].view(shape).to(X.device), self.places[chosen].view(shape).to(X), X)
            values.append(known_on(boundary, points, needed, box, remember))
        return torch.cat(values)[order].movedim(0, -1)

    def orders(self, wrt: Wrt) -> Tensor:
        """The `(1 + J) x d` order of the derivative that each projection takes in each column."""
        if wrt not in self._orders:
            orders = torch.zeros_like(self.places)
            for (_, needed), chosen in self._plan(wrt, by_boundary=False)[0].items():
                orders[chosen] = orders.new_tensor([needed.count(column) for column in range(orders.shape[1])])
            self._orders[wrt] = orders
        return self._orders[wrt]

    def of_one(self, wrt: Wrt) -> Tensor:
        """The `1 + J` values of the function 1: zero wherever a derivative is taken of it."""
        return (self.orders(wrt).sum(-1) == 0).double()

    def evaluate(self, function: Function, X: Tensor, wrt: Wrt, places: Tensor | None = None) -> Tensor:
        """The `... x n x (1 + J) x k` values of any function. `places` restates `self.places` in the units of `X`."""
        calls, order = self._plan(wrt, by_boundary=False)
        values = []
        for (_, needed), chosen in calls.items():
            targets = (self.places if places is None else places)[..., None, chosen, :].to(X)
            points = torch.where(self.moved[chosen].to(X.device), targets, X[..., None, :])
            values.append(function(points.flatten(-3, -2), needed).unflatten(-2, points.shape[-3:-1]))
        return torch.cat(values, -2)[..., order, :]


def known_on(boundary: KnownBoundary, X: Tensor, wrt: Wrt, box: Tensor, remember: bool = False) -> Tensor:
    """The derivative `wrt` of a boundary's function, along the boundary, at points on it."""
    free = [column for column in range(X.shape[-1]) if column not in boundary.fixed]
    return boundary.function(X, wrt, box, free, remember)
