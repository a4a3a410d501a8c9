"""Outputs that share their members, in batches that each have one factorisation for each member."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb import tuning
from gpytorch_kb.boundaries import BoundarySamples, KnownBoundary
from gpytorch_kb.boundaries.layout import Layout
from gpytorch_kb.boundaries.outputs import ForOutputs
from gpytorch_kb.boundaries.projected import BoundarySet
from gpytorch_kb.data.observations import Observations, observe
from gpytorch_kb.data.replicates import pooled
from gpytorch_kb.data.runs import Runs
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.likeness import representatives, spread_over
from gpytorch_kb.fitting.sharing import joined_scores, most_useful, share, share_all, shared_weights
from gpytorch_kb.members.conditioned import Conditioned
from gpytorch_kb.members.ensemble import Ensemble
from gpytorch_kb.members.member import Member
from gpytorch_kb.members.options import FitOptions
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.state.group import Group, Served
from gpytorch_kb.state.spec import Spec

BATCH_ENTRIES = 160_000
"""Rows times outputs. Larger batches are no quicker, and fragment the memory."""
MOST_PATTERNS = 1000

AnyGroup = TypeVar("AnyGroup", bound=Group)


def patterns(runs: Runs, outputs: np.ndarray) -> list[np.ndarray]:
    """The outputs, grouped by which of their values are missing, with the commonest first."""
    packed = np.packbits(runs.missing().cpu().numpy()[outputs], axis=1)
    if (packed == packed[:1]).all():
        return [outputs]
    _, which, counts = np.unique(packed, axis=0, return_inverse=True, return_counts=True)
    if len(counts) > MOST_PATTERNS:
        raise ValueError(
            f"The outputs are missing in {len(counts):,} different patterns, past the limit of {MOST_PATTERNS:,}. Drop "
            "the runs that have gaps, or fill the gaps."
        )
    return [outputs[which == pattern] for pattern in np.argsort(-counts, kind="stable")]


def values_of(runs: Runs, outputs: np.ndarray) -> Tensor:
    """`n x k`, with no copy of a whole field."""
    return runs.Y if len(outputs) == runs.Y.shape[1] else runs.Y[:, outputs]


def _with_boundaries_of(outputs: np.ndarray, known: Sequence[ForOutputs], data: TrainingData) -> TrainingData:
    if all(each.known.function.constant is not None for each in known if isinstance(each.known, KnownBoundary)):
        return data
    layout = Layout([each.of_batch(outputs) for each in known], data.layout.separate)
    return data.for_outputs(BoundarySet(layout, data.scales.bounds))


def _rows(runs: Runs, outputs: np.ndarray, known: Sequence[ForOutputs], data: TrainingData) -> Observations:
    """Which rows carry information depends on their places alone, so one output shows that for them all."""
    own = runs.of(outputs)
    first = own.of([0]).with_variance(math.nan if math.isnan(data.new_variance) else 0.0)
    alone = BoundarySet(Layout([each.of_one(outputs[0]) for each in known], data.layout.separate), data.scales.bounds)
    spread = max(first.values.abs().nanmean().nan_to_num(0.0).item(), data.scales.spread)
    rows = observe(first, alone, data.scales._replace(spread=spread))
    sites = pooled(own.X, own.Y.T, first.variance[:, 0])
    levels = own.Y.new_zeros(len(outputs), len(rows))
    scatter = levels.new_zeros(()).expand_as(levels)
    if len(own.Y):
        levels = sites.values[:, rows.run.clamp_min(0)]
    if rows.repeats.any():
        scatter = sites.scatter[:, rows.run.clamp_min(0)] * (rows.repeats > 0)
    for source, samples in enumerate(each for each in known if isinstance(each.known, BoundarySamples)):
        there = rows.source == source
        levels[:, there] = samples.samples().to(levels)[rows.place[there]][:, samples.place[outputs]].T
    values = levels
    if own.gradients is not None:
        values = levels.clone()
        for kind, (column,) in enumerate(rows.wrts[1:], 1):
            values[:, rows.kind == kind] = own.gradients[rows.run[rows.kind == kind], :, column].T
    floor = rows.floor * (data.scales.spread / spread) ** 2
    rows = replace(rows, boundaries=data.boundaries, floor=floor)
    return replace(rows, values=values[:, None], level=levels[:, None], scatter=scatter[:, None])


@dataclass(frozen=True)
class _Batch:
    """Outputs with the same missing values. Their rows and probes are too large to keep, so each use makes them."""

    runs: Runs
    outputs: np.ndarray
    known: Sequence[ForOutputs]
    data: TrainingData
    options: FitOptions

    def rows(self) -> Observations:
        return _rows(self.runs, self.outputs, self.known, self.data)

    def condition(self, member: Member) -> Conditioned:
        return share([member], Problem(self.data, self.options), self.rows()).conditioned

    def served(self, members: Sequence[Member]) -> tuple[Served, Tensor]:
        """With the `k x M` scores, in the order of the ensemble's batches."""
        rows = self.rows()
        places, shared = share_all(members, Problem(self.data, self.options), rows)
        conditioned = [own.conditioned for own in shared]
        factors = [own.factors for own in shared]
        in_order = [members[place] for own in places for place in own]
        joined = joined_scores(in_order, shared)
        if (lost := joined.isinf().all(-1)).any():
            output = self.outputs[int(lost.nonzero()[0])]
            raise ValueError(f'Output {output} has no one sign, which log_output=True needs. Leave it at "auto".')
        weights = shared_weights(in_order, joined, rows)
        ensemble = Ensemble(members, places, conditioned, weights, torch.cat(factors, -1), self.rows, self.condition)
        return Served(self.outputs, ensemble, rows.values.abs().mean((1, 2)).nan_to_num(1.0)), joined


