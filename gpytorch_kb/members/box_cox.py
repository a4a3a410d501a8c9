"""Powers and the logarithm, for an output of one sign."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from gpytorch_kb.data.observations import Observations
from gpytorch_kb.jets import Derivatives
from gpytorch_kb.kernels.rows import join
from gpytorch_kb.lazy import lazy
from gpytorch_kb.members.part import Part, Range, Ranges
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.members.transform import OutputTransform
from gpytorch_kb.processes.process import Moments

if TYPE_CHECKING:
    from gpytorch_kb.members.member import Member

POWER, FIRST_POWER = Range(limits=(-1, 2), stride=0.3), 0.5
LEAST_HEADROOM, MOST_HEADROOM = 3.0, 1e3
TRUSTED_ERROR = 0.05
"""The curve is followed upwards while the relative error that it would give stays below this."""
LOG_DEPTH = 3.0
"""A boundary is in effect zero if it lies this far below every run in the logarithm, and by half their range too."""


@dataclass(frozen=True, eq=False)
class BoxCox(OutputTransform, saved_as="box_cox"):
    """T(y) = m ((y / m)^power - 1) / power, which is m log(y / m) at a power of 0. Its slope at m is 1.

    Far from the values seen it continues in straight lines, so it and its inverse are defined everywhere.
    """

    power: Tensor
    anchors: Tensor
    """The smallest, typical (m) and largest of the values seen. All have one sign."""
    headroom: Tensor
    """The multiple of the largest at which it straightens."""

    @classmethod
    def starting_at(cls, power: float, problem: Problem) -> Self | None:
        if not problem.is_transformable:
            return None
        anchors = _anchors(problem, problem.data.observations, problem.data.samples.levels)
        if anchors.isnan().any():
            return None
        return cls(anchors.new_tensor([power]), anchors, anchors.new_tensor([MOST_HEADROOM]))

    @classmethod
    def start(cls, problem: Problem, member: Member) -> Part | None:
        return cls.starting_at(FIRST_POWER, problem) if problem.may_map and member.transform is None else None

    def ranges(self, problem: Problem) -> Ranges:
        return {"power": POWER} if problem.learnt.shape else {}

    def neutral(self) -> Self:
        return replace(self, power=torch.ones_like(self.power))

    def describe(self, problem: Problem) -> str:
        power = self.power.item()
        return "log output" if abs(power) < 0.05 else f"output to the power {power:.2f}"

    @lazy
    def origin(self) -> Tensor:  # type: ignore[override]
        return self.anchors[..., 1:2]

    @lazy
    def _power(self) -> Tensor:
        return self.power.where(self.power.abs() > 1e-9, 1e-9)

    @lazy
    def _curved_span(self) -> tuple[Tensor, Tensor]:
        """Of y / m. A power below 1 only flattens as y falls, so it can be followed almost to zero."""
        least, _, most = (self.anchors / self.origin).split(1, -1)
        return torch.where(self.power < 1, 1e-30 * least, least / LEAST_HEADROOM), self.headroom * most

    def _derivatives(
        self, value: Tensor, log: Tensor, is_curved: Tensor, first: Tensor, step: Tensor | float
    ) -> Derivatives:
        """For a function whose slope is (y / m)^first. Each further derivative adds `step` to that power."""

        def derivative(order: int) -> Tensor:
            if order < 2:
                return (first * log).exp() if order else value
            factor = math.prod((first + k * step) / self.origin for k in range(order - 1))
            return is_curved * factor * ((first + (order - 1) * step) * log).exp()

        return derivative

    def forward(self, y: Tensor) -> Derivatives:
        ratio = y / self.origin
        power = self._power
        is_curved = ratio.detach().clamp(*self._curved_span) == ratio
        curved = ratio if is_curved.all() else ratio.clamp(*self._curved_span)
        log = curved.log()
        value = (power * log).expm1() / power
        if curved is not ratio:
            value = value + ((power - 1) * log).exp() * (ratio - curved)
        return self._derivatives(self.origin * value, log, is_curved, power - 1, -1.0)

    def inverse(self, z: Tensor) -> Derivatives:
        ratio = z / self.origin
        power = self._power
        log = (power * ratio).log1p() / power
        value = log.exp()
        is_curved = value.detach().clamp(*self._curved_span) == value
        if not is_curved.all():
            lowest, highest = ((power * end.log()).expm1() / power for end in self._curved_span)
            curved = ratio.clamp(lowest, highest)
            log = (power * curved).clamp_min(-1 + 1e-15).log1p() / power
            is_curved = ratio == curved
            value = log.exp() + ((1 - power) * log).exp() * (ratio - curved)
        return self._derivatives(self.origin * value, log, is_curved, 1 - power, -power)

    def suits(self, values: Tensor) -> Tensor:
        return (values * self.origin.sign() > 0).all(-1) | (self.power[..., 0] == 1)

    def for_outputs(self, problem: Problem, rows: Observations) -> tuple[Self, Tensor]:
        anchors = _anchors(problem, rows, rows.level[..., :0])
        sizes = rows.level.abs().mean(-1, keepdim=True)
        own = replace(self, anchors=anchors.where(~anchors.isnan(), sizes.where(sizes > 0, 1.0)))
        own = replace(own, headroom=torch.full_like(self.power, MOST_HEADROOM))
        return own, ~anchors[..., 0].isnan() | (self.power[..., 0] == 1)

    def calibrated(self, at_probes: Moments, factor: Tensor | float) -> Self:
        """A small latent error must not become a huge prediction, nor a curve that is well known be straightened.

        The relative error of y goes as y^-power. It is measured where the prediction is largest.
        """
        size, top = at_probes.mean.abs().max(-1, keepdim=True)
        error = (
            torch.as_tensor(factor)[..., None] * at_probes.variance.expand_as(at_probes.mean).gather(-1, top)
        ).sqrt()
        trusted = size * (TRUSTED_ERROR * size / error) ** (-1 / self.power.clamp_max(-1e-3))
        headroom = (trusted / self.anchors[..., 2:].abs()).nan_to_num(0.0).clamp(LEAST_HEADROOM, MOST_HEADROOM)
        return replace(self, headroom=headroom)


class Log(BoxCox, saved_as="log"):
    @classmethod
    def start(cls, problem: Problem, member: Member) -> Part | None:
        return cls.starting_at(0.0, problem) if problem.may_map else None

    def ranges(self, problem: Problem) -> Ranges:
        return {}


def _anchors(problem: Problem, rows: Observations, others: Tensor) -> Tensor:
    """`... x 3`, or NaN for an output that has no one sign. `others` are any further values of it."""
    known, edges = problem.known_values(rows)
    seen = join([rows.level, known.flatten(-2), others], -1, 1)
    logs = rows.level.abs().log()
    sign = seen[..., :1].sign()
    suits = (seen * sign > 0).all(-1) & (edges * sign >= -1e-12 * rows.level[..., :1].abs()).all(-1)
    if not problem.options.log_output:  # Beside a boundary that is in effect zero, a logarithm would plunge unseen.
        least, most = logs.aminmax(dim=-1, keepdim=True)
        suits &= (least - known.abs().amax(-2).log() <= ((most - least) / 2).clamp_min(LOG_DEPTH)).all(-1)
    anchors = torch.stack([seen.abs().amin(-1), logs.mean(-1).exp(), seen.abs().amax(-1)], -1)
    return (sign * anchors).where(suits[..., None], torch.nan)
