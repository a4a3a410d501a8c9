"""Some outputs' members, conditioned in batches, with their weights. One output needs no dimension of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from gpytorch_kb import tuning
from gpytorch_kb.data.observations import Observations
from gpytorch_kb.data.replicates import first_alike
from gpytorch_kb.data.runs import Runs
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.kernels.rows import along_batch, square
from gpytorch_kb.lazy import lazy
from gpytorch_kb.members.batches import batches, stacked
from gpytorch_kb.members.conditioned import Conditioned
from gpytorch_kb.members.member import Member
from gpytorch_kb.members.noise import Noise, PossibleNoise
from gpytorch_kb.processes.mixture import Mixture, mixture_mean, weighted_sum
from gpytorch_kb.processes.process import Process


@dataclass(frozen=True)
class Ensemble:
    members: Sequence[Member]
    """All that the model stores, best first. Some may not be in use."""
    places: Sequence[Sequence[int]]
    """For each batch, those of its members."""
    batches: Sequence[Conditioned]
    weights: Tensor
    """`M`, or `k x M`, in the order of the batches."""
    factors: Tensor
    """Likewise, any on the members' variances that their batches lack."""
    rows: Callable[[], Observations]
    """Gives the rows. A field's are too large to keep."""
    condition: Callable[[Member], Conditioned]
    """Gives any one member alone, on the same rows."""
    is_in_order: bool = True
    """False once rows have been added, since those come last in the factorisation."""
    _alone: dict[int, Conditioned] = field(default_factory=dict, init=False)

    @property
    def data(self) -> TrainingData:
        return self.batches[0].data

    @lazy
    def used(self) -> list[int]:
        return [place for places in self.places for place in places]

    @property
    def _sizes(self) -> list[int]:
        return [len(places) for places in self.places]

    def alone(self, place: int) -> Conditioned:
        """A member outside any batch, as the modules and sample paths need it."""
        if [place] in self.places:
            return self.batches[self.places.index([place])]
        if place not in self._alone:
            with torch.no_grad():
                self._alone[place] = self.condition(self.members[place])
        return self._alone[place]

    @property
    def leader(self) -> int:
        return min(self.used)

    def given(self, rows: Observations, data: TrainingData) -> Ensemble | None:
        """For one output: with further rows, of `data`, at a cost of O(n^2). None if some member's map fails them.

        Replicates change rows that it has, and slopes that are reduced are quicker afresh, so those cost O(n^3).
        """
        earlier = self.rows()
        if any(not batch.would_suit(rows) or batch.is_misled_by(rows, earlier).any() for batch in self.batches):
            return None
        kept = data.observations[data.observations.run < len(self.data.runs.X)]
        has_replicates = not (
            kept.repeats.equal(earlier.repeats) and kept.variance.nansum() == earlier.variance.nansum()
        )
        if has_replicates or earlier.span is not None or data.observations.span is not None:
            return of_one_output(self.members, data)
        grown = [replace(batch, data=data).given(rows) for batch in self.batches]
        return replace(for_one_output(self.members, self.places, grown, self.weights), is_in_order=False)

    def weighted_members(self) -> list[Member]:
        """For one output: those in use, best first, with weights that sum to 1."""
        pairs = sorted(zip(self.used, self.weights.tolist(), strict=True))
        return [replace(self.members[place], weight=weight) for place, weight in pairs]

    def _process_of(self, number: int) -> Process:
        return self.alone(self.used[number]).process

    @lazy
    def process(self) -> Process:
        if self.weights.shape == (1,):
            return self.batches[0].process
        each = [batch.process for batch in self.batches]
        return Mixture(each, self._sizes, self.weights, self.factors, self.data.boundaries, self._process_of)

    def of_members(self, each: Sequence[Tensor], event_dims: int = 0) -> Tensor:
        """From a tensor for each batch, one whose last batch dimension is all the members."""
        if event_dims:
            return along_batch(each, self._sizes, event_dims)
        return along_batch([own[..., None] for own in each], self._sizes, 1)[..., 0]

    @property
    def nugget(self) -> float:
        return max(torch.as_tensor(batch.latent.nugget).max().item() for batch in self.batches)

    def degrees_of_freedom(self, further: int) -> float:
        """Of the leading member's predictions, after some further runs."""
        if not (self.batches[0].latent.layers and self.members[self.leader].calibration.student_t):
            return math.inf
        each = self.of_members([batch.latent.degrees_of_freedom for batch in self.batches])
        return max(int(each[self.used.index(self.leader)]) + further, 3)

    def _noise_shares(self, part_of: Callable[[Member], Noise | PossibleNoise | None]) -> Tensor:
        """What each member adds to the variance of one kind of noise."""
        members = [self.members[place] for place in self.used]
        none = self.weights.new_zeros(1)
        variances = torch.cat([none if (noise := part_of(member)) is None else noise.variance for member in members])
        if self.weights.ndim > 1:  # An output's noise is in proportion to its variance, before calibration.
            variances = variances * self.factors / _calibrations(members)
        return self.weights * variances

    def noise_variance(self, part_of: Callable[[Member], Noise | PossibleNoise | None]) -> Tensor:
        """Of one kind of noise, as the members' weighted mean. It is zero where they have none."""
        return self._noise_shares(part_of).sum(-1)

    def _loudness_at(self, points: Tensor) -> Tensor:
        return self.of_members([batch.member.loudness_at(points) for batch in self.batches], 1)

    @lazy
    def run_noise_shares(self) -> Tensor:
        """Outputs that share their members take their own size of noise, and its shape, from any replicates."""
        is_measurable = self.weights.ndim > 1 and math.isnan(self.data.new_variance)
        if not (is_measurable and (rows := self.rows()).repeats.any()):
            return self._noise_shares(lambda member: member.run_noise)
        loudness = self._loudness_at(rows.points)
        count = rows.repeats.sum()
        variances = rows.scatter[:, 0] @ loudness.reciprocal().T / count
        log_likelihoods = -0.5 * (count * variances.clamp_min(1e-300).log() + loudness.log() @ rows.repeats)
        return log_likelihoods.softmax(-1) * variances

    @lazy
    def noise_varies(self) -> bool:
        return math.isnan(self.data.new_variance) and any(batch.member.loudness for batch in self.batches)

    def noise_at(self, points: Tensor) -> Tensor:
        """The `... x m` variances that the members have learnt for single runs at `m x d` points."""
        return self.run_noise_shares @ self._loudness_at(points)

    def left_out(self, rows: Observations, groups: Tensor) -> tuple[Tensor, Tensor]:
        """The mixture's mean and variance at each of the rows that are values, given the other groups."""
        each = [batch.left_out(rows, groups) for batch in self.batches]
        means = self.of_members([e.mean for e in each], 1)
        variances = self.of_members([e.variance for e in each], 1)
        mean = mixture_mean(self.weights, means)
        disagreement = weighted_sum(self.weights, square(means - mean.unsqueeze(-2)))
        return mean, disagreement + weighted_sum(self.weights * self.factors, variances)

    def left_out_runs(self, runs: Runs) -> tuple[Tensor, Tensor]:
        """The `k x n` means and variances at the runs, each given the other points. NaN where there is no row."""
        rows = self.rows()
        found = runs.X.new_full((2, len(rows.values) if rows.has_outputs else 1, len(runs.X)), torch.nan)
        if len(rows) and self.can_leave_out:
            of_values = rows.run[rows.kind == 0]
            each = torch.stack(self.left_out(rows, first_alike(rows.points))).view(*found.shape[:2], len(of_values))
            found[..., runs.first[of_values[of_values >= 0]]] = each[..., of_values >= 0]
        return found[0][:, runs.first], found[1][:, runs.first]

    @property
    def can_leave_out(self) -> bool:
        return all(batch.latent.layers and (batch.latent.degrees_of_freedom >= 1).all() for batch in self.batches)


