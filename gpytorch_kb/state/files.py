"""The saved form of a model. Functions are not saved: their values at a few points are, to recognise them by."""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gpytorch_kb import storage
from gpytorch_kb.boundaries import KnownFunction, resolve_boundaries, signature
from gpytorch_kb.boundaries.layout import Layout
from gpytorch_kb.data.runs import Derivatives, Runs
from gpytorch_kb.data.scales import Scales
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.hyperparameters import Hyperparameters
from gpytorch_kb.fitting.pool import FitOptions
from gpytorch_kb.state.base import State
from gpytorch_kb.state.build import emulated
from gpytorch_kb.state.build_outputs import build_outputs
from gpytorch_kb.state.current import ModelState
from gpytorch_kb.state.outputs import OutputsState
from gpytorch_kb.state.stored import StoredHyperparameters

KIND, VERSION = "gpytorch_kb model", 2


def _of_trend(data: TrainingData) -> Any:
    if not isinstance(trend := data.stated_trend, KnownFunction):
        return trend
    return signature.of_function(trend, data.samples.probes) if trend.constant is None else trend.constant


def _of_fit(state: ModelState) -> dict[str, Any]:
    stored = state.stored
    return {
        "surrogates": state.surrogates(),
        "hyperparameters": dict(stored.state_dict()),
        "options": {name: sorted(v) if isinstance(v, frozenset) else v for name, v in stored.options._asdict().items()},
        "own kernel": stored.own_kernel and stored.own_kernel.record(),
        "trained": stored.fingerprint() != stored.unestimated,
        "scales": state.data.scales._asdict(),
    }


def _of_outputs(state: OutputsState) -> dict[str, Any]:
    spec, table = state.spec, state.table
    if any(len(each.place) != each.count for each in spec.known):
        raise ValueError("The boundaries of a subset of outputs still give them all. Save the whole model.")
    return {
        "table": (
            table.X,
            table.Y,
            table.variance if isinstance(spec.noise, Tensor) and len(table.X) else spec.noise,
            table.gradients,
        ),
        "output names": spec.output_names,
        "arguments": {key: v for key, v in spec.options.items() if not callable(v)},
        "groups": [own | _of_fit(group.state) for own, group in zip(state.outline(), state.groups, strict=True)],
    }


def _of_one(state: ModelState) -> dict[str, Any]:
    runs = state.data.runs
    return _of_fit(state) | {
        "runs": {
            "X": runs.X,
            "Y": runs.Y,
            "variance": runs.variance,
            "gradients": runs.gradients,
            "output_names": runs.output_names,
        },
        "derivatives": [{"X": d.X, "values": d.values, "wrt": d.wrt, "variance": d.variance} for d in runs.derivatives],
        "new_variance": state.data.new_variance,
    }


def save(state: Any, path: str | os.PathLike) -> None:
    if state.fantasies:
        raise ValueError("A fantasy model, or one with a batch shape, cannot be saved. Save the one it came from.")
    content = _of_outputs(state) if state.output_shape else _of_one(state)
    boundaries = signature.of_boundaries(state.boundaries, state.data.samples.probes)
    content |= {"names": state.data.names, "boundaries": boundaries, "trend": _of_trend(state.data)}
    storage.write(path, KIND, VERSION, content)


