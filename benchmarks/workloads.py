"""The data and the models that the speed benchmark times."""

from functools import cached_property

import gpytorch
import numpy as np
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.means import ConstantMean
from gpytorch.mlls import ExactMarginalLogLikelihood
from scipy.stats import qmc

from gpytorch_kb import BoundaryAdjustedKernel, KnownBoundary, KnownBoundaryGP, KnownBoundaryMean, ProductMaternKernel

PLANES = {
    "none": [],
    "one": [{0: 0.0}],
    "two": [{0: 0.0}, {1: 0.0}],
    "parallel": [{0: 0.0}, {0: 1.0}],
    "several": [{0: 0.0}, {1: 0.0}, {2: 1.0}, {3: 0.0, 4: 0.0}],
    "overlapping": [{0: 0.0, 1: 0.0}, {0: 1.0, 2: 0.0}, {1: 1.0}],
}


def simulator(X, library=torch):
    slopes = library.asarray(3 / np.arange(1, X.shape[-1] + 1))
    return library.sin(X @ slopes) + library.exp(-((X - 0.3) ** 2) @ slopes) * library.cos(4 * X[..., 0] * X[..., -1])


def other_simulator(X, library=torch):
    """Positive, with a ridge and an interaction. Nothing was tuned on it."""
    mixed = X @ library.asarray(np.cos(np.arange(X.shape[-1])))
    return (1 + 2 * X[..., 0] * X[..., 1]) * library.exp(0.7 * library.sin(2 * mixed)) / (1.5 + X[..., -1] ** 2)


def points(count, dim, seed=0):
    return torch.from_numpy(qmc.LatinHypercube(dim, rng=seed).random(count))


def training_step(model):
    mll = ExactMarginalLogLikelihood(model.likelihood, model).train()
    return lambda: (-mll(model(*model.train_inputs), model.train_targets)).backward()


def posterior_step(model, X):
    def step():
        at = X.clone().requires_grad_()
        posterior = model.posterior(at)
        torch.autograd.grad((posterior.mean + posterior.variance).sum(), at)

    return step


@torch.no_grad()
def stock_predict(model, X, block):
    """Blocks above 1,000 go in as t-batches of single points, which need no joint covariance."""
    for part in X.split(block):
        posterior = model.posterior(part[:, None] if block > 1000 else part)
        _ = posterior.mean, posterior.variance


@torch.no_grad()
def stock_means(model, X, block):
    """GPyTorch's own way to leave the variances out."""
    with gpytorch.settings.skip_posterior_variances():
        return [model.posterior(part).mean for part in X.split(block)]


class Workload:
    def __init__(self, runs, dim=6, planes="two", kernel="rbf", gradients=False, numpy=False, simulator=simulator):
        self.X = points(runs, dim)
        self.dim = dim
        self.kernel = kernel
        self.Y = simulator(self.X)
        self.bounds = torch.tensor([[0.0] * dim, [1.0] * dim], dtype=torch.float64)
        self.dY = torch.func.vmap(torch.func.grad(simulator))(self.X) if gradients else None
        self.boundaries = [
            KnownBoundary.from_numpy(fixed, lambda x: simulator(x, np)) if numpy else KnownBoundary(fixed, simulator)
            for fixed in PLANES[planes]
        ]

    def fit(self, kernel=None):
        options = {"bounds": self.bounds, "train_dY": self.dY, "kernel": kernel or self.kernel}
        return KnownBoundaryGP(self.X, self.Y, self.boundaries, **options).fit()

    def single_task(self, **modules):
        return SingleTaskGP(self.X, self.Y[:, None], input_transform=Normalize(self.dim, bounds=self.bounds), **modules)

    def fit_stock(self):
        torch.manual_seed(0)
        model = self.single_task()
        return fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model)).model

    def bare(self):
        base = ProductMaternKernel(2.5, self.dim) if self.kernel == "matern52" else RBFKernel(ard_num_dims=self.dim)
        covar = BoundaryAdjustedKernel(ScaleKernel(base), self.boundaries)
        return self.single_task(mean_module=KnownBoundaryMean(ConstantMean(), covar), covar_module=covar)

    def plain(self):
        return self.single_task(covar_module=ScaleKernel(RBFKernel(ard_num_dims=self.dim)))

    ours, stock = cached_property(fit), cached_property(fit_stock)
