"""Which inputs have levels: those that the user declares, and those that a table's own types show."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.inputs import (
    ArrayLike,
    Names,
    as_array,
    as_bounds,
    as_columns,
    column_index,
    column_label,
    column_names,
    entries_of,
    in_column_order,
    labelled,
    require_unambiguous,
)
from gpytorch_kb.levels import NO_LEVELS, Choice, Levels, as_number

MOST_CATEGORIES, MOST_ORDERED = 100, 1_000_000
FEW_RUNS = 12
"""With more, text that differs in every run is a label for the run, and no input."""


def _choice(labels: Any, source: str, is_ordered: bool = True) -> Choice:
    usage = 'Give a list of text, such as ["coarse", "fine"], or of numbers, such as range(1, 7).'
    if isinstance(labels, str) or not isinstance(labels, Iterable):
        raise TypeError(f"{source} is {labels!r}. {usage}")
    if isinstance(labels, range) and len(labels) > MOST_ORDERED:
        raise ValueError(f"{source} has {len(labels):,} levels, past the limit of {MOST_ORDERED:,}. Leave it out.")
    listed = labels.tolist() if hasattr(labels, "tolist") else labels
    listed = [own.item() if isinstance(own, np.generic) else own for own in listed]
    is_text = all(isinstance(label, str) for label in listed)
    if not listed or not (is_text or all(isinstance(label, Real) and math.isfinite(label) for label in listed)):
        raise ValueError(f"{source} is {listed!r}, which is neither all text nor all numbers. {usage}")
    if len(set(listed)) < len(listed):
        raise ValueError(f"{source} repeats the level {max(listed, key=listed.count)!r}. Give each once.")
    listed = sorted(listed) if not is_text or isinstance(labels, set | frozenset) else listed
    choice = Choice(tuple(map(str.__str__, listed) if is_text else listed), is_ordered and not is_text)
    if not choice.is_ordered and len(listed) > MOST_CATEGORIES:
        raise ValueError(
            f"{source} has {len(listed):,} categories, past the limit of {MOST_CATEGORIES}. Describe them by numbers, "
            "such as their physical properties."
        )
    return choice


def _of_text(entries: list[Any], source: str) -> Choice | None:
    """Numbers that were saved as text are numbers. Among them, other text is a slip, and no category."""
    texts = {entry for entry in entries if isinstance(entry, str)}
    if not (words := sorted(text for text in texts if as_number(text) is None or text.isalpha())):
        return None
    remedy = "If it is a category, give its levels in levels=."
    if all(as_number(word) is not None for word in words):  # They are "nan" and "inf".
        return None
    if any(as_number(word.replace(",", ".")) is not None for word in words if "," in word):
        raise ValueError(f'{source} has commas in its numbers, as in {words[0]!r}. Read it with decimal=",". {remedy}')
    if any(isinstance(entry, Real) and entry == entry for entry in entries) or len(words) < len(texts):
        raise ValueError(f"{source} has both numbers and text, such as {words[0]!r}. Correct that entry. {remedy}")
    if len(texts) == len(entries) > FEW_RUNS:
        raise ValueError(f"{source} has other text in every row, such as {words[0]!r}. Drop that column. {remedy}")
    return _choice(words, source)


def _of_column(column: Any, source: str) -> Choice | None:
    dtype = getattr(column, "dtype", None)
    if isinstance(column, Tensor) or getattr(dtype, "kind", "") in tuple("fiucmM"):
        return None
    if isinstance(categories := getattr(dtype, "categories", None), Iterable) and len(categories := list(categories)):
        return _choice(categories, source, bool(getattr(dtype, "ordered", False)))
    entries = np.asarray(column, dtype=object).ravel().tolist()
    if entries and all(isinstance(entry, bool | np.bool_) for entry in entries):
        return Choice((False, True), is_ordered=True)
    return _of_text(entries, source)


def _columns_of(data: ArrayLike, name: str, names: Names) -> list[Any]:
    if data is None or isinstance(data, Tensor) or (isinstance(data, np.ndarray) and data.dtype.kind not in "OU"):
        return []
    if names and (columns := labelled(data)).keys() >= set(names):
        return [columns[label] for label in names]
    entries = entries_of(data, name, names)
    return list(entries.T) if entries.ndim == 2 else [entries] * (entries.ndim == 1)


def read_levels(declared: Any, data: ArrayLike, name: str, names: Names, dim: int | None = None) -> Levels:
    """`declared` is as for `KnownBoundaryGP`. Any other column of `data` that is text or categorical has its own."""
    if isinstance(declared, Levels):
        return declared
    if not isinstance(declared, Mapping | None):
        raise TypeError(f'levels is {declared!r}. Give a dict by input, such as {{"mesh": ["coarse", "fine"]}}.')
    columns = _columns_of(data, name, names)
    choices = {}
    require_unambiguous(as_columns(declared or (), "levels"), "levels", names)
    dim = dim or len(columns) or (data.shape[-1] if len(getattr(data, "shape", ())) == 2 else None)
    for key, labels in (declared or {}).items():
        place = column_index(key, "levels", dim, names)
        is_ordered = getattr(getattr(columns[place], "dtype", None), "ordered", True) if columns else True
        choices[place] = _choice(labels, f"levels[{key!r}]", is_ordered)
    for place, column in enumerate(columns):
        if place not in choices and (own := _of_column(column, f"{column_label(place, names)} in {name}")):
            choices[place] = own
    return Levels(sorted(choices.items()))


def named_inputs(bounds: ArrayLike, declared: Any) -> Names:
    """Those of named bounds, and then any named levels that they lack."""
    if (names := column_names(bounds)) is None:
        return None
    keys = declared if isinstance(declared, Mapping) else ()
    return (*(names or ()), *(key for key in keys if isinstance(key, str) and key not in (names or ()))) or None


def read_box(bounds: ArrayLike, declared: Any, names: Names = None) -> tuple[Tensor, Levels, Names]:
    """Bounds and levels that come with no runs, and the inputs' names."""
    names = named_inputs(bounds, declared) or names
    if not declared:
        return as_bounds(bounds, None, names), NO_LEVELS, names
    dim = len(names) if names else len(bounds[0]) if np.ndim(bounds[0]) else 1
    levels = read_levels(declared, None, "bounds", names, dim)
    return levels.bounds(bounds, dim, names), levels, names


