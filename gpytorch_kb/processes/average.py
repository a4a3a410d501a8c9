"""A weighted mixture of processes, by its first two moments. Where they disagree, that is uncertainty."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from gpytorch_kb.boundaries.projected import BoundarySet
from gpytorch_kb.kernels.rows import Rows
from gpytorch_kb.processes.prior import with_known
from gpytorch_kb.processes.process import Moments, Paths, Process


@dataclass(frozen=True)
class Average(Process):
    members: Sequence[Process]
    weights: Tensor
    """One for each member, or `k` rows of them for a batch of outputs."""
    boundaries: BoundarySet
    """The members' common boundaries, which are called once for them all."""

    def at(self, rows: Rows, mean: bool = True) -> Moments:
        rows, weights = with_known(rows, self.boundaries), self.weights[..., None].unbind(-2)
        each = [member.at(rows) for member in self.members]
        # Relative to the first, so that where all the members agree, the average is exactly that.
        average = each[0].mean
        for own, weight in zip(each[1:], weights[1:], strict=True):
            average = torch.addcmul(average, weight, own.mean - each[0].mean)
        gaps, variance, prior = [own.mean - average for own in each], *[average.new_zeros(())] * 2
        for own, gap, weight in zip(each, gaps, weights, strict=True):
            variance = torch.addcmul(variance, weight, torch.addcmul(own.variance, gap, gap))
            prior = torch.addcmul(prior, weight, own.prior_variance)
        return Moments(rows, average, variance, prior, variance[..., None][..., :0], (each, gaps))

    def covariance(self, first: Moments, second: Moments) -> Tensor:
        left, right = (torch.stack(moments.parts[1], -1) for moments in (first, second))
        covariance, weights = left * self.weights[..., None, :] @ right.mT, self.weights[..., None, None].unbind(-3)
        for member, weight, *pair in zip(self.members, weights, first.parts[0], second.parts[0], strict=True):
            covariance = torch.addcmul(covariance, weight, member.covariance(*pair))
        return covariance

    def magnitude(self, moments: Moments) -> Tensor:
        each = zip(self.members, moments.parts[0], self.weights[..., None].unbind(-2), strict=True)
        return reduce(add, [weight * member.magnitude(own) for member, own, weight in each])

    def paths(self, shape: torch.Size) -> Paths:
        """Each path is a draw from one member."""
        chosen = torch.distributions.Categorical(self.weights.expand(*shape, -1)).sample()[..., None]
        draws = {k: self.members[k].paths(shape) for k in chosen.unique().tolist()}

        def evaluate(rows: Rows) -> Any:
            rows = with_known(rows, self.boundaries)
            return sum((chosen == k) * draw(rows) for k, draw in draws.items())

        return evaluate
