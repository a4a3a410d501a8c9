"""A logit between two levels that lie beyond the values seen, for an output that saturates."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from gpytorch_kb.data.observations import Observations
from gpytorch_kb.jets import Derivatives, compose
from gpytorch_kb.kernels.rows import join
from gpytorch_kb.lazy import lazy
from gpytorch_kb.members.part import Part, Range, Ranges
from gpytorch_kb.members.priors import Exponential
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.members.transform import OutputTransform

if TYPE_CHECKING:
    from gpytorch_kb.members.member import Member

TIGHTNESS, FIRST_TIGHTNESS = Range(limits=(-4, 12), stride=2.0, prior=Exponential(rate=0.5)), 20.0
LEAST_TIGHTNESS = 1e-12
MOST_STATED_TIGHTNESS = 1e11
"""Nearer to a bound than this, a value has too few digits left."""
NEAREST = 1e-3
"""The curve is followed until this share of the gap to a level is left. Then it continues in a straight line."""


@dataclass(frozen=True, eq=False)
class Logit(OutputTransform, saved_as="logit"):
    """T(y) = (log(1 + p u) - log(1 - q u)) / (p + q), for u = y - m. Its levels are m - 1 / p and m + 1 / q.

    A level that is far away has no effect, so this is also the logarithm of the distance from either one.
    """

    ends: Tensor
    """The least and the largest of the values seen. m lies midway."""
    tightness: Tensor
    """Their range, over the gap from each to its level."""
    is_stated: Tensor
    """For each level, 1 if it is that of the `output_bounds`, or 0 if it is learnt."""

    @classmethod
    def start(cls, problem: Problem, member: Member) -> Part | None:
        """Noise would carry runs past a level."""
        if not problem.may_map or member.transform or member.run_noise or problem.has_stated_noise:
            return None
        ends = _ends(problem, problem.data.observations, problem.data.samples.levels)
        return cls(ends, torch.full_like(ends, FIRST_TIGHTNESS), torch.zeros_like(ends)) if ends[0] < ends[1] else None

    def ranges(self, problem: Problem) -> Ranges:
        learnt = TIGHTNESS._replace(unit=torch.ones_like(self.tightness), moves=self.is_stated == 0)
        return {"tightness": learnt} if problem.learnt.shape else {}

    @property
    def choices(self) -> float:
        return int((self.is_stated == 0).sum())

    def neutral(self) -> Self:
        return replace(self, tightness=torch.zeros_like(self.tightness), is_stated=torch.zeros_like(self.is_stated))

    def describe(self, problem: Problem) -> str:
        return "saturating output"

    @lazy
    def origin(self) -> Tensor:  # type: ignore[override]
        return self.ends.mean(-1, keepdim=True)

    @lazy
    def _gaps(self) -> Tensor:
        return (self.tightness + LEAST_TIGHTNESS).reciprocal()

    @lazy
    def _rates(self) -> tuple[Tensor, Tensor, Tensor]:
        """p, q and their sum."""
        p, q = (self.ends.diff() * (0.5 + self._gaps)).reciprocal().split(1, -1)
        return p, q, p + q

    @lazy
    def _curved_span(self) -> tuple[Tensor, Tensor]:
        """Of u."""
        below, above = (self.ends.diff() * (0.5 + (1 - NEAREST) * self._gaps)).split(1, -1)
        return -below, above

    @lazy
    def _latent_span(self) -> tuple[Tensor, ...]:
        return tuple(self._curve(end) for end in self._curved_span)

    def _curve(self, u: Tensor) -> Tensor:
        p, q, both = self._rates
        return ((p * u).log1p() - (-q * u).log1p()) / both

    def _flatness(self, u: Tensor) -> Tensor:
        """One over T's slope."""
        p, q, _ = self._rates
        return (1 + p * u) * (1 - q * u)

    def forward(self, y: Tensor) -> Derivatives:
        p, q, both = self._rates
        u = y - self.origin
        curved, is_curved = _clamped(u, self._curved_span)

        def derivative(order: int) -> Tensor:
            if order == 0:
                return self._curve(u) if curved is u else self._curve(curved) + (u - curved) / self._flatness(curved)
            if order == 1:
                return self._flatness(curved).reciprocal()
            poles = (q / (1 - q * curved)) ** order - (-p / (1 + p * curved)) ** order
            return is_curved * math.factorial(order - 1) * poles / both

        return derivative

    def inverse(self, z: Tensor) -> Derivatives:
        p, q, both = self._rates
        curved, is_curved = _clamped(z, self._latent_span)
        grown = (both * curved).expm1()
        u = grown / torch.addcmul(both, q, grown)

        def flatness(order: int) -> Tensor:
            if order == 0:
                return self._flatness(u)
            return is_curved * (p - q - 2 * p * q * u if order == 1 else -2 * p * q * (order == 2))

        def derivative(order: int) -> Tensor:
            if order == 0:
                return self.origin + (u if curved is z else u + (z - curved) * flatness(0))
            return compose(flatness, lambda wrt: derivative(len(wrt)))((0,) * (order - 1))

        return derivative

    def suits(self, values: Tensor) -> Tensor:
        return _clamped(values - self.origin, self._curved_span)[1].all(-1)

    def for_outputs(self, problem: Problem, rows: Observations) -> tuple[Self, Tensor]:
        ends = _ends(problem, rows, rows.level[..., :0])
        varies = ends.diff() > 0
        widened = ends + (1 + ends.abs()) * ends.new_tensor([-1, 1])
        is_neutral = (self.tightness == 0).all(-1)  # It stands in for no map at all, which suits a constant too.
        return replace(self, ends=ends.where(varies, widened)).at_stated_levels(problem), varies[..., 0] | is_neutral

    def at_stated_levels(self, problem: Problem) -> Self:
        """Unless there is no such bound, or the values reach it."""
        tightness = self.ends.diff() / (self.ends.new_tensor(problem.options.output_bounds) - self.ends).abs()
        is_stated = (self.is_stated > 0) & (tightness > 0) & (tightness < MOST_STATED_TIGHTNESS)
        return replace(self, tightness=tightness.where(is_stated, self.tightness), is_stated=is_stated.to(tightness))


class BoundedLogit(Logit, saved_as="bounded_logit"):
    """Its levels are the `output_bounds`. One that is missing, or that the values reach, is learnt as usual."""

    is_essential = True

    @classmethod
    def start(cls, problem: Problem, member: Member) -> Part | None:
        if not isinstance(free := super().start(problem, member), Logit):
            return None
        bounded = replace(free, is_stated=torch.ones_like(free.is_stated)).at_stated_levels(problem)
        return bounded if bounded.is_stated.any() else None

    def describe(self, problem: Problem) -> str:
        return "logit of the bounded output"


def _clamped(values: Tensor, span: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    """The same tensor if none lies outside, and flags for those inside."""
    lowest, highest = span
    is_inside = (values >= lowest) & (values <= highest)
    return values if is_inside.all() else values.clamp(lowest, highest), is_inside


def _ends(problem: Problem, rows: Observations, others: Tensor) -> Tensor:
    """`... x 2`. `others` are any further values of the output."""
    known, edges = problem.known_values(rows)
    seen = join([rows.level, known.flatten(-2), edges, others], -1, 1)
    return torch.stack(seen.aminmax(dim=-1), -1)
