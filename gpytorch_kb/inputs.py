"""Turn what users pass (tensors, arrays, lists, data frames) into checked float64 tensors."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import date, timedelta
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

ArrayLike = Any
Column = int | str
Names = tuple[str, ...] | None
Wrt = tuple[Any, ...]
"""The columns differentiated, sorted: `()` is the value and `(0, 0)` a curvature. See also `across`."""


def across(wrt: Wrt) -> tuple[int, ...]:
    """`((1, 2, 3),)` stands for the slope in each of those columns in turn, which no boundary may fix."""
    return wrt[0] if wrt and type(wrt[0]) is tuple else ()


def as_array(data: ArrayLike, name: str) -> np.ndarray:
    """`data` as a writable float64 or complex array, with NaN for whatever is missing."""
    if hasattr(data, "iloc") and data.ndim == 2 and all(dtype == np.float64 for dtype in set(data.dtypes)):
        data = data.to_numpy()
    if hasattr(data, "columns"):  # One by one, or a frame may cast its times to numbers.
        data = [as_array(column, f"The column {label!r} of {name}") for label, column in labelled(data).items()]
        return np.ascontiguousarray(np.transpose(data))
    try:
        array = np.ma.filled(data.astype(float), np.nan) if np.ma.isMaskedArray(data) else np.asarray(data)
        if array.dtype == object and "pandas" in sys.modules:
            array = np.where(sys.modules["pandas"].isna(array), np.nan, array)
        elif array.dtype.kind in "mM" and np.isnat(array).all():
            array = np.full(array.shape, np.nan)
        entries = array.flat if array.dtype.kind in "OmM" else ()
        if any(isinstance(entry, date | timedelta | np.datetime64 | np.timedelta64) for entry in entries):
            raise TypeError("dates and durations have no fixed unit. Divide a duration by np.timedelta64(1, 's').")
        return np.require(array, np.complex128 if array.dtype.kind == "c" else float, ["C", "W"])
    except (TypeError, ValueError, RuntimeError) as error:
        remedy = ". Text is only for an input's levels. For a failed run, put NaN." * ("convert string" in str(error))
        raise TypeError(f"{name} must be a rectangular table of numbers, but: {error}{remedy}") from error


def as_tensor(data: ArrayLike, name: str, allow_nan: bool = False, copy: bool = True) -> Tensor:
    """Real, finite `data` as a detached float64 tensor. Without `copy`, the two may share memory."""
    tensor = data.detach() if isinstance(data, Tensor) else torch.from_numpy(as_array(data, name))
    if tensor.is_complex():
        raise TypeError(f"{name} is complex. Emulate its real and imaginary parts separately.")
    tensor = tensor.to(torch.float64, copy=copy)
    if not math.isfinite(tensor.sum()):
        bad = tensor.isinf() if allow_nan else ~tensor.isfinite()
        if bad.any():
            place = f" at index {bad.nonzero()[0].tolist()}: correct or drop that row" if tensor.numel() > 1 else ""
            raise ValueError(
                f"{name} must be finite, with nothing missing or masked, but holds {tensor[bad][0].item()}{place}."
            )
    return tensor


def labelled(data: ArrayLike) -> dict[str, Any]:
    """The contents of a data frame, dict, Series or named tuple, by label. Empty for anything else."""
    data = data._asdict() if hasattr(data, "_asdict") else data
    labels = list(data.columns if hasattr(data, "columns") else data.keys() if hasattr(data, "keys") else ())
    columns = {str(label): data[label] for label in labels}
    if len(columns) < len(labels):
        raise ValueError(f"The columns {labels} repeat a name. Give each column its own.")
    return columns


def _only_counts(labels: Iterable[Any]) -> bool:
    """Whether the labels are 0 to n - 1, which pandas gives to data that has none."""
    return all(str(label) == str(place) for place, label in enumerate(labels))


def column_names(data: ArrayLike) -> Names:
    """The column labels of a data frame, a dict or a list of labelled rows, as text. None for unlabelled data."""
    if hasattr(data, "columns") or isinstance(data, dict):
        return tuple(labelled(data))
    labels = tuple(labelled(data[0])) if isinstance(data, list | tuple) and data else ()
    return None if _only_counts(labels) else labels


def in_column_order(
    data: ArrayLike, name: str, names: Names, partial: bool = False, read: Callable[[Any, str], np.ndarray] = as_array
) -> ArrayLike:
    """A labelled table or row, or a list of such rows, in the order of `names`. `partial` has NaN for the rest."""
    if names is None or isinstance(data, Tensor | np.ndarray):
        return data
    if len(names) == 1 and hasattr(data, "iloc") and data.ndim == 1 and names[0] not in map(str, data.index):
        columns = {data.name: data} if isinstance(data.name, str) else {}  # This Series is a column, not a row.
    else:
        columns = labelled(data)
    if not hasattr(data, "columns") and _only_counts(columns) and not columns.keys() >= set(names):
        is_table = isinstance(data, list | tuple) and data and labelled(data[0])
        return [in_column_order(row, name, names, partial, read) for row in data] if is_table else data
    if (missing := [label for label in names if label not in columns]) and not (partial and set(columns) < set(names)):
        raise ValueError(f"{name} lacks the columns {missing}. It has {list(columns)} and needs {list(names)}.")
    ordered = [read(columns.get(label, np.nan), f"The column {label!r} of {name}") for label in names]
    return np.stack(np.broadcast_arrays(*ordered), -1)


def _as_entries(data: ArrayLike, name: str) -> np.ndarray:
    if hasattr(data, "columns"):
        return np.column_stack([_as_entries(column, name) for column in labelled(data).values()])
    return np.array(data, dtype=object)


def entries_of(data: ArrayLike, name: str, names: Names) -> np.ndarray:
    """A table or a row as it is, text and all, in the order of `names`."""
    return _as_entries(in_column_order(data, name, names, read=_as_entries), name)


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
            "This model has one output. For several, build it from an (n, k) train_Y."
            if several
            else f"Give one for each of the {count} {unit}."
        )
        raise ValueError(f"{name} has shape {tuple(values.shape)}, but needs ({count},) or ({count}, 1). {remedy}")
    return values.reshape(count)


def as_outputs(data: ArrayLike, name: str, rows: int, count: int, names: Names) -> Tensor:
    """`data` as a `rows x count` table in the order of `names`, with NaN for what is missing."""
    table = as_tensor(in_column_order(data, name, names), name, allow_nan=True)
    if table.shape != (rows, count) and not (table.ndim == 1 and 1 in (rows, count) and len(table) == rows * count):
        raise ValueError(f"{name} has shape {tuple(table.shape)}, but needs {(rows, count)}: a column for each output.")
    return table.view(rows, count)


def as_variances(data: ArrayLike, name: str, count: int, unit: str = "rows of inputs") -> Tensor:
    """`count` variances, from one number or one per point."""
    variances = as_tensor(data, name)
    variances = as_values(
        variances.reshape(1).repeat(count) if variances.numel() == 1 else variances, name, count, unit=unit
    )
    if (variances < 0).any():
        raise ValueError(f"{name} holds {variances.min().item():g}. A variance must be zero or more.")
    return variances


def as_bounds(data: ArrayLike, dim: int | None = None, names: Names = None, points: Tensor | None = None) -> Tensor:
    """`data` as a `2 x dim` box with room in every column. The runs' `points` show which way round a 2 x 2 is."""
    if isinstance(data, tuple) and not labelled(data).keys() & set(names or ()):
        data = list(data)  # Any fields name the rows, such as lower and upper.
    bounds = as_tensor(in_column_order(data, "bounds", names or column_names(data)), "bounds")
    bounds = bounds[:, None] if bounds.shape == (2,) else bounds
    remedy = "Give the lower row, then the upper row. For (min, max) pairs, pass torch.tensor(pairs, dtype=float).T."
    if bounds.ndim != 2 or len(bounds) != 2 or (dim is not None and bounds.shape[1] != dim):
        raise ValueError(f"bounds has shape {tuple(bounds.shape)}, but needs (2, {dim or 'd'}). {remedy}")
    if (bounds[0] >= bounds[1]).any():
        raise ValueError(f"bounds is {bounds.tolist()}. Each lower bound must be below its upper bound. {remedy}")
    if bounds.shape == (2, 2) and (bounds[:, 0] < bounds[:, 1]).all() and bounds[0, 1] != bounds[1, 0]:
        as_rows = _overlap(bounds, points)
        as_pairs = _overlap(bounds.T, points)
        like_scipy = isinstance(data, list) and type(data[0]) is tuple and as_pairs >= as_rows
        if like_scipy or (not isinstance(data, Tensor) and as_pairs > max(0.5, 2 * as_rows)):
            raise ValueError(
                f"bounds is {bounds.tolist()}, which looks like a (min, max) pair for each input. {remedy} "
                "A tensor is always read as rows."
            )
    return bounds


