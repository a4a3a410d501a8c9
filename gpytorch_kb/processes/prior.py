"""The steps that have closed forms: a product prior, warped, and conditioned on whole boundaries."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gpytorch_kb.boundaries.projected import BoundarySet
from gpytorch_kb.inputs import Wrt, across
from gpytorch_kb.kernels.factors import Factor
from gpytorch_kb.kernels.features import FourierFeatures
from gpytorch_kb.kernels.product import ProductCovariance, Slack, remainder, remainder_of_one
from gpytorch_kb.kernels.rows import Rows, Segment, by_row, expanded, join
from gpytorch_kb.kernels.warp import Warp
from gpytorch_kb.processes.outputs import BoxCox, at_projections
from gpytorch_kb.processes.process import VARIANCE_FLOOR, Moments, Paths, Process
from gpytorch_kb.processes.trend import Trend

FEATURES = 1024


def with_known(rows: Rows, boundaries: BoundarySet, **options: Any) -> Rows:
    """The rows with jets of the boundaries' values, so that several processes, or steps of a fit, can share them."""
    jets = {segment.points: boundaries.jet(segment.points, segment.known, **options) for segment in rows}
    return [s if s.known is jets[s.points] else s._replace(known=jets[s.points]) for s in rows]


@dataclass(frozen=True)
class Prior(Process):
    """`trend + sqrt(scale) F`, where the covariance of F is the product of `factors` over disjoint columns."""

    factors: Sequence[Factor]
    scale: Tensor | None = None
    trend: Any = None
    warp: Warp | None = None
    boundaries: Any = None
    slack: Slack | None = None
    transform: BoxCox | None = None
    """What the boundaries' values go through, if this process is that of the transformed simulator."""
    errors: Sequence[Any] = ()
    """The `Discrepancy` of each approximate boundary, which is added to F."""

    def scaled(self, scale: Tensor | None) -> Prior:
        return self if scale is None else replace(self, scale=scale if self.scale is None else scale * self.scale)

    def with_trend(self, trend: Trend) -> Prior:
        return replace(self, trend=trend)

    def warped(self, warp: Warp | None) -> Prior:
        return replace(self, warp=warp)

    def on_boundaries(
        self, boundaries: BoundarySet, slack: Slack | None = None, transform: BoxCox | None = None
    ) -> Prior:
        """Condition on the boundaries. A column in which one gives a derivative is left unwarped."""
        warp, sloped = self.warp, {column for boundary in boundaries.layout.boundaries for column in boundary.wrt}
        if warp and sloped:  # A warp would mix that derivative with the value, which is not known there.
            kept = warp.bend.new_tensor([column not in sloped for column in range(boundaries.dim)])
            warp = replace(warp, bend=kept * warp.bend, growth=kept * warp.growth)
        known = boundaries if boundaries.layout.boundaries else None
        return replace(self, warp=warp, boundaries=known, slack=slack, transform=transform)

    @cached_property
    def kernel(self) -> ProductCovariance:
        return ProductCovariance(self.factors, self.warp, self.boundaries, self.slack)

    def locate(self, rows: Rows) -> Rows:
        """The rows with whatever the other methods share."""
        return self.kernel.locate(with_known(rows, self.errors[0].boundaries) if self.errors else rows)

    def _takes(self, first: Segment, second: Segment) -> bool:
        """Whether any slopes across columns can stay together."""
        sets = {across(first.wrt), across(second.wrt)} - {()}
        return not sets or (len(sets) == 1 and not self.errors and bool(self.kernel.factor_across(*sets)))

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

    @cached_property
    def projects(self) -> bool:
        """Whether the mean needs values at the points' projections. One number on every boundary needs none."""
        flat = isinstance(self.trend.known, Tensor)
        return self.boundaries is not None and not (flat and self.boundaries.layout.level is not None)

    def gaps(self, segment: Segment) -> Tensor:
        """The trend less the boundaries' values, at the points and their projections: `... x n x (1 + J) x 1`."""
        x, wrt, known, *_ = segment
        if wrt and across(wrt) and not isinstance(self.trend.known, Tensor):
            return torch.stack([self.gaps(own) for own in expanded([segment])])[:, None]
        if wrt and across(wrt):
            return -at_projections(segment, self.boundaries, self.transform)(wrt)[..., None] if self.projects else x[:0]
        if not self.projects:
            return self.trend.mean(x, wrt)[..., None]
        if self.transform is None:
            known = self.boundaries.jet(x, known)(wrt)
        else:  # The weights carry the derivatives in a projection's fixed columns, and its values the others.
            jet = at_projections(segment, self.boundaries, self.transform)
            known = jet(wrt)
            if not set(wrt).isdisjoint(self.boundaries.fixed_columns):
                rests = [tuple(c for c in wrt if c not in p.fixed) for p in self.boundaries.layout.projections]
                known = torch.stack([jet(rest)[..., j] for j, rest in enumerate(rests)], -1)
        if isinstance(self.trend.known, Tensor):
            level = self.trend.known[..., None, None] if self.trend.known.ndim else self.trend.known
            return (level * self.boundaries.of_one(wrt) - known).unsqueeze(-1)
        return self.boundaries.evaluate(self.trend.mean, x, wrt) - known[..., None]

    def mean_and_basis(self, rows: Rows, gaps: Sequence[Tensor] | None) -> tuple[Any, Tensor]:
        """At located rows: (I - P) of the trend plus P of the boundaries' values, and (I - P) of the trend's basis."""
        means, bases, boundaries = [], [], self.boundaries
        for number, segment in enumerate(rows):
            weights, x, wrt = self.kernel.weights(segment), segment.points, segment.wrt
            if wrt and across(wrt):
                means += [] if gaps is None else [self._mean_across(segment, weights, gaps[number])]
                bases.append(self._basis_across(segment, weights))
                continue
            one_number = boundaries is not None and not self.projects
            needs_one = one_number or self.trend.degree >= 0
            basis = remainder_of_one(weights, self.kernel.groups, segment)[..., None] if needs_one else x[..., :0]
            if gaps is not None and one_number:
                level = x.new_tensor([boundaries.layout.level])
                level = level if self.transform is None else self.transform.forward(level)(0)
                means.append((not wrt) * level + (self.trend.known[..., None] - level) * basis[..., 0])
            elif gaps is not None:
                means.append(remainder(weights, gaps[number]).squeeze(-1))
            if self.trend.degree == 1:
                basis = join([basis, self.conditioned(self.trend.slopes, segment, weights)], -1)
            bases.append(basis if self.trend.degree >= 0 else x[..., :0])
        return join(means, -1, 1) if means else None, join(bases, -2)

    def _mean_across(self, segment: Segment, weights: list[Tensor], gaps: Tensor) -> Tensor:
        if not gaps.numel():
            return gaps.new_zeros(segment.size)
        return by_row(remainder(weights, gaps if self.boundaries else gaps[..., None, :])[..., 0])

    def _basis_across(self, segment: Segment, weights: list[Tensor]) -> Tensor:
        constant = segment.points.new_zeros(segment.size, int(self.trend.degree >= 0))
        if self.trend.degree < 1:
            return constant
        one, box = remainder_of_one(weights, self.kernel.groups, Segment(segment.points)), self.trend.box
        slopes = (1 / (box[1] - box[0])).diag()[list(across(segment.wrt)), None]
        return join([constant, self.trend.tilt * (slopes * one[..., None, :, None]).flatten(-3, -2)], -1)

    def conditioned(self, function: Any, segment: Segment, weights: list[Tensor] | None = None) -> Tensor:
        """(I - P) of a function with `... x n x k` values, at a located segment."""
        if self.boundaries is None:
            return function(segment.points, segment.wrt)
        self.boundaries.layout.require_within_limit(constant_trend=False)
        projected = self.boundaries.evaluate(function, segment.points, segment.wrt)
        return remainder(weights or self.kernel.weights(segment), projected)

    def variance(self, rows: Rows) -> Tensor:
        """At located rows."""
        variance = self.joined(rows, rows, None, diag=True).relu() + VARIANCE_FLOOR
        return variance if self.scale is None else variance * self.scale[..., None]

    def at(self, rows: Rows, mean: bool = True) -> Moments:
        rows = self.locate(rows)
        means, basis = self.mean_and_basis(rows, [*map(self.gaps, rows)] if mean else None)
        return Moments(rows, means, variance := self.variance(rows), variance, basis)

    def covariance(self, first: Moments, second: Moments) -> Tensor:
        return self.joined(first.rows, second.rows, self.scale)

    def round_off(self, rows: Rows) -> Tensor | float:
        return self.kernel.round_off(rows if all(self._takes(own, own) for own in rows) else expanded(rows))

    def magnitude(self, moments: Moments) -> Tensor:
        return moments.variance + self.round_off(moments.rows) * (1 if self.scale is None else self.scale[..., None])

    def deviations(self, shape: torch.Size) -> Paths:
        """Sample paths, less the mean."""
        fourier = FourierFeatures(self.factors, self.warp, FEATURES, seed=int(torch.randint(2**31, ())))
        weights = torch.randn(*shape, FEATURES, dtype=torch.float64, device=fourier.frequencies.device)
        errors = [error.paths(shape) for error in self.errors]

        def contracted(x: Tensor, wrt: Wrt) -> Tensor:
            """The paths are far fewer than the features, so they are what is conditioned."""
            return torch.cat([fourier(block, wrt) @ weights.view(-1, FEATURES).T for block in x.split(256)])

        def evaluate(rows: Rows) -> Tensor:
            rows = self.locate(expanded(rows))
            if fourier.frequencies.ndim == 2 and all(segment.points.ndim == 2 for segment in rows):
                drawn = join([self.conditioned(contracted, segment) for segment in rows], -2).T.reshape(*shape, -1)
            else:
                features = join([self.conditioned(fourier, segment) for segment in rows], -2)
                drawn = torch.einsum("...mf,...f->...m", features, weights)
            drawn = sum((draw(rows) for draw in errors), drawn)
            return drawn if self.scale is None else drawn * self.scale.sqrt()[..., None]

        return evaluate

    def paths(self, shape: torch.Size) -> Paths:
        draw = self.deviations(shape)
        return lambda rows: self.mean_and_basis(self.locate(rows), [*map(self.gaps, rows)])[0] + draw(rows)
