"""A mixture of Gaussians that resembles a population. The sampler proposes its moves from one."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy.cluster.vq import kmeans2
from scipy.special import logsumexp, softmax

MOST_COMPONENTS, POINTS_PER_NUMBER, EM_STEPS = 12, 2.5, 6
"""A component is fitted only if there are this many points for each of its numbers."""
WIDE_SHARE, WIDENING = 0.1, 2.5
"""Each component has a wide twin with this share of its weight, so that the tails are never too light."""
POOLED_POINTS = 0.02
"""The whole population's covariance counts as this many points in each component. More would blunt a curved ridge."""


class Mixture(NamedTuple):
    log_weights: np.ndarray
    means: np.ndarray
    """`K x p`."""
    roots: np.ndarray
    """`K x p x p`: the covariances' Cholesky factors."""

    def log_terms(self, points: np.ndarray) -> np.ndarray:
        """`K x N`: the logarithm of each component's weight times its density."""
        whitened = (points - self.means[:, None]) @ np.linalg.inv(self.roots).mT
        sizes = np.log(np.diagonal(self.roots, axis1=1, axis2=2)).sum(1) + points.shape[1] * math.log(2 * math.pi) / 2
        return (self.log_weights - sizes)[:, None] - np.einsum("knp,knp->kn", whitened, whitened) / 2

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return logsumexp(self.log_terms(points), 0)

    def _deviations(self, components: np.ndarray, random: np.random.Generator) -> np.ndarray:
        found = random.normal(size=(len(components), self.means.shape[1]))
        for component, root in enumerate(self.roots):
            found[components == component] = found[components == component] @ root.T
        return found

    def draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        components = random.choice(len(self.means), count, p=softmax(self.log_weights))
        return self.means[components] + self._deviations(components, random)

    def step(self, points: np.ndarray, reach: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """A move that keeps the mixture itself as it is. `reach` runs from 0, for none, to 1, for a fresh draw.

        It is a preconditioned Crank-Nicolson step (Cotter and others, 2013) within a component that suits the point.
        """
        components = (self.log_terms(points) + random.gumbel(size=(len(self.means), len(points)))).argmax(0)
        centres = self.means[components]
        reach = reach[:, None]
        near = centres + np.sqrt(1 - reach**2) * (points - centres) + reach * self._deviations(components, random)
        return np.where(reach < 1, near, self.draw(len(points), random))

    def joined(self, other: Mixture, share: float) -> Mixture:
        """With `share` of the weight given to the other."""
        weights = np.concatenate([self.log_weights + math.log1p(-share), other.log_weights + math.log(share)])
        return Mixture(weights, np.concatenate([self.means, other.means]), np.concatenate([self.roots, other.roots]))


def _from_shares(points: np.ndarray, shares: np.ndarray, pooled: np.ndarray) -> Mixture:
    """From the `K x N` shares of each point in each component."""
    dim = points.shape[1]
    shares = shares[shares.sum(1) > 1]
    counts = shares.sum(1)[:, None, None]
    means = shares @ points / counts[:, 0]
    offsets = points - means[:, None]
    covariances = ((shares[..., None] * offsets).mT @ offsets + POOLED_POINTS * pooled) / counts
    towards_diagonal = np.minimum((dim / counts) ** 4, 1)  # Few points leave some directions far too thin.
    covariances = covariances * (1 - towards_diagonal + (towards_diagonal + 1e-12) * np.eye(dim))
    return Mixture(np.log(counts.ravel() / counts.sum()), means, np.linalg.cholesky(covariances))


def fitted_mixture(points: np.ndarray, random: np.random.Generator) -> Mixture:
    """By expectation-maximisation from k-means, for `N x p` points."""
    distinct = len(np.unique(points, axis=0))
    dim = points.shape[1]
    pooled = np.atleast_2d(np.cov(points.T, bias=True)) + np.diag(1e-10 * points.var(0) + 1e-24)
    count = int(np.clip(distinct / (POINTS_PER_NUMBER * (dim + 1) * (dim + 2) / 2 + 10), 1, MOST_COMPONENTS))
    labels = np.zeros(len(points), int)
    if count > 1:
        whitened = np.linalg.solve(np.linalg.cholesky(pooled), (points - points.mean(0)).T).T
        labels = kmeans2(whitened, count, iter=1, minit="++", rng=random)[1]
    mixture = _from_shares(points, np.eye(count)[labels].T, pooled)
    for _ in range(EM_STEPS * (count > 1)):
        mixture = _from_shares(points, softmax(mixture.log_terms(points), 0), pooled)
    return mixture.joined(mixture._replace(roots=WIDENING ** min(1, 2 / dim**0.5) * mixture.roots), WIDE_SHARE)
