"""Values of the simulator that are known without a run, anywhere in its inputs."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

from gpytorch_kb.declared import as_table, in_terms_of
from gpytorch_kb.inputs import (
    ArrayLike,
    Column,
    Names,
    as_columns,
    as_points,
    as_tensor,
    as_values,
    column_names,
    in_column_order,
    require_same_index,
)
from gpytorch_kb.levels import NO_LEVELS, Levels

MAX_SAMPLES = 5_000


class Knowledge:
    """What boundaries and samples have in common: how far they may be trusted, and for which outputs."""

    error: Any
    outputs: Any = None
    slot = -1
    """Its place among those that have an error, in a model's hyperparameters."""

    def _set_scope(self, error: Any, outputs: Any) -> None:
        self.outputs = None if outputs is None else as_columns(outputs, "outputs")
        error = error.item() if getattr(error, "shape", None) == () else error
        is_number = isinstance(error, Real) and not isinstance(error, bool) and 0 <= float(error) < math.inf
        if not is_number and not (isinstance(error, str) and error == "infer"):
            raise ValueError(f'error is {error!r}. Give one standard deviation, in the output\'s units, or "infer".')
        self.error = float(error) if is_number else "infer"

    @property
    def doubt(self) -> float:
        """The error as a number, which is infinite if it is to be inferred."""
        return math.inf if self.error == "infer" else self.error

    def _options(self) -> str:
        return f", error={self.error!r}" * bool(self.error) + f", outputs={self.outputs}" * bool(self.outputs)


def require_few_samples(count: int) -> None:
    if count > MAX_SAMPLES:
        raise ValueError(
            f"There are {count:,} boundary samples, past the limit of {MAX_SAMPLES:,}. Keep an even subset, or "
            "interpolate the table yourself and give that function to KnownBoundary."
        )


class BoundarySamples(Knowledge):
    """Cheap values of the simulator: a table, part of a face, or a slanted or curved surface.

    They go in a model's list of boundaries, and are not counted as runs. Give each face its own.

    Args:
        X: The `m x d` inputs, in the simulator's units. A data frame's columns are matched by name.
        y: The `m` values, or `m x k` for several outputs.
        error: How far they may be from the simulator, as a standard deviation, or "infer".
        outputs: Which of a model's outputs `y` holds, by index or name. Default: all.

    Example:
        >>> import torch
        >>> t = torch.linspace(0, 1, 20)
        >>> BoundarySamples(torch.stack([t, t], 1), t.sin())  # known on the diagonal
        BoundarySamples(20 points)
    """

    def __init__(
        self, X: ArrayLike, y: ArrayLike, error: float | str = 0.0, outputs: Iterable[Column] | None = None
    ) -> None:
        require_same_index(X, y, "The samples' y")
        self.names = column_names(X)
        X, self.levels = as_table(X, "The samples' X", self.names)
        if X.ndim != 2 or not len(X):
            raise ValueError(f"The samples' X has shape {tuple(X.shape)}, but needs (m, d): one full row per sample.")
        at_limit = X.isinf() & (X[:1] == X).all(0)  # A column that is infinite throughout is a limit.
        self.X = as_points(X.masked_fill(at_limit, 0.0), "The samples' X").where(~at_limit, X)
        require_few_samples(len(X))
        self.output_names = column_names(y)
        self.y = as_tensor(in_column_order(y, "y", column_names(y)), "The samples' y")
        if self.y.ndim != 2 or self.y.shape[1] == 1 or len(self.y) != len(X):
            self.y = as_values(self.y, "The samples' y", len(X))
        self._set_scope(error, outputs)

    @property
    def fixed(self) -> dict[int, float]:
        """The columns that are the same in every sample, with their values."""
        return {column: self.X[0, column].item() for column in (self.X[0] == self.X).all(0).nonzero()[:, 0].tolist()}

    def resolved(self, dim: int | None, names: Names, levels: Levels = NO_LEVELS) -> BoundarySamples:
        """A copy in the model's column order."""
        resolved = copy.copy(self)
        resolved.X = in_terms_of(levels, names, self.X, self.levels, self.names, "The samples' X")
        resolved.names = names if names and self.names else self.names
        resolved.levels = NO_LEVELS
        if dim not in (None, resolved.X.shape[1]):
            raise ValueError(
                f"The samples' X has {resolved.X.shape[1]} columns, but the inputs have {dim}. Give full rows, with "
                "the fixed columns too."
            )
        return resolved

    def __repr__(self) -> str:
        return f"BoundarySamples({len(self.X):,} points{self._options()})"
