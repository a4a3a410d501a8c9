"""A smooth difference between the simulator and reality (Kennedy and O'Hagan, 2001).

It is a GP over the control inputs, and each output has its own. With no controls it is one GP over the outputs'
order, as along a curve. Its size and lengthscale are sampled with the parameters, as two more standard normal numbers.
"""

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from gpytorch_kb.analysis.measurements import Comparison

LENGTHSCALES = 0.15, 0.25, 0.4, 0.65, 1.0, 1.6
"""Over the range of the observations' controls. All are equally likely."""
USUAL_SIZE, SIZE_SCATTER = 0.1, 1.2
"""Its standard deviation over the observations' is lognormal, with this median and this scatter."""
LEAST_EIGENVALUE = 1e-6


class Discrepancy:
    dim = 2

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        seen = comparison.observed.new_tensor(comparison.seen)
        self.is_over_outputs = len(comparison.controls) == 1
        self.own = comparison.controls[comparison.row], seen[comparison.place]
        self._ranges = self._coordinates(*self.own).aminmax(dim=0)
        same = (self.own[1][:, None] == self.own[1]) | self.is_over_outputs
        spreads = [own.std() if len(own) > 1 else own[0].abs() for own in map(comparison.observed.masked_select, same)]
        self.spreads = torch.stack(spreads).maximum(comparison.variance.sqrt().mean())
        sizes, directions = torch.linalg.eigh(self.covariances(self.own, self.own))
        self.roots = (directions * sizes.clamp_min(0).sqrt()[:, None])[..., (sizes > LEAST_EIGENVALUE).any(0)]
        """`L x M x r`, for each lengthscale, and with a variance of 1."""

    def _coordinates(self, controls: Tensor, outputs: Tensor) -> Tensor:
        if self.is_over_outputs:
            return outputs[:, None]
        columns = self.comparison.controlled
        return self.comparison.found.levels.categories.on(columns).one_hot(controls[:, columns])

    def covariances(self, first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> Tensor:
        """`L x a x b`, between places that each have a row of controls and an output."""
        width = self._ranges.max - self._ranges.min
        left, right = (self._coordinates(*own) / width.where(width > 0, 1.0) for own in (first, second))
        squares = torch.cdist(left, right).square()
        correlations = (-0.5 * squares / squares.new_tensor(LENGTHSCALES)[:, None, None] ** 2).exp()
        return correlations * ((first[1][:, None] == second[1]) | self.is_over_outputs)

    def sizes_and_lengths(self, normal: np.ndarray) -> tuple[Tensor, Tensor]:
        """From the last two of `N x p` normal numbers: the size over `spreads`, and the lengthscale's place."""
        lengths = (ndtr(normal[:, -1]) * len(LENGTHSCALES)).astype(int).clip(max=len(LENGTHSCALES) - 1)
        return self.roots.new_tensor(USUAL_SIZE * np.exp(SIZE_SCATTER * normal[:, -2])), torch.from_numpy(lengths)

    def factor(self, normal: np.ndarray) -> Tensor:
        """`N x M x r`: a root of its covariance at the observations."""
        sizes, lengths = self.sizes_and_lengths(normal)
        return sizes[:, None, None] * self.spreads[:, None] * self.roots[lengths]

    def given(
        self, normal: np.ndarray, precision: Tensor, gaps: Tensor, new: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Its `N x b` means and variances at new places. `precision` is that of the `N x M` gaps, errors and all."""
        sizes, lengths = self.sizes_and_lengths(normal)
        same = ((new[1][:, None] == self.own[1]) | self.is_over_outputs).to(gaps)
        spreads = sizes[:, None] * (same @ self.spreads / same.sum(1)).nan_to_num(0.0)
        covariance = (
            spreads[..., None] * self.covariances(new, self.own)[lengths] * (sizes[:, None] * self.spreads)[:, None]
        )
        weights = covariance @ precision
        return -(weights @ gaps[..., None])[..., 0], (spreads.square() - (weights * covariance).sum(-1)).clamp_min(0)
