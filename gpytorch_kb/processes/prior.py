"""The steps that have closed forms: a product prior, warped, and conditioned on whole boundaries."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from gpytorch_kb.boundaries.projected import BoundarySet, Function
from gpytorch_kb.inputs import Wrt, across
from gpytorch_kb.kernels.covariance import Branch, Covariance
from gpytorch_kb.kernels.derived import DerivedInput
from gpytorch_kb.kernels.factors import Factor
from gpytorch_kb.kernels.features import FourierFeatures
from gpytorch_kb.kernels.product import SitesOf, exact_sites
from gpytorch_kb.kernels.rows import Rows, Segment, expanded, join
from gpytorch_kb.kernels.warp import Warp
from gpytorch_kb.lazy import lazy
from gpytorch_kb.processes.maps import Transform
from gpytorch_kb.processes.mean import ConditionalMean
from gpytorch_kb.processes.process import VARIANCE_FLOOR, Moments, Paths, Process
from gpytorch_kb.processes.trend import Trend

FEATURES = 1024


def with_known(rows: Rows, boundaries: BoundarySet) -> Rows:
    """The rows with jets of the boundaries' values, so that several processes, or steps of a fit, can share them."""
    jets = {segment.points: boundaries.jet(segment.points, segment.known) for segment in rows}
    return [s if s.known is jets[s.points] else s._replace(known=jets[s.points]) for s in rows]


class AddedProcess(Protocol):
    """A zero-mean process that is added to a prior, in units of its scale: the error of an approximate boundary."""

    @property
    def boundaries(self) -> BoundarySet: ...

    def tiles(self, pairs: Sequence[tuple[Segment, Segment]], diag: bool) -> list[Tensor]: ...

    def paths(self, shape: torch.Size) -> Paths: ...


@dataclass(frozen=True)
class Prior(Process):
    """`trend + sqrt(scale) F`, where the covariance of F is a product of factors over disjoint columns."""

    branches: Sequence[Branch]
    """One, unless this is a batch whose members have different kinds of kernel."""
    scale: Tensor | None = None
    trend: Trend = Trend(torch.zeros((), dtype=torch.float64))
    warp: Warp | None = None
    boundaries: BoundarySet | None = None
    transform: Transform | None = None
    """What the boundaries' values go through, if this process is that of the transformed simulator."""
    errors: Sequence[AddedProcess] = ()
    sites_of: SitesOf = exact_sites
    derived: DerivedInput | None = None
    """With one, the factors have a further column, and there must be a warp."""

    @classmethod
    def of(cls, factors: Sequence[Factor], scale: Tensor | None = None, warp: Warp | None = None) -> Prior:
        return cls([Branch(factors)], scale, warp=warp)

    @property
    def factors(self) -> Sequence[Factor]:
        (branch,) = self.branches
        return branch.factors

    def scaled(self, scale: Tensor | None) -> Prior:
        return self if scale is None else replace(self, scale=scale if self.scale is None else scale * self.scale)

    def with_trend(self, trend: Trend) -> Prior:
        return replace(self, trend=trend)

    def warped(self, warp: Warp | None) -> Prior:
        return replace(self, warp=warp)

    def on_boundaries(self, boundaries: BoundarySet, transform: Transform | None = None) -> Prior:
        """Condition on the boundaries. A column in which one gives a derivative is left unwarped."""
        if not (boundaries.layout.boundaries and any(branch.on_boundaries for branch in self.branches)):
            return self
        warp = self.warp
        sloped = {column for boundary in boundaries.layout.boundaries for column in boundary.wrt}
        if warp and sloped:  # A warp would mix that derivative with the value, which is not known there.
            kept = warp.bend.new_tensor([column not in sloped for column in range(boundaries.dim)])
            warp = replace(warp, bend=kept * warp.bend, growth=kept * warp.growth)
        return replace(self, warp=warp, boundaries=boundaries, transform=transform)

    @lazy
    def kernel(self) -> Covariance:
        return Covariance(self.branches, self.warp, self.derived, self.boundaries, self.sites_of)

    def locate(self, rows: Rows) -> Rows:
        """The rows with whatever the other methods share."""
        if self.errors:
            rows = with_known(rows, self.errors[0].boundaries)
        elif self.derived and self.boundaries:
            rows = with_known(rows, self.boundaries)
        return self.kernel.locate(rows)

    def _takes(self, first: Segment, second: Segment) -> bool:
        """Whether any slopes across columns can stay together."""
        sets = {across(first.wrt), across(second.wrt)} - {()}
        return not sets or (len(sets) == 1 and not self.errors and bool(self.kernel.factors_across(*sets)))

    def tiles(self, pairs: Sequence[tuple[Segment, Segment]], scale: Tensor | None, diag: bool = False) -> list[Tensor]:
        """The `... x n x m` covariance of each pair of located segments, or with `diag` its row-by-row values."""
        for first, second in pairs:
            if (first.wrt or second.wrt) and not self._takes(first, second):
                return [self.joined(expanded([left]), expanded([right]), scale, diag) for left, right in pairs]
        tiles = self.kernel.tiles(pairs, scale, diag)
        for error in self.errors:
            unit = 1 if scale is None else scale[..., None] if diag else scale[..., None, None]
            tiles = [tile + unit * more for tile, more in zip(tiles, error.tiles(pairs, diag), strict=True)]
        return tiles

    def joined(self, rows1: Rows, rows2: Rows, scale: Tensor | None, diag: bool = False) -> Tensor:
        """The tiles of all pairs, as one."""
        pairs = zip(rows1, rows2, strict=True) if diag else itertools.product(rows1, rows2)
        tiles = self.tiles(list(pairs), scale, diag)
        if len(tiles) == 1:
            return tiles[0]
        if diag:
            return join(tiles, -1, 1)
        return join([join(tiles[k : k + len(rows2)], -1) for k in range(0, len(tiles), len(rows2))], -2)

    def between(self, pairs: Sequence[tuple[Segment, Segment]], diag: bool) -> list[Tensor]:
        """`tiles`, for segments that this process has not located."""
        located = iter(self.locate([segment for pair in pairs for segment in pair]))
        return self.tiles(list(zip(located, located, strict=True)), self.scale, diag)

    @lazy
    def mean_function(self) -> ConditionalMean:
        return ConditionalMean(self.trend, self.boundaries, self.transform)

    def at(self, rows: Rows) -> PriorMoments:
        return PriorMoments(self, self.locate(rows))

    def round_off(self, rows: Rows) -> Tensor | float:
        return self.kernel.round_off(rows if all(self._takes(own, own) for own in rows) else expanded(rows))

    def deviations(self, shape: torch.Size) -> Paths:
        fourier = FourierFeatures(self.factors, self.warp, self.derived, FEATURES, seed=int(torch.randint(2**31, ())))
        weights = torch.randn(*shape, FEATURES, dtype=torch.float64, device=fourier.frequencies.device)
        errors = [error.paths(shape) for error in self.errors]

        def contracted(x: Tensor, wrt: Wrt) -> Tensor:
            """The paths are far fewer than the features, so they are what is conditioned."""
            return torch.cat([fourier(block, wrt) @ weights.view(-1, FEATURES).T for block in x.split(256)])

        def conditioned(function: Function, rows: Rows) -> Tensor:
            return join([self.mean_function.remainder(function, s, self.kernel.weights(s)) for s in rows], -2)

        def evaluate(rows: Rows) -> Tensor:
            rows = self.locate(expanded(rows))
            if fourier.frequencies.ndim == 2 and all(segment.points.ndim == 2 for segment in rows):
                drawn = conditioned(contracted, rows).T.reshape(*shape, -1)
            else:
                drawn = torch.einsum("...mf,...f->...m", conditioned(fourier, rows), weights)
            drawn = sum((draw(rows) for draw in errors), drawn)
            return drawn if self.scale is None else drawn * self.scale.sqrt()[..., None]

        return evaluate


