"""The hyperparameters as torch parameters and buffers, so that optimisers and `state_dict` work."""

from __future__ import annotations

import copy
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gpytorch_kb.data.scales import Scales
from gpytorch_kb.fitting.hyperparameters import Calibration, Hyperparameters, declarations
from gpytorch_kb.fitting.pool import FitOptions
from gpytorch_kb.kernels.families import KERNELS

TRAINABLE = frozenset({"lengthscale", "outputscale", "noise"})


class StoredHyperparameters(nn.Module):
    """`<name>_<k>` holds a value of the k-th GP, or its logarithm if it is positive. Those fixed are only buffers.

    `setup_<k>` holds its kernel's place in `KERNELS`, its weight, its calibration, and whether it was fitted.
    """

    def __init__(self, members: Sequence[Hyperparameters], options: FitOptions, scales: Scales) -> None:
        super().__init__()
        self.own_kernel: Any = None if isinstance(members[0].kernel, str) else members[0].kernel
        self.options, self.token = options, uuid.uuid4().hex
        self._logged = frozenset(name for name, own in declarations(scales).items() if own.positive)
        self.assign(members, fitted=False)

    def _tensors(self) -> dict[str, Any]:
        return {**self._parameters, **self._buffers}

    @torch.no_grad()
    def replace_all(self, tensors: Mapping[str, Tensor]) -> None:
        """Hold just these. A parameter that is already there stays the same object, for any optimiser that has it."""
        present = self._tensors()
        for key in present.keys() - tensors.keys():
            delattr(self, key)
        for key, tensor in tensors.items():
            if key in present and present[key].shape == tensor.shape:
                present[key].copy_(tensor)
            elif key.rpartition("_")[0] in TRAINABLE & (self.options.free | self.options.doubted):
                self.register_parameter(key, nn.Parameter(tensor.clone()))
            else:
                self.register_buffer(key, tensor.clone())

    @torch.no_grad()
    def assign(self, members: Sequence[Hyperparameters], fitted: bool = True) -> None:
        tensors: dict[str, Tensor] = {}
        kept = fitted and "calibration" not in self.options.free
        for k, hyper in enumerate(members):
            kernel = list(KERNELS).index(hyper.kernel) if isinstance(hyper.kernel, str) else -1
            calibration = self.read()[0].calibration if kept else hyper.calibration
            values = {name: value.log() if name in self._logged else value for name, value in hyper.values.items()}
            values |= {"box": hyper.box, "setup": hyper.box.new_tensor([kernel, hyper.weight, *calibration, fitted])}
            values |= {} if hyper.straight is None else {"straight": hyper.straight.to(hyper.box)}
            tensors |= {f"{name}_{k}": value for name, value in values.items() if "." not in name}
        self.replace_all(tensors)
        if self.own_kernel is not None:
            self.own_kernel.assign(members[0].values)
        self.unestimated: list[Any] | None = None if fitted or not self.needed else self.fingerprint()
        """The fingerprint at which a prediction would rest on mere defaults."""

    def of_member(self, k: int) -> dict[str, Tensor]:
        return {key.rpartition("_")[0]: tensor for key, tensor in self._tensors().items() if key.endswith(f"_{k}")}

    def decode(self, tensors: Mapping[str, Tensor], own_kernel: Any) -> Hyperparameters:
        values = {name: value.exp() if name in self._logged else value.clone() for name, value in tensors.items()}
        kernel, weight, factor, student_t, _ = values.pop("setup").tolist()
        box, straight = values.pop("box"), values.pop("straight").bool() if "straight" in values else None
        calibration = Calibration(factor, bool(student_t))
        return Hyperparameters(own_kernel or list(KERNELS)[int(kernel)], values, box, straight, calibration, weight)

    def read(self) -> list[Hyperparameters]:
        count = sum(key.startswith("setup_") for key in self._buffers)
        return [self.decode(self.of_member(k), self.own_kernel) for k in range(count)]

    @property
    def fitted(self) -> bool:
        return bool(self.get_buffer("setup_0")[-1])

    @property
    def needed(self) -> list[str]:
        """What must be estimated before a prediction."""
        own = ["kernel"] if self.own_kernel is not None and self.own_kernel.free else []
        return sorted((TRAINABLE | {"error"}) & self.options.free) + own

    def fingerprint(self) -> list[Any]:
        """Every number that predictions depend on. Unlike version counters, it also sees writes to `.data`."""
        own = [] if self.own_kernel is None else self.own_kernel.parameters()
        tensors: Any = (*self._parameters.values(), *self._buffers.values(), *own)
        return [*map(Tensor.tolist, tensors)]

    def copy(self) -> StoredHyperparameters:
        """Quicker than a plain deep copy."""
        buffers = {id(tensor): tensor.clone() for tensor in self.buffers(recurse=False)}
        return copy.deepcopy(self, buffers | {id(self.options): self.options, id(self._logged): self._logged})

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """The fit decides how many GPs there are, and what each has, so take that from the state too."""
        own = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        if "setup_0" in own and own["box_0"].shape == (like := self.get_buffer("box_0")).shape:
            self.replace_all({key: value.to(like) for key, value in own.items() if "." not in key})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
