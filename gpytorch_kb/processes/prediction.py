"""Predictions as plain tensors, computed in blocks."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from scipy.special import ndtri, stdtrit
from torch import Tensor

from gpytorch_kb.inputs import Wrt
from gpytorch_kb.kernels.rows import Segment, expanded
from gpytorch_kb.processes.process import Process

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
        mean: `m` means, or `m x d` for a gradient. With `k` outputs, `m x k` or `m x k x d`.
        variance: The variances of the predicted quantity, in the same shape.
        covariance: With `full_cov`, the joint covariance, in the order of `mean.flatten()`. With `k` outputs, a
            batch of `k`, since they are taken to be independent.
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


def require_room(size: int, like: Tensor) -> None:
    """Refuse a joint covariance, with its workspace, that the allocator would not grant."""
    try:
        like.new_empty(4, size, size)
    except RuntimeError:
        raise ValueError(
            f"The joint covariance of {size:,} rows needs about {32 * size**2 / 1e9:,.0f} GB, more than is available. "
            "Use fewer points, or marginal variances, which have no limit."
        ) from None


def block_size(observed: int, coordinates: int) -> int:
    """How many rows to predict at a time, given the rows observed and the coordinates of each row's projections."""
    return min(
        max(BLOCK_ENTRIES // max(observed, 1), min(FEWEST_ROWS, 8 * BLOCK_ENTRIES // max(observed, 1))),
        BATCH_ENTRIES // coordinates,
    )


@torch.no_grad()
def predict(process: Process, X: Tensor, wrts: list[Wrt], full_cov: bool, block: int, dof: float) -> Prediction:
    """The derivatives `wrts` at each of the `m x d` points, as `... x m x c` moments. Slopes go in column order."""
    each = [segment.wrt for segment in expanded([Segment(X, wrt) for wrt in wrts])] if any(wrts) else wrts
    count, order = len(each), sorted(range(len(each)), key=each.__getitem__)
    if full_cov:
        require_room(len(X) * count, X)
    blocks, start, covariance = [X] if full_cov else X.tensor_split(1 + len(X) // (1 + block // count)), 0, None
    for points in blocks:
        points = points.T.contiguous().T  # Torch is far quicker along long columns than along short rows.
        moments = process.at([*map(partial(Segment, points), wrts)])
        if not start:  # Filled in place, since a field's predictions may be most of the memory.
            found = X.new_empty(2, *moments.mean.shape[:-1], count, len(X))
        for whole, part in zip(found, (moments.mean, moments.variance), strict=True):
            whole[..., start : start + len(points)] = part.unflatten(-1, (count, len(points)))
        start += len(points)
    if full_cov:
        rows = torch.arange(len(X) * count).view(count, len(X))[order].T.flatten()
        covariance = process.joint_covariance(moments)[..., rows[:, None], rows]
    found = found[..., order, :] if count > 1 else found
    return Prediction(found[0].mT, found[1].mT, covariance, dof)
