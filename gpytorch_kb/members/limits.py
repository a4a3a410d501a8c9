"""How a member nears a boundary at infinity, or at 0 in a log input. See `Squeeze` for the formula."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from gpytorch_kb.kernels.squeeze import Squeeze
from gpytorch_kb.members.part import Part, Range, Ranges
from gpytorch_kb.members.priors import StudentT
from gpytorch_kb.members.problem import Problem

if TYPE_CHECKING:
    from gpytorch_kb.members.member import Member

TAIL = Range(limits=(-2, 1.5), stride=0.4, prior=StudentT(5, 0.6))
MIDDLE = Range(limits=(-1.5, 1.5), stride=0.3, prior=StudentT(5, 0.6))


@dataclass(frozen=True, eq=False)
class Limits(Part, saved_as="limits"):
    kinds: Tensor
    """Which limits each column has. They are the same for every member, so a batch has one row."""
    tail: Tensor
    middle: Tensor

    slot = "limits"

    @classmethod
    def start(cls, problem: Problem, member: Member) -> Part | None:
        zeros = torch.zeros_like(problem.limits)
        return cls(problem.limits, zeros, zeros) if problem.limits.any() else None

    def ranges(self, problem: Problem) -> Ranges:
        if not problem.learnt.shape:
            return {}
        return {"tail": TAIL._replace(moves=self.kinds > 0), "middle": MIDDLE._replace(moves=self.kinds > 0)}

    def batch_key(self, data: object) -> tuple[float, ...]:
        return tuple(self.kinds.tolist())

    def stacked(self, parts: Sequence[Part]) -> Self:
        return super().stacked(parts).with_numbers({"kinds": self.kinds})

    def squeeze(self, box: Tensor) -> Squeeze:
        return Squeeze(box[0], box[1], self.kinds, self.tail[..., None, :], self.middle[..., None, :])
