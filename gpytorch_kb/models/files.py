"""The saved form of a model. Functions are not saved: their values at a few points are, to recognise them by."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from gpytorch_kb import storage
from gpytorch_kb.boundaries import KnownBoundary, KnownFunction, resolve_boundaries, signature
from gpytorch_kb.boundaries.layout import Layout
from gpytorch_kb.models.emulator import Emulator
from gpytorch_kb.models.hyperparameters import Hyperparameters
from gpytorch_kb.models.knowledge import Knowledge, Scales
from gpytorch_kb.models.runs import Derivatives, Runs

KIND, VERSION = "gpytorch_kb model", 1


def save(emulator: Emulator, path: str | os.PathLike) -> None:
    if emulator.fantasies:
        raise ValueError("A fantasy model cannot be saved. Save the model that it came from.")
    runs, knowledge, hyper = emulator.runs, emulator.knowledge, emulator.hyper
    probes, bounds, trend = knowledge.samples.probes, knowledge.scales.bounds, knowledge.trend
    stored_trend: Any = trend
    if isinstance(trend, KnownFunction):
        stored_trend = signature.of_function(trend, probes, bounds) if trend.constant is None else trend.constant
    content = {
        "runs": {"X": runs.X, "Y": runs.Y, "variance": runs.variance, "gradients": runs.gradients},
        "derivatives": [{"X": d.X, "values": d.values, "wrt": d.wrt, "variance": d.variance} for d in runs.derivatives],
        "names": emulator.names,
        "new_variance": emulator.new_variance,
        "scales": knowledge.scales._asdict(),
        "boundaries": signature.of_boundaries(knowledge.layout.given, probes, bounds),
        "trend": stored_trend,
        "hyperparameters": dict(hyper.state_dict()),
        "free": sorted(hyper.free),
        "choose_kernel": hyper.choose_kernel,
        "learn_warp": hyper.learn_warp,
        "trained": not hyper.untrained,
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
    elif given is not None and given != stored:
        raise ValueError(f"The model was saved with trend={stored!r}, not {given!r}. Leave trend out.")
    return stored if isinstance(stored, str) else KnownFunction(stored, "The trend")


def load(path: str | os.PathLike, boundaries: Iterable[KnownBoundary], trend: Any) -> Emulator:
    content = storage.read(path, KIND, VERSION)
    runs = Runs(**content["runs"], derivatives=tuple(Derivatives(**record) for record in content["derivatives"]))
    scales, names = Scales(**content["scales"]), content["names"]
    given = resolve_boundaries(boundaries, runs.X.shape[1], names)
    remedy = "Pass the same boundaries to load."
    layout = Layout(signature.recognise(given, content["boundaries"], scales.bounds, "The model", remedy))
    knowledge = Knowledge.at_scales(layout, _recognise_trend(trend, content["trend"], scales.bounds), scales)
    hyper = Hyperparameters(knowledge, "auto", None, None, None, None, True)
    hyper.load_state_dict(content["hyperparameters"])
    hyper.choose_kernel, hyper.learn_warp = content["choose_kernel"], content["learn_warp"]
    for name, parameter in hyper.named_parameters():
        parameter.requires_grad_(name.removeprefix("log_") in content["free"])
    if not content["trained"]:
        hyper.mark_untrained()
    return Emulator(runs, knowledge, hyper, names, content["new_variance"])
