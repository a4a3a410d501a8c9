"""Seeded random problems. ROBUSTNESS_CASES=1000 runs the full set."""

import os

import numpy as np
import pytest
import torch
from helpers import close, coverage, points, unit_box
from oracle import Wave, random_boundaries

from gpytorch_kb import Derivatives, KnownBoundary, KnownBoundaryGP
from gpytorch_kb.diagnostics import validate
from gpytorch_kb.test_functions import Borehole, Toy2D

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
DETACHED = "The runs do not tend to the boundary"

DELICATE = (60, 116, 127, 175, 202, 450, 872, 913)  # Rows within round-off of a boundary, and tight clusters.


def random_design(random, dim, boundaries):
    unit = random.random((random.choice([1, 2, 3, 5, 8, 15, 30]), dim))
    style = random.choice(["spread", "clustered", "repeated", "grid", "on", "beside"])
    half = len(unit) // 2
    if style in ("clustered", "repeated"):
        unit[:half] = unit[-1] + (style == "clustered") * 10 ** random.uniform(-12, -2) * random.random((half, dim))
    if style in ("on", "beside") and boundaries:
        unit[:half] = boundaries[0].project(torch.tensor(unit[:half])).numpy() + (
            style == "beside"
        ) * 10 ** random.uniform(-12, -2)
    return torch.tensor(np.round(unit * 4) / 4 if style == "grid" else unit), style == "grid"


@pytest.mark.parametrize("seed", sorted({*range(int(os.environ.get("ROBUSTNESS_CASES", 7))), *DELICATE}))
def test_a_random_problem_fits_cleanly(seed):
    random = np.random.default_rng(seed)
    dim = int(random.integers(1, 6))
    wave = Wave(dim, seed)
    planes = random_boundaries(random, wave, derivatives=True) if random.random() < 0.8 else []
    unit, on_grid = random_design(random, dim, planes)
    scale = torch.full((dim,), 4.0, dtype=torch.float64) if on_grid else torch.tensor(10 ** random.uniform(-6, 6, dim))
    gain = 10 ** random.uniform(-8, 8)
    level = gain * random.choice([0, 1000])

    def f(x, wrt=()):
        return (not wrt) * level + gain * wave(x.double() / scale, wrt) / scale[list(wrt)].prod()

    boundaries = [
        KnownBoundary({c: at * scale[c] for c, at in b.fixed.items()}, lambda x, b=b: f(x, b.wrt), b.wrt)
        for b in planes
    ]
    single = random.random() < 0.2
    X = (unit * scale).to(torch.int64 if on_grid else torch.float32 if single else torch.float64)
    options = {
        "bounds": unit_box(dim) * scale if random.random() < 0.6 else None,
        "trend": ["constant", "constant", "linear", level][random.integers(4)],
        "train_Yvar": [None, None, None, "infer", (0.01 * gain) ** 2][random.integers(5)],
        "kernel": random.choice(["auto", "auto", "rbf", "matern52"]).item(),
    }
    if random.random() < 0.4:
        missing = torch.tensor(random.random(X.shape) < random.choice([0, 0.5]))
        options["train_dY"] = torch.stack([f(X, (c,)) for c in range(dim)], 1).masked_fill(missing, torch.nan)
    if random.random() < 0.2:
        sites = torch.tensor(random.random((2, dim))) * scale
        options["derivatives"] = [Derivatives(sites, f(sites, (0, dim - 1)), (0, dim - 1))]
    model = KnownBoundaryGP(X, f(X).float() if single else f(X), boundaries, **options).fit()
    fresh = torch.cat([points(8, dim, seed) * scale, (3 * points(4, dim, seed) - 1) * scale, X])
    for found in (model.predict(fresh), model.predict_gradient(fresh)):
        assert found.mean.isfinite().all() and found.variance.isfinite().all() and (found.variance >= 0).all()
    if options["train_Yvar"] is None and not single:
        at_runs = model.predict(X, observation_noise=True)
        assert ((at_runs.mean - f(X)).abs() <= 5 * at_runs.stddev + 1e-9 * (gain + level)).all()
    for boundary in boundaries:
        on = boundary.project(fresh)
        unit_of_slope = 10 ** len(boundary.wrt) / scale[list(boundary.wrt)].prod()  # Slopes have more round-off.
        close(model.predict(on, boundary.wrt).mean, f(on, boundary.wrt), 1e-6 * gain * unit_of_slope)


