"""The step from format 2, in which a member was a flat dict of named numbers, to format 3."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpytorch_kb.data.observations import Observations
from gpytorch_kb.data.output_bounds import read_output_bounds
from gpytorch_kb.data.scales import Scales
from gpytorch_kb.members.loudness import Loudness
from gpytorch_kb.members.part import PARTS
from gpytorch_kb.state.arguments import as_arguments
from gpytorch_kb.state.stored import decode

KERNELS = "rbf", "matern52", "matern32", "anova", "multiquadric", "radial_matern52"
"""A file had a kernel's place among these, or -1 for a user's own."""
LOGARITHMS = {"lengthscale", "outputscale", "noise", "gradient_noise", "sample_noise"}
LOGARITHMS |= {"error", "error_length", "sharpness", "reach", "slack"}
"""What it held as logarithms."""
LEAST_SQUARED_SIZE = 0.01

Numbers = Mapping[str, Tensor]


@dataclass(frozen=True, eq=False)
class GrowingNoise(Loudness, saved_as="growing_noise"):
    """In format 2, a run's standard deviation was a power of its own size. A further run had the typical one."""

    power: Tensor

    def of(self, rows: Observations, scales: Scales) -> Tensor:
        return (rows.values.square() / (scales.level**2 + scales.spread**2) + LEAST_SQUARED_SIZE) ** self.power


def _kernel(name: str, old: Numbers) -> dict[str, Numbers]:
    lengthscale = {"lengthscale": old["lengthscale"] * old.get("reach", 1)}
    if "directions" in old:
        return {
            "rotated_multiquadric": lengthscale | {key: old[key] for key in ("directions", "sharpness", "remainder")}
        }
    if "ridge" in old:
        return {"ridged_multiquadric": lengthscale | {"ridge": old["ridge"]}}
    if name == "anova":
        return {name: lengthscale | {"importance": old.get("importance", 0 * old["lengthscale"])}}
    return {name: lengthscale}


def _parts(kernel: str | None, old: Numbers, box: Tensor) -> dict[str, Numbers]:
    zeros = torch.zeros_like(box[0])
    one = box.new_ones(1)
    parts = {"variance": {"outputscale": old["outputscale"]}, **(_kernel(kernel, old) if kernel else {})}
    parts |= {name: {"variance": old[name]} for name in ("gradient_noise", "sample_noise") if name in old}
    parts |= {name: {name: old[name]} for name in ("bend", "growth") if name in old}
    if "noise" in old:
        parts["noise"] = {"variance": old["noise"]}
    if "noise_growth" in old:
        parts["growing_noise"] = {"power": old["noise_growth"]}
    if "stretch" in old:
        parts["stretch" if "growth" in old or kernel == "anova" else "log_inputs"] = {"stretch": old["stretch"]}
    if "straight" in old:
        parts["straightened_bend"] = {**parts.pop("bend"), "straight": old["straight"].flatten()}
    if "slack" in old:
        parts["slack"] = {"share": old["slack"][:1], "thickness": old["slack"][1:]}
    if "limits" in old:
        parts["limits"] = {"kinds": old["limits"], "tail": old.get("tail", zeros), "middle": old.get("middle", zeros)}
    if "plane" in old:
        parts["plane"] = {"tilt": old["plane"]}
    if "power" in old:
        headroom = one * (3.0 if old["power"] < 0 else 1e3)
        numbers = {"power": old["power"], "anchors": old["anchors"], "headroom": headroom}
        parts["box_cox" if old["power"] else "log"] = numbers
    if "departure" in old:
        numbers = {"approach": old.get("approach", zeros), "fade": old.get("fade", 0 * one), "size": old["departure"]}
        parts["detached" if "fade" in old else "one_sign" if old["departure"] else "departure"] = numbers | {
            "used": one
        }
    if "error_length" in old:
        parts["errors"] = {"variance": old.get("error", 0 * old["error_length"]), "length": old["error_length"]}
    if "sceptical" in old:
        parts["distrust"] = {"ignored": old["sceptical"]}
    return parts


def _tensors(kernel: str | None, old: Numbers, box: Tensor, setup: Tensor) -> dict[str, Tensor]:
    """As `stored.encode` gives them."""
    tensors = {"box": box, "setup": setup}
    for kind, numbers in _parts(kernel, old, box).items():
        for name, value in numbers.items():
            tensors[f"{kind}:{name}"] = value.log() if name in PARTS[kind].saved_as_logarithms else value
    return tensors


