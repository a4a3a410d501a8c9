"""The simulator as a map of a latent posterior. The map is linearised at its mean, so the result is Gaussian."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import NamedTuple

import torch
from torch import Tensor

from gpytorch_kb.jets import splits
from gpytorch_kb.kernels.rows import Rows, Segment, expanded, join, square
from gpytorch_kb.processes.outputs import OutputMap
from gpytorch_kb.processes.posterior import Posterior
from gpytorch_kb.processes.process import Moments, Paths, Process


class Linearisation(NamedTuple):
    """Each row is its `mean`, plus a combination of the changes in the latent rows at its point."""

    mean: Tensor
    latent: Moments
    terms: list[list[tuple[int, Tensor]]]
    """For each segment, the latent segments that it depends on, each with its `... x n` coefficients."""

    @property
    def squared(self) -> "Linearisation":
        return self._replace(terms=[[(k, square(c)) for k, c in terms] for terms in self.terms])

    def pieces(self, latent: Tensor, dim: int = -1) -> Sequence[Tensor]:
        sizes = [segment.points.shape[-2] for segment in self.latent.rows]
        return latent.split(sizes, dim) if len(sizes) > 1 else [latent]

    def carry(self, latent: Tensor, dim: int = -1, matrix: bool = False) -> Tensor:
        """The changes in the rows, from those in the latent rows along `dim` of vectors or of a matrix."""
        pieces, index = self.pieces(latent, dim), (..., None, slice(None)) if dim == -1 else (..., None)
        rows = [reduce(add, [pieces[k] * (c[index] if matrix else c) for k, c in terms]) for terms in self.terms]
        return join(rows, dim, 1 + matrix)


@dataclass(frozen=True)
class Mapped(Process):
    latent: Posterior
    output: OutputMap
    least_variance: float
    centre: Posterior | None = None
    """The posterior at whose mean the map is linearised, if that is not `latent`."""

    def linearise(self, rows: Rows) -> Linearisation:
        rows = expanded(rows)
        needed = {(id(s.points), lower): Segment(s.points, lower, s.known) for s in rows for lower, _ in splits(s.wrt)}
        latent, place = (self.centre or self.latent).at(list(needed.values())), {key: k for k, key in enumerate(needed)}
        found, means = Linearisation(latent.mean, latent, []), []
        pieces, jets = found.pieces(latent.mean), {}
        for segment in rows:
            if (own := id(segment.points)) not in jets:
                jets[own] = self.output.raw(segment, lambda wrt, own=own: pieces[place[own, wrt]])  # type: ignore[misc]
            value, slope = jets[own]
            means.append(value(segment.wrt))
            found.terms.append([(place[own, lower], slope(rest)) for lower, rest in splits(segment.wrt)])
        return found._replace(mean=join(means, -1, 1))

    def at(self, rows: Rows, mean: bool = True) -> Moments:
        linear = self.linearise(rows)
        if self.centre is not None:
            own = self.latent.at(linear.latent.rows)
            linear = linear._replace(mean=linear.mean + linear.carry(own.mean - linear.latent.mean), latent=own)
        squared = linear.squared
        variance, prior_variance = squared.carry(linear.latent.variance), squared.carry(linear.latent.prior_variance)
        if pairs := sorted({(k, j) for terms in linear.terms for n, (k, _) in enumerate(terms) for j, _ in terms[:n]}):
            between = dict(zip(pairs, self.latent.row_by_row(linear.latent, pairs), strict=True))
            crossed = [
                sum(
                    (2 * a * b * between[k, j] for n, (k, a) in enumerate(terms) for j, b in terms[:n]), 0 * terms[0][1]
                )
                for terms in linear.terms
            ]
            variance = (variance + join(crossed, -1, 1)).maximum(self.latent.nugget * prior_variance)
        floor = self.least_variance
        return Moments(
            rows, linear.mean, variance + floor, prior_variance + floor, variance[..., None][..., :0], linear
        )

    def covariance(self, first: Moments, second: Moments) -> Tensor:
        latent = self.latent.covariance(first.parts.latent, second.parts.latent)
        return first.parts.carry(second.parts.carry(latent, -1, matrix=True), -2, matrix=True)

    def magnitude(self, moments: Moments) -> Tensor:
        return moments.parts.squared.carry(self.latent.magnitude(moments.parts.latent)) + self.least_variance

    def paths(self, shape: torch.Size) -> Paths:
        draw = self.latent.paths(shape)

        def evaluate(rows: Rows) -> Tensor:
            linear = self.linearise(rows)
            return linear.mean + linear.carry(draw(linear.latent.rows) - linear.latent.mean)

        return evaluate
