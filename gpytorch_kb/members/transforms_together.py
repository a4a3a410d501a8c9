"""The maps of a batch whose members have several families of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from gpytorch_kb.data.observations import Observations
from gpytorch_kb.jets import Derivatives
from gpytorch_kb.lazy import lazy
from gpytorch_kb.members.part import Part
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.members.transform import OutputTransform
from gpytorch_kb.processes.process import Moments


@dataclass(frozen=True, eq=False)
class TransformsTogether(OutputTransform):
    """Each family maps the whole batch, with neutral numbers for the others' members, and each member takes its own."""

    families: Sequence[OutputTransform]
    chosen: Sequence[Tensor]
    """For each family, `M x 1` flags for its members. A member with no map takes the first."""

    def _own(self, each: Sequence[Tensor]) -> Tensor:
        found = each[0]
        for values, chosen in zip(each[1:], self.chosen[1:], strict=True):
            found = torch.where(chosen, values, found)
        return found

    def _own_flags(self, each: Sequence[Tensor | bool]) -> Tensor:
        return self._own([torch.as_tensor(flags, device=self.chosen[0].device)[..., None] for flags in each])[..., 0]

    @lazy
    def origin(self) -> Tensor:  # type: ignore[override]
        return self._own([family.origin for family in self.families])

    def forward(self, y: Tensor) -> Derivatives:
        each = [family.forward(y) for family in self.families]
        return lambda order: self._own([derivatives(order) for derivatives in each])

    def inverse(self, z: Tensor) -> Derivatives:
        each = [family.inverse(z) for family in self.families]
        return lambda order: self._own([derivatives(order) for derivatives in each])

    def suits(self, values: Tensor) -> Tensor:
        return self._own_flags([family.suits(values) for family in self.families])

    def for_outputs(self, problem: Problem, rows: Observations) -> tuple[Self, Tensor]:
        families, suits = zip(*(family.for_outputs(problem, rows) for family in self.families), strict=True)
        return replace(self, families=families), self._own_flags(suits)

    def calibrated(self, at_probes: Moments, factor: Tensor | float) -> Self:
        return replace(self, families=[family.calibrated(at_probes, factor) for family in self.families])

    def updated(self, like: Part, numbers: Mapping[str, Tensor]) -> Self:
        families = [own.with_numbers(numbers) if own.family == like.family else own for own in self.families]
        return replace(self, families=families)

    def of_member(self, like: Part, place: int) -> Part:
        return next(own for own in self.families if own.family == like.family).of_member(like, place)
