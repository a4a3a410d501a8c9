"""How the runs' noise varies over the inputs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from gpytorch_kb.data.observations import Observations
from gpytorch_kb.data.scales import Scales
from gpytorch_kb.kernels.distances import exponent
from gpytorch_kb.members.part import Part

SHIFTS = 0.1, 0.01
"""Of the logarithms from each end of an input. Noise often falls as a power of a population, or of a volatility."""
WAVES = 2, 3, 4, 5, 6
"""The half periods of the cosines across an input."""
MONOTONE = 1 + 2 * len(SHIFTS)
"""The shapes that come before the cosines."""
BUMP_LENGTH = 0.3
"""Over the box's diagonal."""
BLOCK = 4096


@dataclass(frozen=True, eq=False)
class Loudness(Part):
    """A factor on the variance of the runs' noise. Its mean over the box is 1."""

    slot = "loudness"

    def at(self, points: Tensor) -> Tensor:
        """For further runs at `m x d` points."""
        return points.new_ones(len(points))

    def added_to(self, growth: Tensor) -> Tensor:
        """To the growth of the member's amplitude along each input."""
        return growth

    def of(self, rows: Observations, scales: Scales) -> Tensor:
        return self.at(rows.points)


@dataclass(frozen=True, eq=False)
class SmoothLoudness(Loudness, saved_as="loudness"):
    """Its logarithm is a sum of shapes in each input alone, and of bumps in them all. Outside the box it is level."""

    ends: Tensor
    """The box's lower corner, then its upper one."""
    logged: Tensor
    """1 for each log input."""
    centres: Tensor
    """Of the bumps, in the unit cube, one after another."""
    by_input: Tensor
    """The coefficients of the first shape in each input, then of the second, and so on."""
    bumps: Tensor
    level: Tensor
    span: Tensor
    """The least and the most that the logarithm may be, since the shapes are steep in the corners."""
    growth: Tensor
    """As for `Growth`. Where the runs vary more their mean does too, and it lies further from a deterministic limit."""

    def added_to(self, growth: Tensor) -> Tensor:
        return growth + self.growth

    def _to_unit(self, points: Tensor) -> Tensor:
        ends = self.ends.view(2, -1)
        is_logged = self.logged > 0
        table = torch.cat([ends, points.clamp(*ends)])
        table = table.where(is_logged, 1.0).log().where(is_logged, table)
        return (table[2:] - table[0]) / (table[1] - table[0])

    def basis(self, points: Tensor) -> Tensor:
        """`m x p`: the terms of `by_input`, `bumps` and `level`."""
        unit = self._to_unit(points)
        dim = points.shape[1]
        logs = [(distance + shift).log() for shift in SHIFTS for distance in (unit, 1 - unit)]
        shapes = [unit, *logs, *((torch.pi * count * unit).cos() for count in WAVES)]
        length = BUMP_LENGTH * dim**0.5
        bumps = exponent(unit / length, self.centres.view(-1, dim) / length, False).exp()
        return torch.cat([*shapes[: len(self.by_input) // dim], bumps, torch.ones_like(unit[:, :1])], 1)

    def with_coefficients(self, coefficients: Tensor) -> Self:
        by_input, bumps, level = coefficients.split([len(self.by_input), len(self.bumps), 1])
        return self.with_numbers({"by_input": by_input, "bumps": bumps, "level": level})

    def at(self, points: Tensor) -> Tensor:
        coefficients = torch.cat([self.by_input, self.bumps, self.level])
        return torch.cat([self.basis(block) @ coefficients for block in points.split(BLOCK)]).clamp(*self.span).exp()

    def batch_key(self, data: object) -> Hashable:
        """A batch has one for all its members."""
        return (*self.by_input.tolist(), *self.bumps.tolist())

    def stacked(self, parts: Sequence[Part]) -> Self:
        return self
