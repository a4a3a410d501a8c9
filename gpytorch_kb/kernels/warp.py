"""Stretch each input and scale the output along it. The kernel stays a product, so boundaries stay exact."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

from gpytorch_kb.inputs import Wrt
from gpytorch_kb.kernels.rows import take

MAX_LOG_AMPLITUDE = 12.0
REACH = 4.0
"""Beyond the box, the bend goes on until its denominator has changed by this factor."""


class Warp(NamedTuple):
    """f(x) = s(x) F(v(x)), for a stationary F. Each field broadcasts against `... x 1 x d`.

    With u the position in a box, from 0 to 1, and b = exp(bend), each column has the warped position
    t = b u / (1 + (b - 1) u). Then v = t * width, and s is the product of exp(growth (t - 1/2)).
    Well outside the box, short of its pole, t continues in a straight line.
    """

    lower: Tensor
    width: Tensor
    bend: Tensor
    growth: Tensor
    straight: Tensor | None = None
    """`2 x d`: true where the straight line starts right at the box's lower or upper face."""

    def curved_part(self, position: Tensor, steepness: Tensor) -> Tensor:
        """The nearest position at which t is still curved."""
        curl = (steepness - 1).where((steepness - 1).abs() > 1e-9, 1e-9)
        ends = (steepness.clamp_max(1) / REACH - 1) / curl, (steepness.clamp_min(1) * REACH - 1) / curl
        first, last = torch.minimum(*ends), torch.maximum(*ends)
        if self.straight is not None:
            first, last = torch.where(self.straight[0], 0.0, first), torch.where(self.straight[1], 1.0, last)
        return position.clamp(first, last)


class Warped:
    """`... x n x d` points after a warp, and the chain rule at them."""

    def __init__(self, warp: Warp, x: Tensor) -> None:
        self.warp, self.steepness = warp, warp.bend.exp()
        self.position = self.curved = (x - warp.lower) / warp.width
        if outside := x.numel() and (self.position.detach() - 0.5).abs().max() > 0.5:
            self.curved = warp.curved_part(self.position, self.steepness)
        self.denominator = 1 + (self.steepness - 1) * self.curved
        bent = self.steepness * self.curved / self.denominator
        if outside:
            bent = bent + self.steepness / self.denominator.square() * (self.position - self.curved)
        self.points = bent * warp.width
        self.log_amplitudes = (warp.growth * (bent - 0.5)).clamp(-MAX_LOG_AMPLITUDE, MAX_LOG_AMPLITUDE)
        self._chains: dict[tuple[int, int], list[Tensor]] = {}
        self._terms: dict[tuple, list[tuple[Wrt, Tensor]]] = {}

    def _chain(self, column: int, order: int) -> list[Tensor]:
        """The c_j with (s F)^(order) = s sum_j c_j F^(j), by Faa di Bruno's and Leibniz's rules."""
        if (column, order) not in self._chains:
            steepness, denominator = self.steepness[..., column], self.denominator[..., column]
            slope, width = steepness / denominator.square(), self.warp.width[..., column]
            growing = self.log_amplitudes[..., column].abs() < MAX_LOG_AMPLITUDE
            growth = growing * (self.warp.growth[..., column] / width)
            chain = [growth * slope, slope]
            if order > 1:
                curl = (self.position == self.curved)[..., column] * (1 - steepness) / denominator / width
                chain = [torch.zeros_like(slope)] * (order + 1)
                for k in range(1, order + 1):  # The Bell polynomials of this map are Lah numbers.
                    lah = math.comb(order - 1, k - 1) * math.factorial(order) / math.factorial(k)
                    for j in range(k + 1):
                        chain[j] = chain[j] + lah * math.comb(k, j) * slope**k * curl ** (order - k) * growth ** (k - j)
            self._chains[column, order] = chain
        return self._chains[column, order]

    def terms(self, wrt: Wrt, columns: Sequence[int] | None = None) -> list[tuple[Wrt, Tensor]]:
        """The derivative `wrt` of f, as derivatives of F with their `... x n` coefficients. s is over `columns`."""
        if (wrt, columns) not in self._terms:
            if wrt:
                ((_, amplitude),) = self.terms((), columns)
                choices = [[((c,) * j, k) for j, k in enumerate(self._chain(c, wrt.count(c)))] for c in sorted({*wrt})]
                self._terms[wrt, columns] = [
                    (sum((lower for lower, _ in choice), ()), reduce(mul, (k for _, k in choice), amplitude))
                    for choice in itertools.product(*choices)
                ]
            else:
                logs = self.log_amplitudes if columns is None else take(self.log_amplitudes, columns)
                self._terms[wrt, columns] = [((), logs.sum(-1).exp())]
        return self._terms[wrt, columns]
