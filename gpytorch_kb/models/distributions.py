"""The distributions and the likelihood through which GPyTorch and BoTorch see `KnownBoundaryGP`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods.gaussian_likelihood import _GaussianLikelihoodBase
from gpytorch.mlls import AddedLossTerm
from linear_operator.operators import DenseLinearOperator, DiagLinearOperator
from torch import Tensor, nn

from gpytorch_kb.algebra.deferred import LARGEST_EAGER, DeferredCovariance
from gpytorch_kb.algebra.posterior import Posterior
from gpytorch_kb.algebra.rows import Segment, broadcast


class RawUnitNormal(MultivariateNormal):
    """GPyTorch rounds variances up to 1e-10, which is wrong in small units and on boundaries. This does not."""

    @property
    def variance(self) -> Tensor:
        return self.lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1).expand(self._batch_shape + self._event_shape)


def joint_normal(process: Posterior, X: Tensor) -> RawUnitNormal:
    """The distribution of the values at `... x q x d` points."""
    if torch.is_inference_mode_enabled():  # What is cached on the way must stay usable by autograd.
        with torch.inference_mode(False), torch.no_grad():
            return joint_normal(process, X)
    view = process.view([Segment(X)])
    mean = process.mean(view)
    if X.shape[-2] > LARGEST_EAGER:
        return RawUnitNormal(
            mean, DeferredCovariance(process.variance(view).expand_as(mean), lambda: process.covariance(view))
        )
    return RawUnitNormal(mean, DenseLinearOperator(process.covariance(view).expand(*mean.shape, -1)))


class TrainingNormal(MultivariateNormal):
    """What the model returns in training mode. Its `log_prob` is that of all observations, derivatives too.

    Its moments, those of the prior at the runs, are formed only if they are asked for.
    """

    def __init__(
        self, count: int, log_density: Callable[[Tensor], Tensor], moments: Callable[[], MultivariateNormal]
    ) -> None:
        torch.distributions.Distribution.__init__(self, torch.Size(), torch.Size([count]), validate_args=False)
        self._log_density, self._moments, self._islazy = log_density, moments, True

    def __getattr__(self, name: str) -> Any:
        if name not in ("loc", "_covar"):
            raise AttributeError(name)
        prior = self._moments()
        self.loc, self._covar = prior.loc, prior.lazy_covariance_matrix
        return self.__dict__[name]

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_density(value)


class LossTerm(AddedLossTerm):
    def __init__(self, term: Callable[[], Tensor | float]) -> None:
        self.term = term

    def loss(self, *params: Any) -> Tensor | float:
        return self.term()


class RunNoise(nn.Module):
    """Each run's variance if there are as many rows as runs, and otherwise their mean."""

    def __init__(self, variances: Callable[[], Tensor]) -> None:
        super().__init__()
        self.variances = variances

    def forward(
        self, *params: Any, shape: torch.Size, noise: Tensor | None = None, **kwargs: Any
    ) -> DiagLinearOperator:
        if noise is None:
            noise = self.variances()
            noise = noise if len(noise) == shape[-1] else noise.mean().nan_to_num(0.0)
        return DiagLinearOperator(noise.expand(broadcast(noise.shape, shape)))


class RunLikelihoodModule(_GaussianLikelihoodBase):
    @property
    def noise(self) -> Tensor:
        """The noise variance of each run."""
        return self.noise_covar.variances()

    def forward(self, function_samples: Tensor, *params: Any, **kwargs: Any) -> torch.distributions.Normal:
        noise = self._shaped_noise_covar(function_samples.shape, *params, **kwargs).diagonal(dim1=-2, dim2=-1)
        return torch.distributions.Normal(function_samples, noise.sqrt(), validate_args=False)  # It may be zero.

    def marginal(self, function_dist: MultivariateNormal, *params: Any, **kwargs: Any) -> MultivariateNormal:
        return (
            function_dist
            if isinstance(function_dist, TrainingNormal)
            else super().marginal(function_dist, *params, **kwargs)
        )
