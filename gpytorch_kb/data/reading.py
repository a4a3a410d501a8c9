"""From the tables that a user passes to `Runs`."""

import itertools
import warnings
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gpytorch_kb.data.runs import Runs
from gpytorch_kb.inputs import (
    ArrayLike,
    Names,
    as_outputs,
    as_points,
    as_tensor,
    as_values,
    as_variances,
    column_names,
    in_column_order,
    require_same_index,
)
from gpytorch_kb.levels import NO_LEVELS, Levels

MAX_OUTPUTS = 100_000


class Tables(NamedTuple):
    X: ArrayLike
    Y: ArrayLike
    variance: ArrayLike = None
    """None for exact runs, or "infer"."""
    gradients: ArrayLike = None


CONSTRUCTOR = Tables("train_X", "train_Y", "train_Yvar", "train_dY")
FURTHER = Tables("X", "Y", "noise", "dY")
"""What the arguments are called, for messages."""


class Columns(NamedTuple):
    """What the tables must have."""

    inputs: int | None
    input_names: Names
    outputs: int | None = None
    """None for one output that has no dimension of its own."""
    output_names: Names = None
    levels: Levels = NO_LEVELS


def read_runs(given: Tables, columns: Columns, labels: Tables) -> Runs:
    if (columns.outputs or 1) > MAX_OUTPUTS:
        raise ValueError(
            f"There are {columns.outputs:,} outputs, past the limit of {MAX_OUTPUTS:,}. Use several models."
        )
    for one, other in itertools.combinations(range(len(given)), 2):
        if not columns.outputs or getattr(given[other], "ndim", 0) == 2:  # A series may hold one number per output.
            require_same_index(given[one], given[other], labels[other])
    columns = columns._replace(input_names=columns.input_names or column_names(given.X))
    X = columns.levels.points(given.X, labels.X, columns.inputs, columns.input_names)
    Y = _values(given, X, columns, labels).to(X)
    gradients = None if given.gradients is None else _gradients(given.gradients, X, columns, labels).to(X)
    has_failed = Y.isnan().all(1) & (given.Y is not None)
    variance = read_variances(given.variance, labels.variance, len(X), columns, has_failed).to(X.device)
    runs = Runs(X, Y, variance, gradients)
    if columns.outputs and gradients is not None:
        has_failed &= runs.lacking_all
    if not has_failed.any():
        return runs
    # Several outputs can do without any value, so their table keeps its rows.
    return replace(runs if columns.outputs else runs.at(~has_failed), failures=X[has_failed])


def warn_of_failures(runs: Runs, label: str) -> None:
    if count := len(runs.failed):
        warnings.warn(
            f"{label} is NaN in {count:,} row{'s' * (count > 1)}. Such a run has failed, so it is left out. "
            "model.failed keeps it, for designs to avoid. If it is still under way, give it to propose as pending.",
            stacklevel=5,
        )


def _values(given: Tables, X: Tensor, columns: Columns, labels: Tables) -> Tensor:
    if columns.outputs:
        Y = X.new_empty(0, columns.outputs) if given.Y is None else given.Y
        return as_outputs(Y, labels.Y, len(X), columns.outputs, columns.output_names)
    if given.Y is not None:
        Y = next(iter(given.Y.values())) if isinstance(given.Y, dict) and len(given.Y) == 1 else given.Y
        return as_values(Y, labels.Y, len(X), allow_nan=True)[:, None]
    if given.gradients is None and len(X):
        raise ValueError(f"{labels.X} has {len(X)} rows, but {labels.Y} is None. Give the outputs, or the gradients.")
    return X.new_full((len(X), 1), torch.nan)


def _gradients(data: ArrayLike, X: Tensor, columns: Columns, labels: Tables) -> Tensor:
    name = labels.gradients
    count, dim = X.shape
    if columns.outputs:
        found = as_tensor(data, name, allow_nan=True)
        found = found[None] if found.ndim == 2 and count == 1 else found
        shape = torch.Size([count, columns.outputs, dim])
        meaning = ": runs, outputs and inputs"
    else:
        found = as_tensor(in_column_order(data, name, columns.input_names, partial=True), name, allow_nan=True)
        found = as_points(found.squeeze(1) if found.ndim == 3 else found, name, dim, allow_nan=True)
        shape = X.shape
        meaning = f", like {labels.X}"
    if found.shape != shape:
        raise ValueError(
            f"{name} has shape {tuple(found.shape)}, but needs {tuple(shape)}{meaning}. Put NaN where a partial was "
            "not observed."
        )
    return found.reshape(count, columns.outputs or 1, dim).masked_fill(columns.levels.flags(found), torch.nan)


def read_variances(data: ArrayLike, name: str, rows: int, columns: Columns, has_failed: Tensor) -> Tensor:
    """`rows x k` variances, which take up no more memory than those given. A run that has failed needs none."""
    count = columns.outputs or 1
    names = columns.output_names
    if isinstance(data, str) and data != "infer":
        raise ValueError(f'{name} is {data!r}. Use None for a deterministic simulator, variances, or "infer".')
    if data is None or isinstance(data, str):
        return torch.tensor(0.0 if data is None else torch.nan, dtype=torch.float64).expand(rows, count)
    if not columns.outputs:
        if has_failed.any() and (stated := as_tensor(data, name, allow_nan=True)).numel() == rows:
            data = stated.flatten().masked_fill(has_failed.to(stated.device), 0.0)
        return as_variances(data, name, rows)[:, None]
    is_named = hasattr(data, "keys") and set(names or "?") <= set(map(str, data.keys()))
    if isinstance(data, dict) and not (is_named and not any(isinstance(own, str) for own in data.values())):
        raise ValueError(f"{name} is {data!r}. Give numbers for every output, or leave it out: noise is then inferred.")
    found = as_tensor(in_column_order(data, name, names) if is_named else data, name, allow_nan=True)
    if found.shape == (rows,) and rows != count:
        found = found[:, None]
    elif found.shape == (count,) and (is_named or rows != count):
        found = found[None]
    if found.shape not in ((), (1,), (1, 1), (rows, 1), (1, count), (rows, count)):
        raise ValueError(
            f"{name} has shape {tuple(found.shape)}. Give one variance, (1, {count}) for one per output, ({rows}, 1) "
            f"for one per run, or {(rows, count)}."
        )
    if (found < 0).any() or (found.isnan().any() and found.shape != (rows, count)):
        raise ValueError(f"{name} holds {found.min().item():g}. A variance must be zero or more.")
    return found.nan_to_num(0.0).expand(rows, count)
