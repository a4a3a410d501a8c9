"""Ordinary use in which round-off, a kink or the units could cost more than the stated uncertainty."""

import warnings

import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.sampling.pathwise import draw_matheron_paths
from helpers import (
    A_EDGE,
    RAW_BOUNDARIES,
    RAW_BOUNDS,
    PlainGP,
    close,
    coverage,
    function_a,
    function_b,
    pair,
    points,
    raw_simulator,
    rbf,
    unit_box,
)

from gpytorch_kb import KnownBoundary, KnownBoundaryGP, Units
from gpytorch_kb.acquisition import best_on_boundaries, qIntegratedVarianceReduction
from gpytorch_kb.design import integrated_variance, v_optimal
from gpytorch_kb.diagnostics import validate

BOX, FRESH = unit_box(2), points(300, 2, 9)


@pytest.mark.parametrize("side", [9, 10, 11, 12])
def test_a_regular_grid_is_interpolated(side):
    X = torch.cartesian_prod(*[torch.linspace(0, 1, side, dtype=torch.float64)] * 2)
    model = KnownBoundaryGP(X, function_b(X)).fit()
    close(model.predict(X).mean, function_b(X), 1e-5)
    assert coverage(model, FRESH, function_b) > 0.85


def test_a_straight_line_is_followed_beyond_the_bounds():
    X = points(15, 1, 2)
    lower, upper = KnownBoundaryGP(X, 2 * X + 1).fit().predict([[1.2], [-0.2]]).interval(0.99)
    assert lower[0] <= 3.4 <= upper[0] and lower[1] <= 0.6 <= upper[1] and (upper - lower).max() < 0.1


@pytest.mark.parametrize(
    ("function", "boundaries"), [(function_a, A_EDGE), (function_b, []), (lambda x: x.prod(1).exp(), [])]
)
def test_intervals_hold_just_outside_the_bounds(function, boundaries):
    wider = 1.2 * points(600, 2, 9) - 0.1
    outside = wider[((wider < 0) | (wider > 1)).any(1)]
    designs = (points(40, 2, seed) for seed in range(3))
    found = [
        coverage(KnownBoundaryGP(X, function(X), boundaries, bounds=BOX).fit(), outside, function) for X in designs
    ]
    assert sum(found) / 3 > 0.85


def test_runs_that_require_grad_are_ordinary_runs(tmp_path):
    X, new = points(20, 2), torch.tensor([[1e-6, 0.4], [0.5, 0.5]], dtype=torch.float64, requires_grad=True)
    model, values = (
        KnownBoundaryGP(X, function_a(X), A_EDGE, bounds=BOX).fit(),
        function_a(new) + new.new_tensor([1e-3, 0]),
    )
    traced, plain = (
        model.condition_on_observations(new, values),
        model.condition_on_observations(new.detach(), values.detach()),
    )
    close(traced.predict(FRESH).mean, plain.predict(FRESH).mean)
    traced.fit().save(tmp_path / "model")
    close(KnownBoundaryGP.load(tmp_path / "model", A_EDGE).predict(FRESH).mean, function_a(FRESH), 0.02)


def test_a_model_scaled_by_hand_is_described_in_raw_units():
    units, X = (
        Units(RAW_BOUNDS[0], RAW_BOUNDS[1] - RAW_BOUNDS[0], 20.0, 4.0),
        torch.cat([points(12, RAW_BOUNDS), RAW_BOUNDS]),
    )
    modules = pair(RAW_BOUNDARIES, rbf([0.35, 0.35]), units=units)
    model = PlainGP((X - units.x_offset) / units.x_scale, (raw_simulator(X) - 20) / 4, *modules)
    for found, expected in zip(best_on_boundaries(model), best_on_boundaries(RAW_BOUNDARIES, RAW_BOUNDS), strict=True):
        close(found, expected, 1e-6)
    design = v_optimal(model, 3)
    assert ((RAW_BOUNDS[0] <= design) & (design <= RAW_BOUNDS[1])).all()
    close(
        validate(model, design, raw_simulator(design)).mean,
        20 + 4 * model((design - units.x_offset) / units.x_scale).mean,
    )


@pytest.mark.parametrize("options", [{"center": 0.0}, {"center": 3.0, "indices": [1]}])
def test_designs_stay_inside_the_bounds_of_any_normalize(options):
    X = points(8, RAW_BOUNDS)
    model = SingleTaskGP(X, raw_simulator(X)[:, None], input_transform=Normalize(2, bounds=RAW_BOUNDS, **options))
    design = v_optimal(model, 6)
    assert ((RAW_BOUNDS[0] <= design) & (design <= RAW_BOUNDS[1])).all() and design[:, 1].std() > 8


@pytest.mark.parametrize("seed", range(5))
def test_the_next_runs_are_as_good_in_any_units(seed):
    X, scale = points(20, 2, seed), torch.tensor([1e4, 1e-3], dtype=torch.float64)
    unit = KnownBoundaryGP(X, function_a(X), A_EDGE, bounds=BOX).fit()
    edge = KnownBoundary({0: 0.0}, lambda x: function_a(x / scale))
    raw = KnownBoundaryGP(X * scale, function_a(X), [edge], bounds=BOX * scale).fit()
    ratio = integrated_variance(unit, v_optimal(raw, 3) / scale) / integrated_variance(unit, v_optimal(unit, 3))
    assert 0.97 < ratio < 1.03


def _in_units(size, count=8):
    X, edge = points(count, 2), KnownBoundary({0: 0.0}, lambda x: size * function_a(x))
    return KnownBoundaryGP(X, size * function_a(X), [edge], bounds=BOX, lengthscale=0.5, outputscale=size**2)


def test_the_variance_criterion_is_optimised_alike_with_tiny_outputs():
    def best(size):
        torch.manual_seed(0)
        return optimize_acqf(qIntegratedVarianceReduction(_in_units(size), FRESH), BOX, 2, 2, 8)[0].sort(0).values

    close(best(1e-6), best(1.0), 1e-3)


@pytest.mark.parametrize("count", [200, 400])
def test_joint_samples_of_tiny_outputs_have_no_jitter(count):
    at = torch.cat([points(count, 2, 1), points(60, 2)[:8], A_EDGE[0].project(points(3, 2)), FRESH[:1], FRESH[:1]])
    posterior = _in_units(1e-6, 60).posterior(at)
    with warnings.catch_warnings(action="error"):
        samples = posterior.rsample(torch.Size([500]))
    assert ((samples - posterior.mean).std(0) < 1.3 * posterior.variance.sqrt() + 1e-11).all()


@pytest.mark.parametrize(
    ("dim", "count", "kernel"), [(1, 7, "rbf"), (2, 30, "rbf"), (2, 30, "matern52"), (6, 60, "rbf")]
)
def test_sample_paths_have_the_posteriors_spread(dim, count, kernel):
    X, at = points(count, dim), points(40, dim, 1)
    model = KnownBoundaryGP(X, X.sum(1).sin(), kernel=kernel, lengthscale=0.5 * dim**0.5, outputscale=1.0)
    found = model.predict(at)
    z = torch.cat([(draw_matheron_paths(model, torch.Size([100]))(at) - found.mean) / found.stddev for _ in range(6)])
    assert 0.9 < z.std(0).median() < 1.1
