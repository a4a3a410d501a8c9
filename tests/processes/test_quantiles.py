"""Skewed intervals, output bounds and sample paths, against SciPy and against each other."""

import copy
import pickle

import numpy as np
import pytest
import torch
from helpers import box_cox, close, coverage, error, points, unit_box
from scipy import optimize, stats

from gpytorch_kb import KnownBoundary, KnownBoundaryGP, Prediction
from gpytorch_kb.design import sequential_design

X, NEW, BOX = points(6, 2), points(5, 2, 1), unit_box(2)


def positive(x):
    return torch.exp(torch.sin(2 * x[:, 0] + x[:, 1]) + 0.3 * x[:, 1])


def fixed(Y, lengthscale=0.3, **options):
    return KnownBoundaryGP(X, Y, bounds=BOX, kernel="rbf", lengthscale=lengthscale, outputscale=1.0, **options)


LOGGED = box_cox(0.0, [0.5, 1.0, 50.0])


def of_the_logarithm():
    latent = fixed(positive(X).log()).predict(NEW)
    return stats.lognorm(latent.stddev, scale=latent.mean.exp())


def test_a_logged_output_is_lognormal():
    found = fixed(positive(X), parts=LOGGED).predict(NEW)
    close(found.quantile([0.001, 0.3, 0.99]), of_the_logarithm().ppf([[0.001], [0.3], [0.99]]), 1e-6)
    close(found.interval(0.9)[1], found.quantile(0.95))


@pytest.mark.parametrize("probability", [1e-6, 0.025, 0.5, 0.9])
def test_an_average_has_the_quantiles_of_its_mixture(probability):
    other = {"kernel": "rbf", "lengthscale": 0.8, "outputscale": 1.0, "weight": 0.7}
    found = fixed(positive(X), parts=LOGGED, weight=0.3, calibration={}, members=[other]).predict(NEW)
    plain = fixed(positive(X), 0.8).predict(NEW)

    def excess(y, point):
        chances = of_the_logarithm().cdf(y)[point], stats.norm.cdf(y, plain.mean[point], plain.stddev[point])
        return 0.3 * chances[0] + 0.7 * chances[1] - probability

    expected = [optimize.brentq(excess, -50, 50, (point,)) for point in range(len(NEW))]
    close((found.quantile(probability) - torch.tensor(expected)) / found.stddev, 0.0, 2e-3)


def test_a_prediction_keeps_its_skew_when_it_is_copied_or_the_model_changes():
    model = KnownBoundaryGP(X, positive(X), [KnownBoundary({0: 0.0}, lambda x: positive(x))], log_output=True).fit()
    found = model.predict(NEW)
    before = found.quantile(0.9)
    model.set_train_data(targets=1.5 * positive(X))
    for same in (found, copy.deepcopy(found), pickle.loads(pickle.dumps(found))):
        close(same.quantile(0.9), before, 0.0, 0.05)


@pytest.mark.parametrize("runs", [2, 3, 5])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_logged_output_keeps_its_sign(runs, sign):
    model = KnownBoundaryGP(X[:runs], sign * positive(X[:runs]) ** 4, bounds=BOX, log_output=True).fit()
    for noise in (False, True):
        assert (sign * model.predict(points(50, 2, 1), observation_noise=noise).quantile([1e-4, 1 - 1e-4]) >= 0).all()


def test_few_runs_give_no_wild_tail():
    found = KnownBoundaryGP(X[:4], positive(X[:4]) ** 4, bounds=BOX, log_output=True).fit().predict(NEW)
    symmetric = Prediction(found.mean, found.variance, None, found.degrees_of_freedom)
    ratios = (found.quantile(0.99) - found.mean) / (symmetric.quantile(0.99) - found.mean)
    assert ratios.min() > 1 and ratios.max() < 6


def fraction(x):
    return torch.sigmoid(14 * (x[:, 0] * (0.6 + x[:, 1]) - 0.5) + 2 * torch.sin(4 * x[:, 2]))


def censored(x):
    return (2 * x[:, 0] + torch.sin(3 * x[:, 1] + x[:, 2]) - 1.2).clamp(0, 1)


@pytest.mark.parametrize(("truth", "most_error"), [(fraction, 0.005), (censored, 0.15)])
def test_everything_stays_within_the_output_bounds(truth, most_error, tmp_path):
    runs, new = points(40, 3), points(200, 3, 1)
    KnownBoundaryGP(runs, truth(runs), bounds=unit_box(3), output_bounds=(0, 1)).fit().save(tmp_path / "model")
    model = KnownBoundaryGP.load(tmp_path / "model")
    found, at = model.predict(new), new.clone().requires_grad_()
    for values in (found.mean, *found.interval(0.999), model.sample_paths(20)(new), model.posterior(new).mean):
        assert values.min() >= 0 and values.max() <= 1
    assert error(model, new, truth) < most_error and coverage(model, new, truth) > 0.85
    close(model.predict_mean(runs), truth(runs), 1e-4)
    close(torch.autograd.grad(model.posterior(at).mean.sum(), at)[0], model.predict_gradient(new).mean, 1e-5)


