"""Points in a box, and local optimisation within it, independent of the inputs' units."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from gpytorch_kb.data.replicates import first_alike
from gpytorch_kb.data.runs import Runs
from gpytorch_kb.descriptions import Description
from gpytorch_kb.design.crashes import Crashes
from gpytorch_kb.levels import Levels
from gpytorch_kb.optimize import minimize
from gpytorch_kb.state.state import State

SPARE = 4
"""Where some points may be repeats or unsafe, this many are drawn for each that is wanted."""
PROBES, STEPS_BACK = 512, 16


def from_unit(unit: Tensor, bounds: Tensor) -> Tensor:
    """Exact at both ends, so that no point is rounded out of the box."""
    return torch.lerp(bounds[0], bounds[1], unit.to(bounds))


def sobol_points(bounds: Tensor, count: int, seed: int) -> Tensor:
    return from_unit(SobolEngine(bounds.shape[1], scramble=True, seed=seed).draw(count, dtype=torch.float64), bounds)


def refine(
    loss: Callable[[Tensor], Tensor],
    start: Tensor,
    bounds: Tensor,
    evaluations: int,
    tolerance: float,
    apart: bool = False,
    held: Tensor | None = None,
) -> Tensor:
    """Move the `n x d` points together, downhill and within the box. With `apart`, each has a loss of its own.

    `held` flags any columns that stay as they are.
    """
    unit = ((start - bounds[0]) / (bounds[1] - bounds[0])).nan_to_num(0.0).clamp(0, 1)

    def points(flat: Tensor, rows: list[int] | slice) -> Tensor:
        moved = from_unit(flat.view(-1, start.shape[1]), bounds)
        return moved if held is None or not held.any() else torch.where(held, start[rows], moved)

    def losses(flat: Tensor, numbers: list[int]) -> Tensor:
        return loss(points(flat, numbers if apart else slice(None))).view(-1)

    found = minimize(losses, unit if apart else unit.reshape(1, -1), 0.0, 1.0, evaluations, tolerance)[0]
    return points(found, slice(None))


@dataclass(frozen=True)
class Space:
    """The inputs at which a run may be made."""

    bounds: Tensor
    """`2 x d`."""
    levels: Levels = field(default_factory=Levels)
    crashes: Crashes | None = None

    @classmethod
    def of(cls, description: Description) -> Space:
        return cls(description.bounds, description.levels)

    @property
    def width(self) -> Tensor:
        return self.bounds[1] - self.bounds[0]

    @property
    def resolution(self) -> Tensor:
        """The width, but so small for an input with levels that any two of those are far apart."""
        return self.width.where(self.width > 0, 1.0) * torch.where(self.levels.flags(self.bounds), 1e-7, 1.0)

    def avoiding(self, failed: Tensor, runs: Runs, state: State) -> Space:
        """Without the region in which these runs show that the simulator crashes."""
        if not len(failed):
            return self
        problem = state.groups[0].problem
        finished = runs.X[~runs.lacking_all]

        def features(X: Tensor) -> Tensor:
            unit = problem.to_unit(X.maximum(problem.box[0]))[:, ~problem.is_category]
            return torch.cat([unit - 0.5, *self.levels.categories.indicators(X)], 1)

        return replace(self, crashes=Crashes.learnt(failed, finished, self.filling(PROBES, 0), features))

    def from_unit(self, unit: Tensor) -> Tensor:
        """`... x d` points from those of the unit cube. Each level gets an equal share of it."""
        return self.levels.from_unit(unit, from_unit(unit, self.bounds), self.bounds)

    def nearest(self, X: Tensor) -> Tensor:
        """The `m x d` points, within the bounds and on the levels."""
        ends = self.from_unit(torch.tensor([[0.0], [1.0]]).expand_as(self.bounds))
        return self.levels.nearest(X.clamp(*ends))

    def allows(self, X: Tensor) -> Tensor:
        """`m` flags: whether a run at each of `m x d` points is unlikely to crash."""
        return X.new_ones(len(X), dtype=torch.bool) if self.crashes is None else self.crashes.excess(X) <= 0

    def filling(self, count: int, seed: int) -> Tensor:
        """`count x d` points that fill the bounds, crashes or not."""
        unit = SobolEngine(len(self.width), scramble=True, seed=seed).draw(count, dtype=torch.float64)
        return self.from_unit(unit)

    def candidates(self, count: int, seed: int) -> Tensor:
        """Up to `count` distinct points that fill what is allowed."""
        X = self.filling(count * (SPARE if self.crashes or self.levels else 1), seed)
        X = X[self.allows(X)]
        return X[first_alike(X).unique()][:count]

    def are_near(self, X: Tensor, others: Tensor, gap: float = 1e-9) -> Tensor:
        """`m` flags: whether each point is within this share of the box's width of another, in every input."""
        return (torch.cdist(X / self.resolution, others / self.resolution, p=torch.inf) < gap).any(1)

    def refined(
        self, loss: Callable[[Tensor], Tensor], start: Tensor, evaluations: int, tolerance: float, apart: bool = False
    ) -> Tensor:
        """As `refine`. A category stays as it is, and an ordered input ends on its nearest level."""
        found = start
        stages = [self.levels.categories.flags(start)]
        if len(self.levels) > len(self.levels.categories):  # The other inputs then adjust to the rounding.
            stages.append(self.levels.flags(start))
        for held in (own for own in stages if not own.all()):
            found = self.nearest(refine(loss, found, self.bounds, evaluations, tolerance, apart, held))
        return found

    def neighbours(self, X: Tensor) -> Tensor:
        """The points that differ from one of these by another category, or by one step of an ordered input."""
        found = [X[:0]]
        for column, choice in self.levels.items():
            numbers = choice.numbers(X)
            places = choice.places(X[:, column])
            for step in (-1, 1) if choice.is_ordered else range(1, len(numbers)):
                moved = (places + step).clamp(0, len(numbers) - 1) if choice.is_ordered else places - step
                found.append(X.index_copy(1, places.new_tensor([column]), numbers[moved, None]))
        return self.nearest(torch.cat(found))

    def short_of_crashes(self, start: Tensor, end: Tensor) -> Tensor:
        """For each pair of `m x d` points, the furthest on the way from one to the other that is allowed."""
        if self.crashes is None:
            return end
        found = start
        for share in torch.linspace(0, 1, STEPS_BACK + 1)[1:].tolist():
            trial = self.nearest(start.lerp(end, share))
            found = trial.where(self.allows(trial)[:, None], found)
        return found
