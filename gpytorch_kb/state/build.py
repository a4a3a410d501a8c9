"""From the constructor's arguments to a model's state."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.boundaries import KnownBoundary, resolve_boundaries
from gpytorch_kb.boundaries.layout import Layout
from gpytorch_kb.data.observations import RepeatsDiffer
from gpytorch_kb.data.runs import MAX_ROWS, Derivatives, Runs, require_few_rows
from gpytorch_kb.data.scales import boxes
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.hyperparameters import declarations
from gpytorch_kb.fitting.pool import FitOptions, Pool
from gpytorch_kb.inputs import (
    ArrayLike,
    Names,
    as_bounds,
    as_columns,
    as_list,
    as_tensor,
    column_index,
    column_names,
    in_column_order,
    require_same_order,
)
from gpytorch_kb.kernels.rows import Segment
from gpytorch_kb.processes.reduction import reduction
from gpytorch_kb.state.arguments import leaves_shape_free, members_from
from gpytorch_kb.state.current import ModelState
from gpytorch_kb.state.stored import StoredHyperparameters
from gpytorch_kb.state.surrogate import with_surrogates

FEW_SAMPLES = 300


def build_state(
    train_X: ArrayLike,
    train_Y: ArrayLike,
    boundaries: Any = (),
    *,
    bounds: ArrayLike = None,
    train_Yvar: ArrayLike = None,
    train_dY: ArrayLike = None,
    derivatives: Any = (),
    kernel: str | Callable[[Tensor], Any] = "auto",
    trend: Any = "auto",
    log_inputs: Any = "auto",
    log_output: Any = "auto",
    average: bool = True,
    samples: Sequence[Any] | None = None,
    missing: bool = False,
    **given: Any,
) -> ModelState:
    """As for `KnownBoundaryGP`, but a user's own `kernel` comes as a function that builds it from the inputs."""
    lengthscale, outputscale = given.get("lengthscale"), given.get("outputscale")
    given = {name: value for name, value in given.items() if value is not None}
    extras = as_list(derivatives)
    if not all(isinstance(extra, Derivatives) for extra in extras):
        raise TypeError("derivatives takes Derivatives(X, values, wrt) objects. Pass gradients at train_X as train_dY.")
    names = column_names(train_X) or column_names(bounds) or next((e.names for e in extras if e.names), None)
    if train_X is None:
        train_X = no_inputs(bounds, extras, lengthscale, names)
    if "noise" in given and train_Yvar is not None and not isinstance(train_Yvar, str):
        raise ValueError("Both noise and train_Yvar state the noise variance. Give one of them.")
    doubt_values = train_Yvar is None and "noise" not in given
    train_Yvar = "infer" if "noise" in given and train_Yvar is None else train_Yvar
    runs = Runs.checked(train_X, train_Y, train_Yvar, train_dY, None, names, missing=missing)
    dim, device = runs.X.shape[1], runs.X.device
    runs = replace(runs, derivatives=tuple(extra.resolved(dim, names, device) for extra in extras))
    box = None if bounds is None else as_bounds(bounds, dim, names, runs.sites).to(device)
    if box is not None and names and not column_names(bounds):
        require_same_order(box, runs.X, "train_X", names)
    own_kernel = kernel(runs.X) if callable(kernel) else None
    if own_kernel and own_kernel.sets_variance:
        given.setdefault("outputscale", 1.0)
    inferred = isinstance(train_Yvar, str)
    stated = runs.variance if len(runs.X) or train_Yvar is None or inferred else as_tensor(train_Yvar, "train_Yvar")
    new_variance = math.nan if inferred else stated.mean().nan_to_num(0).item()
    spread = 1.0 if outputscale is None else as_tensor(outputscale, "outputscale").abs().max().sqrt().item() or 1.0
    given, logged = {"kernel": own_kernel or str(kernel), **given}, _log_columns(log_inputs, dim, names)
    layout = Layout(resolve_boundaries(boundaries, dim, names), bool(own_kernel and own_kernel.separate))
    own_names = {0, *(runs.output_names or ())}
    for each in layout.stated:
        if not own_names.issuperset(each.outputs or ()) or getattr(each, "y", runs.Y).ndim > 1:
            raise ValueError(f"{each} is for other outputs, but the model has one. Give train_Y a column for each.")
    if layout.samples:
        around = boxes(runs.sites, layout, box)[1]
        variance = runs.Y.var().nan_to_num(0.0).item() if len(runs.Y) > 1 else 0.0
        known = emulated(layout.stated, around, samples, leaves_shape_free(given), logged, variance or spread**2)
        layout = Layout(known, layout.separate)
    try:
        data = TrainingData.gather(runs, layout, trend, box, names, new_variance, spread)
    except RepeatsDiffer:
        if not doubt_values:
            raise
        noisy, inferred = replace(runs, variance=runs.variance * math.nan), True
        data = TrainingData.gather(noisy, layout, trend, box, names, math.nan, spread)
    if lengthscale is not None:
        given["lengthscale"] = in_column_order(lengthscale, "lengthscale", names)
    members, free = members_from(data.scales, given, inferred, any(b.error == "infer" for b in layout.stated))
    doubt_gradients = (doubt_values or new_variance != 0) and "gradient_noise" not in given and not data.is_wide
    doubted = frozenset(["noise"] * doubt_values + ["gradient_noise"] * doubt_gradients)
    doubted |= {"sample_noise"} if layout.samples and doubt_values and "sample_noise" not in given else set()
    choices = FitOptions(free, logged, _choice(log_output), bool(average), doubted)
    at_infinity = data.boundaries.infinite
    if at_infinity and trend == "linear":
        raise ValueError('trend="linear" grows without end, so it cannot have a limit. Leave trend at "auto".')
    if (logged or choices.log_output or at_infinity or data.scales.errors) and len(members) == 1:
        start = Pool(data, choices, declarations(data.scales)).start(members[0], frozenset(["noise"] * inferred))
        members[0] = replace(start, calibration=members[0].calibration)
    # A kernel that does not suit the boundaries or the derivatives is refused here.
    (prior := members[0].prior(data)).locate([Segment(runs.X[:0], wrt) for wrt in data.orders])
    if len(rows := data.observations) > MAX_ROWS and not reduction(
        prior, prior.locate(rows.rows), members[0].span(rows), None
    ):
        require_few_rows(len(rows))
    stored = StoredHyperparameters(members, choices, data.scales)
    return ModelState(data, stored)


