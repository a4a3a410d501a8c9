"""Members as the constructor takes them, and as `model.hyperparameters` gives them back."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.inputs import as_bounds, as_tensor
from gpytorch_kb.members.errors import BoundaryErrors, Distrust
from gpytorch_kb.members.kernels import STATIONARY, Kernel
from gpytorch_kb.members.member import Member
from gpytorch_kb.members.noise import RunNoise
from gpytorch_kb.members.options import FitOptions, Learnt
from gpytorch_kb.members.part import PARTS, Part
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.members.variance import Calibration, Variance
from gpytorch_kb.members.warps import Bend, Growth, LogInputs, Stretch
from gpytorch_kb.state.stored import UsersKernel

KEYS = {"kernel", "lengthscale", "outputscale", "noise", "calibration", "warp", "parts", "weight"}
WARPS = {"stretch": Stretch, "bend": Bend, "growth": Growth}
"""The entries of `warp`, beside its box. Any other number of a member is under `parts`."""
AS_GIVEN = "Pass it as model.hyperparameters gives it."


def _positive(value: Any, name: str, like: Tensor) -> Tensor:
    numbers = as_tensor(value, name).flatten().to(like)
    if len(numbers) not in (1, len(like)) or (numbers <= 0).any():
        count = f", or {len(like)} of them" if len(like) > 1 else ""
        raise ValueError(f"{name} is {numbers.tolist()}. Give one positive number{count}, or None to estimate it.")
    return numbers.expand_as(like)


def _part(kind: str, numbers: Mapping[str, Any], like: Tensor) -> Part:
    if kind not in PARTS or {field.name for field in fields(PARTS[kind])} != numbers.keys():
        raise ValueError(f"parts has {kind!r} with {sorted(numbers)}, which is no part of a GP. {AS_GIVEN}")
    return PARTS[kind](**{name: as_tensor(value, name).flatten().to(like) for name, value in numbers.items()})


def _warps(warp: Mapping[str, Any], like: Tensor) -> list[Part]:
    if unknown := sorted(warp.keys() - WARPS.keys() - {"box"}):
        raise ValueError(f"warp has no entry {unknown[0]!r}. {AS_GIVEN}")
    found = {name: as_tensor(warp[name], name).flatten().to(like) for name in WARPS if name in warp}
    if wrong := [name for name, numbers in found.items() if len(numbers) not in (1, len(like))]:
        raise ValueError(f"{wrong[0]} is {found[wrong[0]].tolist()}. Give one number, or {len(like)} of them.")
    return [WARPS[name](numbers.expand_as(like)) for name, numbers in found.items() if numbers.any()]


def _kernel(given: Mapping[str, Any], problem: Problem) -> Kernel:
    kernel = given["kernel"]
    usual = problem.usual_lengthscale
    if isinstance(kernel, UsersKernel):
        if "lengthscale" in given:
            raise ValueError("A GPyTorch kernel has its own lengthscale. Set it there, and freeze it.")
        return kernel.part()
    name = "rbf" if kernel == "auto" else kernel
    if not issubclass(PARTS.get(name, Part), Kernel):
        choices = ["auto", *(kind.saved_as for kind in STATIONARY)]
        raise ValueError(f"kernel is {kernel!r}. Use one of {choices}, or a GPyTorch kernel.")
    lengthscale = _positive(given.get("lengthscale", usual), "lengthscale", usual)
    return _part(name, {"lengthscale": lengthscale, **given.get("parts", {}).get(name, {})}, usual)  # type: ignore[return-value]


def _member(given: Mapping[str, Any], problem: Problem) -> Member:
    if unknown := sorted(given.keys() - KEYS):
        raise TypeError(f"KnownBoundaryGP has no argument {unknown[0]!r}. See help(KnownBoundaryGP) for them all.")
    warp, calibration, others = (given.get(key, {}) for key in ("warp", "calibration", "parts"))
    if not all(isinstance(each, Mapping) for each in (warp, calibration, others)):
        raise ValueError("warp, calibration and parts are dicts. Pass them as model.hyperparameters gives them.")
    scales = problem.data.scales
    kernel = _kernel(given, problem)
    outputscale = _positive(given.get("outputscale", problem.variance), "outputscale", problem.variance)
    parts = [kernel, Variance(outputscale), *_warps(warp, scales.width)]
    others = {kind: numbers for kind, numbers in others.items() if kind != kernel.saved_as}
    if "noise" in given:
        parts.append(RunNoise(_positive(given["noise"], "noise", problem.variance)))
    parts += [_part(kind, numbers, scales.box) for kind, numbers in others.items()]
    box = as_bounds(warp.get("box", scales.box), len(scales.width)).to(scales.box)
    return Member.of(box, parts, Calibration(**calibration), given.get("weight", 1.0))


def leaves_shape_free(given: Mapping[str, Any]) -> bool:
    return given["kernel"] == "auto" and given.keys() <= {"kernel", "outputscale", "noise", "calibration"}


def _learnt(given: Mapping[str, Any], data: TrainingData, infers_noise: bool) -> Learnt:
    learnt = Learnt(
        kernel=given["kernel"] == "auto",
        lengthscale=isinstance(given["kernel"], str) and "lengthscale" not in given,
        outputscale="outputscale" not in given,
        calibration="calibration" not in given,
        noise=infers_noise and "noise" not in given,
        shape=leaves_shape_free(given),
    )
    if not data.scales.errors or given.get("parts", {}).keys() & {BoundaryErrors.saved_as, Distrust.saved_as}:
        return learnt
    errors = any(known.error == "infer" for known in data.layout.stated)
    return replace(learnt, errors=errors, error_lengths=errors or bool(learnt))


def members_from(given: Mapping[str, Any], data: TrainingData, infers_noise: bool) -> tuple[list[Member], Learnt]:
    """From the constructor's hyperparameters that are not None: the members, and what is left for `fit`."""
    problem = Problem(data, FitOptions(Learnt()))
    first = {key: given[key] for key in given.keys() - {"members"}}
    members = [_member(own, problem) for own in (first, *given.get("members", ()))]
    learnt = _learnt(given, data, infers_noise)
    if len(members) > 1 and learnt:
        raise ValueError("members fixes a whole average. Pass all of model.hyperparameters, or leave members out.")
    if learnt.noise:
        members[0] = members[0].with_parts(RunNoise.start(problem))
    return members, learnt


