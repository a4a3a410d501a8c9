import numpy as np
import pytest
import torch
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.kernels import RBFKernel
from helpers import close, points, rbf, unit_box
from oracle import Oracle, Wave, row, stationary

from gpytorch_kb import DerivativeKernel, Derivatives, KnownBoundary, KnownBoundaryGP, derivative_rows
from gpytorch_kb.test_functions import Borehole, StephensonToy, Toy2D

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
WAVE, X, NEW = Wave(2), points(6, 2), points(5, 2, 1)
EDGE = [WAVE.boundary({0: 0.0})]
FIXED = {"lengthscale": [0.3, 0.4], "outputscale": 1.5, "bounds": unit_box(2)}


def test_missing_partials_are_left_out():
    wave, inputs, new = Wave(4), points(4, 4), points(3, 4, 1)
    some = wave.gradient(inputs).index_fill(1, torch.tensor([1, 3]), torch.nan)
    found, full = (
        KnownBoundaryGP(inputs, wave(inputs), train_dY=dY, lengthscale=0.7, outputscale=1.0).predict(new)
        for dY in (some, wave.gradient(inputs))
    )
    runs = [row(x, wrt) for x in inputs for wrt in ((), (0,), (2,))]
    mean, covariance = Oracle(stationary("rbf", [0.7] * 4), [], wave, trend="constant").predict(
        [row(x) for x in new], runs
    )
    close(found.mean, mean, 1e-9)
    close(found.variance, covariance.diagonal(), 1e-9)
    assert (found.variance > full.variance).all()


@pytest.mark.parametrize("values", [0, 1])
def test_gradients_and_one_value_recover_a_function(values):
    sites, new = torch.linspace(0, 6, 9, dtype=torch.float64)[:, None], 6 * points(9, 1)
    runs = ([[1.0]], [np.sin(1.0)]) if values else (None, None)
    found = KnownBoundaryGP(*runs, derivatives=[Derivatives(sites, sites.cos(), (0,))]).fit().predict(new).mean
    errors = found - new[:, 0].sin()
    close(errors if values else errors - errors.mean(), 0.0, 3e-3)


@pytest.mark.parametrize("trend", ["constant", "linear", 1.0, lambda x: x[:, 0] * x[:, 1].exp()])
@pytest.mark.parametrize("boundaries", [[], Toy2D().boundaries])
def test_the_default_fit_reproduces_the_gradients(trend, boundaries):
    problem = Toy2D()
    model = KnownBoundaryGP(X, problem(X), boundaries, train_dY=problem.gradient(X), trend=trend).fit()
    close(model.predict_gradient(X).mean, problem.gradient(X), 1e-6)
    close(model.predict(X).mean, problem(X), 1e-6)


@pytest.mark.parametrize("kernel", ["rbf", "matern52"])
def test_the_gradients_covariance_is_the_difference_of_the_values(kernel):
    model, step = KnownBoundaryGP(X, WAVE(X), EDGE, kernel=kernel, trend="linear", **FIXED), 1e-4
    shifts = step * torch.eye(2, dtype=torch.float64)
    around = model.predict(torch.stack([NEW[:, None] + shifts, NEW[:, None] - shifts]).view(-1, 2), full_cov=True)
    difference = torch.cat([torch.eye(10), -torch.eye(10)], 1).double() / (2 * step)
    found = model.predict_gradient(NEW, full_cov=True)
    close(found.mean.flatten(), difference @ around.mean, 1e-6)
    close(found.covariance, difference @ around.covariance @ difference.T, 1e-4)
    close(found.variance[:, 1], model.predict(NEW, (1,)).variance)
    assert (model.predict_gradient(torch.cat([X, 0 * X])).variance >= 0).all()


def test_derivative_intervals_cover_draws_from_the_process():
    rows = torch.cat([derivative_rows(X), derivative_rows(NEW, (1,))])
    covariance = DerivativeKernel(rbf([0.3, 0.4], 1.5, RBFKernel(ard_num_dims=2)))(rows).to_dense().detach()
    covered = []
    for draw in torch.distributions.MultivariateNormal(0 * covariance[0], covariance).sample((150,)):
        lower, upper = (
            KnownBoundaryGP(X, draw[:6], kernel="rbf", lengthscale=[0.3, 0.4]).fit().predict(NEW, (1,)).interval()
        )
        covered.append((lower < draw[6:]) & (draw[6:] < upper))
    assert 0.92 < torch.cat(covered).double().mean() < 0.98


