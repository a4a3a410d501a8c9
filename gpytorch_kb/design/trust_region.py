"""Steps downhill from the best run, under a model of the nearest runs and their gradients.

Points are in widths of the box, and a distance is the root mean square over the inputs.
"""

from functools import partial

import torch
from torch import Tensor

from gpytorch_kb.data.runs import Runs
from gpytorch_kb.design.space import refine
from gpytorch_kb.fitting.objective import Likelihood
from gpytorch_kb.kernels.rows import Segment
from gpytorch_kb.members.kernels import Multiquadric
from gpytorch_kb.processes.process import Process
from gpytorch_kb.state.build_group import build_group

FIRST_RADIUS, LEAST_RADIUS, NEAREST = 0.15, 1e-9, 20
CAUTION = 0.15
"""A step minimises the mean plus this many standard deviations."""
WORTHWHILE = 1e-12
"""The least gain, as a share of the values' range, for which a step is made."""


def _distance(steps: Tensor) -> Tensor:
    return steps.square().mean(-1).sqrt()


def _radius(X: Tensor, values: Tensor) -> float:
    """It follows from the runs in order, so a resumed search has the same."""
    radius = FIRST_RADIUS
    best = 0
    for run in range(1, len(X)):
        step = _distance(X[run] - X[best]).item()
        if values[run] < values[best]:
            radius = min(max(2 * step, radius / 2), 0.5)
            best = run
        elif step <= 1.001 * radius:
            radius = max(step / 2, radius / 10)
    return radius


@torch.no_grad()
def _local_model(X: Tensor, values: Tensor, slopes: Tensor, variance: Tensor) -> Process:
    """It has one lengthscale. Runs along a path cannot fix one for each input, and a search does worse with them."""
    box = X.new_tensor([[-1.0], [1.0]]).expand(2, X.shape[1]) * X.abs().max().clamp_min(1)
    runs = Runs(X, values[:, None], variance[:, None], slopes[:, None])
    build = partial(build_group, runs, new_variance=variance.mean().item(), bounds=box, kernel=Multiquadric.saved_as)
    group = build(lengthscale=1.0)
    lengths = X.shape[1] ** 0.5 * 2 ** torch.arange(-1, 7).to(X)
    likelihood = Likelihood(group.data.observations, group.data)
    (member,) = group.stored.read()
    fits = [likelihood.profiled(member.with_parts(member.kernel.shortened(length))) for length in lengths]
    return build(lengthscale=lengths[torch.stack(fits).argmax()]).fitted_alone().ensemble().process


def local_steps(X: Tensor, values: Tensor, slopes: Tensor, variance: Tensor, box: Tensor, count: int) -> Tensor:
    """Up to `count` points within the box, of which the later use other radii. None once the search has settled."""
    best = values.argmin()
    radius = _radius(X, values)
    distances, near = _distance(X - X[best]).sort()
    near = near[:NEAREST]
    unit = max(radius, distances[:NEAREST].max().item() / 2)
    if radius < LEAST_RADIUS or not slopes[best].any():
        return X[:0]
    process = _local_model((X[near] - X[best]) / unit, values[near] - values[best], slopes[near] * unit, variance[near])

    def within(steps: Tensor) -> Tensor:
        return steps / steps.square().mean().clamp_min(1).sqrt()

    def loss(reach: float, steps: Tensor) -> Tensor:
        found = process.at([Segment(within(steps) * reach / unit)])
        return (found.mean + CAUTION * found.variance.sqrt()).sum() / (reach * slopes[best].norm())

    chosen = X[:0]
    for reach in (radius * 3.0 ** ((k + 1) // 2 * (-1) ** k) for k in range(count)):
        centre = X[best].clamp(*box)
        limits = ((box - centre) / reach).clamp(-3, 3)
        step = (
            -slopes[best, None] / _distance(slopes[best])
            if len(X) == 1
            else refine(partial(loss, reach), 0 * X[:1], limits, 60, 1e-7)
        )
        point = (centre + reach * within(step)).clamp(*box)
        gain = -process.at([Segment((point - X[best]) / unit)]).mean.item() if len(X) > 1 else torch.inf
        is_new = not len(chosen) or _distance(chosen - point).min() > _distance(point - centre).item() / 10
        chosen = torch.cat([chosen, point]) if is_new and gain > WORTHWHILE * (values.max() - values.min()) else chosen
    return chosen
