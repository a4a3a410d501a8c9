"""The runs of a simulator with several outputs."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gpytorch_kb.inputs import (
    ArrayLike,
    Names,
    as_outputs,
    as_points,
    as_tensor,
    in_column_order,
    require_same_index,
)

MAX_OUTPUTS = 100_000


def _variances(data: ArrayLike, name: str, rows: int, count: int, names: Names) -> Tensor:
    """`rows x count` variances, which take up no more memory than those given."""
    if isinstance(data, str) and data != "infer":
        raise ValueError(f'{name} is {data!r}. Use None for a deterministic simulator, variances, or "infer".')
    if data is None or isinstance(data, str):
        return torch.tensor(0.0 if data is None else torch.nan, dtype=torch.float64).expand(rows, count)
    is_named = hasattr(data, "keys") and set(names or "?") <= set(map(str, data.keys()))
    found = as_tensor(in_column_order(data, name, names) if is_named else data, name, allow_nan=True)
    found = (
        found[:, None]
        if found.shape == (rows,) and rows != count
        else found[None]
        if is_named and found.ndim == 1
        else found
    )
    if found.shape not in ((), (1,), (1, 1), (rows, 1), (1, count), (rows, count), *[(count,)] * (rows != count)):
        raise ValueError(
            f"{name} has shape {tuple(found.shape)}. Give one variance, (1, {count}) for one per output, ({rows}, 1) "
            f"for one per run, or {(rows, count)}."
        )
    if (found < 0).any() or (found.isnan().any() and found.shape != (rows, count)):
        raise ValueError(f"{name} holds {found.min().item():g}. A variance must be zero or more.")
    return found.nan_to_num(0.0).expand(rows, count)


@dataclass(frozen=True)
class Table:
    """`n` runs of `k` outputs. NaN marks a value or a partial that is missing, and a variance to be inferred."""

    X: Tensor
    Y: Tensor
    variance: Tensor
    gradients: Tensor | None
    """`n x k x d`."""

    @classmethod
    def checked(
        cls, given: tuple[Any, ...], labels: tuple[str, ...], shape: tuple[Any, int], names: Names, output_names: Names
    ) -> Table:
        """From a user's inputs, outputs, variances and gradients. `shape` is the number of inputs and of outputs."""
        (X, Y, variance, gradients), (dim, count) = given, shape
        if count > MAX_OUTPUTS:
            raise ValueError(f"There are {count:,} outputs, past the limit of {MAX_OUTPUTS:,}. Use several models.")
        for one, other in itertools.combinations(range(3), 2):
            if getattr(given[other], "ndim", 0) == 2:
                require_same_index(given[one], given[other], labels[other])
        X = as_points(X, labels[0], dim, names)
        Y = as_outputs(X.new_empty(0, count) if Y is None else Y, labels[1], len(X), count, output_names).to(X)
        if gradients is not None:
            gradients = as_tensor(gradients, labels[3], allow_nan=True).to(X)
            gradients = gradients[None] if gradients.ndim == 2 and len(X) == 1 else gradients
            if gradients.shape != (*Y.shape, X.shape[1]):
                raise ValueError(
                    f"{labels[3]} has shape {tuple(gradients.shape)}, but needs {(*Y.shape, X.shape[1])}: runs, "
                    "outputs and inputs. Put NaN where a partial was not observed."
                )
        return cls(X, Y, _variances(variance, labels[2], len(X), count, output_names).to(X.device), gradients)

    def _slopes(self) -> Tensor:
        shape = (*self.Y.shape, self.X.shape[1])
        return self.Y.new_tensor(torch.nan).expand(shape) if self.gradients is None else self.gradients

    def plus(self, more: Table) -> Table:
        X, Y, variance = (torch.cat([getattr(self, f), getattr(more, f).to(self.X)]) for f in ("X", "Y", "variance"))
        sloped = self.gradients is not None or more.gradients is not None
        return Table(X, Y, variance, torch.cat([self._slopes(), more._slopes().to(X)]) if sloped else None)

    def of(self, outputs: Any) -> Table:
        """Some of the outputs. One index drops their dimension."""
        gradients = None if self.gradients is None else self.gradients[:, outputs]
        return replace(self, Y=self.Y[:, outputs], variance=self.variance[:, outputs], gradients=gradients)

    def to(self, device: torch.device) -> Table:
        return Table(*(part if part is None else part.to(device) for part in vars(self).values()))  # type: ignore[arg-type]

    def missing(self) -> Tensor:
        """`k` rows of flags, one for each number that an output may have."""
        flags = self.Y.isnan().T
        return (
            flags
            if self.gradients is None
            else torch.cat([flags, self.gradients.isnan().transpose(0, 1).flatten(1)], 1)
        )
