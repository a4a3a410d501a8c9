"""The saved form of a model. Functions are not saved: their values at a few points are, to recognise them by."""

import os
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from torch import Tensor

from gpytorch_kb import storage
from gpytorch_kb.boundaries import KnownFunction, resolve_boundaries, signature
from gpytorch_kb.boundaries.layout import Layout
from gpytorch_kb.boundaries.outputs import ForOutputs
from gpytorch_kb.data.runs import Derivatives, Runs
from gpytorch_kb.data.scales import Scales
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.levels import Levels
from gpytorch_kb.members.options import Doubted, FitOptions, Learnt
from gpytorch_kb.state.build_group import emulated
from gpytorch_kb.state.components import Components
from gpytorch_kb.state.format_1 import to_format_2
from gpytorch_kb.state.format_2 import to_format_3
from gpytorch_kb.state.group import Group
from gpytorch_kb.state.shared import SharedGroup
from gpytorch_kb.state.spec import Spec
from gpytorch_kb.state.state import State
from gpytorch_kb.state.stored import StoredMembers, UsersKernel

KIND, VERSION = "gpytorch_kb model", 3
MIGRATIONS = {1: to_format_2, 2: to_format_3}

Record = dict[str, Any]
KernelBuilder = Callable[[Tensor], UsersKernel]


def _of_trend(data: TrainingData) -> Record | str | float:
    if not isinstance(trend := data.stated_trend, KnownFunction):
        return trend
    return signature.of_function(trend, data.samples.probes) if trend.constant is None else trend.constant


def _of_group(group: Group) -> Record:
    stored = group.stored
    return group.outline() | {
        "hyperparameters": dict(stored.state_dict()),
        "options": asdict(stored.options),
        "own kernel": stored.own_kernel and stored.own_kernel.record(),
        "trained": not stored.is_at_defaults,
        "surrogates": group.surrogates(),
        "scales": {name: own for name, own in group.data.scales._asdict().items() if name != "levels"},
        "variance": group.data.runs.variance,
        "new variance": group.data.new_variance,
    }


def record(state: State) -> Record:
    if state.fantasies:
        raise ValueError("A fantasy model, or one with a batch shape, cannot be saved. Save the one it came from.")
    runs = state.runs
    spec = state.spec
    if any(len(each.place) != each.count for each in spec.known):
        raise ValueError("The boundaries of a subset of outputs still give them all. Save the whole model.")
    regrouping = spec.options if state.output_shape else {}  # One output is never grouped again.
    return {
        "version": VERSION,
        "runs": {"X": runs.X, "Y": runs.Y, "variance": runs.variance, "gradients": runs.gradients},
        "failed": runs.failed,
        "derivatives": [{"X": d.X, "values": d.values, "wrt": d.wrt, "variance": d.variance} for d in runs.derivatives],
        "names": spec.names,
        "output names": spec.output_names,
        "levels": spec.levels.record(),
        "noise": spec.noise,
        "output bounds": spec.output_bounds,
        "arguments": {key: value for key, value in regrouping.items() if not callable(value)},
        "boundaries": signature.of_boundaries(state.boundaries, state.data.samples.probes),
        "trend": _of_trend(state.data),
        "groups": [*map(_of_group, state.groups)],
        "components": state.components.numbers(),
    }


def save(state: State, path: str | os.PathLike) -> None:
    storage.write(path, KIND, VERSION, record(state))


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


def _stored(record: Record, build_kernel: KernelBuilder | None) -> StoredMembers:
    kernel = build_kernel(record["scales"]["box"]) if build_kernel else None
    own = record["own kernel"]
    if (kernel and kernel.record()["structure"]) != (own and own["structure"]):
        saved = f"the kernel {own['structure']}. Pass one like it" if own else "a named kernel. Leave kernel out"
        raise ValueError(f"The model was saved with {saved}.")
    if kernel:
        kernel.free = own["free"]
        kernel.at_default = set(own["at default"])
    options = record["options"]
    options = FitOptions(**options | {"learnt": Learnt(**options["learnt"]), "doubted": Doubted(**options["doubted"])})
    return StoredMembers.holding(record["hyperparameters"], options, kernel, record["trained"])


def _group(record: Record, runs: Runs, spec: Spec, build_kernel: KernelBuilder | None) -> Group:
    stored = _stored(record, build_kernel)
    scales = Scales(**record["scales"], levels=spec.levels)
    outputs = np.array(record["outputs"])
    lead = record.get("lead", record["outputs"][0])
    known = resolve_boundaries(
        [each.of_one(lead) for each in spec.of(lead)], len(scales.width), spec.names, spec.levels
    )
    is_separate = bool(stored.own_kernel and stored.own_kernel.separate)
    layout = Layout(emulated(known, scales.box, spec.levels, record["surrogates"]), is_separate)
    own = replace(runs.of([lead]), variance=record["variance"])
    data = TrainingData.at_scales(own, layout, spec.options["trend"], scales, spec.names, record["new variance"])
    return (SharedGroup if "lead" in record else Group)(outputs, lead, data, stored)


def saved_among(boundaries: Iterable[Any], content: Record) -> list[Any]:
    """Of the boundaries of several models, those that this one has."""
    names = content["names"]
    dim = content["runs"]["X"].shape[1]
    levels = Levels.from_record(content["levels"])
    bounds = content["groups"][0]["scales"]["bounds"]
    return signature.those_of(resolve_boundaries(boundaries, dim, names, levels), content["boundaries"], bounds)


def read(path: str | os.PathLike) -> Record:
    return storage.read(path, KIND, VERSION)


def restored(content: Record, boundaries: Iterable[Any], trend: Any, build_kernel: KernelBuilder | None) -> State:
    while content["version"] < VERSION:
        content = MIGRATIONS[content["version"]](content)
    derivatives = tuple(Derivatives(**own) for own in content["derivatives"])
    runs = Runs(**content["runs"], derivatives=derivatives, failures=content["failed"])
    levels = Levels.from_record(content["levels"])
    names = content["names"]
    output_names = content["output names"]
    dim = runs.X.shape[1]
    bounds = content["groups"][0]["scales"]["bounds"]
    remedy = "Pass the same boundaries to load."
    passed = resolve_boundaries(boundaries, dim, names, levels)
    given = signature.recognise(passed, content["boundaries"], bounds, "The model", remedy, rebuild=True)
    known = [ForOutputs(each, runs.Y.shape[1], output_names) for each in resolve_boundaries(given, dim, names, levels)]
    options = content["arguments"] | {"trend": _recognise_trend(trend, content["trend"], bounds)}
    options |= {"kernel": build_kernel} if build_kernel else {}
    spec = Spec(known, names, output_names, options, content["noise"], content["output bounds"], levels)
    groups = [_group(own, runs, spec, build_kernel) for own in content["groups"]]
    return State(runs, spec, groups, components=Components(content["components"]))
