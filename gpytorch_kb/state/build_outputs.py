"""From the constructor's arguments to the state of a model with several outputs."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gpytorch_kb.boundaries import KnownBoundary, resolve_boundaries
from gpytorch_kb.boundaries.outputs import ForOutputs
from gpytorch_kb.data.table import Table
from gpytorch_kb.inputs import ArrayLike, Names, as_bounds, column_label, column_names
from gpytorch_kb.state.build import no_inputs
from gpytorch_kb.state.grouping import OutputsSpec
from gpytorch_kb.state.outputs import OutputsState


def output_count(train_Y: ArrayLike, boundaries: Any, bounds: ArrayLike) -> tuple[int, Names]:
    """How many outputs there are, and their names. With no runs, the boundaries say."""
    if train_Y is None and bounds is not None:
        box = as_bounds(bounds)
        whole = [
            each for each in resolve_boundaries(boundaries, box.shape[1], column_names(bounds)) if not each.outputs
        ]
        for each in whole[:1]:
            train_Y = (
                each.function.unchecked(each.project(box.mean(0).expand(2, -1)))
                if isinstance(each, KnownBoundary)
                else each.y
            )
            train_Y = train_Y if np.ndim(train_Y) != 2 or len(train_Y) > 1 else None
    names = column_names(train_Y)
    shape = (
        (0, len(names))
        if names
        else np.shape(train_Y)
        if hasattr(train_Y, "shape")
        else np.shape(train_Y[:1])
        if isinstance(train_Y, list | tuple)
        else ()
    )
    return shape[1] if len(shape) == 2 else 1, names


def build_outputs(
    given: tuple[Any, ...], boundaries: Any, count: int, output_names: Names, groups: Any = None, **options: Any
) -> OutputsState:
    """`given` is the constructor's inputs, outputs, variances and gradients."""
    X, Y, variance, gradients = given
    if options.pop("derivatives", ()):
        raise ValueError(
            "Derivatives are of one output. Give gradients as an (n, k, d) train_dY, or fit outputs apart."
        )
    names = column_names(X) or column_names(options.get("bounds"))
    X = no_inputs(options.get("bounds"), [], options.get("lengthscale"), names) if X is None else X
    labels = "train_X", "train_Y", "train_Yvar", "train_dY"
    table = Table.checked((X, Y, variance, gradients), labels, (None, count), names, output_names)
    if len(table.X) and (empty := table.missing().all(1)).any():
        output = column_label(int(empty.nonzero()[0]), output_names, "y")
        raise ValueError(f"The output {output} is missing from every run. Drop its column.")
    if options.get("bounds") is not None:
        options["bounds"] = as_bounds(options["bounds"], table.X.shape[1], names, table.X)
    if not (variance is None or isinstance(variance, str)):
        stated = (
            table
            if len(table.X)
            else Table.checked(
                (table.X.new_zeros(1, table.X.shape[1]), torch.zeros(1, count), variance, None),
                labels,
                (None, count),
                None,
                output_names,
            )
        )
        variance = stated.variance.masked_fill(stated.Y.isnan(), torch.nan).nanmean(0).nan_to_num(0.0)
    known = [ForOutputs(each, count, output_names) for each in resolve_boundaries(boundaries, table.X.shape[1], names)]
    spec = OutputsSpec(known, names, output_names, {k: v for k, v in options.items() if v is not None}, variance)
    return OutputsState(table, spec, spec.grouped(table) if groups is None else spec.regrouped(table, groups))
