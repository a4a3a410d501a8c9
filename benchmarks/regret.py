"""Bayesian optimisation's regret against runs. Run: python benchmarks/regret.py"""

import warnings

import numpy as np
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.test_functions import Hartmann
from gpytorch.mlls import ExactMarginalLogLikelihood
from timing import header, row
from workloads import points

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.acquisition import best_on_boundaries

PROBLEM, SEEDS, FIRST, REPORTED = Hartmann(3, negate=True), 10, 4, (4, 6, 8, 12, 16)
# The maximum is at (0.11, 0.56, 0.85), on neither face.
BOUNDARIES = [KnownBoundary({0: 1.0}, PROBLEM), KnownBoundary({2: 1.0}, PROBLEM)]


def stock(X, Y):
    return SingleTaskGP(X, Y[:, None], torch.full_like(Y[:, None], 1e-5))


def with_boundaries(X, Y, **options):
    return KnownBoundaryGP(X, Y, BOUNDARIES, bounds=PROBLEM.bounds, **options)


def with_gradients(X, Y):
    X = X.clone().requires_grad_()
    return with_boundaries(X, Y, train_dY=torch.autograd.grad(PROBLEM(X).sum(), X)[0])


def regrets(build, seed):
    torch.manual_seed(seed)
    known = -torch.inf if build is stock else best_on_boundaries(BOUNDARIES, PROBLEM.bounds)[1].item()
    X = points(FIRST, 3, seed)
    while len(X) < REPORTED[-1]:
        model = build(X, Y := PROBLEM(X))
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        improvement = LogExpectedImprovement(model, max(known, Y.max().item()))
        new, _ = optimize_acqf(
            improvement, PROBLEM.bounds, 1, 4, 256, {"maxiter": 30}, retry_on_optimization_warning=False
        )
        X = torch.cat([X, new])
    return [PROBLEM.optimal_value - max(known, PROBLEM(X[:count]).max().item()) for count in REPORTED]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    header(f"Median regret on Hartmann 3 over {SEEDS} seeds", "Model", *(f"{count} runs" for count in REPORTED))
    for name, build in {
        "SingleTaskGP": stock,
        "With boundaries": with_boundaries,
        "And gradients": with_gradients,
    }.items():
        row(name, *(f"{value:.2g}" for value in np.median([regrets(build, seed) for seed in range(SEEDS)], 0)))
