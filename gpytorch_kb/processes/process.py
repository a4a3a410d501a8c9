"""What every Gaussian process answers: moments and sample paths, for rows of (point, derivative)."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpytorch_kb.kernels.rows import Rows

VARIANCE_FLOOR = 1e-30
"""Of the prior variance. At exactly zero, BoTorch's square roots give NaN gradients."""

Paths = Callable[[Rows], Tensor]
"""Maps rows to the `shape x m` values of some fixed sample paths."""


class Moments(NamedTuple):
    """A process at `m` rows. Several outputs, or fantasies, are leading dimensions of the mean alone."""

    rows: Rows
    mean: Any
    """`... x m`, or None if it was not asked for."""
    variance: Tensor
    prior_variance: Tensor
    """The variance before any run, to which round-off is relative."""
    basis: Tensor
    """The `... x m x q` effect of trend coefficients that are still unknown. The other moments are given those."""
    parts: Any = None
    """What the process needs again for a covariance."""


class Process(ABC):
    """An immutable Gaussian process in the simulator's units. `posterior.condition` gives another."""

    @abstractmethod
    def at(self, rows: Rows, mean: bool = True) -> Moments:
        """The marginal moments. Without `mean`, none of the user's functions need be called."""

    @abstractmethod
    def covariance(self, first: Moments, second: Moments) -> Tensor:
        """The `... x m x m'` covariance between two sets of rows."""

    def paths(self, shape: torch.Size) -> Paths:
        """Draw sample paths. `shape` ends with any batch shape of the process."""
        raise NotImplementedError(f"{type(self).__name__} has no sample paths.")

    def magnitude(self, moments: Moments) -> Tensor:
        """The `... x m` sizes from which a nugget is taken."""
        return moments.prior_variance

    def joint_covariance(self, moments: Moments) -> Tensor:
        """The rows' covariance with themselves: symmetric, and with exactly their variances on its diagonal."""
        if moments.variance.shape[-1] == 1:
            return moments.variance[..., None]
        covariance = self.covariance(moments, moments)
        return ((covariance + covariance.mT) / 2).diagonal_scatter(moments.variance, dim1=-2, dim2=-1)