def test_the_matern_gradient_and_hessian_at_a_training_point():
    model = KnownBoundaryGP(X, WAVE(X), EDGE, kernel="matern52", **FIXED)
    oracle, wrts = (
        Oracle(stationary("matern52", [0.3, 0.4]), EDGE, WAVE, 1.5, "constant"),
        [(0,), (1,), (0, 0), (0, 1), (0, 1), (1, 1)],
    )
    expected = oracle.predict([row(X[0], wrt) for wrt in wrts], [row(x) for x in X])[0]
    close(torch.cat([model.predict(X[:1], wrt).mean for wrt in wrts]), expected, 1e-7)

    def mean(x):
        return model.posterior(x[None]).mean.sum()

    close(torch.autograd.functional.jacobian(mean, X[0]), expected[:2], 1e-7)
    close(torch.autograd.functional.hessian(mean, X[0]).flatten(), expected[2:], 1e-7)


def test_a_value_on_one_face_and_a_slope_on_another():
    boundaries = [*EDGE, WAVE.boundary({0: 1.0}, (0,)), WAVE.boundary({1: 0.0}), WAVE.boundary({1: 0.0}, (1,))]
    model = KnownBoundaryGP(X, WAVE(X), boundaries).fit()
    for boundary in boundaries:
        found = model.predict(boundary.project(NEW), boundary.wrt)
        close(found.mean, WAVE(boundary.project(NEW), boundary.wrt), 1e-7)
        close(found.variance, 0.0, 1e-13)


def test_a_slope_along_a_boundary_is_redundant():
    on = EDGE[0].project(NEW)
    plain = KnownBoundaryGP(X, WAVE(X), EDGE, bounds=unit_box(2)).fit()
    told = KnownBoundaryGP(
        X, WAVE(X), EDGE, bounds=unit_box(2), derivatives=Derivatives(on, WAVE(on, (1,)), (1,))
    ).fit()
    close(told.predict(NEW).mean, plain.predict(NEW).mean)
    close(told.predict(NEW).variance, plain.predict(NEW).variance)


def test_auto_considers_only_kernels_that_are_smooth_enough():
    third = Derivatives(NEW, WAVE(NEW, (0, 0, 0)), (0, 0, 0))
    for options in ({}, {"lengthscale": 0.7}):
        model = KnownBoundaryGP(X, WAVE(X), derivatives=[third], **options).fit()
        close(model.predict(NEW, (0, 0, 0)).mean, WAVE(NEW, (0, 0, 0)), 1e-3)


@pytest.mark.parametrize("kind", ["differenced", "gradient given", "detached", "partly detached"])
def test_numpy_boundaries_give_correct_input_gradients(kind):
    def g(x):
        assert ((x >= 0) & (x <= 1)).all()
        return WAVE(x).numpy()

    boundary = {
        "differenced": KnownBoundary.from_numpy({0: 0.0}, g),
        "gradient given": KnownBoundary.from_numpy({0: 0.0}, g, gradient=lambda x: WAVE.gradient(x).numpy()),
        "detached": KnownBoundary({0: 0.0}, lambda x: WAVE(x.detach())),
        "partly detached": KnownBoundary({0: 0.0}, lambda x: (WAVE(x.detach()) + WAVE(x)) / 2),
    }[kind]
    at = torch.cat([NEW, unit_box(2)]).requires_grad_()
    found, expected = (KnownBoundaryGP(X, WAVE(X), given, **FIXED) for given in ([boundary], EDGE))
    close(torch.autograd.grad(found.posterior(at[:, None]).mean.sum(), at)[0], expected.predict_gradient(at).mean, 1e-8)
    close(found.predict(at, (1, 1)).mean, expected.predict(at, (1, 1)).mean, 3e-4)


