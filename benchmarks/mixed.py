"""Inputs that are categories, beside other ways to emulate them. Run: python benchmarks/mixed.py [--tuning]"""

import contextlib
import io
import itertools
import sys

import numpy as np
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import MixedSingleTaskGP
from gpytorch.mlls import ExactMarginalLogLikelihood
from scipy.stats import gmean, qmc
from simulators.mixed import HELD_OUT, MIXED, TUNING
from suites import SEEDS, remember
from timing import header, row
from trials import each, relative_error

from gpytorch_kb import KnownBoundaryGP

RUNS_PER_INPUT, RUNS_PER_LEVEL = 10, 4


def case(name, seed):
    problem = MIXED[name]
    X = problem.design(RUNS_PER_INPUT * len(problem.continuous) + RUNS_PER_LEVEL * sum(problem.counts), seed)
    points = problem.from_unit(qmc.Sobol(X.shape[1], seed=99).random(512))
    return problem, X, problem.simulate(X), points, problem.simulate(points)


def scaled(problem, X):
    """With the continuous columns in the unit cube."""
    first = len(problem.continuous)
    (lower, upper) = problem.bounds
    return np.column_stack([((X - lower) / (upper - lower))[:, :first], X[:, first:]])


def ours(name, seed):
    problem, X, y, points, truth = case(name, seed)
    found = KnownBoundaryGP(X, y, bounds=problem.bounds, levels=problem.levels).fit().predict(points)
    lower, upper = np.array(found.interval())
    return relative_error(found.mean.numpy(), truth), np.mean((lower <= truth) & (truth <= upper))


def one_hot(name, seed):
    problem, X, y, points, truth = case(name, seed)
    first = len(problem.continuous)

    def coded(X):
        indicators = (
            np.eye(count)[places.astype(int)] for count, places in zip(problem.counts, X.T[first:], strict=True)
        )
        return np.column_stack([X[:, :first], *indicators])

    bounds = np.transpose(problem.continuous + [(0, 1)] * sum(problem.counts))
    return relative_error(KnownBoundaryGP(coded(X), y, bounds=bounds).fit().predict_mean(coded(points)).numpy(), truth)


@remember
def botorch(name, seed):
    problem, X, y, points, truth = case(name, seed)
    torch.manual_seed(0)
    model = MixedSingleTaskGP(torch.tensor(scaled(problem, X)), torch.tensor(y)[:, None], list(problem.levels))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return relative_error(model.posterior(torch.tensor(scaled(problem, points))).mean.detach().numpy()[:, 0], truth)


@remember
def smt(name, seed):
    """The better of its kernel with one number for each category, and that with one for each level."""
    from smt.design_space import CategoricalVariable, DesignSpace, FloatVariable
    from smt.surrogate_models import KRG, MixIntKernelType

    problem, X, y, points, truth = case(name, seed)
    variables = [*(FloatVariable(0, 1) for _ in problem.continuous), *map(CategoricalVariable, problem.levels.values())]
    errors = []
    for kernel in (MixIntKernelType.GOWER, MixIntKernelType.CONT_RELAX):
        options = {"categorical_kernel": kernel, "hyper_opt": "Cobyla", "n_start": 3, "print_global": False}
        model = KRG(design_space=DesignSpace(variables), **options)
        with contextlib.redirect_stdout(io.StringIO()):
            model.set_training_values(scaled(problem, X), y)
            model.train()
            errors.append(relative_error(model.predict_values(scaled(problem, points))[:, 0], truth))
    return min(errors)


def compared(task):
    return *ours(*task), *(peer(*task) for peer in (botorch, smt, one_hot))


def main(names):
    found = np.reshape(each(compared, itertools.product(names, SEEDS)), (len(names), len(SEEDS), -1))
    error, coverage, *peers = np.median(found, 1).T
    table = np.column_stack([*(peers / error), np.min(peers, 0) / error, coverage, found[:, :, 1].min(1)])
    columns = "Gain over BoTorch", "Over SMT", "Over one-hot", "Over the best", "Coverage", "Worst design's"
    header("Categories", "Function", "Our error", *columns)
    for name, own, figures in zip(names, error, table, strict=True):
        row(name, f"{own:.2g}", *(f"{figure:.2f}" for figure in figures))
    for title, figures in {"Geometric mean": gmean(table), "Median": np.median(table, 0)}.items():
        row(title, "", *(f"{figure:.2f}" for figure in figures))


if __name__ == "__main__":
    main(list(TUNING if "--tuning" in sys.argv else HELD_OUT))
