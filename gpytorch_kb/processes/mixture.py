"""A weighted mixture of processes, by its first two moments. Where they disagree, that is uncertainty.

Its members are the last batch dimension of a few processes, so the cost in Python is not that of each member.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpytorch_kb.boundaries.projected import BoundarySet
from gpytorch_kb.kernels.rows import Rows, Segment, along_batch, square
from gpytorch_kb.lazy import lazy
from gpytorch_kb.processes.prior import with_known
from gpytorch_kb.processes.process import Moments, Paths, Process


def weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    """Of `... x M x m` values, with `M` weights or `k x M` of them."""
    return weights @ values if weights.ndim == 1 else (weights[:, None] @ values).squeeze(-2)


def mixture_mean(weights: Tensor, means: Tensor) -> Tensor:
    """It is relative to the first member, so that where they all agree, the mixture is exactly that."""
    first = means.detach()[..., :1, :]
    return first.squeeze(-2) + weighted_sum(weights, means - first)


@dataclass(frozen=True)
class Mixture(Process):
    batches: Sequence[Process]
    sizes: Sequence[int]
    """How many members each batch has."""
    weights: Tensor
    """One for each of the `M` members, or `k x M` for several outputs."""
    factors: Tensor
    """Likewise, those on the members' variances."""
    boundaries: BoundarySet
    """The members' common boundaries, which are called once for them all."""
    alone: Callable[[int], Process]
    """Gives one member as a process of its own."""

    @lazy
    def variance_weights(self) -> Tensor:
        return self.weights * self.factors

    def for_members(self, rows: Rows) -> Rows:
        """Points that have a batch shape get one more dimension, for the members."""
        if any(segment.points.ndim > 2 for segment in rows):
            widened = {points: points.unsqueeze(-3) for points in {segment.points for segment in rows}}
            rows = [Segment(widened[segment.points], segment.wrt) for segment in rows]
        return with_known(rows, self.boundaries)

    def at(self, rows: Rows) -> MixtureMoments:
        return MixtureMoments(self, rows)

    def paths(self, shape: torch.Size) -> Paths:
        """Each path is a draw from one member."""
        chosen = torch.distributions.Categorical(self.weights.expand(*shape, -1)).sample()[..., None]
        members = {number: self.alone(number) for number in chosen.unique().tolist()}
        draws = {number: member.deviations(torch.Size([*shape, 1])) for number, member in members.items()}

        def path(number: int, rows: Rows) -> Tensor:
            spread = self.factors[..., number, None, None].sqrt()
            return (members[number].at(rows).mean + spread * draws[number](rows)).squeeze(-2)

        def evaluate(rows: Rows) -> Tensor:
            rows = self.for_members(rows)
            terms = [(chosen == number) * path(number, rows) for number in members]
            return sum(terms[1:], terms[0])

        return evaluate

    def deviations(self, shape: torch.Size) -> Paths:
        draw = self.paths(shape)
        return lambda rows: draw(rows) - self.at(rows).mean


class MixtureMoments(Moments):
    def __init__(self, process: Mixture, rows: Rows) -> None:
        self.process = process
        self.rows = rows
        shared = process.for_members(rows)
        self.batches = [batch.at(shared) for batch in process.batches]

    def _of_members(self, each: Sequence[Tensor]) -> Tensor:
        return along_batch(each, self.process.sizes, 1)

    @lazy
    def _means(self) -> Tensor:
        return self._of_members([batch.mean for batch in self.batches])

    @lazy
    def mean(self) -> Tensor:
        return mixture_mean(self.process.weights, self._means)

    @lazy
    def _gaps(self) -> Tensor:
        return self._means - self.mean.unsqueeze(-2)

    def _scaled_sum(self, each: Sequence[Tensor]) -> Tensor:
        return weighted_sum(self.process.variance_weights, self._of_members(each))

    @lazy
    def variance(self) -> Tensor:
        disagreement = weighted_sum(self.process.weights, square(self._gaps))
        return disagreement + self._scaled_sum([batch.variance for batch in self.batches])

    @lazy
    def prior_variance(self) -> Tensor:
        return self._scaled_sum([batch.prior_variance for batch in self.batches])

    @lazy
    def magnitude(self) -> Tensor:
        return self._scaled_sum([batch.magnitude for batch in self.batches])

    def covariance(self, other: MixtureMoments) -> Tensor:
        each = [own.covariance(theirs) for own, theirs in zip(self.batches, other.batches, strict=True)]
        within = self._scaled_sum([covariance.flatten(-2) for covariance in each]).unflatten(-1, each[0].shape[-2:])
        return within + (self._gaps * self.process.weights[..., None]).mT @ other._gaps