def _arguments(member: Member, own_kernel: UsersKernel | None) -> dict[str, Any]:
    parts = [part for part in member.parts if part.saved_as in PARTS]
    numbers = {part.saved_as: {name: value.tolist() for name, value in part.numbers().items()} for part in parts}
    found: dict[str, Any] = {"kernel": own_kernel.frozen() if own_kernel else member.kernel.saved_as}
    if own_kernel is None:
        found["lengthscale"] = member.kernel.lengthscale
        del numbers[member.kernel.saved_as]["lengthscale"]
    (found["outputscale"],) = numbers[Variance.saved_as].pop("outputscale")
    if member.run_noise is not None:
        (found["noise"],) = numbers[RunNoise.saved_as].pop("variance")
    warp: dict[str, Any] = {}
    for kind in (LogInputs, *WARPS.values()):
        warp |= numbers.pop(kind.saved_as, {})
    others = {kind: own for kind, own in numbers.items() if own}
    if warp or others:
        found["warp"] = {"box": member.box.tolist(), **warp}
    return found | ({"parts": others} if others else {}) | {"calibration": member.calibration._asdict()}


@torch.no_grad()
def as_arguments(members: Sequence[Member], own_kernel: UsersKernel | None = None) -> dict[str, Any]:
    if len(members) == 1:
        return _arguments(members[0], own_kernel)
    first, *others = (_arguments(member, own_kernel) | {"weight": member.weight} for member in members)
    return first | {"members": others}
