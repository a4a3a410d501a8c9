"""Uniform points in the part of the unit cube where a function is below a level, however small that part is.

It is subset simulation (Au and Beck, 2001): the level comes down in steps, and the points that pass one refill the
population by Markov moves.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.stats import qmc

Function = Callable[[np.ndarray, float], np.ndarray]
"""Of `m x d` points. Above the level that it is given, it may return anything that is above it too."""

FIRST, POPULATION, KEPT_SHARE, MOVES = 16_384, 2048, 0.2, 12
LEAST_VOLUME = 1e-15


class Region(NamedTuple):
    points: np.ndarray
    values: np.ndarray
    volume: float
    """Zero if none was found. The points are then the best that were."""
    independent: bool


def moved(
    function: Function, region: Region, level: float, count: int, moves: int, random: np.random.Generator
) -> Region:
    """`count` points from the region's. Steps are differences of its points, so they follow its shape."""
    chosen = random.permutation(np.resize(random.permutation(len(region.points)), count))
    points, values, reach, (size, dim) = region.points[chosen], region.values[chosen], 0.5, region.points.shape
    for move in range(moves):
        steps = np.subtract(*region.points[random.integers(size, size=(2, count))])
        steps += random.normal(size=steps.shape) * (1e-3 * region.points.std(0) + 1e-12)
        scales = np.where(random.random(count) < 0.1, 1.0, reach * np.exp(random.normal(size=count)))
        # Inputs that matter little mix far better alone.
        trial = points + steps * (np.eye(dim)[random.integers(dim, size=count)] if move % 3 == 2 else scales[:, None])
        inside = np.flatnonzero(((trial >= 0) & (trial <= 1)).all(1))
        found = function(trial[inside], level)
        taken = inside[found <= level]
        points[taken], values[taken] = trial[taken], found[found <= level]
        reach *= 1.0 if move % 3 == 2 else math.exp(2 * (len(taken) / count - 0.3))
    return Region(points, values, region.volume, False)


def explore(function: Function, dim: int, level: float, seed: int) -> Region:
    random = np.random.default_rng(seed)
    points = qmc.Sobol(dim, rng=random).random(FIRST)
    region, levels = Region(points, function(points, math.inf), 1.0, True), [math.inf] * 3
    while True:
        step = max(level, np.partition(region.values, kept := int(KEPT_SHARE * POPULATION))[kept])
        passed = region.values <= step
        region = Region(region.points[passed], region.values[passed], region.volume * passed.mean(), region.independent)
        if step == level:
            return region
        if region.volume < LEAST_VOLUME or levels[-3] - step < 0.01 * (step - level):
            return region._replace(volume=0.0)
        levels.append(step)
        region = moved(function, region, step, POPULATION, MOVES, random)
