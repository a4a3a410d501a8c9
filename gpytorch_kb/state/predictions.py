"""A state's predictions at checked `m x d` points, with any outputs after the points, as users get them."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from gpytorch_kb.inputs import Wrt
from gpytorch_kb.kernels.rows import Segment, expanded
from gpytorch_kb.optimize import outside_inference_mode
from gpytorch_kb.processes.prediction import Prediction, predict, predict_mean, quantiles
from gpytorch_kb.processes.process import Process
from gpytorch_kb.state.state import State


def _for_predicting(state: State) -> tuple[Process, int, float]:
    return state.trained_process(), state.block, state.degrees_of_freedom()


def means_at(state: State, X: Tensor) -> Tensor:
    process, block, _ = state.derived(_for_predicting)
    means = predict_mean(process, X, block)
    return means.mT if state.output_shape else means


def quantiles_at(state: State, X: Tensor, noise: Tensor | None) -> Callable[[Tensor], Tensor]:
    process, block, dof = state.derived(_for_predicting)

    @outside_inference_mode
    def at(probabilities: Tensor) -> Tensor:
        found = quantiles(process, X, block, dof, noise, probabilities)
        return found.mT if state.output_shape else found

    return at


@outside_inference_mode
def derivatives_at(state: State, X: Tensor, wrts: list[Wrt], full_cov: bool) -> Prediction:
    """The derivatives are the last dimension. The value is the derivative `()`."""
    process, block, dof = state.derived(_for_predicting)
    if wrts != [()]:
        state.require_slopes_at(X, wrts)
    found = predict(process, X, wrts, full_cov, block, dof)
    if wrts != [()]:
        found = _with_differencing_error(found, state, wrts)
    if not state.output_shape:
        return found
    return replace(found, mean=found.mean.transpose(-3, -2), variance=found.variance.transpose(-3, -2))


def gradients_at(state: State, X: Tensor, full_cov: bool) -> Prediction:
    """The slopes in the columns that have no boundary and no levels are worked out together."""
    levels = state.spec.levels
    apart = sorted({column for boundary in state.boundaries for column in boundary.fixed} | {*levels})
    free = tuple(column for column in range(X.shape[1]) if column not in apart)
    wrts: list[Wrt] = [(column,) for column in apart]
    if free:
        wrts.append((free,))
    found = derivatives_at(state, X, wrts, full_cov)
    return _without_slopes(found, levels.flags(found.mean)) if levels else found


def _with_differencing_error(found: Prediction, state: State, wrts: list[Wrt]) -> Prediction:
    """A rounded function's slopes are not exact. `found` is `... x m x c`, with its derivatives in column order."""
    each = sorted(own.wrt for own in expanded([Segment(found.mean, wrt) for wrt in wrts]))
    added = state.differencing_variance(each).unsqueeze(-2).expand(*state.output_shape, *found.mean.shape[-2:])
    covariance = None if found.covariance is None else found.covariance + added.flatten(-2).diag_embed()
    return replace(found, variance=found.variance + added, covariance=covariance)


def _without_slopes(found: Prediction, columns: Tensor) -> Prediction:
    mean, variance = (own.masked_fill(columns, torch.nan) for own in (found.mean, found.variance))
    if found.covariance is not None:
        rows = columns.repeat(len(mean))
        found = replace(found, covariance=found.covariance.masked_fill(rows | rows[:, None], torch.nan))
    return replace(found, mean=mean, variance=variance)
