"""What any map of the output must provide. A member with one emulates T(simulator)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gpytorch_kb.data.observations import Observations
from gpytorch_kb.jets import Derivatives, derivatives_of
from gpytorch_kb.members.part import Part
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.processes.process import Moments


@dataclass(frozen=True, eq=False)
class OutputTransform(Part):
    """T increases, and has a slope of about 1 at a typical value, so that variances keep their units.

    A new one needs `start`, `neutral`, `origin`, `transformed`, `restored` and `for_outputs`. Its `... x 1` numbers
    broadcast against the `... x n` values.
    """

    slot = "transform"

    @property
    def origin(self) -> Tensor:
        """`... x 1`: the value at which T is zero."""
        raise NotImplementedError

    def transformed(self, y: Tensor) -> Tensor:
        raise NotImplementedError

    def restored(self, z: Tensor) -> Tensor:
        """The inverse of T, for any real z."""
        raise NotImplementedError

    def forward(self, y: Tensor) -> Derivatives:
        """T's derivatives. Closed forms are quicker, but autograd will do."""
        return derivatives_of(self.transformed, y.expand(torch.broadcast_shapes(y.shape, self.origin.shape)))

    def inverse(self, z: Tensor) -> Derivatives:
        return derivatives_of(self.restored, z.expand(torch.broadcast_shapes(z.shape, self.origin.shape)))

    def suits(self, values: Tensor) -> Tensor:
        """`...` flags: whether it can stand for a simulator that gave these `... x N` values."""
        return self.forward(values)(0).isfinite().all(-1)

    def for_outputs(self, problem: Problem, rows: Observations) -> tuple[Self, Tensor | bool]:
        """With its constants set for each of `k` other outputs, and which of them it suits. `rows` is `k x 1 x N`.

        Its present numbers may come from any output. Those in an output's units need that unit as a field too.
        """
        raise NotImplementedError

    def neutral(self) -> Self:
        """With numbers at which T is a straight line of slope 1."""
        raise NotImplementedError

    def calibrated(self, at_probes: Moments, factor: Tensor | float) -> Self:
        """After the fit, given the simulator's moments over the box, whose variances are to be times `factor`."""
        return self
