"""The description of one known boundary."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from scipy.stats import qmc
from torch import Tensor

from gpytorch_kb.boundaries.function import KnownFunction
from gpytorch_kb.boundaries.samples import BoundarySamples, Knowledge, require_few_samples
from gpytorch_kb.declared import read_box
from gpytorch_kb.inputs import (
    ArrayLike,
    Column,
    Names,
    as_columns,
    as_count,
    as_list,
    as_tensor,
    column_index,
    column_label,
)
from gpytorch_kb.levels import NO_LEVELS, Choice, Levels

_OTHER_SHAPES = "For a table, part of a face, or a slanted or curved surface, use BoundarySamples(X, y)."


def _position(fixed: Any) -> dict[Any, Any]:
    if not isinstance(fixed, Mapping):
        raise TypeError(f"A boundary's position is a dict such as {{0: 0.0}}, not {fixed!r}. {_OTHER_SHAPES}")
    if not fixed:
        raise ValueError(f"A boundary must fix at least one column, such as {{0: 0.0}}. {_OTHER_SHAPES}")
    position: dict[Any, Any] = {}
    for key, at in fixed.items():
        if isinstance(key, tuple) or callable(at) or isinstance(at, slice | range) or np.prod(np.shape(at)) != 1:
            raise ValueError(
                f"{fixed} needs one number per column. Give each parallel plane its own KnownBoundary. {_OTHER_SHAPES}"
            )
        is_limit = not np.shape(at) and at in (math.inf, -math.inf)
        (column,) = as_columns([key], "A boundary")
        if isinstance(at, str):
            position[column] = str.__str__(at)
        else:
            position[column] = float(at) if is_limit else as_tensor(at, "The boundary's position").item()
    return position


def _as_number(at: float | str, choice: Choice | None, source: str) -> float:
    """An ordered input's boundary may lie beyond its levels, as a mesh size of 0 does."""
    if isinstance(at, str):
        if choice is None or not choice.is_text:
            raise ValueError(
                f"{source} is at {at!r}, but that input has no levels of text. Give a number, or give the model "
                f"levels=. {_OTHER_SHAPES}"
            )
        return choice.encoded(np.array([at], dtype=object), source).item()
    if choice is None or (choice.is_ordered and not choice.ends[0] <= at <= choice.ends[1]):
        return at
    return choice.checked(torch.tensor([at], dtype=torch.float64), source).item()


