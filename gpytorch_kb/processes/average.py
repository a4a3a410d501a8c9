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
from gpytorch_kb.processes.gaussian import times
from gpytorch_kb.processes.prior import with_known
from gpytorch_kb.processes.process import Moments, Paths, Process


def _stack(parts: Sequence[Tensor]) -> Tensor:
    """Along a last dimension, though each part stays whole in memory."""
    return torch.stack(torch.broadcast_tensors(*parts)).movedim(0, -1)


@dataclass(frozen=True)
class Average(Process):
    members: Sequence[Process]
    weights: Tensor
    """One for each member, or `k` rows of them for a batch of outputs."""
    boundaries: BoundarySet
    """The members' common boundaries, which are called once for them all."""

    def at(self, rows: Rows, mean: bool = True) -> Moments:
        rows = with_known(rows, self.boundaries)
        each = [member.at(rows) for member in self.members]
        means, variances, priors = map(_stack, list(zip(*each, strict=True))[1:4])
        # Relative to the first, so that where all the members agree, the average is exactly that.
        first = each[0].mean.detach().unsqueeze(-1)
        average = first + times(means - first, self.weights).unsqueeze(-1)
        gaps = means - average
        variance = times(torch.addcmul(variances, gaps, gaps), self.weights)
        prior = times(priors.expand_as(gaps), self.weights)
        return Moments(rows, average.squeeze(-1), variance, prior, gaps[..., :0], (each, gaps))

    def covariance(self, first: Moments, second: Moments) -> Tensor:
        left, right = first.parts[1], second.parts[1]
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
