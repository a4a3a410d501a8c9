"""Predictions as plain tensors, computed in blocks."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from scipy.special import ndtri, stdtrit
from torch import Tensor

from gpytorch_kb.algebra.deferred import require_room
from gpytorch_kb.algebra.posterior import Posterior
from gpytorch_kb.algebra.rows import Segment
from gpytorch_kb.inputs import Wrt

BLOCK_ENTRIES = 250_000
"""Cross-covariance entries per block: enough to amortise Python, and few enough to stay in the cache."""


@dataclass(frozen=True)
class Prediction:
    """A prediction of the simulator or a derivative, in raw units and without observation noise.

    Attributes:
        mean: `m` means, or `m x d` for a gradient.
        variance: The variances of the predicted quantity, in the same shape.
        covariance: With `full_cov`, the joint covariance, in the order of `mean.flatten()`.
        degrees_of_freedom: Of the Student-t distribution, or infinity for a Gaussian.
    """

    mean: Tensor
    variance: Tensor
    covariance: Tensor | None = None
    degrees_of_freedom: float = math.inf

    @property
    def stddev(self) -> Tensor:
        """The standard deviations."""
        return self.variance.sqrt()

    def interval(self, probability: float = 0.95) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of the central interval with the given probability."""
        if not 0 < probability < 1:
            raise ValueError(f"probability is {probability!r}. Give a number between 0 and 1, such as 0.95.")
        dof, upper = self.degrees_of_freedom, (1 + probability) / 2
        reach = float(ndtri(upper) if math.isinf(dof) else stdtrit(dof, upper) * math.sqrt(1 - 2 / dof))
        return self.mean - reach * self.stddev, self.mean + reach * self.stddev


def block_size(process: Posterior, derivatives: int, projected_entries: int) -> int:
    observed = sum(layer.root.shape[-1] for layer in process.layers)
    by_cache = max(BLOCK_ENTRIES // max(observed, 30), 512) // derivatives
    return max(1, min(by_cache, 10 * BLOCK_ENTRIES // max(1, projected_entries * derivatives)))


@torch.no_grad()
def predict(process: Posterior, X: Tensor, wrts: list[Wrt], full_cov: bool, block: int, dof: float) -> Prediction:
    """The derivatives `wrts` at each of the `m x d` points, as `... x m x len(wrts)` moments."""

    def by_point(values: Tensor) -> Tensor:
        return values.unflatten(-1, (len(wrts), -1)).mT

    if full_cov:
        require_room(len(X) * len(wrts), X)
    means, variances, covariance = [], [], X.new_empty(0, 0) if full_cov else None
    for points in X.split(len(X) if full_cov else block) if len(X) else ():
        view = process.view([Segment(points, wrt) for wrt in wrts])
        mean, variance = torch.broadcast_tensors(process.mean(view), process.variance(view))
        means.append(by_point(mean))
        variances.append(by_point(variance))
        if full_cov:
            order = by_point(torch.arange(mean.shape[-1])).flatten()
            covariance = process.covariance(view)[..., order[:, None], order]
    empty = [X.new_empty(0, len(wrts))]
    return Prediction(torch.cat(means or empty, -2), torch.cat(variances or empty, -2), covariance, dof)
