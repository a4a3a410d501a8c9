"""Random Fourier features of a product kernel, with their derivatives."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from gpytorch_kb.inputs import Wrt
from gpytorch_kb.kernels.derived import DerivedInput, located
from gpytorch_kb.kernels.factors import Factor
from gpytorch_kb.kernels.rows import Segment, join
from gpytorch_kb.kernels.warp import Warp

WIDENINGS = (1.0, 1.0, 1.15, 1.3, 1.6, 2.0, 3.0, 4.5)
"""What runs leave uncertain lies in the spectrum's far tail, which plain sampling misses. These widen the draws."""


class FourierFeatures:
    """`count` functions whose inner product is, on average over seeds, the unconditioned kernel."""

    def __init__(
        self, factors: Sequence[Factor], warp: Warp | None, derived: DerivedInput | None, count: int, seed: int
    ) -> None:
        dim = sum(factor.normals for factor in factors)
        like = getattr(factors[0], "lengthscale", torch.empty(0))
        uniform = SobolEngine(dim + 1, scramble=True, seed=seed).draw(count // 2, dtype=torch.float64).to(like.device)
        widenings = uniform.new_tensor(WIDENINGS)
        chosen = widenings[(uniform[:, :1] * len(widenings)).long()]
        normal = (chosen * torch.special.ndtri(uniform[:, 1:].clamp(1e-9, 1 - 1e-9))).clamp(-20, 20)
        squares = normal.square().sum(1, keepdim=True)
        oversampling = (squares * (1 - widenings**-2) / 2 - dim * widenings.log()).exp().mean(1)
        draws = normal.split([factor.normals for factor in factors], 1)
        parts = [factor.frequencies(own).detach() for factor, own in zip(factors, draws, strict=True)]
        self.warp = warp
        self.derived = derived
        self.frequencies = join(parts, -1)
        self.factors = factors
        self.seed = seed
        columns = normal.new_tensor([column for factor in factors for column in factor.columns]).long()
        blank = self.frequencies.new_zeros(*self.frequencies.shape[:-1], like.shape[-1])
        self.frequencies = blank.index_copy(-1, columns, self.frequencies)
        self.amplitudes = (len(normal) * oversampling).rsqrt().to(self.frequencies)

    def _stationary(self, x: Tensor, wrt: Wrt) -> Tensor:
        angles = x @ self.frequencies.mT + len(wrt) * math.pi / 2
        scale = self.amplitudes * self.frequencies[..., None, :, list(wrt)].prod(-1)
        for seed, factor in enumerate(self.factors, self.seed):
            scale = scale * factor.amplitudes(x, len(self.amplitudes), seed)
        return torch.cat([scale * angles.sin(), scale * angles.cos()], -1)

    def __call__(self, x: Tensor, wrt: Wrt) -> Tensor:
        """The `... x n x count` derivatives `wrt` of the features at `... x n x d` points."""
        if self.warp is None:
            return self._stationary(x, wrt)
        warped = located(self.warp, Segment(x), self.derived)
        terms = [scale[..., None] * self._stationary(warped.points, lower) for lower, scale in warped.terms(wrt)]
        return sum(terms[1:], terms[0])
