"""Processes are in the simulator's units. A model's modules see scaled ones, and convert."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpytorch_kb.boundaries.projected import BoundarySet
from gpytorch_kb.inputs import Wrt
from gpytorch_kb.kernels.rows import Rows, Segment, broadcast, join
from gpytorch_kb.processes.prior import Prior
from gpytorch_kb.processes.process import Moments, Process

ROUND_OFF = 1e-14
"""Of the largest variance. Below it, the diagonal of a covariance may be negative."""
PAIRED_ROWS = 256
"""Covariances of points, pair by pair, are the diagonals of blocks of this size."""


class Units(NamedTuple):
    """How data were scaled by hand: raw x = x_offset + x_scale * x, and raw y = y_offset + y_scale * y.

    The x entries are numbers or have one value per column.

    Example:
        >>> units = Units(x_offset=[0.0, 100.0], x_scale=[2.0, 50.0], y_offset=10.0, y_scale=3.0)
    """

    x_offset: Any = 0.0
    x_scale: Any = 1.0
    y_offset: Any = 0.0
    y_scale: Any = 1.0

    def after(self, first: Units) -> Units:
        """The map that applies `first`, which holds tensors, and then this one."""
        x_offset, x_scale, y_offset, y_scale = (torch.as_tensor(p, dtype=torch.float64).to(first[0]) for p in self)
        return Units(
            x_offset + x_scale * first[0], x_scale * first[1], y_offset + y_scale * first[2], y_scale * first[3]
        )

    def to_raw(self, x: Tensor) -> Tensor:
        return self.x_offset + self.x_scale * x

    def from_raw(self, raw: Tensor) -> Tensor:
        return (raw - self.x_offset.to(raw)) / self.x_scale.to(raw)

    def chain(self, wrt: Wrt) -> Tensor:
        """The `... x 1` factor from a derivative in raw inputs to one in scaled inputs."""
        return self.x_scale[..., list(wrt)].prod(-1)


class InModelUnits(NamedTuple):
    """A process as a model's modules give it. Its inputs and mean are raw, and its variances are the model's."""

    process: Process
    units: Units | None = None
    boundaries: BoundarySet | None = None

    def _raw_points(self, x: Tensor) -> Tensor:
        raw = x.double() if self.units is None else self.units.to_raw(x)
        if self.boundaries is None or (self.units is None and x.dtype != torch.float32):
            return raw
        for places in self.boundaries.places:  # Rounding must not take a point off its boundary.
            there = x == (places.to(x) if self.units is None else self.units.from_raw(places.to(x)))
            raw = raw + (places - raw.detach()).where(there, 0.0) if there.any() else raw
        return raw

    def raw(self, rows: Rows) -> Rows:
        raw = {points: self._raw_points(points) for points in {segment.points for segment in rows}}
        return [Segment(raw[segment.points], segment.wrt) for segment in rows]

    def at(self, rows: Rows) -> Moments:
        return self.process.at(self.raw(rows))

    def _chain(self, rows: Rows) -> Tensor | None:
        """The `... x m` factors from raw derivatives to the model's, if there are any."""
        if self.units is None or not any(segment.wrt for segment in rows):
            return None
        return join([self.units.chain(s.wrt) * s.points.new_ones(s.points.shape[-2]) for s in rows], -1, 1)

    def mean(self, moments: Moments) -> Tensor:
        mean = moments.mean
        units = self.units
        if units is None:
            return mean
        if (chain := self._chain(moments.rows)) is None:
            return (mean - units.y_offset) / units.y_scale
        is_value = torch.cat([mean.new_full(s.points.shape[-2:-1], not s.wrt) for s in moments.rows])
        return (mean * chain - units.y_offset * is_value) / units.y_scale

    def variance(self, moments: Moments) -> Tensor:
        chain = self._chain(moments.rows)
        return moments.variance if chain is None else moments.variance * chain.square()

    def covariance(self, first: Moments, second: Moments, same: bool = False) -> Tensor:
        """`same` says that both sides hold the same rows, so that the diagonal must hold their variances."""
        covariance = first.covariance(second)
        if same and covariance.numel():
            diagonal = covariance.diagonal(dim1=-2, dim2=-1)
            if not isinstance(self.process, Prior) or diagonal.amin() <= ROUND_OFF * diagonal.amax():
                variance = first.variance.detach() + (diagonal - diagonal.detach())
                covariance = covariance.diagonal_scatter(variance, dim1=-2, dim2=-1)
        if (chain := self._chain(first.rows)) is not None:
            covariance = covariance * chain[..., None]
        chain = self._chain(second.rows)
        return covariance if chain is None else covariance * chain[..., None, :]

    def between(self, x1: Tensor, x2: Tensor, diag: bool, batch_shape: torch.Size) -> Tensor:
        """What a kernel's `forward` gives for two sets of points, in float64."""
        same = x1 is x2 or (x1.shape == x2.shape and torch.equal(x1, x2))
        is_shared = x1 is x2 or (same and not (x1.requires_grad or x2.requires_grad))
        if diag and not is_shared:
            pairs = zip(x1.split(PAIRED_ROWS, -2), x2.split(PAIRED_ROWS, -2), strict=True)
            return torch.cat([self.between(*pair, False, batch_shape).diagonal(dim1=-2, dim2=-1) for pair in pairs], -1)
        first = self.at([Segment(x1)])
        if diag:
            return with_batch(self.variance(first), batch_shape, 1)
        return with_batch(self.covariance(first, first if is_shared else self.at([Segment(x2)]), same), batch_shape, 2)


def with_batch(values: Tensor, batch_shape: torch.Size, event_dims: int) -> Tensor:
    if not batch_shape:
        return values
    return values.expand(*broadcast(batch_shape, values.shape[:-event_dims]), *values.shape[-event_dims:])
