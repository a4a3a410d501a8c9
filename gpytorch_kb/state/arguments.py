"""Hyperparameters as the constructor takes them, and as `model.hyperparameters` gives them back."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gpytorch_kb.data.scales import Scales
from gpytorch_kb.fitting.hyperparameters import Calibration, Hyperparameters, declarations
from gpytorch_kb.inputs import as_bounds, as_tensor
from gpytorch_kb.kernels.families import KERNELS, STATIONARY

WARP = ("stretch", "bend", "growth")


def _member(scales: Scales, given: Mapping[str, Any]) -> Hyperparameters:
    declared, values = declarations(scales), dict(given)
    kernel, warp, calibration = values.pop("kernel"), values.pop("warp", {}), values.pop("calibration", {})
    if isinstance(kernel, str) and kernel not in ("auto", *KERNELS):
        raise ValueError(f"kernel is {kernel!r}. Use one of {['auto', *STATIONARY]}, or a GPyTorch kernel.")
    if not isinstance(warp, Mapping) or not isinstance(calibration, Mapping):
        raise ValueError("warp and calibration are dicts. Pass them as model.hyperparameters gives them.")
    values |= {name: value for name, value in warp.items() if as_tensor(value, name).any()}
    box, weight = as_bounds(values.pop("box", scales.box), len(scales.width)).to(scales.box), values.pop("weight", 1.0)
    straight = as_tensor(values.pop("straight"), "straight").to(box).bool() if "straight" in values else None
    if unknown := sorted(values.keys() - declared.keys()):
        raise TypeError(f"KnownBoundaryGP has no argument {unknown[0]!r}. See help(KnownBoundaryGP) for them all.")
    if not isinstance(kernel, str) and "lengthscale" in values:
        raise ValueError("A GPyTorch kernel has its own lengthscale. Set it there, and freeze it.")
    for name, value in values.items():
        own, value = declared[name], as_tensor(value, name).flatten().to(box)
        if len(value) not in (1, len(own.unit)) or (own.positive and (value <= 0).any()):
            count = f", or {len(own.unit)} of them" if len(own.unit) > 1 else ""
            raise ValueError(
                f"{name} is {value.tolist()}. Give one {'positive ' * own.positive}number{count}, "
                "or None to estimate it."
            )
        values[name] = value.expand_as(own.unit)
    values = {name: declared[name].default for name in ("lengthscale", "outputscale")} | values
    return Hyperparameters(
        "rbf" if kernel == "auto" else kernel, values, box, straight, Calibration(**calibration), weight
    )


def leaves_shape_free(given: Mapping[str, Any]) -> bool:
    return given["kernel"] == "auto" and given.keys() <= {"kernel", "outputscale", "noise", "calibration"}


def members_from(
    scales: Scales, given: Mapping[str, Any], infer_noise: bool, infer_error: bool
) -> tuple[list[Hyperparameters], frozenset[str]]:
    """From the constructor's hyperparameters that are not None: the GPs, and what is left for `fit`."""
    first = {name: value for name, value in given.items() if name != "members"}
    members = [_member(scales, member) for member in (first, *given.get("members", ()))]
    if infer_noise and "noise" not in given:
        members[0] = members[0].updated(noise=declarations(scales)["noise"].default)
    free = {"outputscale", "calibration", *["noise"] * infer_noise, *["lengthscale"] * isinstance(given["kernel"], str)}
    free -= given.keys()
    if "sceptical" not in given:
        free |= {*["error"] * infer_error, *["error_length"] * bool(scales.errors and free)} - given.keys()
    if given["kernel"] == "auto":
        free |= {"kernel", *["shape"] * leaves_shape_free(given)}
    if len(members) > 1 and free:
        raise ValueError("members fixes a whole average. Pass all of model.hyperparameters, or leave members out.")
    return members, frozenset(free)


@torch.no_grad()
def as_arguments(members: Sequence[Hyperparameters]) -> dict[str, Any]:
    found = []
    for hyper in members:
        values = {
            name: value.item() if len(value) == 1 and name not in WARP else value.tolist()
            for name, value in hyper.values.items()
        }
        own: Any = hyper.kernel
        arguments = {"kernel": own, **values, "lengthscale": hyper.values["lengthscale"]}
        if not isinstance(own, str):
            arguments = {name: value for name, value in arguments.items() if name != "lengthscale"} | {
                "kernel": own.frozen()
            }
        if values.keys() - {"lengthscale", "outputscale", "noise"}:
            warp = {name: arguments.pop(name) for name in WARP if name in values}
            straight = {} if hyper.straight is None else {"straight": hyper.straight.tolist()}
            arguments["warp"] = {"box": hyper.box.tolist(), **warp, **straight}
        found.append(
            arguments
            | {"calibration": hyper.calibration._asdict()}
            | ({"weight": hyper.weight} if len(members) > 1 else {})
        )
    return found[0] | ({"members": found[1:]} if len(found) > 1 else {})
