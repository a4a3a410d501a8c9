"""The next runs of a search for the simulator's least or greatest value."""

import contextlib
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.generation import gen_candidates_scipy
from torch import Tensor

from gpytorch_kb.boundaries import KnownBoundary
from gpytorch_kb.data.observations import BESIDE
from gpytorch_kb.data.runs import Runs
from gpytorch_kb.design.known_best import NothingKnown, best_on_boundaries
from gpytorch_kb.design.optimal import v_optimal
from gpytorch_kb.design.space import from_unit, sobol_points
from gpytorch_kb.model import KnownBoundaryGP
from gpytorch_kb.optimize import outside_inference_mode

CLEARANCE = 2 * BESIDE
"""No run is made within this share of the box's width of an exact boundary."""
CANDIDATES, RESTARTS = 1024, 6
G = dict(r0=0.2, near=20, kernel="rbf", grow=2.0, shrink=0.5, tol=1e-4, every=100, lo=False)


class _InUnitCube(torch.nn.Module):
    """L-BFGS-B's tolerances are absolute, so it must not see the inputs' units."""

    def __init__(self, function: Callable[[Tensor], Tensor], box: Tensor) -> None:
        super().__init__()
        self.function, self.box = function, box

    def forward(self, unit: Tensor) -> Tensor:
        return self.function(from_unit(unit, self.box))


