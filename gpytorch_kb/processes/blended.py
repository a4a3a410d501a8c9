"""Outputs whose means are moved part of the way to those that a process of their principal components gives."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from gpytorch_kb.kernels.rows import Rows, Segment
from gpytorch_kb.lazy import lazy
from gpytorch_kb.processes.probabilities import Probabilities
from gpytorch_kb.processes.process import Paths, Process, Shifted


@dataclass(frozen=True)
class Blended(Process):
    """The covariance stays that of `own`. The blend is chosen to lower the error, so that still covers it."""

    own: Process
    components: Process
    """A batch of `r`."""
    loadings: Tensor
    """`k x r`, or `r` for one output that has no dimension."""
    shares: Tensor
    """`k x 1`, or 1."""

    def at(self, rows: Rows) -> BlendedMoments:
        return BlendedMoments(self, rows)

    def deviations(self, shape: torch.Size) -> Paths:
        return self.own.deviations(shape)

    def paths(self, shape: torch.Size) -> Paths:
        draw = self.own.paths(shape)
        return lambda rows: draw(rows) + self.at(rows).shift


class BlendedMoments(Shifted):
    def __init__(self, process: Blended, rows: Rows) -> None:
        super().__init__(process.own.at(rows))
        self.process = process
        self.rows = rows

    def _for_components(self) -> Rows:
        """Points that have a batch shape need a dimension for the components, unless they have one for the outputs."""
        if self.process.loadings.ndim > 1:
            return self.rows
        return [Segment(own.points.unsqueeze(-3), own.wrt) if own.points.ndim > 2 else own for own in self.rows]

    @lazy
    def shift(self) -> Tensor:
        rival = self.process.loadings @ self.process.components.at(self._for_components()).mean
        return self.process.shares * (rival - self.own.mean)

    @lazy
    def mean(self) -> Tensor:
        return self.own.mean + self.shift

    def at_deviations(self, deviations: Tensor) -> Tensor:
        return self.own.at_deviations(deviations) + self.shift

    def quantile(self, chances: Probabilities) -> Tensor:
        return self.own.quantile(chances) + self.shift
