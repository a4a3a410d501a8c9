"""A simulator with its ranges and its known boundaries."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from gpytorch_kb.boundaries import KnownBoundary


@dataclass
class Problem:
    simulate: Callable[[np.ndarray], np.ndarray]
    bounds: np.ndarray
    boundaries: list[KnownBoundary]


def from_numpy(simulate, ranges, known):
    boundaries = [KnownBoundary.from_numpy(fixed, g) for fixed, g in known]
    return Problem(simulate, np.array(ranges, float).T, boundaries)


def on_boundary(boundary, X):
    """`X` projected onto a boundary, with the known values there."""
    points = boundary.project(torch.as_tensor(X))
    return points.numpy(), boundary.function(points, (), torch.stack(points.aminmax(dim=0))).numpy()
