"""The two Arabidopsis tables of Vernon's slides, and the default fit. Run: python benchmarks/arabidopsis.py"""

import sys

import numpy as np
import torch
from scipy.spatial.distance import pdist
from scipy.stats import qmc
from timing import header, row

from gpytorch_kb import KnownBoundaryGP
from gpytorch_kb.design import maximin_latin_hypercube, sequential_design, v_optimal, warp_design
from gpytorch_kb.design.space import sobol_points
from gpytorch_kb.test_functions import Arabidopsis

PUBLISHED = {
    (0.7, False): (0.9247, 0.9489, 0.8166, 0.9013, 0.9700),
    (0.7, True): (0.6763, 0.5886, 0.5815, 0.5091, 0.5101),
    (1.2, False): (0.4427, 0.6601, 0.4476, 0.6687, 0.9028),
    (1.2, True): (0.2986, 0.2530, 0.2830, 0.2340, 0.2414),
}
COLUMNS = ["Maximin LH", "Warped maximin LH", "V-optimal", "Warped V-optimal", "V-optimal with boundaries"]
COLUMNS += ["`maximin_latin_hypercube`", "`warped_latin_hypercube`"]
PROBLEM = Arabidopsis()
FRESH = sobol_points(PROBLEM.bounds, 2000, seed=1000)
TRUTH = PROBLEM(FRESH)


def model(X, Y, known, theta=None, level=0.0):
    options = (
        {} if theta is None else {"kernel": "rbf", "lengthscale": theta / 2**0.5, "outputscale": 1.79, "trend": level}
    )
    return KnownBoundaryGP(X, Y, PROBLEM.boundaries if known else (), bounds=PROBLEM.bounds, **options).fit()


def rmse(fitted):
    return (fitted.predict(FRESH).mean - TRUTH).square().mean().sqrt().item()


def summary(errors):
    return f"{np.median(errors):.3f} ({min(errors):.3f} to {max(errors):.3f})"


def best_of_random(seed):
    """The classical maximin design: of 100 random Latin hypercubes, that whose closest points are farthest apart."""
    engine = qmc.LatinHypercube(6, rng=seed)
    return 2 * torch.from_numpy(max((engine.random(60) for _ in range(100)), key=lambda unit: pdist(unit).min())) - 1


def slides():
    hypercubes = [best_of_random(seed) for seed in range(20)]
    swapped = [maximin_latin_hypercube(PROBLEM.bounds, 60, seed) for seed in range(20)]
    levels = [PROBLEM(X).mean().item() for X in hypercubes]
    cells = {}
    for theta in (0.7, 1.2):
        plain, informed = (model(None, None, known, theta) for known in (False, True))
        optimal, aware = ([v_optimal(prior, 60, seed=seed) for seed in range(5)] for prior in (plain, informed))
        warped = [[warp_design(informed, X) for X in family] for family in (hypercubes, swapped, optimal)]
        for column, family in enumerate([hypercubes, warped[0], optimal, warped[2], aware, swapped, warped[1]]):
            runs = list(zip(family, PROBLEM(torch.stack(family)), levels, strict=False))
            for known in (False, True):
                errors = [rmse(model(X, Y, known, theta, level)) for X, Y, level in runs]
                published = f"{PUBLISHED[theta, known][column]:.4f} / " if column < 5 else ""
                cells[theta, known, column] = published + summary(errors)
    for title, columns in (("Latin hypercubes", (0, 1, 5, 6)), ("V-optimal designs", range(2, 5))):
        header(f"{title}: published RMSE / our median (range)", "theta", "Boundaries", *(COLUMNS[c] for c in columns))
        for theta, known in PUBLISHED:
            row(theta, "with" if known else "without", *(cells[theta, known, c] for c in columns))


def defaults():
    header("All defaults, 60 runs: median RMSE (range) over 7 seeds", "Design", "RMSE")
    empty = KnownBoundaryGP(None, None, PROBLEM.boundaries, bounds=PROBLEM.bounds)
    for name, design in {
        "Maximin Latin hypercube": lambda seed: maximin_latin_hypercube(PROBLEM.bounds, 60, seed),
        "V-optimal, before any run": lambda seed: v_optimal(empty, 60, seed=seed),
    }.items():
        row(name, summary([rmse(model(X, PROBLEM(X), True)) for X in map(design, range(7))]))
    row(
        "Sequential, in batches of 10",
        summary([rmse(sequential_design(empty, PROBLEM, 60, 10, seed=seed)) for seed in range(7)]),
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ("slides", "defaults"):
        {"slides": slides, "defaults": defaults}[name]()
