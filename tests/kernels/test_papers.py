"""The closed forms of Vernon, Jackson and Cumming, and the results of their R package."""

import itertools

import numpy as np
import pytest
import torch
from helpers import close, figures, pair, points, rbf
from oracle import Wave

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.test_functions import Toy2D, Toy3D

THETA, SIGMA2, LEVEL = torch.tensor([0.4, 0.7, 0.55, 0.9, 0.6], dtype=torch.float64), 1.7, 0.3
WAVE, X = Wave(5), points(7, 5)


def r(columns, first, second=0.0):
    """The correlation in some columns, between all pairs of rows."""
    second = torch.as_tensor(second, dtype=torch.float64)
    second = second.expand(1, 5) if second.ndim == 0 else second
    return torch.exp(-((first[:, None] - second[None]) / THETA)[..., columns].square().sum(-1))


def gap(fixed):
    return WAVE(KnownBoundary(fixed, 0.0).project(X)) - LEVEL


@pytest.fixture(params=["modules", "model"])
def moments(request):
    def find(planes):
        boundaries = [WAVE.boundary(fixed) for fixed in planes]
        if request.param == "model":
            options = {"lengthscale": THETA / 2**0.5, "outputscale": SIGMA2, "trend": LEVEL, "kernel": "rbf"}
            found = KnownBoundaryGP(None, None, boundaries, **options).predict(X, full_cov=True)
            return found.mean, found.covariance, found.variance
        mean, covar = pair(boundaries, rbf(THETA / 2**0.5, SIGMA2))
        mean.base_mean.constant = torch.tensor(LEVEL, dtype=torch.float64)
        return mean(X), covar(X).to_dense(), covar(X, diag=True)

    return find


def check(found, mean, covariance):
    for actual, expected in zip(found, (mean, covariance, covariance.diagonal()), strict=True):
        close(actual, expected, 1e-12)


def test_one_boundary(moments):
    a = r([0], X)
    check(moments([{0: 0}]), LEVEL + a[:, 0] * gap({0: 0}), SIGMA2 * (r([0], X, X) - a * a.T) * r([1, 2, 3, 4], X, X))


def test_two_perpendicular_boundaries(moments):
    a, b = r([0], X), r([1], X)
    mean = LEVEL + a[:, 0] * gap({0: 0}) + b[:, 0] * gap({1: 0}) - (a * b)[:, 0] * gap({0: 0, 1: 0})
    covariance = SIGMA2 * (r([0], X, X) - a * a.T) * (r([1], X, X) - b * b.T) * r([2, 3, 4], X, X)
    check(moments([{0: 0}, {1: 0}]), mean, covariance)


@pytest.mark.parametrize("far", [1.0, 0.25])
def test_two_parallel_boundaries(moments, far):
    a, b, c = r([0], X), r([0], X, far), torch.exp(-((far / THETA[0]) ** 2))
    mean = LEVEL + ((a - b * c)[:, 0] * gap({0: 0}) + (b - a * c)[:, 0] * gap({0: far})) / (1 - c**2)
    braces = r([0], X, X) * (1 - c**2) - a * a.T - b * b.T + c * (a * b.T + b * a.T)
    check(moments([{0: 0}, {0: far}]), mean, SIGMA2 * r([1, 2, 3, 4], X, X) * braces / (1 - c**2))


def test_many_perpendicular_boundaries_of_differing_dimension(moments):
    blocks, mean, covariance = [[0], [1, 2], [3]], LEVEL, SIGMA2 * r([4], X, X)
    for size in (1, 2, 3):
        for chosen in itertools.combinations(blocks, size):
            columns = sum(chosen, [])
            mean = mean + (-1) ** (size + 1) * r(columns, X)[:, 0] * gap(dict.fromkeys(columns, 0))
    for block in blocks:
        covariance = covariance * (r(block, X, X) - r(block, X) * r(block, X).T)
    check(moments([dict.fromkeys(block, 0) for block in blocks]), mean, covariance)


R_FUNCTIONS = {
    "toy2d": Toy2D().simulate,
    "toy3d": Toy3D().simulate,
    "d5": lambda x: (
        1 + (2 * x[:, 0] + x[:, 1] * x[:, 2]).sin() + 0.5 * (x[:, 3] - 2 * x[:, 4]).cos() * (0.3 * x[:, 0]).exp()
    ),
}


@pytest.mark.parametrize("case", figures("kbe"), ids=lambda case: case["f"])
def test_the_r_package(case):
    """Figures from S. E. Jackson's KBE 0.1.0. It has no update by runs, so the ordinary one was applied to them."""
    f, runs = R_FUNCTIONS[case["f"]], torch.tensor(case["runs"], dtype=torch.float64).view(-1, len(case["theta"]))
    planes = [KnownBoundary(dict(zip(*plane, strict=True)), f) for plane in case["planes"]]
    options = {"trend": case["level"], "lengthscale": np.array(case["theta"]) / 2**0.5, "outputscale": case["variance"]}
    found = KnownBoundaryGP(runs, f(runs), planes, **options).predict(case["at"], full_cov=True)
    close(found.mean, case["mean"], 1e-6 if len(runs) else 1e-10)
    close(found.covariance, case["covariance"], 1e-6 if len(runs) else 1e-10)
