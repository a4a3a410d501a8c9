"""The compatibility matrix of docs/botorch.md."""

from functools import cache

import pytest
import torch
from botorch import acquisition as acq
from botorch.acquisition.joint_entropy_search import qJointEntropySearch
from botorch.acquisition.max_value_entropy_search import qLowerBoundMaxValueEntropy, qMaxValueEntropy
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.acquisition.objective import GenericMCObjective
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.acquisition.utils import get_optimal_samples
from botorch.cross_validation import batch_cross_validation, gen_loo_cv_folds, loo_cv
from botorch.fit import fit_gpytorch_mll
from botorch.models import ModelListGP, SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.optim import optimize_acqf
from botorch.sampling import ListSampler, SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.mlls import ExactMarginalLogLikelihood, SumMarginalLogLikelihood
from gpytorch.priors import LogNormalPrior
from helpers import RAW_BOUNDARIES, RAW_BOUNDS, close, on_raw_boundaries, pair, points, raw_simulator, single_task

from gpytorch_kb import BoundaryAdjustedKernel, KnownBoundaryGP, KnownBoundaryMean, ProductMaternKernel
from gpytorch_kb.acquisition import best_on_boundaries

X, ON, SPREAD = points(6, RAW_BOUNDS), on_raw_boundaries(), points(32, RAW_BOUNDS, 1)
Y, GRADIENTS = raw_simulator(X), torch.func.vmap(torch.func.grad(raw_simulator))(X)


def with_priors():
    """Without them, six runs let the variance collapse, and every acquisition would be flat."""
    base = RBFKernel(ard_num_dims=2, lengthscale_prior=LogNormalPrior(-1.0, 0.5))
    mean, covar = pair(RAW_BOUNDARIES, ScaleKernel(base, outputscale_prior=LogNormalPrior(0.0, 0.5)))
    return single_task(6, mean_module=mean, covar_module=covar)


KINDS = {
    "SingleTaskGP": with_priors,
    "KnownBoundaryGP": lambda: KnownBoundaryGP(X, Y, RAW_BOUNDARIES, bounds=RAW_BOUNDS),
    "with gradients": lambda: KnownBoundaryGP(X, Y, RAW_BOUNDARIES, bounds=RAW_BOUNDS, train_dY=GRADIENTS),
}


@cache
def fitted(kind):
    model = KINDS[kind]()
    return fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model)).model


def sampler(count=16):
    return SobolQMCNormalSampler(torch.Size([count]), seed=0)


def first_output(samples, X=None):
    return samples[..., 0]


ACQUISITIONS = {
    "LogEI": (1, lambda m: acq.LogExpectedImprovement(m, Y.max())),
    "UCB": (1, lambda m: acq.UpperConfidenceBound(m, 2.0)),
    "qLogEI": (1, lambda m: acq.qLogExpectedImprovement(m, Y.max(), sampler())),
    "qLogEI, q = 2": (2, lambda m: acq.qLogExpectedImprovement(m, Y.max(), sampler())),
    "qLogNEI": (1, lambda m: acq.qLogNoisyExpectedImprovement(m, torch.cat([X, best_on_boundaries(m)[0]]), sampler())),
    "qLogNEI, unpruned": (
        2,
        lambda m: acq.qLogNoisyExpectedImprovement(m, torch.cat([X, ON]), sampler(), prune_baseline=False),
    ),
    "qUCB": (1, lambda m: acq.qUpperConfidenceBound(m, 2.0, sampler())),
    "qKG": (1, lambda m: acq.qKnowledgeGradient(m, num_fantasies=4)),
    "qNegIntegratedPosteriorVariance": (2, lambda m: acq.qNegIntegratedPosteriorVariance(m, SPREAD)),
    "MES": (1, lambda m: qMaxValueEntropy(m, SPREAD, num_fantasies=2, num_mv_samples=4, num_y_samples=16)),
    "GIBBON": (1, lambda m: qLowerBoundMaxValueEntropy(m, SPREAD)),
    "JES": (
        1,
        lambda m: qJointEntropySearch(m, *get_optimal_samples(m, RAW_BOUNDS, 3, raw_samples=32, num_restarts=2)),
    ),
    "qLogNEHVI": (1, lambda m: qLogNoisyExpectedHypervolumeImprovement(ModelListGP(m, m), [15.0, 15.0], X, sampler())),
    "constraints": (
        1,
        lambda m: acq.qLogNoisyExpectedImprovement(
            ModelListGP(m, m), X, sampler(), GenericMCObjective(first_output), constraints=[lambda y: y[..., 1] - 30]
        ),
    ),
    "Thompson": (1, PathwiseThompsonSampling),
}


