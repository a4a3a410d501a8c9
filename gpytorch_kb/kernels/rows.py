"""Rows of a covariance matrix. Each is a derivative of the simulator at a point."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache, wraps
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.inputs import Wrt, across

if TYPE_CHECKING:
    from gpytorch_kb.boundaries.projected import Known
    from gpytorch_kb.kernels.warp import Warped

Method = TypeVar("Method", bound=Callable[..., object])


class Side:
    """The `... x n x d` points on one side of a covariance. It keeps what depends on them alone."""

    def __init__(self, points: Tensor) -> None:
        self.points = points
        self.found = dict[Hashable, object]()


def once_per_side(method: Method) -> Method:
    """So the mean, the variance and the covariance share their work, and a posterior never repeats that on its runs."""

    @wraps(method)
    def remembered(self: Hashable, side: Side, *args: Hashable) -> object:
        if (key := (method.__name__, self, torch.is_grad_enabled(), *args)) not in side.found:
            side.found[key] = method(self, side, *args)
        return side.found[key]

    return cast(Method, remembered)


class Segment(NamedTuple):
    """One derivative at `... x n x d` points. Segments that hold the same tensor share their work.

    Slopes `across` several columns need unbatched points. Their rows are column by column, as if `expanded`.
    """

    points: Tensor
    wrt: Wrt = ()
    known: Known | None = None
    """The jet of the boundaries' values at the points' projections, for a caller that shares or keeps them."""
    warped: Warped | None = None
    """The points after a kernel's warp, once that kernel has located them."""
    located: Side | None = None
    """The points that the kernel's factors see, likewise."""
    along: Tensor | None = None
    """For slopes across `c` columns: `... x c x r` directions, whose `r` slopes a kernel is to take instead."""

    @property
    def side(self) -> Side:
        assert self.located is not None, "A kernel must locate the rows first."
        return self.located

    @property
    def size(self) -> int:
        return self.points.shape[-2] * (len(across(self.wrt)) or 1)


Rows = Sequence[Segment]
Pair = Callable[[Wrt, Wrt], Tensor]
"""The covariance between two fixed sets of points, as a function of the derivative taken at each."""


def broadcast(*shapes: Sequence[int]) -> torch.Size:
    """As `torch.broadcast_shapes`, which is slow, and imports SymPy."""
    return torch.Size(np.broadcast_shapes(*shapes))


def with_gradients(points: Tensor) -> list[Segment]:
    """The value, then each slope."""
    return [Segment(points), *(Segment(points, (column,)) for column in range(points.shape[-1]))]


def expanded(rows: Rows) -> list[Segment]:
    """With one derivative in each segment."""
    return [own for s in rows for own in ([s._replace(wrt=(c,)) for c in across(s.wrt)] or [s])]


def by_row(slopes: Tensor) -> Tensor:
    """`... x cn` rows, from a jet's `c x outputs x members x n` slopes across columns, less any leading sizes of 1."""
    rows = slopes.movedim(0, 2).flatten(2)
    return rows if len(rows) > 1 else rows[0].squeeze(0)


def by_column(rows: Tensor, count: int) -> Tensor:
    """The inverse of `by_row`, for observed slopes in `count` columns. They are the same for every member."""
    return rows.reshape(-1, 1, count, rows.shape[-1] // count).movedim(2, 0)


def shared(points: Tensor, rows: Rows) -> Tensor:
    """The tensor in which the rows already hold these points, if they do."""
    return next((segment.points for segment in rows if torch.equal(segment.points, points)), points)


@cache
def restrict(wrt: Wrt, columns: tuple[int, ...]) -> Wrt:
    return tuple(column for column in wrt if column in columns)


def take(points: Tensor, columns: Sequence[int]) -> Tensor:
    """The given increasing columns, as a view where they are adjacent."""
    if len(columns) == points.shape[-1]:
        return points
    if columns[-1] - columns[0] + 1 == len(columns):
        return points.narrow(-1, columns[0], len(columns))
    return points[..., list(columns)]


def square(values: Tensor) -> Tensor:
    """The backward pass of `Tensor.square` takes several times as long."""
    return values * values


def total(values: Tensor) -> Tensor:
    """The sum over the last dimension, which costs nothing if that has one entry."""
    return values.squeeze(-1) if values.shape[-1] == 1 else values.sum(-1)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """As `left @ right`, which would copy a batch of matrices for each of the other side's further dimensions."""
    if left.ndim == right.ndim or min(left.ndim, right.ndim) == 2:
        return left @ right
    return torch.einsum("...mn,...nk->...mk", left, right)


def inner(left: Tensor, right: Tensor, diag: bool) -> Tensor:
    """Dot products of the rows of `left` and `right`: all pairs, or row by row."""
    return total(left * right) if diag else matmul(left, right.mT)


def as_pair(left: Tensor, right: Tensor, diag: bool) -> tuple[Tensor, Tensor]:
    """Two `... x n` vectors, shaped to broadcast over all pairs, or row by row."""
    return (left, right) if diag else (left[..., :, None], right[..., None, :])


def join(parts: Sequence[Tensor], dim: int, event_dims: int = 2) -> Tensor:
    """Concatenate along an event dimension, broadcasting the batch dimensions."""
    if len(parts) == 1:
        return parts[0]
    batches = {part.shape[:-event_dims] for part in parts}
    if len(batches) > 1:
        batch = broadcast(*batches)
        parts = [part.expand(*batch, *part.shape[-event_dims:]) for part in parts]
    return torch.cat(list(parts), dim)


def along_batch(parts: Sequence[Tensor], sizes: Sequence[int], event_dims: int) -> Tensor:
    """Concatenate along the last batch dimension, in which each part has, or is broadcast to, its size."""
    sized = [
        part
        if part.ndim > event_dims and part.shape[-event_dims - 1] == size
        else part.expand(*part.shape[: -event_dims - 1], size, *part.shape[-event_dims:])
        for part, size in zip(parts, sizes, strict=True)
    ]
    return join(sized, -event_dims - 1, event_dims + 1)


def row_kronecker(factors: Sequence[Tensor]) -> Tensor:
    """The Kronecker product of the last dimensions, with the last factor fastest."""
    product = factors[0]
    for factor in factors[1:]:
        product = (product[..., :, None] * factor[..., None, :]).flatten(-2)
    return product


def pad_one(weights: Tensor) -> Tensor:
    """A leading 1 in the last dimension: the weight of the projection that moves nothing."""
    return torch.nn.functional.pad(weights, (1, 0), value=1.0)
