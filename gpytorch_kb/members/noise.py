"""Noise whose variance is learnt. Each kind is of its own rows."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

import torch
from torch import Tensor

from gpytorch_kb.data.observations import RESOLUTION, Observations
from gpytorch_kb.data.scales import Scales
from gpytorch_kb.members.options import FitOptions
from gpytorch_kb.members.part import Part, Range, Ranges
from gpytorch_kb.members.priors import FLAT_IN_THE_ROOT, Exponential
from gpytorch_kb.members.problem import Problem

if TYPE_CHECKING:
    from gpytorch_kb.members.member import Member

GROWTH, FIRST_GROWTH = Range(limits=(0, 1), stride=0.5, prior=Exponential(rate=3)), 0.3
"""A weaker prior lets one large, exact run pass for noise."""
LEAST_SQUARED_SIZE = 0.01
"""Over the runs' mean square. So a run near zero still has some noise."""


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


@dataclass(frozen=True, eq=False)
class RunNoise(Noise, saved_as="noise"):
    """In the values of the runs that have no stated variance."""

    growth: Tensor
    """The power of a run's size to which its standard deviation is proportional."""

    slot = "run_noise"
    search, first = Range(limits=(-30, 2), stride=3.0), -6.0

    @classmethod
    def start(cls, problem: Problem, member: Member | None = None) -> RunNoise:
        variance = math.exp(cls.first) * problem.variance
        return cls(variance, torch.full_like(variance, FIRST_GROWTH if problem.learnt.shape else 0.0))

    @classmethod
    def constant(cls, variance: Tensor) -> RunNoise:
        return cls(variance, torch.zeros_like(variance))

    @classmethod
    def is_doubted(cls, options: FitOptions) -> bool:
        return options.doubted.values

    @classmethod
    def is_learnt(cls, options: FitOptions) -> bool:
        return options.learnt.noise or options.doubted.values

    @classmethod
    def affects(cls, rows: Observations) -> Tensor:
        return rows.run_values

    def at(self, values: Tensor, scales: Scales) -> Tensor:
        """The `... x n` variances of runs that gave these values."""
        if not (self.growth.requires_grad or self.growth.any()):
            return self.variance.expand(*self.variance.shape[:-1], values.shape[-1])
        sizes = values.square() / (scales.level**2 + scales.spread**2) + LEAST_SQUARED_SIZE
        return self.variance * sizes**self.growth

    def of(self, rows: Observations, scales: Scales) -> Tensor:
        return self.at(rows.values, scales) * rows.variance.isnan()

    def ranges(self, problem: Problem) -> Ranges:
        if not self.is_learnt(problem.options):
            return {}
        # Told of noise, take the most that the runs allow. A flexible GP would otherwise fit a few runs' noise.
        is_announced = problem.learnt.shape and not problem.options.doubted.values
        variance = self.search._replace(unit=problem.variance, prior=FLAT_IN_THE_ROOT if is_announced else None)
        return {"variance": variance} | ({"growth": GROWTH} if problem.learnt.shape else {})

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


NOISES = (GradientNoise, SampleNoise, RunNoise)
"""In the order in which the fit comes to doubt their rows."""