@pytest.mark.filterwarnings("ignore")  # BoTorch's notes on jitter and on short optimisations.
@pytest.mark.parametrize("name", ACQUISITIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_acquisitions_optimise_and_are_finite_on_the_boundaries(kind, name):
    q, build = ACQUISITIONS[name]
    function = build(fitted(kind))
    options = {"maxiter": 5, "num_inner_restarts": 2, "raw_inner_samples": 8} if name == "qKG" else {"maxiter": 5}
    best, value = optimize_acqf(function, RAW_BOUNDS, q, 2, 8, options, retry_on_optimization_warning=False)
    assert best.shape == (q, 2) and value.isfinite().all()
    assert ((RAW_BOUNDS[0] <= best) & (best <= RAW_BOUNDS[1])).all()
    width = function.get_augmented_q_batch_size(q) if name == "qKG" else q
    on = torch.cat([ON[:, None], SPREAD[: width - 1].expand(8, -1, -1)], 1).requires_grad_()
    values = function(on)
    assert values.isfinite().all() and torch.autograd.grad(values.sum(), on)[0].isfinite().all()


@pytest.mark.parametrize("kind", list(KINDS)[1:])  # GPyTorch itself detaches its fantasies' caches.
def test_gradients_flow_through_fantasies(kind):
    function = acq.qNegIntegratedPosteriorVariance(fitted(kind), SPREAD)
    at = points(2, RAW_BOUNDS, 5)[None].requires_grad_()
    assert torch.autograd.gradcheck(function, at, eps=1e-3, atol=1e-5, rtol=1e-2)


@pytest.mark.parametrize("kind", [*KINDS, "Matern"])
def test_sample_paths_obey_the_boundaries_and_match_the_posterior(kind):
    mean, covar = pair(RAW_BOUNDARIES, ProductMaternKernel(2.5, 2))
    model = (
        single_task(6, mean_module=mean, covar_module=ScaleKernel(covar).double()) if kind == "Matern" else fitted(kind)
    )
    paths, posterior = draw_matheron_paths(model, torch.Size([512])), model.posterior(SPREAD)
    close(paths(ON), raw_simulator(ON).expand(512, -1), 1e-8)
    z = (paths(SPREAD) - posterior.mean[:, 0]) / posterior.variance[:, 0].sqrt()
    assert z.mean(0).abs().max() < 0.3 and 0.5 < z.std(0).median() < 1.3


def test_a_model_list_fits_conditions_and_fantasizes():
    models = ModelListGP(KINDS["KnownBoundaryGP"](), KINDS["with gradients"]())
    fit_gpytorch_mll(SumMarginalLogLikelihood(models.likelihood, models))
    close(models.posterior(SPREAD).mean[:, 1], fitted("with gradients").predict(SPREAD).mean)
    new = SPREAD[:2]
    grown = models.condition_on_observations([new, new], raw_simulator(new)[:, None].expand(2, 2))
    close(grown.posterior(new).mean[:, 0], raw_simulator(new), 1e-6)
    fantasy = models.fantasize(new[:, None], ListSampler(sampler(3), sampler(3)))
    close(fantasy.posterior(ON).mean[2, 1, :, 0], raw_simulator(ON))


def test_points_on_two_boundaries_have_a_joint_posterior_whatever_the_round_off():
    for first in range(3):
        runs = torch.arange(6) != first
        model = KnownBoundaryGP(X[runs], Y[runs], RAW_BOUNDARIES, train_dY=GRADIENTS[runs], kernel="rbf").fit()
        close(model.posterior(ON).rsample()[0, :, 0], raw_simulator(ON), 1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_batch_cross_validation(kind):
    folds, options, batch = gen_loo_cv_folds(X, Y[:, None]), {"boundaries": RAW_BOUNDARIES}, torch.Size([6])
    if kind == "SingleTaskGP":
        covar = BoundaryAdjustedKernel(RBFKernel(ard_num_dims=2, batch_shape=batch), RAW_BOUNDARIES)
        options = {
            "covar_module": covar,
            "mean_module": KnownBoundaryMean(None, covar),
            "input_transform": Normalize(2, bounds=RAW_BOUNDS),
        }
    if kind == "with gradients":
        options["train_dY"] = gen_loo_cv_folds(GRADIENTS, Y[:, None]).train_X
        options["kernel"] = "rbf"
    model_class = SingleTaskGP if kind == "SingleTaskGP" else KnownBoundaryGP
    results = batch_cross_validation(model_class, ExactMarginalLogLikelihood, folds, model_init_kwargs=options)
    assert results.posterior.mean.shape == (6, 1, 1)
    assert (results.posterior.mean - results.observed_Y).abs().median() < 0.6 * Y.std()
    close(results.model.posterior(ON).mean[..., 0], raw_simulator(ON).expand(6, -1), 1e-9)


@pytest.mark.parametrize("gradients", [None, GRADIENTS])
def test_closed_form_cross_validation(gradients):
    from gpytorch_kb import Derivatives

    slopes = [] if gradients is None else [Derivatives(X, gradients[:, c], (c,)) for c in range(2)]
    options = {
        "boundaries": RAW_BOUNDARIES,
        "derivatives": slopes,
        "lengthscale": [1.0, 10.0],
        "outputscale": 9.0,
        "trend": 25.0,
    }
    found = loo_cv(KnownBoundaryGP(X, Y, **options), observation_noise=False).posterior
    expected = KnownBoundaryGP(X[1:], Y[1:], **options).predict(X[:1])
    close(found.mean[0, 0], expected.mean, 1e-7)
    close(found.variance[0, 0], expected.variance, 1e-7)
    assert loo_cv(fitted("SingleTaskGP")).posterior.mean.isfinite().all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("maximize", [True, False])
def test_the_best_point_on_the_boundaries(kind, maximize):
    point, value = best_on_boundaries(fitted(kind), maximize=maximize)
    grid = RAW_BOUNDS[0] + torch.linspace(0, 1, 20_001, dtype=torch.float64)[:, None] * (RAW_BOUNDS[1] - RAW_BOUNDS[0])
    dense = torch.cat([raw_simulator(boundary.project(grid)) for boundary in RAW_BOUNDARIES])
    close(value, dense.max() if maximize else dense.min(), 1e-6)
    close(raw_simulator(point)[0], value)