def _state_dict(old: Numbers) -> dict[str, Tensor]:
    members = defaultdict[str, dict[str, Tensor]](dict)
    new = {}
    for key, value in old.items():
        name, _, place = key.rpartition("_")
        if key.startswith("own_kernel."):
            new[key] = value
        else:
            members[place][name] = value.exp() if name in LOGARITHMS else value
    for place, numbers in members.items():
        kernel = int(numbers["setup"][0])
        setup = numbers["setup"][1:]
        tensors = _tensors(KERNELS[kernel] if kernel >= 0 else None, numbers, numbers["box"], setup)
        new |= {f"{place}:{key}": value for key, value in tensors.items()}
    return new


def _arguments(old: Mapping[str, Any]) -> dict[str, Any]:
    """Of an emulator of samples, which was saved as its `hyperparameters`."""
    members = []
    for given in (old, *old.get("members", ())):
        named = {key: given[key] for key in given.keys() - {"kernel", "members", "calibration", "warp"}}
        numbers = {
            key: torch.as_tensor(own, dtype=torch.float64) for key, own in (named | given.get("warp", {})).items()
        }
        box = numbers.pop("box", torch.arange(2.0).double()[:, None].expand(2, len(numbers["lengthscale"])))
        setup = box.new_tensor([given.get("weight", 1.0), *given["calibration"].values(), True])
        members.append(
            decode(_tensors(given["kernel"], {key: own.flatten() for key, own in numbers.items()}, box, setup))
        )
    return as_arguments(members)


def _options(old: Mapping[str, Any]) -> dict[str, Any]:
    free = old["free"]
    doubted = old["doubted"]
    learnt = {name: name in free for name in ("kernel", "lengthscale", "outputscale", "calibration", "noise", "shape")}
    return {
        **{key: old[key] for key in old.keys() - {"free"}},
        "learnt": learnt | {"errors": "error" in free, "error_lengths": "error_length" in free},
        "doubted": {
            "values": "noise" in doubted,
            "gradients": "gradient_noise" in doubted,
            "samples": "sample_noise" in doubted,
        },
    }


def _group(old: Mapping[str, Any], variance: Tensor, new_variance: float) -> dict[str, Any]:
    return {
        **{key: old[key] for key in old.keys() & {"outputs", "lead", "own kernel", "trained", "scales"}},
        "hyperparameters": _state_dict(old["hyperparameters"]),
        "options": _options(old["options"]),
        "surrogates": old["surrogates"] and [own and _arguments(own) for own in old["surrogates"]],
        "variance": variance,
        "new variance": new_variance,
    }


def _of_one_output(old: dict[str, Any]) -> dict[str, Any]:
    runs = old["runs"]
    new_variance = old["new_variance"]
    noise: Any = "infer" if math.isnan(new_variance) else runs["X"].new_tensor([new_variance])
    is_doubted = "noise" in old["options"]["doubted"]
    variance = (runs["variance"].nan_to_num(0.0) if is_doubted else runs["variance"])[:, None]
    return {
        "runs": {
            "X": runs["X"],
            "Y": runs["Y"][:, None],
            "variance": variance,
            "gradients": runs["gradients"][:, None],
        },
        "derivatives": old["derivatives"],
        "output names": runs.get("output_names"),
        "noise": None if is_doubted else noise,
        "arguments": {},
        "groups": [_group(old, runs["variance"][:, None], new_variance) | {"outputs": [0]}],
    }


def _of_outputs(old: dict[str, Any]) -> dict[str, Any]:
    X, Y, noise, gradients = old["table"]
    variance = noise if isinstance(noise, Tensor) else Y.new_tensor(0.0 if noise is None else math.nan)
    groups = []
    variance = variance.expand_as(Y)
    if isinstance(noise, Tensor) and len(X):
        noise = variance.masked_fill(Y.isnan(), math.nan).nanmean(0).nan_to_num(0.0)
    for group in old["groups"]:
        lead = group.get("lead", group["outputs"][0])
        if isinstance(noise, Tensor):
            groups.append(_group(group, variance[:, [lead]], noise[lead].item()))
        else:
            has_noise = noise is not None or any(key.rpartition("_")[0] == "noise" for key in group["hyperparameters"])
            own = math.nan if has_noise else 0.0
            groups.append(_group(group, X.new_full((len(X), 1), own), own))
    runs = {"X": X, "Y": Y, "variance": variance, "gradients": gradients}
    return {"runs": runs, "derivatives": [], "noise": noise, "groups": groups}


def to_format_3(content: dict[str, Any]) -> dict[str, Any]:
    migrated = _of_outputs(content) if "groups" in content else _of_one_output(content)
    content = content | migrated
    no_bounds = read_output_bounds(None, content["runs"]["Y"].shape[1], None)
    return content | {"components": {}, "output bounds": no_bounds, "levels": [], "failed": None, "version": 3}