class Search(NamedTuple):
    """`sign` is 1 to maximise and -1 to minimise. `known` is the best point on the boundaries, with its value."""

    start: KnownBoundaryGP
    sign: float
    known: tuple[Tensor, Tensor] | None

    @classmethod
    def of(cls, model: KnownBoundaryGP, goal: str) -> "Search":
        known = None
        with contextlib.suppress(NothingKnown):
            known = best_on_boundaries(model, maximize=goal == "maximize")
        return cls(model, 1.0 if goal == "maximize" else -1.0, known)

    @property
    def _exact(self) -> list[KnownBoundary]:
        return [b for b in self.start.boundaries if isinstance(b, KnownBoundary) and not (b.error or b.wrt)]

    @property
    def box(self) -> Tensor:
        """The bounds, drawn in from the faces that are known."""
        box, gap = self.start.bounds, CLEARANCE * self.start.bounds.diff(dim=0)[0]
        for column, at in (item for b in self._exact if len(b.fixed) == 1 for item in b.fixed.items()):
            if abs(at - box[0, column]) < gap[column]:
                box[0, column] = at + gap[column]
            elif abs(at - box[1, column]) < gap[column]:
                box[1, column] = at - gap[column]
        return box

    def _is_wasted(self, X: Tensor, taken: Tensor) -> Tensor:
        width = self.start.bounds.diff(dim=0)[0]
        wasted = (torch.cdist(X / width, taken / width, p=torch.inf) < 1e-7).any(1)
        for boundary in self._exact:
            wasted |= boundary.offset(X, width) < 0.99 * CLEARANCE
        return wasted

    def _improving(
        self, model: KnownBoundaryGP, box: Tensor, centre: Tensor, best: Tensor, count: int, taken: Tensor, seed: int
    ) -> tuple[Tensor, float]:
        """Up to `count` points of high expected improvement, and the first's. Each allows for the others."""
        transform, chosen, first = ScalarizedPosteriorTransform(box.new_tensor([self.sign])), box[:0], 0.0
        for number in range(count):
            function = _InUnitCube(LogExpectedImprovement(model, best, transform), box)
            unit = sobol_points(box.new_tensor([[0.0], [1.0]]).expand_as(box), CANDIDATES, seed + number)
            around = (centre - box[0]) / (box[1] - box[0]) + (unit[: CANDIDATES // 4] - 0.5) * unit[
                -CANDIDATES // 4 :, :1
            ] ** 3
            unit = torch.cat([unit, around.clamp(0, 1)])[:, None]
            with torch.no_grad():
                starts = unit[function(unit).topk(RESTARTS).indices]
            with (
                warnings.catch_warnings(action="ignore"),
                torch.enable_grad(),
            ):  # A search that stalls has still helped.
                refined = gen_candidates_scipy(starts, function, 0.0, 1.0, options={"maxiter": 60, "factr": 1e10})[0]
            with torch.no_grad():
                X = from_unit(unit := torch.cat([refined.detach(), starts]), box)[:, 0]
                values = function(unit).masked_fill(self._is_wasted(X, torch.cat([taken, chosen])), -torch.inf)
            if not values.max() > -torch.inf:
                break
            chosen, first = torch.cat([chosen, new := X[values.argmax(), None]]), first or values.max().exp().item()
            if number + 1 < count:  # As if it had given what is expected.
                believed = model.predict(new).mean
                model, best = model.get_fantasy_model(new[None], believed[None]), best.maximum(self.sign * believed[0])
        return chosen, first

    def _radius(self, unit: Tensor, values: Tensor) -> float:
        """It follows from the runs in order, so a resumed search has the same."""
        radius, best = G["r0"], 0
        for run in range(1, len(unit)):
            step = (unit[run] - unit[best]).abs().max().item()
            if values[run] > values[best]:
                radius, best = min(max(radius, G["grow"] * step), 0.5), run
            elif step <= 1.001 * radius:
                radius = G["shrink"] * max(step, radius / 4)
        return radius

    def _locally(self, runs: Runs, count: int, taken: Tensor, seed: int) -> Tensor:
        """Within a trust region about the best run, under a model of the runs nearest to it."""
        box, values = self.box, (self.sign * runs.Y).nan_to_num(-torch.inf)
        width, centre = box[1] - box[0], runs.X[values.argmax()]
        radius = self._radius(runs.X / width, values)
        region = torch.stack([(centre - radius * width).clamp(*box), (centre + radius * width).clamp(*box)])
        if radius < 1e-5 or (region[0] >= region[1]).any():
            return box[:0]
        near = ((runs.X - centre) / width).norm(dim=1).argsort()[: G["near"]]
        noise = "infer" if runs.variance.isnan().any() else runs.variance[near] if runs.variance.any() else None
        options = {"train_dY": runs.gradients[near], "train_Yvar": noise, "kernel": G["kernel"]}
        with warnings.catch_warnings(action="ignore"):
            model = KnownBoundaryGP(runs.X[near], runs.Y[near], bounds=region, **options).fit()
        X, gain = self._improving(model, region, centre, values.max(), count, taken, seed)
        return X if gain > G["tol"] * (values[near].max() - values[near].median()) else box[:0]

    @outside_inference_mode
    def propose(
        self, runs: Runs, fitted: Callable[[], KnownBoundaryGP], count: int, failed: Tensor, seed: int
    ) -> Tensor:
        taken, X, dim = torch.cat([runs.X, failed]), runs.X[:0], runs.X.shape[1]
        sloped = (
            len(runs.X) > 0 and not runs.gradients[(self.sign * runs.Y).nan_to_num(-torch.inf).argmax()].isnan().any()
        )
        if sloped and len(runs.X) % G["every"] != G["every"] - 1:
            X = self._locally(runs, count, taken, seed)
        if len(X) < count and (sloped or len(runs.X) >= min(dim + 2, 10)):
            model = fitted()
            points, values = runs.X, self.sign * model.predict(runs.X).mean  # Noisy runs flatter the best of them.
            if self.known:
                points, values = (
                    torch.cat([points, self.known[0]]),
                    torch.cat([values, self.sign * self.known[1][None]]),
                )
            if len(avoided := torch.cat([failed, X])):
                model = model.get_fantasy_model(
                    avoided[None], self.sign * (self.sign * model.predict(avoided).mean).minimum(values.median())[None]
                )
            more = self._improving(
                model, self.box, points[values.argmax()], values.max(), count - len(X), torch.cat([taken, X]), seed
            )
            X = torch.cat([X, more[0]])
        if len(X) < count:
            region = sobol_points(self.box, 1024, seed)
            filling = v_optimal(fitted(), count - len(X), False, region, seed, torch.cat([failed, X]))
            spare = region[~self._is_wasted(region, taken)][: len(filling)]
            X = torch.cat([X, torch.where(self._is_wasted(filling, taken)[:, None], spare, filling)])
        return X