def _shareable(member: Member) -> Member:
    """Outputs share a map only if their noise is the same after it, so its size in raw units no longer applies."""
    return member if member.is_plain else replace(member, loudness=None)


def _fitted_to_share(group: AnyGroup) -> AnyGroup:
    group.stored.options = replace(group.stored.options, is_shared=True)
    return group.fitted_alone()


@dataclass(frozen=True, eq=False)
class SharedGroup(Group):
    weights: Mapping[int, Tensor] | None = None
    """For a subset of a model's outputs, each one's weights in the whole. They would depend on the others."""

    @classmethod
    def led_by(cls, group: Group, outputs: np.ndarray) -> Self:
        return cls(outputs, group.lead, group.data, group.stored)

    def outline(self) -> dict[str, Any]:
        return super().outline() | {"lead": self.lead}

    def _batches(self, runs: Runs, spec: Spec, outputs: np.ndarray, members: Sequence[Member]) -> Iterator[_Batch]:
        data = self.data.with_noise(True) if any(member.run_noise for member in members) else self.data
        known = spec.of(self.lead)
        count = len(data.observations)
        size = max(BATCH_ENTRIES // max(count, 1), 4 * count)
        for alike in patterns(runs, outputs):
            for own in np.array_split(alike, -(-len(alike) // size)):
                yield _Batch(runs, own, known, _with_boundaries_of(own, known, data), self.stored.options)
        for each in known:
            each.forget()

    def _with_kept_weights(self, served: Served) -> Served:
        if self.weights is None:
            return served
        weights = torch.stack([self.weights[output] for output in served.outputs.tolist()]).to(served.sizes)
        return served._replace(ensemble=replace(served.ensemble, weights=weights))

    def served(self, runs: Runs, spec: Spec) -> list[Served]:
        members = self.stored.read()
        batches = self._batches(runs, spec, self.outputs, members)
        return [self._with_kept_weights(batch.served(members)[0]) for batch in batches]

    def updated(self, before: Callable[[], list[Served]], old_runs: int) -> list[Served]:
        """Nothing yet. Its variances and weights follow the runs, so it is conditioned afresh."""
        return []

    def within(self, places: np.ndarray, runs: Runs, spec: Spec, served: Callable[[], list[Served]]) -> Self:
        outputs = places[self.outputs]
        lead = int(places[self.lead])
        data = self.data
        weights: dict[int, Tensor] = {}
        for old, ensemble, _ in served():
            weights |= {int(places[old[row]]): ensemble.weights[row] for row in np.flatnonzero(places[old] >= 0)}
        if lead < 0:  # The members keep the scales of the output that they were pooled for.
            lead = int(outputs[outputs >= 0][0])
            data = replace(spec.group_to_share(runs, lead).data, scales=data.scales)
        return replace(self, outputs=outputs[outputs >= 0], lead=lead, data=data, weights=weights).with_stored_noise()

    def with_data(self, data: TrainingData) -> Self:
        return replace(super().with_data(data), weights=None)

    def _in_own_units(self, fitted: Group) -> list[Member]:
        ratio = (self.data.scales.spread / fitted.data.scales.spread) ** 2
        ratio = ratio if self.stored.options.learnt.outputscale else 1.0
        return [replace(_shareable(member).rescaled(ratio), weight=1.0) for member in fitted.stored.read()]

    def _pooled(self, runs: Runs, spec: Spec, fitted: Sequence[Group]) -> list[Member]:
        """The most useful members of the `fitted` representatives."""
        members = [member for group in fitted for member in self._in_own_units(group)]
        alike = patterns(runs, self.outputs)[0]
        trial, *_ = self._batches(runs, spec, alike[spread_over(len(alike), tuning.TRIAL_OUTPUTS)], members)
        served, scores = trial.served(members)
        members = [members[place] for place in served.ensemble.used]
        if not self.stored.options.average:
            plain, *best = most_useful(members, scores, 1)
            return [replace(plain, weight=0.0), *best] if best else [plain]
        affordable = tuning.SHARED_ENTRIES // max(len(self.data.observations) * len(self.outputs), 1)
        return most_useful(members, scores, min(tuning.MOST_SHARED_MEMBERS, max(2, affordable)))

    def fitted(self, runs: Runs, spec: Spec, warm: bool) -> Self:
        if warm and self.stored.read()[0].calibration.student_t and not self.lacks_noise:
            return replace(self, weights=None)  # The variances and weights follow the runs anyway.
        group = replace(_fitted_to_share(self), weights=None)
        if self.stored.options.learnt:
            chosen = self.outputs[representatives(values_of(runs, self.outputs))].tolist()
            others = [_fitted_to_share(spec.group_to_share(runs, output)) for output in chosen if output != self.lead]
            with torch.no_grad():
                group.stored.assign(group._pooled(runs, spec, [group, *others]))
        return group
