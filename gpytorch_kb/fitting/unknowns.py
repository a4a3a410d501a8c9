"""The numbers that a search moves in several members, laid out as one table with a row for each member."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.lazy import lazy
from gpytorch_kb.members.batches import stacked
from gpytorch_kb.members.member import Member
from gpytorch_kb.members.part import Part, Range

Searched = dict[tuple[str, str], Range]
"""For one member, by the slot of a part and the name of a number."""


class _Block(NamedTuple):
    """The columns of one number. A member that lacks it holds its neutral value there."""

    example: Part
    name: str
    range: Range
    members: set[int]
    """The places of those in which it moves."""

    @property
    def size(self) -> int:
        return len(self.example.numbers()[self.name])

    def start_of(self, member: Member) -> Tensor:
        part = getattr(member, self.example.slot)
        numbers = part.numbers() if part and part.family == self.example.family else {}
        value = numbers[self.name] if self.name in numbers else self.example.neutral().numbers()[self.name]
        return self.range.encode(value)


class Unknowns:
    """The table holds each number as the z of its `Range`."""

    def __init__(self, members: Sequence[Member], searched: Sequence[Searched]) -> None:
        self.members = members
        self._searched = searched
        blocks: dict[tuple[str, str], _Block] = {}
        for place, (member, own) in enumerate(zip(members, searched, strict=True)):
            for (slot, name), limits in own.items():
                part = getattr(member, slot)
                blocks.setdefault((part.family, name), _Block(part, name, limits, set())).members.add(place)
        self.blocks = list(blocks.values())
        self._like = members[0].box
        self._sizes = [block.size for block in self.blocks]
        self._stacked: dict[tuple[int, ...], Member] = {}
        none = self._like.new_empty(0)
        self.start = torch.stack([torch.cat([none, *(b.start_of(member) for b in self.blocks)]) for member in members])
        units = [self._like.new_zeros(b.size) if b.range.unit is None else b.range.unit for b in self.blocks]
        self._units = torch.cat([none, *units])
        self._is_logarithm = self._units != 0

    def _by_column(self, numbers: Sequence[float]) -> Tensor:
        return self._like.new_tensor(np.repeat(numbers, self._sizes))

    @property
    def strides(self) -> Tensor:
        return self._by_column([block.range.stride for block in self.blocks])

    @property
    def limits(self) -> tuple[Tensor, Tensor]:
        lower, upper = zip(*(block.range.limits for block in self.blocks), strict=True)
        return self._by_column(lower), self._by_column(upper)

    @lazy
    def free(self) -> Tensor:
        """Flags for the entries that may move."""
        free = torch.zeros_like(self.start, dtype=torch.bool)
        for block, columns in zip(self.blocks, free.split(self._sizes, -1), strict=True):
            for place in block.members:
                moves = self._searched[place][block.example.slot, block.name].moves
                columns[place] = True if moves is None else moves
        return free

    def where_free(self, z: Tensor, places: list[int]) -> Tensor:
        """For the rows of some members: `z` where it may move, and the start elsewhere."""
        return torch.where(self.free[places], z, self.start[places])

    def decoded(self, z: Tensor) -> Tensor:
        return (self._units * z.exp()).where(self._is_logarithm, z)

    def penalties(self, z: Tensor) -> Tensor | float:
        """Minus the log prior of each row, up to a constant."""
        pieces = zip(self.blocks, z.nan_to_num(0.0, 0.0, 0.0).split(self._sizes, -1), strict=True)
        terms = [block.range.prior(piece) for block, piece in pieces if block.range.prior]
        return sum(terms[1:], terms[0]) / 2 if terms else 0.0

    def batch(self, places: list[int], values: Tensor) -> Member:
        """The batch of the members at these places, with their rows of decoded values. One member has one row."""
        if tuple(places) not in self._stacked:
            self._stacked[tuple(places)] = stacked([self.members[place] for place in places])
        member = self._stacked[tuple(places)]
        numbers = defaultdict[Part, dict[str, Tensor]](dict)
        for block, piece in zip(self.blocks, values.split(self._sizes, -1), strict=True):
            if not block.members.isdisjoint(places):
                numbers[block.example][block.name] = piece
        parts: dict[str, Part] = {}
        for like, own in numbers.items():
            parts[like.slot] = parts.get(like.slot, getattr(member, like.slot)).updated(like, own)
        return member.with_parts(*parts.values())
