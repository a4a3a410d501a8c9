"""History matching and Sobol indices, against regions and indices that are known in closed form."""

import math
from functools import cache

import pandas as pd
import pytest
import torch
from botorch.models import ModelListGP
from helpers import close, points, unit_box
from matplotlib import pyplot
from scipy import stats

from gpytorch_kb import KnownBoundaryGP, plotting
from gpytorch_kb.analysis import HistoryMatch, sobol_indices

X = points(20, 3)


@cache
def identity():
    """Its outputs are its inputs, to round-off."""
    frame = pd.DataFrame(X.numpy(), columns=[*"uvw"])
    return KnownBoundaryGP(X, frame, bounds=unit_box(3), trend="linear", lengthscale=1.0, outputscale=1e-20)


@pytest.mark.parametrize("half", [0.2, 0.01, 0.001])
def test_a_box_of_any_size_is_measured_and_sampled_evenly(half):
    match = HistoryMatch([0.3, 0.5, 0.6], (half / 3) ** 2).add_wave(identity())
    close(match.volume(), (2 * half) ** 3, 0, 0.3)
    unit = (match.sample(500, seed=1) - X.new_tensor([0.3, 0.5, 0.6])) / (2 * half) + 0.5
    assert len(unit.unique(dim=0)) == 500 and unit.min() > -1e-6 and unit.max() < 1 + 1e-6
    assert all(stats.kstest(column, "uniform").pvalue > 1e-3 for column in unit.T)
    assert match.sample(9, seed=2).equal(match.sample(9, seed=2)) and "of the box is left" in str(match)


def test_two_thin_separate_regions_are_both_found():
    runs = points(60, 3)
    Y = torch.stack([(runs[:, 0] - 0.5).square(), runs[:, 1] + runs[:, 2] ** 2], 1)
    model = KnownBoundaryGP(runs, Y, bounds=unit_box(3), kernel="rbf").fit()
    found = HistoryMatch([0.09, 0.8], 1e-7).add_wave(model).sample(400)
    assert 0.3 < (found[:, 0] > 0.5).double().mean() < 0.7 and found[:, 2].std() > 0.2


def test_outputs_are_matched_by_name_and_the_worst_can_be_forgiven():
    at = [[0.5, 0.8, 0.1]]
    close(
        HistoryMatch({"w": 0.3, "v": 0.3}, {"v": 0.01, "w": 0.04}).add_wave(identity()).implausibility(at), [5.0], 1e-6
    )
    close(HistoryMatch([math.nan, 0.3, 0.3], 0.01, nth=2).add_wave(identity()).implausibility(at), [2.0], 1e-6)
    apart = ModelListGP(*(identity().subset_output([k]) for k in range(3)))
    close(HistoryMatch([0.3] * 3, 0.01 * torch.eye(3)).add_wave(apart).implausibility(at), [5.0], 1e-6)


def test_a_correlated_discrepancy_leaves_an_ellipsoid():
    covariance = 0.03**2 * (0.1 * torch.eye(3, dtype=torch.float64) + 0.9)
    match = HistoryMatch([0.5] * 3, covariance).add_wave(identity())
    along, across = match.implausibility([[0.54, 0.54, 0.54], [0.54, 0.46, 0.5]])
    assert along < 2 and across > 4
    truth = (
        0.5
        + torch.randn(4000, 3, dtype=torch.float64, generator=torch.manual_seed(0))
        @ torch.linalg.cholesky(covariance).T
    )
    assert 0.985 < (match.implausibility(truth) <= 3).double().mean() < 0.999


def test_waves_only_rule_out_more_and_keep_what_matches():
    def simulator(x):
        return torch.stack([torch.sin(5 * x[:, 0] * x[:, 1]) + x[:, 2], torch.exp(x[:, 0] - 2 * x[:, 2] ** 2)], 1)

    observed, many = simulator(X[:1])[0], points(100_000, 3, 1)
    matching = many[((simulator(many) - observed).abs() < 3 * 0.02).all(1)]
    match, runs, before = HistoryMatch(observed, 0.02**2), X[1:16], torch.zeros(500)
    for wave in range(3):
        match.add_wave(KnownBoundaryGP(runs, simulator(runs), bounds=unit_box(3)).fit())
        assert (before <= (before := match.implausibility(many[:500]))).all()
        runs = torch.cat([runs, match.sample(15, seed=wave)])
    assert (match.implausibility(matching) > 3).double().mean() < 0.03 and match.volume() < 2 * len(matching) / len(
        many
    )
    assert plotting.plot_match(match, [2, 0])[1, 0].get_xlabel() == "x2"
    pyplot.close("all")


