"""Covariances with the slopes across many columns, all at once.

Between two points, those of two sets of slopes are a diagonal matrix plus one of low rank.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gpytorch_kb.inputs import Wrt, across
from gpytorch_kb.kernels.rows import Segment

Term = tuple[Tensor, Tensor, Tensor]


class Curvature(NamedTuple):
    """`diagonal`, plus the sum of `weight * outer(left, right)` over `terms`. Vectors are `... x n x m x c`."""

    terms: list[Term]
    diagonal: Tensor

    def times(self, factor: Tensor) -> "Curvature":
        return Curvature([(factor * weight, left, right) for weight, left, right in self.terms], factor * self.diagonal)

    def padded(self, rank: int) -> list[Term]:
        """Its terms with whole vectors, and terms of zero up to `rank`."""
        weight, left, right = self.terms[0]
        terms = self.terms + [(torch.zeros_like(weight), left, right)] * (rank - len(self.terms))
        return [(own, first.expand_as(left), second.expand_as(right)) for own, first, second in terms]


class SlopedPair(Protocol):
    """The covariance between two fixed sets of points, which also has the slopes across many columns."""

    def __call__(self, wrt1: Wrt, wrt2: Wrt) -> Tensor: ...

    def slopes(self, wrt: Wrt, columns: tuple[int, ...]) -> Tensor:
        """The `... x n x m x c` covariances of a derivative with each slope at the second points."""

    def curvature(self, columns: tuple[int, ...]) -> Curvature:
        """Those of each slope at the first points with each at the second."""


class SlopeTiles:
    """Carries a pair's slopes through any warp, and lays them out as rows."""

    def __init__(self, pair: SlopedPair, scale: Tensor | None, diag: bool) -> None:
        self.pair = pair
        self.diag = diag
        self.scale = None if scale is None else scale[(..., None, None, None)[: 4 - diag]]

    def _sides(self, vector: Tensor, side: int) -> Tensor:
        """A `... x n x c` vector at one side's points, shaped for all pairs."""
        return vector if self.diag else vector.unsqueeze(-2 - side)

    def _common(self, first: Tensor | None, second: Segment) -> Tensor | None:
        """The scale, and under a warp the `first` side's coefficients and the second's amplitudes."""
        if first is None or second.warped is None:
            return self.scale
        common = self._sides(first[..., None], 0) * self._sides(second.warped.terms(())[0][1][..., None], 1)
        return common if self.scale is None else common * self.scale

    def _slopes(self, wrt: Wrt, second: Segment) -> Tensor:
        """With the warped process's slopes at the second points, over its amplitude there."""
        columns = across(second.wrt)
        if second.warped is None:
            return self.pair.slopes(wrt, columns)
        growth, stretch = (self._sides(part, 1) for part in second.warped.first_order(columns))
        return torch.addcmul(self.pair(wrt, ())[..., None] * growth, self.pair.slopes(wrt, columns), stretch)

    def _with_one(self, first: Segment, second: Segment) -> Tensor:
        """The `... x n x cm` covariance of one derivative with the slopes."""
        each = []
        for wrt, coefficients in [(first.wrt, None)] if first.warped is None else first.warped.terms(first.wrt):
            slopes = self._slopes(wrt, second)
            common = self._common(coefficients, second)
            each.append(slopes if common is None else common * slopes)
        return _along(sum(each[1:], each[0]), second.along).mT.flatten(-2)

    def curvature(self, first: Segment, second: Segment) -> Curvature:
        columns = across(second.wrt)
        unwarped = self.pair.curvature(columns)
        if first.warped is None or second.warped is None:
            return unwarped if self.scale is None else unwarped.times(self.scale)
        common = self._common(first.warped.terms(())[0][1], second)
        assert common is not None
        growth1, stretch1 = (self._sides(part, 0) for part in first.warped.first_order(columns))
        growth2, stretch2 = (self._sides(part, 1) for part in second.warped.first_order(columns))
        terms = [(common * weight, stretch1 * left, stretch2 * right) for weight, left, right in unwarped.terms]
        terms.append((common, growth1, self._slopes((), second)))
        terms.append((-common, stretch1 * self.pair.slopes((), columns), growth2))
        return Curvature(terms, common * unwarped.diagonal * stretch1 * stretch2)

    def _with_slopes(self, first: Segment, second: Segment) -> Tensor:
        """The `... x cn x cm` covariance of the slopes, or with `diag` their `... x cn` variances."""
        terms, diagonal = self.curvature(first, second)
        along = second.along
        if self.diag:
            return sum((weight * left * right for weight, left, right in terms), diagonal).mT.flatten(-2)
        diagonal = _along(diagonal, None if along is None else along.square())
        lefts = [weight * _along(left, along) for weight, left, _ in terms]
        rights = [_along(right, along) for _, _, right in terms]
        left, right = (torch.stack(torch.broadcast_tensors(*side, diagonal)[:-1], -1) for side in (lefts, rights))
        return _Assemble.apply(*torch.broadcast_tensors(left, right), diagonal)

    def tile(self, first: Segment, second: Segment) -> Tensor:
        """For a second segment of slopes across columns."""
        return self._with_slopes(first, second) if across(first.wrt) else self._with_one(first, second)


def _along(vectors: Tensor, directions: Tensor | None) -> Tensor:
    return vectors if directions is None else (vectors.flatten(-3, -2) @ directions).unflatten(-2, vectors.shape[-3:-1])


class _Assemble(torch.autograd.Function):
    """From `... x n x m x c x rank` factors and a diagonal, with few passes over the `cn x cm` result."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, diagonal: Tensor) -> Tensor:
        *batch, n, m, c, _ = left.shape
        ctx.save_for_backward(left, right)
        ctx.shape = diagonal.shape
        tile = left.new_empty(*batch, c, n, c, m)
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
