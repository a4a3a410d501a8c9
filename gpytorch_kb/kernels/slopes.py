"""Covariances with the slopes across many columns, all at once.

Between two points, those of two sets of slopes are a diagonal matrix plus one of low rank.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpytorch_kb.inputs import Wrt, across
from gpytorch_kb.kernels.rows import Pair, Segment, restrict


class Curvature(NamedTuple):
    """`diagonal`, plus the sum of `weight * outer(left, right)` over `terms`. Vectors are `... x n x m x c`."""

    terms: list[tuple[Tensor, Tensor, Tensor]]
    diagonal: Tensor


class SlopeTiles:
    """For two sets of points. `own` is the pair of the factor that has the columns, and `others` those of the rest."""

    def __init__(self, own: Any, own_columns: tuple[int, ...], others: Pair, scale: Tensor | None, diag: bool) -> None:
        self.own, self.own_columns, self.others, self.diag = own, own_columns, others, diag
        self.scale = 1.0 if scale is None else scale[(..., None, None)[: 3 - diag]]

    def _sides(self, vector: Tensor, side: int) -> Tensor:
        """A `... x n x c` vector at one side's points, shaped for all pairs."""
        return vector if self.diag else vector.unsqueeze(-2 - side)

    def _common(self, wrt: Wrt, first: Tensor | None, second: Segment) -> Tensor:
        common = self.others(wrt, ()) * self.scale
        if first is None:
            return common[..., None]
        return (
            common[..., None]
            * self._sides(first[..., None], 0)
            * self._sides(second.warped.terms(())[0][1][..., None], 1)
        )

    def _slopes(self, wrt: Wrt, second: Segment) -> Tensor:
        """With the warped process's slopes at the second points, over its amplitude there."""
        columns, wrt = across(second.wrt), restrict(wrt, self.own_columns)
        if second.warped is None:
            return self.own.slopes(wrt, columns)
        growth, stretch = (self._sides(part, 1) for part in second.warped.first_order(columns))
        return torch.addcmul(self.own(wrt, ())[..., None] * growth, self.own.slopes(wrt, columns), stretch)

    def with_one(self, first: Segment, second: Segment) -> Tensor:
        """The `... x n x cm` covariance of one derivative with the slopes."""
        terms = [(first.wrt, None)] if first.warped is None else first.warped.terms(first.wrt)
        each = [self._common(wrt, factor, second) * self._slopes(wrt, second) for wrt, factor in terms]
        return _along(sum(each[1:], each[0]), second.along).mT.flatten(-2)

    def curvature(self, first: Segment, second: Segment) -> Curvature:
        columns = across(second.wrt)
        terms, diagonal = self.own.curvature(columns)
        if first.warped is None:
            common = self._common((), None, second)
            return Curvature([(common * weight, left, right) for weight, left, right in terms], common * diagonal)
        common = self._common((), first.warped.terms(())[0][1], second)
        (g1, t1), (g2, t2) = (
            [self._sides(v, k) for v in s.warped.first_order(columns)] for k, s in enumerate((first, second))
        )
        terms = [(common * weight, t1 * left, t2 * right) for weight, left, right in terms]
        terms += [(common, g1, self._slopes((), second)), (-common, t1 * self.own.slopes((), columns), g2)]
        return Curvature(terms, common * diagonal * t1 * t2)

    def with_slopes(self, first: Segment, second: Segment) -> Tensor:
        """The `... x cn x cm` covariance of the slopes, or with `diag` their `... x cn` variances."""
        (terms, diagonal), along = self.curvature(first, second), second.along
        if self.diag:
            return sum((weight * left * right for weight, left, right in terms), diagonal).mT.flatten(-2)
        diagonal = _along(diagonal, None if along is None else along.square())
        sides = [(weight * _along(left, along), _along(right, along)) for weight, left, right in terms]
        left, right = (
            torch.stack(torch.broadcast_tensors(*side, diagonal)[:-1], -1) for side in zip(*sides, strict=True)
        )
        return _Assemble.apply(*torch.broadcast_tensors(left, right), diagonal)


def _along(vectors: Tensor, directions: Tensor | None) -> Tensor:
    return vectors if directions is None else (vectors.flatten(-3, -2) @ directions).unflatten(-2, vectors.shape[-3:-1])


class _Assemble(torch.autograd.Function):
    """From `... x n x m x c x rank` factors and a diagonal, with few passes over the `cn x cm` result."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, diagonal: Tensor) -> Tensor:
        *batch, n, m, c, _ = left.shape
        ctx.save_for_backward(left, right)
        ctx.shape, tile = diagonal.shape, left.new_empty(*batch, c, n, c, m)
        firsts = left.movedim((-1, -2), (0, -3)).contiguous()[..., None, :]
        seconds = right.movedim(-1, 0).mT.contiguous()[..., None, :, :, :]
        torch.mul(firsts[0], seconds[0], out=tile)
        for first, second in zip(firsts[1:], seconds[1:], strict=True):
            tile.addcmul_(first, second)
        tile.diagonal(dim1=-4, dim2=-2).add_(diagonal)
        return tile.view(*batch, c * n, c * m)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        left, right = ctx.saved_tensors
        n, m, c = left.shape[-4:-1]
        blocks = upstream.unflatten(-1, (c, m)).unflatten(-3, (c, n)).movedim((-4, -2), (-2, -1)).contiguous()
        return blocks @ right, blocks.mT @ left, blocks.diagonal(dim1=-2, dim2=-1).sum_to_size(ctx.shape)
