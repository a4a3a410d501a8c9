"""Predictions as plain tensors, computed in blocks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from scipy.special import ndtri, stdtrit
from torch import Tensor

from gpytorch_kb.algebra.deferred import require_room
from gpytorch_kb.algebra.posterior import Posterior, View
from gpytorch_kb.algebra.rows import Segment
from gpytorch_kb.inputs import Wrt

BLOCK_ENTRIES = 500_000
"""Cross-covariance entries per block: enough to amortise Python, and few enough to stay in the cache."""
FEWEST_ROWS = 512
"""With fewer, a triangular solve is limited by reading the factor."""
BATCH_ENTRIES = 400_000
"""Coordinates of projected points per call of the boundary functions."""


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


def _by_point(values: Tensor, derivatives: int) -> Tensor:
    return values.unflatten(-1, (derivatives, -1)).mT


def _blocks(process: Posterior, points: Tensor, wrts: list[Wrt]) -> Iterator[View]:
    """The prior's part costs little per point, so it is done for all of them. The rest is done a block at a time."""
    whole = process.begin([Segment(points, wrt) for wrt in wrts])
    assert whole.mean is not None
    observed = sum(layer.root.shape[-1] for layer in process.layers)
    most = max(BLOCK_ENTRIES // max(observed, 1), FEWEST_ROWS) // len(wrts) + 1
    size = math.ceil(len(points) / math.ceil(len(points) / most))

    def pieces(values: Tensor) -> list[Tensor]:
        return [piece.flatten(0, 1) for piece in values.unflatten(0, (len(wrts), -1)).split(size, 1)]

    for block, *fields in zip(points.split(size), *map(pieces, (whole.mean, whole.basis, whole.variance)), strict=True):
        mean, basis, variance = fields
        yield process.finish(View([Segment(block, wrt) for wrt in wrts], mean, basis, variance, variance, ()))


@torch.no_grad()
def predict(process: Posterior, X: Tensor, wrts: list[Wrt], full_cov: bool, projections: int, dof: float) -> Prediction:
    """The derivatives `wrts` at each of the `m x d` points, as `... x m x len(wrts)` moments."""
    covariance = X.new_empty(0, 0) if full_cov else None
    views: Iterable[View] = ()
    if full_cov and len(X):
        require_room(len(X) * len(wrts), X)
        views = [view := process.view([Segment(X, wrt) for wrt in wrts])]
        order = _by_point(torch.arange(len(X) * len(wrts)), len(wrts)).flatten()
        covariance = process.covariance(view)[..., order[:, None], order]
    elif len(X):
        batches = X.split(1 + BATCH_ENTRIES // ((1 + projections) * X.shape[1] * len(wrts)))
        # Torch is far quicker along long columns than along short rows.
        views = (view for points in batches for view in _blocks(process, points.T.contiguous().T, wrts))
    batch = process.coefficients.shape[:-1] if process.layers else ()
    mean, variance = (X.new_empty(*batch, len(X), len(wrts)) for _ in range(2))
    done = 0
    for view in views:
        rows = slice(done, done := done + len(view.rows[0].points))
        mean[..., rows, :] = _by_point(process.mean(view), len(wrts))
        variance[..., rows, :] = _by_point(process.variance(view), len(wrts))
    return Prediction(mean, variance, covariance, dof)
