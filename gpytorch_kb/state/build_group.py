"""From one output's runs, and the constructor's other arguments, to its group."""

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
from gpytorch_kb.boundaries.samples import Knowledge
from gpytorch_kb.data.output_bounds import require_within
from gpytorch_kb.data.runs import MAX_ROWS, Runs, require_few_rows
from gpytorch_kb.data.scales import boxes
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.noise import reconciled
from gpytorch_kb.fitting.recipes import with_required_parts
from gpytorch_kb.inputs import Names, as_columns, as_tensor, column_index, in_column_order
from gpytorch_kb.kernels.rows import Segment
from gpytorch_kb.levels import NO_LEVELS, Levels
from gpytorch_kb.members.member import Member
from gpytorch_kb.members.noise import GradientNoise, SampleNoise
from gpytorch_kb.members.options import Doubted, FitOptions
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.processes.reduction import reduction
from gpytorch_kb.state.arguments import leaves_shape_free, members_from
from gpytorch_kb.state.group import Group
from gpytorch_kb.state.stored import StoredMembers, UsersKernel
from gpytorch_kb.state.surrogate import with_surrogates

FEW_SAMPLES, MOST_AVERAGED_SAMPLES = 300, 1000


def build_group(
    runs: Runs,
    boundaries: Sequence[Knowledge] = (),
    names: Names = None,
    new_variance: float | None = None,
    *,
    bounds: Tensor | None = None,
    kernel: str | Callable[[Tensor], UsersKernel] = "auto",
    trend: Any = "auto",
    log_inputs: Any = "auto",
    log_output: Any = "auto",
    average: bool = True,
    output_bounds: Tensor | None = None,
    levels: Levels = NO_LEVELS,
    samples: Sequence[Any] | None = None,
    **given: Any,
) -> Group:
    """As for `KnownBoundaryGP`, but a user's own `kernel` comes as a function that builds it from the inputs.

    `new_variance` is the noise of a further run: NaN if it is to be inferred, and None if the user said nothing.
    """
    dim = runs.X.shape[1]
    given = {name: value for name, value in given.items() if value is not None}
    own_kernel = kernel(runs.X) if callable(kernel) else None
    if own_kernel and levels.categories:
        raise ValueError("A GPyTorch kernel would take a category's levels for numbers. Give the kernel by name.")
    given["kernel"] = own_kernel or str(kernel)
    if own_kernel and own_kernel.sets_variance:
        given.setdefault("outputscale", 1.0)
    if "lengthscale" in given:
        given["lengthscale"] = in_column_order(given["lengthscale"], "lengthscale", names)
    if "noise" in given:
        if not (new_variance is None or math.isnan(new_variance)):
            raise ValueError("Both noise and train_Yvar state the noise variance. Give one of them.")
        runs = runs.with_variance(math.nan)
        new_variance = math.nan
    spread = as_tensor(given.get("outputscale", 1.0), "outputscale").abs().max().sqrt().item() or 1.0
    logged = _log_columns(log_inputs, dim, names)
    layout = Layout(resolve_boundaries(boundaries, dim, names, levels), bool(own_kernel and own_kernel.separate))
    if layout.samples:
        variance = runs.values.var().nan_to_num(0.0).item() if len(runs.X) > 1 else 0.0
        box = boxes(runs.sites, layout, bounds, levels)[1]
        every_face = leaves_shape_free(given)
        layout = Layout(
            emulated(layout.stated, box, levels, samples, every_face, logged, variance or spread**2), layout.separate
        )
    data = TrainingData.gather(runs, layout, trend, bounds, names, new_variance or 0.0, spread, levels)
    if data.boundaries.infinite and trend == "linear":
        raise ValueError('trend="linear" grows without end, so it cannot have a limit. Leave trend at "auto".')
    data = reconciled(data, may_be_noisy=new_variance is None)
    members, learnt = members_from(given, data, infers_noise=math.isnan(data.new_variance))
    options = FitOptions(learnt, _doubted(data, new_variance, given), logged, _choice(log_output), bool(average))
    if output_bounds is not None:
        require_within(data.samples.levels[:, None], output_bounds[:, None], "A boundary")
        options = replace(options, output_bounds=tuple(output_bounds.tolist()))
    if (logged or options.log_output or data.boundaries.infinite or data.scales.errors) and len(members) == 1:
        members = [with_required_parts(members[0], Problem(data, options))]
    _require_suitable(members[0], data)
    return Group(np.zeros(1, int), 0, data, StoredMembers(members, options, own_kernel))


