"""The boundaries' formula as one more input of the kernel.

Where the simulator is a function of the formula and a few inputs, the runs then need to fill only those few.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gpytorch_kb import tuning
from gpytorch_kb.boundaries.projected import BoundarySet
from gpytorch_kb.jets import Jet, Remembered
from gpytorch_kb.kernels.derived import DerivedInput
from gpytorch_kb.kernels.rows import Segment
from gpytorch_kb.members.part import Part, Range, Ranges
from gpytorch_kb.members.priors import Normal
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.processes.maps import Transform, from_all_faces

if TYPE_CHECKING:
    from gpytorch_kb.members.member import Member

SHARPNESS = Range(limits=(-8, 5), stride=1.0, prior=Normal(2.0))
USUAL_LENGTH = 4.0
"""In standard deviations of the formula over the box."""


@dataclass(frozen=True, eq=False)
class FormulaInput(Part, saved_as="formula"):
    sharpness: Tensor
    """The usual lengthscale of the formula, over the learnt one."""
    per_unit: Tensor
    """One over that usual lengthscale."""

    slot = "formula"

    @classmethod
    def start(cls, problem: Problem, member: Member) -> Part | None:
        """A kernel that is conditioned on several faces must stay a product, which their formulas would spoil."""
        data = problem.data
        is_exact = problem.has_faces and (member.departure is not None or len(data.layout.blocks) == 1)
        if not (is_exact and data.samples.informative and problem.is_transformable):
            return None
        # It would give each output a kernel of its own, slow many slopes, and call the function for the samples.
        is_scarce = len(data.fitted_observations) <= tuning.SCARCE_ROWS
        if problem.options.is_shared or problem.gradients is not None or is_scarce:
            return None
        spread = from_all_faces(problem.probes[0], data.boundaries, member.transform)(()).std()[None]
        return cls(torch.ones_like(spread), 1 / (USUAL_LENGTH * spread)) if spread > 0 else None

    def ranges(self, problem: Problem) -> Ranges:
        return {"sharpness": SHARPNESS._replace(unit=torch.ones_like(self.sharpness))} if problem.learnt.shape else {}

    def derived_input(self, boundaries: BoundarySet, transform: Transform | None) -> DerivedInput:
        return partial(self._at, boundaries, transform)

    def _at(self, boundaries: BoundarySet, transform: Transform | None, segment: Segment) -> Jet:
        formula = from_all_faces(segment, boundaries, transform)
        return Remembered(lambda wrt: self.sharpness * self.per_unit * formula(wrt))

    def describe(self, problem: Problem) -> str:
        return "the boundary's formula as an input"
