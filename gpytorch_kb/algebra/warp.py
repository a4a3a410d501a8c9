"""Stretch each input and scale the output along it. The kernel stays a product, so boundaries stay exact."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from operator import mul

import torch
from torch import Tensor

from gpytorch_kb.algebra.rows import take
from gpytorch_kb.inputs import Wrt

MAX_LOG_AMPLITUDE = 12.0


class Warp:
    """f(x) = s(x) F(v(x)), for a stationary F.

    With u the position in the `2 x d` box, from 0 to 1, and b = exp(bend), each column has the
    warped position t = b u / (1 + (b - 1) u), continued in a straight line outside the box. Then
    v = t * width, and s is the product of exp(growth (t - 1/2)).
    """

    def __init__(self, box: Tensor, bend: Tensor, growth: Tensor) -> None:
        self.lower, self.width, self.steepness, self.growth = box[0], box[1] - box[0], bend.exp(), growth

    def __call__(self, x: Tensor) -> Warped:
        return Warped(self, x)


class Warped:
    """`... x n x d` points after a warp, and the chain rule at them."""

    def __init__(self, warp: Warp, x: Tensor) -> None:
        self.warp = warp
        self.position = (x - warp.lower) / warp.width
        inside = self.position.clamp(0, 1)
        self.denominator = 1 + (warp.steepness - 1) * inside
        self.slope = warp.steepness / self.denominator.square()
        bent = self.slope * (inside * self.denominator + (self.position - inside))
        self.points = bent * warp.width
        self.log_amplitudes = (warp.growth * (bent - 0.5)).clamp(-MAX_LOG_AMPLITUDE, MAX_LOG_AMPLITUDE)
        self._chains: dict[tuple[int, int], list[Tensor]] = {}

    def amplitude(self, columns: Sequence[int] | None = None) -> Tensor:
        """The `... x n` factor of s from some columns, by default all."""
        return (self.log_amplitudes if columns is None else take(self.log_amplitudes, columns)).sum(-1).exp()

    def _chain(self, column: int, order: int) -> list[Tensor]:
        """The c_j with (s F)^(order) = s sum_j c_j F^(j), by Faa di Bruno's and Leibniz's rules."""
        if (column, order) not in self._chains:
            slope, position, width = self.slope[..., column], self.position[..., column], self.warp.width[column]
            growing = self.log_amplitudes[..., column].abs() < MAX_LOG_AMPLITUDE
            growth = growing * (self.warp.growth[column] / width)
            chain = [growth * slope, slope]
            if order > 1:
                inside = (position >= 0) & (position <= 1)
                curl = inside * (1 - self.warp.steepness[column]) / self.denominator[..., column] / width
                chain = [torch.zeros_like(slope)] * (order + 1)
                for k in range(1, order + 1):  # The Bell polynomials of this map are Lah numbers.
                    lah = math.comb(order - 1, k - 1) * math.factorial(order) / math.factorial(k)
                    for j in range(k + 1):
                        chain[j] = chain[j] + lah * math.comb(k, j) * slope**k * curl ** (order - k) * growth ** (k - j)
            self._chains[column, order] = chain
        return self._chains[column, order]

    def terms(self, wrt: Wrt, columns: Sequence[int] | None = None) -> list[tuple[Wrt, Tensor]]:
        """The derivative `wrt` of f, as derivatives of F with their `... x n` coefficients."""
        amplitude = self.amplitude(columns)
        choices = [[((c,) * j, k) for j, k in enumerate(self._chain(c, wrt.count(c)))] for c in sorted(set(wrt))]
        return [
            (sum((lower for lower, _ in choice), ()), reduce(mul, (k for _, k in choice), amplitude))
            for choice in itertools.product(*choices)
        ]