class KnownBoundary(Knowledge):
    """An axis-aligned hyperplane on which the simulator, or one of its derivatives, is known.

    Everything is in the simulator's own units.

    Args:
        fixed: The columns that the boundary fixes, by index or name, each with its value. For a limit, that is
            `math.inf` or `-math.inf`, or 0 in a log input. For a category, it is the level's text.
        value: A number, or a pure function from `m x d` float64 rows to `m` values. The rows
            are full width and already lie on the boundary.
        wrt: The fixed columns in which `value` is a derivative. `()` means the value itself.
        error: How far `value` may be from the simulator, as the standard deviation of a smooth discrepancy.
            "infer" learns it from the runs.
        outputs: Which of a model's outputs are known here, by index or name. Default: all. For `k` of them, `value`
            is one number or `k`, or a function that returns `m x k` values.

    Example:
        >>> edge = KnownBoundary({0: 0.0}, lambda x: torch.sin(x[:, 1]))
        >>> symmetry_plane = KnownBoundary({0: 1.0}, 0.0, wrt=(0,))
        >>> rough_limit = KnownBoundary({0: math.inf}, lambda x: x[:, 1], error=0.02)
    """

    samples: BoundarySamples | None = None
    """Those from which a model has emulated this boundary's function."""
    levels = NO_LEVELS

    def __init__(
        self,
        fixed: Mapping[Any, float | str],
        value: Callable[[Tensor], Tensor] | float,
        wrt: Iterable[Column] = (),
        error: float | str = 0.0,
        outputs: Iterable[Column] | None = None,
    ) -> None:
        self.fixed = _position(fixed)
        self.wrt: tuple[Any, ...] = as_columns(wrt, "A boundary's wrt")
        if len({type(column) for column in (*self.fixed, *self.wrt)}) == 1:  # Else the model's names decide.
            self._check_wrt()
        self.function = KnownFunction(value, f"The function of the boundary {self.fixed}")
        self._set_scope(error, outputs)

    @classmethod
    def from_numpy(
        cls,
        fixed: Mapping[Any, float | str],
        value: Callable[[np.ndarray], np.ndarray] | float,
        gradient: Callable[[np.ndarray], np.ndarray] | None = None,
        wrt: Iterable[Column] = (),
        error: float | str = 0.0,
        outputs: Iterable[Column] | None = None,
    ) -> KnownBoundary:
        """A boundary whose function takes and returns NumPy arrays.

        Args:
            fixed: As for the constructor.
            value: A function from an `m x d` array to `m` values.
            gradient: A function from the same rows to the `m x d` gradients of `value`. Its
                fixed columns are ignored. Without it, `value` is differenced within the bounds.
            wrt: As for the constructor.
            error: Likewise.
            outputs: Likewise. For `k` of them, `gradient` returns `m x k x d` values.

        Example:
            >>> edge = KnownBoundary.from_numpy({0: 0.0}, lambda x: np.sin(x[:, 1]))
        """
        boundary = cls(fixed, 0.0, wrt, error, outputs)
        boundary.function = KnownFunction(value, boundary.function.name, "array", gradient)
        return boundary

    @classmethod
    def from_frame(
        cls,
        fixed: Mapping[Any, float | str],
        value: Callable[[Any], ArrayLike] | float,
        gradient: Callable[[Any], ArrayLike] | None = None,
        wrt: Iterable[Column] = (),
        error: float | str = 0.0,
        outputs: Iterable[Column] | None = None,
    ) -> KnownBoundary:
        """A boundary whose function takes a pandas data frame of `m` rows, with the model's column names.

        The arguments are those of `from_numpy`. If `gradient` returns a frame or a dict, it is matched by name.

        Example:
            >>> no_drag = KnownBoundary.from_frame({"drag": 0.0}, lambda x: x["speed"] * x["time"])
        """
        boundary = cls(fixed, 0.0, wrt, error, outputs)
        boundary.function = KnownFunction(value, boundary.function.name, "frame", gradient)
        return boundary

    def sampled(self, bounds: ArrayLike, n: int, seed: int = 0, levels: Any = None) -> BoundarySamples:
        """`n` well-spread values within the `2 x d` bounds, from one call. Use them in place of a costly boundary.

        About 30 for each free column are nearly as good as the function. Give `bounds` as a frame or a dict if the
        boundary names its columns. `levels` is as for the model.

        Example:
            >>> KnownBoundary({0: 0.0}, lambda x: torch.sin(x[:, 1])).sampled([[0, 0], [1, 1]], 30)
            BoundarySamples(30 points)
        """
        if self.wrt:
            raise ValueError(f"{self} gives a derivative, but samples are values. Use Derivatives(X, values, wrt).")
        n = as_count(n, "n")
        require_few_samples(n)
        box, levels, names = read_box(bounds, levels)
        if names is None and any(isinstance(column, str) for column in self.fixed):
            raise ValueError(f"{self} names its columns, so give bounds as a data frame or a dict of (lower, upper).")
        (boundary,) = resolve_boundaries([self], box.shape[1], names, levels)
        free = [column for column in range(box.shape[1]) if column not in boundary.fixed]
        unit = box.new_zeros(n if free else 1, box.shape[1])
        if free:
            optimization: Any = "random-cd" if n <= 500 and len(free) > 1 else None
            design = qmc.LatinHypercube(len(free), scramble=False, rng=seed, optimization=optimization).random(n)
            unit[:, free] = box.new_tensor(design if n == 1 else (design * n - 0.5) / (n - 1))
        X = boundary.project(levels.from_unit(unit, box[0].lerp(box[1], unit), box))
        samples = BoundarySamples(X, boundary.function.unchecked(X), self.error, self.outputs)
        samples.names = names
        samples.levels = levels
        return samples

    @property
    def exact(self) -> bool:
        return not self.error and self.samples is None

    @property
    def rank(self) -> tuple:
        """Where two boundaries meet, the one of lower rank holds."""
        return self.doubt, self.samples is not None, list(self.fixed.items()), self.wrt

    def _check_wrt(self) -> None:
        if not set(self.wrt) <= set(self.fixed):
            raise ValueError(
                f"wrt={self.wrt} names a column that the boundary {self.fixed} does not fix. Derivatives along a "
                "boundary follow from its values: give those, or differentiate in a fixed column."
            )
        if any(isinstance(self.fixed[column], str) or column in self.levels for column in self.wrt):
            raise ValueError(f"An input that has levels has no slope, so {self.fixed} cannot have wrt={self.wrt}.")
        if any(math.isinf(self.fixed[column]) for column in self.wrt):
            raise ValueError(f"Every slope vanishes in a limit, so wrt={self.wrt} says nothing. Give the value there.")

    def varied(self, dim: int) -> list[int]:
        """The columns along which its function has slopes."""
        return [column for column in range(dim) if column not in self.fixed and column not in self.levels]

    def project(self, X: Tensor) -> Tensor:
        """The `... x d` points `X`, moved straight onto the boundary."""
        projected = X.clone()
        projected[..., list(self.fixed)] = X.new_tensor(list(self.fixed.values()))
        return projected

    def offset(self, X: Tensor, width: Tensor) -> Tensor:
        """How far each of the `... x d` points is from the boundary, in units of the `d` widths."""
        return torch.linalg.vector_norm((X - self.project(X)) / width, dim=-1)

    def __repr__(self) -> str:
        known = "<function>" if self.function.constant is None else self.function.constant
        return f"KnownBoundary({self.fixed}, {known}{f', wrt={self.wrt}' * bool(self.wrt)}{self._options()})"

    def resolved(self, dim: int | None, names: Names, label: str, levels: Levels) -> KnownBoundary:
        indexed = copy.copy(self)
        indexed.levels = levels = levels or self.levels
        places = {column_index(column, label, dim, names): at for column, at in self.fixed.items()}
        sources = {column: f"{column_label(column, names)} in {label}" for column in sorted(places)}
        indexed.fixed = {c: _as_number(places[c], levels.get(c), source) for c, source in sources.items()}
        if len(indexed.fixed) < len(self.fixed):
            raise ValueError(f"{label} fixes one column twice, by name and by index: {self.fixed}. Keep one.")
        indexed.wrt = tuple(sorted(column_index(c, label, dim, names) for c in self.wrt))
        indexed._check_wrt()
        return indexed


def resolve_boundaries(
    boundaries: Any, dim: int | None, names: Names = None, levels: Levels = NO_LEVELS
) -> tuple[Any, ...]:
    """Copies of the boundaries and samples, with columns as sorted indices and nothing remembered."""
    resolved: list[Any] = []
    for number, boundary in enumerate(as_list(boundaries)):
        if isinstance(boundary, BoundarySamples):
            resolved.append(boundary.resolved(dim, names, levels))
        elif isinstance(boundary, KnownBoundary):
            resolved.append(boundary.resolved(dim, names, f"Boundary {number}", levels))
        else:
            raise TypeError(
                f"Boundary {number} is a {type(boundary).__name__}. Wrap it: KnownBoundary({{column: value}}, "
                f"function). If it is part of the bounds, pass those as bounds=. {_OTHER_SHAPES}"
            )
    reachable = levels.including(each.fixed for each in resolved)
    for each in (each for each in resolved if isinstance(each, KnownBoundary)):
        each.function = each.function.for_columns(names, reachable)
    require_few_samples(sum(len(each.X) for each in resolved if isinstance(each, BoundarySamples)))
    for slot, each in enumerate(each for each in resolved if each.error):
        each.slot = slot
    return tuple(resolved)
