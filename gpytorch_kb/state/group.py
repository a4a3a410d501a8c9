"""Some outputs and their members. This is the group of one output, and `shared` has that of many."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb import tuning
from gpytorch_kb.data.runs import Runs
from gpytorch_kb.data.suspects import warn_of_outliers
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.default import estimate
from gpytorch_kb.fitting.noise import reconciled
from gpytorch_kb.members.ensemble import Ensemble, of_one_output
from gpytorch_kb.members.noise import RunNoise
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.processes.prediction import block_size
from gpytorch_kb.state.arguments import as_arguments
from gpytorch_kb.state.stored import StoredMembers

if TYPE_CHECKING:
    from gpytorch_kb.state.spec import Spec


class Served(NamedTuple):
    """Some outputs that one ensemble predicts."""

    outputs: np.ndarray
    ensemble: Ensemble
    sizes: Tensor
    """Of each output's values. Its resolution is a share of that."""


@dataclass(frozen=True, eq=False)
class Group:
    """The methods that take `runs` and `spec` are given those of the whole model."""

    outputs: np.ndarray
    lead: int
    """The output whose data it holds, and in whose units its members are."""
    data: TrainingData
    stored: StoredMembers

    @property
    def problem(self) -> Problem:
        return Problem(self.data, self.stored.options)

    def block(self, members: int) -> int:
        """How many rows to predict at a time, for a batch of this many members."""
        layout = self.data.layout
        sites = [sum(len(block.sites) for block in group.blocks) for group in layout.groups]
        matrices = max([1, *sites])  # A group of boundaries holds about one for each of its sites at a time.
        observed = len(self.data.observations) + layout.emulated_samples
        return block_size(members * matrices * observed, self.data.projected_coordinates)

    def outline(self) -> dict[str, Any]:
        return {"outputs": self.outputs.tolist()}

    def hyperparameters(self) -> dict[str, Any]:
        samples = self.surrogates()
        return as_arguments(self.stored.read(), self.stored.own_kernel) | ({"samples": samples} if samples else {})

    def surrogates(self) -> list[dict[str, Any] | None] | None:
        """For each set of samples, the hyperparameters of its emulator, or None."""
        layout = self.data.layout
        sets: list[Any] = [
            known for known in layout.stated if known in layout.samples or getattr(known, "samples", None)
        ]
        found = [None if known in layout.samples else known.function.group.hyperparameters() for known in sets]
        return found if any(found) else None

    def ensemble(self) -> Ensemble:
        """Of the lead alone."""
        if (found := of_one_output(self.stored.read(), self.data)) is None:
            raise self.problem.no_logarithm()
        return found

    def serving(self, ensemble: Ensemble) -> list[Served]:
        return [Served(self.outputs, ensemble, self.data.scales.box.new_tensor(self.data.scales.spread))]

    def served(self, runs: Runs, spec: Spec) -> list[Served]:
        return self.serving(self.ensemble())

    def updated(self, before: Callable[[], list[Served]], old_runs: int) -> list[Served] | None:
        """What it served `before`, given the runs that it has gained. None if its members cannot take them."""
        rows = self.data.observations
        (served,) = before()
        ensemble = served.ensemble.given(rows[rows.run >= old_runs], self.data)
        return None if ensemble is None else self.serving(ensemble)

    def run_noise(self) -> Tensor:
        """The variance of each of the lead's runs. It has gradients."""
        runs = self.data.runs
        noisy = [member for member in self.stored.read() if member.run_noise]
        inferred = sum(member.weight * member.noise_at(runs.X) for member in noisy)
        return torch.where(runs.variance[:, 0].isnan(), inferred, runs.variance[:, 0])

    def copy(self) -> Self:
        return replace(self, stored=self.stored.copy())

    def to(self, device: torch.device) -> Self:
        return replace(self, data=self.data.to(device), stored=self.stored.to(device))

    def within(self, places: np.ndarray, runs: Runs, spec: Spec, served: Callable[[], list[Served]]) -> Self:
        """For a subset of the model, in which each output has a new place or -1. It needs what it `served` there."""
        return replace(self, outputs=places[self.outputs], lead=int(places[self.lead]))

    def with_stored_noise(self) -> Self:
        """Hyperparameters that have been loaded say whether the fit noticed noise."""
        if not self.stored.options.doubted.values:
            return self
        return replace(self, data=self.data.with_noise(any(member.run_noise for member in self.stored.read())))

    def with_data(self, data: TrainingData) -> Self:
        """If its runs contradict each other or a boundary, and a fit can take that for noise, they are noisy."""
        member = self.stored.read()[0]
        may_be_noisy = self.stored.options.doubted.values and bool(member.kernel.lengthscale_ranges(self.problem))
        if may_be_noisy and member.run_noise is not None:  # A gap that its noise cannot explain is looked at anew.
            points, gaps = data.noise_on_boundaries
            if (gaps.abs() > tuning.EXPLAINED_DEVIATIONS * member.noise_at(points).sqrt()).any():
                reconciled(data.with_noise(False), may_be_noisy)
        return replace(self, data=reconciled(data, may_be_noisy))

    def as_own(self, runs: Runs) -> Runs:
        """The lead's column of the model's runs, with any that are not stated to be noisy marked as its own are."""
        own = runs.of([self.lead])
        if not math.isnan(self.data.new_variance):
            return own
        return replace(own, variance=own.variance.masked_fill(own.variance == 0, math.nan))

    @property
    def lacks_noise(self) -> bool:
        """Whether its runs have turned out to be noisy since its members were set."""
        return math.isnan(self.data.new_variance) and not any(member.run_noise for member in self.stored.read())

    def with_first_noise(self) -> Self:
        """For members that have yet to be fitted."""
        members = [member.with_parts(RunNoise.start(self.problem)) for member in self.stored.read()]
        self.stored.assign(members, is_fitted=False)
        return self

    @property
    def can_be_fitted(self) -> bool:
        return bool(self.stored.options.learnt or self.stored.needed)

    def fitted_alone(self, warm: bool = False) -> Self:
        """Estimate the members from the lead, in place. The result has scales that allow for any runs added since."""
        if not self.can_be_fitted:
            return self
        data = self.data
        options = self.stored.options
        present = self.stored.read()
        data = data if len(data.runs.X) == data.scales.run_count else data.rescaled(data.runs)
        warn_of_outliers(data.runs)
        with torch.no_grad():
            data, members = estimate(data, self.stored.read(), options, warm and self.stored.is_fitted)
        if not options.learnt.calibration:
            members = [replace(member, calibration=present[0].calibration) for member in members]
        self.stored.assign(members)
        return replace(self, data=data)

    def fitted(self, runs: Runs, spec: Spec, warm: bool) -> Self:
        return self.fitted_alone(warm)
