"""Predictions as plain tensors, computed in blocks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpytorch_kb.inputs import ArrayLike, Wrt, as_tensor
from gpytorch_kb.kernels.rows import Segment, expanded
from gpytorch_kb.processes.probabilities import Probabilities
from gpytorch_kb.processes.process import Moments, Process

BLOCK_ENTRIES = 700_000
"""Cross-covariance entries per block: enough to amortise Python, and few enough to stay in the cache."""
FEWEST_ROWS = 512
"""With fewer, a triangular solve is limited by reading the factor."""
BATCH_ENTRIES = 400_000
"""Coordinates of projected points per call of the boundary functions."""
TABULATED_SCORES = torch.linspace(-5, 5, 51, dtype=torch.float64)


class _Tabulated(NamedTuple):
    quantiles: Tensor
    """One for each of the `TABULATED_SCORES`."""

    def __call__(self, probabilities: Tensor) -> Tensor:
        places = (torch.special.ndtri(probabilities) - TABULATED_SCORES[0]) / TABULATED_SCORES.diff()[0]
        below = places.floor().clamp(0, len(TABULATED_SCORES) - 2).long()
        shares = (places - below).view(-1, *[1] * (self.quantiles.ndim - 1)).to(self.quantiles)
        return self.quantiles[below].lerp(self.quantiles[below + 1], shares)


@dataclass(frozen=True)
class Prediction:
    """A prediction of the simulator or a derivative, in raw units and without observation noise.

    Attributes:
        mean: `m` means, or `m x d` for a gradient. With `k` outputs, `m x k` or `m x k x d`.
        variance: The variances of the predicted quantity, in the same shape.
        covariance: With `full_cov`, the joint covariance, in the order of `mean.flatten()`. With `k` outputs, a
            batch of `k`. The covariances between outputs are in `posterior`.
        degrees_of_freedom: Of the Student-t distribution, or infinity for a Gaussian.
    """

    mean: Tensor
    variance: Tensor
    covariance: Tensor | None = None
    degrees_of_freedom: float = math.inf
    skewed: Callable[[Tensor], Tensor] | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        """A copy keeps a table of the quantiles, in place of the model that gives them."""
        if self.skewed is None or isinstance(self.skewed, _Tabulated):
            return self.__dict__
        return self.__dict__ | {"skewed": _Tabulated(self.skewed(torch.special.ndtr(TABULATED_SCORES)))}

    @property
    def stddev(self) -> Tensor:
        """The standard deviations."""
        return self.variance.sqrt()

    def quantile(self, probability: ArrayLike) -> Tensor:
        """The values that the simulator lies below with this probability. Several of those make a leading dimension.

        They follow any transform of the output and the mixture of the GPs, so they need not be symmetric about the
        mean. Each call costs about two predictions. A derivative's are symmetric.

        Example:
            >>> Prediction(torch.tensor([10.0]), torch.tensor([4.0])).quantile(0.975).round(decimals=2)
            tensor([13.9200])
        """
        chances = as_tensor(probability, "probability").cpu()
        if not ((chances > 0) & (chances < 1)).all():
            raise ValueError(f"probability is {probability!r}. Give a number between 0 and 1, such as 0.95.")
        if self.skewed is None:
            found = (
                self.mean + Probabilities.of(chances.flatten(), self.degrees_of_freedom, self.mean).reach * self.stddev
            )
        else:
            found = self.skewed(chances.flatten())
        return found.reshape(chances.shape + self.mean.shape)

    def interval(self, probability: float = 0.95) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of the central interval with the given probability, from `quantile`."""
        if not 0 < probability < 1:
            raise ValueError(f"probability is {probability!r}. Give a number between 0 and 1, such as 0.95.")
        lower, upper = self.quantile([(1 - probability) / 2, (1 + probability) / 2])
        return lower, upper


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


