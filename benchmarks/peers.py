"""Other emulators, each set up well for a deterministic simulator. Each returns a function of X: (mean, variance)."""

import numpy as np
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.mlls import ExactMarginalLogLikelihood
from problems import on_boundary
from scipy.stats import qmc
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel


def to_unit(X, problem):
    return (X - problem.bounds[0]) / (problem.bounds[1] - problem.bounds[0])


def botorch(X, y, problem):
    torch.manual_seed(0)
    X, Y = torch.as_tensor(X), torch.as_tensor(y)[:, None]
    least_noise = torch.full_like(Y, 1.01e-6 * Y.var().item())
    model = SingleTaskGP(X, Y, least_noise, input_transform=Normalize(X.shape[1], bounds=torch.tensor(problem.bounds)))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))

    @torch.no_grad()
    def predict(points):
        posterior = model.posterior(torch.as_tensor(points))
        return posterior.mean[:, 0].numpy(), posterior.variance[:, 0].numpy()

    return predict


def scikit_learn(X, y, problem):
    dim = X.shape[1]
    kernel = ConstantKernel(1.0, (1e-2, 1e5)) * RBF(np.full(dim, 0.5 * dim**0.5), (3e-2, 1e3))
    restarts = 4 if len(X) < 180 else 1
    model = GaussianProcessRegressor(
        kernel, alpha=1e-8, normalize_y=True, n_restarts_optimizer=restarts, random_state=0
    )
    model.fit(to_unit(X, problem), y)

    def predict(points):
        mean, stddev = model.predict(to_unit(points, problem), return_std=True)
        return mean, stddev**2

    return predict


def smt(X, y, problem):
    from smt.surrogate_models import KPLS, KRG

    options = {"print_global": False, "n_start": 3, "seed": 0}
    model = KRG(**options) if X.shape[1] <= 20 else KPLS(n_comp=3, **options)
    model.set_training_values(X, y)
    model.train()
    return lambda points: (model.predict_values(points)[:, 0], model.predict_variances(points)[:, 0])


def boundary_samples(X, y, problem):
    """What users do without this package: add 4d points of each boundary, at most 60, to the runs."""
    dim = X.shape[1]
    for seed, boundary in enumerate(problem.boundaries):
        unit = qmc.LatinHypercube(dim, rng=seed).random(min(4 * dim, 60))
        points, values = on_boundary(boundary, qmc.scale(unit, *problem.bounds))
        X, y = np.vstack([X, points]), np.append(y, values)
    return scikit_learn(X, y, problem)


PLAIN_PEERS = {"BoTorch": botorch, "scikit-learn": scikit_learn, "SMT": smt}
PEERS = {**PLAIN_PEERS, "boundary samples": boundary_samples}