def require_same_order(box: Tensor, points: Tensor, name: str, names: Names) -> None:
    """Refuse points with a column that misses its own bounds, but fills those of another that misses too."""
    if len(points) < 2:
        return
    least, most = points.to(box).aminmax(dim=0)
    astray = ((most < box[0]) | (least > box[1])).nonzero()[:, 0]
    fits = (least[astray, None] >= box[0, astray]) & (most[astray, None] <= box[1, astray])
    for column, other in astray[fits.nonzero()[:1]].tolist():
        raise ValueError(
            f"{column_label(column, names)} in {name} lies outside its bounds, {box[:, column].tolist()}, but inside "
            f"those of column {other}. Put the columns in one order, or give train_X and bounds as data frames, which "
            "are matched by name."
        )


def _overlap(box: Tensor, points: Tensor | None) -> float:
    """How well a box matches the one around the points, from 0 to 1."""
    if points is None or not len(points):
        return 0.0
    lower, upper = torch.stack([box, torch.stack(points.aminmax(dim=0)).to(box)], 1)
    return ((upper.amin(0) - lower.amax(0)).clamp_min(0) / (upper.amax(0) - lower.amin(0))).prod().item()


def as_count(value: Any, name: str, least: int = 1) -> int:
    """`value` as a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} is {value!r}, but must be a whole number of at least {least}.")
    return int(value)


def as_flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {value!r}, but must be True or False.")
    return bool(value)


def as_list(items: Any) -> list[Any]:
    """One object or any number of them, as a list. An array, which is usually a mistake here, counts as one."""
    return list(items) if isinstance(items, Iterable) and not hasattr(items, "shape") else [items]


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


def column_index(
    column: Column, name: str, dim: int | None, names: Sequence[str] | None = None, of: str = "inputs"
) -> int:
    """The index of a column given by index or by name."""
    if isinstance(column, str):
        if names is None:
            raise ValueError(f"{name} names the column {column!r}, but the {of} have no names. Use its index.")
        if column not in names:
            raise ValueError(f"{name} names the column {column!r}, but the {of} are {list(names)}. Use one of those.")
        return names.index(column)
    if dim is not None and column >= dim:
        raise ValueError(f"{name} names column {column}, but the {of} have {dim} columns. Use 0 to {dim - 1}.")
    return column


def require_unambiguous(columns: Iterable[Column], name: str, names: Names) -> None:
    """Refuse whole numbers that are the columns' names as well, and would then mean other columns."""
    numbers = [column for column in columns if not isinstance(column, str)]
    if not (names and numbers and all(str(number) in names for number in numbers)):
        return
    if [names.index(str(number)) for number in numbers] != numbers:
        raise ValueError(
            f"{name} gives {numbers}, which may be places or names, since the columns are named {list(names)}. Give "
            f"the names of those that you mean as text, such as {str(numbers[0])!r}."
        )


