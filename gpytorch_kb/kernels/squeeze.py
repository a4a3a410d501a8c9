"""Bring a limit at infinity, or at 0 in a log input, to a finite place."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from gpytorch_kb.boundaries import KnownBoundary

ABOVE, BELOW, LOGARITHMIC = 1, 2, 4
"""What a column has: a limit at plus or minus infinity, or both as their sum; or any limit, in a log input."""
FAR = 1e150


def limits_of(boundaries: Iterable[KnownBoundary], logged: Tensor) -> Tensor:
    """One of the codes above for each column, or 0."""
    codes = [0] * len(logged)
    for column, at in (item for boundary in boundaries for item in boundary.fixed.items()):
        if logged[column] and at in (0.0, math.inf):
            codes[column] = LOGARITHMIC
        elif math.isinf(at):
            codes[column] |= ABOVE if at > 0 else BELOW
    return torch.tensor(codes, dtype=torch.float64, device=logged.device)


class Squeeze(NamedTuple):
    """tanh(p (s - m) / 2), rescaled to map the box to itself. It nears a limit as x^-p does, or 0 as x^p.

    s is log x in a log input, and otherwise an asinh, which grows like it. Each field broadcasts against `... x 1 x d`.
    """

    lower: Tensor
    upper: Tensor
    limits: Tensor
    tail: Tensor
    """log p, from a default."""
    middle: Tensor
    """m, from -1 at the box's lower end to 1 at its upper."""

    def on(self, columns: list[int]) -> "Squeeze":
        return Squeeze(*(field[..., columns] for field in self))

    def _opened(self, x: Tensor) -> Tensor:
        logged, (lower, upper) = self.limits == LOGARITHMIC, self[:2]
        origin = torch.where(self.limits == ABOVE, lower, torch.where(self.limits == BELOW, upper, (lower + upper) / 2))
        gentle = (3 * (x - origin) / (upper - lower)).clamp(-FAR, FAR).asinh()
        return torch.where(logged, x.where(logged, 1.0).clamp(1 / FAR, FAR).log(), gentle)

    def __call__(self, x: Tensor) -> Tensor:
        first, last = self._opened(self.lower), self._opened(self.upper)
        half = (last - first) / 2
        rate, middle = self.tail.exp() * (2 / half).clamp_max(1) / 2, first + half * (1 + self.middle)
        low, high, here = ((rate * (s - middle)).tanh() for s in (first, last, self._opened(x.clamp(-FAR, FAR))))
        return torch.where(self.limits > 0, self.lower + (self.upper - self.lower) * (here - low) / (high - low), x)
