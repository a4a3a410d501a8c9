"""Boundaries that could do harm: RMSE with the boundary over RMSE without it. Run: python benchmarks/unkind.py"""

import numpy as np
import torch
from problems import PROBLEMS, Problem, from_numpy
from scipy.stats import qmc
from timing import header, row

from gpytorch_kb import KnownBoundaryGP
from gpytorch_kb.test_functions import Toy2D


def toy(X):
    return Toy2D().simulate(torch.as_tensor(X)).numpy()


def cone(X):
    return np.hypot(X[:, 0], X[:, 1] - 0.5) + np.sin(3 * X[:, 2])


def layer(X):
    return np.sin(2 * X.sum(1)) + 2 * np.abs(X[:, 1] - 0.4) * np.exp(-100 * X[:, 0])


def steep(X):
    return np.sin(3 * X[:, 1] * X[:, 0]) + X[:, 0] ** 4 * X[:, 2]


def cooling(X):
    return X[:, 2] * np.exp(-2 * X[:, 0] * X[:, 1])


def on_unit_cube(function, dim, fixed):
    return from_numpy(function, [(0, 1)] * dim, [(fixed, function)])


def biased(problem):
    """The solver is off by 1e-3 of the output's spread."""
    spread = problem.simulate(design(problem, 200, 99)).std()
    return Problem(lambda X: problem.simulate(X) + 1e-3 * spread, problem.bounds, problem.boundaries)


def design(problem, count, seed, gap=None):
    """A Latin hypercube. With `gap`, three runs are moved to that share of the range from the first boundary."""
    X = qmc.scale(qmc.LatinHypercube(problem.bounds.shape[1], rng=seed).random(count), *problem.bounds)
    for column, at in problem.boundaries[0].fixed.items() if gap else ():
        X[:3, column] = at + gap * np.ptp(problem.bounds[:, column])
    return X


CASES = {
    "Kink: Black-Scholes call": (PROBLEMS["Black-Scholes call"], 40, None),
    "Kink: cone": (on_unit_cube(cone, 3, {0: 0}), 30, None),
    "Kink in a thin layer": (on_unit_cube(layer, 3, {0: 0}), 30, None),
    "Boundary 2 ranges away": (on_unit_cube(toy, 2, {0: -2}), 20, None),
    "Boundary 50 ranges away": (on_unit_cube(toy, 2, {0: -50}), 20, None),
    "Boundary 10 ranges away, with huge values": (on_unit_cube(steep, 3, {0: -10}), 30, None),
    "Boundary in an idle input": (on_unit_cube(lambda X: toy(X[:, :2]), 3, {2: 0}), 30, None),
    "Boundary that is an initial condition": (on_unit_cube(cooling, 3, {0: 0}), 15, None),
    "Constant outputs": (on_unit_cube(lambda X: 0 * X[:, 0] + 7, 3, {0: 0}), 15, None),
    **{
        f"Biased solver, runs {gap:g} away: {name}": (biased(PROBLEMS[name]), count, gap)
        for name, count in (("2-D toy, one edge", 30), ("Borehole", 60))
        for gap in (1e-6, 1e-4, 1e-2)
    },
}

if __name__ == "__main__":
    header("Unkind cases (medians over 7 designs)", "Case", "Runs", "RMSE with", "RMSE without", "Ratio")
    for name, (problem, count, gap) in CASES.items():
        fresh = design(problem, 2000, 1000)
        truth = problem.simulate(fresh)
        errors = []
        for X in (design(problem, count, seed, gap) for seed in range(7)):
            models = [
                KnownBoundaryGP(X, problem.simulate(X), b, bounds=problem.bounds) for b in (problem.boundaries, [])
            ]
            errors.append([np.sqrt(np.mean((m.fit().predict(fresh).mean.numpy() - truth) ** 2)) for m in models])
        known, plain = np.median(errors, 0)
        row(name, count, f"{known:.2g}", f"{plain:.2g}", f"{known / plain:.2f}" if plain else "both exact")
