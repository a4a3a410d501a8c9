"""A kernel along the main directions of the gradients, for a simulator of a few combinations of many inputs."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.kernels.factors import Factor
from gpytorch_kb.lazy import lazy
from gpytorch_kb.members.kernels import Columns, Kernel, Multiquadric
from gpytorch_kb.members.part import Range, Ranges
from gpytorch_kb.members.priors import StudentT
from gpytorch_kb.members.problem import Problem

if TYPE_CHECKING:
    from gpytorch_kb.members.member import Member

DIRECTIONS = 6
LEAST_SINGULAR_VALUE = 1e-3
"""Over the first. Directions below it are round-off, or too weak to be worth their cost."""
SHARPNESS = Range(limits=(-12, 3), stride=1.0, prior=StudentT(1, 3))


@dataclass(frozen=True, eq=False)
class Rotated(Multiquadric, saved_as="rotated_multiquadric"):
    directions: Tensor
    """`DIRECTIONS` of them, one after another, per width of the box. Those that are not used are zero."""
    sharpness: Tensor
    """How quickly the simulator changes along each."""
    remainder: Tensor
    """The slopes' columns have these lengthscales, over the first sharpness. The other columns hold 0."""

    @classmethod
    def start(cls, problem: Problem, member: Member) -> Kernel | None:
        if problem.gradients is None:
            return None
        slopes = problem.slopes_per_width(member.latent(problem.data))
        columns = problem.gradients.columns
        _, sizes, vectors = torch.linalg.svd(slopes, full_matrices=False)
        sizes = (sizes / sizes[0]).nan_to_num(1.0)
        rank = min(DIRECTIONS, int((sizes > LEAST_SINGULAR_VALUE).sum()), len(columns) - 1, (len(sizes) + 1) // 2)
        width = problem.box[1] - problem.box[0]
        directions = width.new_zeros(DIRECTIONS, len(width))
        remainder = torch.zeros_like(width)
        directions[:rank, columns] = vectors[:rank]
        # What they leave of the gradients differs from run to run. That is curvature, which goes as 1 / lengthscale^2.
        curvature = 3 * sizes[rank:].norm().clamp_min(1e-8) / (len(columns) - rank)
        remainder[columns] = width[columns] / curvature.sqrt()
        sharpness = pad(sizes[:rank], (0, DIRECTIONS - rank), value=1.0)
        return cls(problem.usual_lengthscale, directions.flatten(), sharpness, remainder)

    @lazy
    def _by_direction(self) -> Tensor:
        return self.directions.unflatten(-1, (DIRECTIONS, -1))

    @property
    def rank(self) -> int:
        return int(self._by_direction.any(-1).sum(-1).max())

    def steps(self, width: Tensor, columns: tuple[int, ...]) -> Tensor:
        """The `... x c x rank` raw steps along the directions."""
        return (self._by_direction * width)[..., : self.rank, list(columns)].mT

    def lengthscale_ranges(self, problem: Problem) -> Ranges:
        usual = super().lengthscale_ranges(problem)
        return {name: own._replace(moves=self.remainder == 0) for name, own in usual.items()}

    def ranges(self, problem: Problem) -> Ranges:
        used = torch.arange(DIRECTIONS, device=self.sharpness.device) < self.rank
        sharpness = {"sharpness": SHARPNESS._replace(unit=torch.ones_like(self.sharpness), moves=used)}
        return self.lengthscale_ranges(problem) | (sharpness if problem.learnt.shape else {})

    def batch_key(self, data: TrainingData) -> Hashable:
        return self.saved_as, self.rank

    def factors(self, width: Tensor, columns: Columns) -> list[Factor]:
        lengthscale = torch.where(self.remainder > 0, self.remainder / self.sharpness[..., :1], self.lengthscale)
        return self._factors(lengthscale[..., None, :], self._by_direction * self.sharpness[..., None] / width, columns)

    def describe(self, problem: Problem) -> str:
        return f"{super().describe(problem)} along the gradients' main directions"
