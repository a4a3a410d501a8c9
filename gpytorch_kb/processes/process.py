"""What every Gaussian process answers: moments and sample paths, for rows of (point, derivative)."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from gpytorch_kb.kernels.rows import Rows
from gpytorch_kb.lazy import lazy

VARIANCE_FLOOR = 1e-30
"""Of the prior variance. At exactly zero, BoTorch's square roots give NaN gradients."""

Paths = Callable[[Rows], Tensor]
"""Maps rows to the `shape x m` values of some fixed sample paths."""


class Moments(ABC):
    """A process at `m` rows. Each moment is worked out when it is first asked for, so a caller pays only for its own.

    Only the mean calls the user's functions. Leading dimensions are members, outputs or fantasies.
    """

    rows: Rows

    @lazy
    @abstractmethod
    def mean(self) -> Tensor:
        """`... x m`."""

    @lazy
    @abstractmethod
    def variance(self) -> Tensor:
        """`... x m`."""

    @abstractmethod
    def covariance(self, other: Self) -> Tensor:
        """The `... x m x m'` covariance with other rows of the same process."""

    @lazy
    def prior_variance(self) -> Tensor:
        """The variance before any run, to which round-off is relative."""
        return self.variance

    @lazy
    def magnitude(self) -> Tensor:
        """The `... x m` sizes from which a nugget is taken."""
        return self.prior_variance

    @lazy
    def basis(self) -> Tensor:
        """The `... x m x q` effect of trend coefficients that are still unknown. The other moments are given those."""
        return self.rows[0].points.new_empty(sum(segment.size for segment in self.rows), 0)

    def joint_covariance(self) -> Tensor:
        """The rows' covariance with themselves: symmetric, and with exactly their variances on its diagonal."""
        if self.variance.shape[-1] == 1:
            return self.variance[..., None]
        covariance = self.covariance(self)
        return ((covariance + covariance.mT) / 2).diagonal_scatter(self.variance, dim1=-2, dim2=-1)


class Process(ABC):
    """An immutable Gaussian process in the simulator's units. `posterior.condition` gives another."""

    @abstractmethod
    def at(self, rows: Rows) -> Moments: ...

    def deviations(self, shape: torch.Size) -> Paths:
        """Draw sample paths, less the mean. `shape` ends with any batch shape of the process."""
        raise NotImplementedError(f"{type(self).__name__} has no sample paths.")

    def paths(self, shape: torch.Size) -> Paths:
        draw = self.deviations(shape)
        return lambda rows: self.at(rows).mean + draw(rows)
