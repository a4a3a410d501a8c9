"""The model's hyperparameters as torch parameters and buffers, so that optimisers and `state_dict` work."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gpytorch_kb.inputs import ArrayLike, as_bounds, as_tensor
from gpytorch_kb.models.knowledge import Knowledge
from gpytorch_kb.models.objective import typical_lengthscale
from gpytorch_kb.models.prior import KERNELS, Setting

_WARP_KEYS = ("box", "bend", "growth", "slack")


def positive(value: ArrayLike, name: str, shape: tuple[int, ...]) -> Tensor:
    tensor = as_tensor(value, name).flatten()
    if len(tensor) not in (1, *shape) or (tensor <= 0).any():
        count = f", or {shape[0]} of them" if shape else ""
        raise ValueError(f"{name} is {tensor.tolist()}. Give one positive number{count}, or None to estimate it.")
    return tensor.expand(shape).clone() if shape else tensor[0]


class Hyperparameters(nn.Module):
    """Logarithms of the raw-unit hyperparameters. Those that the user fixed need no gradient."""

    kernel: Tensor
    box: Tensor
    bend: Tensor
    growth: Tensor
    slack: Tensor
    student: Tensor

    def __init__(
        self,
        knowledge: Knowledge,
        kernel: str,
        lengthscale: ArrayLike,
        outputscale: ArrayLike,
        noise: ArrayLike,
        warp: Mapping[str, Any] | None,
        infer_noise: bool,
    ) -> None:
        super().__init__()
        if not isinstance(kernel, str) or kernel not in ("auto", *KERNELS):
            raise ValueError(f"kernel is {kernel!r}. Use one of {['auto', *KERNELS]}.")
        self.choose_kernel = kernel == "auto"
        self.learn_warp = self.choose_kernel and lengthscale is None and warp is None
        box, dim = knowledge.scales.box, knowledge.dim
        variance = box.new_tensor(knowledge.scales.spread**2)
        for name, given, default, free in (
            ("lengthscale", lengthscale, typical_lengthscale(knowledge), True),
            ("outputscale", outputscale, variance, True),
            ("noise", noise, 1e-2 * variance, infer_noise),
        ):
            value = default if given is None else positive(given, name, tuple(default.shape)).to(box)
            self.register_parameter(f"log_{name}", nn.Parameter(value.log(), requires_grad=free and given is None))
        state = {
            "box": box.clone(),
            "bend": box.new_zeros(dim),
            "growth": box.new_zeros(dim),
            "slack": box.new_zeros(2),
        }
        if warp is not None:
            if not isinstance(warp, Mapping) or set(warp) != set(_WARP_KEYS):
                raise ValueError(
                    f"warp is {warp!r}. Pass it as model.hyperparameters gives it, with keys {_WARP_KEYS}."
                )
            given_state = {key: as_tensor(warp[key], f"warp[{key!r}]") for key in _WARP_KEYS}
            if any(given_state[key].shape != state[key].shape for key in _WARP_KEYS):
                raise ValueError(f"This warp is not for {dim} inputs. Pass it as model.hyperparameters gives it.")
            as_bounds(given_state["box"])
            state = {key: value.to(box) for key, value in given_state.items()}
        state["kernel"] = box.new_tensor(0 if self.choose_kernel else list(KERNELS).index(kernel))
        state["student"] = box.new_tensor(0)  # Whether the outputscale is an estimate from exact data.
        for name, value in state.items():
            self.register_buffer(name, value)
        self.mark_untrained()

    def mark_untrained(self) -> None:
        self._initial: list[float] | None = self.fingerprint()

    def fingerprint(self) -> list[float]:
        """Every number that predictions depend on. Unlike version counters, it also sees writes to `.data`."""
        tensors = (*self._parameters.values(), *self._buffers.values())
        return torch.cat([tensor.detach().flatten() for tensor in tensors if tensor is not None]).tolist()

    @property
    def free(self) -> set[str]:
        return {name.removeprefix("log_") for name, value in self.named_parameters() if value.requires_grad}

    @property
    def untrained(self) -> bool:
        return self._initial is not None and bool(self.free) and self._initial == self.fingerprint()

    def setting(self) -> Setting:
        warped = self.bend.any() or self.growth.any()
        return Setting(
            list(KERNELS)[int(self.kernel)],
            self.get_parameter("log_lengthscale").exp(),
            self.get_parameter("log_outputscale").exp(),
            self.get_parameter("log_noise").exp(),
            self.box.clone(),
            self.bend.clone() if warped else None,
            self.growth.clone() if warped else None,
            self.slack.clone() if self.slack.all() else None,
        )

    @torch.no_grad()
    def assign(self, setting: Setting, student: bool) -> None:
        for name in self.free:
            self.get_parameter(f"log_{name}").copy_(getattr(setting, name).log())
        for name in _WARP_KEYS:
            value = getattr(setting, name)
            self.get_buffer(name)[...] = 0 if value is None else value
        self.kernel.fill_(list(KERNELS).index(setting.kernel))
        self.student.fill_(student)
        self._initial = None

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if f"{prefix}log_lengthscale" in state_dict:
            self._initial = None

    @torch.no_grad()
    def as_arguments(self, with_noise: bool) -> dict[str, Any]:
        """Constructor arguments that fix these values."""
        setting = self.setting()
        arguments: dict[str, Any] = {
            "kernel": setting.kernel,
            "lengthscale": setting.lengthscale,
            "outputscale": setting.outputscale.item(),
        }
        if with_noise:
            arguments["noise"] = setting.noise.item()
        if setting.bend is not None or setting.slack is not None:
            arguments["warp"] = {key: self.get_buffer(key).tolist() for key in _WARP_KEYS}
        return arguments
