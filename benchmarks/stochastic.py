"""Stochastic simulators, beside hetGPy. Run: python benchmarks/stochastic.py [section ...]"""

import contextlib
import io
import itertools
import sys
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.stats import gmean, qmc
from simulators.stochastic import HELD_OUT, STOCHASTIC
from suites import DATA_FOLDER, SEEDS, from_unit, inputs_and_outputs, read_table, remember
from timing import header, row, seconds
from trials import each, interval_score, relative_error, to_unit

from gpytorch_kb import KnownBoundaryGP

REPLICATES = 1, 5, 40
TEST_POINTS, TEST_DRAWS, SCORED_DRAWS = 128, 4000, 250
ATO = "Assemble to order"
ATO_REPLICATES = 10
"""Its file has no more."""


class Truth(NamedTuple):
    points: np.ndarray
    mean: np.ndarray
    error: np.ndarray
    """The standard error of that mean."""
    draws: np.ndarray
    """`draws x points`."""


def ato_table():
    X, Y = inputs_and_outputs(read_table(DATA_FOLDER, "ato"))
    order = np.random.default_rng(0).permutation(len(X))  # The file starts with the sites near the optimum.
    return X[order].astype(float), Y[order]


def bounds_of(name):
    return np.array([[1.0] * 8, [20.0] * 8]) if name == ATO else STOCHASTIC[name].bounds


