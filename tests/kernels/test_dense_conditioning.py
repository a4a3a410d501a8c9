from functools import cache

import mpmath as mp
import numpy as np
import pytest
import torch
from helpers import close, pair, points, rbf, slack, unit_box
from oracle import Oracle, Wave, random_boundaries, row, stationary

from gpytorch_kb import (
    DerivativeKernel,
    DerivativeMean,
    Derivatives,
    KnownBoundary,
    KnownBoundaryGP,
    ProductMaternKernel,
    derivative_rows,
)


@pytest.mark.parametrize("seed", range(24))
def test_random_boundary_sets_in_the_modules(seed):
    random = np.random.default_rng(seed)
    dim, kernel = random.integers(2, 5), ("rbf", "matern52", "rbf", "matern32")[seed % 4]
    wave, lengthscale = Wave(dim, seed), random.uniform(0.3, 1.6, dim)
    boundaries = random_boundaries(random, wave, derivatives=seed % 3 == 0)
    base = None if kernel == "rbf" else ProductMaternKernel(2.5 if kernel == "matern52" else 1.5, dim)
    mean, covar = pair(boundaries, rbf(lengthscale, 1.3, base))
    X = points(4, int(dim), seed)
    X[0] = boundaries[-1].project(X[0])
    wrts = [(), (), (0,), (0, 1)]
    oracle = Oracle(stationary(kernel, lengthscale), boundaries, wave, 1.3)
    expected = oracle.predict([row(x, wrt) for x, wrt in zip(X, wrts, strict=True)])
    rows = torch.cat([derivative_rows(x[None], wrt) for x, wrt in zip(X, wrts, strict=True)])
    close(DerivativeMean(mean)(rows), expected[0], 1e-9)
    close(DerivativeKernel(covar)(rows).to_dense(), expected[1], 1e-9)
    close(DerivativeKernel(covar)(rows, diag=True), expected[1].diagonal(), 1e-9)
    close(mean(X[:2]), expected[0][:2], 1e-10)
    close(covar(X[:2]).to_dense(), expected[1][:2, :2], 1e-11)


