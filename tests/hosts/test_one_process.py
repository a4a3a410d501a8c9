"""The model and the modules are views of one process."""

import copy
import pickle

import pytest
import released
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim.utils import sample_all_priors
from botorch.sampling.pathwise import draw_matheron_paths
from gpytorch.kernels import MaternKernel, PeriodicKernel, RBFKernel, RQKernel, ScaleKernel
from gpytorch.priors import LogNormalPrior
from helpers import (
    RAW_BOUNDARIES,
    RAW_BOUNDS,
    PlainGP,
    adam,
    close,
    error,
    on_raw_boundaries,
    pair,
    points,
    raw_simulator,
    rbf,
    single_task,
    slack,
    unit_box,
)
from oracle import Wave

from gpytorch_kb import (
    DerivativeKernel,
    DerivativeMean,
    KnownBoundary,
    KnownBoundaryGP,
    NoiseFreeLikelihood,
    ProductMaternKernel,
    WarpedKernel,
    derivative_rows,
)
from gpytorch_kb.diagnostics import validate
from gpytorch_kb.test_functions import Borehole

X, NEW, ON = points(10, RAW_BOUNDS), points(30, RAW_BOUNDS, 1), on_raw_boundaries()
Y = raw_simulator(X)
WARP = {"box": RAW_BOUNDS, "stretch": [0.7, -0.4], "growth": [0.3, -0.5]}
ONE_GP = {"average": False, "log_output": False}
FIXED = {"lengthscale": [1.2, 12.0], "outputscale": 9.0}


def modules(model):
    return {"mean_module": model.mean_module, "covar_module": model.covar_module}


def assert_same_posterior(normal, expected):
    close(normal.mean, expected.mean, 1e-6 * Y.std())
    close(normal.lazy_covariance_matrix.diagonal(), expected.variance, 1e-10, 5e-3)


@pytest.mark.parametrize(
    "options",
    [
        ONE_GP,
        {"kernel": "matern52", "trend": "linear"},
        {"trend": lambda x: x[:, 0].sin(), "warp": WARP, "parts": slack(0.3, 0.1), **FIXED},
        {"kernel": RQKernel(active_dims=[0]) * MaternKernel(active_dims=[1])},
    ],
)
@pytest.mark.parametrize("boundaries", [RAW_BOUNDARIES, []])
def test_the_modules_give_the_models_posterior(options, boundaries):
    model = KnownBoundaryGP(X, Y, boundaries, bounds=RAW_BOUNDS, **options).fit()
    expected = model.predict(NEW)
    assert_same_posterior(PlainGP(X, Y, model.mean_module, model.covar_module, noise=1e-14).eval()(NEW), expected)
    for transforms in ({}, {"input_transform": Normalize(2)}, {"outcome_transform": None}):
        stock = SingleTaskGP(X, Y[:, None], likelihood=NoiseFreeLikelihood(Y, 1e-14), **modules(model), **transforms)
        assert_same_posterior(stock.posterior(NEW).distribution, expected)


def test_the_modules_of_a_transformed_gp_give_its_posterior():
    model = KnownBoundaryGP(X, Y, RAW_BOUNDARIES, bounds=RAW_BOUNDS, log_output=True, average=False).fit()
    stock = SingleTaskGP(X, Y[:, None], likelihood=NoiseFreeLikelihood(Y, 1e-14), **modules(model))
    assert_same_posterior(stock.posterior(NEW).distribution, model.predict(NEW))


def test_the_modules_of_a_noisy_model_with_gradients():
    wave, inputs, new = Wave(2), points(6, 2), points(5, 2, 1)
    model = KnownBoundaryGP(
        inputs, wave(inputs), [wave.boundary({0: 0.0})], train_dY=wave.gradient(inputs), **ONE_GP
    ).fit()
    rows, targets = (torch.cat([f(inputs, wrt) for wrt in ((), (0,), (1,))]) for f in (derivative_rows, wave))
    own = PlainGP(rows, targets, DerivativeMean(model.mean_module), DerivativeKernel(model.covar_module), 1e-14).eval()
    close(own(derivative_rows(new, (1,))).mean, model.predict(new, (1,)).mean, 1e-4)
    noisy = KnownBoundaryGP(X, Y, RAW_BOUNDARIES, train_Yvar=0.05, **ONE_GP).fit()
    stock = SingleTaskGP(X, Y[:, None], torch.full_like(Y, 0.05)[:, None], **modules(noisy))
    assert_same_posterior(stock.posterior(NEW).distribution, noisy.predict(NEW))


