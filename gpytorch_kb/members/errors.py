"""How far a member trusts the boundaries and samples that have an `error`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from gpytorch_kb.members.part import Part, Range, Ranges
from gpytorch_kb.members.priors import FLAT_IN_THE_ROOT, StudentT
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.processes.errors import ErrorSizes

if TYPE_CHECKING:
    from gpytorch_kb.members.member import Member

VARIANCE, FIRST_LOG_VARIANCE = Range(limits=(-16, 1), stride=2.0, prior=FLAT_IN_THE_ROOT), -6.0
LENGTH = Range(limits=(-2, 2), stride=0.5, prior=StudentT(5, 0.5))
USUAL_LENGTH = 0.3
"""Of an error's lengthscale, over the box's diagonal."""


def _inferred(problem: Problem) -> Tensor:
    """A flag for each slot."""
    slots = {known.slot for known in problem.data.layout.stated if known.error == "infer"}
    return problem.fixed_columns.new_tensor([slot in slots for slot in range(problem.data.scales.errors)])


@dataclass(frozen=True, eq=False)
class BoundaryErrors(Part, saved_as="errors"):
    """Its numbers have an entry for each boundary or set of samples that has an error."""

    variance: Tensor
    """It is used only where the error is inferred."""
    length: Tensor
    """The error's lengthscale, over the usual one."""

    slot = "errors"

    @classmethod
    def start(cls, problem: Problem, member: Member) -> Part | None:
        ones = problem.box.new_ones(problem.data.scales.errors)
        return cls(math.exp(FIRST_LOG_VARIANCE) * problem.variance * ones, ones) if len(ones) else None

    def ranges(self, problem: Problem) -> Ranges:
        if not any(known.error for known in problem.data.layout.stated):
            return {}
        ones = torch.ones_like(self.length)
        inferred = _inferred(problem)
        ranges = {}
        if problem.learnt.errors and inferred.any():
            ranges["variance"] = VARIANCE._replace(unit=problem.variance * ones, moves=inferred)
        if problem.learnt.error_lengths:
            ranges["length"] = LENGTH._replace(unit=ones)
        return ranges

    def rescaled(self, ratio: Tensor | float) -> Self:
        return replace(self, variance=ratio * self.variance)

    def sizes(self, box: Tensor, factor: Tensor | float) -> ErrorSizes:
        """`factor` is that on the outputscale. An inferred error was estimated with it, and so shares it."""
        unit = USUAL_LENGTH * math.sqrt(box.shape[1]) * box.diff(dim=0)
        return ErrorSizes(self.variance * torch.as_tensor(factor)[..., None], self.length, unit)


@dataclass(frozen=True, eq=False)
class Distrust(Part, saved_as="distrust"):
    """The member ignores the boundaries whose error is inferred, so that a wrong one costs little."""

    ignored: Tensor
    """A flag for each slot."""

    slot = "distrust"

    @classmethod
    def start(cls, problem: Problem, member: Member | None = None) -> Distrust:
        return cls(_inferred(problem).to(problem.box))

    def batch_key(self, data: object) -> str:
        return "other boundaries"

    def describe(self, problem: Problem) -> str:
        return "without the doubted boundaries"