@pytest.mark.parametrize("seed", range(18))
def test_values_slopes_and_curvatures_in_the_model(seed):
    random = np.random.default_rng(100 + seed)
    dim, kernel, trend = 2 + seed % 2, ("rbf", "matern52")[seed % 4 // 2], ("constant", "linear", 0.4)[seed % 3]
    wave, lengthscale = Wave(dim, seed), random.uniform(0.3, 0.8, dim)
    boundaries = random_boundaries(random, wave, derivatives=True)[:2] if seed < 14 else []
    X, sites, tests = points(4, dim, seed), points(2, dim, seed + 1), points(2, dim, seed + 2)
    dY = wave.gradient(X).masked_fill(torch.from_numpy(random.random((4, dim)) < 0.5), torch.nan)
    extras = [
        Derivatives(sites, wave(sites, (0, 0)), (0, 0)),
        Derivatives(sites[:1], wave(sites[:1], (0, 1)), (1, 0), 0.3),
    ]
    options = {"kernel": kernel, "trend": trend, "lengthscale": lengthscale, "outputscale": 2.0}
    model = KnownBoundaryGP(X, wave(X), boundaries, bounds=unit_box(dim), train_dY=dY, derivatives=extras, **options)
    runs = [row(x) for x in X] + [row(X[i], (j,)) for i, j in (~dY.isnan()).nonzero().tolist()]
    runs += [row(x, (0, 0)) for x in sites] + [row(sites[0], (0, 1))]
    wrts = [(), (1,), (0, 0), (0, 1)]
    oracle = Oracle(stationary(kernel, lengthscale), boundaries, wave, 2.0, trend)
    mean, covariance = oracle.predict([row(x, w) for w in wrts for x in tests], runs, [0] * (len(runs) - 1) + [0.3])
    for k, wrt in enumerate(wrts):
        found, own = model.predict(tests, wrt, full_cov=True), slice(2 * k, 2 * k + 2)
        close(found.mean, mean[own], 1e-6, 1e-6)
        close(found.covariance, covariance[own, own], 1e-9, 1e-6)
        close(model.predict(tests, wrt).variance, covariance.diagonal()[own], 1e-9, 1e-6)


@pytest.mark.parametrize("planes", [[{0: 0.0}], [{0: 0.0}, {0: 1.0}], [{0: 0.0, 1: 1.0}, {1: 0.0}, {0: 1.0}]])
def test_a_warped_kernel(planes):
    bend, growth, lengthscale, wave = [0.9, -0.6], [0.5, -0.8], [0.5, 0.7], Wave(2)

    @cache
    def column_covariance(c, first, second):
        def covariance(*pair):
            b = mp.exp(bend[c])
            s, t = (b * u / (1 + (b - 1) * u) for u in pair)
            return mp.exp(growth[c] * (s + t - 1) - ((s - t) / lengthscale[c]) ** 2 / 2)

        return mp.diff(covariance, (mp.mpf(first[0]), mp.mpf(second[0])), (first[1], second[1]))

    boundaries, X, tests = [wave.boundary(fixed) for fixed in planes], points(3, 2), points(2, 2, 1)
    warp = {"box": unit_box(2), "bend": bend, "growth": growth}
    model = KnownBoundaryGP(
        X, wave(X), boundaries, train_dY=wave.gradient(X), lengthscale=lengthscale, outputscale=1.0, warp=warp
    )
    wrts, runs = [(), (0,), (0, 1), (1, 1, 1)], [row(x, wrt) for x in X for wrt in ((), (0,), (1,))]
    oracle = Oracle(column_covariance, boundaries, wave, trend="constant")
    mean, covariance = oracle.predict([row(x, wrt) for wrt in wrts for x in tests], runs)
    close(torch.cat([model.predict(tests, wrt).mean for wrt in wrts]), mean, 1e-7, 1e-6)
    close(torch.cat([model.predict(tests, wrt).variance for wrt in wrts]), covariance.diagonal(), 1e-10, 1e-6)


NEAR_SETS = {
    "one": [{0: 0.0}],
    "interior": [{0: 0.4}],
    "parallel": [{0: 0.0}, {0: 1.0}],
    "close parallel": [{0: 0.0}, {0: 0.05}, {0: 1.0}],
    "four parallel": [{0: 0.0}, {0: 0.3}, {0: 0.7}, {0: 1.0}],
    "three faces": [{0: 0.0}, {0: 1.0}, {1: 0.0}],
    "line": [{0: 0.0, 1: 0.5}],
    "parallel lines": [{0: 0.0, 1: 0.5}, {0: 1.0, 1: 0.5}],
    "diagonal lines": [{0: 0.0, 1: 0.5}, {0: 1.0, 1: 0.0}],
    "skew": [{0: 0.0, 1: 0.5}, {0: 1.0, 2: 0.0}, {0: 0.5}],
}


@pytest.mark.parametrize("length", [0.01, 0.1, 0.9, 1.1, 10.0, 100.0])
@pytest.mark.parametrize("name", NEAR_SETS)
def test_the_variance_is_accurate_beside_a_boundary(name, length):
    boundaries = [KnownBoundary(fixed, 0.0) for fixed in NEAR_SETS[name]]
    centre = torch.tensor([0.6, 0.35, 0.8], dtype=torch.float64)
    gaps = (0.0, 1e-9, -1e-9, 1e-6, 1e-3, 0.13, -2.0)
    X = torch.stack(
        [b.project(centre) + gap * torch.eye(3, dtype=torch.float64)[0] for b in boundaries[:2] for gap in gaps]
    )
    oracle = Oracle(stationary("rbf", [length] * 3), boundaries, None)
    expected = [float(oracle.prior(row(x), row(x))) for x in X]
    covar = pair(boundaries, rbf([length] * 3))[1]
    model = KnownBoundaryGP(None, None, boundaries, bounds=unit_box(3), lengthscale=length, outputscale=1.0)
    for variance in (covar(X, diag=True), covar(X).to_dense().diagonal(), model.predict(X).variance):
        close(variance, expected, atol=1.001e-30, rtol=1e-6)


def test_a_batch_of_short_and_long_lengthscales():
    from gpytorch.kernels import RBFKernel

    boundaries, lengths = [Wave(1).boundary({0: at}) for at in (0.0, 0.5, 1.0)], [0.05, 100.0]
    base = RBFKernel(batch_shape=torch.Size([2])).double()
    base.lengthscale = torch.tensor(lengths, dtype=torch.float64).view(2, 1, 1)
    (mean, covar), X = pair(boundaries, base), points(4, 1)
    for k, length in enumerate(lengths):
        expected = Oracle(stationary("rbf", [length]), boundaries, Wave(1)).predict([row(x) for x in X])
        close(mean(X)[k], expected[0], 1e-8)
        close(covar(X).to_dense()[k].diagonal(), expected[1].diagonal(), 0, 1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_order_and_repeats_change_nothing(seed):
    wave, X = Wave(3), points(6, 3)
    boundaries = random_boundaries(np.random.default_rng(seed), wave, derivatives=True)
    first, second = pair(boundaries, rbf([0.5] * 3)), pair(boundaries[::-1] + boundaries, rbf([0.5] * 3))
    close(first[0](X), second[0](X), 1e-14)
    close(first[1](X).to_dense(), second[1](X).to_dense(), 1e-14)
    assert torch.linalg.eigvalsh(first[1](X).to_dense()).min() > -1e-14


@pytest.mark.parametrize("kernel", ["rbf", "matern52"])
@pytest.mark.parametrize("seed", range(5))
def test_slack_boundaries_stay_exact_and_can_be_forgotten_elsewhere(kernel, seed):
    wave, X = Wave(3), points(8, 3)
    boundaries = random_boundaries(np.random.default_rng(seed), wave)
    options = {"kernel": kernel, "lengthscale": 0.6, "outputscale": 1.0, "bounds": unit_box(3)}
    tests = points(3, 3, 5)
    model = KnownBoundaryGP(X, wave(X), boundaries, parts=slack(0.4, 0.1), **options)
    on = torch.cat([boundary.project(tests) for boundary in boundaries])
    close(model.predict(on).mean, wave(on))
    close(model.predict(on).variance, 0.0, 1e-20)
    assert torch.linalg.eigvalsh(model.predict(points(9, 3, 3), full_cov=True).covariance).min() > 0
    faded = KnownBoundaryGP(X, wave(X), boundaries, parts=slack(1, 1e-4), **options).predict(tests)
    plain = KnownBoundaryGP(X, wave(X), **options).predict(tests)
    close(faded.mean, plain.mean, 1e-8)
    close(faded.variance, plain.variance, 1e-8)