def test_the_modules_are_the_models_own_until_another_model_takes_them():
    model = KnownBoundaryGP(X, Y, RAW_BOUNDARIES, bounds=RAW_BOUNDS, kernel="rbf").fit()
    before, stock = (
        model.predict(NEW).mean,
        SingleTaskGP(X, Y[:, None], likelihood=NoiseFreeLikelihood(Y), **modules(model)),
    )
    first, last = adam(stock)
    assert last < first and torch.equal(model.predict(NEW).mean, before)
    for twin in (stock, copy.deepcopy(stock), pickle.loads(pickle.dumps(stock))):
        close(twin.posterior(ON).mean[:, 0], raw_simulator(ON))
        close(draw_matheron_paths(twin, torch.Size([2]))(ON), raw_simulator(ON).expand(2, -1), 1e-9)
    model.covar_module.lengthscale = torch.tensor(FIXED["lengthscale"], dtype=torch.float64)
    close(model.predict(NEW).mean, KnownBoundaryGP(X, Y, RAW_BOUNDARIES, **FIXED).predict(NEW).mean, 1e-8)


def test_a_single_task_gp_gets_the_fit_and_its_calibration():
    problem = Borehole()
    inputs, fresh = points(30, problem.bounds), points(300, problem.bounds, 1)
    outputs, model = problem(inputs)[:, None], KnownBoundaryGP(inputs, problem(inputs), problem.boundaries).fit()
    stock = SingleTaskGP(inputs, outputs, likelihood=NoiseFreeLikelihood(outputs, 1e-12), **modules(model))
    report = validate(stock, fresh, problem(fresh))
    assert report.rmse < 1.5 * validate(model, fresh, problem(fresh)).rmse and report.coverage > 0.85


def _warped(base, bounds):
    kernel = WarpedKernel(base, bounds).double()
    return kernel.initialize(
        **{name: torch.tensor([WARP[name]], dtype=torch.float64) for name in ("stretch", "growth")}
    )


@pytest.mark.parametrize(
    "base", [RBFKernel(ard_num_dims=2), PeriodicKernel(active_dims=[0]) * RQKernel(active_dims=[1])]
)
def test_the_warped_kernel_is_its_formula(base):
    bounds, (bend, growth) = (
        RAW_BOUNDS / 10,
        (torch.tensor(WARP[n], dtype=torch.float64) for n in ("stretch", "growth")),
    )
    u = points(6, 2)
    t = (bend.expm1() * u).log1p() / bend
    amplitude, width = ((t - 0.5) @ growth).exp(), bounds[1] - bounds[0]
    found = _warped(base, bounds)(bounds[0] + u * width).to_dense()
    close(found, amplitude[:, None] * base.double()(t * width).to_dense() * amplitude)


def test_a_warp_under_transforms_is_the_models():
    mean, covar = pair(RAW_BOUNDARIES, _warped(rbf([0.3, 0.3]), unit_box(2)))
    stock = single_task(10, mean_module=mean, covar_module=covar, likelihood=NoiseFreeLikelihood(Y, 1e-14))
    options = {"lengthscale": [1.2, 12.0], "outputscale": Y.var(), "trend": Y.mean().item(), "warp": WARP}
    assert_same_posterior(
        stock.posterior(NEW).distribution, KnownBoundaryGP(X, Y, RAW_BOUNDARIES, **options).predict(NEW)
    )


def test_adam_learns_a_warp():
    inputs, fresh, errors = points(15, 2), points(200, 2, 1), []
    for base in (WarpedKernel(RBFKernel(ard_num_dims=2), unit_box(2)), RBFKernel(ard_num_dims=2)):
        mean, covar = pair([KnownBoundary({0: 0.0}, released.decay)], ScaleKernel(base))
        outputs = released.decay(inputs)[:, None]
        stock = SingleTaskGP(
            inputs, outputs, likelihood=NoiseFreeLikelihood(outputs), mean_module=mean, covar_module=covar
        )
        adam(stock, steps=100)
        errors.append(validate(stock, fresh, released.decay(fresh)).rmse)
    assert errors[0] < errors[1] / 2
    kernel = WarpedKernel(RBFKernel(), unit_box(2))
    sample_all_priors(kernel)
    assert kernel.stretch.all()


