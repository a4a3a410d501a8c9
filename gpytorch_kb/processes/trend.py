"""The prior mean before any boundary: a known part, and a polynomial with unknown coefficients."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpytorch_kb.boundaries.projected import Function
from gpytorch_kb.inputs import Wrt


@dataclass(frozen=True)
class Trend:
    known: Tensor | Function
    """One level for each member of a batch, or a function that gives `... x n` values."""
    degree: int = -1
    """Of the unknown polynomial: -1 for none, 0 for a constant, 1 for a plane."""
    box: Any = None
    """The `2 x d` box over which the plane's coefficients are scaled."""
    tilt: Tensor | float = 1.0
    """`... x 1 x 1`: zero for the members of a batch that have no plane."""

    def mean(self, x: Tensor, wrt: Wrt) -> Tensor:
        """The `... x n x 1` known part."""
        if isinstance(self.known, Tensor):
            return self.known[..., None, None] * x.new_full((*x.shape[:-1], 1), float(not wrt))
        return self.known(x, wrt)[..., None]

    def slopes(self, x: Tensor, wrt: Wrt) -> Tensor:
        """The plane's `... x n x d` basis functions, apart from the constant."""
        width = self.box[1] - self.box[0]
        if wrt:
            return self.tilt * (x.new_tensor([wrt == (column,) for column in range(len(width))]) / width).expand_as(x)
        return self.tilt * ((x - self.box.mean(0)) / width)

    def given(self, coefficients: Tensor) -> Trend:
        """The trend with its `... x q` coefficients known."""
        if self.degree < 0 or not isinstance(self.known, Tensor):
            return self
        level = Trend(self.known + coefficients[..., 0], box=self.box)
        return Trend(partial(level._with_slopes, coefficients[..., 1:, None])) if self.degree else level

    def _with_slopes(self, coefficients: Tensor, x: Tensor, wrt: Wrt) -> Tensor:
        return torch.add(self.mean(x, wrt), self.slopes(x, wrt) @ coefficients)[..., 0]
