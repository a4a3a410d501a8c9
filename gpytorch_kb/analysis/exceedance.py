"""The chance that an output passes a threshold, however small."""

import math
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.adapters import Outputs, describe
from gpytorch_kb.analysis.contour import most_settling
from gpytorch_kb.analysis.distributions import Inputs, beyond_bounds, is_table, report, within_reach
from gpytorch_kb.analysis.estimates import Estimate
from gpytorch_kb.analysis.proposals import Mixture, fitted_mixture
from gpytorch_kb.analysis.sampler import Sampler
from gpytorch_kb.design import Emulate, Goal, Request
from gpytorch_kb.inputs import Column, as_count, as_flag, as_tensor, column_label
from gpytorch_kb.optimize import outside_inference_mode

FIRST, POPULATION = 8192, 2048
POINTS, PLANNING_POINTS, PATHS = 32_768, 8192, 128
WIDE = 2.0
"""The spread under which failures are first sought."""
PLANNING_SPREAD = 2**0.5
"""Runs are planned for inputs this much wider. Else they gather in the safe middle, and at the first failure found."""
FEW_INPUTS = 16
CAUTION = 3.0
"""Points are also drawn where the output would pass if it lay this many standard deviations from the mean."""
PLAIN_SHARE = 0.05
"""Of the points, those drawn from the inputs' own distribution. They bound every point's weight."""


def _tamed(spread: float, dim: int) -> float:
    """Nearer to 1 in many inputs, where a wider distribution would have little in common with the inputs' own."""
    return spread ** min(1, (FEW_INPUTS / dim) ** 0.5)


class _Sample(NamedTuple):
    """A probability is the sum of the weights of the points that pass."""

    X: Tensor
    luck: Tensor
    """A standard normal number for the simulator's noise at each."""
    weights: Tensor


class _Event:
    """An `Exceedance` for one model, as a margin that is positive on one side of the threshold."""

    def __init__(self, question: "Exceedance", model: Any) -> None:
        whole = describe(model)
        output = whole.output_index(question.output)
        self.label = column_label(output, whole.output_names, "y")
        self.model = whole.with_outputs([output])
        self.found = describe(self.model)
        self.outputs = Outputs(self.model)
        self.question = question
        self.is_opposite = False
        self.table = None
        if is_table(question.inputs):
            self.table = self.found.points(question.inputs, "inputs")
        self.inputs = Inputs.of(question.inputs if self.table is None else None, self.found, "inputs")

    def turn_to_rarer_side(self, random: np.random.Generator) -> None:
        """A chance near 1 has its digits in the chance of the opposite."""
        X = self.typical(1.0, random)
        if (self.moments(X, X.new_tensor(random.normal(size=len(X))))[0] > 0).double().mean() > 0.5:
            self.is_opposite = True

    def margins(self, X: Tensor, means: Tensor, luck: Tensor) -> Tensor:
        """`P x m`, from `P x m x 1` means. A value on the threshold has not passed it."""
        values = self.found.runs(X, means, luck) if self.question.simulator_noise else means
        margins = (values[..., 0] - self.question.threshold) * (-1 if self.question.below else 1)
        return torch.finfo(margins.dtype).tiny - margins if self.is_opposite else margins

    def moments(self, X: Tensor, luck: Tensor) -> tuple[Tensor, Tensor]:
        X = within_reach(X, self.found)
        mean, variance = self.outputs.predict(X)
        return self.margins(X, mean[None], luck)[0], variance[:, 0].sqrt()

    def _region(self, dim: int, caution: float, spread: float, random: np.random.Generator) -> Mixture | None:
        """It resembles the inputs' distribution, given that they pass."""

        def cost(normal: np.ndarray, level: float) -> np.ndarray:
            X = self.inputs.at(normal)
            margin, stddev = self.moments(X, X.new_tensor(normal[:, -1]))
            return -(margin + caution * stddev).cpu().numpy()

        sampler = Sampler(cost, dim, POPULATION, random)
        passing = sampler.below(sampler.start(FIRST, _tamed(WIDE, dim)), 0.0)
        if passing.log_mass == -math.inf:
            return None
        return fitted_mixture(sampler.tempered(passing, spread).points, random)

    def sample(self, count: int, random: np.random.Generator, spread: float = 1.0) -> _Sample:
        """Of the inputs' distribution, or of one that is `spread` times as wide. A table cannot be widened."""
        if self.table is not None:
            X = self.table
            return _Sample(X, X.new_tensor(random.normal(size=len(X))), X.new_full((len(X),), 1 / len(X)))
        dim = self.inputs.dim + bool(self.question.simulator_noise and self.outputs.noise(self.found.X).any())
        spread = _tamed(spread, dim)
        mixture = plain = Mixture(np.zeros(1), np.zeros((1, dim)), spread * np.eye(dim)[None])
        if regions := [region for caution in (0.0, CAUTION) if (region := self._region(dim, caution, spread, random))]:
            mixture = reduce(lambda first, second: first.joined(second, 0.5), regions).joined(plain, PLAIN_SHARE)
        normal = mixture.draw(count, random)
        blocks = np.array_split(normal, 8)
        weights = np.concatenate([np.exp(plain.log_density(own) - mixture.log_density(own)) for own in blocks]) / count
        X = self.inputs.at(normal)
        return _Sample(X, X.new_tensor(normal[:, -1]), X.new_tensor(weights))

    def typical(self, spread: float, random: np.random.Generator) -> Tensor:
        """Points of the inputs' distribution, or of a wider one."""
        if self.table is not None:
            return self.table[random.permutation(len(self.table))[:POPULATION]]
        return self.inputs.at(spread * random.normal(size=(POPULATION, self.inputs.dim)))


