"""The simulator's results, checked but otherwise as the user gave them."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.data.replicates import first_alike
from gpytorch_kb.declared import as_table, in_terms_of
from gpytorch_kb.inputs import (
    ArrayLike,
    Column,
    Names,
    as_columns,
    as_points,
    as_tensor,
    as_values,
    as_variances,
    as_wrt,
    column_names,
    require_same_index,
)
from gpytorch_kb.lazy import lazy
from gpytorch_kb.levels import NO_LEVELS, Levels

MAX_ROWS = 20_000


def is_reducible(points: int, columns: int) -> bool:
    """Whether slopes in this many columns are worth a `Reduction`, which may need room for a few ridges too."""
    return columns >= 2 * points + 8


def require_few_rows(rows: float) -> None:
    if rows > MAX_ROWS:
        raise ValueError(
            f"There are {rows:,.0f} observed values and derivatives, past the limit of {MAX_ROWS:,}. Use a subset, or "
            "BoundaryAdjustedKernel and KnownBoundaryMean in a variational GP. Complete, exact gradients count as at "
            "most one slope per run, under the default or the RBF kernel."
        )


class Derivatives:
    """Observations of one derivative, of any order, at any sites.

    Args:
        X: The `m x d` sites.
        values: The `m` derivatives, in output units over input units. NaN marks one not observed.
        wrt: The columns differentiated: `(2,)` is a slope, `(0, 0)` a curvature.
        variance: The noise variance, one number or `m`. None means exact.

    Example:
        >>> curvatures = Derivatives([[0.0, 0.5], [1.0, 0.5]], [2.0, -1.0], wrt=(0, 0))
    """

    def __init__(self, X: ArrayLike, values: ArrayLike, wrt: Iterable[Column], variance: ArrayLike = None) -> None:
        for one, other in itertools.combinations((X, values, variance), 2):
            require_same_index(one, other, "One of the derivatives' arguments")
        count = as_tensor(values, "The derivatives' values", allow_nan=True).numel()
        self.names = column_names(X)
        if count == 1 and not self.names and isinstance(X, Sized) and len(X) > 1:  # A lone row has labels too.
            self.names = column_names([X])
        sites, self.levels = as_table(X, "The derivatives' X", self.names)
        self.X = as_points(sites[None] if sites.ndim == 1 and count == 1 else sites, "The derivatives' X")
        self.values = as_values(values, "The derivatives' values", len(self.X), allow_nan=True)
        self.wrt: tuple = as_columns(wrt, "wrt")
        self.variance = as_variances(0.0 if variance is None else variance, "The derivatives' variance", len(self.X))

    def resolved(self, dim: int, names: Names, device: torch.device, levels: Levels = NO_LEVELS) -> Derivatives:
        """A copy in the model's column order, with `wrt` as indices."""
        resolved = copy.copy(self)
        X = in_terms_of(levels, names, self.X, self.levels, self.names, "The derivatives' X")
        resolved.X = levels.points(X, "The derivatives' X", dim, names).to(device)
        resolved.names = None
        resolved.levels = NO_LEVELS
        resolved.values = self.values.to(device)
        resolved.variance = self.variance.to(device)
        resolved.wrt = as_wrt(self.wrt, dim, names)
        levels.require_continuous(resolved.wrt, names)
        return resolved


@dataclass(frozen=True)
class Runs:
    """`n` runs of `k` outputs. NaN marks a value or a partial that is missing, and a variance to be inferred."""

    X: Tensor
    Y: Tensor
    variance: Tensor
    """`n x k`, like `Y`."""
    gradients: Tensor | None = None
    """`n x k x d`."""
    derivatives: tuple[Derivatives, ...] = ()
    """Only a model of one output has any."""
    failures: Tensor | None = None

    @property
    def failed(self) -> Tensor:
        """The `m x d` inputs of the runs that gave nothing."""
        return self.X[:0] if self.failures is None else self.failures

    @property
    def values(self) -> Tensor:
        """`n`, where there is one output."""
        return self.Y[:, 0]

    @property
    def slopes(self) -> Tensor:
        """`n x d`, where there is one output."""
        return self.all_gradients[:, 0]

    @property
    def all_gradients(self) -> Tensor:
        if self.gradients is None:
            return self.Y.new_tensor(torch.nan).expand(*self.Y.shape, self.X.shape[1])
        return self.gradients

    @lazy
    def first(self) -> Tensor:
        """For each run, the first that was made at its point."""
        return first_alike(self.X)

    @lazy
    def points(self) -> Tensor:
        """`X`, without the repeats."""
        return self.X[self.first.unique()]

    @property
    def sites(self) -> Tensor:
        """Every point at which something was observed."""
        return torch.cat([self.points, *(extra.X for extra in self.derivatives)])

    def require_few_rows(self) -> None:
        """For one output."""
        observed = (self.slopes, *(extra.values for extra in self.derivatives))
        rows = len(self.first[~self.values.isnan()].unique()) + sum(int((~own.isnan()).sum()) for own in observed)
        slopes = int((~self.slopes.isnan()).sum())
        count, dim = self.X.shape
        require_few_rows(rows - slopes * (1 - count / dim) if is_reducible(count, dim) else rows)

    def missing(self) -> Tensor:
        """`k` rows of flags, one for each number that an output may have."""
        if self.gradients is None:
            return self.Y.isnan().T
        return torch.cat([self.Y.isnan().T, self.gradients.isnan().transpose(0, 1).flatten(1)], 1)

    def _lacks(self) -> Tensor:
        """`n x k` flags: whether a run gave neither an output's value nor any of its slopes."""
        return self.Y.isnan() if self.gradients is None else self.Y.isnan() & self.gradients.isnan().all(-1)

    def lacking(self, outputs: Sequence[int]) -> Tensor:
        """`n` flags, for the runs that say nothing of one of these outputs."""
        return self._lacks()[:, outputs].any(1)

    @property
    def lacking_all(self) -> Tensor:
        return self._lacks().all(1)

    def of(self, outputs: Sequence[int] | np.ndarray) -> Runs:
        gradients = None if self.gradients is None else self.gradients[:, outputs]
        return replace(self, Y=self.Y[:, outputs], variance=self.variance[:, outputs], gradients=gradients)

    def at(self, rows: Tensor) -> Runs:
        gradients = None if self.gradients is None else self.gradients[rows]
        return Runs(self.X[rows], self.Y[rows], self.variance[rows], gradients, self.derivatives)

    def with_variance(self, variance: float) -> Runs:
        return replace(self, variance=torch.full_like(self.Y, variance))

    def plus(self, more: Runs) -> Runs:
        more = more.to(self.X.device)
        gradients = None
        if self.gradients is not None or more.gradients is not None:
            gradients = torch.cat([self.all_gradients, more.all_gradients])
        variance = torch.cat([self.variance, more.variance])
        X = torch.cat([self.X, more.X])
        Y = torch.cat([self.Y, more.Y])
        failed = torch.cat([self.failed, more.failed])
        return Runs(X, Y, variance, gradients, self.derivatives, failed)

    def to(self, device: torch.device) -> Runs:
        gradients = None if self.gradients is None else self.gradients.to(device)
        extras = tuple(extra.resolved(self.X.shape[1], None, device) for extra in self.derivatives)
        X, Y, variance, failed = (own.to(device) for own in (self.X, self.Y, self.variance, self.failed))
        return Runs(X, Y, variance, gradients, extras, failed)
