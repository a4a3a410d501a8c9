"""How the emulator's errors in several outputs move together, at any one point."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gpytorch_kb.lazy import lazy

LEAST_RUNS = 3
LEAST_INDEPENDENT = 1e-4
MOST_COMPARED = 200
MOST_FIELDS = 48
"""Sample paths mix at most this many independent fields. Each costs as much as the paths of one output."""


@dataclass(frozen=True)
class Correlation:
    """(1 - independent) U U^T + independent I. It has the rank of the runs, so it suits any number of outputs."""

    U: Tensor
    """`k x n`, with rows of length 1."""
    independent: float

    @classmethod
    def of_errors(cls, errors: Tensor) -> Correlation:
        """From `k x n` standardised errors, with 0 for any that is unknown. Outputs that have none move as one."""
        U = normalize(errors.where(errors.any(1, keepdim=True), 1.0), dim=1, eps=1e-300)
        if (count := int(errors.any(0).sum())) < LEAST_RUNS:
            return cls(errors.new_ones(len(errors), 1), 1.0)
        some = U[:: -(-len(U) // MOST_COMPARED)]
        squares = (some @ some.T).square()[~torch.eye(len(some), dtype=torch.bool, device=U.device)]
        # The share of the squared correlations that is sampling noise. Squaring it spares a curve's close neighbours.
        by_chance = ((1 - squares).square().sum() / (count * squares.sum())).nan_to_num(1.0).item()
        return cls(U, min(1.0, by_chance**2 + LEAST_INDEPENDENT))

    def among(self, outputs: Sequence[int]) -> Correlation:
        return replace(self, U=self.U[list(outputs)])

    def dense(self) -> Tensor:
        return ((1 - self.independent) * self.U @ self.U.T).fill_diagonal_(1.0)

    @lazy
    def _directions_and_gains(self) -> tuple[Tensor, Tensor]:
        directions, sizes, _ = torch.linalg.svd(self.U, full_matrices=False)
        return directions, ((1 - self.independent) * sizes.square() + self.independent).sqrt() - self.independent**0.5

    def root_times(self, values: Tensor) -> Tensor:
        """The symmetric root, times `... x k x s` values."""
        directions, gains = self._directions_and_gains
        return self.independent**0.5 * values + (directions * gains) @ (directions.T @ values)

    @lazy
    def pivoted(self) -> tuple[Tensor, list[int]]:
        """The `k x r` pivoted Cholesky factor, with rows of length 1, and the output at each pivot."""
        count = len(self.U)
        pivots = list[int]()
        factor = self.U.new_zeros(count, min(count, MOST_FIELDS))
        left = self.U.new_ones(count)
        for column in range(factor.shape[1]):
            pivot = int(left.argmax())
            pivots.append(pivot)
            own = (1 - self.independent) * (self.U @ self.U[pivot]) - factor @ factor[pivot]
            own[pivot] = left[pivot]
            factor[:, column] = own / left[pivot].sqrt()
            left = left - factor[:, column].square()
        unreached = (~factor.any(1)).nonzero()[:, 0]
        factor[unreached, unreached % len(pivots)] = 1.0
        return normalize(factor, dim=1), pivots
