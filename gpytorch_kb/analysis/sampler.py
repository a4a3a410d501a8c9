"""One sequential Monte Carlo sampler, for posteriors, rare events and history matching.

It works on standard normal numbers z, which `Inputs` turns into the simulator's inputs. Every target has the form

    N(z; 0, spread^2 I) exp(-heat * cost(z)) [cost(z) <= level].

A posterior raises the heat from 0 to 1. A history match lowers the level, which is subset simulation (Au and Beck,
2001). A rare event is first found under a wide spread, which reaches all its regions, and that then comes down to 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import logsumexp, ndtri, softmax
from scipy.stats import qmc, rankdata

from gpytorch_kb.analysis.proposals import fitted_mixture
from gpytorch_kb.optimize import one_blas_thread

Cost = Callable[[np.ndarray, float], np.ndarray]
"""Of `m x p` points. Above the level that it is given, it may return anything that is above it too."""

KEPT_BY_LEVEL, KEPT_BY_WEIGHT = 0.2, 0.4
"""The share of the population that a stage keeps, as a count or as an effective size."""
MEMORY, MOST_MOVES = 0.45, 12
"""A stage's moves stop once the points' correlation with their starts is below this, or after this many."""
FEW_DIMENSIONS, MOST_EFFORT = 8, 12.0
"""In more dimensions a move goes less far, so there may be up to this many times as many."""
FRESH_SHARE, ACCEPTED_SHARE = 0.3, 0.3
"""The least share of proposals that are fresh draws, and the share of the others that should be accepted."""
LEAST_MASS, MOST_STAGES = 1e-15, 200
STALLED = 0.01
"""The level has stalled if three stages bring it less than this share of the way that is left."""


class Target(NamedTuple):
    spread: float = 1.0
    heat: float = 0.0
    level: float = math.inf

    def log_density(self, points: np.ndarray, costs: np.ndarray) -> np.ndarray:
        normal = -np.square(points / self.spread).sum(1) / 2 - points.shape[1] * math.log(self.spread)
        return np.where(costs <= self.level, normal - (self.heat * costs if self.heat else 0.0), -np.inf)

    def towards(self, goal: Target, share: float) -> Target:
        precision = (1 - share) / self.spread**2 + share / goal.spread**2
        return goal if share == 1 else Target(precision**-0.5, self.heat + share * (goal.heat - self.heat), self.level)


class Population(NamedTuple):
    """Points that follow a target, with their costs."""

    points: np.ndarray
    costs: np.ndarray
    target: Target
    log_mass: float
    """The logarithm of the target's integral."""
    memory: float
    """The correlation between the points and those from which the last moves started. 0 for independent ones."""


def _memory(before: Population, points: np.ndarray, costs: np.ndarray) -> float:
    """The largest correlation in any column or in the costs' ranks, less what chance would give. It is above 0."""
    start = np.column_stack([before.points, rankdata(before.costs)])
    end = np.column_stack([points, rankdata(costs)])
    start = start - start.mean(0)
    end = end - end.mean(0)
    correlations = (start * end).mean(0) / (start.std(0) * end.std(0) + 1e-300)
    return max(correlations.max() - math.sqrt(2 * math.log(start.shape[1]) / len(start)), 1e-9)


