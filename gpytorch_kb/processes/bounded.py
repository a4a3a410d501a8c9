"""A process that is held within the values that the simulator can give."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from gpytorch_kb.kernels.rows import Rows, Segment, join
from gpytorch_kb.lazy import lazy
from gpytorch_kb.processes.probabilities import Probabilities
from gpytorch_kb.processes.process import Paths, Process, Shifted


@dataclass(frozen=True)
class Bounded(Process):
    """Whatever would lie beyond a bound lies on it. The covariance is left as it is. Its tensors are `k x 1`, or 1."""

    free: Process
    lower: Tensor
    upper: Tensor
    round_off: Tensor
    """A value that is out by less is on the bound, and keeps its slopes."""

    def at(self, rows: Rows) -> BoundedMoments:
        return BoundedMoments(self, rows)

    def is_inside(self, values: Tensor) -> Tensor:
        return (values >= self.lower - self.round_off) & (values <= self.upper + self.round_off)

    def held(self, values: Tensor) -> Tensor:
        clamped = values.detach().clamp(self.lower, self.upper)
        return clamped + self.is_inside(values) * (values - values.detach()) if values.requires_grad else clamped

    def deviations(self, shape: torch.Size) -> Paths:
        return self.free.deviations(shape)

    def paths(self, shape: torch.Size) -> Paths:
        """Of values alone."""
        draw = self.free.paths(shape)
        return lambda rows: self.held(draw(rows))


class BoundedMoments(Shifted):
    def __init__(self, process: Bounded, rows: Rows) -> None:
        super().__init__(process.free.at(rows))
        self.process = process
        self.rows = rows

    def _of_segment(self, segment: Segment, mean: Tensor) -> Tensor:
        if not segment.wrt:
            return self.process.held(mean)
        is_inside = self.process.is_inside(self.process.free.at([Segment(segment.points)]).mean)
        return mean * is_inside.tile(segment.size // max(1, is_inside.shape[-1]))

    @lazy
    def mean(self) -> Tensor:
        means = self.own.mean.split([segment.size for segment in self.rows], -1)
        return join([self._of_segment(*pair) for pair in zip(self.rows, means, strict=True)], -1, 1)

    def at_deviations(self, deviations: Tensor) -> Tensor:
        return self.process.held(self.own.at_deviations(deviations))

    def quantile(self, chances: Probabilities) -> Tensor:
        return self.process.held(self.own.quantile(chances))