def _recognise_trend(given: Any, stored: Any, bounds: Tensor) -> str | KnownFunction:
    if isinstance(stored, dict):
        if not callable(given) or not signature.matches(KnownFunction(given, "The trend"), stored, bounds):
            fault = "the one passed gives other values" if callable(given) else "none was passed"
            raise ValueError(
                f"The model was saved with a function as its trend, but {fault}. Pass the same one as trend."
            )
        stored = given
    elif given is not None and given != stored and (given, stored) != ("constant", "auto"):
        raise ValueError(f"The model was saved with trend={stored!r}, not {given!r}. Leave trend out.")
    return stored if isinstance(stored, str) else KnownFunction(stored, "The trend")


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """Its outputscale included the calibration, and its warp was straight from the box's faces on."""
    old = content["hyperparameters"]
    new = {name: old[f"log_{name}"].flatten() for name in ("lengthscale", "outputscale", "noise")}
    new |= {name: old[name] for name in ("box", "bend", "growth") if old[name].any()}
    new |= {"slack": old["slack"].log()} if old["slack"].all() else {}
    new["setup"] = old["box"].new_tensor([old["kernel"], 1, 1, old["student"], content["trained"]])
    if not (inferred := math.isnan(content["new_variance"])):
        del new["noise"]
    # The straight line stays wherever predictions inside the bounds depend on it.
    sites = [content["scales"]["bounds"], content["runs"]["X"], *(record["X"] for record in content["derivatives"])]
    used = torch.cat([*sites, *(record["points"] for record in content["boundaries"])])
    if (
        straight := torch.stack([used.amin(0) < old["box"][0], used.amax(0) > old["box"][1]]) & (old["bend"] != 0)
    ).any():
        new["straight"] = straight.double()
    free = [*content["free"], "calibration", *["kernel"] * content["choose_kernel"], *["shape"] * content["learn_warp"]]
    doubted = ["gradient_noise", *["noise"] * (not inferred and not content["new_variance"])]
    return content | {
        "hyperparameters": {f"{name}_0": value for name, value in new.items()},
        "options": {"free": free, "doubted": doubted},
        "trend": "auto" if content["trend"] == "constant" else content["trend"],
        "own kernel": None,
        "surrogates": None,
    }


def _stored(record: dict[str, Any], build_kernel: Callable | None, scales: Scales) -> StoredHyperparameters:
    kernel, own = build_kernel and build_kernel(scales.box), record["own kernel"]
    if (kernel and kernel.record()["structure"]) != (own and own["structure"]):
        saved = f"the kernel {own['structure']}. Pass one like it" if own else "a named kernel. Leave kernel out"
        raise ValueError(f"The model was saved with {saved}.")
    options = FitOptions(**record["options"])
    options = options._replace(free=frozenset(options.free), doubted=frozenset(options.doubted))
    stored = StoredHyperparameters([Hyperparameters(kernel or "rbf", {}, scales.box)], options, scales)
    stored.load_state_dict(record["hyperparameters"])
    if kernel:
        kernel.free, kernel.at_default = own["free"], set(own["at default"])
    stored.unestimated = None if record["trained"] else stored.fingerprint()
    return stored


def _outputs_from(content: dict[str, Any], given: list[Any], trend: Any, build_kernel: Callable | None) -> OutputsState:
    (X, Y, variance, gradients), names, records = content["table"], content["names"], content["groups"]
    stored = [_stored(record, build_kernel, Scales(**record["scales"])) for record in records]
    outline = [{key: r[key] for key in r.keys() & {"outputs", "lead"}} for r in records]
    for own, record in zip(outline, records, strict=True):
        own |= {"samples": record["surrogates"]} if record["surrogates"] else {}
    arguments = content["arguments"] | {"trend": trend} | ({"kernel": build_kernel} if build_kernel else {})
    runs = dict(zip(names, X.T, strict=True)) if names else X, Y, variance, gradients
    state = build_outputs(runs, given, Y.shape[1], content["output names"], outline, **arguments)
    for number, (group, record) in enumerate(zip(state.groups, records, strict=True)):
        data = replace(group.state.data, scales=Scales(**record["scales"]))
        state.groups[number] = group._replace(state=ModelState(data, stored[number]).with_stored_noise())
    return state


def load(path: str | os.PathLike, boundaries: Iterable[Any], trend: Any, build_kernel: Callable | None) -> State:
    content = storage.read(path, KIND, VERSION)
    content = _from_version_1(content) if content["version"] == 1 else content
    scales, names = Scales(**content.get("groups", [content])[0]["scales"]), content["names"]
    given: Any = resolve_boundaries(boundaries, len(scales.width), names)
    remedy = "Pass the same boundaries to load."
    given = signature.recognise(given, content["boundaries"], scales.bounds, "The model", remedy, rebuild=True)
    known_trend = _recognise_trend(trend, content["trend"], scales.bounds)
    if "groups" in content:
        return _outputs_from(content, given, trend if callable(trend) else content["trend"], build_kernel)
    stored = _stored(content, build_kernel, scales)
    runs = Runs(**content["runs"], derivatives=tuple(Derivatives(**record) for record in content["derivatives"]))
    given = emulated(resolve_boundaries(given, len(scales.width), names), scales.box, content["surrogates"])
    layout = Layout(given, bool(stored.own_kernel and stored.own_kernel.separate))
    return ModelState(TrainingData.at_scales(runs, layout, known_trend, scales, names, content["new_variance"]), stored)
