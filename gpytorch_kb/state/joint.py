"""What several outputs have in common: the correlation of their errors, and sample paths that have it."""

import torch
from torch import Tensor

from gpytorch_kb.kernels.rows import Rows
from gpytorch_kb.processes.correlation import Correlation
from gpytorch_kb.processes.process import Paths
from gpytorch_kb.state.changes import subset
from gpytorch_kb.state.state import State


def _by_site(errors: Tensor, first: Tensor) -> Tensor:
    """The means of `k x n` errors over the runs at each point."""
    sites, site = first.unique(return_inverse=True)
    sums, counts = (
        own.new_zeros(len(own), len(sites)).index_add_(1, site, own)
        for own in (errors.nan_to_num(0.0), 1.0 - errors.isnan().to(errors))
    )
    return sums / counts


def _correlation(state: State) -> Correlation:
    errors = torch.zeros_like(state.runs.Y.T)
    for outputs, ensemble, _ in state.served_in_order():
        mean, variance = ensemble.left_out_runs(state.runs)
        errors[outputs] = (mean - state.runs.Y.T[outputs]) / variance.sqrt()
    return Correlation.of_errors(_by_site(errors, state.runs.first).nan_to_num(0.0, 0.0, 0.0))


def correlation_of(state: State) -> Correlation:
    return state.derived(_correlation)


def _field(state: State, output: int, shape: torch.Size) -> Paths:
    """Draws of one output's errors, over their standard deviations: `shape x m`."""
    alone = state.derived(_alone, output)
    draw = alone.process().deviations(torch.Size([*shape, *alone.output_shape]))
    return lambda rows: (draw(rows) / alone.process().at(rows).variance.sqrt()).reshape(*shape, -1)


def _alone(state: State, output: int) -> State:
    return subset(state, [output])


def sample_paths(state: State, count: int) -> Paths:
    """`count x ... x m` values at `m x d` points.

    Each of several outputs lies as many standard deviations out as a mixture of some independent fields says. A field
    varies over the inputs as the errors of an output in its group do.
    """
    process = state.trained_process()
    if state.fantasies or sum(state.output_shape) < 2:
        return process.paths(torch.Size([count, *state.batch_shape, *state.output_shape]))
    loadings, pivots = correlation_of(state).pivoted
    fields = list[Paths]()
    order = list[int]()
    for group in state.groups:
        if own := [place for place, pivot in enumerate(pivots) if pivot in group.outputs]:
            fields.append(_field(state, pivots[own[0]], torch.Size([count, len(own)])))
            order += own

    def evaluate(rows: Rows) -> Tensor:
        return process.at(rows).at_deviations(loadings[:, order] @ torch.cat([draw(rows) for draw in fields], -2))

    return evaluate