def as_wrt(wrt: Column | Iterable[Column], dim: int | None, names: Names = None) -> Wrt:
    """The sorted indices of the columns differentiated."""
    if isinstance(wrt, tuple) and not wrt:
        return wrt
    return tuple(sorted(column_index(column, "wrt", dim, names) for column in as_columns(wrt, "wrt")))


def column_label(column: int, names: Names, letter: str = "x") -> str:
    """How messages and plots refer to a column."""
    return names[column] if names and column < len(names) else f"{letter}{column}"


def require_same_index(inputs: ArrayLike, outputs: ArrayLike, name: str) -> None:
    """Rows are paired by position. Refuse pandas objects whose labels say that they do not belong together."""
    if not (hasattr(inputs, "iloc") and hasattr(outputs, "iloc")) or len(inputs) != len(outputs):
        return
    first = inputs.index
    second = outputs.index
    shuffled = first.isin(second).all() and second.isin(first).all()
    if not first.equals(second) and (shuffled or not (_only_counts(first) or _only_counts(second))):
        pairs = [pair for pair in zip(first, second, strict=True) if str(pair[0]) != str(pair[1])]
        raise ValueError(
            f"{name} has {'its rows in another order' if shuffled else 'other rows'}: the labels {pairs[:3]} would be "
            "paired. Select the same rows, as in y.loc[X.index], or pair them by position with .to_numpy()."
        )
