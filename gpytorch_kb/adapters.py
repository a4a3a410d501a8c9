"""One description of any model, ours or not, for designs, diagnostics and plots."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from botorch.models import ModelListGP
from torch import Tensor

from gpytorch_kb.hosts.stock import StockGP
from gpytorch_kb.inputs import (
    ArrayLike,
    Column,
    Names,
    as_tensor,
    as_values,
    column_index,
    in_column_order,
    require_unambiguous,
)
from gpytorch_kb.levels import NO_LEVELS, Levels
from gpytorch_kb.model import KnownBoundaryGP
from gpytorch_kb.processes.prediction import Prediction, runs_about
from gpytorch_kb.state.joint import correlation_of
from gpytorch_kb.state.state import State

PLANNED_OUTPUTS = 8


class Description(NamedTuple):
    """Everything in it is in the simulator's units."""

    X: Tensor
    """The `n x d` inputs of the runs."""
    bounds: Tensor
    boundaries: tuple[Any, ...]
    """Boundaries and samples."""
    names: Names
    predict: Callable[..., Prediction]
    source: State | StockGP
    """It gives the `process`, fitted or not, and the noise of further runs."""

    @property
    def several(self) -> bool:
        """Whether the process has a batch of outputs."""
        return bool(getattr(self.source, "output_shape", ()))

    @property
    def levels(self) -> Levels:
        return self.source.spec.levels if isinstance(self.source, State) else NO_LEVELS

    @property
    def failed(self) -> Tensor:
        return self.source.runs.failed if isinstance(self.source, State) else self.X[:0]

    def points(self, X: ArrayLike, name: str) -> Tensor:
        levels = self.source.spec.reachable if isinstance(self.source, State) else NO_LEVELS
        return levels.points(X, name, self.X.shape[1], self.names).to(self.X.device)


def describe(model: Any, bounds: ArrayLike = None) -> Description:
    if isinstance(model, KnownBoundaryGP):
        found = Description(
            model.state.runs.X, model.bounds, model.boundaries, model.input_names, model.predict, model.state
        )
    else:
        stock = StockGP(model)
        found = Description(stock.X, stock.bounds, stock.boundaries, None, stock.predict, stock)
    if found.X.ndim != 2 or len(getattr(model, "batch_shape", ())):
        raise ValueError("This model has a batch shape, as a fantasy model does. Pass an unbatched one.")
    if bounds is None:
        return found
    return found._replace(bounds=found.levels.bounds(bounds, found.X.shape[1], found.names, found.X).to(found.X))


def describe_some(model: Any) -> Description:
    """Of a model with at most `PLANNED_OUTPUTS` outputs, which stand for them all."""
    if (
        isinstance(model, KnownBoundaryGP)
        and (count := model.num_outputs) > PLANNED_OUTPUTS
        and not model.state.fantasies
    ):
        model = model.at_places([(2 * k + 1) * count // (2 * PLANNED_OUTPUTS) for k in range(PLANNED_OUTPUTS)])
    return describe(model)


def describe_one(model: Any, output: Column | None, bounds: ArrayLike = None) -> Description:
    """Of one output, with predictions that have no dimension for it."""
    if not (found := describe(model, bounds)).several:
        return found
    if output is None:
        raise ValueError(f"The model has {model.num_outputs} outputs. Choose one with output=, by index or name.")
    index = output_index(model, output)
    own = describe(model.at_places([index]), found.bounds)

    def predict(*args: Any, **options: Any) -> Prediction:
        prediction = own.predict(*args, **options)
        return replace(prediction, mean=prediction.mean.flatten(), variance=prediction.variance.flatten())

    boundaries = tuple(each.known for each in model.state.spec.of(index))
    return own._replace(predict=predict, boundaries=boundaries)


def output_index(model: KnownBoundaryGP, output: Column) -> int:
    require_unambiguous([output], "output", model.output_names)
    return column_index(output, "output", model.num_outputs, model.output_names, "outputs")


class Outputs:
    """Any model's outputs side by side: a `KnownBoundaryGP`, a single-output GP, or a `ModelListGP` of those."""

    def __init__(self, model: Any, bounds: ArrayLike = None) -> None:
        models = list(model.models) if isinstance(model, ModelListGP) else [model]
        self.parts = [describe(each, bounds) for each in models]
        self.count = getattr(model, "num_outputs", 1)
        self.names: Names = getattr(model, "output_names", None)

    @property
    def _state(self) -> State | None:
        """If one model of ours has all the outputs."""
        source = self.parts[0].source
        return source if len(self.parts) == 1 and isinstance(source, State) else None

    def predict(self, X: ArrayLike) -> tuple[Tensor, Tensor]:
        """The `m x k` means and variances."""
        each = [part.predict(part.points(X, "X")) for part in self.parts]
        return torch.column_stack([own.mean for own in each]), torch.column_stack([own.variance for own in each])

    @torch.no_grad()
    def noise(self, X: ArrayLike) -> Tensor:
        """The `m x k` variances of further runs."""
        return torch.column_stack([part.source.noise_at(part.points(X, "X")).t() for part in self.parts])

    def runs(self, X: Tensor, means: Tensor, normal: Tensor) -> Tensor:
        """Runs about `P x m x k` means, by `m` standard normal numbers. They have the skew that `predict` states."""
        if not (noise := self.noise(X)).any():
            return means
        if (state := self._state) is None:
            return means + noise.sqrt() * normal[:, None]
        shape = *state.output_shape, len(X)
        found = runs_about(state.process(), X, noise.T.reshape(shape), means.mT.reshape(-1, *shape), normal)
        return self.held(found.view(means.mT.shape).mT)

    def correlation_root(self) -> Tensor | None:
        """`k x r`: what the outputs' errors have in common, unless they have separate models."""
        if self.count == 1:
            return self.parts[0].X.new_ones(1, 1)
        if (state := self._state) is None:
            return None
        correlation = correlation_of(state)
        return (1 - correlation.independent) ** 0.5 * correlation.U

    def held(self, values: Tensor) -> Tensor:
        """`... x k` values, within any `output_bounds`."""
        state = self._state
        return values if state is None else values.clamp(*state.output_bounds())

    def in_order(self, data: ArrayLike, name: str, allow_nan: bool = False) -> Tensor:
        """One number for each output, matched by name if both have names."""
        ordered = in_column_order(data, name, self.names if self.count > 1 else None, partial=allow_nan)
        ordered = list(ordered.values()) if isinstance(ordered, dict) else ordered
        return as_values(as_tensor(ordered, name, allow_nan).squeeze(), name, self.count, allow_nan, "outputs")
