"""Approximate boundaries. The simulator is a process that is exact on what was stated, plus a discrepancy for each."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add, mul
from typing import Protocol, cast

import torch
from torch import Tensor

from gpytorch_kb.boundaries import KnownBoundary
from gpytorch_kb.boundaries.projected import BoundarySet
from gpytorch_kb.boundaries.samples import Knowledge
from gpytorch_kb.jets import Jet, Remembered, compose, product, splits
from gpytorch_kb.kernels.distances import exponent
from gpytorch_kb.kernels.rows import Rows, Segment, as_pair, join
from gpytorch_kb.kernels.stationary import Gaussian
from gpytorch_kb.kernels.warp import Warp
from gpytorch_kb.processes.maps import OutputMap
from gpytorch_kb.processes.posterior import Posterior
from gpytorch_kb.processes.prior import Prior
from gpytorch_kb.processes.process import Paths
from gpytorch_kb.processes.trend import Trend

ACROSS = 4.0
"""A discrepancy changes this many times more slowly away from its boundary than along it."""
FENCE = 0.1
"""The share of its lengthscale within which it falls to zero beside a firmer boundary."""
ROUGH_SHARE = 0.1
"""Of the variance of an error in samples, how much differs from each to the next, as rounding does."""


class Source(Protocol):
    """A zero-mean process, such as a `Prior`, or the error of an emulator of a face."""

    def between(self, pairs: Sequence[tuple[Segment, Segment]], diag: bool) -> list[Tensor]: ...

    def deviations(self, shape: torch.Size) -> Paths: ...


@dataclass(frozen=True)
class Discrepancy:
    """A zero-mean `source`, times `sqrt(share)`, times some functions of the inputs."""

    source: Source
    share: Tensor
    amplitudes: Sequence[Callable[[Segment], Jet]]
    boundaries: BoundarySet

    def _terms(self, segments: Sequence[Segment]) -> list[list[tuple[Segment, Tensor | None]]]:
        """Each segment as segments of the source, with their coefficients."""
        if not self.amplitudes:
            return [[(segment, None)] for segment in segments]
        distinct = {id(segment.points): segment for segment in segments}
        jets = {key: reduce(product, [each(s) for each in self.amplitudes]) for key, s in distinct.items()}
        return [[(s._replace(wrt=own), jets[id(s.points)](rest)) for own, rest in splits(s.wrt)] for s in segments]

    def tiles(self, pairs: Sequence[tuple[Segment, Segment]], diag: bool) -> list[Tensor]:
        sides = iter(self._terms([segment for pair in pairs for segment in pair]))
        terms = [[(*a, *b) for a in first for b in second] for first, second in zip(sides, sides, strict=True)]
        needed = {(id(s.points), s.wrt, id(t.points), t.wrt): (s, t) for own in terms for s, _, t, _ in own}
        found = dict(zip(needed, self.source.between(list(needed.values()), diag), strict=True))

        def term(s: Segment, left: Tensor | None, t: Segment, right: Tensor | None) -> Tensor:
            tile = found[id(s.points), s.wrt, id(t.points), t.wrt]
            return tile if left is None or right is None else tile * mul(*as_pair(left, right, diag))

        share = self.share[..., None] if diag else self.share[..., None, None]
        return [share * reduce(add, [term(*each) for each in own]) for own in terms]

    def paths(self, shape: torch.Size) -> Paths:
        draw = self.source.deviations(shape)

        def evaluate(rows: Rows) -> Tensor:
            each = [sum(draw([s]) * (1 if k is None else k) for s, k in own) for own in self._terms(rows)]
            return self.share.sqrt()[..., None] * join(each, -1, 1)  # type: ignore[arg-type]

        return evaluate


def _unlinked(centre: Posterior, size: Tensor, segment: Segment) -> Jet:
    """One over the slope of a departure's exponential, at the mean of `centre`."""
    mean = Remembered(lambda wrt: centre.at([segment._replace(wrt=wrt)]).mean)
    return compose(lambda order: (-mean(()) / size).clamp(-30, 30).exp() / (-size) ** order, mean)


def linearised(errors: Sequence[Discrepancy], centre: Posterior, size: Tensor) -> list[Discrepancy]:
    """A departure of one sign has no room for an error. Its linearisation about a posterior that ignores them has."""
    return [replace(error, amplitudes=[*error.amplitudes, partial(_unlinked, centre, size)]) for error in errors]


def _fenced(fence: Prior, segment: Segment) -> Jet:
    """A function that vanishes on the fence's boundaries, and is 1 away from them."""
    return Remembered(lambda wrt: fence.at([Segment(segment.points, wrt)]).basis[..., 0])


def _smooth(boundary: KnownBoundary, lengthscale: Tensor, warp: Warp | None) -> Prior:
    """An RBF process in which the derivative that the boundary gives has variance 1."""
    dim = lengthscale.shape[-1]
    lengthscale = lengthscale * lengthscale.new_tensor([ACROSS if c in boundary.fixed else 1 for c in range(dim)])
    moment = math.prod(math.prod(range(1, 2 * boundary.wrt.count(column), 2)) for column in boundary.fixed)
    scale = lengthscale[..., 0, list(boundary.wrt)].prod(-1).square() / moment
    return Prior.of([Gaussian(range(dim), lengthscale)], scale, warp).with_trend(Trend(lengthscale.new_zeros(())))


def discrepancies(
    boundaries: BoundarySet, prior: Prior, output: OutputMap, sizes: "ErrorSizes", variance: Tensor
) -> list[Discrepancy]:
    """Those of the approximate boundaries, for a `prior` whose scale is `variance` in the simulator's units."""
    warp = prior.warp and replace(prior.warp, growth=0 * prior.warp.growth, further=None)
    found = []
    for boundary, firmer in zip(boundaries.layout.approximate, boundaries.firmer, strict=True):
        amplitudes: list[Callable[[Segment], Jet]] = (
            [partial(output.gain_on, boundaries, boundary)] if not output.is_identity else []
        )
        if firmer.layout.boundaries:
            factors = [Gaussian(range(boundaries.dim), FENCE * sizes.unit)]
            fence = Prior.of(factors, None, warp).with_trend(Trend(variance.new_zeros(()), 0)).on_boundaries(firmer)
            amplitudes.append(partial(_fenced, fence))
        if boundary.error:
            source = _smooth(boundary, sizes.lengthscale(boundary), warp)
            found.append(Discrepancy(source, sizes.variance(boundary) / variance, amplitudes, boundaries))
        if boundary.samples is not None:
            found.append(Discrepancy(cast(Source, boundary.function), 1 / variance, amplitudes, boundaries))
    return found


@dataclass(frozen=True)
class ErrorSizes:
    """For each slot: the `... x K` variances of errors that are inferred, and their lengthscales over `unit`."""

    inferred: Tensor
    lengths: Tensor
    unit: Tensor

    def variance(self, known: Knowledge) -> Tensor:
        return self.inferred[..., known.slot] if known.error == "infer" else self.unit.new_tensor(known.doubt**2)

    def lengthscale(self, known: Knowledge) -> Tensor:
        return self.unit * self.lengths[..., known.slot, None, None]

    def of_samples(self, samples: Knowledge, points: Tensor) -> Tensor:
        """The `... x n x n` covariance of the errors of some samples."""
        scaled = points / self.lengthscale(samples)
        correlation = exponent(scaled, scaled, False).exp().lerp(torch.eye(len(points)).to(points), ROUGH_SHARE)
        return self.variance(samples)[..., None, None] * correlation
