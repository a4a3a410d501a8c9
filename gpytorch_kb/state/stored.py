"""A group's members as torch parameters and buffers, so that optimisers and `state_dict` work."""

from __future__ import annotations

import copy
import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import gpytorch
import torch
from torch import Tensor, nn

from gpytorch_kb.members.kernels import Kernel
from gpytorch_kb.members.member import Member
from gpytorch_kb.members.options import FitOptions
from gpytorch_kb.members.part import PARTS
from gpytorch_kb.members.variance import Calibration

Fingerprint = list[object]


class UsersKernel(nn.Module):
    """A kernel that the user built. It holds its own parameters, and stands in for the `Kernel` of one member."""

    kernel: gpytorch.kernels.Kernel
    separate: bool
    """Whether each column has a factor of its own."""
    sets_variance: bool
    free: list[str]
    """The parameters that a fit moves."""
    at_default: set[str]

    def part(self) -> Kernel:
        raise NotImplementedError

    def assign(self, part: Kernel) -> None:
        raise NotImplementedError

    def record(self) -> dict[str, Any]:
        """What a file needs, beside the parameters, to recognise the kernel and to fit it again."""
        raise NotImplementedError

    def frozen(self) -> nn.Module:
        return copy.deepcopy(self.kernel).requires_grad_(False)


def encode(member: Member, is_fitted: bool) -> dict[str, Tensor]:
    """`<part>:<number>` for each of its numbers, its `box`, and its `setup`: weight, calibration and whether fitted."""
    tensors = {"box": member.box, "setup": member.box.new_tensor([member.weight, *member.calibration, is_fitted])}
    for part in (part for part in member.parts if part.saved_as in PARTS):
        for name, value in part.numbers().items():
            tensors[f"{part.saved_as}:{name}"] = value.log() if name in part.saved_as_logarithms else value
    return tensors


def decode(tensors: Mapping[str, Tensor], own_kernel: UsersKernel | None = None) -> Member:
    """It shares no memory with the tensors, but gradients flow back to them."""
    numbers = defaultdict[str, dict[str, Tensor]](dict)
    for key, value in tensors.items():
        kind, _, name = key.rpartition(":")
        if kind:
            numbers[kind][name] = value.exp() if name in PARTS[kind].saved_as_logarithms else value.clone()
    parts = [PARTS[kind](**own) for kind, own in numbers.items()] + ([own_kernel.part()] if own_kernel else [])
    weight, factor, student_t, _ = tensors["setup"].tolist()
    return Member.of(tensors["box"].clone(), parts, Calibration(factor, bool(student_t)), weight)


def numbered(members: Sequence[Member], is_fitted: bool) -> dict[str, Tensor]:
    """Each key of `encode`, after its member's place and a colon."""
    return {f"{k}:{key}": own for k, member in enumerate(members) for key, own in encode(member, is_fitted).items()}


def _by_member(tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    found = defaultdict[int, dict[str, Tensor]](dict)
    for key, tensor in tensors.items():
        place, _, own = key.partition(":")
        found[int(place)][own] = tensor
    return [found[place] for place in range(len(found))]


class StoredMembers(nn.Module):
    """It holds the tensors of `numbered`. Those that are `trainable` are parameters, and the rest buffers."""

    def __init__(self, members: Sequence[Member], options: FitOptions, own_kernel: UsersKernel | None = None) -> None:
        super().__init__()
        self.own_kernel = own_kernel
        self.options = options
        self.token = uuid.uuid4().hex
        self.assign(members, is_fitted=False)

    @classmethod
    def holding(
        cls, state_dict: Mapping[str, Tensor], options: FitOptions, own_kernel: UsersKernel | None, is_trained: bool
    ) -> StoredMembers:
        first = _by_member({key: value for key, value in state_dict.items() if "." not in key})[0]
        stored = cls([decode(first, own_kernel)], options, own_kernel)
        stored.load_state_dict(state_dict)
        stored.unestimated = None if is_trained else stored.fingerprint()
        return stored

    def _tensors(self) -> dict[str, Tensor]:
        return {**self._parameters, **self._buffers}  # type: ignore[dict-item]

    @torch.no_grad()
    def _hold(self, tensors: Mapping[str, Tensor], members: Sequence[Member]) -> None:
        """Hold just these. A parameter that is already there stays the same object, for any optimiser that has it."""
        present = self._tensors()
        parts = [(place, part) for place, member in enumerate(members) for part in member.parts]
        trainable = {
            f"{place}:{part.saved_as}:{name}" for place, part in parts for name in part.trainable(self.options)
        }
        for key in present.keys() - tensors.keys():
            delattr(self, key)
        for key, tensor in tensors.items():
            if key in present and present[key].shape == tensor.shape:
                present[key].copy_(tensor)
            elif key in trainable:
                self.register_parameter(key, nn.Parameter(tensor.clone()))
            else:
                self.register_buffer(key, tensor.clone())

    @torch.no_grad()
    def assign(self, members: Sequence[Member], is_fitted: bool = True) -> None:
        self._hold(numbered(members, is_fitted), members)
        if self.own_kernel is not None:
            self.own_kernel.assign(members[0].kernel)
        self.unestimated = None if is_fitted or not self.needed else self.fingerprint()
        """The fingerprint at which a prediction would rest on mere defaults."""

    def of_member(self, place: int) -> dict[str, Tensor]:
        return _by_member(self._tensors())[place]

    def read(self) -> list[Member]:
        return [decode(own, self.own_kernel) for own in _by_member(self._tensors())]

    @property
    def is_fitted(self) -> bool:
        return bool(self.get_buffer("0:setup")[-1])

    @property
    def is_at_defaults(self) -> bool:
        return self.unestimated is not None and self.unestimated == self.fingerprint()

    @property
    def needed(self) -> list[str]:
        """What must be estimated before a prediction."""
        learnt = self.options.learnt
        is_open = {
            "error": learnt.errors,
            "lengthscale": learnt.lengthscale,
            "noise": learnt.noise,
            "outputscale": learnt.outputscale,
            "kernel": self.own_kernel is not None and bool(self.own_kernel.free),
        }
        return [name for name in is_open if is_open[name]]

    def fingerprint(self) -> Fingerprint:
        """Every number that predictions depend on. Unlike version counters, it also sees writes to `.data`."""
        own = () if self.own_kernel is None else self.own_kernel.parameters()
        return [*map(Tensor.tolist, (*self._parameters.values(), *self._buffers.values(), *own))]  # type: ignore[arg-type]

    def copy(self) -> StoredMembers:
        """Quicker than a plain deep copy."""
        buffers = {id(tensor): tensor.clone() for tensor in self.buffers(recurse=False)}
        return copy.deepcopy(self, buffers | {id(shared): shared for shared in (self.options, self.unestimated)})

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """The fit decides how many members there are, and what each has, so take that from the state too."""
        like = self.get_buffer("0:box")
        named = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        own = {key: value.to(like) for key, value in named.items() if ":" in key and "." not in key}
        if "0:box" in own and own["0:box"].shape == like.shape:
            self._hold(own, [decode(tensors, self.own_kernel) for tensors in _by_member(own)])
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
