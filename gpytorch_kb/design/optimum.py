"""The goal of finding the simulator's least or greatest value, within any limits on its other outputs."""

import contextlib
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpytorch_kb.adapters import describe
from gpytorch_kb.boundaries import KnownBoundary
from gpytorch_kb.data.observations import BESIDE
from gpytorch_kb.data.output_bounds import as_limits
from gpytorch_kb.design.goals import Goal, Request
from gpytorch_kb.design.improvement import Improvement, feasible_values, most_improving
from gpytorch_kb.design.known_best import NothingKnown, best_feasible_on, best_on_boundaries
from gpytorch_kb.design.space import Space
from gpytorch_kb.design.trust_region import local_steps
from gpytorch_kb.inputs import Column, as_flag
from gpytorch_kb.lazy import lazy
from gpytorch_kb.levels import ROUND_OFF
from gpytorch_kb.model import KnownBoundaryGP
from gpytorch_kb.optimize import outside_inference_mode

CLEARANCE = 2 * BESIDE
"""No run is made within this share of the box's width of an exact boundary."""
APART, LEAST_GAP = 0.03, 1e-3
"""Nor within these shares of a run that is under way, and of one that has failed. A trust region may be smaller."""
MOST_FIRST_RUNS = 10
FEW_INPUTS = 8
"""Up to this many, a search with gradients can afford to spend every other batch on the whole box."""


class Best(NamedTuple):
    """A `1 x d` point and its value, in the simulator's units."""

    point: Tensor
    value: Tensor


@dataclass(frozen=True)
class _Problem:
    """An `Optimum` in one model's terms. The objective is the first of the `outputs`, which have `2 x k` limits."""

    model: KnownBoundaryGP
    outputs: list[int]
    limits: Tensor
    sign: float

    @lazy
    def exact(self) -> list[Any]:
        """The boundaries on which all these outputs are known."""
        spec = self.model.state.spec
        planes = (each for each in spec.known if isinstance(each.known, KnownBoundary) and each.known.exact)
        return [each for each in planes if not each.known.wrt and (each.place[self.outputs] >= 0).all()]

    def _known_best(self) -> tuple[Tensor, Tensor]:
        """The best feasible point on the boundaries and its signed value, or none of either."""
        if len(self.outputs) > 1:
            return best_feasible_on(self.exact, self.outputs, self.sign, self.limits, Space.of(describe(self.model)))
        with contextlib.suppress(NothingKnown):
            output = self.model.output_names[self.outputs[0]] if self.model.output_names else self.outputs[0]
            point, value = best_on_boundaries(self.model, maximize=self.sign > 0, output=output)
            return point, self.sign * value[None]
        return self.model.bounds[:0], self.limits.new_empty(0)

    def outcomes(self, own: KnownBoundaryGP) -> Tensor:
        """The `n x k` outputs of the runs. Noise flatters the best of them, so a noisy one is the model's mean."""
        runs = own.state.runs
        is_exact = (own.state.new_noise() == 0).view(-1)
        if own.state.spec.noise is None and len(runs.X.unique(dim=0)) == len(runs.X):
            is_exact[1:] = True  # A steep constraint can pass for noise, and a run that met it is feasible.
        return runs.Y.where(is_exact & ~runs.Y.isnan(), own.predict_mean(runs.X).view_as(runs.Y))

    def candidates(self, own: KnownBoundaryGP) -> tuple[Tensor, Tensor]:
        """The runs and the best known point, with their signed values, which are minus infinity if not feasible."""
        point, value = self._known_best()
        runs = own.state.runs
        values = feasible_values(self.outcomes(own), self.sign, self.limits)
        values = values.masked_fill(runs.lacking(range(len(self.outputs))), -math.inf)
        return torch.cat([runs.X, point]), torch.cat([values, value])


