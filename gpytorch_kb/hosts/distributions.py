"""The distributions and the likelihood through which GPyTorch and BoTorch see `KnownBoundaryGP`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.likelihoods.gaussian_likelihood import _GaussianLikelihoodBase
from gpytorch.mlls import AddedLossTerm
from gpytorch.settings import min_variance
from linear_operator.operators import DenseLinearOperator, DiagLinearOperator
from torch import Tensor, nn

from gpytorch_kb.hosts.correlated import CorrelatedCovariance
from gpytorch_kb.hosts.deferred import LARGEST_EAGER, DeferredCovariance
from gpytorch_kb.kernels.rows import Segment, broadcast
from gpytorch_kb.processes.correlation import Correlation
from gpytorch_kb.processes.gaussian import LEAST_NUGGET, factorize
from gpytorch_kb.processes.process import Moments, Process


def _definite_covariance(moments: Moments) -> Tensor:
    """Where round-off would defeat a Cholesky factorisation, the host adds jitter in raw units. This forestalls it."""
    covariance = moments.joint_covariance()
    if covariance.shape[-1] < 2:
        return covariance
    with torch.no_grad():
        sizes = moments.magnitude + 20 * covariance.abs().sum(-1)  # A tenth of this is always enough.
        nugget = factorize(covariance, sizes, -LEAST_NUGGET * (sizes + moments.prior_variance / 2), LEAST_NUGGET)[1]
    if not (raised := nugget > LEAST_NUGGET).any():
        return covariance
    # A point's variance must not depend on its company, so the nugget weakens the correlations instead.
    kept = (moments.variance / (moments.variance + raised * nugget * sizes)).sqrt()
    weakened = covariance * kept[..., :, None] * kept[..., None, :]
    return weakened.diagonal_scatter(covariance.diagonal(dim1=-2, dim2=-1), dim1=-2, dim2=-1)


def as_multitask(
    normal: MultivariateNormal, outputs: list[int] | None, correlation: Callable[[], Correlation]
) -> MultivariateNormal:
    """From a batch whose last dimension is the outputs, the `... x q x k` distribution of those chosen."""
    mean = normal.mean
    covariance = normal.lazy_covariance_matrix
    if outputs is not None:
        mean = mean[..., outputs, :]
        covariance = DenseLinearOperator(covariance.to_dense()[..., outputs, :, :])
    if mean.shape[-2] == 1:
        return MultivariateNormal(mean[..., 0, :], DenseLinearOperator(covariance.to_dense()[..., 0, :, :]))
    among = correlation if outputs is None else lambda: correlation().among(outputs)
    return MultitaskMultivariateNormal(mean.mT, CorrelatedCovariance(covariance, among), interleaved=False)


def _keep_small_variances() -> None:
    """GPyTorch rounds them up to 1e-10, also in the distributions that BoTorch derives from ours."""
    if min_variance.value(torch.float64) == 1e-10:
        min_variance._set_value(None, 1e-200, None)


def normals_apart(process: Process, X: Tensor) -> MultivariateNormal:
    """As `joint_normal`, for t-batches of one point and a process with no fantasies. One set of points is quicker."""
    _keep_small_variances()
    moments = process.at([Segment(X.reshape(-1, X.shape[-1]))])
    mean = moments.mean
    variance = moments.variance
    if mean.ndim > 1:  # The outputs go last.
        variance = variance.expand_as(mean).mT
        mean = mean.mT
    shape = (*X.shape[:-2], *mean.shape[1:], 1)
    return MultivariateNormal(mean.reshape(shape), DenseLinearOperator(variance.reshape(*shape, 1)))


def joint_normal(process: Process, X: Tensor, slopes: Sequence[int] = ()) -> MultivariateNormal:
    """The distribution of the values at `... x q x d` points, and then of the slopes there in some columns."""
    _keep_small_variances()
    deferred = X.shape[-2] > LARGEST_EAGER
    X = X.clone() if deferred else X
    moments = process.at([Segment(X), *(Segment(X, (column,)) for column in slopes)])
    mean = moments.mean
    form = partial(_definite_covariance, moments)
    if deferred:
        return MultivariateNormal(mean, DeferredCovariance(moments.variance.expand_as(mean), form))
    return MultivariateNormal(mean, DenseLinearOperator(form().expand(*mean.shape, -1)))


class RunsNormal(MultivariateNormal):
    """A normal distribution that may know a quicker way to its own log-density, with a closed-form gradient."""

    density: Callable[..., Tensor] | None = None
    """Takes the values, and any variances added to the diagonal since."""

    def log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(value) if self.density is None or value.ndim > 1 else self.density(value)


class LossTerm(AddedLossTerm):
    def __init__(self, term: Callable[[], Tensor | float]) -> None:
        self.term = term

    def loss(self, *params: Any) -> Tensor | float:
        return self.term()


class RunNoise(nn.Module):
    """Each run's variance if there are as many rows as runs, and otherwise their mean."""

    variances: Callable[[], Tensor]

    def forward(
        self, *params: Any, shape: torch.Size, noise: Tensor | None = None, **kwargs: Any
    ) -> DiagLinearOperator:
        if noise is None:
            noise = self.variances() if self.training else self.variances().detach()
            noise = noise if len(noise) == shape[-1] else noise.mean().nan_to_num(0.0)
        return DiagLinearOperator(noise.expand(broadcast(noise.shape, shape)))


class RunLikelihood(_GaussianLikelihoodBase):
    @property
    def noise(self) -> Tensor:
        """The noise variance of each run."""
        return self.noise_covar.variances().detach()

    def forward(self, function_samples: Tensor, *params: Any, **kwargs: Any) -> torch.distributions.Normal:
        noise = self.noise_covar(shape=function_samples.shape, **kwargs).diagonal(dim1=-2, dim2=-1)
        return torch.distributions.Normal(function_samples, noise.sqrt(), validate_args=False)  # It may be zero.

    def marginal(self, function_dist: MultivariateNormal, *params: Any, **kwargs: Any) -> MultivariateNormal:
        noisy = super().marginal(function_dist, *params, **kwargs)
        if (density := getattr(function_dist, "density", None)) and not isinstance(density, partial):
            noisy.density = partial(density, added=self.noise_covar(shape=noisy.event_shape, **kwargs).diagonal())
        return noisy
