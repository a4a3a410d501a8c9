"""Failure probabilities and outputs' distributions. Run: python benchmarks/risks.py [section ...] [--tuning]"""

import itertools
import os
import sys

import numpy as np
from scipy import stats
from simulators.risks import FOUR_BRANCHES, HELD_OUT, RISKS, TUNING
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel
from suites import SEEDS, remember
from timing import header, row
from trials import each

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.analysis import Exceedance, propagate, sobol_indices
from gpytorch_kb.design import propose, sequential_design

CLOSE = 0.05
BRANCH_SEEDS = range(5, 10)
"""The spread that runs are planned for was chosen on the first five."""


@remember
def reference(name):
    """A threshold whose chance is near 1e-4, and that chance, by importance sampling on the simulator itself."""
    problem = RISKS[name]
    random = np.random.default_rng(0)
    normal = random.normal(size=(2_000_000, len(problem.inputs)))
    values = problem.simulate(problem.from_normal(normal))
    threshold = np.quantile(values, 1 - 1e-4)
    failures = normal[values > threshold]
    proposal = stats.multivariate_normal(failures.mean(0), np.cov(failures.T) + np.eye(normal.shape[1]) / 2)
    normal = proposal.rvs(1_000_000, random).clip(-8, 8)
    weights = np.exp(stats.norm.logpdf(normal).sum(1) - proposal.logpdf(normal))
    return threshold, np.mean(weights * (problem.simulate(problem.from_normal(normal)) > threshold))


def probability(name, has_boundary, seed):
    """The boundary is the face where the first input is at its lower bound."""
    problem = RISKS[name]
    (threshold, truth) = reference(name)
    dim = len(RISKS[name].inputs)
    boundaries = [KnownBoundary.from_numpy({0: problem.bounds[0, 0]}, problem.simulate)] * has_boundary
    question = Exceedance(threshold, problem.inputs)
    empty = KnownBoundaryGP(None, None, boundaries, bounds=problem.bounds)
    model = sequential_design(empty, problem.simulate, (4 if has_boundary else 6) * dim, 2, goal=question, seed=seed)
    found = question.probability(model, seed)
    lower, upper = found.interval()
    return abs(found.mean.item() / truth - 1), lower <= truth <= upper, (upper / lower).item()


def probabilities(names):
    each(reference, names)
    found = each(lambda task: probability(*task), itertools.product(names, (False, True), SEEDS))
    found = np.reshape(np.array(found, dtype=float), (len(names), 2, len(SEEDS), -1))
    header(
        "A probability near 1e-4: median error (worst)",
        "Problem",
        "6 d runs",
        "4 d, with a face",
        "Coverage",
        "Upper end over lower",
    )
    for name, own in zip([*names, "All"], [*found, found.swapaxes(0, 1).reshape(2, -1, 3)], strict=True):
        errors = (f"{np.median(each):.1%} ({each.max():.1%})" for each in own[..., 0])
        row(name, *errors, f"{own[..., 1].mean():.2f}", f"{np.median(own[..., 2]):.2f}")


def runs_until_close(estimates, truth):
    """From a dict by number of runs: the least number from which all are close, or infinity."""
    far = [runs for runs, estimate in estimates.items() if abs(estimate / truth - 1) > CLOSE]
    return min((runs for runs in estimates if runs > max(far, default=0)), default=np.inf)


@remember
def ak_mcs(seed):
    """Echard, Gayton and Lemaire's method, judged against its own Monte Carlo points."""
    points = np.random.default_rng(seed).normal(size=(300_000, 2))
    estimates = {}
    X = points[:12]
    truth = np.mean(FOUR_BRANCHES.simulate(points) > 0)
    points = points[np.hypot(*points.T) > 2]  # The rest are plainly safe, and only slow it down.
    while len(X) < 120:
        model = GaussianProcessRegressor(ConstantKernel() * RBF([1.0, 1.0]), alpha=1e-8, normalize_y=True)
        mean, stddev = model.fit(X, FOUR_BRANCHES.simulate(X)).predict(points, return_std=True)
        estimates[len(X)] = np.sum(mean > 0) / 300_000
        X = np.vstack([X, points[np.argmin(np.abs(mean) / stddev.clip(1e-12))]])
    return runs_until_close(estimates, truth)


def our_four_branches(seed):
    question = Exceedance(0.0, FOUR_BRANCHES.inputs)
    X = np.empty((0, 2))
    estimates = {}
    while len(X) <= 48:
        model = KnownBoundaryGP(X, FOUR_BRANCHES.simulate(X), bounds=FOUR_BRANCHES.bounds).fit()
        estimates[len(X)] = question.probability(model, seed).mean.item() if len(X) >= 12 else 0.0
        X = np.vstack([X, propose(model, 2, question, seed=seed)])
    return runs_until_close(estimates, 2.2228e-3)


def four_branches(_):
    header("Four branches: runs until the estimate stays within 5%", "Method", "Median", "Worst")
    for title, method in {"Ours": our_four_branches, "AK-MCS": ak_mcs}.items():
        row(title, *(f"{runs:.0f}" for runs in np.quantile(each(method, BRANCH_SEEDS), [0.5, 1], method="nearest")))


def spread(name):
    """Whether each statistic's interval holds Monte Carlo's, and each error."""
    problem = RISKS[name]
    chances = [0.05, 0.5, 0.99]
    dim = len(RISKS[name].inputs)
    X = problem.from_normal(1.5 * stats.norm.ppf(stats.qmc.LatinHypercube(dim, seed=0).random(6 * dim)))
    model = KnownBoundaryGP(X, problem.simulate(X), bounds=problem.bounds).fit()
    values = problem.simulate(problem.from_normal(stats.norm.ppf(stats.qmc.Sobol(dim, seed=0).random(2**20))))
    indices = stats.sobol_indices(func=lambda X: problem.simulate(X.T), n=2**17, dists=problem.inputs, rng=0)
    found = propagate(model, problem.inputs)
    shares = sobol_indices(model, inputs=problem.inputs)
    moments = [
        (found.mean, values.mean()),
        (found.stddev, values.std()),
        (found.quantile(chances), np.quantile(values, chances)),
    ]
    figures = []
    for pairs, unit in (
        (moments, values.std()),
        ([(shares.first, indices.first_order), (shares.total, indices.total_order)], 1),
    ):
        mean, lower, upper, truth = np.hstack(
            [np.reshape([own.mean, *own.interval(), true], (4, -1)) for own, true in pairs]
        )
        slack = 1e-3 * unit  # Monte Carlo's own error.
        figures += [np.mean((lower - slack <= truth) & (truth <= upper + slack)), np.abs(mean - truth).max() / unit]
    return figures


def spreads(names):
    header(
        "Statistics from 6 d runs",
        "Problem",
        "Moments and quantiles covered",
        "Largest error",
        "Indices covered",
        "Largest error",
    )
    for name, figures in zip(names, each(spread, names), strict=True):
        row(name, *(f"{figure:.{digits}f}" for figure, digits in zip(figures, (2, 3, 2, 3), strict=True)))


if __name__ == "__main__":
    os.environ["TQDM_DISABLE"] = "1"
    sections = {section.__name__: section for section in (probabilities, four_branches, spreads)}
    for chosen in [argument for argument in sys.argv[1:] if argument != "--tuning"] or sections:
        sections[chosen](list(TUNING if "--tuning" in sys.argv else HELD_OUT))
