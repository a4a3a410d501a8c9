"""Noise that nobody announced."""

import pytest
import torch
from helpers import close, function_b, points, unit_box

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.design import sequential_design

EDGE, BOX = KnownBoundary({0: 0.0}, function_b), unit_box(2)
ON_EDGE = EDGE.project(points(1, 2, 7))


def noisy(X, size=0.1, seed=0):
    return function_b(X) + size * torch.randn(len(X), generator=torch.Generator().manual_seed(seed), dtype=X.dtype)


@pytest.mark.parametrize("count", [5, 10, 30])
def test_a_gap_from_a_boundary_that_noise_can_explain_is_noise(count):
    X, off = points(count, 2), function_b(ON_EDGE) + 0.15
    before = KnownBoundaryGP(X, noisy(X), [EDGE], bounds=BOX).fit()
    at_once = KnownBoundaryGP(torch.cat([X, ON_EDGE]), torch.cat([noisy(X), off]), [EDGE], bounds=BOX).fit()
    for model in (at_once, before.condition_on_observations(ON_EDGE, off)):
        assert 0.03 < model.hyperparameters["noise"] ** 0.5 < 0.5 and "noticed in the runs" in str(model)
        close(model.predict(ON_EDGE).mean, function_b(ON_EDGE))


@pytest.mark.parametrize(("size", "gap", "stated"), [(0.0, 0.15, None), (0.1, 5.0, None), (0.1, 0.15, 0.0)])
def test_a_gap_that_noise_cannot_explain_is_still_a_mistake(size, gap, stated):
    X = points(30, 2)
    Y = torch.cat([noisy(X, size), function_b(ON_EDGE) + gap])
    with pytest.raises(ValueError, match="disagrees"):
        KnownBoundaryGP(torch.cat([X, ON_EDGE]), Y, [EDGE], bounds=BOX, train_Yvar=stated)


def test_a_gross_gap_is_refused_by_a_model_that_has_noticed_noise():
    X = points(30, 2)
    model = KnownBoundaryGP(X, noisy(X), [EDGE], bounds=BOX).fit()
    assert "noticed in the runs" in str(model)
    with pytest.raises(ValueError, match="disagrees"):
        model.condition_on_observations(ON_EDGE, function_b(ON_EDGE) + 5)


def test_a_later_repeat_that_differs_is_noise():
    X = points(8, 2)
    model = KnownBoundaryGP(X, noisy(X, 0.05), bounds=BOX).fit().condition_on_observations(X[:2], noisy(X[:2], 0.05, 1))
    assert 0.01 < model.hyperparameters["noise"] ** 0.5 < 0.3


def test_a_loop_goes_on_past_a_noisy_run_on_an_inner_boundary():
    X, seeds = points(8, 2), iter(range(1, 99))
    start = KnownBoundaryGP(X, noisy(X, 0.2), [EDGE], bounds=BOX)
    model = sequential_design(start, lambda x: noisy(x, 0.2, next(seeds)), 2, mc_points=EDGE.project(points(16, 2)))
    assert len(model.train_targets) == 10 and (model.train_inputs[0][8:, 0] == 0).all()


@pytest.mark.parametrize("seed", range(3))
def test_noise_is_not_hidden_in_the_nugget(seed):
    X = points(150, 1, seed)
    Y = 3 * X[:, 0] + 0.1 * torch.randn(150, generator=torch.Generator().manual_seed(seed), dtype=X.dtype)
    close(KnownBoundaryGP(X, Y).fit().hyperparameters["noise"] ** 0.5, 0.1, 0.04)
