"""Known boundaries in Ax.

Ax transforms the data before any model exists. So the strategy leaves the metrics alone, and its first transform notes
what the parameters were, for the model to undo what the others do to them.
"""

import copy
import math
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from ax.adapter.registry import MBM_X_trans
from ax.adapter.transforms.base import Transform
from ax.adapter.transforms.derelativize import Derelativize
from ax.api.utils.generation_strategy_dispatch import choose_generation_strategy
from ax.api.utils.structs import GenerationStrategyDispatchStruct
from ax.core.parameter import DerivedParameter, FixedParameter
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.generators.torch.botorch_modular.surrogate import SurrogateSpec, submodel_input_constructor
from ax.generators.torch.botorch_modular.utils import ModelConfig
from ax.storage.botorch_modular_registry import register_model
from ax.storage.transform_registry import register_transform
from torch import Tensor

from gpytorch_kb.boundaries import BoundarySamples, KnownBoundary, KnownFunction, resolve_boundaries
from gpytorch_kb.boundaries.projected import known_on
from gpytorch_kb.model import KnownBoundaryGP

__all__ = ["generation_strategy"]


@dataclass
class _Study:
    boundaries: dict[str, list[Any]]
    parameters: dict[str, Any] = field(default_factory=dict)
    observed: Any = None

    @property
    def outline(self) -> str:
        return repr(sorted(self.boundaries.items()))


_STUDIES: dict[str, _Study] = {}
"""A saved Client holds a study's key and outline, since functions cannot be saved."""


def _study(key: str, outline: str) -> _Study:
    if key not in _STUDIES:
        if not (alike := [study for study in _STUDIES.values() if study.outline == outline]):
            raise ValueError(
                f"This Client was saved with the boundaries {outline}. Call generation_strategy with them first."
            )
        _STUDIES[key] = _Study(alike[-1].boundaries)
    return _STUDIES[key]


class NoteRawSpace(Transform):
    """It changes nothing."""

    def __init__(
        self, search_space: Any = None, experiment_data: Any = None, adapter: Any = None, config: Any = None
    ) -> None:
        super().__init__(search_space=search_space, experiment_data=experiment_data, adapter=adapter, config=config)
        study = _study(**config)
        study.parameters = {
            n: p.clone() for n, p in search_space.parameters.items() if not isinstance(p, DerivedParameter)
        }
        study.observed = experiment_data.observation_data["mean"].copy()
        if unknown := sorted(study.boundaries.keys() - set(study.observed.columns)):
            raise ValueError(
                f"There are boundaries for {unknown}, but the metrics with data are {[*study.observed.columns]}."
            )

    def transform_experiment_data(self, experiment_data: Any) -> Any:
        return experiment_data


class _Space:
    """The map from the model's columns to the experiment's parameters, in their own order and units."""

    def __init__(self, parameters: Mapping[str, Any], digest: Any) -> None:
        self.names, self.features = tuple(parameters), list(digest.feature_names)
        self.constants: dict[str, Any] = {
            name: own.value for name, own in parameters.items() if isinstance(own, FixedParameter)
        }
        self.logged = {name for name, own in parameters.items() if getattr(own, "log_scale", False)}
        for name, own in parameters.items():
            if not own.is_numeric or getattr(own, "is_hierarchical", False) or not self._follows(name, own, digest):
                raise ValueError(
                    f"Known boundaries cannot follow what Ax does to the parameter {name!r}. Use ranges, ordered "
                    "numeric choices and fixed numbers, on linear or log scales, and leave the transforms as they are."
                )
        self.box = self.raw(torch.tensor(digest.bounds, dtype=torch.float64).T)

    def _follows(self, name: str, parameter: Any, digest: Any) -> bool:
        if name not in self.features:
            return name in self.constants
        values = getattr(parameter, "values", None) or (parameter.lower, parameter.upper)
        ends = [self.place(name, end) for end in (min(values), max(values))]
        return np.allclose(ends, digest.bounds[self.features.index(name)], 1e-9, 0)

    def place(self, name: str, at: float) -> float:
        if name in self.logged and at < 0:
            raise ValueError(f"A boundary has {name} = {at}, but that parameter is on a log scale.")
        return at if name not in self.logged else math.log10(at) if at else -math.inf

    def raw(self, X: Tensor) -> Tensor:
        columns = {name: 10**x if name in self.logged else x for name, x in zip(self.features, X.T, strict=True)}
        columns |= {name: X.new_full(X.shape[:1], value) for name, value in self.constants.items()}
        return torch.stack([columns[name] for name in self.names], 1)

    def _values(self, boundary: KnownBoundary, X: Tensor) -> Tensor:
        return known_on(boundary, boundary.project(self.raw(X)), (), self.box)

    def moved(self, known: Any) -> Any:
        """A boundary or samples, in the model's columns."""
        moved = copy.copy(known)
        if isinstance(known, BoundarySamples):
            X = dict(zip(self.names, known.X.T, strict=True))
            if any((X[name] != value).any() for name, value in self.constants.items()):
                raise ValueError(f"{known} must hold the fixed parameters at their values, {self.constants}.")
            columns = [X[name].log10() if name in self.logged else X[name] for name in self.features]
            return BoundarySamples(torch.stack(columns, 1), known.y, known.error)
        fixed, sloped = {self.names[c]: at for c, at in known.fixed.items()}, [self.names[c] for c in known.wrt]
        if fixed.keys() & self.constants.keys() or (self.logged.intersection(sloped) and known.function.constant != 0):
            raise ValueError(f"{known} is on a fixed parameter, or gives a slope in one on a log scale. Leave it out.")
        moved.fixed = {self.features.index(name): self.place(name, at) for name, at in fixed.items()}
        moved.wrt = tuple(map(self.features.index, sloped))
        if known.function.constant is None:
            moved.function = KnownFunction(partial(self._values, known), known.function.name)
        return moved