class Exceedance(Goal):
    """The chance that an output passes a threshold. As a goal, it puts runs where they settle which side it is on.

    Args:
        threshold: In the output's units.
        inputs: As for `propagate`. With a table of samples, the least chance that can be seen is one over its length.
        below: True asks for the chance of lying below the threshold.
        output: Which one, by index or name.
        simulator_noise: Whether a noisy simulator's own scatter counts. False asks about its mean.

    Example:
        >>> from scipy import stats
        >>> from gpytorch_kb import KnownBoundaryGP
        >>> X = torch.linspace(-6, 6, 9, dtype=torch.float64)
        >>> model = KnownBoundaryGP(X, 2 * X, kernel="rbf").fit()
        >>> f"{Exceedance(8.0, [stats.norm()]).probability(model).mean:.0e}"
        '3e-05'
    """

    def __init__(
        self, threshold: float, inputs: Any, below: bool = False, output: Column = 0, simulator_noise: bool = True
    ) -> None:
        if hasattr(threshold, "keys") or (number := as_tensor(threshold, "threshold")).numel() != 1:
            raise ValueError(f"threshold is {threshold!r}. Give one number, and choose its output with output=.")
        self.threshold = number.item()
        self.inputs = inputs
        self.output = output
        self.below = as_flag(below, "below")
        self.simulator_noise = as_flag(simulator_noise, "simulator_noise")

    def __repr__(self) -> str:
        return f"Exceedance: the output {self.output!r} {'below' if self.below else 'above'} {self.threshold:g}"

    @outside_inference_mode
    @torch.no_grad()
    def probability(self, model: Any, seed: int = 0) -> Estimate:
        """Its `mean` is the median over sample paths. Its `interval` has the emulator's and the sampling error."""
        event = _Event(self, model)
        seed = as_count(seed, "seed", least=0)
        random = np.random.default_rng(seed)
        event.turn_to_rarer_side(random)
        X, luck, weights = event.sample(POINTS, random)
        paths = event.found.paths(PATHS, seed)
        chances = X.new_zeros(PATHS)
        squares = X.new_zeros(PATHS)
        blame = torch.zeros_like(weights)
        for rows in torch.arange(len(X)).split(POINTS):
            points = within_reach(X[rows], event.found)
            passes = (event.margins(points, paths(points), luck[rows]) > 0).to(X)
            chances = chances + passes @ weights[rows]
            squares = squares + passes @ weights[rows].square()
            blame[rows] = passes.mean(0) * weights[rows]
        findings = beyond_bounds(event.typical(1.0, random), event.found, "the inputs' distribution")
        report(findings or beyond_bounds(X, event.found, "this probability", blame))
        median = chances.quantile(0.5).clamp_max(1)
        draws = _with_sampling_error(chances, squares, weights, random)
        subject = f"The chance that {event.label} is {'below' if self.below else 'above'} {self.threshold:g}"
        return Estimate(1 - median, 1 - draws, subject) if event.is_opposite else Estimate(median, draws, subject)

    def choose(self, request: Request) -> Tensor:
        random = np.random.default_rng(request.seed)
        dim = request.pending.shape[1]
        request = request.needing([describe(request.start).output_index(self.output)])
        if len(request.runs.points) >= dim + 2:
            event = _Event(self, request.model)
            event.turn_to_rarer_side(random)
            X, luck, weights = event.sample(PLANNING_POINTS, random, PLANNING_SPREAD)
            chosen = most_settling(request, event.model.state, X, *event.moments(X, luck), weights)
            if len(chosen) == request.n:
                return chosen
        return Emulate(request.space.nearest(_Event(self, request.start).typical(WIDE, random))).choose(request)


def _with_sampling_error(chances: Tensor, squares: Tensor, weights: Tensor, random: np.random.Generator) -> Tensor:
    """Each from the mid-P distribution of a count, with the effective number of points that passed."""
    unit = (squares / chances).nan_to_num(weights.min().item()).cpu().numpy()
    passed = chances.cpu().numpy() / unit
    others = (1 - chances).clamp_min(0).cpu().numpy() / unit
    extra = random.integers(2, size=len(unit))
    passed = random.gamma(passed + extra)
    others = random.gamma(others + 1 - extra)
    return chances.new_tensor(passed / (passed + others))
