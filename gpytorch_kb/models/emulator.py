"""The state of a model, apart from GPyTorch: what it has observed, and its cached factorisation."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpytorch_kb.algebra.posterior import Posterior
from gpytorch_kb.algebra.rows import Segment, broadcast, join
from gpytorch_kb.inputs import Names, Wrt
from gpytorch_kb.models.gradient_check import warn_of_contradictions
from gpytorch_kb.models.hyperparameters import Hyperparameters
from gpytorch_kb.models.knowledge import Knowledge
from gpytorch_kb.models.objective import RunLikelihood, boundary_evidence, log_prior
from gpytorch_kb.models.observations import RESOLUTION, Observations, observe
from gpytorch_kb.models.prior import BoundaryPrior, assimilate
from gpytorch_kb.models.runs import Runs


class Fantasy(NamedTuple):
    """New observations that have a batch shape or carry gradients, and so are kept apart from the runs."""

    X: Tensor
    Y: Tensor
    variance: Tensor
    gradients: Tensor | None

    def to(self, device: torch.device) -> Fantasy:
        gradients = None if self.gradients is None else self.gradients.to(device)
        return Fantasy(self.X.to(device), self.Y.to(device), self.variance.to(device), gradients)


@dataclass
class Emulator:
    runs: Runs
    knowledge: Knowledge
    hyper: Hyperparameters
    names: Names
    new_variance: float
    """The noise variance of a further run. NaN stands for the inferred one."""
    fantasies: tuple[Fantasy, ...] = ()
    _cache: tuple[list[float], Posterior] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cache": None}

    @cached_property
    def observations(self) -> Observations:
        return observe(self.runs, self.knowledge)

    @cached_property
    def likelihood(self) -> RunLikelihood:
        """Rows beside a boundary are left out, since they may disagree with it, unless they are most of the data."""
        away = self.observations[~self.observations.beside]
        return RunLikelihood(away if 2 * len(away) >= len(self.observations) else self.observations, self.knowledge)

    @property
    def grown(self) -> bool:
        """Whether runs were added after the scales were set."""
        return len(self.runs.X) != self.knowledge.scales.run_count

    @property
    def orders(self) -> list[Wrt]:
        """Every derivative that the kernel must be able to give."""
        return [*self.observations.wrts, *(boundary.wrt for boundary in self.knowledge.layout.boundaries)]

    def process(self) -> Posterior:
        """The posterior, factorised once for each value of the hyperparameters."""
        key, cached = self.hyper.fingerprint(), self._cache
        if cached is None or cached[0] != key:
            with torch.inference_mode(False), torch.no_grad():
                setting = self.hyper.setting()
                process = assimilate(
                    Posterior(BoundaryPrior(setting, self.knowledge)), self.observations, setting.noise
                )
                for fantasy in self.fantasies:
                    process = self._imagine(process, fantasy)
            cached = self._cache = key, process
        return cached[1]

    def boundaries_and_prior(self) -> Tensor:
        """The terms of the fit's objective beyond the runs' likelihood."""
        setting = self.hyper.setting()
        return boundary_evidence(setting, self.knowledge) + log_prior(setting, self.knowledge)

    def require_trained(self) -> None:
        if self.hyper.untrained:
            raise ValueError(
                f"The model's {' and '.join(sorted(self.hyper.free))} have not been estimated. Call .fit() first, or "
                "give lengthscale and outputscale to the constructor."
            )

    def noise_of(self, variance: Tensor | float) -> Tensor:
        inferred = self.hyper.get_parameter("log_noise").detach().exp()
        variance = torch.as_tensor(variance, dtype=inferred.dtype, device=inferred.device)
        return torch.where(variance.isnan(), inferred, variance)

    def run_variances(self) -> Tensor:
        return self.noise_of(self.runs.variance[~self.runs.Y.isnan()])

    def row_noise(self, rows: list[Segment], value_variance: Tensor | float) -> Tensor:
        """The `... x N` noise of new rows: `value_variance` on the values, and none on the derivatives."""
        parts = []
        for points, wrt in rows:
            floor = points.new_full(points.shape[-2:-1], (RESOLUTION * self.knowledge.scales.of_derivative(wrt)) ** 2)
            parts.append(floor if wrt else floor + self.noise_of(value_variance))
        return join(parts, -1, 1)

    def _imagine(self, process: Posterior, fantasy: Fantasy) -> Posterior:
        rows, values = [Segment(fantasy.X)], [fantasy.Y]
        for column, slopes in enumerate(() if fantasy.gradients is None else fantasy.gradients.unbind(-1)):
            if (seen := ~slopes.isnan().view(-1, slopes.shape[-1]).any(0)).any():
                rows.append(Segment(fantasy.X if seen.all() else fantasy.X[..., seen, :], (column,)))
                values.append(slopes[..., seen])
        return process.condition(process.view(rows), join(values, -1, 1), self.row_noise(rows, fantasy.variance))

    def rebuilt(self, runs: Runs, hyper: Hyperparameters, keep_bounds: bool = False) -> Emulator:
        """The same problem with other runs, which are checked at once and set its scales anew."""
        old = self.knowledge
        bounds = old.scales.bounds if old.scales.bounds_stated or keep_bounds else None
        knowledge = Knowledge.gather(old.layout.given, old.trend, runs, bounds, old.scales.spread)
        rebuilt = Emulator(runs, knowledge, hyper, self.names, self.new_variance)
        rebuilt.observations = observe(runs, knowledge)
        warn_of_contradictions(runs, knowledge.scales.width, self.names)
        return rebuilt

    def with_runs(self, more: Runs, hyper: Hyperparameters) -> Emulator:
        """Add runs at a cost of O(n^2). `hyper` is the new model's own copy of the hyperparameters."""
        key, process = self.hyper.fingerprint(), self.process()
        grown = replace(self, runs=self.runs.plus(more), hyper=hyper)
        with torch.no_grad():
            new = grown.observations[grown.observations.run >= len(self.runs.X)]
            grown._cache = key, assimilate(process, new, self.noise_of(math.nan))
        return grown

    def with_fantasy(self, fantasy: Fantasy, hyper: Hyperparameters) -> Emulator:
        cache = self.hyper.fingerprint(), self._imagine(self.process(), fantasy)
        grown = replace(self, hyper=hyper, fantasies=(*self.fantasies, fantasy), _cache=cache)
        grown.observations = self.observations
        return grown

    @property
    def batch_shape(self) -> torch.Size:
        return broadcast(*(part.shape[:-1] for f in self.fantasies for part in (f.X[..., 0], f.Y)))

    def degrees_of_freedom(self) -> float:
        if not self.hyper.student or not (layers := self.process().layers):
            return math.inf
        precision = self.process().trend_covariance @ sum(layer.basis.mT @ layer.basis for layer in layers)
        identified = precision.diagonal(dim1=-2, dim2=-1).sum(-1).round().max().item()
        return max(sum(layer.root.shape[-1] for layer in layers) - identified, 3)