def test_a_boundary_may_lie_on_a_bound_and_outputs_have_their_own():
    def outputs(x):
        return torch.stack([1 - torch.exp(-4 * x[:, 0] * (1 + x[:, 1])), torch.sin(5 * x[:, 0]) * x[:, 1]], 1)

    runs, start = points(14, 2), KnownBoundary({0: 0.0}, 0.0)
    named = dict(zip(["share", "swing"], outputs(runs).T, strict=True))
    model = KnownBoundaryGP(runs, named, [start], bounds=BOX, output_bounds={"share": (0, None)}).fit()
    lower, _ = model.predict(torch.cat([start.project(NEW), points(50, 2, 2)])).interval(0.999)
    assert 0 <= lower[:, 0].min() < 1e-12 and lower[:, 1].min() < -0.3
    assert (model.predict(start.project(NEW), (0,)).mean[:, 0] > 2).all()
    with pytest.raises(ValueError, match=r"row 0 gave -0.2 for share, outside the output_bounds \(0, inf\)"):
        model.condition_on_observations(NEW[:1], [[-0.2, 0.0]])


def test_true_bounds_help_outputs_that_share():
    def curve(x):
        return torch.sigmoid(6 * (torch.linspace(0.1, 3, 20, dtype=torch.float64) * (0.3 + x[:, :1]) - 1 - x[:, 1:]))

    runs, new = points(20, 2), points(100, 2, 1)
    assert error(KnownBoundaryGP(runs, curve(runs), bounds=BOX, output_bounds=(0, 1)).fit(), new, curve) < 0.003


def test_a_loop_keeps_its_other_runs_when_one_is_out_of_bounds():
    def simulator(x):
        return positive(x) if x[0, 0] < 0.5 else -positive(x)

    with pytest.warns(UserWarning, match="outside the output_bounds"):
        model = sequential_design(fixed(positive(X), output_bounds=(0, None)), simulator, 4)
    assert 6 < len(model.train_targets) < 10


@pytest.mark.parametrize("bounds", [(1, 0), 1.0, (0, 1, 2), "positive", {"other": (0, 9)}, (0, 1), (np.nan, 9)])
def test_output_bounds_that_cannot_hold_are_refused(bounds):
    with pytest.raises(ValueError, match="output_bounds"):
        KnownBoundaryGP(X, positive(X), output_bounds=bounds)


@pytest.mark.parametrize("runs", [10, 30])
def test_sample_paths_have_the_stated_spread_and_skew(runs):
    model = KnownBoundaryGP(points(runs, 2), positive(points(runs, 2)), bounds=BOX).fit()
    new = points(40, 2, 1)
    found, values = model.predict(new), torch.cat([model.sample_paths(250, seed)(new) for seed in range(4)])
    assert 0.9 < (values.std(0) / found.stddev).median() < 1.1
    assert 0.07 < (values < found.quantile(0.1)).double().mean() < 0.13


def test_sample_paths_are_seeded_exact_and_differentiable():
    face = KnownBoundary({0: 0.0}, positive)
    model, state = KnownBoundaryGP(X, positive(X), [face], bounds=BOX).fit(), torch.random.get_rng_state()
    paths, exact = model.sample_paths(3, seed=4), torch.cat([X, face.project(NEW)])
    assert torch.random.get_rng_state().equal(state) and not paths(NEW).equal(model.sample_paths(3, seed=5)(NEW))
    close(paths(NEW.tolist()), model.sample_paths(3, seed=4)(NEW))
    assert ((paths(exact) - positive(exact)).abs() < 5 * model.predict(exact).stddev + 1e-12).all()
    assert torch.autograd.gradcheck(paths, NEW[:2].clone().requires_grad_(), atol=1e-4)


def test_the_slopes_of_a_rounded_function_allow_for_the_rounding():
    rounded = KnownBoundary.from_numpy({0: 0.0}, lambda x: np.sin(4 * x[:, 1]).round(4))
    on = rounded.project(points(100, 2, 1))
    found = KnownBoundaryGP(None, None, [rounded], bounds=BOX, lengthscale=0.4, outputscale=1.0).predict(on, (1,))
    errors = (found.mean - 4 * torch.cos(4 * on[:, 1])).abs()
    assert (errors < 2 * found.stddev).double().mean() > 0.9 and found.stddev.max() < 0.01
