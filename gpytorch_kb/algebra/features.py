"""Random Fourier features of a product kernel, with their derivatives."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from gpytorch_kb.algebra.factors import Factor, Stationary
from gpytorch_kb.algebra.warp import Warp
from gpytorch_kb.inputs import Wrt


class FourierFeatures:
    """`count` functions whose inner product approximates the unconditioned kernel."""

    def __init__(self, factors: Sequence[Factor], dim: int, count: int, seed: int, warp: Warp | None = None) -> None:
        uniform = SobolEngine(dim, scramble=True, seed=seed).draw(count // 2, dtype=torch.float64).clamp(1e-9, 1 - 1e-9)
        self.warp, self.count = warp, 2 * (count // 2)
        parts = []
        for factor in factors:
            if not isinstance(factor, Stationary):
                raise NotImplementedError(f"Sample paths need RBF or Matern factors, not the {factor.name} kernel.")
            own = factor.lengthscale.new_tensor([column in factor.columns for column in range(dim)])
            parts.append(own * factor.frequencies(uniform.to(own)) / factor.lengthscale.detach())
        self.frequencies = sum(parts[1:], parts[0])

    def _stationary(self, x: Tensor, wrt: Wrt) -> Tensor:
        angles = x @ self.frequencies.mT + len(wrt) * math.pi / 2
        scale = math.sqrt(2 / self.count) * self.frequencies[..., None, :, list(wrt)].prod(-1)
        return torch.cat([scale * angles.sin(), scale * angles.cos()], -1)

    def __call__(self, x: Tensor, wrt: Wrt) -> Tensor:
        """The `... x n x count` derivatives `wrt` of the features at `... x n x d` points."""
        if self.warp is None:
            return self._stationary(x, wrt)
        warped = self.warp(x)
        terms = [scale[..., None] * self._stationary(warped.points, lower) for lower, scale in warped.terms(wrt)]
        return sum(terms[1:], terms[0])
