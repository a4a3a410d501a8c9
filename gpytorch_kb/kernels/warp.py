"""Stretch each input and scale the output along it. The kernel stays a product, so boundaries stay exact."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add, mul

import torch
from torch import Tensor
from torch.nn.functional import hardtanh

from gpytorch_kb.inputs import Wrt
from gpytorch_kb.jets import Remembered, compose, derivatives_of
from gpytorch_kb.kernels.rows import join, take
from gpytorch_kb.kernels.squeeze import Squeeze
from gpytorch_kb.lazy import lazy

MAX_LOG_AMPLITUDE = 12.0
REACH, LOG_REACH = 4.0, 10.0
"""Beyond the box, the curve goes on until its denominator has changed by this factor. A logarithm changes slowly."""


@dataclass(frozen=True, eq=False)
class Warp:
    """f(x) = s(x) F(v(x)), for a stationary F. Each field broadcasts against `... x 1 x d`.

    With u the position in a box, from 0 to 1, and b = exp(bend), each column has the warped position
    t = b u / (1 + (b - 1) u), or if `logarithmic`, t = log(1 + (b - 1) u) / bend. Then v = t * width, and s is the
    product of exp(growth (t - 1/2)). Well outside the box, short of its pole, t continues in a straight line.
    A logarithm is too steep for that by then, so it continues as its own mirror image, which flattens again.
    """

    lower: Tensor
    width: Tensor
    bend: Tensor
    growth: Tensor
    logarithmic: bool = False
    squeeze: Squeeze | None = None
    """What the points go through first."""
    further: Callable[[Tensor], Tensor] | None = None
    """Gives `... x n x c` more coordinates, which follow the warped ones. They must have no slope."""

    @lazy
    def shape(self) -> tuple[Tensor, Tensor]:
        """b - 1, and the factor on t: b, or one over the bend."""
        if not self.logarithmic:
            excess = self.bend.expm1()
            return excess, excess + 1.0
        # A bend of zero would give 0 / 0. A tiny one gives the same points, but only round-off for its own gradient.
        nudge = 1e-6 if self.bend.requires_grad else 1e-30
        bend = self.bend.add(self.bend.detach().abs() < nudge / 10, alpha=nudge)
        return bend.expm1(), bend.reciprocal()

    def curved_span(self, steepness: Tensor) -> tuple[Tensor, Tensor]:
        """The first and last positions at which t is still curved."""
        curl = (steepness - 1).where((steepness - 1).abs() > 1e-9, 1e-9)
        ends = (steepness.clamp_max(1) / REACH - 1) / curl, (steepness.clamp_min(1) * REACH - 1) / curl
        return torch.minimum(*ends), torch.maximum(*ends)


def _bell(n: int, k: int, slopes: Sequence[Tensor]) -> Tensor:
    """Bell's polynomial in a curve's first n derivatives."""
    if k == 1:
        return slopes[n - 1]
    return reduce(add, [math.comb(n - 1, i) * slopes[i] * _bell(n - 1 - i, k - 1, slopes) for i in range(n - k + 1)])


class Warped:
    """`... x n x d` points after a warp, and the chain rule at them."""

    def __init__(self, warp: Warp, x: Tensor) -> None:
        self.warp = warp
        self.raw = x
        (self.excess, self.factor) = warp.shape
        if (squeeze := warp.squeeze) is not None:
            derivatives = derivatives_of(squeeze.slope, x)
            self._squeezed = Remembered(lambda wrt: derivatives(len(wrt) - 1))
            x = squeeze(x)
        self.position = self.curved = (x - warp.lower) / warp.width
        self.turn: Tensor | float = 1.0
        least, most = map(Tensor.item, self.position.detach().aminmax()) if x.numel() else (0, 1)
        if (outside := least < 0 or most > 1) and not warp.logarithmic:
            self.curved = self.position.clamp(*warp.curved_span(self.factor))
        scaled = self._scaled = self.excess * self.curved
        if not warp.logarithmic:
            self.bent = self.factor * self.curved / self.denominator
            self.bent = self.bent + self._slope(slice(None)) * (self.position - self.curved) if outside else self.bent
        elif outside:
            floor = (1 + self.excess).clamp_max(1) / LOG_REACH
            mirrored = self.denominator < floor
            self.denominator = (2 * floor - self.denominator).where(mirrored, 1 + scaled)
            self.turn = 1 - 2 * mirrored
            beyond = 2 * floor.log() - self.denominator.log()
            self.bent = beyond.where(mirrored, scaled.where(~mirrored, 0.0).log1p()) * self.factor
        else:
            self.bent = scaled.log1p() * self.factor
        self._chains: dict[tuple, list[Tensor]] = {}
        self._terms: dict[tuple, list[tuple[Wrt, Tensor]]] = {}

    @property
    def points(self) -> Tensor:
        points = self.bent * self.warp.width
        return points if self.warp.further is None else join([points, self.warp.further(self.raw)], -1)

    @lazy
    def denominator(self) -> Tensor:
        return self._scaled + 1.0

    @lazy
    def log_amplitudes(self) -> Tensor:
        return hardtanh(self.warp.growth * (self.bent - 0.5), -MAX_LOG_AMPLITUDE, MAX_LOG_AMPLITUDE)

    def _slope(self, column: int | slice) -> Tensor:
        start = self.excess * self.factor if self.warp.logarithmic else self.factor
        return start[..., column] / self.denominator[..., column] ** (2 - self.warp.logarithmic)

    def _curl(self, column: int) -> Tensor:
        curl = -(self.turn * self.excess)[..., column] / self.denominator[..., column] / self.warp.width[..., column]
        return (self.position == self.curved)[..., column] * curl

    def _curve(self, column: int, order: int) -> Tensor:
        if not order:
            return self.bent[..., column]
        slope = self._slope(column) / self.warp.width[..., column]
        factor = math.factorial(order - self.warp.logarithmic)
        return slope if order == 1 else factor * slope * self._curl(column) ** (order - 1)

    def derivative(self, column: int, order: int) -> Tensor:
        """Of t, in raw units."""
        if self.warp.squeeze is None:
            return self._curve(column, order)
        return compose(partial(self._curve, column), lambda wrt: self._squeezed(wrt)[..., column])((0,) * order)

    def first_order(self, columns: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """The `... x n x c` coefficients g and t in (s F)' = s (g F + t F'), for each of the columns."""
        if (columns,) not in self._chains:
            stretch = self._slope(slice(None)) * (1 if self.warp.squeeze is None else self._squeezed((0,)))
            growth = (self.log_amplitudes.abs() < MAX_LOG_AMPLITUDE) * (self.warp.growth / self.warp.width) * stretch
            self._chains[columns,] = [take(growth, columns), take(stretch, columns)]
        return self._chains[columns,]  # type: ignore[return-value]

    def _chain(self, column: int, order: int) -> list[Tensor]:
        """The c_j with (s F)^(order) = s sum_j c_j F^(j), by Faa di Bruno's and Leibniz's rules."""
        if (column, order) not in self._chains:
            slopes = [self.derivative(column, n + 1) for n in range(order)]
            width = self.warp.width[..., column]
            growth = (self.log_amplitudes[..., column].abs() < MAX_LOG_AMPLITUDE) * self.warp.growth[..., column]
            chain = [growth * slopes[0], width * slopes[0]]
            if order > 1:
                chain = [torch.zeros_like(slopes[0])] * (order + 1)
                for k in range(1, order + 1):
                    for j in range(k + 1):
                        chain[j] = chain[j] + math.comb(k, j) * _bell(order, k, slopes) * growth ** (k - j) * width**j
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
