"""The hyperparameters as torch parameters and buffers, so that optimisers and `state_dict` work."""

import uuid
from collections.abc import Mapping, Set
from typing import Any

import torch
from torch import Tensor, nn

from gpytorch_kb.data.scales import Scales
from gpytorch_kb.fitting.hyperparameters import Calibration, Hyperparameters, declarations
from gpytorch_kb.inputs import as_bounds, as_tensor
from gpytorch_kb.kernels.stationary import KERNELS


class StoredHyperparameters(nn.Module):
    """`raw_<name>` holds each one, or its logarithm if it is positive. One that the user fixed is only a buffer.

    `free` names what `fit` estimates, and may also hold "kernel" and "calibration".
    """

    box: Tensor
    straight: Tensor
    kernel: Tensor
    calibration: Tensor
    fitted: Tensor

    def __init__(self, hyper: Hyperparameters, free: Set[str], scales: Scales) -> None:
        super().__init__()
        self.own_kernel: Any = None if isinstance(hyper.kernel, str) else hyper.kernel
        self.free, self.token = frozenset(free), uuid.uuid4().hex
        self._kinds = {name: (own.positive, own.optional) for name, own in declarations(scales).items()}
        for name, own in declarations(scales).items():
            if name in free and not own.optional:
                self.register_parameter(f"raw_{name}", nn.Parameter(torch.zeros_like(own.unit)))
            else:
                self.register_buffer(f"raw_{name}", torch.zeros_like(own.unit))
        shapes = {"box": hyper.box.shape, "straight": hyper.box.shape, "kernel": (), "calibration": (2,), "fitted": ()}
        for name, shape in shapes.items():
            self.register_buffer(name, hyper.box.new_zeros(shape))
        self.assign(hyper, fitted=False)

    @classmethod
    def from_arguments(cls, scales: Scales, kernel: Any, infer_noise: bool, given: Mapping[str, Any]) -> Any:
        """The inverse of `as_arguments`. `given` holds the constructor's hyperparameters that are not None."""
        declared, warp, calibration = declarations(scales), given.get("warp", {}), given.get("calibration", {})
        if isinstance(kernel, str) and kernel not in ("auto", *KERNELS):
            raise ValueError(f"kernel is {kernel!r}. Use one of {['auto', *KERNELS]}, or a GPyTorch kernel.")
        if not isinstance(warp, Mapping) or not isinstance(calibration, Mapping):
            raise ValueError("warp and calibration are dicts. Pass them as model.hyperparameters gives them.")
        values = {name: value for name, value in {**warp, **given}.items() if name not in ("warp", "calibration")}
        box = as_bounds(values.pop("box", scales.box), len(scales.width)).to(scales.box)
        straight = as_tensor(values.pop("straight", 0), "straight").to(box).expand_as(box).bool()
        if unknown := sorted(values.keys() - declared.keys()):
            raise TypeError(f"KnownBoundaryGP has no argument {unknown[0]!r}. See help(KnownBoundaryGP) for them all.")
        if not isinstance(kernel, str) and values.keys() & {"lengthscale", "bend", "growth"}:
            raise ValueError("A GPyTorch kernel has its own lengthscale and warp. Set them on it, and freeze them.")
        for name, value in values.items():
            own, values[name] = declared[name], as_tensor(value, name).flatten().to(box)
            absent = own.optional and not values[name].any()
            if len(values[name]) not in (1, len(own.unit)) or (
                own.positive and not absent and (values[name] <= 0).any()
            ):
                count = f", or {len(own.unit)} of them" if len(own.unit) > 1 else ""
                raise ValueError(
                    f"{name} is {values[name].tolist()}. Give one {'positive ' * own.positive}number{count}, or None "
                    "to estimate it."
                )
        free = {"outputscale", "calibration", *["noise"] * infer_noise, *["lengthscale"] * isinstance(kernel, str)}
        if kernel == "auto":
            learns_all = not given.keys() & {"lengthscale", "warp"}
            free |= {"kernel", *(name for name, own in declared.items() if own.optional and learns_all)}
        values = {**{name: own.default for name, own in declared.items() if not own.optional}, **values}
        hyper = Hyperparameters(
            "rbf" if kernel == "auto" else kernel, values, box, straight, Calibration(**calibration)
        )
        return cls(hyper, free - given.keys(), scales)

    @torch.no_grad()
    def as_arguments(self, with_noise: bool) -> dict[str, Any]:
        """Constructor arguments that fix these values."""
        hyper = self.read()
        values = {name: value.tolist() for name, value in hyper.values.items()}
        arguments: dict[str, Any] = {"kernel": hyper.kernel, "lengthscale": hyper.values["lengthscale"]}
        if self.own_kernel is not None:
            arguments = {"kernel": self.own_kernel.frozen()}
        arguments |= {name: values[name][0] for name in ("outputscale", *["noise"] * with_noise)}
        if learnt := {name: value for name, value in values.items() if self._kinds[name][1]}:
            warp = {name: learnt.pop(name, [0.0] * self.box.shape[1]) for name in ("bend", "growth")}
            straight = {"straight": self.straight.tolist()} if self.straight.any() else {}
            arguments |= {"warp": {"box": self.box.tolist(), **warp, **straight}, **learnt}
        return arguments | {"calibration": hyper.calibration._asdict()}

    def raw(self, name: str) -> Tensor:
        return getattr(self, f"raw_{name}")

    def read(self) -> Hyperparameters:
        values = {
            name: self.raw(name).exp() if logged else self.raw(name).clone()
            for name, (logged, _) in self._kinds.items()
        }
        values = {name: value for name, value in values.items() if not self._kinds[name][1] or value.any()}
        kernel, (factor, student_t) = self.own_kernel or list(KERNELS)[int(self.kernel)], self.calibration.tolist()
        straight = self.straight.bool() if self.straight.any() else None
        return Hyperparameters(kernel, values, self.box.clone(), straight, Calibration(factor, bool(student_t)))

    @torch.no_grad()
    def assign(self, hyper: Hyperparameters, fitted: bool = True) -> None:
        """After a fit, only what is free changes."""
        for name, (logged, _) in self._kinds.items():
            if name in self.free or not fitted:
                value = hyper.values.get(name, 0 * self.box[0, :1])
                self.raw(name).copy_(value.log() if logged else value)
        if isinstance(hyper.kernel, str):
            self.kernel.fill_(list(KERNELS).index(hyper.kernel))
        else:
            self.own_kernel.assign(hyper.values)
        if "calibration" in self.free or not fitted:
            self.calibration.copy_(self.box.new_tensor(hyper.calibration))
        self.box[...], self.straight[...] = hyper.box, 0 if hyper.straight is None else hyper.straight
        self.fitted.fill_(fitted)
        self.unestimated: list[float] | None = None if fitted or not self.needed else self.fingerprint()
        """The fingerprint at which a prediction would rest on mere defaults."""

    @property
    def needed(self) -> list[str]:
        """What must be estimated before a prediction."""
        own = ["kernel"] if self.own_kernel is not None and self.own_kernel.free else []
        return sorted(name for name, (_, optional) in self._kinds.items() if name in self.free and not optional) + own

    def fingerprint(self) -> list[float]:
        """Every number that predictions depend on. Unlike version counters, it also sees writes to `.data`."""
        own = [] if self.own_kernel is None else self.own_kernel.parameters()
        with torch.no_grad():
            return torch.cat([*map(torch.ravel, (*self._parameters.values(), *self._buffers.values(), *own))]).tolist()  # type: ignore[arg-type]