def _blocks(process: Process, X: Tensor, wrts: list[Wrt], size: int) -> Iterator[tuple[slice, Moments]]:
    """The process at about `size` points at a time, with their places."""
    start = 0
    for points in X.tensor_split(1 + len(X) // (1 + size)):
        points = points.T.contiguous().T  # Torch is far quicker along long columns than along short rows.
        yield slice(start, start := start + len(points)), process.at([Segment(points, wrt) for wrt in wrts])


class _Table:
    """`... x c x m` results, filled in place, since a field's predictions may be most of the memory."""

    def __init__(self, derivatives: int, points: int) -> None:
        self.shape = derivatives, points

    def fill(self, places: slice, values: Tensor) -> None:
        if not places.start:
            self.values = values.new_empty(*values.shape[:-1], *self.shape)
        self.values[..., places] = values.unflatten(-1, (self.shape[0], places.stop - places.start))


@torch.no_grad()
def predict_mean(process: Process, X: Tensor, block: int) -> Tensor:
    """The `... x m` means at `m x d` points. With no variance to solve for, each costs O(n)."""
    means = _Table(1, len(X))
    for places, moments in _blocks(process, X, [()], block):
        means.fill(places, moments.mean)
    return means.values[..., 0, :]


@torch.no_grad()
def predict(process: Process, X: Tensor, wrts: list[Wrt], full_cov: bool, block: int, dof: float) -> Prediction:
    """The derivatives `wrts` at each of the `m x d` points, as `... x m x c` moments. Slopes go in column order."""
    each = [segment.wrt for segment in expanded([Segment(X, wrt) for wrt in wrts])] if any(wrts) else wrts
    count = len(each)
    order = sorted(range(len(each)), key=each.__getitem__)
    if full_cov:
        require_room(len(X) * count, X)
    means = _Table(count, len(X))
    variances = _Table(count, len(X))
    covariance = None
    for places, moments in _blocks(process, X, wrts, len(X) if full_cov else block // count):
        means.fill(places, moments.mean)
        variances.fill(places, moments.variance.expand_as(moments.mean))
    if full_cov:
        rows = torch.arange(len(X) * count).view(count, len(X))[order].T.flatten()
        covariance = moments.joint_covariance()[..., rows[:, None], rows]
    mean, variance = (table.values[..., order, :] if count > 1 else table.values for table in (means, variances))
    return Prediction(mean.mT, variance.mT, covariance, dof)


def _bias(moments: Moments, noise: Tensor) -> Tensor:
    """A run's noise goes through any map too. Its centre moves by this much, which leaves its mean as it is."""
    step = (noise / moments.variance).sqrt()
    spread = (moments.variance + noise).sqrt()
    bias = (moments.at_deviations(step) + moments.at_deviations(-step)) / 2 - moments.mean
    return bias.clamp(-spread / 2, spread / 2)


def _with_noise(moments: Moments, chances: Probabilities, noise: Tensor) -> Tensor:
    """The quantiles of a run."""
    stddev = moments.variance.sqrt()
    spread = (moments.variance + noise).sqrt()
    return moments.at_deviations((chances.reach * spread - _bias(moments, noise)) / stddev)


@torch.no_grad()
def runs_about(process: Process, X: Tensor, noise: Tensor, means: Tensor, normal: Tensor) -> Tensor:
    """Runs that scatter about `P x ... x m` means, by `m` standard normal numbers and `... x m` variances of noise."""
    table = _Table(1, len(X))
    for places, moments in _blocks(process, X, [()], max(1, BLOCK_ENTRIES // means[..., 0].numel())):
        own = means[..., places]
        variance = noise[..., places]
        stddev = moments.variance.sqrt()
        start = (own - moments.mean) / stddev
        step = (normal[places] * variance.sqrt() - _bias(moments, variance)) / stddev
        moved = moments.at_deviations(start + step) - moments.at_deviations(start)
        table.fill(places, own + moved.where(moved.isfinite(), normal[places] * variance.sqrt()))
    return table.values[..., 0, :]


@torch.no_grad()
def quantiles(
    process: Process, X: Tensor, block: int, dof: float, noise: Tensor | None, probabilities: Tensor
) -> Tensor:
    """`Q x ... x m`: of the simulator's values, or of runs that have `... x m` variances of `noise`."""
    table = _Table(1, len(X))
    for places, moments in _blocks(process, X, [()], max(1, block // len(probabilities))):
        chances = Probabilities.of(probabilities, dof, moments.mean)
        if noise is None or not noise.any():
            table.fill(places, moments.quantile(chances))
        else:
            table.fill(places, _with_noise(moments, chances, noise[..., places]))
    return table.values[..., 0, :]
