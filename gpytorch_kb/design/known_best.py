"""The best point on the boundaries, which costs no run."""

from collections.abc import Iterable
from functools import partial
from typing import cast

import torch
from botorch.models.model import Model
from torch import Tensor

from gpytorch_kb.adapters import describe, describe_one
from gpytorch_kb.boundaries import BoundarySamples, KnownBoundary, resolve_boundaries
from gpytorch_kb.boundaries.outputs import ForOutputs
from gpytorch_kb.boundaries.projected import known_on
from gpytorch_kb.design.improvement import feasible_values
from gpytorch_kb.design.space import Space
from gpytorch_kb.inputs import ArrayLike, Column, as_bounds, column_names
from gpytorch_kb.optimize import outside_inference_mode

CLOUD, CLOUDS, SHRINKAGE = 256, 16, 0.6


class NothingKnown(ValueError):
    """No exact value lies within the bounds."""


def _meets(boundary: KnownBoundary, space: Space) -> bool:
    point = boundary.project(space.filling(1, seed=0))
    return bool((space.nearest(point) == point).all())


def best_feasible_on(
    boundaries: Iterable[ForOutputs], outputs: list[int], sign: float, limits: Tensor, space: Space
) -> tuple[Tensor, Tensor]:
    """For each boundary, a point and its value as `feasible_values` gives it. Ever smaller clouds close in on it."""
    points = [space.bounds[:0]]
    values = [limits.new_empty(0)]
    is_category = space.levels.categories.flags(space.bounds)
    for each in (each for each in boundaries if _meets(each.known, space)):
        X = space.filling(4 * CLOUD, seed=0)
        for seed in range(CLOUDS):
            X = each.known.project(X)
            value, row = feasible_values(each.values(X, chosen=each.place[outputs]), sign, limits).max(0)
            best = X[row, None]
            steps = space.filling(CLOUD, seed) - space.bounds.mean(0)
            X = torch.cat([best, space.nearest(best + SHRINKAGE**seed * steps * ~is_category)])
        points.append(best)
        values.append(value[None])
    return torch.cat(points), torch.cat(values)


@outside_inference_mode
def best_on_boundaries(
    model: Model | Iterable[KnownBoundary],
    bounds: ArrayLike = None,
    maximize: bool = True,
    output: Column | None = None,
) -> tuple[Tensor, Tensor]:
    """The best point on the known boundaries within the bounds, found without a simulator run.

    Put the value into `best_f`, or the point into `X_baseline`, so that a loop does not spend runs
    on what is known. Of samples, the best one counts. Boundaries that have an error do not.

    Args:
        model: A model that holds boundaries, or the boundaries themselves.
        bounds: The `2 x d` box to search. Default: the model's.
        maximize: False finds the lowest point.
        output: Which one, for a model with several.

    Returns:
        The `1 x d` point and its value, in the simulator's units.

    Example:
        >>> edge = KnownBoundary({0: 0.0}, lambda x: 1 - (x[:, 1] - 0.25) ** 2)
        >>> point, value = best_on_boundaries([edge], bounds=[[0, 0], [1, 1]])
        >>> round(point[0, 1].item(), 4), round(value.item(), 6)
        (0.25, 1.0)
    """
    if isinstance(model, torch.nn.Module):
        found_for = describe_one(model, output, bounds)
        space = Space.of(found_for)
        boundaries = found_for.boundaries
        if (whole := describe(model)).outputs > 1:
            index = whole.output_index(cast(Column, output))
            boundaries = tuple(each.of_one(index) for each in whole.model.state.spec.of(index))
    elif bounds is None:
        raise ValueError("With boundaries in place of a model, give the (2, d) bounds to search.")
    else:
        space = Space(as_bounds(bounds))
        boundaries = resolve_boundaries(model, space.bounds.shape[1], column_names(bounds))
    box = space.bounds
    exact = [each for each in boundaries if not each.error]
    planes = [b for b in exact if isinstance(b, KnownBoundary) and not b.wrt]
    usable = [b for b in planes if _meets(b, space)]
    sign = -1.0 if maximize else 1.0
    candidates = space.filling(1024, seed=0)
    found = []
    for X, y in ((s.X.to(box), sign * s.y.to(box)) for s in exact if isinstance(s, BoundarySamples)):
        if (inside := ((box[0] <= X) & (box[1] >= X)).all(1)).any():
            found.append((y[inside].min(), X[inside][y[inside].argmin(), None]))
    if not usable and not found:
        raise NothingKnown("No boundary with exact values lies within the bounds. Widen them, or use the best run.")

    def losses(boundary: KnownBoundary, X: Tensor) -> Tensor:
        return sign * known_on(boundary, boundary.project(X), (), box)

    def total(boundary: KnownBoundary, spread: Tensor, X: Tensor) -> Tensor:
        return losses(boundary, X).sum() / spread

    for boundary in usable:
        sampled = losses(boundary, candidates)
        points = candidates[sampled.argsort()[:8]]
        if sampled.std() > 0:
            points = torch.cat([points, space.refined(partial(total, boundary, sampled.std()), points, 100, 1e-10)])
        least, row = losses(boundary, points).min(0)
        found.append((least, boundary.project(points[row, None])))
    least, point = min(found, key=lambda pair: pair[0].item())
    return point, sign * least
