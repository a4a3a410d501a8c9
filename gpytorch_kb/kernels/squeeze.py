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
GENTLENESS = 3.0
"""The asinh turns from a line to a logarithm within one over this share of the box."""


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

    def _from_origin(self, x: Tensor) -> Tensor:
        """The argument of the asinh."""
        lower, upper = self[:2]
        origin = torch.where(self.limits == ABOVE, lower, torch.where(self.limits == BELOW, upper, (lower + upper) / 2))
        return (GENTLENESS * (x - origin) / (upper - lower)).clamp(-FAR, FAR)

    def _opened(self, x: Tensor) -> Tensor:
        """s."""
        logged = self.limits == LOGARITHMIC
        return torch.where(logged, x.where(logged, 1.0).clamp(1 / FAR, FAR).log(), self._from_origin(x).asinh())

    def _closed(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """p / 2, and the tanh at the box's lower end, at its upper end and at x."""
        first = self._opened(self.lower)
        last = self._opened(self.upper)
        half = (last - first) / 2
        rate = self.tail.exp() * (2 / half).clamp_max(1) / 2
        middle = first + half * (1 + self.middle)
        low, high, here = ((rate * (s - middle)).tanh() for s in (first, last, self._opened(x.clamp(-FAR, FAR))))
        return rate, low, high, here

    def __call__(self, x: Tensor) -> Tensor:
        _, low, high, here = self._closed(x)
        return torch.where(self.limits > 0, self.lower + (self.upper - self.lower) * (here - low) / (high - low), x)

    def slope(self, x: Tensor) -> Tensor:
        """In closed form, since a fit to gradients needs it at every step."""
        rate, low, high, here = self._closed(x)
        width = self.upper - self.lower
        x = x.clamp(-FAR, FAR)
        logged = self.limits == LOGARITHMIC
        of_log = (x > 1 / FAR) / x.where(logged, 1.0).clamp_min(1 / FAR)
        opening = torch.where(logged, of_log, GENTLENESS / width * (1 + self._from_origin(x).square()).rsqrt())
        return torch.where(self.limits > 0, width / (high - low) * rate * (1 - here.square()) * opening, 1.0)
