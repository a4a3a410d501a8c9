"""Other emulators. Each takes runs in the unit cube, and returns None if it cannot apply.

Otherwise it returns a function from points to three rows: the 2.5% quantiles, the predictions, and the 97.5% quantiles.
"""

import math
from functools import partial

import numpy as np
import openturns as ot
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from gpytorch.mlls import ExactMarginalLogLikelihood
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Matern, WhiteKernel

MOST_CHAOS_DEGREE = 10
MOST_CHAOS_TERMS = 2000


def band(mean, stddev):
    return mean + np.array([[-1.96], [0], [1.96]]) * stddev


def botorch(X, y):
    torch.manual_seed(0)
    model = SingleTaskGP(torch.as_tensor(X), torch.as_tensor(y)[:, None])
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))

    @torch.no_grad()
    def predict(points):
        posterior = model.posterior(torch.as_tensor(points), observation_noise=True)
        return band(posterior.mean[:, 0].numpy(), posterior.variance[:, 0].sqrt().numpy())

    return predict


def scikit_learn(correlation, X, y):
    """From less noise or longer lengthscales, the optimiser's first step often lands on pure noise."""
    kernel = ConstantKernel() * correlation(np.full(X.shape[1], 0.5), (1e-2, 1e3)) + WhiteKernel(1e-3, (1e-12, 1e-1))
    model = GaussianProcessRegressor(kernel, normalize_y=True, n_restarts_optimizer=1, random_state=0).fit(X, y)
    return lambda points: band(*model.predict(points, return_std=True))


def rbf_on_log(X, y):
    if y.min() <= 0:
        return None
    predict_log = scikit_learn(RBF, X, np.log(y))
    return lambda points: np.exp(predict_log(points))


def sparse_chaos(X, y):
    """Legendre polynomials chosen by LARS, from each total degree in turn. The least leave-one-out error wins."""
    dim = X.shape[1]
    ot.Log.Show(ot.Log.NONE)
    cube = ot.JointDistribution([ot.Uniform(0, 1)] * dim)
    basis = ot.OrthogonalProductPolynomialFactory([ot.LegendreFactory()] * dim)
    sizes = [math.comb(dim + degree, dim) for degree in range(1, MOST_CHAOS_DEGREE + 1)]

    def expansion(size):
        selection = ot.LeastSquaresMetaModelSelectionFactory(ot.LARS(), ot.CorrectedLeaveOneOut())
        strategies = ot.FixedStrategy(basis, size), ot.LeastSquaresStrategy(selection)
        algorithm = ot.FunctionalChaosAlgorithm(X, y[:, None], cube, *strategies)
        algorithm.run()
        return algorithm.getResult()

    expansions = [expansion(size) for size in sizes if size <= MOST_CHAOS_TERMS]
    best = min(expansions, key=lambda result: min(result.getErrorHistory()))
    return lambda points: band(np.ravel(best.getMetaModel()(points)), 0.0)


def on_difference(correlation, X, y, formula):
    predict = scikit_learn(correlation, X, y - formula(X))
    return lambda points: formula(points) + predict(points)


def on_ratio(correlation, X, y, formula):
    if not (y * formula(X) > 0).all():
        return None
    predict_log = scikit_learn(correlation, X, np.log(y / formula(X)))
    return lambda points: formula(points) * np.exp(predict_log(points))


def with_formula_as_input(correlation, X, y, formula):
    least = formula(X).min()
    most = formula(X).max()
    if least == most:
        return None

    def widened(points):
        return np.column_stack([points, (formula(points) - least) / (most - least)])

    predict = scikit_learn(correlation, widened(X), y)
    return lambda points: predict(widened(points))


# The names are those of the recorded errors.
PEERS = {
    "rbf": partial(scikit_learn, RBF),
    "matern": partial(scikit_learn, partial(Matern, nu=2.5)),
    "rbf_on_log": rbf_on_log,
    "sparse_chaos": sparse_chaos,
    "botorch": botorch,
}
BY_HAND = {
    f"{use}_{kernel}": partial(method, correlation)
    for use, method in {"difference": on_difference, "ratio": on_ratio, "feature": with_formula_as_input}.items()
    for kernel, correlation in {"rbf": RBF, "matern": partial(Matern, nu=2.5)}.items()
}
"""What a user does with a boundary's formula. These also take that, as a function of the points."""
