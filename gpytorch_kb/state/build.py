"""From the constructor's arguments to a model's state."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.boundaries import KnownBoundary, resolve_boundaries
from gpytorch_kb.boundaries.outputs import ForOutputs
from gpytorch_kb.data.output_bounds import read_output_bounds, require_within
from gpytorch_kb.data.reading import CONSTRUCTOR, Columns, Tables, read_runs, read_variances, warn_of_failures
from gpytorch_kb.data.runs import Derivatives, Runs
from gpytorch_kb.declared import named_inputs, read_box, read_levels
from gpytorch_kb.inputs import ArrayLike, Names, as_points, as_tensor, column_label, column_names, require_same_order
from gpytorch_kb.levels import Levels
from gpytorch_kb.state.components import Components
from gpytorch_kb.state.grouping import grouped, regrouped
from gpytorch_kb.state.spec import Spec
from gpytorch_kb.state.state import State


def _on_a_boundary(boundaries: Sequence[Any], box: Tensor) -> ArrayLike:
    """With no runs, something shaped like their outputs: what the first boundary of them all gives."""
    whole = [each for each in boundaries if not each.outputs]
    if not whole:
        return None
    if not isinstance(first := whole[0], KnownBoundary):
        return first.y
    values = first.function.unchecked(first.project(box.mean(0).expand(2, -1)))
    return values if np.ndim(values) != 2 or len(values) > 1 else None


def _outputs(Y: ArrayLike) -> tuple[int, Names]:
    """How many there are, and their names."""
    if names := column_names(Y):
        return len(names), names
    shape: Sequence[int] = np.shape(Y[:1]) if isinstance(Y, list | tuple) else getattr(Y, "shape", ())
    name = getattr(Y, "name", None)  # That of a series.
    return max(shape[1], 1) if len(shape) == 2 else 1, (name,) if name and isinstance(name, str) else None


def _no_inputs(derivatives: Sequence[Derivatives], lengthscale: ArrayLike) -> Tensor:
    """An empty `0 x d` table, where something says what d is."""
    if derivatives:
        return derivatives[0].X[:0]
    if lengthscale is not None and (lengths := as_tensor(lengthscale, "lengthscale")).ndim:
        return lengths.new_empty(0, lengths.numel())
    raise ValueError("With no runs, the model needs bounds: a (2, d) box of the inputs of interest.")


def _noise(variance: ArrayLike, runs: Runs, columns: Columns) -> Tensor | str | None:
    """As for `Spec`. A further run has the mean of the variances stated."""
    if variance is None or isinstance(variance, str):
        return variance
    if not len(runs.X):
        return read_variances(variance, CONSTRUCTOR.variance, 1, columns, torch.tensor([False]))[0].to(runs.X)
    return runs.variance.masked_fill(runs.Y.isnan(), torch.nan).nanmean(0).nan_to_num(0.0)


def _with_derivatives(runs: Runs, derivatives: Sequence[Derivatives], names: Names, levels: Levels) -> Runs:
    if derivatives and runs.Y.shape[1] > 1:
        raise ValueError(
            "Derivatives are of one output. Give gradients as an (n, k, d) train_dY, or fit outputs apart."
        )
    resolved = (extra.resolved(runs.X.shape[1], names, runs.X.device, levels) for extra in derivatives)
    return replace(runs, derivatives=tuple(resolved))


def _input_names(X: ArrayLike, bounds: ArrayLike, levels: Any, derivatives: Sequence[Derivatives]) -> Names:
    """From the first of these that has any."""
    of_derivatives = next((extra.names for extra in derivatives if extra.names), None)
    return column_names(X) or named_inputs(bounds, levels) or of_derivatives


def _usable(runs: Runs, has_bounds: bool, output_names: Names) -> Runs:
    """Without its rows if they have all failed. It is refused if no model can be built from it."""
    have_all_failed = len(runs.failed) and runs.lacking_all.all()
    if have_all_failed and not has_bounds:
        raise ValueError(f"{CONSTRUCTOR.Y} is NaN in every row, so the model needs bounds: a (2, d) box of the inputs.")
    if have_all_failed:
        return replace(runs.at(~runs.lacking_all), failures=runs.failed)
    if runs.Y.shape[1] > 1 and len(runs.X) and (empty := runs.missing().all(1)).any():
        output = column_label(int(empty.nonzero()[0]), output_names, "y")
        raise ValueError(f"The output {output} is missing from every run. Drop its column.")
    return runs


def build_state(
    given: Tables,
    boundaries: Sequence[Any] = (),
    derivatives: Sequence[Derivatives] = (),
    bounds: ArrayLike = None,
    output_bounds: Any = None,
    levels: Any = None,
    groups: Sequence[Any] | None = None,
    components: Mapping[str, Any] | None = None,
    **options: Any,
) -> State:
    """The `options` are those of `build_group`."""
    if not all(isinstance(extra, Derivatives) for extra in derivatives):
        raise TypeError("derivatives takes Derivatives(X, values, wrt) objects. Pass gradients at train_X as train_dY.")
    if given.X is None and bounds is None and named_inputs({}, levels):
        bounds = {}  # Every input has levels.
    names = _input_names(given.X, bounds, levels, derivatives)
    if given.X is None and bounds is not None:
        box, levels, names = read_box(bounds, levels, names)
        given = given._replace(X=box[:0])
    elif given.X is None:
        given = given._replace(X=_no_inputs(derivatives, options.get("lengthscale")))
    levels = read_levels(levels, given.X, CONSTRUCTOR.X, names)
    dim = as_points(levels.encoded(given.X, CONSTRUCTOR.X, names), CONSTRUCTOR.X, None, names, copy=False).shape[1]
    boundaries = resolve_boundaries(boundaries, dim, names, levels)
    if given.Y is None and given.gradients is None and bounds is not None:
        count, output_names = _outputs(_on_a_boundary(boundaries, levels.bounds(bounds, dim, names)))
    else:
        count, output_names = _outputs(given.Y)
    reachable = levels.including(each.fixed for each in boundaries)
    columns = Columns(None, names, count if count > 1 else None, output_names, reachable)
    runs = _with_derivatives(read_runs(given, columns, CONSTRUCTOR), derivatives, names, levels)
    runs = _usable(runs, bounds is not None, output_names)
    warn_of_failures(runs, CONSTRUCTOR.Y)
    options = {key: value for key, value in options.items() if value is not None}
    if bounds is not None:
        options["bounds"] = levels.bounds(bounds, dim, names, runs.sites).to(runs.X)
        if names and not column_names(bounds):
            require_same_order(options["bounds"], runs.X, CONSTRUCTOR.X, names)
    known = [ForOutputs(each, count, output_names) for each in boundaries]
    limits = read_output_bounds(output_bounds, count, output_names)
    require_within(runs.Y, limits, "The run in row {row}", output_names)
    spec = Spec(known, names, output_names, options, _noise(given.variance, runs, columns), limits, levels)
    groups = grouped(runs, spec) if groups is None else regrouped(runs, spec, groups)
    return State(runs, spec, groups, components=Components(components))
