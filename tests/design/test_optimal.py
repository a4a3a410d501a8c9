import math

import numpy as np
import pytest
import torch
from botorch.acquisition import qNegIntegratedPosteriorVariance
from botorch.acquisition.input_constructors import get_acqf_input_constructor
from botorch.optim import optimize_acqf
from helpers import RAW_BOUNDARIES, RAW_BOUNDS, close, points, raw_simulator, single_task, unit_box
from oracle import Wave
from scipy.spatial.distance import pdist

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.acquisition import qIntegratedVarianceReduction
from gpytorch_kb.design import integrated_variance, maximin_latin_hypercube, v_optimal, warped_latin_hypercube
from gpytorch_kb.test_functions import Toy2D

WAVE, REGION = Wave(2), points(64, 2, 3)
EDGE = [WAVE.boundary({0: 0.0})]
SLIDES = {"lengthscale": 0.4 / 2**0.5, "outputscale": 1.0, "trend": 0.0, "bounds": unit_box(2)}


@pytest.mark.parametrize("runs", [0, 5])
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"trend": "constant"}, {"trend": "linear"}, {"train_Yvar": 0.1, "kernel": "matern52"}]
)
def test_the_criterion_equals_rebuilding(runs, gradients, options):
    X, new, options = points(5, 2)[:runs], points(8, 2, 1).view(2, 4, 2), {**SLIDES, **options}
    model = KnownBoundaryGP(X, WAVE(X), EDGE, **options)
    found = qIntegratedVarianceReduction(model, REGION, X_pending=new[0, :1] / 2, gradients=gradients)(new)
    for batch, reduction in zip(new, found, strict=True):
        added = torch.cat([batch, new[0, :1] / 2])
        dY = torch.cat([X * torch.nan, WAVE.gradient(added)]) if gradients else None
        both = torch.cat([X, added])
        after = KnownBoundaryGP(both, WAVE(both), EDGE, train_dY=dY, **options).predict(REGION).variance.mean()
        close(reduction, 1 - after / model.predict(REGION).variance.mean())
        close(integrated_variance(model, added, gradients, REGION), after)


@pytest.mark.parametrize("ours", [False, True])
def test_it_agrees_with_botorchs_fantasies(ours):
    X, region = points(7, RAW_BOUNDS), points(50, RAW_BOUNDS, 1)
    model = KnownBoundaryGP(X, raw_simulator(X), RAW_BOUNDARIES).fit() if ours else single_task(7)
    new = points(6, RAW_BOUNDS, 2).view(3, 2, 2).requires_grad_()
    found = (qIntegratedVarianceReduction(model, region)(new) - 1) * integrated_variance(model, mc_points=region)
    expected = qNegIntegratedPosteriorVariance(model, region)(new)
    close(found, expected, 0, 1e-6)
    assert torch.autograd.gradcheck(qIntegratedVarianceReduction(model, region), new, eps=1e-4, atol=1e-6, rtol=1e-3)


def test_the_input_constructor_and_optimize_acqf():
    model = single_task(7)
    inputs = get_acqf_input_constructor(qIntegratedVarianceReduction)(
        model=model, bounds=RAW_BOUNDS.T.tolist(), num_mc_points=64
    )
    best, value = optimize_acqf(qIntegratedVarianceReduction(**inputs), RAW_BOUNDS, 2, 2, 16)
    assert value > qIntegratedVarianceReduction(**inputs)(points(2, RAW_BOUNDS, 8))
    assert integrated_variance(model, v_optimal(model, 2)) < 1.1 * integrated_variance(model, best)


@pytest.mark.parametrize("case", ["single", "perpendicular", "parallel"])
def test_the_slides_designs_beat_latin_hypercubes(case):
    model = KnownBoundaryGP(None, None, Toy2D(case).boundaries, **SLIDES)
    best = integrated_variance(model, v_optimal(model, 10))
    for seed in range(3):
        assert best < integrated_variance(model, warped_latin_hypercube(model, 10, seed))
        assert best < integrated_variance(model, maximin_latin_hypercube(model.bounds, 10, seed))


def test_planning_for_gradients_pays():
    model = KnownBoundaryGP(None, None, EDGE, **SLIDES)
    planned, plain = v_optimal(model, 4, gradients=True), v_optimal(model, 4)
    assert integrated_variance(model, planned, gradients=True) < integrated_variance(model, plain, gradients=True)


def test_designs_follow_the_region_and_avoid_earlier_runs():
    X = 0.7 + 0.15 * points(2, 2)
    design = v_optimal(KnownBoundaryGP(X, WAVE(X), EDGE, **SLIDES), 3, mc_points=0.7 + 0.3 * REGION)
    assert (design > 0.6).all() and torch.cdist(design, X).min() > 0.03


@pytest.mark.parametrize("design", [v_optimal, warped_latin_hypercube])
@pytest.mark.parametrize("fit", [False, True])
def test_designs_are_seeded_and_do_not_depend_on_units(design, fit):
    scale, shift = torch.tensor([1e6, 1e-5], dtype=torch.float64), torch.tensor([-3e6, 0.0], dtype=torch.float64)
    unit = KnownBoundaryGP(None, None, EDGE, bounds=unit_box(2))
    raw = KnownBoundaryGP(
        None, None, [KnownBoundary({0: -3e6}, lambda x: WAVE((x - shift) / scale))], bounds=shift + scale * unit_box(2)
    )
    unit, raw, state = (unit.fit() if fit else unit), (raw.fit() if fit else raw), torch.get_rng_state()
    assert torch.equal(design(unit, 6, seed=1), design(unit, 6, seed=1)) and torch.equal(state, torch.get_rng_state())
    assert not torch.equal(design(unit, 6, seed=1), design(unit, 6, seed=2))
    close((design(raw, 6) - shift) / scale, design(unit, 6), 1e-4)


@pytest.mark.parametrize("count", [1, 2, 20])
def test_a_maximin_latin_hypercube_is_latin_and_spread_out(count):
    unit = (maximin_latin_hypercube(RAW_BOUNDS, count) - RAW_BOUNDS[0]) / (RAW_BOUNDS[1] - RAW_BOUNDS[0])
    assert ((unit * count).floor().sort(0).values == torch.arange(count)[:, None]).all()
    assert count < 20 or pdist(unit).min() > max(pdist(points(count, 2, seed)).min() for seed in range(50))


def test_the_warp_is_the_papers_integral():
    model, theta = KnownBoundaryGP(None, None, EDGE, **SLIDES), 0.4
    plain, warped = maximin_latin_hypercube(unit_box(2), 9), warped_latin_hypercube(model, 9)

    def integral(a):
        return a - theta * math.sqrt(np.pi / 8) * torch.erf(2**0.5 * a / theta)

    close(integral(warped[:, 0]) / integral(torch.ones(())), plain[:, 0], 1e-5)
    assert torch.equal(warped[:, 1], plain[:, 1])


@pytest.mark.parametrize(
    "call",
    [
        lambda m: v_optimal(m, 2.5),
        lambda m: v_optimal(m, 10**6),
        lambda m: v_optimal(m, 2, mc_points=[]),
        lambda m: v_optimal("m", 2),
    ],
)
def test_bad_input(call):
    with pytest.raises((TypeError, ValueError), match="whole number|limit|empty|single-output"):
        call(KnownBoundaryGP(None, None, **SLIDES))
