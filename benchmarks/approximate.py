"""Boundaries that are approximate, wrong or sampled, beside exact ones and none. Run: python benchmarks/approximate.py

Each figure is a median over three designs. An error is a random smooth function, sized by the output's spread.
"""

import sys
import warnings

import numpy as np
import torch
from joblib import Parallel, delayed
from problems import PHYSICAL
from scipy.stats import qmc
from suites import from_unit, physical_case
from timing import header, row
from trials import one_thread, relative_error, to_unit

from gpytorch_kb import BoundarySamples, KnownBoundary, KnownBoundaryGP

NAMES = [
    "Epidemic",
    "Predator and prey",
    "Drug level",
    "Real gas",
    "Heston put",
    "Projectile",
    "Duffing spring",
    "Pipe friction",
    "Rocket",
    "Radiating fin",
]
SIZES = (0.001, 0.02, 0.3)


def shifted(boundary, bounds, size, seed, error, keep=1.0):
    """The boundary's function times `keep`, plus a few random waves whose root mean square is `size`."""
    random = np.random.default_rng(seed)
    box = torch.from_numpy(bounds)
    slopes = random.normal(size=(bounds.shape[1], 4)) * 3 / bounds.shape[1] ** 0.5
    phases = random.uniform(0, 7, 4)

    def function(X):
        waves = np.sin(to_unit(X, bounds) @ slopes + phases).sum(1) / 2**0.5
        return keep * boundary.function(torch.from_numpy(X), (), box).numpy() + size * waves

    return KnownBoundary.from_numpy(boundary.fixed, function, error=error)


def half_of(samples, bounds):
    column = next(c for c in range(bounds.shape[1]) if c not in samples.fixed)
    kept = samples.X[:, column] < bounds[:, column].mean()
    return BoundarySamples(samples.X[kept], samples.y[kept])


def variants(case, seed):
    face = case.boundaries[0]
    spread = case.tests[0][1].std()
    samples = face.sampled(case.bounds, 30 * (case.bounds.shape[1] - len(face.fixed)), seed)
    return {
        "exact": [face],
        "none": [],
        **{f"{size:.1%}": [shifted(face, case.bounds, size * spread, seed, "infer")] for size in SIZES},
        "2.0% stated": [shifted(face, case.bounds, 0.02 * spread, seed, 0.02 * spread)],
        "wrong": [shifted(face, case.bounds, 2 * spread, seed, "infer", keep=0.0)],
        "sampled": [samples],
        "half sampled": [half_of(samples, case.bounds)],
    }


def beside(problem):
    """Runs within 2% of the first boundary."""
    unit = qmc.Sobol(problem.bounds.shape[1], seed=7).random(128)
    X = from_unit(unit, problem.bounds)
    for column, at in problem.boundaries[0].fixed.items():
        lower, upper = problem.bounds[:, column]
        X[:, column] = at + 0.02 * unit[:, column] * (upper - lower) * np.sign(lower + upper - 2 * at)
    return X, problem.simulate(X)


def measure(name, only):
    """For each variant, the error over the box and the coverage beside the face."""
    case = physical_case(name, None)
    found = {}
    near, truth = beside(PHYSICAL[name])
    with one_thread(), warnings.catch_warnings(action="ignore"):
        for seed, (X, y) in enumerate(case.designs):
            for label, boundaries in variants(case, seed).items():
                if not only or label in ("exact", "none", *only):
                    model = KnownBoundaryGP(X, y, boundaries, bounds=case.bounds).fit()
                    lower, upper = (end.numpy() for end in model.predict(near).interval(0.95))
                    error = relative_error(model.predict(case.tests[0][0]).mean.numpy(), case.tests[0][1])
                    found.setdefault(label, []).append((error, np.mean((lower <= truth) & (truth <= upper))))
    return {label: np.median(results, 0) for label, results in found.items()}


def table(title, results, figure):
    labels = list(results[0])
    header(title, "Simulator", *labels)
    figures = np.array([[figure(result, label) for label in labels] for result in results])
    for name, each in zip([*NAMES, "Median"], [*figures, np.median(figures, 0)], strict=True):
        row(name, *(f"{value:.2f}" for value in each))


if __name__ == "__main__":
    results = Parallel(-1)(delayed(measure)(name, sys.argv[1:]) for name in NAMES)
    table("Error over that with the exact boundary", results, lambda r, label: r[label][0] / r["exact"][0])
    table("Error over that with no boundary", results, lambda r, label: r[label][0] / r["none"][0])
    table("Coverage within 2% of the face", results, lambda r, label: r[label][1])
