"""A prior mean given the boundaries: (I - P) of the trend, plus P of the boundaries' values.

P carries what is known at a point's projections to the point. Each method takes the `weights` of P at its segment.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpytorch_kb.boundaries.projected import BoundarySet, Function
from gpytorch_kb.inputs import across
from gpytorch_kb.kernels.product import remainder, remainder_of_one
from gpytorch_kb.kernels.rows import Segment, by_row, expanded, join
from gpytorch_kb.lazy import lazy
from gpytorch_kb.processes.maps import Transform, at_projections
from gpytorch_kb.processes.trend import Trend


@dataclass(frozen=True)
class ConditionalMean:
    trend: Trend
    boundaries: BoundarySet | None
    transform: Transform | None

    @lazy
    def projects(self) -> bool:
        """Whether it needs values at the points' projections. One number on every boundary needs none."""
        if self.boundaries is None:
            return False
        return self.boundaries.layout.level is None or not isinstance(self.trend.known, Tensor)

    def remainder(self, function: Function, segment: Segment, weights: list[Tensor]) -> Tensor:
        """(I - P) of a function that has `... x n x k` values."""
        if self.boundaries is None:
            return function(segment.points, segment.wrt)
        self.boundaries.layout.require_within_limit(constant_trend=False)
        return remainder(weights, self.boundaries.evaluate(function, segment.points, segment.wrt))

    def _remainder_of_one(self, segment: Segment, weights: list[Tensor]) -> Tensor:
        groups = self.boundaries.layout.groups if self.boundaries else []
        return remainder_of_one(weights, groups, segment.points, segment.wrt)

    def _known(self, segment: Segment) -> Tensor:
        """The `... x n x (1 + J)` values that P needs, with 0 for the point itself."""
        assert self.boundaries is not None
        wrt = segment.wrt
        if self.transform is None:
            return self.boundaries.jet(segment.points, segment.known).values(wrt)
        jet = at_projections(segment, self.boundaries, self.transform)
        if set(wrt).isdisjoint(self.boundaries.fixed_columns):
            return jet(wrt)
        # The weights carry the derivatives in a projection's fixed columns, and its values the others.
        rests = [tuple(c for c in wrt if c not in own.fixed) for own in self.boundaries.layout.projections]
        return torch.stack([jet(rest)[..., j] for j, rest in enumerate(rests)], -1)

    def _gaps(self, segment: Segment) -> Tensor:
        """The trend less the boundaries' values, at the points and their projections: `... x n x (1 + J) x 1`."""
        assert self.boundaries is not None
        known = self._known(segment)
        level = self.trend.known
        if not isinstance(level, Tensor):
            return self.boundaries.evaluate(self.trend.mean, segment.points, segment.wrt) - known[..., None]
        level = level[..., None, None] if level.ndim else level
        return (level * self.boundaries.of_one(segment.wrt) - known).unsqueeze(-1)

    def _from_one_number(self, segment: Segment, weights: list[Tensor]) -> Tensor:
        assert self.boundaries is not None and isinstance(self.trend.known, Tensor)
        level = segment.points.new_tensor([self.boundaries.layout.level])
        level = level if self.transform is None else self.transform.forward(level)(0)
        away = (self.trend.known[..., None] - level) * self._remainder_of_one(segment, weights)
        return away if segment.wrt else level + away

    def _mean_across(self, segment: Segment, weights: list[Tensor]) -> Tensor:
        """No boundary fixes these columns, so their slopes all have the weights of the values."""
        if not isinstance(self.trend.known, Tensor):
            return join([self.mean(own, weights) for own in expanded([segment])], -1, 1)
        if not self.projects:
            return segment.points.new_zeros(segment.size)
        assert self.boundaries is not None
        known = at_projections(segment, self.boundaries, self.transform)(segment.wrt)
        return by_row(remainder(weights, -known[..., None])[..., 0])

    def mean(self, segment: Segment, weights: list[Tensor]) -> Tensor:
        """`... x n`, with the trend's unknown coefficients at zero."""
        if segment.wrt and across(segment.wrt):
            return self._mean_across(segment, weights)
        if self.projects:
            return remainder(weights, self._gaps(segment)).squeeze(-1)
        if self.boundaries is None:
            return self.trend.mean(segment.points, segment.wrt)[..., 0]
        return self._from_one_number(segment, weights)

    def _basis_across(self, segment: Segment, weights: list[Tensor]) -> Tensor:
        constant = segment.points.new_zeros(segment.size, 1)
        if self.trend.degree < 1:
            return constant
        if self.trend.degree > 1 or self.trend.categories:
            return join([self.basis(own, weights) for own in expanded([segment])], -2)
        one = self._remainder_of_one(Segment(segment.points), weights)
        slopes = (1 / self.trend.width).diag()[list(across(segment.wrt)), None]
        return join([constant, self.trend.tilt * (slopes * one[..., None, :, None]).flatten(-3, -2)], -1)

    def basis(self, segment: Segment, weights: list[Tensor]) -> Tensor:
        """The `... x n x q` effect of those coefficients."""
        if segment.wrt and across(segment.wrt):
            return self._basis_across(segment, weights)
        if self.trend.degree < 1:
            return self._remainder_of_one(segment, weights).unsqueeze(-1)
        return self.remainder(self.trend.basis, segment, weights)
