"""Turn what users pass (tensors, arrays, lists, data frames) into checked float64 tensors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

ArrayLike = Any
Column = int | str
Names = tuple[str, ...] | None
Wrt = tuple[int, ...]
"""The columns differentiated, sorted: `()` is the value and `(0, 0)` a curvature."""


def as_tensor(data: ArrayLike, name: str, allow_nan: bool = False, copy: bool = True) -> Tensor:
    """Real, finite `data` as a detached float64 tensor. Without `copy`, the two may share memory."""
    if isinstance(data, Tensor):
        tensor = data.detach()
    else:
        try:
            array = np.ma.filled(data.astype(float), np.nan) if np.ma.isMaskedArray(data) else np.asarray(data)
            tensor = torch.from_numpy(
                np.require(array, np.complex128 if array.dtype.kind == "c" else float, ["C", "W"])
            )
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"{name} must be a rectangular table of numbers, but: {error}") from error
    if tensor.is_complex():
        raise TypeError(f"{name} is complex. Emulate its real and imaginary parts separately.")
    tensor = tensor.to(torch.float64, copy=copy)
    if not math.isfinite(tensor.sum()):
        bad = tensor.isinf() if allow_nan else ~tensor.isfinite()
        if bad.any():
            place = f" at index {bad.nonzero()[0].tolist()}: correct or drop that row" if tensor.numel() > 1 else ""
            raise ValueError(f"{name} must be finite and not masked, but holds {tensor[bad][0].item()}{place}.")
    return tensor


def column_names(data: ArrayLike) -> Names:
    """The column labels of a data frame as text, or None for unlabelled data."""
    if not hasattr(data, "columns"):
        return None
    names = tuple(str(label) for label in data.columns)
    if len(set(names)) < len(names):
        raise ValueError(f"The columns {list(names)} repeat a name. Give each column its own.")
    return names


def in_column_order(data: ArrayLike, name: str, names: Names) -> ArrayLike:
    """A data frame, a labelled row, or a list of those, with its columns in the order of `names`."""
    if names is None:
        return data
    if isinstance(data, list | tuple) and data and hasattr(data[0], "keys"):
        return [in_column_order(row, name, names) for row in data]
    labels = column_names(data) or (tuple(map(str, data.keys())) if hasattr(data, "keys") else ())
    if not hasattr(data, "columns") and not set(labels) & set(names):
        return data
    if missing := [label for label in names if label not in labels]:
        raise ValueError(f"{name} lacks the columns {missing}. It has {list(labels)} and needs {list(names)}.")
    order = [labels.index(label) for label in names]
    if hasattr(data, "columns"):
        return data.iloc[:, order]
    values = [value for _, value in data.items()]
    return np.transpose([values[k] for k in order])


def as_points(
    data: ArrayLike, name: str, dim: int | None = None, names: Names = None, allow_nan: bool = False, copy: bool = True
) -> Tensor:
    """`data` as an `n x dim` tensor. A data frame's columns are put in the order of `names`."""
    points = as_tensor(in_column_order(data, name, names), name, allow_nan, copy)
    shape = tuple(points.shape)
    if points.ndim < 2:
        points = points.reshape(-1, dim if dim and points.numel() in (0, dim) else 1)
    if points.ndim > 2 or points.shape[1] == 0 or (dim is not None and points.shape[1] != dim):
        raise ValueError(f"{name} has shape {shape}, but needs (n, {dim or 'd'}): one row per point.")
    return points


def as_values(data: ArrayLike, name: str, count: int, allow_nan: bool = False, unit: str = "rows of inputs") -> Tensor:
    """`data` as a vector of `count` numbers, from shape `(count,)` or `(count, 1)`."""
    values = as_tensor(data, name, allow_nan)
    if values.numel() != count or values.shape not in ((), (count,), (count, 1)):
        several = values.ndim == 2 and len(values) == count
        remedy = (
            "For several outputs, put one model each in a ModelListGP."
            if several
            else f"Give one for each of the {count} {unit}."
        )
        raise ValueError(f"{name} has shape {tuple(values.shape)}, but needs ({count},) or ({count}, 1). {remedy}")
    return values.reshape(count)


