"""Posteriors from few runs, beside PyVBMC and surmise. Run: python benchmarks/calibration.py [--tuning]"""

import contextlib
import io
import itertools
import os
import sys
from typing import NamedTuple

import numpy as np
from scipy.special import softmax
from scipy.stats import ks_2samp, qmc, uniform
from simulators.inverse import HELD_OUT, INVERSE, TUNING
from suites import SEEDS, from_unit, remember
from timing import header, row
from trials import each, timed

from gpytorch_kb import KnownBoundaryGP
from gpytorch_kb.analysis import Calibration
from gpytorch_kb.design import sequential_design

RUNS_PER_INPUT, PEERS_RUNS_PER_INPUT = 8, 16
CHAINS, STEPS = 4000, 1200


def truth_and_observed(name, seed):
    problem = INVERSE[name]
    random = np.random.default_rng(seed)
    truth = from_unit(random.uniform(0.1, 0.9, (1, len(problem.ends))), problem.bounds)
    exact = problem.simulate(truth)[0]
    return truth[0], exact + problem.error * random.normal(size=exact.shape)


def log_likelihood(name, seed):
    problem = INVERSE[name]
    observed = truth_and_observed(name, seed)[1]
    return lambda X: -0.5 * np.square((problem.simulate(X) - observed) / problem.error).sum(1)


@remember
def reference(name, seed):
    """Differential-evolution Metropolis on the simulator itself, which shares no code with the package."""
    bounds = INVERSE[name].bounds
    density = log_likelihood(name, seed)
    random = np.random.default_rng(seed)
    X = from_unit(random.random((CHAINS, bounds.shape[1])), bounds)
    logs = density(X)
    heat = 0.0
    for step in range(STEPS):
        if step <= 400 and step % 10 == 0:
            rows = random.choice(CHAINS, CHAINS, p=softmax((10 ** (step / 100 - 4) - heat) * logs))
            X = X[rows]
            logs = logs[rows]
            heat = 10 ** (step / 100 - 4)
        reach = random.choice([0.03, 0.1, 0.3, 0.6, 1.0], (CHAINS, 1))
        trial = X + reach * (X[random.permutation(CHAINS)] - X[random.permutation(CHAINS)])
        found = np.where((trial == trial.clip(*bounds)).all(1), density(trial.clip(*bounds)), -np.inf)
        is_taken = heat * (found - logs) > np.log(random.random(CHAINS))
        X[is_taken] = trial[is_taken]
        logs[is_taken] = found[is_taken]
    return X


def distance(samples, name, seed):
    return ks_2samp(samples, reference(name, seed), method="asymp").statistic.max()


class Study(NamedTuple):
    distance: float
    coverage: float
    """The share of the true parameters that are in their 90% intervals."""
    seconds: float
    sampling_seconds: float


def ours(name, seed):
    problem = INVERSE[name]
    truth, observed = truth_and_observed(name, seed)
    question = Calibration(observed, problem.error**2)
    dim = len(truth)

    def emulate():
        empty = KnownBoundaryGP(np.empty((0, dim)), np.empty((0, len(observed))), bounds=problem.bounds)
        options = {"batch_size": dim, "goal": question, "seed": seed}
        return sequential_design(empty, lambda x: problem.simulate(x.numpy()), RUNS_PER_INPUT * dim, **options)

    model, seconds = timed(emulate)
    posterior, sampling_seconds = timed(question.posterior, model, seed)
    samples = posterior.samples.numpy()
    lower, upper = np.quantile(samples, [0.05, 0.95], 0)
    coverage = np.mean((lower <= truth) & (truth <= upper))
    return Study(distance(samples, name, seed), coverage, seconds + sampling_seconds, sampling_seconds)


