"""Maps of the output, on shapes that are hard on them."""

import os

import pytest
import torch
from awkward import Awkward
from helpers import close, coverage, points, unit_box

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.design import maximin_latin_hypercube, sequential_design

CASES = int(os.environ.get("AWKWARD_CASES", 0))
DELICATE = (26, 75, 109, 175, 190, 225)


def front(x):
    places = torch.linspace(0, 1, 100, dtype=torch.float64)
    return (1 + x[:, 2:]) / (1 + torch.exp((places - 0.2 - 0.6 * x[:, :1]) / (0.005 + 0.01 * x[:, 1:2])))


def peak(x):
    times = torch.linspace(0, 1, 60, dtype=torch.float64)
    return (1 + x[:, 1:]) * torch.exp(-(((times - 0.2 - 0.6 * x[:, :1]) / 0.04) ** 2))


def saturating(x):
    return x[:, 0] * (1 + x[:, 1]) ** 2 / (1 + x[:, 0] * x[:, 2])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", sorted({*range(CASES), *DELICATE}))
def test_an_awkward_shape_is_met_and_gains_or_loses_little_by_a_map(seed):
    case = Awkward.draw(seed)
    model = case.fit()
    assert case.largest_miss(model) < 1e-3
    assert case.error(model) <= 2 * case.error(case.fit(log_output=False))


@pytest.mark.parametrize("seed", [0, 2])
def test_a_moving_front_has_no_wild_prediction(seed):
    X, fresh = maximin_latin_hypercube(unit_box(3), 40, seed), points(400, 3, 5)
    mean, truth = KnownBoundaryGP(X, front(X), bounds=unit_box(3)).fit().predict(fresh).mean, front(fresh)
    assert mean.abs().max() < 4
    assert (mean - truth).square().mean().sqrt() < 0.15 * (truth - truth.mean(0)).std()


@pytest.mark.parametrize(("seed", "sloped"), [(0, 0), (1, 5)])
def test_every_run_of_a_moving_peak_is_met(seed, sloped):
    X = maximin_latin_hypercube(unit_box(2), 40, seed)
    slopes = torch.func.vmap(torch.func.jacrev(lambda x: peak(x[None])[0]))(X)
    slopes[sloped:] = torch.nan
    model = KnownBoundaryGP(X, peak(X), bounds=unit_box(2), train_dY=slopes if sloped else None).fit()
    close(model.predict(X).mean, peak(X), 2e-3)


@pytest.mark.filterwarnings("ignore:The gradients contradict")
def test_a_map_that_flattens_a_peak_to_nothing_gets_no_weight():
    X = maximin_latin_hypercube(unit_box(2), 40, 1)
    slopes = torch.func.vmap(torch.func.grad(lambda x: peak(x[None])[0, 44]))(X)
    slopes[5:] = torch.nan
    y = peak(X)[:, 44]
    close(KnownBoundaryGP(X, y, bounds=unit_box(2), train_dY=slopes).fit().predict_mean(X), y, 2e-3)


@pytest.mark.parametrize("seed", [2, 3, 4, 6, 7])
def test_a_power_is_followed_towards_a_pole(seed):
    bounds = [[0.1, 1.0], [0.95, 2.0]]
    X = maximin_latin_hypercube(bounds, 20, seed)
    found = KnownBoundaryGP(X, 1 / (X[:, 1] - X[:, 0]), bounds=bounds).fit().predict([[0.95, 1.0]])
    assert (found.mean - 20).abs() < 3 * found.stddev < 1


@pytest.mark.parametrize("nearly", [0.0, 1e-12])
def test_a_later_run_that_does_not_suit_a_map_leaves_no_worse_model(nearly):
    fresh, origin, covered = points(400, 3, 9), torch.full((1, 3), nearly, dtype=torch.float64), []
    for seed in range(4):
        X = maximin_latin_hypercube(unit_box(3), 25, seed)
        model = KnownBoundaryGP(X, saturating(X), bounds=unit_box(3)).fit()
        grown = model.condition_on_observations(origin, saturating(origin))
        covered += [coverage(grown, fresh, saturating), coverage(grown.fit(warm=True), fresh, saturating)]
    assert sum(covered) / len(covered) >= 0.88


def test_an_ordinary_later_run_keeps_the_hyperparameters():
    X, more = points(25, 3), points(3, 3, 1)
    model = KnownBoundaryGP(X, saturating(X), bounds=unit_box(3)).fit()
    assert str(model.condition_on_observations(more, saturating(more)).hyperparameters) == str(model.hyperparameters)


def test_a_later_run_on_a_boundary_adds_nothing_to_a_mapped_model():
    def positive(x):
        return 1 + saturating(x) + x[:, 1]

    X, face = points(15, 3), KnownBoundary({0: 0.0}, positive)
    model, on = KnownBoundaryGP(X, positive(X), [face], log_output=True).fit(), face.project(X[:1])
    close(model.condition_on_observations(on, positive(on)).predict(X / 2).mean, model.predict(X / 2).mean)


def test_a_loop_that_meets_a_negative_value_says_which_and_how_to_go_on(tmp_path):
    def start(log_output):
        X = torch.linspace(0.3, 1, 4, dtype=torch.float64)[:, None]
        return KnownBoundaryGP(X, simulator(X), bounds=unit_box(1), log_output=log_output)

    def simulator(x):
        return x[:, 0] - 0.25

    def design(log_output):
        return sequential_design(
            start(log_output), simulator, 4, checkpoint=tmp_path / "runs", mc_points=points(16, 1) / 5
        )

    with pytest.raises(ValueError, match=r'the run at \[0\.\d+\] \(row \d\) gave -0\..*log_output="auto".*checkpoint'):
        design(True)
    assert len(design("auto").train_targets) == 8