def as_table(data: ArrayLike, name: str, names: Names) -> tuple[Tensor, Levels]:
    """Points that come before their model is known, with any text as places among its own levels."""
    levels = read_levels(None, data, name, names)
    if isinstance(data := levels.encoded(data, name, names), Tensor):
        return data.detach().double(), levels
    return torch.from_numpy(as_array(in_column_order(data, name, names), name)), levels


def in_terms_of(levels: Levels, names: Names, X: Tensor, own_levels: Levels, own_names: Names, name: str) -> Tensor:
    """What `as_table` gave, in a model's columns and with its places for text."""
    if names and own_names and names != own_names:
        places = in_column_order(dict(zip(own_names, range(len(own_names)), strict=True)), name, names).astype(int)
        X = X[:, places]
        own_levels = own_levels.on(places.tolist())
    for column, own in own_levels.items():
        if not own.is_text or own == levels.get(column):
            continue
        source = f"{column_label(column, names)} in {name}"
        labels = own.decoded(X[:, column])
        if column not in levels or not levels[column].is_text:
            raise ValueError(f"{source} is text, such as {labels[0]!r}, but the model has no such levels.")
        X = X.clone()
        X[:, column] = X.new_tensor(levels[column].encoded(labels, source))
    return levels.categories.checked(X, name, names) if X.shape[1] > max(levels, default=0) else X
