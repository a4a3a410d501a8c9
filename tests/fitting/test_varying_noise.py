"""Stochastic simulators: noise that varies, replicates, and a deterministic limit."""

import math

import pytest
import torch
from awkward import Awkward
from botorch.sampling import SobolQMCNormalSampler
from helpers import close, points, unit_box

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.analysis import HistoryMatch
from gpytorch_kb.design import v_optimal
from gpytorch_kb.diagnostics import leave_one_out, validate

BOX, FRESH = unit_box(2), points(1000, 2, 9)
LOUD, QUIET = FRESH[:, 1] > 0.8, FRESH[:, 1] < 0.2


def mean(x):
    return torch.sin(5 * x[:, 0]) + x[:, 1] ** 2


def stddev(x):
    return 0.02 + 0.4 * x[:, 1] ** 2


def run(x, size=stddev):
    return mean(x) + size(x) * torch.randn(len(x), dtype=x.dtype)


def covered(prediction, values):
    lower, upper = prediction.interval()
    return ((lower <= values) & (values <= upper)).double()


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    X = points(30, 2).repeat(5, 1)
    return KnownBoundaryGP(X, run(X), bounds=BOX).fit()


def test_new_runs_are_covered_where_it_is_loud_and_intervals_are_narrow_where_it_is_quiet(model):
    prediction = model.predict(FRESH, observation_noise=True)
    lower, upper = prediction.interval()
    assert covered(prediction, run(FRESH))[LOUD].mean() > 0.9
    assert ((upper - lower) / (2 * 1.96 * stddev(FRESH)))[QUIET].median() < 1.8
    assert (model.predict_noise(FRESH).sqrt() / stddev(FRESH)).log().abs().median() < 0.2
    assert covered(model.predict(FRESH), mean(FRESH)).mean() > 0.9
    assert "150 runs at 30 sites" in str(model) and "it varies from" in str(model)


def test_every_interface_has_the_noise_at_each_point(model):
    X, noise, variance = FRESH[:12], model.predict_noise(FRESH[:12]), model.predict(FRESH[:12]).variance
    close(model.predict(X, observation_noise=True).variance, variance + noise)
    close(model.posterior(X.view(4, 3, 2), observation_noise=True).variance.flatten(), variance + noise, 1e-7)
    close(validate(model, X, run(X)).noise, noise)
    close(leave_one_out(model).noise, model.predict_noise(model.train_inputs[0]))
    fantasy = model.fantasize(X[:, None], SobolQMCNormalSampler(torch.Size([2])))
    close(fantasy.posterior(X[:, None]).variance[0].flatten(), variance * noise / (variance + noise), 1e-6)
    implausibility = HistoryMatch(0.0, 0.0).add_wave(model).implausibility(X)
    close(implausibility, model.predict_mean(X).abs() / (noise.sqrt() + 2.5 / 3 * variance.sqrt()), 1e-8)


def test_files_and_hyperparameters_keep_the_noise(model, tmp_path):
    model.save(tmp_path / "model.pt")
    twin = KnownBoundaryGP(model.train_inputs[0], model.train_targets, bounds=BOX, **model.hyperparameters)
    for other in (KnownBoundaryGP.load(tmp_path / "model.pt"), twin):
        close(other.predict_noise(FRESH), model.predict_noise(FRESH), 1e-9)
        close(other.predict(FRESH).stddev, model.predict(FRESH).stddev, 1e-7)


def test_a_design_replicates_among_many_noisy_sites_and_explores_among_few(model):
    def share_replicated(model):
        sites = model.train_inputs[0].unique(dim=0)
        return 1 - (len(torch.cat([sites, v_optimal(model, 10)]).unique(dim=0)) - len(sites)) / 10

    X = points(5, 2).repeat(4, 1)
    sparse = KnownBoundaryGP(X, run(X, lambda x: 0.01), bounds=BOX).fit()
    assert share_replicated(model) > 0 and share_replicated(sparse) == 0


@pytest.mark.parametrize("replicates", [1, 4])
def test_constant_noise_stays_one_number(replicates):
    X = points(40, 2).repeat(replicates, 1)
    noise = KnownBoundaryGP(X, run(X, lambda x: 0.15), bounds=BOX).fit().predict_noise(FRESH)
    assert noise.min() == noise.max() and 0.1 < noise[0].sqrt() < 0.2


def test_noise_in_proportion_gives_skewed_intervals_that_stay_positive():
    X = points(40, 2).repeat(4, 1)

    def draw(x):
        return (2 * mean(x) + 0.4 * torch.randn(len(x), dtype=x.dtype) - 0.08).exp()

    prediction = KnownBoundaryGP(X, draw(X), bounds=BOX, log_output=True).fit().predict(FRESH, observation_noise=True)
    lower, upper = prediction.interval()
    assert lower.min() >= 0 and (lower > 0).double().mean() > 0.95
    assert ((upper - prediction.mean) / (prediction.mean - lower)).median() > 1.5
    assert covered(prediction, draw(FRESH)).mean() > 0.9


