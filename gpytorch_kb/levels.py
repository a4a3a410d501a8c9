"""Inputs that take only certain values: whole numbers, ordered choices and categories."""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.inputs import ArrayLike, Names, as_array, as_bounds, as_points, column_label, entries_of, labelled
from gpytorch_kb.lazy import lazy

ROUND_OFF = 1e-6
"""Of a level's size. It lets a float32 number stand for its level."""
MOST_LISTED = 8


def as_number(entry: Any) -> float | None:
    """What an entry of a table says, if that is a number."""
    try:
        return float(entry)
    except (TypeError, ValueError):
        return None


@dataclass(frozen=True)
class Choice:
    """The levels of one input. Numbers are in increasing order."""

    labels: tuple[Any, ...]
    is_ordered: bool

    @property
    def is_text(self) -> bool:
        return isinstance(self.labels[0], str)

    @lazy
    def _numbers(self) -> np.ndarray:
        return np.arange(len(self.labels), dtype=float) if self.is_text else np.array(self.labels, dtype=float)

    def numbers(self, like: Tensor) -> Tensor:
        """What a tensor holds for each level: text as its place in the list, and a number as itself."""
        return like.new_tensor(self._numbers)

    def places(self, x: Tensor) -> Tensor:
        """Those of the levels nearest to some numbers."""
        numbers = self.numbers(x)
        return torch.bucketize(x.detach().contiguous(), (numbers[1:] + numbers[:-1]) / 2)

    def indicators(self, x: Tensor) -> Tensor:
        """`... x L` flags of the level nearest to each number, as numbers."""
        return torch.eye(len(self.labels), dtype=x.dtype, device=x.device)[self.places(x)]

    def nearest(self, x: Tensor) -> Tensor:
        """An infinite number is a boundary's limit, and stays."""
        return self.numbers(x)[self.places(x)].where(x.isfinite(), x.detach())

    def within(self, lower: Tensor, upper: Tensor) -> Tensor:
        numbers = self.numbers(lower)
        slack = ROUND_OFF * lower.abs().maximum(upper.abs())
        return numbers[(lower - slack <= numbers) & (numbers <= upper + slack)]

    @property
    def ends(self) -> list[float]:
        """As bounds, which need some room even for a single level."""
        margin = 0.5 * (len(self.labels) == 1)
        return [self._numbers[0] - margin, self._numbers[-1] + margin]

    def unknown(self, entry: Any, source: str) -> ValueError:
        listed = ", ".join(map(repr, self.labels[:MOST_LISTED])) + ", ..." * (len(self.labels) > MOST_LISTED)
        remedy = "Correct it, or add it to the model's levels."
        if self.is_text and isinstance(entry, Real) and math.isnan(entry):
            remedy = 'Fill it in. pandas reads text such as "None" and "NA" as missing, unless keep_default_na=False.'
        return ValueError(f"{source} has the unknown level {entry!r}. Its levels are {listed}. {remedy}")

    def require_no_codes(self, entries: np.ndarray, source: str) -> None:
        """Whole numbers in a labelled table are often a library's own codes, which may be in another order."""
        if (
            len(entries)
            and all(type(entry) is int for entry in entries)
            and all(as_number(own) is None for own in self.labels)
        ):
            raise ValueError(
                f"{source} holds whole numbers, but its levels are text, such as {self.labels[0]!r}. Give the text."
            )

    def require_whole(self, bounds: Iterable[Any], source: str) -> None:
        """Text that names some of a category's levels would look like a restriction to them."""
        texts = {entry for entry in bounds if isinstance(entry, str)}
        if texts and texts not in ({self.labels[0], self.labels[-1]}, {min(self.labels), max(self.labels)}):
            raise ValueError(f"{source} is {sorted(texts)}, but a category has no range. Give its levels in levels=.")

    def checked(self, x: Tensor, source: str) -> Tensor:
        nearest = self.nearest(x)
        for wrong in x[~((x - nearest).abs() <= ROUND_OFF * nearest.abs())][:1].tolist():
            raise self.unknown(wrong, source)
        return nearest

    def encoded(self, entries: np.ndarray, source: str) -> np.ndarray:
        """From the labels of text levels. A number is a place, unless a reader of tables made it from a label."""
        places: dict[Any, int] = {label: place for place, label in enumerate(self.labels)}
        by_number = {as_number(label): place for label, place in places.items() if as_number(label) is not None}
        places |= by_number or {place: place for place in range(len(self.labels))}
        for entry in (entry for entry in entries.tolist() if entry not in places):
            raise self.unknown(math.nan if entry is None else entry, source)
        return np.array([places[entry] for entry in entries.tolist()], dtype=float)

    def decoded(self, x: Tensor) -> np.ndarray:
        """The labels, in an array of their own type."""
        if not x.isfinite().all():
            return x.cpu().numpy()
        return np.array(self.labels, dtype=object if self.is_text else None)[self.places(x).cpu().numpy()]


