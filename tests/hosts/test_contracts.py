"""What users of GPyTorch and BoTorch take for granted in a model."""

import pickle

import pytest
import torch
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.cross_validation import loo_cv
from botorch.models import ModelListGP
from botorch.models.transforms import Normalize
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.mlls import ExactMarginalLogLikelihood
from helpers import A_EDGE, adam, close, function_a, points, unit_box

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.acquisition import best_on_boundaries
from gpytorch_kb.design import v_optimal
from gpytorch_kb.diagnostics import leave_one_out

X, NEW, BOX = points(10, 2), points(5, 2, 1), unit_box(2)
Y, FIXED = function_a(X), {"lengthscale": 0.4, "outputscale": 1.0}


def build(**options):
    return KnownBoundaryGP(X, Y, A_EDGE, bounds=BOX, **options)


def summary(model):
    found = model.predict(NEW)
    return torch.stack([found.mean, found.variance, *found.interval(0.99)])


def test_the_intervals_survive_the_marginal_likelihood_and_a_rebuild():
    model = build().fit()
    before = summary(model)
    ExactMarginalLogLikelihood(model.likelihood, model.train())(model(X), Y).backward()
    assert torch.equal(summary(model), before) and model.predict(NEW).degrees_of_freedom < 10
    for twin in (build(**model.hyperparameters), build(**model.hyperparameters).fit()):
        close(summary(twin), before, 1e-9)


def test_inference_mode_changes_nothing():
    def study():
        model = build().fit()
        grown = model.condition_on_observations(NEW[:1] / 2, function_a(NEW[:1] / 2))
        return grown, [summary(grown), v_optimal(model, 2), *best_on_boundaries(model), grown.posterior(NEW + 0).mean]

    with torch.inference_mode():
        model, found = study()
    for one, other in zip(found, study()[1], strict=True):
        close(one, other, 1e-12)
    at = NEW.clone().requires_grad_()
    close(torch.autograd.grad(model.posterior(at).mean.sum(), at)[0], model.predict_gradient(NEW).mean, 1e-7)


def test_only_what_the_user_fixed_stays_fixed():
    close(summary(build().requires_grad_(False).fit()), summary(build().fit()))
    model = build(lengthscale=0.4).requires_grad_(True)
    adam(model.fit(), steps=3)
    close(model.hyperparameters["lengthscale"], 0.4)


def test_a_large_posterior_owns_its_points_and_can_be_detached_and_pickled():
    model, many = build(**FIXED), points(300, 2, 2)
    expected, moved = model.predict(many, full_cov=True).covariance, many.clone()
    posterior = model.posterior(moved)
    moved.zero_()
    close(posterior.distribution.covariance_matrix, expected)
    close(pickle.loads(pickle.dumps(model.posterior(many))).distribution.covariance_matrix, expected)
    lazy = model.posterior(many.requires_grad_()).distribution.lazy_covariance_matrix
    assert lazy.to_dense().requires_grad and not lazy.detach().to_dense().requires_grad


def test_tiny_variances_are_not_rounded_up():
    edge = KnownBoundary({0: 0.0}, lambda x: 1e-6 * function_a(x))
    model = KnownBoundaryGP(X, 1e-6 * Y, [edge], lengthscale=0.4, outputscale=1e-12, trend=0.0)
    expected, doubled = (
        model.predict(NEW).variance,
        ScalarizedPosteriorTransform(torch.tensor([2.0], dtype=torch.float64)),
    )
    close(ModelListGP(model, model).posterior(NEW).variance[:, 1], expected, 0, 1e-8)
    close(model.posterior(NEW, posterior_transform=doubled).variance[:, 0], 4 * expected, 0, 1e-8)
    close(loo_cv(model).posterior.variance.flatten(), leave_one_out(model).variance, 0, 1e-6)


def test_a_model_list_forms_no_joint_covariance_for_its_marginals(monkeypatch):
    model, many = build(**FIXED), points(20_000, 2, 2)
    joint = ModelListGP(model, model).posterior(many[:300]).distribution.covariance_matrix
    close(joint[300:, 300:], model.predict(many[:300], full_cov=True).covariance)
    monkeypatch.setattr("gpytorch_kb.hosts.deferred.require_room", lambda *_: pytest.fail("It was formed."))
    posterior, expected = ModelListGP(model, model).posterior(many), model.predict(many)
    close(posterior.mean[:, 1], expected.mean)
    close(posterior.variance[:, 0], expected.variance)


def test_the_hessian_of_the_marginal_likelihood_is_refused():
    model = build().train()
    value = ExactMarginalLogLikelihood(model.likelihood, model)(model(X), Y)
    with pytest.raises(NotImplementedError, match="difference the gradient"):
        torch.autograd.grad(value, list(model.parameters()), create_graph=True)


def test_noise_transforms_and_subsets():
    model, noise = build(**FIXED), torch.arange(1.0, 6.0, dtype=torch.float64)
    for given in (noise, noise[:, None]):
        close(model.posterior(NEW, observation_noise=given).variance[:, 0], model.predict(NEW).variance + noise)
    with pytest.raises(ValueError, match="x 5 x 1"):
        model.posterior(NEW, observation_noise=noise[:3])
    with pytest.raises(AttributeError, match="scales its inputs itself"):
        model.input_transform = Normalize(2)
    close(summary(model.subset_output([0])), summary(model))
    with pytest.raises(ValueError, match="outputs have 1"):
        model.subset_output([1])


def test_a_fantasy_is_one_because_fantasize_made_it():
    fantasy = build(**FIXED).fantasize(NEW[:2], lambda posterior: posterior.mean)
    assert fantasy.batch_shape == ()
    with pytest.raises(ValueError, match="fantasy"):
        fantasy.fit()
    assert build(**FIXED).fantasize(NEW[:2], SobolQMCNormalSampler(torch.Size([3]))).batch_shape == (3,)


def test_folds_are_a_model_of_the_class_that_was_asked_for():
    folds = KnownBoundaryGP(torch.stack([X, X / 2]), torch.stack([Y, function_a(X / 2)])[..., None], A_EDGE, **FIXED)
    assert type(folds) is KnownBoundaryGP and folds.batch_shape == (2,)
    close(folds.posterior(NEW).mean[0, :, 0], KnownBoundaryGP(X, Y, A_EDGE, **FIXED).predict(NEW).mean)
    with pytest.raises(ValueError, match=r"folds\[i\]"):
        folds.predict(NEW)