@pytest.mark.parametrize("seed", range(int(os.environ.get("ROBUSTNESS_CASES", 25)) // 2))
def test_the_stated_uncertainty_holds_on_a_dense_design(seed):
    random, dim = np.random.default_rng(seed), 1 + seed % 3
    wave, side = Wave(dim, seed), int(random.integers(*[(12, 60), (7, 13), (4, 6)][dim - 1]))
    X = torch.cartesian_prod(*[torch.linspace(0, 1, side, dtype=torch.float64)] * dim).view(-1, dim)
    if seed % 2:  # Half of the runs move into three tight clusters.
        X = points(len(X), dim, seed)
        X[1::2] = X[2 * random.integers(3, size=len(X) // 2)] + 10 ** random.uniform(-8, -2) * X[1::2]
    model = KnownBoundaryGP(X, wave(X), [wave.boundary({0: 0.0})] * (seed % 4 < 2), bounds=unit_box(dim)).fit()
    at_runs, wider = model.predict(X), 1.2 * points(400, dim, 99) - 0.1
    assert ((at_runs.mean - wave(X)).abs() <= 5 * at_runs.stddev + 1e-9).all()
    outside = ((wider < 0) | (wider > 1)).any(1)
    beyond = model.predict(wider[outside])
    assert coverage(model, wider[~outside], wave) > 0.7
    assert ((beyond.mean - wave(wider[outside])) / beyond.stddev).abs().median() < 2.5


@pytest.mark.parametrize(("inputs", "output"), [(1e8, 1e-8), (1e-8, 1e8)])
def test_units_do_not_matter(inputs, output):
    problem = Borehole()
    X, fresh = points(25, problem.bounds), points(50, problem.bounds, 1)
    scaled = [
        KnownBoundary({c: at * inputs for c, at in b.fixed.items()}, lambda x: output * problem.simulate(x / inputs))
        for b in problem.boundaries
    ]
    expected = KnownBoundaryGP(X, problem(X), problem.boundaries).fit().predict(fresh)
    found = KnownBoundaryGP(inputs * X, output * problem(X), scaled).fit().predict(inputs * fresh)
    close(found.mean / output, expected.mean, 1e-3 * problem(X).std())
    close(found.stddev / output, expected.stddev, 1e-3 * problem(X).std())


def rmse(X, y, boundaries, truth):
    fresh = points(300, X.shape[1], 9)
    return (
        (KnownBoundaryGP(X, y, boundaries, bounds=unit_box(X.shape[1])).fit().predict(fresh).mean - truth(fresh))
        .square()
        .mean()
        .sqrt()
    )


@pytest.mark.parametrize("gap", [0.0, 1e-7, 1e-4])
def test_a_biased_solver_beside_a_boundary_does_no_harm(gap):
    problem, X = Toy2D(), points(20, 2)
    X[:3, 0] = gap
    assert rmse(X, problem(X) + 1e-3, problem.boundaries, problem) < 1.3 * rmse(
        X[3:], problem(X[3:]), problem.boundaries, problem
    )


def test_a_boundary_that_the_interior_forgets_does_no_harm():
    def layer(x):
        return torch.sin(2 * x.sum(1)) + 2 * (x[:, 1] - 0.4).abs() * torch.exp(-100 * x[:, 0])

    X = points(30, 3)
    with pytest.warns(UserWarning, match=DETACHED):
        told = rmse(X, layer(X), [KnownBoundary({0: 0.0}, layer)], layer)
    assert told < 1.1 * rmse(X, layer(X), [], layer)


@pytest.mark.parametrize("value", [0.0, 7.0, 1e12])
@pytest.mark.parametrize("known", [False, True])
def test_constant_outputs_claim_no_certainty(value, known):
    with pytest.warns(UserWarning, match="nothing shows how much the simulator varies"):
        model = KnownBoundaryGP(points(8, 2), [value] * 8, [KnownBoundary({0: 0.0}, value)] * known).fit()
    found = model.predict(points(5, 2, 1))
    close(found.mean, value, 1e-12, 1e-12)
    assert found.stddev.min() > 40 * max(1, value)


def test_a_large_data_set_is_screened_and_still_fits_well():
    wave, X = Wave(4), points(450, 4)
    assert rmse(X, wave(X), [wave.boundary({0: 0.0})], wave) < 1e-3


def test_a_trivial_boundary_does_not_make_the_fit_overconfident():
    def cooling(x):
        return x[:, 2] * torch.exp(-2 * x[:, 0] * x[:, 1])

    starts, fresh = [KnownBoundary({column: 0.0}, cooling) for column in (0, 1)], points(300, 3, 9)
    models = [
        KnownBoundaryGP(X, cooling(X), starts, bounds=unit_box(3)).fit() for X in (points(15, 3, s) for s in range(5))
    ]
    assert np.median([validate(model, fresh, cooling(fresh)).coverage for model in models]) > 0.8