@dataclass
class Sampler:
    cost: Cost
    dim: int
    size: int
    """Of the population."""
    random: np.random.Generator
    _reach: float = 0.5

    def start(self, count: int, spread: float = 1.0) -> Population:
        """Independent points. `count` is a power of 2."""
        points = spread * ndtri(qmc.Sobol(self.dim, rng=self.random).random(count).clip(1e-12, 1 - 1e-12))
        return Population(points, self.cost(points, math.inf), Target(spread), 0.0, 0.0)

    def _resampled(self, population: Population, log_weights: np.ndarray, count: int) -> Population:
        """Systematically, which keeps the copies of a point together."""
        marks = (np.arange(count) + self.random.random()) / count
        chosen = np.searchsorted(softmax(log_weights).cumsum(), marks).clip(
            max=np.isfinite(log_weights).nonzero()[0][-1]
        )
        return population._replace(points=population.points[chosen], costs=population.costs[chosen], memory=1.0)

    def moved(self, population: Population, memory: float = MEMORY, most_moves: int = MOST_MOVES) -> Population:
        """By Metropolis and Hastings' rule. Each half is moved by a mixture that was fitted to the other."""
        points = population.points.copy()
        costs = population.costs.copy()
        target = population.target
        halves = (slice(len(points) // 2), slice(len(points) // 2, None))
        fresh_share = 0.5
        with one_blas_thread():
            mixtures = list(
                zip(halves, (fitted_mixture(points[half], self.random) for half in halves[::-1]), strict=True)
            )

        def log_ratios(points: np.ndarray, costs: np.ndarray) -> np.ndarray:
            proposed = np.concatenate([mixture.log_density(points[half]) for half, mixture in mixtures])
            return target.log_density(points, costs) - proposed

        present = log_ratios(points, costs)
        left = 1.0
        effort = np.clip((self.dim / FEW_DIMENSIONS) ** 1.5, 1, MOST_EFFORT)
        for _ in range(round(effort * most_moves)):
            is_fresh = self.random.random(len(points)) < fresh_share
            reach = np.where(is_fresh, 1.0, np.minimum(self._reach * self.random.lognormal(0, 0.5, len(points)), 0.99))
            trial = np.concatenate([mixture.step(points[half], reach[half], self.random) for half, mixture in mixtures])
            trial_costs = self.cost(trial, target.level)
            found = log_ratios(trial, trial_costs)
            is_taken = found - present > np.log(self.random.random(len(points)))
            points[is_taken] = trial[is_taken]
            costs[is_taken] = trial_costs[is_taken]
            present[is_taken] = found[is_taken]
            self._reach = min(1.0, self._reach * math.exp(2 * (is_taken[~is_fresh].mean() - ACCEPTED_SHARE)))
            fresh_share = float(np.clip(3 * is_taken[is_fresh].mean(), FRESH_SHARE, 0.85))
            if (left := _memory(population, points, costs)) < memory:
                break
        return population._replace(points=points, costs=costs, memory=left)

    def refilled(self, population: Population, count: int, memory: float, most_moves: int) -> Population:
        """`count` points that have moved on from these."""
        return self.moved(self._resampled(population, np.zeros(len(population.points)), count), memory, most_moves)

    def below(self, population: Population, level: float) -> Population:
        """The points whose cost is at most `level`. If none is found, the best that were, with no mass."""
        levels = [math.inf] * 3
        while True:
            kept = min(int(KEPT_BY_LEVEL * self.size), len(population.costs) - 1)
            step = max(level, np.partition(population.costs, kept)[kept])
            passed = population.costs <= step
            target = population.target._replace(level=step)
            log_mass = population.log_mass + math.log(passed.mean())
            population = Population(
                population.points[passed], population.costs[passed], target, log_mass, population.memory
            )
            if step == level:
                return population
            if log_mass < math.log(LEAST_MASS) or not levels[-3] - step > STALLED * (step - level):
                return population._replace(log_mass=-math.inf)
            levels.append(step)
            population = self.refilled(population, self.size, MEMORY, MOST_MOVES)

    def tempered(self, population: Population, spread: float = 1.0, heat: float = 0.0) -> Population:
        """With the target's spread and heat taken to these, in steps that each keep a share of the population."""
        goal = Target(spread, heat, population.target.level)
        for _ in range(MOST_STAGES):
            if population.target == goal:
                return population
            target = self._next_target(population, goal)
            weights = _log_weights(population, target)
            log_mass = population.log_mass + logsumexp(weights) - math.log(len(weights))
            population = self.moved(
                self._resampled(population._replace(target=target, log_mass=log_mass), weights, self.size)
            )
        return population._replace(memory=1.0)

    def _next_target(self, population: Population, goal: Target) -> Target:
        wanted = KEPT_BY_WEIGHT * min(self.size, len(population.points))

        def surplus(log_share: float) -> float:
            weights = softmax(_log_weights(population, population.target.towards(goal, math.exp(log_share))))
            return 1 / np.square(weights).sum() - wanted

        least = math.log(1e-30)
        log_share = (
            0.0 if surplus(0.0) >= 0 else least if surplus(least) <= 0 else brentq(surplus, least, 0.0, xtol=0.01)
        )
        return population.target.towards(goal, math.exp(log_share))


def _log_weights(population: Population, target: Target) -> np.ndarray:
    points = population.points
    costs = population.costs
    return target.log_density(points, costs) - population.target.log_density(points, costs)
