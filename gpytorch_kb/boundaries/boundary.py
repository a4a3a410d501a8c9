"""The description of one known boundary."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.boundaries.function import KnownFunction
from gpytorch_kb.inputs import Column, Names, as_columns, as_tensor, column_index


class KnownBoundary:
    """An axis-aligned hyperplane on which the simulator, or one of its derivatives, is known.

    Everything is in the simulator's own units.

    Args:
        fixed: The columns that the boundary fixes, by index or name, each with its value.
        value: A number, or a pure function from `m x d` float64 rows to `m` values. The rows
            are full width and already lie on the boundary.
        wrt: The fixed columns in which `value` is a derivative. `()` means the value itself.

    Example:
        >>> edge = KnownBoundary({0: 0.0}, lambda x: torch.sin(x[:, 1]))
        >>> symmetry_plane = KnownBoundary({0: 1.0}, 0.0, wrt=(0,))
    """

    def __init__(
        self, fixed: Mapping[Any, float], value: Callable[[Tensor], Tensor] | float, wrt: Iterable[Column] = ()
    ) -> None:
        if not isinstance(fixed, Mapping):
            raise TypeError(f"A boundary's position is a dict of column: value, such as {{0: 0.0}}, not {fixed!r}.")
        if not fixed:
            raise ValueError("A boundary must fix at least one column, such as {0: 0.0}.")
        locations = as_tensor(list(fixed.values()), "The boundary's position")
        if locations.numel() != len(fixed):
            raise ValueError(f"{fixed} needs one number per column. Give each parallel plane its own KnownBoundary.")
        self.fixed: dict[Any, float] = dict(
            zip(as_columns(fixed, "A boundary"), locations.flatten().tolist(), strict=True)
        )
        self.wrt: tuple[Any, ...] = as_columns(wrt, "A boundary's wrt")
        if len({type(column) for column in (*self.fixed, *self.wrt)}) == 1:  # Else the model's names decide.
            self._check_wrt()
        self.function = KnownFunction(value, f"The function of the boundary {self.fixed}")

    @classmethod
    def from_numpy(
        cls,
        fixed: Mapping[Any, float],
        value: Callable[[np.ndarray], np.ndarray] | float,
        gradient: Callable[[np.ndarray], np.ndarray] | None = None,
        wrt: Iterable[Column] = (),
    ) -> KnownBoundary:
        """A boundary whose function takes and returns NumPy arrays.

        Args:
            fixed: As for the constructor.
            value: A function from an `m x d` array to `m` values.
            gradient: A function from the same rows to the `m x d` gradients of `value`. Its
                fixed columns are ignored. Without it, `value` is differenced within the bounds.
            wrt: As for the constructor.

        Example:
            >>> edge = KnownBoundary.from_numpy({0: 0.0}, lambda x: np.sin(x[:, 1]))
        """
        boundary = cls(fixed, 0.0, wrt)
        boundary.function = KnownFunction(value, boundary.function.name, numpy=True, gradient=gradient)
        return boundary

    def _check_wrt(self) -> None:
        if not set(self.wrt) <= set(self.fixed):
            raise ValueError(
                f"wrt={self.wrt} names a column that the boundary {self.fixed} does not fix. Derivatives along a "
                "boundary follow from its values: give those, or differentiate in a fixed column."
            )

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
        return f"KnownBoundary({self.fixed}, {known}" + (f", wrt={self.wrt})" if self.wrt else ")")


def resolve_boundaries(
    boundaries: KnownBoundary | Iterable[KnownBoundary], dim: int | None, names: Names = None
) -> tuple[KnownBoundary, ...]:
    """Copies of the boundaries, with columns as sorted indices and nothing remembered."""
    resolved = []
    for number, boundary in enumerate(boundaries if isinstance(boundaries, Iterable) else [boundaries]):
        if not isinstance(boundary, KnownBoundary):
            raise TypeError(f"Boundary {number} is {boundary!r}. Wrap it: KnownBoundary({{column: value}}, function).")
        label = f"Boundary {number}"
        indexed = copy.copy(boundary)
        indexed.fixed = dict(sorted((column_index(c, label, dim, names), at) for c, at in boundary.fixed.items()))
        if len(indexed.fixed) < len(boundary.fixed):
            raise ValueError(f"{label} fixes one column twice, by name and by index: {boundary.fixed}. Keep one.")
        indexed.wrt = tuple(sorted(column_index(c, label, dim, names) for c in boundary.wrt))
        indexed.function = copy.copy(boundary.function)
        indexed._check_wrt()
        resolved.append(indexed)
    return tuple(resolved)