class Levels(dict[int, Choice]):
    """By column, in order. It is never changed, and its methods leave the other columns as they are."""

    @lazy
    def categories(self) -> Levels:
        """Those that have no order."""
        return Levels({column: choice for column, choice in self.items() if not choice.is_ordered})

    def flags(self, like: Tensor) -> Tensor:
        """For each column of `... x d` numbers, whether it is one of these."""
        return like.new_tensor([column in self for column in range(like.shape[-1])], dtype=torch.bool)

    def on(self, columns: Sequence[int]) -> Levels:
        """For a table of only these columns."""
        return Levels({place: self[column] for place, column in enumerate(columns) if column in self})

    def including(self, positions: Iterable[Mapping[int, float]]) -> Levels:
        """With the places of some boundaries, which may lie beyond an ordered input's levels."""
        choices = dict(self)
        for column, at in (item for position in positions for item in position.items()):
            if column in choices and choices[column].is_ordered and math.isfinite(at):
                level = int(at) if float(at).is_integer() else at
                choices[column] = Choice(tuple(sorted({*choices[column].labels, level})), True)
        return Levels(choices)

    def nearest(self, X: Tensor) -> Tensor:
        """`... x d` points, moved to the nearest levels."""
        if self:
            X = X.clone()
        for column, choice in self.items():
            X[..., column] = choice.nearest(X[..., column])
        return X

    def from_unit(self, unit: Tensor, X: Tensor, bounds: Tensor) -> Tensor:
        """`X`, with the levels that these `... x d` points of the unit cube stand for. All are equally likely."""
        if self:
            X = X.clone()
        for column, choice in self.items():
            numbers = choice.within(*bounds[:, column])
            X[..., column] = numbers[(unit[..., column].to(X) * len(numbers)).long().clamp(0, len(numbers) - 1)]
        return X

    def indicators(self, X: Tensor) -> list[Tensor]:
        """For each column, the `... x L` flags of the level of `... x d` points, as numbers."""
        return [choice.indicators(X[..., column]) for column, choice in self.items()]

    def one_hot(self, X: Tensor) -> Tensor:
        """`... x d` points with zeros in these columns, and then their indicators."""
        return torch.cat([X.masked_fill(self.flags(X), 0.0), *self.indicators(X)], -1) if self else X

    def are_all_in(self, X: Tensor) -> bool:
        return all(bool(flags.any(0).all()) for flags in self.indicators(X))

    def require_continuous(self, wrt: Iterable[int], names: Names) -> None:
        for column in (column for column in wrt if column in self):
            raise ValueError(f"{column_label(column, names)} has levels, so it has no slope. Leave it out of wrt.")

    def encoded(self, data: ArrayLike, name: str, names: Names) -> ArrayLike:
        """A table or a row with numbers in place of its text, in the order of `names`."""
        texts = [column for column, choice in self.items() if choice.is_text]
        if not texts or isinstance(data, Tensor) or (isinstance(data, np.ndarray) and data.dtype.kind in "fiu"):
            return data
        if not (entries := entries_of(data, name, names)).size and entries.ndim < 2:
            return data
        is_one_column = entries.ndim < 2 and texts == [0] and all(isinstance(entry, str) for entry in entries.flat)
        entries = entries.reshape(-1, 1) if is_one_column else np.atleast_2d(entries)
        if entries.ndim > 2 or entries.shape[1] <= texts[-1]:
            raise ValueError(f"{name} has shape {entries.shape}, but needs a row for each point, with every input.")
        columns = []
        for column, own in enumerate(entries.T):
            source = f"{column_label(column, names)} in {name}"
            if column in texts and labelled(data):
                self[column].require_no_codes(own, source)
            columns.append(self[column].encoded(own, source) if column in texts else as_array(own, source))
        return np.stack(columns, 1)

    def checked(self, X: Tensor, name: str, names: Names) -> Tensor:
        """`n x d` points that lie exactly on their levels."""
        if self:
            X = X.clone()
        for column, choice in self.items():
            X[:, column] = choice.checked(X[:, column], f"{column_label(column, names)} in {name}")
        return X

    def points(self, data: ArrayLike, name: str, dim: int | None, names: Names, copy: bool = True) -> Tensor:
        """As `as_points`, for a table that may hold text."""
        return self.checked(as_points(self.encoded(data, name, names), name, dim, names, copy=copy), name, names)

    def bounds(self, data: ArrayLike, dim: int | None, names: Names, points: Tensor | None = None) -> Tensor:
        """As `as_bounds`. A column that has levels may be left out, and a category always has all of its own."""
        if not (self and dim):
            return as_bounds(data, dim, names, points)
        box = as_bounds(self._completed(data, dim, names), dim, names, points)
        for column, choice in self.items():
            if not len(choice.within(*box[:, column])):
                raise choice.unknown(box[:, column].tolist(), f"{column_label(column, names)} in bounds")
        return box

    def _completed(self, data: ArrayLike, dim: int, names: Names) -> ArrayLike:
        if names and ((columns := labelled(data)).keys() & set(names) or (isinstance(data, dict) and not data)):
            for column, choice in self.categories.items():
                choice.require_whole(columns.get(names[column], ()), f"{names[column]} in bounds")
            ends = {names[column]: choice.ends for column, choice in self.items()}
            return ends | columns | {names[column]: choice.ends for column, choice in self.categories.items()}
        rows = entries_of(data.cpu() if isinstance(data, Tensor) else data, "bounds", None)
        rows = rows[:, None] if rows.shape == (2,) else rows
        if rows.shape not in ((2, dim), (2, dim - len(self))):
            return data
        for column, choice in self.items():
            if rows.shape[1] < dim:
                rows = np.insert(rows, column, choice.ends, 1)
            elif not choice.is_ordered:
                rows[:, column] = choice.ends
        return torch.from_numpy(as_array(rows, "bounds")) if isinstance(data, Tensor) else rows.tolist()

    def decoded(self, X: Tensor) -> list[np.ndarray]:
        """The columns of `n x d` points, with the levels' own labels."""
        columns = enumerate(X.detach().T)
        return [self[column].decoded(x) if column in self else x.cpu().numpy().copy() for column, x in columns]

    def to_frame(self, X: Tensor, names: Names) -> Any:
        columns = {column_label(column, names): own for column, own in enumerate(self.decoded(X))}
        return importlib.import_module("pandas").DataFrame(columns, copy=False)

    def label(self, column: int, number: float) -> str:
        """For messages and plots."""
        if column in self and self[column].is_text:
            return self[column].labels[round(number)]
        return f"{number:g}"

    def record(self) -> list[Any]:
        """For files."""
        return [[column, list(choice.labels), choice.is_ordered] for column, choice in self.items()]

    @classmethod
    def from_record(cls, record: Iterable[Any]) -> Levels:
        return cls({column: Choice(tuple(labels), is_ordered) for column, labels, is_ordered in record})


NO_LEVELS = Levels()