def test_a_single_precision_boundary_is_differenced_with_a_larger_step():
    boundary = KnownBoundary.from_numpy({0: 0.0}, lambda x: WAVE(x).numpy().astype("float32"))
    on = boundary.project(NEW)
    close(KnownBoundaryGP(X, WAVE(X), [boundary], **FIXED).predict(on, (1,)).mean, WAVE(on, (1,)), 2e-4)


def test_conditioning_with_gradients_equals_rebuilding():
    model = KnownBoundaryGP(X[:3], WAVE(X[:3]), EDGE, train_dY=WAVE.gradient(X[:3]), trend="linear", **FIXED)
    grown = model.condition_on_observations(X[3:], WAVE(X[3:])[:, None], dY=WAVE.gradient(X[3:]))
    rebuilt = KnownBoundaryGP(X, WAVE(X), EDGE, train_dY=WAVE.gradient(X), trend="linear", **model.hyperparameters)
    close(grown.predict(NEW).mean, rebuilt.predict(NEW).mean, 1e-8)
    close(grown.predict(NEW, full_cov=True).covariance, rebuilt.predict(NEW, full_cov=True).covariance)
    assert len(model.train_targets) == 3 and grown.train_inputs[0].shape == (6, 2)


@pytest.mark.parametrize("gradients", [False, True])
def test_fantasies_equal_rebuilding(gradients):
    model, at = KnownBoundaryGP(X, WAVE(X), EDGE, train_dY=WAVE.gradient(X), **FIXED), points(6, 2, 7).view(3, 2, 2)
    fantasy = model.fantasize(at, SobolQMCNormalSampler(torch.Size([8])), gradients=False)
    slopes = WAVE.gradient(at) if gradients else at * torch.nan
    if gradients:
        fantasy = model.condition_on_observations(at, fantasy.train_targets[..., 6:, None], dY=slopes)
    found = fantasy.posterior(NEW)
    assert found.mean.shape == (8, 3, 5, 1) and fantasy.batch_shape == (8, 3)
    for f, b in ((0, 0), (5, 2)):
        dY = torch.cat([WAVE.gradient(X), slopes[b]])
        rebuilt = KnownBoundaryGP(
            fantasy.train_inputs[0][f, b], fantasy.train_targets[f, b], EDGE, train_dY=dY, **FIXED
        )
        close(found.mean[f, b, :, 0], rebuilt.predict(NEW).mean, 1e-7)
        close(found.variance[f, b, :, 0], rebuilt.predict(NEW).variance)
    close(fantasy.predict(NEW).mean, found.mean[..., 0])


def test_gradients_cut_the_boreholes_error_tenfold():
    problem = Borehole()
    inputs, fresh = points(20, problem.bounds), points(500, problem.bounds, 1)
    plain, adjoint = (
        (KnownBoundaryGP(inputs, problem(inputs), train_dY=dY).fit().predict(fresh).mean - problem(fresh)).norm()
        for dY in (None, problem.gradient(inputs))
    )
    assert adjoint < plain / 10


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda g: g * torch.tensor([1, 1, 1, 1, 1, 1, 1, -1]), "column 7 seems to have the wrong sign"),
        (lambda g: -g, "column 0 seems to have the wrong sign"),
        (lambda g: g * torch.tensor([1, 1, 1, 1000, 1, 1, 1, 1]), "column 3 would need a factor"),
        (lambda g: g * (Borehole().bounds[1] - Borehole().bounds[0]), "column 7 would need a factor"),
        (lambda g: g[:, [7, 1, 2, 3, 4, 5, 6, 0]], "columns 0 and 7"),
    ],
)
def test_contradictory_gradients_are_named(spoil, message):
    problem = Borehole()
    inputs = points(20, problem.bounds)
    with pytest.warns(UserWarning, match=message):
        KnownBoundaryGP(inputs, problem(inputs), train_dY=spoil(problem.gradient(inputs)))


@pytest.mark.parametrize("problem", [Toy2D(), Borehole(), *map(StephensonToy, range(1, 6))])
def test_true_gradients_get_no_warning(problem):
    for count in (5, 6, 8, 12, 25):
        for seed in range(8):
            inputs = points(count, problem.bounds, seed)
            assert KnownBoundaryGP(inputs, problem(inputs), train_dY=problem.gradient(inputs)).num_outputs == 1
