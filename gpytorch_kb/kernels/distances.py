"""Minus half the squared distances between two sets of `... x n x c` coordinates."""

import torch
from torch import Tensor

from gpytorch_kb.kernels.rows import matmul, square, total

FEW = 10_000
"""With fewer entries for each member of a batch, the number of operations matters more than their size."""


def are_few(u1: Tensor, u2: Tensor) -> bool:
    """Whether it is quicker to take every difference than to expand the square."""
    batch = max(u1.shape[:-3].numel(), u2.shape[:-3].numel())
    return u1.shape[-1] == 1 or batch * u1.shape[-2:].numel() * u2.shape[-2] < FEW


def _with_half_squares(u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    half = -0.5 * square(u.mT).sum(-2, keepdim=True)
    return u.mT, half, torch.ones_like(half)


class Expanded:
    """Some points, ready for one matrix product to give their distances from others. Centring keeps its terms small."""

    def __init__(self, u: Tensor) -> None:
        self.points = u
        self.centre = u.detach().mean(-2, keepdim=True)
        centred, half, ones = self.own = _with_half_squares(u - self.centre)
        self.terms = torch.cat([centred, ones, half], -2)

    def exponent(self, others: Tensor) -> Tensor:
        terms = self.own if others is self.points else _with_half_squares(others - self.centre)
        return matmul(torch.cat(terms, -2).mT, self.terms)


def exponent(u1: Tensor, u2: Tensor, diag: bool) -> Tensor:
    if diag or u1.shape[-1] == 1:
        return -0.5 * (total(square(u1 - u2)) if diag else square(u1 - u2.mT))
    if are_few(u1, u2):
        return square(u1.unsqueeze(-2) - u2.unsqueeze(-3)).sum(-1).mul(-0.5)
    return Expanded(u2).exponent(u1)
