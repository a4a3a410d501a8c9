"""What every part of a member has in common."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.members.options import FitOptions
from gpytorch_kb.members.problem import Problem

if TYPE_CHECKING:
    from gpytorch_kb.members.member import Member

PARTS: dict[str, type[Part]] = {}
"""Every kind of part that has been imported, by the name under which it is saved."""


class Range(NamedTuple):
    """How a search moves one parameter. It moves z, and the parameter is z, or `unit * exp(z)` if there is a unit."""

    limits: tuple[float, float]
    stride: float
    """About how far z moves in the first step."""
    prior: Callable[[Tensor], Tensor] | None = None
    """One of `priors`. None is flat."""
    unit: Tensor | None = None
    moves: Tensor | None = None
    """Flags for the entries that may move. None means all."""

    def encode(self, value: Tensor) -> Tensor:
        return value if self.unit is None else (value / self.unit).log()


Ranges = dict[str, Range]


@dataclass(frozen=True, eq=False)
class Part:
    """A part's fields are its *numbers*: `... x size` tensors in raw units, which are all that is saved of it.

    The leading dimensions are those of a batch. Members can share a batch if, in each slot but the transform's, their
    parts are of one `family` or absent. A family is a class that has a `saved_as` and its subclasses, which may differ
    only in how they start, what they learn and what they are called.
    """

    slot: ClassVar[str]
    """The field of `Member` that holds it."""
    saved_as: ClassVar[str]
    family: ClassVar[str]
    is_essential: ClassVar[bool] = False
    """Whether a recipe is pointless where this part does not apply. Otherwise it goes on without it."""
    saved_as_logarithms: ClassVar[tuple[str, ...]] = ()
    """Positive numbers that an optimiser of the user's may train, and so must not take below zero."""

    def __init_subclass__(cls, saved_as: str | None = None) -> None:
        if saved_as is not None:
            PARTS[saved_as] = cls
            cls.saved_as = saved_as
            cls.family = getattr(cls, "family", saved_as)

    @classmethod
    def start(cls, problem: Problem, member: Member) -> Part | None:
        """Where a search begins, given the member's other parts so far. None if it does not apply."""
        raise NotImplementedError

    def ranges(self, problem: Problem) -> Ranges:
        """The numbers that the search may move."""
        return {}

    @property
    def choices(self) -> float:
        """How many tuned numbers the choices that `start` made from the runs are worth."""
        return 0.0

    def trainable(self, options: FitOptions) -> tuple[str, ...]:
        """The numbers that are torch parameters of the model."""
        return ()

    def neutral(self) -> Self:
        """A part like this that has no effect, for the members of a batch that lack one."""
        return self.with_numbers({name: torch.zeros_like(value) for name, value in self.numbers().items()})

    def batch_key(self, data: TrainingData) -> Hashable:
        """Members share a batch only if these are equal. None, as for a part that is absent, asks for nothing."""
        return None

    def rescaled(self, ratio: Tensor | float) -> Self:
        """With each of its variances multiplied by `ratio`."""
        return self

    def describe(self, problem: Problem) -> str:
        """A few words for `print(model)`, or none."""
        return ""

    def numbers(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def with_numbers(self, numbers: Mapping[str, Tensor]) -> Self:
        return replace(self, **numbers)

    def updated(self, like: Part, numbers: Mapping[str, Tensor]) -> Self:
        """For a batch: with these numbers for the members whose parts are of the family of `like`."""
        return self.with_numbers(numbers)

    def of_member(self, like: Part, place: int) -> Part:
        """For a batch: the part of one member, which is of the kind of `like`."""
        return like.with_numbers({name: own[place] if own.ndim > 1 else own for name, own in self.numbers().items()})

    def stacked(self, parts: Sequence[Part]) -> Self:
        """Parts of this one's family, along a last batch dimension."""
        each = [part.numbers() for part in parts]
        return self.with_numbers({name: torch.stack([own[name] for own in each], -2) for name in each[0]})
