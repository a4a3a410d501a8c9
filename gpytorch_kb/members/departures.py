"""Emulate how the simulator departs from its faces, in place of conditioning the kernel on them. See `FromFaces`."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from gpytorch_kb.data.observations import Observations
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.kernels.squeeze import Squeeze
from gpytorch_kb.kernels.warp import Warp
from gpytorch_kb.members.part import Part, Range, Ranges
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.processes.maps import FromFaces

if TYPE_CHECKING:
    from gpytorch_kb.members.member import Member

APPROACH = Range(limits=(0, 12), stride=1.0)
FIRST_APPROACH, FIRST_DETACHED_APPROACH = 1.3, 5.0


def _is_noisy(problem: Problem, member: Member) -> bool:
    return member.run_noise is not None or problem.has_stated_noise


@dataclass(frozen=True, eq=False)
class Departure(Part, saved_as="departure"):
    approach: Tensor
    """The bend of the closeness in each column that has a face."""
    fade: Tensor
    size: Tensor
    used: Tensor

    slot = "departure"

    @classmethod
    def starting_at(cls, problem: Problem, approach: float, fade: float = 0.0) -> Self:
        one = problem.box.new_ones(1)
        return cls(torch.full_like(problem.box[0], approach), fade * one, 0 * one, one)

    @classmethod
    def applies(cls, problem: Problem, member: Member) -> bool:
        """Outputs that share a member need the same latent noise, but a departure magnifies it beside a face."""
        return problem.may_map and problem.has_faces and not (problem.options.is_shared and _is_noisy(problem, member))

    @classmethod
    def start(cls, problem: Problem, member: Member) -> Part | None:
        return cls.starting_at(problem, FIRST_APPROACH) if cls.applies(problem, member) else None

    def ranges(self, problem: Problem) -> Ranges:
        return (
            {"approach": APPROACH._replace(moves=problem.fixed_columns & ~problem.is_category)}
            if problem.learnt.shape
            else {}
        )

    @property
    def has_one_sign(self) -> bool:
        return bool(self.size.any())

    def batch_key(self, data: TrainingData) -> Hashable:
        """Errors enter a departure of one sign in another way."""
        return "of one sign" if data.layout.approximate and self.has_one_sign else None

    def from_faces(self, data: TrainingData, box: Tensor, squeeze: Squeeze | None) -> FromFaces:
        columns = [block.columns[0] for block in data.layout.blocks]
        faces = box.new_tensor([block.sites[0].location[0] for block in data.layout.blocks])
        lower, upper = box[:, columns]
        far = torch.where(2 * faces > lower + upper, lower, upper)
        if squeeze is not None:
            squeeze = squeeze.on(columns)
            faces = squeeze(faces)
        categories = data.scales.levels.categories.on(columns)
        at = faces
        is_category = categories.flags(faces)
        faces = faces.masked_fill(is_category, 0.0)
        far = far.masked_fill(is_category, 1.0)
        closeness = Warp(faces, far - faces, self.approach[..., None, columns], 0 * faces, squeeze=squeeze)
        fade = self.fade[..., None] if self.fade.any() else None
        size = self.size if self.has_one_sign else None
        used = None if self.used.all() else self.used
        return FromFaces(data.boundaries, columns, closeness, categories, at, fade, size, used)

    def sized_for(self, member: Member, data: TrainingData, rows: Observations) -> Self:
        """With the size of a departure of one sign set to the median of these values' departures."""
        departures = member.with_parts(replace(self, size=torch.zeros_like(self.size))).latent(data, rows)
        median = departures[..., rows.kind == 0].median(-1, keepdim=True).values
        return replace(self, size=median.where(self.size != 0, 0.0))

    def for_outputs(self, member: Member, data: TrainingData, rows: Observations) -> tuple[Self, Tensor | bool]:
        """As for `OutputTransform`."""
        if not self.has_one_sign:
            return self, True
        size = self.sized_for(member, data, rows).size
        suits = (self.size == 0) | (size.isfinite() & (size != 0))
        return replace(self, size=size.where(suits, 1.0)), suits[..., 0]

    def describe(self, problem: Problem) -> str:
        return f"{'log of the ' if self.has_one_sign else ''}departure from the boundary"


class Detached(Departure, saved_as="detached"):
    """The faces' values fade as the closeness grows, which suits a thin boundary layer."""

    @classmethod
    def start(cls, problem: Problem, member: Member) -> Part | None:
        applies = cls.applies(problem, member) and not problem.is_wide
        return cls.starting_at(problem, FIRST_DETACHED_APPROACH, fade=1.0) if applies else None


class OneSign(Departure, saved_as="one_sign"):
    """The logarithm of a departure that has one sign. That can shape the approach by itself."""

    @classmethod
    def start(cls, problem: Problem, member: Member) -> Part | None:
        data = problem.data
        # Its likelihood ignores the boundaries' errors, so it could not infer one.
        if not cls.applies(problem, member) or problem.is_wide or data.trusted is not data:
            return None
        if _is_noisy(problem, member):  # Noise would carry runs across the boundary's value.
            return None
        unsized = replace(cls.starting_at(problem, approach=0.0), size=problem.box.new_ones(1))
        sized = unsized.sized_for(member, data, data.observations)
        return sized if sized.has_one_sign and math.isfinite(sized.size) else None

    def ranges(self, problem: Problem) -> Ranges:
        return {}
