"""Aids for training the mean and kernel in your own model."""

from __future__ import annotations

import copy
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.likelihoods.noise_models import FixedGaussianNoise
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from gpytorch_kb.boundaries import resolve_boundaries
from gpytorch_kb.data.evidence import EvidenceSamples
from gpytorch_kb.hosts.kernel import adjusted_part
from gpytorch_kb.inputs import ArrayLike, as_bounds


class BoundaryEvidence:
    """The log-likelihood of free samples of the boundaries, as `KnownBoundaryGP.fit` uses it.

    The likelihood of the runs ignores what the boundaries say about the lengthscales. To use
    that, train on `-mll(output, y) - evidence() / len(y)`. The boundaries are sampled once.

    Args:
        covar_module: The model's kernel, which holds a `BoundaryAdjustedKernel`.
        bounds: The `2 x d` box to sample, in the simulator's units.

    Example:
        >>> from gpytorch.kernels import RBFKernel
        >>> from gpytorch_kb import BoundaryAdjustedKernel, KnownBoundary
        >>> covar = BoundaryAdjustedKernel(RBFKernel(), [KnownBoundary({0: 0.0}, lambda x: x[:, 1].sin())])
        >>> BoundaryEvidence(covar, [[0, 0], [1, 1]])().requires_grad
        True
    """

    def __init__(self, covar_module: Kernel, bounds: ArrayLike) -> None:
        self.kernel = adjusted_part(covar_module)
        box = as_bounds(bounds)
        resolve_boundaries(self.kernel.boundaries, box.shape[1])
        box = box.to(self.kernel.device)
        self.samples = EvidenceSamples(self.kernel.layout.boundaries, box, box)

    def __call__(self) -> Tensor:
        """The weighted log-likelihood at the current hyperparameters, with the kernel's batch shape."""
        reading = self.kernel.read(self.samples.probes)
        batch_dims = max(len(self.kernel.batch_shape), reading.units.x_scale.ndim - 2 if reading.units else 0)
        return torch.as_tensor(self.samples.log_likelihood(reading.prior, batch_dims))


class _Nugget(FixedGaussianNoise):
    def forward(self, *params: Any, shape: torch.Size | None = None, **kwargs: Any) -> DiagLinearOperator:
        if shape is None:
            shape = (params[0] if torch.is_tensor(params[0]) else params[0][0]).shape[:-1]
        return DiagLinearOperator(self.noise.flatten()[0].expand(shape))


class NoiseFreeLikelihood(FixedNoiseGaussianLikelihood):
    """A likelihood for a deterministic simulator, whose nugget survives conditioning and fantasies.

    GPyTorch's own rounds every noise up to 1e-6, which limits the accuracy. Noise passed with new
    observations is ignored.

    Args:
        train_Y: The `n` or `... x n x 1` outputs, for their shape and type.
        nugget: The variance added to each run, in the model's (usually standardised) units.

    Example:
        >>> NoiseFreeLikelihood(torch.zeros(5, 1, dtype=torch.float64)).noise.shape
        torch.Size([5])
    """

    def __init__(self, train_Y: Tensor, nugget: float = 1e-8) -> None:
        if not nugget > 0:
            raise ValueError(f"nugget is {nugget!r}. Give a small positive variance, such as 1e-8.")
        ones = torch.ones_like(train_Y[..., 0] if train_Y.ndim > 1 else train_Y)
        super().__init__(ones)
        self.noise_covar = _Nugget(ones)
        self.noise_covar.noise = nugget * ones

    def get_fantasy_likelihood(self, noise: Tensor | None = None, **kwargs: Any) -> NoiseFreeLikelihood:
        likelihood = copy.deepcopy(self)
        if noise is not None:
            count = self.noise.shape[-1] + noise.shape[-1]
            likelihood.noise_covar.noise = self.noise.flatten()[0].expand(*noise.shape[:-1], count)
        return likelihood
