"""Noise whose variance is learnt. Each kind is of its own rows."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

import torch
from torch import Tensor

from gpytorch_kb import tuning
from gpytorch_kb.data.observations import RESOLUTION, Observations
from gpytorch_kb.data.scales import Scales
from gpytorch_kb.members.options import FitOptions
from gpytorch_kb.members.part import Part, Range, Ranges
from gpytorch_kb.members.priors import Tent
from gpytorch_kb.members.problem import Problem

if TYPE_CHECKING:
    from gpytorch_kb.members.member import Member


@dataclass(frozen=True, eq=False)
class Noise(Part):
    variance: Tensor

    saved_as_logarithms = ("variance",)
    search: ClassVar[Range]
    first: ClassVar[float]
    """The logarithm of its starting variance, over the output's."""

    @classmethod
    def start(cls, problem: Problem, member: Member | None = None) -> Noise:
        return cls(math.exp(cls.first) * problem.variance)

    @classmethod
    def is_doubted(cls, options: FitOptions) -> bool:
        """Whether its rows are exact only until they show it."""
        raise NotImplementedError

    @classmethod
    def is_learnt(cls, options: FitOptions) -> bool:
        return cls.is_doubted(options)

    @classmethod
    def affects(cls, rows: Observations) -> Tensor:
        """`N` flags."""
        raise NotImplementedError

    def of(self, rows: Observations, scales: Scales) -> Tensor:
        """The `... x N` variances that it adds, in raw units."""
        return self.variance * self.affects(rows)

    def ranges(self, problem: Problem) -> Ranges:
        return {"variance": self.search._replace(unit=problem.variance)} if self.is_learnt(problem.options) else {}

    def rescaled(self, ratio: Tensor | float) -> Self:
        return replace(self, variance=ratio * self.variance)


class RunNoise(Noise, saved_as="noise"):
    """In the values of the runs that have no stated variance. With a `Loudness`, this is its mean over the box."""

    slot = "run_noise"
    search, first = Range(limits=(-30, 2), stride=3.0), -6.0

    @classmethod
    def start(cls, problem: Problem, member: Member | None = None) -> Noise:
        rows = problem.data.observations
        return cls((rows.scatter.sum() / rows.repeats.sum())[None]) if rows.scatter.any() else super().start(problem)

    @classmethod
    def is_doubted(cls, options: FitOptions) -> bool:
        return options.doubted.values

    @classmethod
    def is_learnt(cls, options: FitOptions) -> bool:
        return options.learnt.noise or options.doubted.values

    @classmethod
    def affects(cls, rows: Observations) -> Tensor:
        return rows.run_values

    def of(self, rows: Observations, scales: Scales) -> Tensor:
        return self.variance * (rows.variance.isnan() / (1 + rows.repeats))

    def ranges(self, problem: Problem) -> Ranges:
        if not self.is_learnt(problem.options):
            return {}
        least, most = self.search.limits
        repeats = problem.data.observations.repeats
        limits = least, most + math.log1p(repeats.mean().nan_to_num(0.0)) + math.log1p(len(repeats))
        variance = self.search._replace(limits=limits, unit=problem.variance)
        return {"variance": variance._replace(prior=self._prior(problem)) if problem.learnt.shape else variance}

    @staticmethod
    def _prior(problem: Problem) -> Tent:
        """The search moves the noise over the GP's variance. Neither should vanish merely because the runs allow it."""
        if problem.data.observations.repeats.any():  # They fix the noise, so only the GP's variance is in doubt.
            return Tent(-tuning.SIGNAL_PULL, tuning.SIGNAL_PULL, 0.0)
        return Tent(0.0 if problem.options.doubted.values else tuning.NOISE_PULL, tuning.SIGNAL_PULL, 0.0)

    def trainable(self, options: FitOptions) -> tuple[str, ...]:
        return ("variance",) if self.is_learnt(options) else ()


class GradientNoise(Noise, saved_as="gradient_noise"):
    """Its variance is that of a slope, times its column's width squared."""

    slot = "gradient_noise"
    search, first = Range(limits=(-30, 4), stride=3.0), -8.0

    @classmethod
    def is_doubted(cls, options: FitOptions) -> bool:
        return options.doubted.gradients

    @classmethod
    def affects(cls, rows: Observations) -> Tensor:
        return rows.from_gradients

    def of(self, rows: Observations, scales: Scales) -> Tensor:
        per_width = rows.floor / (RESOLUTION * scales.spread) ** 2
        return self.variance * (rows.from_gradients * per_width)

    def batch_key(self, data: object) -> str:
        """Noisy slopes cannot be reduced."""
        return "noisy slopes"


class SampleNoise(Noise, saved_as="sample_noise"):
    """As from the rounding of a table."""

    slot = "sample_noise"
    search, first = Range(limits=(-30, 2), stride=3.0), -10.0

    @classmethod
    def is_doubted(cls, options: FitOptions) -> bool:
        return options.doubted.samples

    @classmethod
    def affects(cls, rows: Observations) -> Tensor:
        return rows.source >= 0


@dataclass(frozen=True, eq=False)
class PossibleNoise(Part, saved_as="possible_noise"):
    """What runs that are taken to be exact cannot rule out. Only the prediction of a new run has it."""

    variance: Tensor

    slot = "possible_noise"

    def rescaled(self, ratio: Tensor | float) -> Self:
        return replace(self, variance=ratio * self.variance)


@dataclass(frozen=True, eq=False)
class NoiseAllowance(Part, saved_as="noise_allowance"):
    """A factor on the runs' noise, for the uncertainty of the mean alone. New runs do not have it.

    Among noisy runs, widening only the GP's variance would smooth less, and barely widen its intervals.
    """

    factor: Tensor

    slot = "noise_allowance"

    def neutral(self) -> Self:
        return type(self)(torch.ones_like(self.factor))


NOISES = (GradientNoise, SampleNoise, RunNoise)
"""In the order in which the fit comes to doubt their rows."""
