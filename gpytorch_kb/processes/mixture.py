"""A weighted mixture of processes, by its first two moments. Where they disagree, that is uncertainty.

Its members are the last batch dimension of a few processes, so the cost in Python is not that of each member.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpytorch_kb.boundaries.projected import BoundarySet
from gpytorch_kb.kernels.rows import Rows, Segment, along_batch, square
from gpytorch_kb.lazy import lazy
from gpytorch_kb.processes.prior import with_known
from gpytorch_kb.processes.probabilities import Probabilities
from gpytorch_kb.processes.process import Moments, Paths, Process

HALVINGS = 14
"""Of the span of the members' own quantiles, which finds the mixture's to about 0.001 standard deviations."""

MemberPaths = Callable[[Process, torch.Size, Tensor], Paths]


def weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    """Of `... x M x m` values, with `M` weights or `k x M` of them."""
    return weights @ values if weights.ndim == 1 else (weights[:, None] @ values).squeeze(-2)


def mixture_mean(weights: Tensor, means: Tensor) -> Tensor:
    """It is relative to the heaviest member, so that where they all agree, the mixture is exactly that.

    A member with no weight may be wild, and would take every digit if it were the reference.
    """
    means = means if means.ndim > weights.ndim else means.expand(len(weights), -1, -1)
    heaviest = weights.argmax(-1)[..., None, None].expand(*means.shape[:-2], 1, means.shape[-1])
    reference = means.detach().gather(-2, heaviest)
    return reference.squeeze(-2) + weighted_sum(weights, means - reference)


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

    def _of_one_member(self, shape: torch.Size, draw_from: MemberPaths) -> Paths:
        """Each path is a draw from one member. They are stratified, so that a light, wide member gets its share."""
        count = math.prod(shape)
        shares = ((torch.randperm(count) + torch.rand(count)) / count).view(*shape, 1).to(self.weights)
        chosen = (shares * self.weights.sum(-1, keepdim=True) > self.weights.cumsum(-1)[..., :-1]).sum(-1, keepdim=True)
        draws = {
            number: draw_from(self.alone(number), torch.Size([*shape, 1]), self.factors[..., number, None, None].sqrt())
            for number in chosen.unique().tolist()
        }

        def evaluate(rows: Rows) -> Tensor:
            rows = self.for_members(rows)
            terms = [draw(rows).squeeze(-2).where(chosen == number, 0.0) for number, draw in draws.items()]
            return sum(terms[1:], terms[0])

        return evaluate

    def paths(self, shape: torch.Size) -> Paths:
        return self._of_one_member(shape, lambda member, *arguments: member.spread_paths(*arguments))

    def deviations(self, shape: torch.Size) -> Paths:
        draw = self._of_one_member(shape, Process.spread_paths)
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

    @lazy
    def _spreads(self) -> Sequence[Tensor]:
        """For each batch, the `... x members x 1` factors on its standard deviations."""
        return self.process.factors.sqrt()[..., None].split(list(self.process.sizes), -2)

    def _each_at(self, deviations: Tensor) -> Tensor:
        pairs = zip(self.batches, self._spreads, strict=True)
        return self._of_members([batch.at_deviations(spread * deviations.unsqueeze(-2)) for batch, spread in pairs])

    def at_deviations(self, deviations: Tensor) -> Tensor:
        """A smooth stand-in for the quantiles: the members' own, averaged, and widened by their disagreement."""
        pairs = zip(self.batches, self._spreads, strict=True)
        stddevs = self._of_members([spread * batch.variance.sqrt() for batch, spread in pairs])
        widening = self.variance.sqrt() - weighted_sum(self.process.weights, stddevs)
        return mixture_mean(self.process.weights, self._each_at(deviations)) + widening * deviations

    def _lies_below(self, values: Tensor, chances: Probabilities) -> Tensor:
        """Whether each value is below its quantile. The nearer tail is summed, which keeps its digits."""
        side = torch.ones_like(chances.reach).copysign(chances.reach)
        pairs = zip(self.batches, self._spreads, strict=True)
        each = self._of_members([batch.deviations_of(values.unsqueeze(-2)) / spread for batch, spread in pairs])
        tail = weighted_sum(self.process.weights, chances.tail(side[..., None] * each).nan_to_num(0.0))
        return side * (tail - chances.tail(chances.reach.abs())) > 0

    def quantile(self, chances: Probabilities) -> Tensor:
        """By bisection between the members' own. It halves their asinh, since a light member's may be far out."""
        each = self._each_at(chances.reach)
        is_used = self.process.weights[..., None] > 0
        least = each.where(is_used, torch.inf).amin(-2)
        most = each.where(is_used, -torch.inf).amax(-2)
        stddev = self.variance.sqrt()
        low, high = (((end - self.mean) / stddev).asinh() for end in (least, most))
        for _ in range(HALVINGS):
            middle = (low + high) / 2
            is_below = self._lies_below(self.mean + stddev * middle.sinh(), chances)
            low = middle.where(is_below, low)
            high = high.where(is_below, middle)
        return (self.mean + stddev * ((low + high) / 2).sinh()).clamp(least, most)