class _Search:
    def __init__(self, problem: _Problem, request: Request) -> None:
        self.problem = problem
        self.request = request
        self.runs = request.runs.of(problem.outputs[:1])

    @lazy
    def space(self) -> Space:
        """With its bounds drawn in from the faces that are known."""
        space = self.request.space
        box = space.bounds.clone()
        gap = CLEARANCE * space.width * ~space.levels.flags(space.bounds)
        faces = (each.known.fixed for each in self.problem.exact if len(each.known.fixed) == 1)
        for column, at in (item for face in faces for item in face.items()):
            if abs(at - box[0, column]) < gap[column]:
                box[0, column] = at + gap[column]
            elif abs(at - box[1, column]) < gap[column]:
                box[1, column] = at - gap[column]
        return replace(space, bounds=box)

    def _is_wasted(self, X: Tensor, under_way: Tensor, gap: float = APART, may_repeat: bool = False) -> Tensor:
        """`m` flags. `under_way` are the runs of this batch so far, to which those that are pending are added."""
        request = self.request
        space = self.request.space
        wasted = space.are_near(X, request.failed, LEAST_GAP)
        if not may_repeat:
            wasted |= space.are_near(X, self.runs.X) | space.are_near(X, torch.cat([request.pending, under_way]), gap)
        for each in self.problem.exact:
            wasted |= each.known.offset(X, space.resolution) < 0.99 * CLEARANCE
        return wasted

    def globally(self, X: Tensor) -> Tensor:
        """`X` and more, by expected improvement."""
        problem = self.problem
        request = self.request
        own = request.model.at_places(problem.outputs)
        points, values = problem.candidates(own)
        spreads = problem.outcomes(own).std(0).nan_to_num(0.0)
        spreads = spreads.where(spreads > 0, own.state.runs.Y.nan_to_num(0.0).abs().amax(0).clamp_min(1e-100))
        improvement = Improvement(own.state, own.state.process(), problem.sign, problem.limits, spreads, values.max())
        centre = points[values.argmax()]
        new = torch.cat([request.pending, X])
        may_repeat = bool(own.state.new_noise().any()) and len(self.space.levels) == X.shape[1]
        for seed in range(request.seed, request.seed + request.n - len(X)):
            improvement = improvement.believing(new)
            is_wasted = partial(self._is_wasted, under_way=X, may_repeat=may_repeat)
            new = most_improving(improvement, self.space, centre, is_wasted, seed)
            X = torch.cat([X, new])
        return X

    @property
    def has_slopes(self) -> bool:
        """Whether the best run gave its gradient, and nothing but the bounds limits a step from it."""
        if len(self.problem.outputs) > 1 or self.runs.values.isnan().all():
            return False
        slopes = self.runs.slopes[(self.problem.sign * self.runs.values).nan_to_num(-math.inf).argmax()]
        continuous = ~self.space.levels.flags(slopes)
        return bool(continuous.any() and not slopes[continuous].isnan().any())

    def locally(self) -> Tensor:
        """Steps from the best run, among the runs that share its levels."""
        request = self.request
        runs = self.runs
        sign = self.problem.sign
        free = ~self.space.levels.flags(runs.X)
        best = runs.X[(sign * runs.values).nan_to_num(-math.inf).argmax()]
        runs = runs.at(~runs.values.isnan() & (best == runs.X)[:, ~free].all(1))
        width = request.space.width[free]
        is_noisy = math.isnan(request.start.at_places(self.problem.outputs).state.data.new_variance)
        variance = runs.variance[:, 0].masked_fill((runs.variance[:, 0] == 0) & is_noisy, math.nan)
        scaled = runs.X[:, free] / width, -sign * runs.values, -sign * runs.slopes[:, free] * width, variance
        with warnings.catch_warnings(action="ignore"):  # They would be about a model that the user never sees.
            steps = local_steps(*scaled, self.space.bounds[:, free] / width, request.n + len(request.pending))
        X = best.repeat(len(steps), 1)
        X[:, free] = steps * width
        X = self.space.short_of_crashes(best.expand_as(X), self.space.nearest(X))
        return X[~self._is_wasted(X, X[:0], LEAST_GAP)][: request.n]

    def filling(self, X: Tensor) -> Tensor:
        """`X` and more, from one sequence that fills the box."""
        request = self.request
        used = len(self.request.taken) + len(X)
        spare = self.space.candidates(1024 + used + request.n, request.first_seed).roll(-used, 0)
        return torch.cat([X, spare[~self._is_wasted(spare, X, LEAST_GAP)]])[: request.n]