def test_an_empty_region_is_a_finding():
    match = HistoryMatch([0.5, 1.2, 0.5], 0.01**2).add_wave(identity())
    with pytest.warns(UserWarning, match="least implausibility is 20.*objects to v.*bounds of x1"):
        assert match.volume() == 0 and match.sample(5).shape == (0, 3) and plotting.plot_match(match).shape == (3, 3)
    pyplot.close("all")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: HistoryMatch([1, 2], [1, 2, 3]), "shape"),
        (lambda: HistoryMatch([1, 2], [[1, 2], [2, 1]]), "semidefinite"),
        (lambda: HistoryMatch([1, 2], 1).add_wave(identity()), "3 outputs"),
        (lambda: HistoryMatch({"z": 1}, 1).add_wave(identity()), "None of"),
        (lambda: HistoryMatch(1, 1).sample(3), "add_wave"),
        (lambda: HistoryMatch(1, 1).add_wave(KnownBoundaryGP(X, X[:, 0])), "fit"),
    ],
)
def test_a_refusal_names_the_remedy(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_the_indices_of_ishigami_s_function():
    bounds = math.pi * (2 * unit_box(3) - 1)
    runs = points(90, bounds)
    y = runs[:, 0].sin() * (1 + 0.1 * runs[:, 2] ** 4) + 7 * runs[:, 1].sin() ** 2
    indices = sobol_indices(KnownBoundaryGP(runs, y, bounds=bounds).fit(), n=512)
    for estimate, published in ((indices.first, [0.3139, 0.4424, 0.0]), (indices.total, [0.5576, 0.4424, 0.2437])):
        lower, upper = estimate.interval(0.99)
        close(estimate.mean, published, 0.05)
        assert ((lower <= X.new_tensor(published)) & (X.new_tensor(published) <= upper)).all()


@pytest.mark.parametrize("count", [2, 70])
def test_each_output_has_its_indices_and_fewer_runs_widen_them(count):
    slopes = torch.stack([torch.linspace(0.5, 2, count), torch.ones(count), torch.zeros(count)]).double()
    few, many = (KnownBoundaryGP(x, x @ slopes, bounds=unit_box(3), kernel="rbf").fit() for x in (X[:5], X))
    state, (rough, fine) = torch.get_rng_state(), (sobol_indices(model, n=128) for model in (few, many))
    close(fine.total.mean, (slopes.square() / slopes.square().sum(0)).T, 0.02)
    assert rough.total.draws.std(0).mean() > 3 * fine.total.draws.std(0).mean() and state.equal(torch.get_rng_state())
    assert "y1: x0" in str(fine)


def test_a_noisy_observation_does_not_rule_out_its_own_input():
    X, fresh = points(150, 1), points(100, 1, 1)
    model = KnownBoundaryGP(X, 3 * X[:, 0] + 0.1 * torch.randn(150), train_Yvar="infer").fit()
    observations = 3 * fresh[:, 0] + 0.1 * torch.randn(100)

    def ruled_out(**options):
        matches = (HistoryMatch(observed, 0.01**2, **options).add_wave(model) for observed in observations)
        return sum(match.implausibility(x).item() > 3 for match, x in zip(matches, fresh, strict=True))

    assert ruled_out() <= 2 and ruled_out(simulator_noise=False) > 20


def test_the_joint_test_forgives_one_output_too():
    X, true = points(12, 1), torch.tensor([[0.4]], dtype=torch.float64)
    model = KnownBoundaryGP(X, X * X.new_tensor([1, 2, 3]), kernel="rbf").fit()
    covariance = 1e-4 * (torch.eye(3, dtype=torch.float64) + 0.01)
    one_bad, two_bad = [0.4, 0.8, 5.0], [0.4, 2.0, 5.0]
    assert HistoryMatch(one_bad, covariance, nth=2).add_wave(model).implausibility(true) < 1
    assert HistoryMatch(one_bad, covariance).add_wave(model).implausibility(true) > 3
    assert HistoryMatch(two_bad, covariance, nth=2).add_wave(model).implausibility(true) > 3


def test_a_wave_with_too_few_outputs_to_forgive_one_is_refused():
    X = points(8, 1)
    with pytest.raises(ValueError, match="could rule out nothing"):
        HistoryMatch({"u": 0.4, "v": 0.8}, 1e-4, nth=2).add_wave(KnownBoundaryGP(X, {"u": X[:, 0]}).fit())
