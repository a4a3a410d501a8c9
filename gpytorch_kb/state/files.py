"""The saved form of a model. Functions are not saved: their values at a few points are, to recognise them by."""

import math
import os
from collections.abc import Callable, Iterable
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
from gpytorch_kb.state.build import emulated, of_surrogates
from gpytorch_kb.state.current import ModelState
from gpytorch_kb.state.stored import StoredHyperparameters

KIND, VERSION = "gpytorch_kb model", 2


def save(state: ModelState, path: str | os.PathLike) -> None:
    if state.fantasies:
        raise ValueError("A fantasy model, or one with a batch shape, cannot be saved. Save the one it came from.")
    data, runs, stored = state.data, state.data.runs, state.stored
    probes, bounds, trend = data.samples.probes, data.scales.bounds, data.stated_trend
    stored_trend: Any = trend
    if isinstance(trend, KnownFunction):
        stored_trend = signature.of_function(trend, probes, bounds) if trend.constant is None else trend.constant
    content = {
        "runs": {"X": runs.X, "Y": runs.Y, "variance": runs.variance, "gradients": runs.gradients},
        "derivatives": [{"X": d.X, "values": d.values, "wrt": d.wrt, "variance": d.variance} for d in runs.derivatives],
        "names": data.names,
        "new_variance": data.new_variance,
        "scales": data.scales._asdict(),
        "boundaries": signature.of_boundaries(data.layout.originals, probes, bounds),
        "surrogates": of_surrogates(data.layout),
        "trend": stored_trend,
        "hyperparameters": dict(stored.state_dict()),
        "options": {name: sorted(v) if isinstance(v, frozenset) else v for name, v in stored.options._asdict().items()},
        "own kernel": stored.own_kernel and stored.own_kernel.record(),
        "trained": stored.fingerprint() != stored.unestimated,
    }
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


def load(path: str | os.PathLike, boundaries: Iterable[Any], trend: Any, build_kernel: Callable | None) -> ModelState:
    content = storage.read(path, KIND, VERSION)
    content = _from_version_1(content) if content["version"] == 1 else content
    runs = Runs(**content["runs"], derivatives=tuple(Derivatives(**record) for record in content["derivatives"]))
    scales, names, record = Scales(**content["scales"]), content["names"], content["own kernel"]
    kernel = build_kernel and build_kernel(runs.X)
    if (kernel and kernel.record()["structure"]) != (record and record["structure"]):
        saved = f"the kernel {record['structure']}. Pass one like it" if record else "a named kernel. Leave kernel out"
        raise ValueError(f"The model was saved with {saved}.")
    given: Any = resolve_boundaries(boundaries, runs.X.shape[1], names)
    given = signature.recognise(
        given, content["boundaries"], scales.bounds, "The model", "Pass the same boundaries to load.", rebuild=True
    )
    given = emulated(resolve_boundaries(given, runs.X.shape[1], names), scales.box, content["surrogates"])
    layout = Layout(given, bool(kernel and kernel.separate))
    trend = _recognise_trend(trend, content["trend"], scales.bounds)
    options = FitOptions(**content["options"])
    options = options._replace(free=frozenset(options.free), doubted=frozenset(options.doubted))
    stored = StoredHyperparameters([Hyperparameters(kernel or "rbf", {}, scales.box)], options, scales)
    stored.load_state_dict(content["hyperparameters"])
    if kernel:
        kernel.free, kernel.at_default = record["free"], set(record["at default"])
    stored.unestimated = None if content["trained"] else stored.fingerprint()
    return ModelState(TrainingData.at_scales(runs, layout, trend, scales, names, content["new_variance"]), stored)