@remember
def pyvbmc(name, seed, runs=None):
    """Its distance, runs and seconds. Without a number of runs, it stops by its own rule."""
    from pyvbmc import VBMC

    bounds = INVERSE[name].bounds
    density = log_likelihood(name, seed)
    np.random.seed(seed)
    start, *plausible = from_unit(np.array([[0.5], [0.1], [0.9]]), bounds)[:, None]
    options = {"display": "off"} | ({"max_fun_evals": runs} if runs else {})
    with contextlib.redirect_stdout(io.StringIO()):
        method = VBMC(lambda x: density(np.atleast_2d(x)).item(), start, *bounds[:, None], *plausible, options)
        (fitted, results), seconds = timed(method.optimize)
    return distance(fitted.sample(CHAINS)[0], name, seed), results["func_count"], seconds


@remember
def surmise(name, seed, runs):
    """Its principal-component GP on a Latin hypercube, and its own parallel tempering."""
    from surmise import set_RNG
    from surmise.calibration import calibrator
    from surmise.emulation import emulator

    problem = INVERSE[name]
    observed = truth_and_observed(name, seed)[1]
    dim = len(problem.ends)
    random = np.random.default_rng(seed)
    set_RNG(random)
    unit = qmc.LatinHypercube(dim, seed=seed, optimization="random-cd").random(runs)
    places = np.arange(len(observed))[:, None]
    variances = np.full(len(observed), problem.error**2)
    sampler = {"sampler": "PTLMC", "nSamples": CHAINS, "theta0": None, "verbose": False}
    sampler |= {"nChains": 16, "samplesPerChain": 500, "nTemperatures": 32, "maxTemperature": 30}

    class Prior:
        lpdf = staticmethod(lambda theta: uniform.logpdf(theta).sum(1, keepdims=True))
        rnd = staticmethod(lambda count: random.random((count, dim)))

    with contextlib.redirect_stdout(io.StringIO()):
        fitted = emulator(places, unit, problem.simulate(from_unit(unit, problem.bounds)).T, method="PCGPwM")
        found = calibrator(places, observed, variances, Prior, sampler, fitted, "directbayeswoodbury")
    return distance(from_unit(found.theta.rnd(CHAINS), problem.bounds), name, seed)


def peers(name):
    """On the first set of observations."""
    runs = PEERS_RUNS_PER_INPUT * len(INVERSE[name].ends)
    return surmise(name, 0, runs), pyvbmc(name, 0, runs)[0], *pyvbmc(name, 0)


def exact_coverage(name, seed):
    """That of MCMC on the simulator, which misses by chance too."""
    truth = truth_and_observed(name, seed)[0]
    lower, upper = np.quantile(reference(name, seed), [0.05, 0.95], 0)
    return np.mean((lower <= truth) & (truth <= upper))


def main(names):
    tasks = list(itertools.product(names, SEEDS))
    studies = np.reshape(each(lambda task: ours(*task), tasks), (len(names), len(SEEDS), -1))
    others = each(peers, names)
    columns = "Ours (worst)", "surmise, 16 d runs", "PyVBMC, 16 d runs", "PyVBMC, until it stops (runs)"
    header("The largest Kolmogorov distance of a marginal", "Problem", "Parameters", *columns)
    for name, own, (*theirs, last, runs, _) in zip(names, studies[..., 0], others, strict=True):
        cells = (f"{figure:.2f}" for figure in theirs)
        row(name, len(INVERSE[name].ends), f"{np.median(own):.3f} ({own.max():.3f})", *cells, f"{last:.2f} ({runs})")
    medians = (f"{figure:.2f}" for figure in np.median(others, 0)[:3])
    row("Median", "", f"{np.median(studies[..., 0]):.3f} ({studies[..., 0].max():.3f})", *medians)

    header("Processor seconds", "Problem", "Our whole study", "Our last sampling", "PyVBMC, until it stops")
    for name, own, (*_, seconds) in zip(names, np.median(studies, 1), others, strict=True):
        row(name, f"{own[2]:.0f}", f"{own[3]:.1f}", f"{seconds:.0f}")

    header("The share of the true parameters in their 90% intervals", "Ours", "MCMC on the simulator")
    row(f"{studies[..., 1].mean():.2f}", f"{np.mean([exact_coverage(*task) for task in tasks]):.2f}")


if __name__ == "__main__":
    os.environ["TQDM_DISABLE"] = "1"
    main(list(TUNING if "--tuning" in sys.argv else HELD_OUT))
