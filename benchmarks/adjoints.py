"""Gradients in many inputs: cost against the linear algebra, and accuracy. Run: python benchmarks/adjoints.py"""

import contextlib
import io
import warnings
from functools import partial

import numpy as np
import torch
from smt.surrogate_models import GEKPLS
from timing import duration, header, row, seconds, seconds_and_megabytes
from workloads import Workload, points, simulator, training_step

from gpytorch_kb import KnownBoundaryGP


def inversion(rows):
    matrix = torch.eye(rows, dtype=torch.float64) + 0.01
    return seconds(lambda: torch.cholesky_inverse(torch.linalg.cholesky(matrix)))


def steps():
    header("A likelihood step over the factorisation and inverse of all its rows", "Runs, inputs", "No boundary", "One")
    for runs, dim in ((10, 50), (30, 30), (50, 15), (100, 8)):
        works = [Workload(runs, dim, planes, gradients=True) for planes in ("none", "one")]
        each = [seconds(training_step(KnownBoundaryGP(w.X, w.Y, w.boundaries, train_dY=w.dY))) for w in works]
        row(f"{runs}, {dim}", *(f"{taken / inversion(runs * (dim + 1)):.2f}" for taken in each))


def few_directions(count):
    def function(X):
        dim = X.shape[-1]
        z = (X - 0.5) @ torch.from_numpy(np.random.default_rng(7).normal(size=(dim, count))) * 2.5 / dim**0.5
        return (
            torch.log(1 + torch.exp(z[..., 0] + z[..., 1] ** 2 / 2))
            + torch.cos(z[..., 1:].sum(-1))
            + z[..., -1] * z[..., 0] / 3
        )

    return function


def mostly_two_directions(X):
    return few_directions(2)(X) + 0.05 * (4 * X).cos().sum(-1) / X.shape[-1] ** 0.5


def gekpls(X, y, slopes, new):
    if X.shape[1] > 200:  # It builds a design of 2 d^3 numbers, which is 16 GB in 1,000 inputs.
        return torch.nan
    peer = GEKPLS(
        xlimits=np.tile([0.0, 1.0], (X.shape[1], 1)), n_comp=2, theta0=[1e-2] * 2, extra_points=2, print_global=False
    )
    peer.set_training_values(X.numpy(), y.numpy())
    for column, own in enumerate(slopes.T.numpy()):
        peer.set_training_derivatives(X.numpy(), own, column)
    with contextlib.redirect_stdout(io.StringIO()):
        peer.train()
        return torch.from_numpy(peer.predict_values(new.numpy())[:, 0])


def _fit(function, runs, dim, seed, unit):
    X = points(runs, dim, seed)
    new = points(300, dim, 99)
    models = []
    y = function(X)
    slopes = torch.func.vmap(torch.func.grad(function))(X)
    truth = function(new)
    model = partial(KnownBoundaryGP, X, y, train_dY=slopes, bounds=[[0] * dim, [1] * dim])
    taken, peak = seconds_and_megabytes(lambda: models.append(model().fit()))
    found = models[0].predict(new)
    errors = [
        ((mean - truth).square().mean().sqrt() / truth.std()).item() for mean in (found.mean, gekpls(X, y, slopes, new))
    ]
    lower, upper = found.interval(0.95)
    return *errors, ((lower <= truth) & (truth <= upper)).double().mean().item(), taken, taken / unit, peak


def fits():
    columns = "Our error", "GEKPLS", "Coverage", "Fit", "Inversions of 930 rows", "MB"
    header("The default fit, as medians over three designs", "Function", "Runs, inputs", *columns)
    unit = inversion(930)
    for label, function, runs, dim in (
        ("Every input matters", simulator, 30, 30),
        ("Two directions", few_directions(2), 24, 100),
        ("Two directions, and a little of every input", mostly_two_directions, 24, 150),
        ("Two directions", few_directions(2), 24, 1000),
        ("Four directions", few_directions(4), 24, 1000),
        ("Every input matters", simulator, 24, 1000),
    ):
        ours, peer, coverage, taken, inversions, peak = np.median(
            [_fit(function, runs, dim, s, unit) for s in range(3)], 0
        )
        row(
            label,
            f"{runs}, {dim:,}",
            f"{ours:.2g}",
            "too large" if np.isnan(peer) else f"{peer:.2g}",
            f"{coverage:.2f}",
            duration(taken),
            f"{inversions:.0f}",
            f"{peak:.0f}",
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    steps()
    fits()
