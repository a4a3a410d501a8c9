"""Probabilities, and the standardised errors that they stand for."""

import math
from typing import NamedTuple

import torch
from scipy.special import ndtri, stdtrit
from torch import Tensor


class Probabilities(NamedTuple):
    """The quantiles of a Student-t distribution that is scaled to a variance of 1."""

    reach: Tensor
    """`Q x 1 x ... x 1`, so that it broadcasts in front of a mean."""
    degrees_of_freedom: float

    @classmethod
    def of(cls, probabilities: Tensor, degrees_of_freedom: float, like: Tensor) -> "Probabilities":
        dof = degrees_of_freedom
        chances = probabilities.cpu().numpy()
        reach = ndtri(chances) if math.isinf(dof) else stdtrit(dof, chances) * math.sqrt(1 - 2 / dof)
        return cls(like.new_tensor(reach).view(-1, *[1] * like.ndim), dof)

    def tail(self, deviations: Tensor) -> Tensor:
        """The chance of lying above them. Bailey's normal score stands in for the distribution, which is slow."""
        if not math.isinf(dof := self.degrees_of_freedom):
            size = (8 * dof + 1) / (8 * dof + 3) * (dof * (deviations.square() / (dof - 2)).log1p()).sqrt()
            deviations = size.copysign(deviations)
        return torch.special.erfc(deviations / math.sqrt(2)) / 2
