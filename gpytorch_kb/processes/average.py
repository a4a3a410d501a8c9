"""A weighted mixture of processes, by its first two moments. Where they disagree, that is uncertainty."""

from collections.abc import Sequence
from dataclasses import dataclass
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
    boundaries: BoundarySet
    """The members' common boundaries, which are called once for them all."""

    def at(self, rows: Rows, mean: bool = True) -> Moments:
        rows = with_known(rows, self.boundaries)
        each = [member.at(rows) for member in self.members]
        means, variances, priors = (torch.stack(part, -1) for part in list(zip(*each, strict=True))[1:4])
        # Relative to the first, so that where all the members agree, the average is exactly that.
        gaps = means - means[..., :1]
        shift = gaps @ self.weights
        gaps = gaps - shift[..., None]
        variance = torch.addcmul(variances, gaps, gaps) @ self.weights
        return Moments(rows, means[..., 0] + shift, variance, priors @ self.weights, gaps[..., :0], (each, gaps))

    def covariance(self, first: Moments, second: Moments) -> Tensor:
        covariance = first.parts[1] * self.weights @ second.parts[1].mT
        for member, weight, *pair in zip(
            self.members, self.weights.tolist(), first.parts[0], second.parts[0], strict=True
        ):
            covariance = torch.add(covariance, member.covariance(*pair), alpha=weight)
        return covariance

    def paths(self, shape: torch.Size) -> Paths:
        """Each path is a draw from one member."""
        chosen = torch.multinomial(self.weights, torch.Size(shape).numel(), replacement=True).view(*shape, 1)
        draws = {k: self.members[k].paths(shape) for k in chosen.unique().tolist()}

        def evaluate(rows: Rows) -> Any:
            rows = with_known(rows, self.boundaries)
            return sum((chosen == k) * draw(rows) for k, draw in draws.items())

        return evaluate
