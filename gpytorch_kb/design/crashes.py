"""Where the simulator crashes, learnt from the runs that failed and those that did not.

A hidden GP is positive where it crashes, and is seen through some noise. Failures that gather in a region make that
noise small, and the region's edge sharp. Scattered accidents make it large, and the risk the same everywhere. The
posterior is by expectation propagation (Rasmussen and Williams 2006, section 3.6).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.special import log_ndtr, ndtr, ndtri

from gpytorch_kb.members.priors import AboutACommonValue, Normal, StudentT
from gpytorch_kb.optimize import minimize

LEAST_FAILURES = 2
"""One alone may be an accident."""
MOST_RUNS = 400
MOST_RISK = 0.1
"""A run's chance of crashing may be this much above that in the safest places."""
SAFEST_SHARE = 0.2
SWEEPS, DAMPING, EVALUATIONS = 8, 0.7, 25
LENGTH_PRIOR = AboutACommonValue(centre=0.0, spread=0.8, scatter=StudentT(3, 0.7))
NOISE_PRIOR, USUAL_NOISE = Normal(2.0), 0.01
"""Of the logarithms of the lengthscales and of the noise's standard deviation, each over its usual size."""
MEAN_PRIOR = Normal(1.0)
LEAST_PRECISION = 1e-12


class _Hidden(NamedTuple):
    """Its variance is 1."""

    lengthscale: Tensor
    noise: Tensor
    mean: Tensor

    @classmethod
    def of(cls, numbers: Tensor) -> _Hidden:
        dim = len(numbers) - 2
        return cls(0.5 * dim**0.5 * numbers[:dim].exp(), (USUAL_NOISE * numbers[dim].exp()).square(), numbers[-1])

    def covariance(self, first: Tensor, second: Tensor) -> Tensor:
        first = first / self.lengthscale
        second = second / self.lengthscale
        return (first @ second.T - (first.square().sum(1, True) + second.square().sum(1)) / 2).exp()


class _Sites:
    """For each run, a Gaussian observation of the hidden value and its noise, which stands in for their sign."""

    def __init__(self, features: Tensor, signs: Tensor) -> None:
        self.features = features
        self.signs = signs
        self.precision = torch.ones_like(signs)
        self.values = signs.clone()

    def root_and_weights(self, hidden: _Hidden) -> tuple[Tensor, Tensor]:
        noise = (hidden.noise + 1 / self.precision).diag()
        root = torch.linalg.cholesky(hidden.covariance(self.features, self.features) + noise)
        return root, torch.cholesky_solve((self.values - hidden.mean)[:, None], root)[:, 0]

    def _cavities(self, hidden: _Hidden) -> tuple[Tensor, Tensor]:
        """The means and variances at each run, given the others."""
        root, weights = self.root_and_weights(hidden)
        precisions = torch.cholesky_inverse(root).diagonal()
        return self.values - weights / precisions, (1 / precisions - 1 / self.precision).clamp_min(hidden.noise)

    @torch.no_grad()
    def update(self, hidden: _Hidden) -> None:
        for _ in range(SWEEPS):
            mean, variance = self._cavities(hidden)
            score = (self.signs * mean / variance.sqrt()).clamp_max(4.0)  # Beyond this a sign says nothing.
            hazard = (-score.square() / 2 - log_ndtr(score)).exp() / math.sqrt(2 * math.pi)
            shrinkage = (hazard * (hazard + score)).clamp_max(1 - 1e-6)
            precision = shrinkage / (1 - shrinkage) / variance
            values = mean + self.signs * variance.sqrt() * hazard / shrinkage
            weighted = (self.precision * self.values).lerp(precision * values, DAMPING)
            self.precision = self.precision.lerp(precision, DAMPING).clamp_min(LEAST_PRECISION)
            self.values = weighted / self.precision

    def log_evidence(self, hidden: _Hidden) -> Tensor:
        """At a fixed point, the sites' own terms have no gradient."""
        root, weights = self.root_and_weights(hidden)
        with torch.no_grad():
            mean, variance = self._cavities(hidden)
            total = variance + 1 / self.precision
            own = log_ndtr(self.signs * mean / variance.sqrt()) + (total.log() + (mean - self.values) ** 2 / total) / 2
        return own.sum() - root.diagonal().log().sum() - weights @ (self.values - hidden.mean) / 2


def _fitted(sites: _Sites) -> _Hidden:
    def loss(numbers: Tensor, _: list[int]) -> Tensor:
        hidden = _Hidden.of(numbers[0])
        sites.update(hidden)
        penalty = LENGTH_PRIOR(numbers[:, :-2]) + NOISE_PRIOR(numbers[:, -2:-1]) + MEAN_PRIOR(numbers[:, -1:])
        return penalty / 2 - sites.log_evidence(hidden)

    start = sites.signs.new_zeros(1, sites.features.shape[1] + 2)
    reach = np.full(sites.features.shape[1] + 2, 4.0)
    start[0, -1] = ndtri((sites.signs > 0).double().mean()).clamp(-2, 2)
    reach[-2] = 7.0
    hidden = _Hidden.of(minimize(loss, start, -reach, reach, EVALUATIONS, 0.02)[0][0])
    sites.update(hidden)
    return hidden


def _some(failed: Tensor, finished: Tensor) -> tuple[Tensor, Tensor]:
    """Of very many runs: the latest failures, the successes nearest to them, and an even share of the rest."""
    failed = failed[-MOST_RUNS // 2 :]
    if (room := MOST_RUNS - len(failed)) >= len(finished):
        return failed, finished
    near, far = finished[torch.cdist(finished, failed).amin(1).argsort()].tensor_split([room // 2])
    return failed, torch.cat([near, far[:: -(-len(far) // (room // 2))]])


@dataclass(frozen=True)
class Crashes:
    score: Callable[[Tensor], Tensor]
    """From `m x d` points to the normal scores of their chances of crashing. It is differentiable."""
    limit: float
    """The largest score that is allowed."""

    def chance(self, X: Tensor) -> Tensor:
        return ndtr(self.score(X))

    def excess(self, X: Tensor) -> Tensor:
        return self.score(X) - self.limit

    @classmethod
    @torch.no_grad()
    def learnt(
        cls, failed: Tensor, finished: Tensor, probes: Tensor, to_features: Callable[[Tensor], Tensor]
    ) -> Crashes | None:
        """`probes` fill the box, and `to_features` maps points to coordinates that each span about 1."""
        if len(failed) < LEAST_FAILURES or not len(finished):  # With no success, the simulator may just be down.
            return None
        bad, good = _some(to_features(failed), to_features(finished))
        sites = _Sites(torch.cat([bad, good]), torch.cat([bad.new_ones(len(bad)), -good.new_ones(len(good))]))
        hidden = _fitted(sites)
        root, weights = sites.root_and_weights(hidden)

        def score(X: Tensor) -> Tensor:
            covariance = hidden.covariance(sites.features, to_features(X))
            explained = torch.linalg.solve_triangular(root, covariance, upper=False).square().sum(0)
            return (hidden.mean + weights @ covariance) / ((1 - explained).clamp_min(0) + hidden.noise).sqrt()

        safest = ndtr(score(probes)).quantile(SAFEST_SHARE).minimum(ndtr(score(finished)).median() + MOST_RISK)
        return cls(score, ndtri((safest + MOST_RISK).clamp_max(1)).item())
