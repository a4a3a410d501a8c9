"""Runs of high expected improvement, by BoTorch's acquisition functions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from botorch.acquisition.analytic import (
    LogConstrainedExpectedImprovement,
    LogExpectedImprovement,
    LogProbabilityOfFeasibility,
)
from botorch.models.model import Model
from torch import Tensor

from gpytorch_kb.design.space import Space
from gpytorch_kb.kernels.rows import Segment
from gpytorch_kb.processes.posterior import condition
from gpytorch_kb.processes.process import Process
from gpytorch_kb.state.state import State

CANDIDATES, RESTARTS, EVALUATIONS = 1024, 5, 40
BOLDNESS, BOLDNESS_OF_CONSTRAINTS = 3.0, 1.5
"""The standard deviations are divided by these. Honest ones would spend a small budget in the corners of the box."""
SOBERING_NOISE = 3e-3
"""Over the objective's spread. With more noise than this, a bold search gets stuck, so the boldness fades."""
MARGINS = 0.0, 1e-3, 3e-2
"""Runs take turns to aim this many spreads past the best value. Else a search would polish a local optimum for ever."""
CRASH_BARRIER = 30.0


class _Marginals(NamedTuple):
    mean: Tensor
    variance: Tensor


class _Scaled(Model):
    """A process's outputs in units of their spreads. BoTorch rounds variances up to 1e-12, whatever their units.

    The objective's variance is the part that one more run would reveal, or a noisy search would repeat its best run.
    """

    def __init__(self, state: State, process: Process, spreads: Tensor) -> None:
        super().__init__()
        self.state = state
        self.process = process
        self.spreads = spreads

    @property
    def num_outputs(self) -> int:
        return len(self.spreads)

    def posterior(self, X: Tensor, *args: Any, **options: Any) -> Any:
        found = self.process.at([Segment(X[:, 0])])
        mean, variance = (own.expand_as(found.mean).reshape(-1, len(X)).T for own in (found.mean, found.variance))
        noise = self.state.noise_at(X[:, 0].detach()).reshape(-1, len(X))[0]
        boldness = 1 + (BOLDNESS - 1) / (1 + noise / (SOBERING_NOISE * self.spreads[0]) ** 2)
        of_objective = (variance[:, 0] / (1 + noise / variance[:, 0]) / boldness**2)[:, None]
        variance = torch.cat([of_objective, variance[:, 1:] / BOLDNESS_OF_CONSTRAINTS**2], 1)
        return _Marginals((mean / self.spreads)[:, None], (variance / self.spreads**2)[:, None])


@dataclass(frozen=True)
class Improvement:
    """The first of a state's `k` outputs is to be improved, while all stay within their `2 x k` limits."""

    state: State
    process: Process
    sign: float
    """1 to maximise, and -1 to minimise."""
    limits: Tensor
    spreads: Tensor
    best: Tensor
    """The largest signed value that is feasible, or minus infinity."""

    def believing(self, X: Tensor) -> Improvement:
        """As if runs at these points had given exactly what is expected, which keeps later ones away from them."""
        if not len(X):
            return self
        rows = [Segment(X)]
        means = self.process.at(rows).mean
        process = condition(self.process, rows, means, self.state.row_noise(rows, X.new_zeros(len(X))))
        best = feasible_values(means.reshape(-1, len(X)).T, self.sign, self.limits).max()
        return Improvement(self.state, process, self.sign, self.limits, self.spreads, self.best.maximum(best))

    def acquisition(self, margin: float) -> Callable[[Tensor], Tensor]:
        """Of `m x 1 x d` points."""
        model = _Scaled(self.state, self.process, self.spreads)
        scaled = (self.limits / self.spreads).T.tolist()
        ends = [tuple(None if abs(end) == torch.inf else end for end in pair) for pair in scaled]
        constraints: Any = {output: pair for output, pair in enumerate(ends) if output and pair != (None, None)}
        best = self.sign * (self.best / self.spreads[0] + margin)
        maximize = self.sign > 0
        if not constraints:
            return LogExpectedImprovement(model, best, maximize=maximize)
        if self.best == -torch.inf:
            return LogProbabilityOfFeasibility(model, constraints)
        return LogConstrainedExpectedImprovement(model, best, 0, constraints, maximize)


def feasible_values(Y: Tensor, sign: float, limits: Tensor) -> Tensor:
    """From `n x k` outputs, the signed first one, or minus infinity where any is beyond its limits."""
    is_feasible = ((limits[0] <= Y) & (limits[1] >= Y)).all(1)
    return (sign * Y[:, 0]).where(is_feasible, -torch.inf)


def _around(centre: Tensor, points: Tensor, space: Space) -> Tensor:
    """Points at many distances from the centre. Half keep its categories, and half their own."""
    pulls = torch.linspace(0.1, 1, len(points)).to(points)[:, None] ** 3
    categories = torch.where(torch.arange(len(points), device=points.device)[:, None] % 2 == 0, centre, points)
    return space.nearest(torch.where(space.levels.categories.flags(points), categories, centre.lerp(points, pulls)))


def most_improving(
    improvement: Improvement, space: Space, centre: Tensor, is_wasted: Callable[[Tensor], Tensor], seed: int
) -> Tensor:
    """One point, or none if every point is wasted. `centre` is the best so far."""
    acquisition = improvement.acquisition(MARGINS[seed % len(MARGINS)])
    crashes = space.crashes

    def worth(X: Tensor) -> Tensor:
        if crashes is None:
            return acquisition(X[:, None])
        score = crashes.score(X)
        barrier = CRASH_BARRIER * (score - crashes.limit).relu().square()
        return acquisition(X[:, None]) + torch.special.log_ndtr(-score) - barrier

    def best_of(X: Tensor, count: int) -> Tensor:
        X = X[space.allows(X) & ~is_wasted(X)]
        return X[worth(X).nan_to_num(-torch.inf).topk(min(count, len(X))).indices] if len(X) else X

    def climbed(starts: Tensor) -> Tensor:
        ends = space.refined(lambda X: -worth(X), starts, EVALUATIONS, 1e-4, apart=True)
        return torch.cat([space.short_of_crashes(starts, ends), starts])

    points = space.candidates(CANDIDATES, seed)
    starts = best_of(torch.cat([points, _around(centre, points[: CANDIDATES // 4], space)]), RESTARTS)
    if not len(starts):
        return starts
    found = climbed(starts)
    if len(others := best_of(space.neighbours(best_of(found, 2)), RESTARTS)):
        found = torch.cat([found, climbed(others)])
    return best_of(found, 1)
