"""The simulator's results, checked but otherwise as the user gave them."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Sized
from dataclasses import dataclass, replace

import torch
from torch import Tensor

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
    in_column_order,
    require_same_index,
)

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
        sites = as_tensor(in_column_order(X, "The derivatives' X", self.names), "The derivatives' X")
        self.X = as_points(sites[None] if sites.ndim == 1 and count == 1 else sites, "The derivatives' X")
        self.values = as_values(values, "The derivatives' values", len(self.X), allow_nan=True)
        self.wrt: tuple = as_columns(wrt, "wrt")
        self.variance = as_variances(0.0 if variance is None else variance, "The derivatives' variance", len(self.X))

    def resolved(self, dim: int, names: Names, device: torch.device) -> Derivatives:
        """A copy in the model's column order, with `wrt` as indices."""
        resolved = copy.copy(self)
        X = dict(zip(self.names, self.X.cpu().T, strict=True)) if names and self.names else self.X
        resolved.X, resolved.names = as_points(X, "The derivatives' X", dim, names).to(device), None
        resolved.values, resolved.variance = self.values.to(device), self.variance.to(device)
        resolved.wrt = as_wrt(self.wrt, dim, names)
        return resolved


@dataclass(frozen=True)
class Runs:
    """`n` runs. NaN marks a value or a partial that was not observed, and a variance that is to be inferred."""

    X: Tensor
    Y: Tensor
    variance: Tensor
    gradients: Tensor
    derivatives: tuple[Derivatives, ...] = ()
    output_names: Names = None

    def __post_init__(self) -> None:
        observed = (self.Y, self.gradients, *(extra.values for extra in self.derivatives))
        rows = sum(int((~values.isnan()).sum()) for values in observed)
        slopes, dim = int((~self.gradients.isnan()).sum()), self.X.shape[1]
        require_few_rows(rows - slopes * (1 - len(self.X) / dim) * is_reducible(len(self.X), dim))

    @classmethod
    def checked(
        cls,
        X: ArrayLike,
        Y: ArrayLike,
        variance: ArrayLike,
        gradients: ArrayLike,
        dim: int | None,
        names: Names,
        labels: tuple[str, str, str, str] = ("train_X", "train_Y", "train_Yvar", "train_dY"),
        missing: bool = False,
    ) -> Runs:
        """Runs from what a user passed. `variance` may be "infer". `missing` allows NaN in `Y`."""
        given, names = (X, Y, variance, gradients), names or column_names(X)
        for one, other in itertools.combinations(range(4), 2):
            require_same_index(given[one], given[other], labels[other])
        X = as_points(X, labels[0], dim, names)
        output_names = column_names(Y) or ((Y.name,) if isinstance(getattr(Y, "name", None), str) and Y.name else None)
        Y = next(iter(Y.values())) if isinstance(Y, dict) and len(Y) == 1 else Y
        count, dim = X.shape
        if Y is None and gradients is None and count:
            raise ValueError(
                f"{labels[0]} has {count} rows, but {labels[1]} is None. Give the outputs, or the gradients."
            )
        Y = X.new_full((count,), torch.nan) if Y is None else as_values(Y, labels[1], count, missing)
        if isinstance(variance, str) and variance != "infer":
            raise ValueError(
                f'{labels[2]} is {variance!r}. Use None for a deterministic simulator, variances, or "infer".'
            )
        if isinstance(variance, str):
            variance = X.new_full((count,), torch.nan)
        else:
            variance = as_variances(0.0 if variance is None else variance, labels[2], count)
        if gradients is None:
            gradients = torch.full_like(X, torch.nan)
        else:
            gradients = as_tensor(in_column_order(gradients, labels[3], names, partial=True), labels[3], allow_nan=True)
            gradients = gradients.squeeze(1) if gradients.ndim == 3 else gradients  # Jacobians of one output.
            gradients = as_points(gradients, labels[3], dim, allow_nan=True)
            if len(gradients) != count:
                raise ValueError(
                    f"{labels[3]} has shape {tuple(gradients.shape)}, but needs {(count, dim)}, like {labels[0]}. "
                    "Put NaN where a partial was not observed."
                )
        return cls(X, Y.to(X), variance.to(X), gradients.to(X), (), output_names)

    def plus(self, more: Runs) -> Runs:
        columns = (
            torch.cat([getattr(self, f), getattr(more, f).to(self.X)]) for f in ("X", "Y", "variance", "gradients")
        )
        X, Y, variance, gradients = columns
        return replace(self, X=X, Y=Y, variance=variance, gradients=gradients)

    def to(self, device: torch.device) -> Runs:
        extras = tuple(extra.resolved(self.X.shape[1], None, device) for extra in self.derivatives)
        return Runs(
            self.X.to(device),
            self.Y.to(device),
            self.variance.to(device),
            self.gradients.to(device),
            extras,
            self.output_names,
        )

    @property
    def sites(self) -> Tensor:
        """Every point at which something was observed."""
        return torch.cat([self.X, *(extra.X for extra in self.derivatives)])
