"""The simulator as a map of a latent posterior. The map is linearised at its mean, so the result is Gaussian."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add

import torch
from torch import Tensor

from gpytorch_kb.inputs import Wrt
from gpytorch_kb.jets import Jet, splits
from gpytorch_kb.kernels.rows import Rows, Segment, expanded, join, square
from gpytorch_kb.lazy import lazy
from gpytorch_kb.processes.maps import OutputMap
from gpytorch_kb.processes.posterior import Posterior
from gpytorch_kb.processes.prior import with_known
from gpytorch_kb.processes.process import Moments, Paths, Process

MOST_SKEW = 5.0
"""A map moves a value at most this many times as far as its tangent would. Few runs would make an exponential wild."""
BEYOND_REACH = 1e100
"""The standard deviations of a value that the map cannot give."""

Terms = list[list[tuple[int, Tensor]]]
"""For each segment, the latent segments that it depends on, each with its `... x n` coefficients."""


@dataclass(frozen=True)
class Mapped(Process):
    latent: Posterior
    output: OutputMap
    least_variance: float
    centre: Posterior | None = None
    """The posterior at whose mean the map is linearised, if that is not `latent`."""

    def at(self, rows: Rows) -> MappedMoments:
        return MappedMoments(self, rows)

    def deviations(self, shape: torch.Size) -> Paths:
        draw = self.latent.deviations(shape)

        def evaluate(rows: Rows) -> Tensor:
            moments = self.at(rows)
            return moments.carry(draw(moments.latent_rows))

        return evaluate

    def spread_paths(self, shape: torch.Size, spread: Tensor | float) -> Paths:
        if self.centre is not None:
            return super().spread_paths(shape, spread)
        draw = self.latent.deviations(shape)

        def evaluate(rows: Rows) -> Tensor:
            moments = self.at(rows)
            return moments.moved(spread * draw(moments.latent_rows))

        return evaluate


def _piece(pieces: dict[tuple[int, Wrt], Tensor], points: int, wrt: Wrt) -> Tensor:
    return pieces[points, wrt]


class MappedMoments(Moments):
    """Each row is the map at the centre, plus a combination of the changes in the latent rows at its point."""

    def __init__(self, process: Mapped, rows: Rows) -> None:
        self.process = process
        departure = process.output.departure
        self.rows = expanded(rows if departure is None else with_known(rows, departure.boundaries))
        needed = {
            (id(segment.points), lower): Segment(segment.points, lower, segment.known)
            for segment in self.rows
            for lower, _ in splits(segment.wrt)
        }
        self.latent_rows = list(needed.values())
        self._places = {key: place for place, key in enumerate(needed)}
        self.latent = process.latent.at(self.latent_rows)
        self.centre = self.latent if process.centre is None else process.centre.at(self.latent_rows)

    def _pieces(self, latent: Tensor, dim: int = -1) -> Sequence[Tensor]:
        if len(self.latent_rows) == 1:
            return [latent]
        return latent.split([segment.size for segment in self.latent_rows], dim)

    def _jets_at(self, latent: Tensor) -> dict[int, tuple[Jet, Jet]]:
        """For each set of points, the jets of the simulator at these latent rows, and of its slope in them."""
        pieces = dict(zip(self._places, self._pieces(latent), strict=True))
        distinct = {id(segment.points): segment for segment in self.rows}
        return {key: self.process.output.raw(own, partial(_piece, pieces, key)) for key, own in distinct.items()}

    @lazy
    def _jets(self) -> dict[int, tuple[Jet, Jet]]:
        return self._jets_at(self.centre.mean)

    def _values(self, jets: dict[int, tuple[Jet, Jet]]) -> Tensor:
        return join([jets[id(segment.points)][0](segment.wrt) for segment in self.rows], -1, 1)

    def moved(self, change: Tensor) -> Tensor:
        """The rows, once the latent rows have changed by this much from their mean."""
        mapped = self._values(self._jets_at(self.latent.mean + change))
        furthest = MOST_SKEW * self.carry(change).abs()
        return mapped.clamp(self.mean - furthest, self.mean + furthest)

    @lazy
    def _terms(self) -> Terms:
        terms = []
        for points, wrt, *_ in self.rows:
            slope = self._jets[id(points)][1]
            terms.append([(self._places[id(points), lower], slope(rest)) for lower, rest in splits(wrt)])
        return terms

    @lazy
    def _squared_terms(self) -> Terms:
        return [[(place, square(coefficient)) for place, coefficient in terms] for terms in self._terms]

    def carry(self, latent: Tensor, terms: Terms | None = None) -> Tensor:
        """The `... x m` changes in the rows, from those in the latent rows."""
        pieces = self._pieces(latent)
        return join([reduce(add, [pieces[k] * c for k, c in own]) for own in terms or self._terms], -1, 1)

    def _carry_columns(self, latent: Tensor) -> Tensor:
        """`carry`, for each row of a matrix."""
        return self.carry(latent, [[(k, c.unsqueeze(-2)) for k, c in own] for own in self._terms])

    @lazy
    def mean(self) -> Tensor:
        mean = self._values(self._jets)
        return mean if self.centre is self.latent else mean + self.carry(self.latent.mean - self.centre.mean)

    def _cross_terms(self) -> Tensor:
        """What the covariances among the latent rows at each point add to the variance of a derivative."""
        products = [[(k, j, 2 * a * b) for n, (k, a) in enumerate(own) for j, b in own[:n]] for own in self._terms]
        pairs = sorted({(k, j) for own in products for k, j, _ in own})
        between = dict(zip(pairs, self.latent.point_by_point(pairs), strict=True))
        zeros = [torch.zeros_like(own[0][1]) for own in self._terms]
        sums = [sum((c * between[k, j] for k, j, c in own), zero) for own, zero in zip(products, zeros, strict=True)]
        return join(sums, -1, 1)

    @lazy
    def variance(self) -> Tensor:
        variance = self.carry(self.latent.variance, self._squared_terms)
        if any(segment.wrt for segment in self.rows):
            variance = (variance + self._cross_terms()).maximum(self.process.latent.nugget * self.prior_variance)
        return variance + self.process.least_variance

    @lazy
    def prior_variance(self) -> Tensor:
        return self.carry(self.latent.prior_variance, self._squared_terms) + self.process.least_variance

    @lazy
    def magnitude(self) -> Tensor:
        return self.carry(self.latent.magnitude, self._squared_terms) + self.process.least_variance

    def covariance(self, other: MappedMoments) -> Tensor:
        latent = self.latent.covariance(other.latent)
        return self._carry_columns(other._carry_columns(latent).mT).mT

    @lazy
    def _latent_step(self) -> Tensor:
        """The change in the latent values that raises the simulator's by one standard deviation."""
        return self.latent.variance.sqrt().copysign(self.carry(torch.ones_like(self.latent.variance)).detach())

    def at_deviations(self, deviations: Tensor) -> Tensor:
        if self.centre is not self.latent:
            return super().at_deviations(deviations)
        return self.moved(deviations * self._latent_step)

    def deviations_of(self, values: Tensor) -> Tensor:
        if self.centre is not self.latent:
            return super().deviations_of(values)
        (segment,) = self.rows
        found = (self.process.output.latent(segment, values, values)[0] - self.latent.mean) / self._latent_step
        linear = super().deviations_of(values)
        return found.abs().nan_to_num(BEYOND_REACH).maximum(linear.abs() / MOST_SKEW).copysign(linear)

    def under(self, output: OutputMap) -> MappedMoments:
        """The same latent moments through another map."""
        other = object.__new__(MappedMoments)
        other.process = replace(self.process, output=output)
        other.rows = self.rows
        other.latent_rows = self.latent_rows
        other._places = self._places
        other.latent = self.latent
        other.centre = self.centre
        return other