def _calibrations(members: Sequence[Member]) -> Tensor:
    return members[0].box.new_tensor([member.calibration.variance_factor for member in members])


def condition_calibrated(members: Sequence[Member], data: TrainingData) -> Conditioned:
    """One batch of one output's members, as the model predicts with them."""
    factor = _calibrations(members).squeeze(0)
    before = Conditioned.before_any_row(stacked(members), data, factor)
    latent = replace(before.latent, nugget=members[0].kernel.least_nugget)
    if data.level_is_unknown:
        latent = replace(latent, trend_precision=1 / (tuning.UNBOUNDED * factor * before.member.outputscale))
    return replace(before, latent=latent).given(data.observations)


def _of_places(members: Sequence[Member], chosen: Sequence[int], data: TrainingData) -> Ensemble:
    alike = batches([members[place] for place in chosen], data, data.observations.reduced_size)
    places = [[chosen[number] for number in numbers] for numbers in alike]
    conditioned = [condition_calibrated([members[place] for place in own], data) for own in places]
    weights = data.scales.box.new_tensor([members[place].weight or 1.0 for own in places for place in own])
    return for_one_output(members, places, conditioned, weights / weights.sum())


def for_one_output(
    members: Sequence[Member], places: Sequence[Sequence[int]], conditioned: Sequence[Conditioned], weights: Tensor
) -> Ensemble:
    data = conditioned[0].data
    return Ensemble(
        members,
        places,
        conditioned,
        weights,
        torch.ones_like(weights),
        rows=lambda: data.observations,
        condition=lambda member: condition_calibrated([member], data),
    )


def of_one_output(members: Sequence[Member], data: TrainingData) -> Ensemble | None:
    """With the members whose maps suit the runs, or failing those, with any that have no weight. None if none do."""
    for in_reserve in (False, True):
        chosen = [place for place, member in enumerate(members) if (not member.weight) == in_reserve]
        while chosen:
            found = _of_places(members, chosen, data)
            suits = found.of_members([batch.suits for batch in found.batches]).tolist()
            if all(suits):
                return found
            chosen = sorted(place for place, own in zip(found.used, suits, strict=True) if own)
    return None
