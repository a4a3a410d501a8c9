"""Describe any model, ours or not, or some of its outputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from botorch.models import ModelListGP
from torch import Tensor

from gpytorch_kb.descriptions import Description, OwnDescription, StockDescription
from gpytorch_kb.inputs import ArrayLike, Column, Names, as_tensor, as_values, in_column_order
from gpytorch_kb.model import KnownBoundaryGP
from gpytorch_kb.processes.prediction import Prediction

PLANNED_OUTPUTS = 8


def describe(model: Any, bounds: ArrayLike = None) -> Description:
    found = OwnDescription.of(model) if isinstance(model, KnownBoundaryGP) else StockDescription.of(model)
    if found.X.ndim != 2 or len(getattr(model, "batch_shape", ())):
        raise ValueError("This model has a batch shape, as a fantasy model does. Pass an unbatched one.")
    if bounds is None:
        return found
    return replace(found, bounds=found.levels.bounds(bounds, found.X.shape[1], found.names, found.X).to(found.X))


def describe_some(model: Any) -> Description:
    """Of a model with at most `PLANNED_OUTPUTS` outputs, which stand for them all."""
    found = describe(model)
    if found.outputs <= PLANNED_OUTPUTS or model.state.fantasies:
        return found
    middles = [(2 * part + 1) * found.outputs // (2 * PLANNED_OUTPUTS) for part in range(PLANNED_OUTPUTS)]
    return describe(found.with_outputs(middles))


def describe_one(model: Any, output: Column | None, bounds: ArrayLike = None) -> Description:
    """Of one output, with predictions that have no dimension for it."""
    if not (found := describe(model, bounds)).several:
        return found
    if output is None:
        raise ValueError(f"The model has {found.outputs} outputs. Choose one with output=, by index or name.")
    index = found.output_index(output)
    own = describe(found.with_outputs([index]), found.bounds)

    def predict(*args: Any, **options: Any) -> Prediction:
        prediction = own.predict(*args, **options)
        return replace(prediction, mean=prediction.mean.flatten(), variance=prediction.variance.flatten())

    boundaries = tuple(each.known for each in model.state.spec.of(index))
    return replace(own, predict=predict, boundaries=boundaries)


class Outputs:
    """Any model's outputs side by side: a `KnownBoundaryGP`, a single-output GP, or a `ModelListGP` of those."""

    def __init__(self, model: Any, bounds: ArrayLike = None) -> None:
        models = list(model.models) if isinstance(model, ModelListGP) else [model]
        self.parts = [describe(each, bounds) for each in models]
        self.count = sum(part.outputs for part in self.parts)
        self.names: Names = getattr(model, "output_names", None)

    def among(self, places: Sequence[int]) -> tuple["Outputs", Tensor]:
        """Outputs that include these, and where they are among them. Leaving out the rest makes predictions cheaper."""
        whole, *others = self.parts
        if others or len(places) == self.count or whole.model.state.components:  # A blend needs every output anyway.
            return self, torch.tensor(places)
        return Outputs(whole.with_outputs(places)), torch.arange(len(places))

    def predict(self, X: ArrayLike) -> tuple[Tensor, Tensor]:
        """The `m x k` means and variances."""
        each = [part.predict(part.points(X, "X")) for part in self.parts]
        return torch.column_stack([own.mean for own in each]), torch.column_stack([own.variance for own in each])

    @torch.no_grad()
    def noise(self, X: ArrayLike) -> Tensor:
        """The `m x k` variances of further runs."""
        return torch.column_stack([part.source.noise_at(part.points(X, "X")).t() for part in self.parts])

    def correlation_root(self) -> Tensor | None:
        """`k x r`: what the outputs' errors have in common, unless they have separate models."""
        return self.parts[0].correlation_root() if len(self.parts) == 1 else None

    def held(self, values: Tensor) -> Tensor:
        """`... x k` values, within any `output_bounds`."""
        columns = values.split([part.outputs for part in self.parts], -1)
        return torch.cat([part.held(own) for part, own in zip(self.parts, columns, strict=True)], -1)

    def in_order(self, data: ArrayLike, name: str, allow_nan: bool = False) -> Tensor:
        """One number for each output, matched by name if both have names."""
        ordered = in_column_order(data, name, self.names if self.count > 1 else None, partial=allow_nan)
        ordered = list(ordered.values()) if isinstance(ordered, dict) else ordered
        return as_values(as_tensor(ordered, name, allow_nan).squeeze(), name, self.count, allow_nan, "outputs")