class PriorMoments(Moments):
    def __init__(self, process: Prior, located: Rows) -> None:
        self.process = process
        self.rows = located

    def bare(self) -> PriorMoments:
        """The same located rows, with nothing worked out. Only errors need the boundaries' values there."""
        rows = self.rows if self.process.errors else [segment._replace(known=None) for segment in self.rows]
        return PriorMoments(self.process, rows)

    @lazy
    def _weights(self) -> list[list[Tensor]]:
        return [self.process.kernel.weights(segment) for segment in self.rows]

    @lazy
    def mean(self) -> Tensor:
        function = self.process.mean_function
        return join([function.mean(*pair) for pair in zip(self.rows, self._weights, strict=True)], -1, 1)

    @lazy
    def basis(self) -> Tensor:
        if self.process.trend.degree < 0:
            return self.rows[0].points.new_empty(sum(segment.size for segment in self.rows), 0)
        function = self.process.mean_function
        return join([function.basis(*pair) for pair in zip(self.rows, self._weights, strict=True)], -2)

    def _scaled(self, variance: Tensor) -> Tensor:
        return variance if self.process.scale is None else variance * self.process.scale[..., None]

    @lazy
    def variance(self) -> Tensor:
        return self._scaled(self.process.joined(self.rows, self.rows, None, diag=True).relu() + VARIANCE_FLOOR)

    @lazy
    def magnitude(self) -> Tensor:
        round_off = self.process.round_off(self.rows)
        return self.variance + self._scaled(round_off) if isinstance(round_off, Tensor) else self.variance

    def covariance(self, other: PriorMoments) -> Tensor:
        return self.process.joined(self.rows, other.rows, self.process.scale)

    def point_by_point(self, pairs: list[tuple[int, int]]) -> list[Tensor]:
        """The `... x n` covariances of some pairs of segments at the same points."""
        return self.process.tiles([(self.rows[k], self.rows[j]) for k, j in pairs], self.process.scale, diag=True)
