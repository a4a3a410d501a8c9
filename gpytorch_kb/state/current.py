"""A model's data and hyperparameters, with the one cache of what follows from them."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpytorch_kb.data.observations import RESOLUTION
from gpytorch_kb.data.runs import Runs
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.default import estimate
from gpytorch_kb.kernels.rows import Rows, Segment, broadcast, join
from gpytorch_kb.optimize import outside_inference_mode
from gpytorch_kb.processes.posterior import Posterior, condition
from gpytorch_kb.state.stored import StoredHyperparameters


class Fantasy(NamedTuple):
    """Observations that are imagined, or have a batch shape. They keep their gradients, and are never fitted."""

    X: Tensor
    Y: Tensor
    variance: Tensor
    gradients: Tensor | None


@dataclass
class ModelState:
    data: TrainingData
    stored: StoredHyperparameters
    fantasies: tuple[Fantasy, ...] = ()
    _cache: tuple[list[float], dict[Callable, Any]] = field(default_factory=lambda: ([], {}))

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cache": ([], {})}

    @outside_inference_mode
    def derived(self, compute: Callable[[ModelState], Any]) -> Any:
        """`compute(self)`, kept until a hyperparameter changes."""
        key, (cached_key, results) = self.stored.fingerprint(), self._cache
        if key != cached_key:
            self._cache = key, (results := {})
        if compute not in results:
            with torch.no_grad():
                results[compute] = compute(self)
        return results[compute]

    def _process(self) -> Posterior:
        process = self.stored.read().posterior(self.data)
        for fantasy in self.fantasies:
            process = self._imagine(process, fantasy)
        return process

    def process(self) -> Posterior:
        return self.derived(ModelState._process)

    def trained_process(self) -> Posterior:
        process = self.derived(ModelState._process)
        if self._cache[0] == self.stored.unestimated:
            raise ValueError(
                f"The model's {' and '.join(self.stored.needed)} have not been estimated. Call .fit() first, or "
                "give lengthscale and outputscale to the constructor."
            )
        return process

    def degrees_of_freedom(self, process: Posterior) -> float:
        if not process.layers or not self.stored.calibration[1]:
            return math.inf
        return max(process.size - process.trend.rank.max().item(), 3)

    def without_values(self) -> Posterior:
        """The process given the boundaries and any derivatives, with the trend at its estimate."""
        hyper, fitted, rows = self.stored.read(), self.process(), self.data.observations
        prior = hyper.prior(self.data, hyper.variance)
        prior = prior.with_trend(prior.trend.given(fitted.trend.coefficients)) if fitted.layers else prior
        return rows[rows.kind > 0].assimilated(Posterior(prior, nugget=fitted.nugget), hyper.values["noise"])

    def fitted(self) -> ModelState:
        """Estimate the hyperparameters, in place. The result has scales that allow for any runs added since."""
        if self.fantasies:
            raise ValueError("A fantasy model, or one with a batch shape, cannot be fitted. Fit the one it came from.")
        grown = len(self.data.runs.X) != self.data.scales.run_count
        data = self.data.rescaled(self.data.runs) if grown else self.data
        with torch.no_grad():
            self.stored.assign(estimate(data, self.stored.read(), self.stored.free))
        return ModelState(data, self.stored)

    def run_noise(self) -> Tensor:
        """The variance of each run that has a value."""
        stated = self.data.runs.variance[~self.data.runs.Y.isnan()]
        return torch.where(stated.isnan(), self.stored.raw("noise").exp(), stated)

    def new_noise(self) -> Tensor:
        """The variance of a further run."""
        inferred = self.stored.raw("noise").detach()[0].exp()
        return inferred if math.isnan(self.data.new_variance) else inferred.new_tensor(self.data.new_variance)

    def row_noise(self, rows: Rows, variance: Tensor | None = None) -> Tensor:
        """The `... x N` noise of new rows: `variance`, or a further run's, on values, and none on derivatives."""
        parts = []
        for points, wrt, *_ in rows:
            floor = points.new_full(points.shape[-2:-1], (RESOLUTION * self.data.scales.of_derivative(wrt)) ** 2)
            parts.append(floor if wrt else floor + (self.new_noise() if variance is None else variance))
        return join(parts, -1, 1)

    def _imagine(self, process: Posterior, fantasy: Fantasy) -> Posterior:
        rows, values = [Segment(fantasy.X)], [fantasy.Y]
        for column, slopes in enumerate(() if fantasy.gradients is None else fantasy.gradients.unbind(-1)):
            if (seen := ~slopes.isnan().view(-1, slopes.shape[-1]).any(0)).any():
                rows.append(Segment(fantasy.X if seen.all() else fantasy.X[..., seen, :], (column,)))
                values.append(slopes[..., seen])
        return condition(process, rows, join(values, -1, 1), self.row_noise(rows, fantasy.variance))

    def copy(self, process: Posterior | None = None, **changes: Any) -> ModelState:
        """A state with its own copy of the hyperparameters, and with `process` if that is already known."""
        cache = self.stored.fingerprint(), {} if process is None else {ModelState._process: process}
        return replace(self, stored=copy.deepcopy(self.stored), _cache=cache, **changes)

    @torch.no_grad()
    def with_runs(self, more: Runs) -> ModelState:
        """Add runs at a cost of O(n^2)."""
        data = self.data.plus(more)
        new = data.observations[data.observations.run >= len(self.data.runs.X)]
        return self.copy(new.assimilated(self.process(), self.stored.raw("noise").exp()), data=data)

    def with_fantasy(self, fantasy: Fantasy) -> ModelState:
        return self.copy(self._imagine(self.process(), fantasy), fantasies=(*self.fantasies, fantasy))

    def to(self, device: torch.device) -> ModelState:
        old = self.data
        scales = old.scales._replace(bounds=old.scales.bounds.to(device), box=old.scales.box.to(device))
        data = old.at_scales(old.runs.to(device), old.layout, old.stated_trend, scales, old.names, old.new_variance)
        moved = [[part if part is None else part.to(device) for part in fantasy] for fantasy in self.fantasies]
        return ModelState(data, self.stored.to(device), tuple(map(Fantasy._make, moved)))

    @property
    def batch_shape(self) -> torch.Size:
        return broadcast(*(part.shape[:-1] for f in self.fantasies for part in (f.X[..., 0], f.Y)))
