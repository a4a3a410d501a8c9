"""Members side by side in one `Member`, so that each tensor operation serves them all.

A member that lacks a part gets a neutral one. Only the kernels and the maps of the output differ in their code.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import groupby
from typing import cast

import torch

from gpytorch_kb import tuning
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.members.kernels import Branches, Kernel
from gpytorch_kb.members.member import Member
from gpytorch_kb.members.part import Part
from gpytorch_kb.members.transform import OutputTransform
from gpytorch_kb.members.transforms_together import TransformsTogether


def _branch(member: Member) -> tuple[str, bool]:
    """The kind of kernel, and whether it is conditioned on the boundaries."""
    return member.kernel.saved_as, member.departure is None


def _key(member: Member, data: TrainingData) -> Hashable:
    keys = frozenset((part.slot, key) for part in member.parts if (key := part.batch_key(data)) is not None)
    one_branch = data.observations.span is not None and member.departure is None
    return keys, one_branch, member.kernel.least_nugget, member.box.cpu().numpy().tobytes()


def _families(member: Member) -> dict[str, str]:
    return {part.slot: part.family for part in member.parts if part is not member.transform}


def batches(members: Sequence[Member], data: TrainingData, rows: int) -> list[list[int]]:
    """The members' places, sorted into as few batches as their parts and this many rows allow."""
    most = max(1, tuning.BATCH_ENTRIES // max(rows, 1) ** 2)
    found = defaultdict[Hashable, list[tuple[dict[str, str], list[int]]]](list)
    for place in sorted(range(len(members)), key=lambda place: _branch(members[place])):
        own = _families(members[place])
        alike = found[_key(members[place], data)]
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


def _stacked_family(parts: Sequence[Part | None]) -> Part | None:
    if (example := next(filter(None, parts), None)) is None:
        return None
    neutral = example.neutral() if None in parts else example
    return example.stacked([part or neutral for part in parts])


def _stacked_transforms(members: Sequence[Member]) -> Part | None:
    each = [member.transform for member in members]
    names = dict.fromkeys(transform.family for transform in each if transform)
    if len(names) < 2:
        return _stacked_family(each)
    families = [[own if own and own.family == name else None for own in each] for name in names]
    chosen = [members[0].box.new_tensor([[own is not None] for own in family], dtype=torch.bool) for family in families]
    return TransformsTogether([cast(OutputTransform, _stacked_family(family)) for family in families], chosen)


def stacked(members: Sequence[Member]) -> Member:
    """One of the `batches`, in its order. Calibrations and weights are left to the caller. One stays as it is."""
    if len(members) == 1:
        return members[0]
    slots = {part.slot for member in members for part in member.parts} - {Kernel.slot, OutputTransform.slot}
    parts = [_stacked_family([getattr(member, slot) for member in members]) for slot in slots]
    return members[0].uncalibrated().with_parts(_stacked_kernels(members), _stacked_transforms(members), *parts)