def _face_state(
    logged: Any,
    variance: float,
    free: list[int],
    X: Tensor,
    y: Tensor,
    edges: list[KnownBoundary],
    bounds: Tensor,
    given: Any,
) -> ModelState:
    if given:
        return build_state(X, y, edges, bounds=bounds, **given)
    own = [k for k, column in enumerate(free) if column in (logged or ()) and bounds[0, k] > 0]
    scale = variance if (y == y[0]).all() else None  # Samples that are all equal have none of their own.
    options: dict[str, Any] = {
        "bounds": bounds,
        "log_inputs": own or "auto",
        "outputscale": scale,
        "average": len(X) < 1000,
    }
    order, count = torch.from_numpy(np.random.default_rng(0).permutation(len(X))), FEW_SAMPLES
    while 2 * count < len(X):  # Some of a large table fix the hyperparameters, if they predict more of it.
        first, further = order[:count], order[count : 2 * count]
        state = build_state(X[first], y[first], edges, **options).fitted(warm=False)
        found = state.process().at([Segment(X[further])])
        squares = (found.mean - y[further]).square() / (found.variance + state.new_noise())
        if squares.median() < 1 and (state.new_noise() or count > FEW_SAMPLES):
            return build_state(X, y, edges, bounds=bounds, **state.hyperparameters())
        count *= 3
    return build_state(X, y, edges, **options).fitted(warm=False)


def emulated(stated: Sequence[Any], box: Tensor, saved: Any, every_face: bool = False, *settings: Any) -> list[Any]:
    """`with_surrogates`. To fit them it needs the `settings`: the log inputs, and the variance of the runs."""
    return with_surrogates(stated, box, saved, every_face, partial(_face_state, *settings or (None, 1.0)))


def _choice(log_output: Any) -> bool | None:
    if log_output not in ("auto", True, False):
        raise ValueError(f'log_output is {log_output!r}. Use "auto", True or False.')
    return None if log_output == "auto" else bool(log_output)


def _log_columns(log_inputs: Any, dim: int, names: Names) -> tuple[int, ...] | None:
    if isinstance(log_inputs, str) and log_inputs == "auto":
        return None
    return tuple(sorted({column_index(c, "log_inputs", dim, names) for c in as_columns(log_inputs, "log_inputs")}))


def no_inputs(bounds: ArrayLike, derivatives: list[Derivatives], lengthscale: ArrayLike, names: Names) -> Tensor:
    """An empty `0 x d` table, where something says what d is."""
    if bounds is not None:
        return as_bounds(bounds, None, names)[:0]
    if derivatives:
        return derivatives[0].X[:0]
    if lengthscale is not None and (lengths := as_tensor(lengthscale, "lengthscale")).ndim:
        return lengths.new_empty(0, lengths.numel())
    raise ValueError("With no runs, the model needs bounds: a (2, d) box of the inputs of interest.")
