"""Latin hypercubes, plain and warped away from the boundaries."""

from typing import Any

import numpy as np
import torch
from scipy.integrate import cumulative_trapezoid
from scipy.spatial.distance import cdist
from scipy.stats import qmc
from torch import Tensor

from gpytorch_kb.adapters import describe, describe_some
from gpytorch_kb.boundaries import KnownBoundary
from gpytorch_kb.declared import read_box
from gpytorch_kb.descriptions import Description
from gpytorch_kb.design.space import Space, from_unit
from gpytorch_kb.inputs import ArrayLike, as_count
from gpytorch_kb.kernels.rows import Segment

SWAPS = 1500


def maximin_latin_hypercube(bounds: ArrayLike, n: int, seed: int = 0, levels: Any = None) -> Tensor:
    """An `n x d` Latin hypercube in the `2 x d` bounds, improved by swaps that part its closest points.

    `levels` is as for the model. Each level gets about as many points.

    Example:
        >>> maximin_latin_hypercube([[0, 10], [1, 20]], 5).shape
        torch.Size([5, 2])
    """
    space = Space(*read_box(bounds, levels)[:2])
    n = as_count(n, "n")
    random = np.random.default_rng(as_count(seed, "seed", least=0))
    unit = qmc.LatinHypercube(len(space.width), rng=random).random(n)

    def crowding(rows: list[int]) -> np.ndarray:
        """The rows' terms in Morris and Mitchell's criterion."""
        squared = cdist(unit[rows], unit, "sqeuclidean")
        squared[range(len(rows)), rows] = np.inf
        return squared**-8.0

    totals = np.array([crowding([row]).sum() for row in range(n)])
    for other, column, luck in zip(*(random.integers(top, size=SWAPS) for top in (n, unit.shape[1], 4)), strict=True):
        rows = [int(np.argsort(-totals)[luck % n]), int(other)]  # One of the most crowded, and any other.
        before = crowding(rows)
        unit[rows, column] = unit[rows[::-1], column]
        after = crowding(rows)
        if after.sum() < before.sum():
            totals += (after - before).sum(0)
            totals[rows] = after.sum(1)
        else:
            unit[rows, column] = unit[rows[::-1], column]
    return space.from_unit(torch.from_numpy(unit))


def _off_known_levels(description: Description, column: int, x: Tensor) -> Tensor:
    """Points at a level where the simulator is known are dealt out among the others."""
    faces = [each for each in description.boundaries if isinstance(each, KnownBoundary) and each.exact]
    known = x.new_tensor([face.fixed[column] for face in faces if face.fixed.keys() == {column}])
    numbers = description.levels[column].within(*description.bounds[:, column])
    others = numbers[~torch.isin(numbers, known)]
    is_known = torch.isin(x, known)
    return x.where(~is_known, others[is_known.cumsum(0) % len(others)]) if len(others) else x


@torch.no_grad()
def warp_design(model: Any, X: ArrayLike) -> Tensor:
    """Move an `n x d` design that fills the bounds evenly to where the boundaries leave the most variance.

    In each column that a boundary fixes, the density becomes the prior variance given the
    boundaries, averaged over the other columns. Other columns do not move.
    """
    description = describe_some(model)
    bounds = description.bounds
    X = description.points(X, "X")
    prior = description.source.process()
    grid = np.linspace(0, 1, 1025)
    others = Space.of(description).filling(32, seed=0)
    unit = ((X - bounds[0]) / (bounds[1] - bounds[0])).cpu().numpy()
    levels = description.levels
    fixed = {column for boundary in description.boundaries for column in boundary.fixed}
    for column in fixed & levels.keys():
        X[:, column] = _off_known_levels(description, column, X[:, column])
    for column in fixed - levels.keys():
        points = others.repeat(len(grid), 1, 1)
        points[..., column] = from_unit(torch.from_numpy(grid), bounds[:, column])[:, None]
        variance = prior.at([Segment(points.flatten(0, 1))]).prior_variance.view(-1, len(grid), 32).mean(2)
        density = (variance / variance.sum(1, keepdim=True)).sum(0).cpu().numpy()
        cumulative = cumulative_trapezoid(density, grid, initial=0)
        moved = np.interp(unit[:, column] * cumulative[-1], cumulative, grid)
        X[:, column] = from_unit(torch.from_numpy(moved), bounds[:, column])
    return X


def warped_latin_hypercube(model: Any, n: int, seed: int = 0) -> Tensor:
    """An `n x d` maximin Latin hypercube in the model's bounds, moved by `warp_design`.

    Example:
        >>> from gpytorch_kb import KnownBoundary, KnownBoundaryGP
        >>> model = KnownBoundaryGP(None, None, [KnownBoundary({0: 0.0}, 0.0)], bounds=[[0, 0], [1, 1]])
        >>> bool(warped_latin_hypercube(model, 10)[:, 0].mean() > 0.6)
        True
    """
    description = describe(model)
    return warp_design(model, maximin_latin_hypercube(description.bounds, n, seed, description.levels))
