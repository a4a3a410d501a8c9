"""The factor of an input whose levels have no order: a table of the covariances between them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gpytorch_kb.inputs import Wrt
from gpytorch_kb.kernels.factors import Factor, Pin
from gpytorch_kb.kernels.rows import Pair, Side, inner, once_per_side
from gpytorch_kb.levels import Choice


class Category(Factor):
    """`table` is `... x L x L`. A warp measures the column from `origin`, and must not bend it."""

    name, max_order = "category", math.inf

    def __init__(self, column: int, choice: Choice, table: Tensor, origin: Tensor | float, lengthscale: Tensor) -> None:
        self.columns = (column,)
        self.choice = choice
        self.table = table
        self.origin = origin
        self.lengthscale = lengthscale

    def _indicators(self, points: Tensor) -> Tensor:
        return self.choice.indicators(points[..., self.columns[0]] + self.origin)

    @once_per_side
    def _of_side(self, x: Side) -> Tensor:
        return self._indicators(x.points)

    def pair(self, x1: Side, x2: Side, columns: tuple[int, ...], diag: bool, pins: Sequence[Pin] = ()) -> Pair:
        """`AnchoredSites` conditions it on any boundary, so it gets no pins."""
        covariance = inner(self._of_side(x1) @ self.table, self._of_side(x2), diag)

        def derivative(wrt1: Wrt, wrt2: Wrt) -> Tensor:
            return 0 * covariance if wrt1 or wrt2 else covariance

        return derivative

    def frequencies(self, normal: Tensor) -> Tensor:
        return normal.new_zeros(len(normal), 1)

    def amplitudes(self, points: Tensor, count: int, seed: int) -> Tensor:
        """A root of the table, times random signs."""
        sizes, directions = torch.linalg.eigh(self.table.detach())
        signs = torch.randint(2, (sizes.shape[-1], count), generator=torch.Generator().manual_seed(seed)) * 2 - 1
        return self._indicators(points) @ (directions * sizes.clamp_min(0).sqrt()[..., None, :]) @ signs.to(sizes)
