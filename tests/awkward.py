"""Seeded simulators whose shapes are hard on a map of the output. Each is exact, and has one output or is a curve."""

from dataclasses import dataclass

import numpy as np
import torch
from helpers import points, unit_box

from gpytorch_kb import KnownBoundary, KnownBoundaryGP

ERROR_FLOOR = 1e-3
"""Errors below this share of the output's spread count as equal. There, which member is luckiest decides the ratio."""


def front(offset, sharpness):
    return torch.sigmoid(-offset / (0.1 * 0.05**sharpness))


def peak(offset, sharpness):
    return torch.exp(-((offset / (0.2 * 0.2**sharpness)) ** 2))


def tail(offset, sharpness):
    """It falls by up to a hundred and fifty decades."""
    return torch.exp(-(30 + 220 * sharpness) * torch.nn.functional.softplus(offset, beta=20) ** 1.5)


def pole(offset, sharpness):
    """Offsets are above -0.8, so the pole is just outside the box."""
    return 1 / (offset + 0.8 + 0.3 * 0.1**sharpness)


def zero_region(offset, sharpness):
    return offset.relu() ** (2.5 - 1.5 * sharpness)


SHAPES = [front, peak, tail, pole, zero_region]


@dataclass
class Awkward:
    """A shape that moves with some of the inputs, and whose height varies with them all."""

    shape: object
    sharpness: float
    direction: torch.Tensor
    heights: torch.Tensor
    places: torch.Tensor
    unit: float
    runs: torch.Tensor
    has_face: bool
    has_gradients: bool

    @classmethod
    def draw(cls, seed):
        random = np.random.default_rng(seed)
        dim = int(random.integers(2, 5))
        is_curve = seed % 3 == 0
        shape = SHAPES[seed % len(SHAPES)]
        one_place = [0.0 if shape is pole else random.uniform(0.35, 0.65)]
        return cls(
            shape=shape,
            sharpness=random.random(),
            direction=torch.tensor(random.dirichlet([2.0] + [0.3] * (dim - 1))),
            heights=torch.tensor(random.uniform(0, 1, dim)),
            places=torch.tensor(np.linspace(0, 1, random.integers(20, 60)) if is_curve else one_place),
            unit=random.choice([-1, 1], p=[0.2, 0.8]) * 10 ** random.uniform(-6, 6),
            runs=points(int(random.integers(10, 16)) * dim, dim, seed),
            has_face=random.random() < 0.4,
            has_gradients=random.random() < 0.15,
        )

    def __call__(self, x):
        offset = self.places - 0.2 - 0.6 * (x @ self.direction)[..., None]
        height = 1 + (x @ self.heights)[..., None]
        return (self.unit * height * self.shape(offset, self.sharpness)).squeeze(-1)

    def fit(self, **options):
        dim = len(self.direction)
        boundaries = [KnownBoundary({dim - 1: 0.0}, self)] if self.has_face else []
        if self.has_gradients:
            options["train_dY"] = torch.func.vmap(torch.func.jacrev(self))(self.runs)
            options["train_dY"][5:] = torch.nan
        return KnownBoundaryGP(self.runs, self(self.runs), boundaries, bounds=unit_box(dim), **options).fit()

    def error(self, model):
        """The RMSE over the truth's spread."""
        fresh = points(1000, len(self.direction), 10**6)
        truth = self(fresh)
        spread = (truth - truth.mean(0)).square().mean().sqrt()
        return max(((model.predict(fresh).mean - truth).square().mean().sqrt() / spread).item(), ERROR_FLOOR)

    def largest_miss(self, model):
        """Of any run, as a share of the largest value."""
        values = self(self.runs)
        return ((model.predict(self.runs).mean - values).abs().max() / values.abs().max()).item()
