"""Designs and the optimiser, beside their peers. Run: python benchmarks/designs.py [section ...]"""

import contextlib
import os
import sys
import warnings

import numpy as np
import torch
from botorch import test_functions
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from gpytorch.mlls import ExactMarginalLogLikelihood
from joblib import Parallel, delayed
from problems import PHYSICAL
from scipy.optimize import minimize
from scipy.stats import gmean
from suites import physical_case
from timing import header, row
from trials import one_thread, relative_error

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.design import maximin_latin_hypercube, sequential_design, v_optimal

SEEDS = range(5)
UNSEEN = ["Predator and prey", "Drug level", "Catalyst pellet", "Duffing spring", "Kepler orbit", "Tuned mass damper"]
"""They played no part in tuning the designs or the fit."""


def over_seeds(function, names):
    """The medians, with a row for each name."""

    def quietly(name, seed):
        with one_thread(), warnings.catch_warnings(action="ignore"):
            return function(name, seed)

    found = Parallel(-1)(delayed(quietly)(name, seed) for name in names for seed in SEEDS)
    return np.median(np.reshape(found, (len(names), len(SEEDS), -1)), 1)


def _designs(name, seed):
    problem = PHYSICAL[name]
    (points, truth) = physical_case(name, None).tests[0]
    dim = problem.bounds.shape[1]
    known = {"boundaries": problem.boundaries, "bounds": problem.bounds}
    empty = KnownBoundaryGP(None, None, **known).fit()
    designs = maximin_latin_hypercube(problem.bounds, 10 * dim, seed), v_optimal(empty, 10 * dim, seed=seed)
    models = [KnownBoundaryGP(X, problem.simulate(X.numpy()), **known).fit() for X in designs]
    models.append(sequential_design(empty, lambda x: problem.simulate(x.numpy()), 10 * dim, dim, seed=seed))
    return [relative_error(model.predict(points).mean.numpy(), truth) for model in models]


def designs():
    header("Gains over a Latin hypercube of 10 d runs", "Simulator", "`v_optimal`", "`sequential_design`")
    errors = over_seeds(_designs, UNSEEN)
    gains = errors[:, :1] / errors[:, 1:]
    for name, each in zip(
        [*UNSEEN, "Median", "Geometric mean"], [*gains, np.median(gains, 0), gmean(gains)], strict=True
    ):
        row(name, *(f"{gain:.2f}" for gain in each))


def on_cube(function, lower, upper):
    return lambda unit: function(lower + (upper - lower) * unit)


def packaged(problem, *ends):
    return problem.dim, on_cube(lambda X: problem._evaluate_true(X) - problem.optimal_value, *ends or problem.bounds)


def _turned(X):
    """About a point inside the cube, onto oblique axes, so that no method gains from symmetry or from a corner."""
    random = np.random.default_rng(0)
    centre = random.uniform(-0.4, 0.4, X.shape[-1])
    axes = np.linalg.qr(random.normal(size=(X.shape[-1],) * 2))[0]
    return (X - torch.from_numpy(centre)) @ torch.from_numpy(axes)


def _bowl(X):
    """Its curvatures span a factor of 100."""
    return (_turned(X) * torch.logspace(0, 1, X.shape[-1])).square().add(1).sqrt().sub(1).sum(-1)


def _exponentials(X):
    z = _turned(X)
    return ((z.exp() - z - 1) * torch.arange(1, X.shape[-1] + 1)).sum(-1)


SMOOTH = {
    "Rosenbrock, 10 inputs": packaged(test_functions.Rosenbrock(10), -2, 2),
    "Sum of exponentials, 15 inputs": (15, on_cube(_exponentials, -2, 2)),
    "Powell, turned, 20 inputs": (20, on_cube(lambda X: test_functions.Powell(20)._evaluate_true(_turned(X)), -2, 2)),
    "Skewed bowl, 30 inputs": (30, on_cube(_bowl, -1, 1)),
}
MULTIMODAL = {
    "Branin": packaged(test_functions.Branin()),
    "Hartmann, 3 inputs": packaged(test_functions.Hartmann(3)),
    "Levy, 4 inputs": packaged(test_functions.Levy(4)),
    "Hartmann, 6 inputs": packaged(test_functions.Hartmann(6)),
}
RUNS = 30


def adjoint(function):
    def simulator(x):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            value = function(x)
            return value.detach(), torch.autograd.grad(value.sum(), x)[0]

    return simulator


def ours(simulator, dim, seed, first=None, boundaries=()):
    runs = (None, None) if first is None else (first, simulator(first)[0])
    slopes = None if first is None else simulator(first)[1]
    start = KnownBoundaryGP(*runs, boundaries, train_dY=slopes, bounds=[[0] * dim, [1] * dim])
    return (
        sequential_design(start, simulator, RUNS - (first is not None), goal="minimize", seed=seed)
        .train_targets.min()
        .item()
    )


def _smooth(name, seed):
    dim, function = SMOOTH[name]
    simulator = adjoint(function)
    first = np.random.default_rng(seed).random((1, dim))
    values = []

    def counted(x):
        if len(values) == RUNS:
            raise StopIteration
        value, gradient = simulator(torch.from_numpy(x)[None])
        values.append(value.item())
        return value.item(), gradient[0].numpy()

    with contextlib.suppress(StopIteration):
        minimize(counted, first[0], jac=True, method="L-BFGS-B", bounds=[(0, 1)] * dim)
    return ours(simulator, dim, seed, torch.from_numpy(first)), min(values)


def stock_search(function, dim, seed):
    torch.manual_seed(seed)
    X = torch.quasirandom.SobolEngine(dim, scramble=True, seed=seed).draw(dim + 2, dtype=torch.float64)
    while len(X) < RUNS:
        model = SingleTaskGP(X, -function(X)[:, None])
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        improvement = LogExpectedImprovement(model, -function(X).min())
        X = torch.cat([X, optimize_acqf(improvement, X.new_tensor([[0] * dim, [1] * dim]), 1, 8, 512)[0]])
    return function(X).min().item()


def _multimodal(name, seed):
    dim, function = MULTIMODAL[name]
    plain = ours(function, dim, seed)
    face = ours(function, dim, seed, boundaries=[KnownBoundary({0: 0.0}, function)])
    return plain, face, ours(adjoint(function), dim, seed), stock_search(function, dim, seed)


def smooth():
    header(f"Regret after {RUNS} adjoint runs from one random start", "Function", "Ours", "L-BFGS-B", "Ratio")
    for name, (own, peer) in zip(SMOOTH, over_seeds(_smooth, SMOOTH), strict=True):
        row(name, f"{own:.2g}", f"{peer:.2g}", f"{own / peer:.2f}")


def multimodal():
    header(f"Regret after {RUNS} runs", "Function", "Ours", "With a known face", "With gradients", "Stock LogEI")
    for name, regrets in zip(MULTIMODAL, over_seeds(_multimodal, MULTIMODAL), strict=True):
        row(name, *(f"{max(regret, 1e-6):.2g}" for regret in regrets))


if __name__ == "__main__":
    os.environ["TQDM_DISABLE"] = "1"
    sections = {section.__name__: section for section in (designs, smooth, multimodal)}
    for chosen in sys.argv[1:] or sections:
        sections[chosen]()
