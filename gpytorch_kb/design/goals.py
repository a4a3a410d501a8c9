"""The next runs of a search for the simulator's least or greatest value."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.acquisition.objective import PosteriorTransform
from botorch.posteriors import GPyTorchPosterior
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from gpytorch_kb.boundaries import KnownBoundary
from gpytorch_kb.data.observations import BESIDE
from gpytorch_kb.data.runs import Runs
from gpytorch_kb.design.known_best import NothingKnown, best_on_boundaries
from gpytorch_kb.design.space import refine, sobol_points
from gpytorch_kb.design.trust_region import local_steps
from gpytorch_kb.model import KnownBoundaryGP
from gpytorch_kb.optimize import outside_inference_mode

CLEARANCE = 2 * BESIDE
"""No run is made within this share of the box's width of an exact boundary."""
CANDIDATES, RESTARTS = 1024, 5
FEW_INPUTS = 8
"""Up to this many, a search with gradients can afford to spend every other batch on the whole box."""


class _Bold(PosteriorTransform):
    """The signed output over its `spread`, with a third of its standard deviation.

    Honest intervals from a few runs are so wide in the corners of the box that a search would visit little else.
    BoTorch rounds variances up to 1e-12, whatever their units, so they must be relative.
    """

    def __init__(self, sign: float, spread: float) -> None:
        super().__init__()
        self.factor = sign / spread

    def evaluate(self, Y: Tensor, X: Tensor | None = None) -> Tensor:
        return self.factor * Y[..., 0]

    def forward(self, posterior: Any, X: Tensor | None = None) -> GPyTorchPosterior:
        variance = DiagLinearOperator(posterior.variance[..., 0] * (self.factor / 3) ** 2)
        return GPyTorchPosterior(MultivariateNormal(self.evaluate(posterior.mean), variance))


class Search(NamedTuple):
    """`sign` is 1 to maximise and -1 to minimise. `known` is the best point on the boundaries, with its value."""

    start: KnownBoundaryGP
    sign: float
    known: tuple[Tensor, Tensor] | None
    seed: int
    """Of the sequence that fills the box until there are enough runs for a model."""

    @classmethod
    def of(cls, model: KnownBoundaryGP, goal: str, seed: int) -> "Search":
        known = None
        with contextlib.suppress(NothingKnown):
            known = best_on_boundaries(model, maximize=goal == "maximize")
        return cls(model, 1.0 if goal == "maximize" else -1.0, known, seed)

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
        wasted = (torch.cdist(X / width, taken / width, p=torch.inf) < 1e-9).any(1)
        for boundary in self._exact:
            wasted |= boundary.offset(X, width) < 0.99 * CLEARANCE
        return wasted

    def _improving(self, model: KnownBoundaryGP, centre: Tensor, best: Tensor, taken: Tensor, seed: int) -> Tensor:
        """A point of high expected improvement, or none."""
        box, points = self.box, sobol_points(self.box, CANDIDATES, seed)
        spread = model.state.data.scales.spread
        function = LogExpectedImprovement(model, best / spread, _Bold(self.sign, spread))
        pulls = torch.linspace(0.1, 1, CANDIDATES // 4).to(box)[:, None] ** 3
        points = torch.cat([points, centre.clamp(*box).lerp(points[: len(pulls)], pulls)])
        starts = points[function(points[:, None]).topk(RESTARTS).indices]
        X = torch.cat([refine(lambda X: -function(X[:, None]), starts, box, 40, 1e-4, apart=True), starts])
        values = function(X[:, None]).masked_fill(self._is_wasted(X, taken), -torch.inf)
        return X[values.argmax(), None][: int(values.max() > -torch.inf)]

    def _globally(self, model: KnownBoundaryGP, runs: Runs, X: Tensor, failed: Tensor, count: int, seed: int) -> Tensor:
        """`X` and more, up to `count`. Each is taken to give what is expected, and a failed run a middling value."""
        points, values = runs.X, self.sign * model.predict_mean(runs.X)  # Noisy runs flatter the best of them.
        if len(failed):
            dull = (self.sign * model.predict_mean(failed)).minimum(values.median())
            model = model.get_fantasy_model(failed[None], self.sign * dull[None])
        if self.known:
            points, values = torch.cat([points, self.known[0]]), torch.cat([values, self.sign * self.known[1][None]])
        centre, best, new = points[values.argmax()], values.max(), X
        for number in range(count - len(X)):
            if len(new):
                believed = model.predict_mean(new).view(1, -1)
                model, best = model.get_fantasy_model(new[None], believed), best.maximum((self.sign * believed).max())
            X = torch.cat(
                [X, new := self._improving(model, centre, best, torch.cat([runs.X, failed, X]), seed + number)]
            )
        return X

    def _locally(self, runs: Runs, failed: Tensor, count: int) -> Tensor:
        width, kept = self.start.bounds.diff(dim=0)[0], ~runs.values.isnan()
        scaled = runs.X[kept] / width, -self.sign * runs.values[kept], -self.sign * runs.slopes[kept] * width
        X = (local_steps(*scaled, runs.variance[kept, 0], self.box / width, count) * width).clamp(*self.box)
        return X[~self._is_wasted(X, torch.cat([runs.X, failed]))]

    @outside_inference_mode
    @torch.no_grad()
    def propose(
        self, runs: Runs, fitted: Callable[[], KnownBoundaryGP], count: int, failed: Tensor, seed: int
    ) -> Tensor:
        """`fitted` gives the model of all the runs, which a local step does without."""
        X, (made, dim) = runs.X[:0], runs.X.shape
        sloped = made > 0 and not runs.slopes[(self.sign * runs.values).nan_to_num(-torch.inf).argmax()].isnan().any()
        started = made >= min(dim + 2, 10) or (sloped and dim > FEW_INPUTS)
        if sloped and started and (dim > FEW_INPUTS or (made // count) % 2):
            with warnings.catch_warnings(action="ignore"):  # They would be about a model that the user never sees.
                X = self._locally(runs, failed, count)
        if started and len(X) < count:
            X = self._globally(fitted(), runs, X, failed, count, seed)
        if len(X) < count:
            taken = torch.cat([runs.X, failed, X])
            spare = sobol_points(self.box, 1024 + len(taken) + count, self.seed)[len(taken) :]
            X = torch.cat([X, spare[~self._is_wasted(spare, taken)]])[:count]
        return X
