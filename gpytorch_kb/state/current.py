"""The state of a model with one output."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpytorch_kb.data.observations import RESOLUTION
from gpytorch_kb.data.runs import Runs
from gpytorch_kb.data.suspects import warn_of_outliers
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.default import estimate
from gpytorch_kb.fitting.hyperparameters import Hyperparameters, declarations
from gpytorch_kb.fitting.pool import Pool
from gpytorch_kb.kernels.rows import Rows, join
from gpytorch_kb.processes.average import Average
from gpytorch_kb.processes.posterior import Posterior
from gpytorch_kb.processes.prediction import block_size
from gpytorch_kb.processes.process import Process
from gpytorch_kb.processes.trend import Trend
from gpytorch_kb.state.arguments import as_arguments
from gpytorch_kb.state.base import LABELS, State
from gpytorch_kb.state.stored import StoredHyperparameters


class Member(NamedTuple):
    """One of the GPs in use, with its place among those stored."""

    number: int
    hyper: Hyperparameters
    latent: Posterior

    @property
    def prior(self) -> Any:
        return self.latent.prior

    @property
    def estimated_trend(self) -> Trend:
        return self.prior.trend.given(self.latent.trend.coefficients) if self.latent.layers else self.prior.trend


def degrees(member: Any, further: int) -> float:
    """The degrees of freedom of a GP's predictions, after some further runs."""
    if not member.latent.layers or not member.hyper.calibration.student_t:
        return math.inf
    return max(member.latent.size + further - member.latent.trend.rank.item(), 3)


def _in_use(members: list[tuple[int, Hyperparameters, Posterior | None]]) -> list[Member]:
    """Those that can represent the runs, with their weights summing to 1."""
    usable = [Member(number, hyper, latent) for number, hyper, latent in members if latent is not None]
    total = sum(member.hyper.weight for member in usable)
    return [m._replace(hyper=replace(m.hyper, weight=m.hyper.weight / total if total else 1.0)) for m in usable]