def as_variances(data: ArrayLike, name: str, count: int, unit: str = "rows of inputs") -> Tensor:
    """`count` variances, from one number or one per point."""
    variances = as_tensor(data, name)
    variances = as_values(
        variances.reshape(1).repeat(count) if variances.numel() == 1 else variances, name, count, unit=unit
    )
    if (variances < 0).any():
        raise ValueError(f"{name} holds {variances.min().item():g}. A variance must be zero or more.")
    return variances


def as_bounds(data: ArrayLike, dim: int | None = None, names: Names = None) -> Tensor:
    """`data` as a `2 x dim` box with room in every column."""
    bounds = as_tensor(in_column_order(data, "bounds", names), "bounds")
    bounds = bounds[:, None] if bounds.shape == (2,) else bounds
    if bounds.ndim != 2 or len(bounds) != 2 or (dim is not None and bounds.shape[1] != dim):
        raise ValueError(
            f"bounds has shape {tuple(bounds.shape)}, but needs (2, {dim or 'd'}): the lower row, then the upper row."
        )
    if (bounds[0] >= bounds[1]).any():
        raise ValueError(f"bounds is {bounds.tolist()}. Each lower bound (first row) must be below its upper bound.")
    return bounds


def as_count(value: Any, name: str, least: int = 1) -> int:
    """`value` as a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} is {value!r}, but must be a whole number of at least {least}.")
    return int(value)


def as_columns(columns: Column | Iterable[Column], name: str) -> tuple[Column, ...]:
    """One column or several, as a tuple of indices and names."""
    listed = columns.tolist() if hasattr(columns, "tolist") else columns
    listed = list(listed) if isinstance(listed, Iterable) and not isinstance(listed, str) else [listed]
    for column in listed:
        if isinstance(column, bool) or not isinstance(column, Integral | str):
            raise TypeError(f"{name} names the column {column!r}. Use a column's index, from 0, or its name.")
        if not isinstance(column, str) and int(column) < 0:
            raise ValueError(f"{name} names the column {column}. Columns count from 0.")
    return tuple(column if isinstance(column, str) else int(column) for column in listed)


def column_index(column: Column, name: str, dim: int | None, names: Sequence[str] | None = None) -> int:
    """The index of a column given by index or by name."""
    if isinstance(column, str):
        if names is None:
            raise ValueError(f"{name} names the column {column!r}, but the inputs have no names. Use its index.")
        if column not in names:
            raise ValueError(f"{name} names the column {column!r}, but the inputs are {list(names)}. Use one of those.")
        return names.index(column)
    if dim is not None and column >= dim:
        raise ValueError(f"{name} names column {column}, but the inputs have {dim} columns. Use 0 to {dim - 1}.")
    return column


def as_wrt(wrt: Column | Iterable[Column], dim: int | None, names: Names = None) -> Wrt:
    """The sorted indices of the columns differentiated."""
    return tuple(sorted(column_index(column, "wrt", dim, names) for column in as_columns(wrt, "wrt")))


def column_label(column: int, names: Names) -> str:
    """How messages and plots refer to a column."""
    return names[column] if names else f"x{column}"


def require_same_index(inputs: ArrayLike, outputs: ArrayLike, name: str) -> None:
    """Rows are paired by position. Refuse pandas objects whose labels say that they were shuffled apart."""
    if hasattr(inputs, "iloc") and hasattr(outputs, "iloc"):
        first, second = inputs.index, outputs.index
        if not first.equals(second) and len(first) == len(second) and first.isin(second).all():
            raise ValueError(
                f"{name} has the inputs' row labels in another order. Align them: outputs.loc[inputs.index]."
            )
