import json
from pathlib import Path

import gpytorch
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.means import ConstantMean
from scipy.stats import qmc

from gpytorch_kb import BoundaryAdjustedKernel, KnownBoundary, KnownBoundaryMean

RAW_BOUNDS = torch.tensor([[2.0, -30.0], [6.0, 10.0]], dtype=torch.float64)


def close(actual, expected, atol=1e-10, rtol=0.0):
    actual = torch.as_tensor(actual, dtype=torch.float64).detach()
    expected = torch.as_tensor(expected, dtype=torch.float64).detach()
    torch.testing.assert_close(
        actual, expected.expand_as(actual) if expected.ndim == 0 else expected, atol=atol, rtol=rtol
    )


def figures(name):
    """Results that were computed elsewhere, one case to a line."""
    return [
        json.loads(line)
        for line in (Path(__file__).parent / "fixtures" / f"{name}_figures.jsonl").read_text().splitlines()
    ]


def unit_box(dim):
    return torch.tensor([[0.0] * dim, [1.0] * dim], dtype=torch.float64)


def points(count, bounds, seed=0):
    bounds = unit_box(bounds) if isinstance(bounds, int) else bounds
    return bounds[0] + (bounds[1] - bounds[0]) * torch.from_numpy(
        qmc.LatinHypercube(bounds.shape[1], rng=seed).random(count)
    )


def raw_simulator(X):
    """Far from unit scale, so that a missed transform shows."""
    return 25 + 4 * torch.sin(X[..., 0] + X[..., 1] / 12) + X[..., 0] * torch.cos(X[..., 1] / 9)


RAW_BOUNDARIES = [KnownBoundary({0: 2.0}, raw_simulator), KnownBoundary({1: 10.0}, raw_simulator)]


def on_raw_boundaries():
    return torch.cat([boundary.project(points(4, RAW_BOUNDS, 9)) for boundary in RAW_BOUNDARIES])


def pair(boundaries, base=None, base_mean=None, **options):
    covar = BoundaryAdjustedKernel(base or ScaleKernel(RBFKernel(ard_num_dims=2)), boundaries, **options).double()
    return KnownBoundaryMean(base_mean or ConstantMean(), covar).double(), covar


def rbf(lengthscale, outputscale=1.0, base=None):
    kernel = ScaleKernel(base or RBFKernel(ard_num_dims=len(lengthscale))).double()
    kernel.base_kernel.lengthscale = torch.as_tensor(lengthscale, dtype=torch.float64)
    kernel.outputscale = torch.tensor(outputscale, dtype=torch.float64)
    return kernel


def single_task(count=12, **options):
    X = points(count, RAW_BOUNDS)
    mean, covar = pair(RAW_BOUNDARIES, rbf([0.35, 0.35]))
    options = {
        "input_transform": Normalize(2, bounds=RAW_BOUNDS),
        "mean_module": mean,
        "covar_module": covar,
        **options,
    }
    return SingleTaskGP(X, raw_simulator(X)[:, None], **options)


class PlainGP(gpytorch.models.ExactGP):
    def __init__(self, X, y, mean, covar, noise=1e-4):
        likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=gpytorch.constraints.Positive()).double()
        likelihood.noise = torch.tensor(noise, dtype=torch.float64)
        super().__init__(X, y, likelihood)
        self.mean_module, self.covar_module = mean, covar

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def adam(model, steps=20, mll=None, data=None, extra=lambda: 0):
    """The loss before and after an ordinary training loop."""
    mll = mll or gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimizer, losses = torch.optim.Adam(model.train().parameters(), lr=0.05), []
    X, y = data or (model.train_inputs[0], model.train_targets)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = -(mll(model(X), y) + extra()).sum()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    model.eval()
    return losses[0], losses[-1]


def box_cox(power, anchors):
    """As `model.hyperparameters["parts"]` has it."""
    return {"box_cox": {"power": power, "anchors": anchors, "headroom": 1e3}}


def slack(share, thickness):
    return {"slack": {"share": share, "thickness": thickness}}


class Recorder:
    """A boundary function that keeps every batch of rows it is given."""

    def __init__(self, function):
        self.function, self.calls = function, []

    def __call__(self, X):
        self.calls.append(X.detach().clone())
        return self.function(X)


def function_a(x):
    return torch.sin(4 * x[:, 1]) * torch.exp(-x[:, 0] * x[:, 1]) + x[:, 0] ** 2


def function_b(x):
    return torch.sin(4 * x[:, 0]) + x[:, 0] * torch.cos(3 * x[:, 1])


A_EDGE = [KnownBoundary({0: 0.0}, function_a)]


def coverage(model, X, truth):
    lower, upper = model.predict(X).interval(0.95)
    return ((lower <= truth(X)) & (truth(X) <= upper)).double().mean().item()


def error(model, X, truth):
    """The RMSE over the truth's standard deviation."""
    return ((model.predict(X).mean - truth(X)).square().mean().sqrt() / truth(X).std()).item()