@dataclass
class ModelState(State):
    data: TrainingData
    stored: StoredHyperparameters

    def fingerprint(self) -> list[Any]:
        return self.stored.fingerprint()

    @property
    def X(self) -> Tensor:
        return self.data.runs.X

    @property
    def bounds(self) -> Tensor:
        return self.data.scales.bounds

    @property
    def boundaries(self) -> tuple[Any, ...]:
        return self.data.layout.originals

    @property
    def block(self) -> int:
        """How many rows to predict at a time."""
        layout = self.data.layout
        sites = [sum(len(block.sites) for block in group.blocks) for group in layout.groups]
        matrices = max([1, *sites])  # A group of boundaries holds about one for each of its sites at a time.
        observed = len(self.data.observations) + layout.emulated_samples
        return block_size(matrices * observed, self.data.projected_coordinates)

    def pool(self) -> Pool:
        """What a fit of these data works from."""
        return Pool(self.data, self.stored.options, declarations(self.data.scales))

    def hyperparameters(self) -> dict[str, Any]:
        samples = self.surrogates()
        return as_arguments(self.stored.read()) | ({"samples": samples} if samples else {})

    def surrogates(self) -> list[Any] | None:
        """For each set of samples, the hyperparameters of its emulator, or None."""
        layout = self.data.layout
        sets: Any = [each for each in layout.stated if each in layout.samples or getattr(each, "samples", None)]
        found = [None if each in layout.samples else each.function.state.hyperparameters() for each in sets]
        return found if any(found) else None

    def _members(self) -> list[Member]:
        stored, rows = list(enumerate(self.stored.read())), self.data.observations
        for in_reserve in (False, True):
            chosen = [(number, hyper) for number, hyper in stored if (not hyper.weight) == in_reserve]
            if members := _in_use([(number, hyper, hyper.posterior(self.data, rows)) for number, hyper in chosen]):
                return members
        raise ValueError('The runs do not all have one sign, which log_output=True needs. Leave it at "auto".')

    def members(self) -> list[Member]:
        return self.derived(ModelState._members)

    def given_runs(self) -> Process:
        members = self.members()
        each = [member.hyper.process(self.data, member.latent) for member in members]
        weights = self.data.scales.box.new_tensor([member.hyper.weight for member in members])
        return Average(each, weights, self.data.boundaries) if len(each) > 1 else each[0]

    def require_estimates(self, fingerprint: list[Any] | None = None) -> None:
        if self.stored.unestimated and self.stored.unestimated == (fingerprint or self.fingerprint()):
            raise ValueError(
                f"The model's {' and '.join(self.stored.needed)} have not been estimated. Call .fit() first, or "
                "give lengthscale and outputscale to the constructor."
            )

    def trained_process(self) -> Process:
        process = self.derived(State._process)
        self.require_estimates(self._cache[0])
        return process

    def degrees_of_freedom(self) -> float:
        return degrees(self.members()[0], sum(fantasy.X.shape[-2] for fantasy in self.fantasies))

    def without_values(self) -> Process:
        """The leading GP given the boundaries, samples and derivatives, with its trend at its estimate."""
        data, member = self.data, self.members()[0]
        hyper, rows = self.stored.read()[member.number], data.observations
        prior = hyper.prior(data, hyper.variance).with_trend(member.estimated_trend)
        latent: Any = hyper.posterior(data, rows[~rows.run_values], Posterior(prior, nugget=member.latent.nugget))
        return hyper.process(data, latent, member.latent)

    def fitted(self, warm: bool) -> ModelState:
        """Estimate the hyperparameters, in place. The result has scales that allow for any runs added since."""
        if self.fantasies:
            raise ValueError("A fantasy model, or one with a batch shape, cannot be fitted. Fit the one it came from.")
        if not self.stored.options.free and not self.stored.needed:
            return self
        grown = len(self.data.runs.X) != self.data.scales.run_count
        data = self.data.rescaled(self.data.runs) if grown else self.data
        warn_of_outliers(data.runs)
        with torch.no_grad():
            data, members = estimate(data, self.stored.read(), self.stored.options, warm and self.stored.fitted)
        self.stored.assign(members)
        return ModelState(data, self.stored)

    def plus(self, X: Any, Y: Any, noise: Any, dY: Any, missing: bool = False) -> ModelState:
        """With further runs, from a user's inputs, outputs, noise and gradients."""
        more = Runs.checked(X, Y, noise, dY, self.X.shape[1], self.data.names, LABELS, missing)
        if noise is None:
            more.variance.fill_(self.data.new_variance)
        return self.with_runs(more)

    def replanned(self, more: Runs | None, like: ModelState | None) -> ModelState:
        """With any further runs and the same bounds, ready to be fitted from the hyperparameters of `like`."""
        runs = self.data.runs if more is None else self.data.runs.plus(more)
        return (like or self).copy(data=self.data.rescaled(runs, keep_bounds=True))

    def inferred(self, name: str) -> Tensor:
        """The variance of a noise, as the members' weighted mean. It is zero if they have none."""
        zero = self.data.scales.box.new_zeros(1)
        return torch.stack([hyper.weight * hyper.values.get(name, zero)[0] for hyper in self.stored.read()]).sum()

    def run_noise(self) -> Tensor:
        """The variance of each run that has a value."""
        valued = ~self.data.runs.Y.isnan()
        if not (stated := self.data.runs.variance[valued]).isnan().any():
            return stated
        each = (
            hyper.weight * hyper.noise_of(self.data.runs.Y[valued], self.data.scales) for hyper in self.stored.read()
        )
        return torch.where(stated.isnan(), sum(each), stated)

    def _new_noises(self) -> tuple[Tensor, Tensor]:
        return self.inferred("noise").nan_to_num(0.0), self.inferred("gradient_noise")

    def new_noise(self) -> Tensor:
        """The variance of a further run."""
        inferred = self.derived(ModelState._new_noises)[0]
        return inferred if math.isnan(self.data.new_variance) else inferred.new_tensor(self.data.new_variance)

    def row_noise(self, rows: Rows, variance: Tensor | None = None) -> Tensor:
        parts, scales, sloped = [], self.data.scales, self.derived(ModelState._new_noises)[1]
        for points, wrt, *_ in rows:
            floor = points.new_full(points.shape[-2:-1], (RESOLUTION * scales.of_derivative(wrt)) ** 2)
            own = sloped / scales.width[wrt[0]] ** 2 if wrt else self.new_noise() if variance is None else variance
            parts.append(floor + own)
        return join(parts, -1, 1)

    def copy(self, known: dict[Callable, Any] | None = None, **changes: Any) -> ModelState:
        return replace(self, stored=self.stored.copy(), _cache=(self.stored.fingerprint(), known or {}), **changes)

    @torch.no_grad()
    def with_runs(self, more: Runs) -> ModelState:
        """Add runs at a cost of O(n^2)."""
        data = self.data.plus(more)
        new = data.observations[data.observations.run >= len(self.data.runs.X)]
        reduced = (
            data.observations.span is not None or self.data.observations.span is not None
        )  # Then afresh is quicker.
        members = _in_use(
            [(k, hyper, hyper.posterior(data, new, old)) for k, hyper, old in self.members() if not reduced]
        )
        grown = self.copy({ModelState._members: members} if members else None, data=data)
        grown.members()  # Runs that no GP can take are refused at once.
        return grown

    def to(self, device: torch.device) -> ModelState:
        old = self.data
        scales = old.scales._replace(bounds=old.scales.bounds.to(device), box=old.scales.box.to(device))
        data = old.at_scales(old.runs.to(device), old.layout, old.stated_trend, scales, old.names, old.new_variance)
        return ModelState(data, self.stored.to(device), fantasies=self.fantasies_on(device))

    def with_stored_noise(self) -> ModelState:
        """Hyperparameters that have been loaded say whether the fit noticed noise."""
        if "noise" not in self.stored.options.doubted:
            return self
        data = self.data.with_noise(any("noise" in hyper.values for hyper in self.stored.read()))
        return ModelState(data, self.stored, fantasies=self.fantasies)