def _doubted(data: TrainingData, new_variance: float | None, given: dict[str, Any]) -> Doubted:
    """A variance of 0 says that the gradients are exact too."""
    fixed = given.get("parts", {})
    return Doubted(
        values=new_variance is None,
        gradients=new_variance != 0 and GradientNoise.saved_as not in fixed and not data.is_wide,
        samples=new_variance is None and bool(data.layout.samples) and SampleNoise.saved_as not in fixed,
    )


def _require_suitable(member: Member, data: TrainingData) -> None:
    """A kernel that does not suit the boundaries or the derivatives, or cannot reduce too many of them, is refused."""
    prior = member.prior(data)
    rows = data.observations
    prior.locate([Segment(data.runs.X[:0], wrt) for wrt in data.orders])
    if len(rows) > MAX_ROWS and not reduction(prior, prior.locate(rows.rows), member.span(rows), None):
        require_few_rows(len(rows))


def _choice(log_output: Any) -> bool | None:
    if log_output not in ("auto", True, False):
        raise ValueError(f'log_output is {log_output!r}. Use "auto", True or False.')
    return None if log_output == "auto" else bool(log_output)


def _log_columns(log_inputs: Any, dim: int, names: Names) -> tuple[int, ...] | None:
    if isinstance(log_inputs, str) and log_inputs == "auto":
        return None
    return tuple(sorted({column_index(c, "log_inputs", dim, names) for c in as_columns(log_inputs, "log_inputs")}))


@torch.no_grad()
def _predicts(group: Group, further: Runs) -> tuple[bool, bool]:
    """Whether most of the further runs lie within a standard deviation, and whether the group has noise."""
    ensemble = group.ensemble()
    found = ensemble.process.at([Segment(further.X)])
    noise = ensemble.noise_variance(lambda member: member.run_noise)
    squares = (found.mean - further.values).square() / (found.variance + noise)
    return bool(squares.median() < 1), bool(noise)


def _face_group(
    logged: Sequence[int] | None,
    variance: float,
    levels: Levels,
    free: list[int],
    runs: Runs,
    edges: list[KnownBoundary],
    bounds: Tensor,
    given: dict[str, Any] | None,
) -> Group:
    build = partial(build_group, boundaries=edges, bounds=bounds, levels=levels.on(free))
    if given:
        return build(runs, **given)
    own = [k for k, column in enumerate(free) if column in (logged or ()) and bounds[0, k] > 0]
    scale = variance if (runs.Y[0] == runs.Y).all() else None  # Samples that are all equal have none of their own.
    unfitted = partial(build, log_inputs=own or "auto", outputscale=scale, average=len(runs.X) < MOST_AVERAGED_SAMPLES)
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(runs.X)))
    count = FEW_SAMPLES
    while 2 * count < len(order):  # Some of a large table fix the hyperparameters, if they predict more of it.
        group = unfitted(runs.at(order[:count])).fitted_alone()
        is_accurate, is_noisy = _predicts(group, runs.at(order[count : 2 * count]))
        if is_accurate and (is_noisy or count > FEW_SAMPLES):
            return build(runs, **group.hyperparameters())
        count *= 3
    return unfitted(runs).fitted_alone()


def emulated(
    stated: Sequence[Knowledge],
    box: Tensor,
    levels: Levels,
    saved: Sequence[Any] | None,
    every_face: bool = False,
    logged: Sequence[int] | None = None,
    variance: float = 1.0,
) -> list[Any]:
    """`with_surrogates`. To fit them it needs the log inputs, and the variance of the runs."""
    return with_surrogates(stated, box, levels, saved, every_face, partial(_face_group, logged, variance, levels))