class Optimum(Goal):
    """The least or greatest value of an output, as a goal for `propose` and `sequential_design`.

    Args:
        output: The objective, by index or name.
        maximize: False looks for the least value.
        constraints: For other outputs, by index or name, the `(lower, upper)` limits that a point must keep to, in
            their own units. None leaves a side open.

    Example:
        >>> X = torch.linspace(0, 1, 5, dtype=torch.float64)
        >>> model = KnownBoundaryGP(X, {"mass": 1 + X, "stress": 400 - 400 * X}).fit()
        >>> Optimum("mass", constraints={"stress": (None, 250)}).best(model).point
        tensor([[0.5000]], dtype=torch.float64)
    """

    def __init__(
        self, output: Column = 0, maximize: bool = False, constraints: Mapping[Column, Any] | None = None
    ) -> None:
        if not isinstance(constraints, Mapping | None):
            raise TypeError(
                f'constraints is {constraints!r}. Give a dict by output, such as {{"stress": (None, 250)}}.'
            )
        self.output = output
        self.maximize = as_flag(maximize, "maximize")
        self.constraints = {key: as_limits(pair, f"constraints[{key!r}]") for key, pair in (constraints or {}).items()}

    def __repr__(self) -> str:
        return f"Optimum({self.output!r}, maximize={self.maximize}, constraints={self.constraints})"

    def _problem(self, model: KnownBoundaryGP) -> _Problem:
        outputs = [*map(describe(model).output_index, (self.output, *self.constraints))]
        if len(set(outputs)) < len(outputs):
            raise ValueError(f"{self} names one output twice. Constrain only other outputs, and each once.")
        limits = model.bounds.new_tensor([[-math.inf, math.inf], *self.constraints.values()]).T
        return _Problem(model, outputs, limits, 1.0 if self.maximize else -1.0)

    def choose(self, request: Request) -> Tensor:
        problem = self._problem(request.start)
        X = request.pending[:0]
        search = _Search(problem, request.needing(problem.outputs))
        made = int((~search.runs.values.isnan()).sum())
        dim = X.shape[1]
        is_local = search.has_slopes and dim > FEW_INPUTS
        has_started = is_local or made >= min(dim + 2, MOST_FIRST_RUNS)
        if is_local or (has_started and search.has_slopes and (made // request.n) % 2):
            X = search.locally()
        if has_started and len(X) < request.n:
            X = search.globally(X)
        return search.filling(X) if len(X) < request.n else X

    @outside_inference_mode
    @torch.no_grad()
    def best(self, model: KnownBoundaryGP) -> Best:
        """The best feasible `point` among the runs and on the exact boundaries, and its `value`.

        Where the runs are noisy, the model's means decide. A run outside the bounds, or one that lacks an output that
        is asked about, is not feasible. If no point is, a `ValueError` says so.
        """
        problem = self._problem(model)
        points, values = problem.candidates(model.at_places(problem.outputs))
        if "bounds" in model.state.spec.options:
            is_inside = points.isclose(points.clamp(*model.bounds), rtol=ROUND_OFF, atol=0).all(1)
            values = values.masked_fill(~is_inside, -math.inf)
        if not values.isfinite().any():
            raise ValueError(f"None of the {len(model.state.runs.X)} runs is feasible for {self}. Make more runs.")
        return Best(points[values.argmax(), None], problem.sign * values.max())