@remember
def simulated_truth(name):
    problem = STOCHASTIC[name]
    random = np.random.default_rng(99)
    points = from_unit(qmc.Sobol(problem.bounds.shape[1], seed=99).random(TEST_POINTS), problem.bounds)
    tiled = np.tile(points, (SCORED_DRAWS, 1))
    draws = np.reshape([problem.simulate(tiled, random) for _ in range(TEST_DRAWS // SCORED_DRAWS)], (TEST_DRAWS, -1))
    return points, draws.mean(0), draws.std(0) / TEST_DRAWS**0.5, draws[:SCORED_DRAWS]


def truth_of(name):
    if name != ATO:
        return Truth(*simulated_truth(name))
    X, Y = (part[1000:] for part in ato_table())
    return Truth(X, Y.mean(1), Y.std(1, ddof=1) / ATO_REPLICATES**0.5, Y.T)


def runs_of(name, replicates, seed):
    """At 10 d sites."""
    if name == ATO:
        X, Y = (part[80 * seed : 80 * (seed + 1)] for part in ato_table())
        return X.repeat(min(replicates, ATO_REPLICATES), 0), Y[:, :replicates].flatten()
    problem = STOCHASTIC[name]
    dim = problem.bounds.shape[1]
    sites = from_unit(qmc.LatinHypercube(dim, seed=seed, optimization="random-cd").random(10 * dim), problem.bounds)
    return sites.repeat(replicates, 0), problem.simulate(sites.repeat(replicates, 0), np.random.default_rng(seed))


class Scores(NamedTuple):
    error: float
    interval_score: float
    """Of new runs."""
    loud_coverage: float
    quiet_width: float
    """Over that of the draws' own central 95%."""
    mean_coverage: float


def scores(truth, mean, for_mean, for_runs):
    """From a mean, and the ends of the 95% intervals for it and for a new run."""
    order = truth.draws.var(0).argsort()
    (lower, upper) = for_runs
    quiet = order[: len(order) // 5]
    loud = order[-len(order) // 5 :]
    covered = (lower <= truth.draws) & (truth.draws <= upper)
    width = np.median(((upper - lower) / (2 * 1.96 * truth.draws.std(0, ddof=1) + 1e-300))[quiet])
    reach = np.where(truth.mean > mean, for_mean[1] - mean, mean - for_mean[0])
    mean_coverage = np.mean(np.abs(truth.mean - mean) <= np.hypot(reach, 1.96 * truth.error))
    score = interval_score(lower, upper, truth.draws)
    return Scores(relative_error(mean, truth.mean), score, covered[:, loud].mean(), width, mean_coverage)


def ours(name, replicates, seed, with_boundaries=False, noise="infer"):
    boundaries = STOCHASTIC[name].boundaries if with_boundaries else []
    truth = truth_of(name)
    model = KnownBoundaryGP(
        *runs_of(name, replicates, seed), boundaries, bounds=bounds_of(name), train_Yvar=noise
    ).fit()
    mean, run = (model.predict(truth.points, observation_noise=noisy) for noisy in (False, True))
    return scores(truth, mean.mean.numpy(), *(np.array(own.interval()) for own in (mean, run)))


def fitted_hetgp(unit, y):
    """Its own limits on the lengthscales are too short for most of these simulators."""
    from hetgpy import hetGP

    model = hetGP()
    with contextlib.redirect_stdout(io.StringIO()):
        model.mle(unit, y, lower=np.full(unit.shape[1], 0.05), upper=np.full(unit.shape[1], 30.0), covtype="Matern5_2")
    return model


@remember
def hetgp(name, replicates, seed):
    (X, y) = runs_of(name, replicates, seed)
    truth = truth_of(name)
    bounds = bounds_of(name)
    found = fitted_hetgp(to_unit(X, bounds), (y - y.mean()) / y.std()).predict(to_unit(truth.points, bounds))
    mean = y.mean() + y.std() * found["mean"]
    sides = 1.96 * y.std() * np.array([[-1], [1]])
    ends = (mean + sides * np.sqrt(np.maximum(own, 0)) for own in (found["sd2"], found["sd2"] + found["nugs"]))
    return list(scores(truth, mean, *ends))


def compared(task):
    """Medians over the designs: hetGPy's scores, ours, and ours with any boundary."""
    has_boundary = task[0] != ATO and STOCHASTIC[task[0]].boundaries
    told = partial(ours, with_boundaries=True) if has_boundary else lambda *_: [np.nan] * len(Scores._fields)
    return [Scores(*np.median([fit(*task, seed) for seed in SEEDS], 0)) for fit in (hetgp, ours, told)]


COLUMNS = {
    "Gain": lambda peer, own, told: peer.error / own.error,
    "Gain from the boundary": lambda peer, own, told: own.error / told.error,
    "Interval score over hetGPy's": lambda peer, own, told: own.interval_score / peer.interval_score,
    "Loud coverage": lambda peer, own, told: own.loud_coverage,
    "Quiet width": lambda peer, own, told: own.quiet_width,
    "Coverage of the mean": lambda peer, own, told: own.mean_coverage,
    "The same, with the boundary": lambda peer, own, told: told.mean_coverage,
}


def accuracy():
    names = *STOCHASTIC, *[ATO] * (DATA_FOLDER / "ato.csv").exists()
    tasks = list(itertools.product(names, REPLICATES))
    table = np.array([[column(*found) for column in COLUMNS.values()] for found in each(compared, tasks)])
    header("Stochastic simulators", "Simulator", "Replicates", *COLUMNS)
    for (name, replicates), figures in zip(tasks, table, strict=True):
        replicates = min(replicates, ATO_REPLICATES) if name == ATO else replicates
        row(
            name + " (held out)" * (name in HELD_OUT), replicates, *("" if np.isnan(x) else f"{x:.2f}" for x in figures)
        )
    summaries = {"Geometric mean": partial(gmean, nan_policy="omit"), "Median": np.nanmedian}
    for title, summary in (summaries | {"Least": np.nanmin, "Most": np.nanmax}).items():
        row(title, "", *(f"{x:.2f}" for x in summary(table, 0)))


def speed():
    problem = STOCHASTIC["Harvest"]
    random = np.random.default_rng(0)
    sites = from_unit(qmc.LatinHypercube(4, seed=0).random(2000), problem.bounds)
    header("A fit to 2,000 sites", "Replicates", "Our seconds", "hetGPy's")
    for replicates in (10, 100):
        X = sites.repeat(replicates, 0)
        y = problem.simulate(X, random)
        own = seconds(lambda X=X, y=y: KnownBoundaryGP(X, y, bounds=problem.bounds).fit().predict(X[:1]))
        peer = partial(fitted_hetgp, to_unit(X, problem.bounds), (y - y.mean()) / y.std())
        row(replicates, f"{own:.1f}", f"{seconds(peer):.1f}" if replicates == 10 else "")


if __name__ == "__main__":
    sections = {section.__name__: section for section in (accuracy, speed)}
    for chosen in sys.argv[1:] or sections:
        sections[chosen]()