class AxKnownBoundaryGP(KnownBoundaryGP):
    """The class by which Ax finds our arguments."""


@submodel_input_constructor.register(AxKnownBoundaryGP)
def _arguments(
    botorch_model_class: type, model_config: Any, dataset: Any, search_space_digest: Any, surrogate: Any
) -> dict[str, Any]:
    options, (metric,) = dict(model_config.model_options), dataset.outcome_names
    study, known = _study(**options.pop("study")), []
    if study.boundaries.get(metric):
        if not np.isin(dataset.Y.cpu().numpy(), study.observed[metric].to_numpy()).all():
            raise ValueError(
                f"Ax has transformed {metric!r}, which its boundaries cannot follow. Remove that transform."
            )
        space = _Space(study.parameters, search_space_digest)
        known = [*map(space.moved, resolve_boundaries(study.boundaries[metric], len(space.names), space.names))]
    bounds = torch.tensor(search_space_digest.bounds, dtype=torch.float64).T
    return {
        "train_X": dataset.X,
        "train_Y": dataset.Y,
        "boundaries": known,
        "train_Yvar": dataset.Yvar,
        "bounds": bounds,
    } | options


register_model(AxKnownBoundaryGP)
register_transform(NoteRawSpace)


def generation_strategy(
    boundaries: Mapping[str, Any], initialization_budget: int = 5, seed: int | None = None, **options: Any
) -> GenerationStrategy:
    """A strategy for `Client.set_generation_strategy`: a few space-filling trials, then Ax's own acquisition functions.

    Args:
        boundaries: Each metric's boundaries and samples, in the parameters' own names and units. A function gets the
            parameters in the order in which they were configured. Other metrics get a model with none.
        initialization_budget: The trials before the model is used, counting any that the experiment already has.
        seed: Seeds those.
        **options: `kernel`, `trend`, `log_output` or `average`, as for `KnownBoundaryGP`.

    Example:
        >>> no_drag = KnownBoundary.from_frame({"drag": 0.0}, lambda x: x["speed"] ** 2 / 9.81)
        >>> generation_strategy({"range": [no_drag]}).name
        'Center+Sobol+MBM:KnownBoundaryGP'
    """
    if not isinstance(boundaries, Mapping):
        raise TypeError('Give the boundaries by metric, such as {"cost": [boundary]}.')
    if options.keys() - {"kernel", "trend", "log_output", "average"} or any(map(callable, options.values())):
        raise ValueError(
            f"Ax must save the options {list(options)} as text. Give only named kernels, trends and flags."
        )
    study = _Study(
        {metric: list(own) if isinstance(own, list | tuple) else [own] for metric, own in boundaries.items()}
    )
    _STUDIES[key := uuid.uuid4().hex] = study
    label = {"key": key, "outline": study.outline}
    config = ModelConfig(AxKnownBoundaryGP, {"study": label, **options}, name="KnownBoundaryGP")
    plan = GenerationStrategyDispatchStruct("custom", initialization_budget, seed)
    strategy = choose_generation_strategy(plan, config)
    arguments = strategy.nodes_by_name["MBM"].generator_specs[0].generator_kwargs
    arguments["surrogate_spec"] = SurrogateSpec([config], allow_batched_models=False)
    arguments["transforms"] = [NoteRawSpace, *MBM_X_trans, Derelativize]
    arguments["transform_configs"] = arguments["transform_configs"] | {"NoteRawSpace": label}
    return strategy
