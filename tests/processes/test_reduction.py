"""Gradients in more inputs than there are runs."""

import math

import numpy as np
import pytest
import torch
from botorch.sampling.pathwise import draw_matheron_paths
from gpytorch.mlls import ExactMarginalLogLikelihood
from helpers import box_cox, close, coverage, error, points, unit_box

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.data import observations
from gpytorch_kb.diagnostics import leave_one_out


def ridge(X):
    z = (X - 0.5) @ torch.from_numpy(np.random.default_rng(1).normal(size=(X.shape[-1], 2))) * 3 / X.shape[-1] ** 0.5
    return 4 + torch.sin(z[..., 0]) + 0.5 * z[..., 1] ** 2


def bumpy(X):
    return ridge(X) + 0.1 * (3 * X).sin().sum(-1)


def adjoint(truth, X):
    return {"train_X": X, "train_Y": truth(X), "train_dY": torch.func.vmap(torch.func.grad(truth))(X)}


def test_a_thousand_inputs_agree_with_the_closed_form():
    """With one run, the RBF's posterior mean is its correlation times the tangent plane."""
    X, new, length = points(1, 1000), points(5, 1000, 1), 30 * points(1, 1000, 2)[0] + 5
    runs = adjoint(bumpy, X)
    found = KnownBoundaryGP(**runs, kernel="rbf", lengthscale=length, outputscale=2.0, trend=0.0).predict(new)
    squares = ((new - X) / length).square().sum(1)
    close(found.mean, (-squares / 2).exp() * (runs["train_Y"] + (new - X) @ runs["train_dY"][0]), 1e-8)
    close(found.variance, 2 * (1 - (-squares).exp() * (1 + squares)), 1e-9)


@pytest.mark.parametrize("known", [[], [KnownBoundary({3: 0.0}, bumpy)]])
@pytest.mark.parametrize(
    "shape",
    [
        {"kernel": "rbf"},
        {"kernel": "radial_matern52", "parts": box_cox(0.4, [3, 6, 9])},
        {"kernel": "ridged_multiquadric", "parts": {"ridged_multiquadric": {"ridge": torch.linspace(-1, 1, 22)}}},
    ],
)
def test_the_reduction_is_dense_conditioning(known, shape, monkeypatch):
    runs, new, results = adjoint(bumpy, points(5, 22)), points(3, 22, 1), []
    runs["train_dY"][4] = math.nan
    for reduced in (True, False):
        model = KnownBoundaryGP(**runs, boundaries=known, lengthscale=2 + new[0], bounds=unit_box(22), **shape).fit()
        assert (model.state.ensemble().batches[0].latent.layers[0].reduction is not None) == reduced
        values, slopes, report = model.predict(new, full_cov=True), model.predict_gradient(new), leave_one_out(model)
        grown = model.get_fantasy_model(new[None, :1], bumpy(new[None, :1])).posterior(new[1:])
        results.append([values.mean, values.covariance, slopes.mean, slopes.variance, report.mean, report.variance])
        results[-1] += [grown.mean, model.predict(new, (0, 5)).mean, torch.tensor(model.hyperparameters["outputscale"])]
        monkeypatch.setattr(observations, "is_reducible", lambda *_: False)
    for ours, dense in zip(*results, strict=True):
        close(ours, dense, 1e-8, 1e-6)


def test_the_reduced_likelihood_and_its_gradient_are_the_dense_ones(monkeypatch):
    results = []
    for _ in range(2):
        model = KnownBoundaryGP(**adjoint(bumpy, points(5, 22)), boundaries=[KnownBoundary({3: 0.0}, bumpy)]).train()
        loss = ExactMarginalLogLikelihood(model.likelihood, model)(model(*model.train_inputs), model.train_targets)
        results.append(torch.cat([loss[None], *torch.autograd.grad(loss, [*model.parameters()])]))
        monkeypatch.setattr(observations, "is_reducible", lambda *_: False)
    close(*results, 1e-7, 1e-7)


def test_a_few_directions_in_many_inputs_are_found(tmp_path):
    runs, new = adjoint(ridge, points(16, 150)), points(100, 150, 1)
    model = KnownBoundaryGP(**runs, bounds=unit_box(150)).fit()
    assert error(model, new, ridge) < 0.05 and coverage(model, new, ridge) > 0.85 and "main directions" in str(model)
    close(model.predict_gradient(runs["train_X"][:2]).mean, runs["train_dY"][:2], 1e-3)
    model.save(tmp_path / "model.pt")
    close(KnownBoundaryGP.load(tmp_path / "model.pt").predict(new).mean, model.predict(new).mean, 1e-6)
    grown = model.condition_on_observations(new[:1], ridge(new[:1]), dY=adjoint(ridge, new[:1])["train_dY"])
    close(grown.fit(warm=True).predict(new[:1]).mean, ridge(new[:1]), 1e-3)
    close(draw_matheron_paths(model, torch.Size([2]))(runs["train_X"]), runs["train_Y"].expand(2, -1), 0.01)


def test_the_row_limit_is_on_what_is_left():
    runs = adjoint(ridge, points(24, 1000))
    assert len(KnownBoundaryGP(**runs).train_targets) == 24
    with pytest.raises(ValueError, match="24,024 observed"):
        KnownBoundaryGP(**runs, kernel="matern52")


def test_a_little_curvature_in_every_input_does_not_hide_the_directions():
    def truth(X):
        return ridge(X) + 0.01 * (X - 0.5).square().sum(-1)

    model, new = KnownBoundaryGP(**adjoint(truth, points(24, 150)), bounds=unit_box(150)).fit(), points(200, 150, 1)
    assert error(model, new, truth) < 0.2 * truth(new).std() and coverage(model, new, truth) > 0.85


def test_many_exact_slopes_are_not_taken_for_noise_in_the_values():
    def truth(X):
        return 1 / (-2 * X).exp().mean(-1)

    runs = adjoint(truth, points(24, 100))
    model = KnownBoundaryGP(**runs, bounds=unit_box(100)).fit()
    close(model.predict(runs["train_X"]).mean, runs["train_Y"], 1e-4)
