"""What several outputs have in common: the correlation of their errors, and sample paths that have it."""

import torch
from torch import Tensor

from gpytorch_kb.kernels.rows import Rows
from gpytorch_kb.members.ensemble import Ensemble
from gpytorch_kb.processes.correlation import Correlation
from gpytorch_kb.processes.process import Paths
from gpytorch_kb.state.state import State


def _standardized_errors(ensemble: Ensemble, count: int) -> Tensor:
    """`k x n`, of each of the `count` runs given the other sites, or 0 where that has no meaning."""
    rows = ensemble.rows()
    found = rows.values.new_zeros(len(rows.values) if rows.has_outputs else 1, count)
    if len(rows) and all((batch.latent.degrees_of_freedom >= 1).all() for batch in ensemble.batches):
        mean, variance = ensemble.left_out(rows, rows.site)
        runs = rows.run[rows.kind == 0]
        errors = (mean.view(len(found), -1) - rows.values.view(len(found), -1)[:, : len(runs)]) / variance.sqrt()
        found[:, runs[runs >= 0]] = errors[:, runs >= 0].nan_to_num(0.0, 0.0, 0.0)
    return found


def _correlation(state: State) -> Correlation:
    errors = torch.zeros_like(state.runs.Y.T)
    for outputs, ensemble, _ in state.served_in_order():
        errors[outputs] = _standardized_errors(ensemble, errors.shape[1])
    return Correlation.of_errors(errors)


def correlation_of(state: State) -> Correlation:
    return state.derived(_correlation)


def _field(state: State, output: int, shape: torch.Size) -> Paths:
    """Draws of one output's errors, over their standard deviations: `shape x m`."""
    alone = state.derived(_alone, output)
    draw = alone.process().deviations(torch.Size([*shape, *alone.output_shape]))
    return lambda rows: (draw(rows) / alone.process().at(rows).variance.sqrt()).reshape(*shape, -1)


def _alone(state: State, output: int) -> State:
    return state.subset([output])


def sample_paths(state: State, count: int) -> Paths:
    """`count x ... x m` values at `m x d` points.

    Each of several outputs lies as many standard deviations out as a mixture of some independent fields says. A field
    varies over the inputs as the errors of an output in its group do.
    """
    process = state.trained_process()
    if state.fantasies or sum(state.output_shape) < 2:
        return process.paths(torch.Size([count, *state.batch_shape, *state.output_shape]))
    (loadings, pivots), fields, order = correlation_of(state).pivoted, list[Paths](), list[int]()
    for group in state.groups:
        if own := [place for place, pivot in enumerate(pivots) if pivot in group.outputs]:
            fields.append(_field(state, pivots[own[0]], torch.Size([count, len(own)])))
            order += own

    def evaluate(rows: Rows) -> Tensor:
        return process.at(rows).at_deviations(loadings[:, order] @ torch.cat([draw(rows) for draw in fields], -2))

    return evaluate
