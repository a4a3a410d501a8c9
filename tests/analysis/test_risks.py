"""Failure probabilities and outputs' distributions, against closed forms."""

import math
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import close, points
from scipy import stats

from gpytorch_kb import KnownBoundaryGP
from gpytorch_kb.analysis import Exceedance, propagate, sobol_indices
from gpytorch_kb.design import sequential_design

pytestmark = pytest.mark.filterwarnings("error")
BOUNDS, NORMALS = torch.tensor([[-7.0] * 3, [7.0] * 3], dtype=torch.float64), [stats.norm()] * 3


@cache
def model():
    X = pd.DataFrame(points(40, BOUNDS).numpy(), columns=[*"abc"])
    Y = {"sum": X.sum(axis=1) / math.sqrt(3), "square": X["a"] ** 2}
    return KnownBoundaryGP(X, Y, bounds=BOUNDS, kernel="rbf").fit()


def agrees(estimate, truth, relative):
    lower, upper = estimate.interval(0.99)
    close(estimate.mean, truth, 0, relative)
    assert (lower <= torch.as_tensor(truth)).all() and (torch.as_tensor(truth) <= upper).all()


@pytest.mark.parametrize("chance", [0.3, 1e-4, 1e-8])
def test_a_plane_at_any_distance(chance):
    agrees(Exceedance(stats.norm.ppf(chance), NORMALS, below=True).probability(model()), chance, 0.04)


def test_two_regions_of_unequal_size():
    question = Exceedance(16.0, {"a": stats.Normal(mu=0.1, sigma=1), "b": 0.0, "c": stats.norm()}, output="square")
    agrees(question.probability(model()), stats.norm.sf(3.9) + stats.norm.sf(4.1), 0.04)


def test_a_threshold_out_of_reach_has_a_small_upper_end():
    found = Exceedance(-5.0, NORMALS, below=True, output="square").probability(model())
    assert found.mean == 0 and 0 < found.interval()[1] < 1e-3


def test_a_table_keeps_the_dependence_of_its_inputs():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(5000, 1)).repeat(3, 1), columns=[*"cba"])
    agrees(Exceedance(3.0, table).probability(model()), stats.norm.sf(math.sqrt(3)), 0.15)
    agrees(propagate(model(), table).stddev, [math.sqrt(3), math.sqrt(2)], 0.05)


def test_a_noisy_simulator_s_scatter_counts():
    X = torch.linspace(-6, 6, 9, dtype=torch.float64)
    noisy = KnownBoundaryGP(X, X, train_Yvar=1.0, trend=lambda x: x[:, 0], lengthscale=1.0, outputscale=1e-10)
    agrees(Exceedance(4.0, NORMALS[:1]).probability(noisy), stats.norm.sf(4 / math.sqrt(2)), 0.04)
    agrees(Exceedance(4.0, NORMALS[:1], simulator_noise=False).probability(noisy), stats.norm.sf(4), 0.04)
    agrees(propagate(noisy, NORMALS[:1]).stddev, math.sqrt(2), 0.01)


def test_a_product_of_lognormals():
    X, inputs = points(25, torch.tensor([[0.1, 0.3], [6.0, 3.0]]).double()), [stats.lognorm(0.4), stats.lognorm(0.2)]
    fitted, truth = KnownBoundaryGP(X, X.prod(1), average=False).fit(), stats.lognorm(math.hypot(0.4, 0.2))
    spread, variances = propagate(fitted, inputs), np.expm1([0.16, 0.04])
    agrees(spread.mean, truth.mean(), 0.005)
    agrees(spread.stddev, truth.std(), 0.01)
    agrees(spread.quantile([0.05, 0.99]), truth.ppf([0.05, 0.99]), 0.02)
    agrees(sobol_indices(fitted, inputs=inputs).first, variances / np.expm1(0.2), 0.04)
    assert "mean 1.105" in str(spread)


def test_a_category_takes_its_probabilities():
    runs = pd.DataFrame({"x": np.linspace(0, 1, 10), "kind": ["low", "high"] * 5})
    fitted = KnownBoundaryGP(runs, runs["x"] + (runs["kind"] == "high"), kernel="rbf").fit()
    close(propagate(fitted, {"kind": {"high": 0.2, "low": 0.8}}).mean.mean, 0.7, 0.01)
    close(propagate(fitted, {"kind": "high"}).mean.mean, 1.5, 0.01)


def test_inputs_beyond_the_bounds_are_reported():
    for ask in (propagate, lambda model, inputs: Exceedance(3.0, inputs).probability(model)):
        with pytest.warns(UserWarning, match="well beyond the model's bounds, most of all in b"):
            ask(model().subset_output([0]), [0.0, stats.norm(0, 6), 0.0])


def test_runs_go_to_the_threshold():
    def simulator(x):
        return x[:, 0] + 0.1 * x[:, 1] ** 2

    question, grid = Exceedance(3.5, NORMALS[:2]), np.linspace(-8, 8, 1601)
    fitted = sequential_design(
        KnownBoundaryGP(None, None, bounds=BOUNDS[:, :2], kernel="rbf"), simulator, 14, 2, goal=question
    )
    agrees(question.probability(fitted), 0.01 * stats.norm.pdf(grid) @ stats.norm.sf(3.5 - 0.1 * grid**2), 0.05)
    assert (fitted.train_targets[-4:] - 3.5).abs().median() < 0.2


def test_a_chance_near_one_keeps_its_digits():
    reliability = Exceedance(4.0, NORMALS, below=True, output="sum").probability(model())
    close(1 - reliability.mean, stats.norm.sf(4.0), 0, 0.1)
    for threshold, truth in (-100.0, 1), (100.0, 0):
        estimate = Exceedance(threshold, NORMALS).probability(model())
        assert estimate.mean == truth and truth in estimate.interval()


def test_the_scatter_of_runs_goes_through_a_logarithm():
    x = np.linspace(0, 1, 20).repeat(10)
    y = np.exp(2 * x + 0.7 * np.random.default_rng(0).normal(size=200))
    noisy = KnownBoundaryGP(x, y, log_output=True, average=False).fit()
    inputs, truth = [stats.norm(0.5, 0.001)], stats.lognorm(0.7, scale=math.e)
    close(Exceedance(15, inputs).probability(noisy).mean, truth.sf(15), 0, 0.6)
    assert Exceedance(0, inputs, below=True).probability(noisy).mean < 1e-4
    stated = noisy.predict([[0.5]], observation_noise=True).quantile([0.01, 0.99]).flatten()
    close(propagate(noisy, inputs).quantile([0.01, 0.99]).mean, stated, 0, 0.15)


def test_an_answer_says_which_output_it_is_about():
    x = torch.linspace(-5, 5, 9, dtype=torch.float64)
    both = KnownBoundaryGP(x, {"mass": x, "heat": 10 + 2 * x}, trend="linear", lengthscale=1.0, outputscale=1e-12)
    assert str(Exceedance(1.0, [stats.norm()]).probability(both)).startswith("The chance that mass is above 1: 0.1")
    heat = propagate(both, [stats.norm()])["heat"]
    assert heat.mean.mean.shape == () and abs(heat.quantile(0.9).mean - stats.norm(10, 2).ppf(0.9)) < 0.01
    with pytest.raises(ValueError, match="choose its output with output="):
        Exceedance({"heat": 24}, [stats.norm()])
