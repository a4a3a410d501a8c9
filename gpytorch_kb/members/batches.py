"""Members side by side in one `Member`, so that each tensor operation serves them all.

A member that lacks a part gets a neutral one. Only the kernels differ in their code, and those of a kind stay together.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import groupby

import torch

from gpytorch_kb import tuning
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.members.kernels import Branches, Kernel
from gpytorch_kb.members.member import Member


def _branch(member: Member) -> tuple[str, bool]:
    """The kind of kernel, and whether it is conditioned on the boundaries."""
    return member.kernel.saved_as, member.departure is None


def _key(member: Member, data: TrainingData) -> Hashable:
    keys = frozenset((part.slot, key) for part in member.parts if (key := part.batch_key(data)) is not None)
    one_branch = data.observations.span is not None and member.departure is None
    return keys, one_branch, member.kernel.least_nugget, member.box.cpu().numpy().tobytes()


def _families(member: Member) -> dict[str, str]:
    return {part.slot: part.family for part in member.parts}


def batches(members: Sequence[Member], data: TrainingData, rows: int) -> list[list[int]]:
    """The members' places, sorted into as few batches as their parts and this many rows allow."""
    most = max(1, tuning.BATCH_ENTRIES // max(rows, 1) ** 2)
    found = defaultdict[Hashable, list[tuple[dict[str, str], list[int]]]](list)
    for place in sorted(range(len(members)), key=lambda place: _branch(members[place])):
        own, alike = _families(members[place]), found[_key(members[place], data)]
        for families, places in alike:
            if len(places) < most and families | own == own | families:
                families.update(own)
                places.append(place)
                break
        else:
            alike.append((own, [place]))
    return [places for alike in found.values() for _, places in alike]


def _stacked_kernels(members: Sequence[Member]) -> Kernel:
    kinds = [(on, [member.kernel for member in own]) for (_, on), own in groupby(members, _branch)]
    kernels = [own[0].stacked(own) for _, own in kinds]
    if len(kernels) == 1:
        return kernels[0]
    lengthscale = torch.cat([kernel.lengthscale for kernel in kernels])
    return Branches(lengthscale, kernels, [len(own) for _, own in kinds], [on for on, _ in kinds])


def stacked(members: Sequence[Member]) -> Member:
    """One of the `batches`, in its order. Calibrations and weights are left to the caller. One stays as it is."""
    if len(members) == 1:
        return members[0]
    examples = {part.slot: part for member in members for part in member.parts if part is not member.kernel}
    parts = []
    for slot, example in examples.items():
        each = [getattr(member, slot) for member in members]
        neutral = example.neutral() if None in each else example
        parts.append(example.stacked([part or neutral for part in each]))
    return members[0].uncalibrated().with_parts(_stacked_kernels(members), *parts)