@pytest.mark.parametrize("count", [3, 30])
def test_each_output_has_its_own_noise(count):
    X, sizes = points(25, 2).repeat(6, 1), torch.linspace(0.5, 2, count, dtype=torch.float64)
    Y = mean(X)[:, None] + 0.3 * sizes * stddev(X)[:, None] * torch.randn(len(X), count, dtype=X.dtype)
    model = KnownBoundaryGP(X, Y, bounds=BOX, average=False).fit()
    noise, wanted = model.predict_noise(FRESH), (0.3 * sizes * stddev(FRESH)[:, None]).square()
    assert (noise / wanted).log().abs().median(0).values.max() < 0.6
    batch = FRESH[:6].view(3, 2, 2)
    added = model.posterior(batch, observation_noise=True).variance - model.posterior(batch).variance
    close(added.reshape(6, count), noise[:6], 1e-9)


def test_a_deterministic_limit_lowers_the_error_and_keeps_the_mean_covered():
    """The mean of exp(a normal) is known, and tends to exp(its mean) as the population grows."""
    bounds = torch.tensor([[0.0, 0.0, 5.0], [1.0, 1.0, 50.0]], dtype=torch.float64)
    X, fresh = points(30, bounds).repeat(8, 1), points(300, bounds, 1)
    Y, truth = (mean(X) + torch.randn(len(X)) / X[:, 2].sqrt()).exp(), (mean(fresh) + 0.5 / fresh[:, 2]).exp()
    limit = KnownBoundary({2: math.inf}, lambda x: mean(x).exp())
    told, alone = (KnownBoundaryGP(X, Y, known, bounds=bounds).fit().predict(fresh) for known in ([limit], []))
    assert (told.mean - truth).norm() < (alone.mean - truth).norm() / 1.25
    assert covered(told, truth).mean() > 0.9


def test_runs_that_cannot_tell_are_interpolated_but_a_new_run_may_differ():
    X, faint = points(12, 2), lambda x: 0.03
    Y = run(X, faint)
    model, exact = (KnownBoundaryGP(X, Y, bounds=BOX, train_Yvar=stated).fit() for stated in (None, 0))
    close(model.predict_mean(X), Y, 1e-3)
    assert (
        covered(model.predict(X, observation_noise=True), torch.stack([run(X, faint) for _ in range(9)])).mean() > 0.9
    )
    assert not exact.predict_noise(X).any() and "do not rule out" in str(model)


def test_many_smooth_runs_rule_noise_out():
    X = points(40, 2)
    assert not KnownBoundaryGP(X, mean(X), bounds=BOX).fit().predict_noise(X).any()


def test_replicates_may_have_noisy_gradients():
    X = points(12, 2).repeat(4, 1)
    slopes = torch.func.vmap(torch.func.grad(lambda x: mean(x[None])[0]))(X) + 0.5 * torch.randn_like(X)
    model = KnownBoundaryGP(X, run(X, lambda x: 0.1), train_dY=slopes, bounds=BOX).fit()
    assert (model.predict_mean(FRESH) - mean(FRESH)).std() < 0.08 and "in the gradients" in str(model)
    assert covered(model.predict(FRESH), mean(FRESH)).mean() > 0.85


def test_replicates_that_tie_by_chance_do_not_show_silence():
    sites = points(25, 2)
    chance = 0.1 + 0.8 * sites[:, 0]
    outcomes = chance.repeat(3).bernoulli(generator=torch.Generator().manual_seed(3))
    model = KnownBoundaryGP(sites.repeat(3, 1), outcomes).fit()
    assert (model.predict_noise(sites) > 0.3 * chance * (1 - chance)).all()
    assert validate(model, sites, chance).coverage > 0.9


def test_a_front_that_few_runs_reach_is_not_excused_as_loud_noise():
    case = Awkward.draw(190)
    assert case.error(case.fit(train_Yvar="infer")) < case.error(case.fit(train_Yvar=0))


def test_a_few_runs_on_a_front_are_not_taken_for_noise():
    case = Awkward.draw(90)
    Y = case(case.runs)[:, 6]
    face = KnownBoundary({2: 0.0}, lambda x: case(x)[:, 6])
    model = KnownBoundaryGP(case.runs, Y, [face], bounds=unit_box(3)).fit()
    close(model.predict_mean(case.runs), Y, 1e-3 * Y.std())