def test_a_frozen_kernel_is_the_named_one():
    kernel = rbf(FIXED["lengthscale"], 9.0, ProductMaternKernel(2.5, 2)).requires_grad_(False)
    expected = KnownBoundaryGP(X, Y, RAW_BOUNDARIES, kernel="matern52", **FIXED).predict(NEW, (0,))
    for model in (
        KnownBoundaryGP(X, Y, RAW_BOUNDARIES, kernel=kernel),
        KnownBoundaryGP(X, Y, RAW_BOUNDARIES, kernel=kernel).fit(),
    ):
        close(model.predict(NEW, (0,)).mean, expected.mean, 1e-8)
        close(model.predict(NEW, (0,)).variance, expected.variance, 1e-8)


@pytest.mark.parametrize(
    "kernel",
    [
        ScaleKernel(RBFKernel(ard_num_dims=2)),
        WarpedKernel(ScaleKernel(RBFKernel(ard_num_dims=2)), RAW_BOUNDS),
    ],
)
def test_a_given_kernel_is_fitted_in_raw_units_and_left_alone(kernel):
    before, inputs = copy.deepcopy(kernel.state_dict()), points(25, RAW_BOUNDS)
    model = KnownBoundaryGP(inputs, raw_simulator(inputs), RAW_BOUNDARIES, kernel=kernel)
    with pytest.raises(ValueError, match="fit"):
        model.predict(NEW)
    assert error(model.fit(), NEW, raw_simulator) < 0.05
    assert validate(model, NEW, raw_simulator(NEW)).coverage > 0.8
    assert all(torch.equal(value, before[name]) for name, value in kernel.state_dict().items())


def test_a_periodic_kernel_extrapolates_and_survives_saving(tmp_path):
    def seasonal(x):
        return torch.sin(2 * torch.pi * x[:, 1] / 0.75) * torch.exp(-x[:, 0])

    def kernel():
        return RBFKernel(active_dims=[0]) * PeriodicKernel(
            active_dims=[1], period_length_prior=LogNormalPrior(-0.3, 0.1)
        )

    inputs, edge, later = (
        points(25, 2) * torch.tensor([1, 2]),
        [KnownBoundary({0: 0.0}, seasonal)],
        points(50, 2, 1) + torch.tensor([0, 3]),
    )
    model = KnownBoundaryGP(inputs, seasonal(inputs), edge, kernel=kernel()).fit()
    assert error(model, later, seasonal) < 0.05
    model.save(tmp_path / "model")
    loaded = KnownBoundaryGP.load(tmp_path / "model", edge, kernel=kernel())
    for twin in (loaded, KnownBoundaryGP(inputs, seasonal(inputs), edge, **model.hyperparameters)):
        close(torch.stack(twin.predict(later).interval()), torch.stack(model.predict(later).interval()), 1e-7)
    for wrong in (None, RBFKernel()):
        with pytest.raises(ValueError, match="saved with the kernel.*PeriodicKernel"):
            KnownBoundaryGP.load(tmp_path / "model", edge, kernel=wrong)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": MaternKernel(ard_num_dims=2)}, "ProductMaternKernel"),
        ({"kernel": RBFKernel(active_dims=[0])}, "fixes column 1"),
        ({"kernel": RBFKernel(), "lengthscale": 1.0}, "its own lengthscale"),
        ({"kernel": RBFKernel(batch_shape=torch.Size([2]))}, "batch shape"),
        ({"kernel": RQKernel(active_dims=[0]) * RQKernel(active_dims=[1]), "train_dY": X}, "at most order 0"),
        ({"lenghtscale": 1.0}, "no argument 'lenghtscale'"),
    ],
)
def test_a_kernel_that_cannot_be_honoured_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        KnownBoundaryGP(X, Y, RAW_BOUNDARIES, **options)
