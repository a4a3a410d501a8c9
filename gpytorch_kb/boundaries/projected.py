"""Values at the projections of points onto the boundaries. None depends on a hyperparameter."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.boundaries.boundary import KnownBoundary
from gpytorch_kb.boundaries.layout import Layout
from gpytorch_kb.inputs import Wrt, across
from gpytorch_kb.jets import Jet, Remembered
from gpytorch_kb.lazy import lazy

Function = Callable[[Tensor, Wrt], Tensor]
"""Maps `... x n x d` points and a derivative to values."""


def without(wrt: Wrt, taken: Wrt) -> Wrt:
    """What is left of the derivative `wrt` once `taken` has been done."""
    return tuple(sorted((Counter(wrt) - Counter(taken)).elements()))


class Known:
    """What a set of boundaries gives at the projections of some points. It calls them once for each derivative."""

    def __init__(self, boundaries: "BoundarySet", X: Tensor, limits: Tensor | None, remember: bool) -> None:
        self.boundaries = boundaries
        self.values = Remembered(partial(boundaries.known, X, limits=limits, remember=remember))
        self.memo: dict[Hashable, Any] = {}
        """Whatever else has been found out about the points."""
        self._last: tuple[object, bool, Jet] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "memo": {}, "_last": None}

    def under(self, transform: object, compute: Callable[[], Jet]) -> Jet:
        """The values under a transform. Only the last is kept, since each step of a fit has another."""
        last = self._last
        if last is None or last[0] is not transform or last[1] != torch.is_grad_enabled():
            last = self._last = transform, torch.is_grad_enabled(), compute()
        return last[2]


class BoundarySet:
    """Evaluates functions at each point and then at its `J` projections, in as few calls as possible.

    Finite differences stay within the `2 x d` box `limits`.
    """

    def __init__(self, layout: Layout, limits: Tensor) -> None:
        self.layout = layout
        self.limits = limits
        self.dim = limits.shape[1]
        sites = [dict(zip(b.columns, site.location, strict=True)) for b in layout.blocks for site in b.sites]
        located = self._as_points(sites)
        self.locations = located.where(~located.isnan(), limits.mean(0))
        """Every block's sites in turn, as `S x d` points. Other blocks' columns hold the middle of the limits."""
        columns = [{site[column] for site in sites if column in site} for column in range(self.dim)]
        ranked = itertools.zip_longest(*columns, fillvalue=np.nan)
        self.places = [self._as_points([dict(enumerate(places))]) for places in ranked]
        """`1 x d` rows that together hold each column's sites, and otherwise NaN."""
        self.fixed_columns = sorted({column for site in sites for column in site})
        self.infinite = [boundary for boundary in layout.boundaries if any(map(math.isinf, boundary.fixed.values()))]
        self._ones: dict[Wrt, Tensor] = {}
        self._plans: dict[tuple[Wrt, bool], Any] = {}

    def _as_points(self, places: list[dict[int, float]]) -> Tensor:
        rows = [[place.get(column, np.nan) for column in range(self.dim)] for place in places]
        return self.limits.new_tensor(rows).view(-1, self.dim)

    def _plan(self, wrt: Wrt, by_boundary: bool) -> tuple[list[tuple[Any, Wrt, Tensor, Tensor]], np.ndarray]:
        """Each call (a boundary, a derivative, which columns move and where), and the order of the projections."""
        if (wrt, by_boundary) not in self._plans:
            projections = self.layout.projections
            chosen = defaultdict[Any, list](list)
            calls = []
            for j, (fixed, site_wrt, boundary) in enumerate(projections):
                needed = tuple(sorted((*site_wrt, *(column for column in wrt if column not in fixed))))
                chosen[(boundary, without(needed, boundary.wrt)) if by_boundary and boundary else (None, needed)] += [j]
            for key, members in chosen.items():
                with torch.inference_mode(False):
                    places = self._as_points([projections[j].fixed for j in members])
                    calls.append((*key, ~places.isnan(), places))
            self._plans[wrt, by_boundary] = calls, np.concatenate(list(chosen.values())).argsort()
        return self._plans[wrt, by_boundary]

    def known(self, X: Tensor, wrt: Wrt, limits: Tensor | None = None, remember: bool = False) -> Tensor:
        """The `... x n x (1 + J)` values that the boundaries give at points `X`, with 0 for the point itself."""
        columns = across(wrt)
        calls, order = self._plan(() if columns else wrt, by_boundary=True)
        values = []
        shape = (-1, *[1] * (X.ndim - 1), self.dim)
        for boundary, needed, moved, places in calls[1:]:
            points = torch.where(moved.view(shape), places.view(shape), X)
            box = self.limits if limits is None else limits
            if columns:  # A jet's slopes are `c x outputs x 1 x n x (1 + J)`.
                slopes = boundary.function.slopes(points, needed, columns, box, boundary.varied(self.dim))
                values.append(slopes.transpose(0, 1).reshape(len(points), len(columns), -1, 1, len(X)))
            else:
                values.append(known_on(boundary, points, needed, box, remember))
        own = (
            torch.zeros_like(values[0][:1])
            if values
            else X.new_zeros(1, *[len(columns), 1, 1] * bool(columns), *X.shape[:-1])
        )
        joined = torch.cat([own, *values])
        return (joined if (np.diff(order) > 0).all() else joined[order]).movedim(0, -1)

    def jet(
        self, X: Tensor, present: Known | None = None, limits: Tensor | None = None, remember: bool = False
    ) -> Known:
        """`present`, if it is of these boundaries."""
        return present if present and present.boundaries is self else Known(self, X, limits, remember)

    @lazy
    def firmer(self) -> list["BoundarySet"]:
        """For each approximate boundary, those of lower rank, on which its error must vanish."""
        layout = self.layout
        each = (
            [KnownBoundary(b.fixed, 0.0, b.wrt) for b in layout.boundaries if b.rank < a.rank]
            for a in layout.approximate
        )
        return [BoundarySet(Layout(boundaries), self.limits) for boundaries in each]

    @lazy
    def is_the_point(self) -> Tensor:
        """1 for the first of the `1 + J` projections, which moves nothing, and 0 for the others."""
        with torch.inference_mode(False):
            return self.limits.new_tensor([not projection.fixed for projection in self.layout.projections])

    @lazy
    def signs(self) -> Tensor:
        """Of the `1 + J` projections onto some faces, by inclusion and exclusion."""
        with torch.inference_mode(False):
            return self.limits.new_tensor([-((-1) ** len(projection.fixed)) for projection in self.layout.projections])

    def free_in(self, wrt: Wrt) -> Tensor:
        """Which of the `1 + J` projections leave every column of the derivative as it is."""
        return self.limits.new_tensor([p.fixed.keys().isdisjoint(wrt) for p in self.layout.projections])

    def of_one(self, wrt: Wrt) -> Tensor:
        """The `1 + J` values of the function 1: zero wherever a derivative is taken of it."""
        if wrt not in self._ones:
            calls, order = self._plan(wrt, by_boundary=False)
            with torch.inference_mode(False):
                each = [self.limits.new_full(moved.shape[:1], not needed) for _, needed, moved, _ in calls]
                self._ones[wrt] = torch.cat(each)[order]
        return self._ones[wrt]

    def evaluate(self, function: Function, X: Tensor, wrt: Wrt) -> Tensor:
        """The `... x n x (1 + J) x k` values of a function that gives `... x n x k`."""
        calls, order = self._plan(wrt, by_boundary=False)
        values = []
        for _, needed, moved, places in calls:
            points = torch.where(moved, places, X[..., None, :])
            values.append(function(points.flatten(-3, -2), needed).unflatten(-2, points.shape[-3:-1]))
        return values[0] if len(values) == 1 else torch.cat(values, -2)[..., order, :]


def known_on(boundary: KnownBoundary, X: Tensor, wrt: Wrt, box: Tensor, remember: bool = False) -> Tensor:
    """The derivative `wrt` of a boundary's function, along the boundary, at points on it."""
    return boundary.function(X, wrt, box, boundary.varied(X.shape[-1]), remember)
