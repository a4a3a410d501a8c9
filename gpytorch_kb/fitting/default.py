"""The fit of one output, from start to finish. See docs/fitting.md."""

import contextlib
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch

from gpytorch_kb import tuning
from gpytorch_kb.data.observations import Contradiction, Observations
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting import jackknife, noise, scarce
from gpytorch_kb.fitting.assessment import (
    Candidate,
    assessed,
    checked_by_runs,
    leading,
    weighted,
    with_least_error,
    with_weights,
)
from gpytorch_kb.fitting.detachment import warn_if_detached
from gpytorch_kb.fitting.objective import Likelihood
from gpytorch_kb.fitting.possible_noise import possible_noise
from gpytorch_kb.fitting.recipes import polynomials, proposals, starting_member
from gpytorch_kb.fitting.search import Found, Search
from gpytorch_kb.fitting.varying_noise import excuses_a_misfit, fitted_loudness, spares_most_runs
from gpytorch_kb.members.conditioned import Conditioned
from gpytorch_kb.members.errors import Distrust
from gpytorch_kb.members.loudness import Loudness
from gpytorch_kb.members.member import Member
from gpytorch_kb.members.noise import Noise, NoiseAllowance, RunNoise
from gpytorch_kb.members.options import FitOptions
from gpytorch_kb.members.problem import Problem


def _subsets(rows: Observations) -> list[Observations]:
    """Growing random subsets of the points, then all of them."""
    dim = rows.boundaries.dim if rows.span is None else rows.span.shape[1]
    subsets = []
    size = max(tuning.SCREENING_ROWS, tuning.SCREENING_ROWS_PER_INPUT * dim)
    while tuning.WORTHWHILE_SUBSET * size < rows.reduced_size:
        point = rows.points.unique(dim=0, return_inverse=True)[1]
        luck = torch.from_numpy(np.random.default_rng(0).random(len(rows))).to(point.device)[point % len(rows)]
        share = (size / rows.reduced_size) ** (1 if rows.span is None else 0.5)
        subsets.append(rows[luck <= luck.kthvalue(round(share * len(luck))).values])
        size *= tuning.SUBSET_GROWTH
    return [*subsets, rows]


def _kinds_of_noise(member: Member) -> list[type[Noise]]:
    return [type(own) for own in member.noises]


class _Fit:
    """`given` holds whatever the user fixed, and `loudness` is that of the members that it proposes."""

    def __init__(self, problem: Problem, given: Member, loudness: Loudness | None = None) -> None:
        self.loudness = loudness
        self.problem = problem
        self.data = problem.data
        self.learnt = problem.learnt
        self.given = given
        self.announced = [RunNoise] if math.isnan(self.data.new_variance) else []
        self.budget = tuning.STATIONARY
        if self.learnt.shape:
            averaged = tuning.WITH_CATEGORIES if problem.levels.categories else tuning.AVERAGED
            self.budget = averaged if problem.options.average else tuning.SINGLE

    @property
    def _has_stated_errors(self) -> bool:
        layout = self.data.layout
        return bool(layout.emulated_samples) or any(0 < known.doubt < math.inf for known in layout.stated)

    @property
    def _is_profiled(self) -> bool:
        """Not if any variance is fixed, since it could not be scaled with the outputscale."""
        options = self.problem.options
        has_fixed_noise = any(not own.is_learnt(options) for own in self.given.noises)
        has_fixed_error = not self.learnt.errors and any(known.error == "infer" for known in self.data.layout.stated)
        is_fixed = self.problem.has_stated_noise or has_fixed_noise or self._has_stated_errors or has_fixed_error
        return self.learnt.outputscale and not is_fixed

    def search(self, rows: Observations) -> Search:
        if self.problem.options.doubted.values:  # So that a twin's noise applies. The other members have none.
            rows = replace(rows, variance=rows.variance.masked_fill(rows.run_values & (rows.variance == 0), math.nan))
        has_evidence = len(rows) <= tuning.SCARCE_ROWS or not self.learnt.shape
        return Search(Likelihood(rows, self.data), self.problem, self._is_profiled, has_evidence)

    def proposals(self, noises: Collection[type[Noise]]) -> list[Member]:
        return proposals(starting_member(self.given, self.problem, noises).with_parts(self.loudness), self.problem)

    def starts(self, search: Search, members: Sequence[Member]) -> list[Member]:
        if self._has_stated_errors and self.learnt.outputscale:
            return [*map(search.rescaled, replace(search, is_profiled=True).best_starts(members))]
        return search.best_starts(members)

    def contest(
        self, search: Search, members: Sequence[Member], budget: tuning.Budget, twins: Sequence[Member] = ()
    ) -> list[Candidate]:
        """Improve the members and assess them. If the twins of the first show noise, do that again with it."""
        count = len(members)
        most = tuning.SURVIVORS if self.problem.options.average else tuning.RIVALS

        def promising(found: list[Found]) -> list[int]:
            best = list(range(count))
            if count > most:
                best = [place for rank in leading(assessed(search, found[:count]), most) for place in rank]
            limit = found[0].loss + (tuning.HOPEFUL_NOISE if self.learnt.shape else -tuning.HOPEFUL_NOISE)
            hopeful = [place for place in range(count, len(found)) if found[place].loss < limit]
            return [*best, 0, *hopeful] if hopeful else best

        found = search.improve([member.uncalibrated() for member in (*members, *twins)], budget, promising)
        candidates = assessed(search, found)
        many_slopes = self.learnt.shape and self.problem.has_many_slopes
        exact = [checked_by_runs(search, c) if many_slopes or c.member.kernel.rank else c for c in candidates[:count]]
        if not (twin := noise.noticed(search, exact, candidates[count:])):
            return exact
        noisy = self.contest(search, self._with_noise_of(twin.member, search), self.budget)
        return noisy if noise.pays(noisy, exact, many_slopes) else exact

    def _with_noise_of(self, twin: Member, search: Search) -> list[Member]:
        """The twin, and fresh starts of the other members with as much noise for their variance."""
        members = [twin]
        for member in self.starts(search, self.proposals(_kinds_of_noise(twin)))[1:]:
            ratio = member.variance.outputscale / twin.variance.outputscale
            noises = (replace(getattr(member, own.slot), variance=ratio * own.variance) for own in twin.noises)
            members.append(member.with_parts(*noises))
        return members

    def twins(self, member: Member, left_out: float = math.inf) -> list[Member]:
        """With the lengthscale fixed, what looks like noise may only be the wrong lengthscale."""
        return noise.twins(self.problem, member, left_out) if member.kernel.lengthscale_ranges(self.problem) else []

    def kept(self, candidates: Sequence[Candidate], rows: Observations) -> list[Candidate]:
        if not self.learnt.shape:
            return [min(candidates, key=lambda candidate: candidate.loss)]
        is_large = rows.reduced_size + int(self.data.observations.spare.sum()) >= tuning.ROWS_FOR_FEWER_MEMBERS
        most = tuning.MOST_MEMBERS_FOR_MANY_ROWS if is_large else tuning.MOST_MEMBERS
        return weighted(candidates, most if self.problem.options.average else 1)

    def _polynomials(self, search: Search, best: Candidate) -> list[Candidate]:
        """Those that may beat the best member so far, with as much noise as it has."""
        if not self.learnt.shape:
            return []
        start = starting_member(self.given, self.problem, ()).with_parts(*best.member.noises, best.member.loudness)
        members = polynomials(start, self.problem, best.score / self.data.scales.spread**2)
        return self.contest(search, self.starts(search, members), tuning.POLYNOMIAL) if members else []

    def afresh(self) -> tuple[list[Candidate], list[Member]]:
        """Those kept, and all that were tried, best first."""
        first, *later = _subsets(self.data.fitted_observations)
        search = self.search(first)
        proposed = self.proposals(self.announced)
        starts = self.starts(search, proposed)
        # A lengthscale below the runs' spacing imitates noise, and a twin that started there would find none.
        imitates_noise = (starts[0].kernel.lengthscale < search.spacing * self.problem.usual_lengthscale).all()
        tried = self.contest(search, starts, self.budget, self.twins(proposed[0] if imitates_noise else starts[0]))
        tried += self._polynomials(search, min(tried, key=lambda candidate: candidate.score))
        kept = self.kept(tried, self.data.fitted_observations)
        for rows in later:
            members = [own.member for own in kept]
            are_few = rows.reduced_size < tuning.MANY_ROWS
            twins = self.twins(members[0], kept[0].left_out) if are_few else []
            budget = tuning.MORE_ROWS if are_few else tuning.MANY_MORE_ROWS
            kept = self.kept(self.contest(self.search(rows), members, budget, twins), rows)
        return kept, [candidate.member for candidate in sorted(tried, key=lambda candidate: candidate.score)]

    def adjusted(self, present: Sequence[Member]) -> list[Candidate]:
        members = [replace(member, distrust=None) for member in present if member.weight]
        return self.contest(self.search(self.data.fitted_observations), members, tuning.WARM) if members else []

    def _with_distrust(self, found: list[Candidate], present: Sequence[Member] | None) -> list[Candidate]:
        """Members that ignore the doubted boundaries compete too, so that a wrong boundary costs little."""
        fit = _Fit(replace(self.problem, data=self.data.trusted), self.given, self.loudness)
        distrust = Distrust.start(self.problem)
        rivals = fit.afresh()[0] if present is None else fit.adjusted([own for own in present if own.distrust])
        found = found + [rival._replace(member=rival.member.with_parts(distrust)) for rival in rivals]
        noises = _kinds_of_noise(min(found, key=lambda candidate: candidate.score).member)
        return [candidate for candidate in found if _kinds_of_noise(candidate.member) == noises]

    def _with_grid_member(self, kept: list[Candidate], others: Sequence[Member]) -> list[Candidate]:
        """A few levels cannot show what happens between them, so one member allows for the most that might."""
        spacing = scarce.level_spacing(self.data)
        if not (self.learnt.shape and self.problem.options.average and spacing.isfinite().any()):
            return kept
        member = next((own for own in others if own.is_plain and not own.distrust), kept[0].member).uncalibrated()
        member = replace(member, kernel=member.kernel.no_longer_than(spacing), trend=None)
        (wary,) = assessed(self.search(self.data.fitted_observations), [Found(member, math.inf)])
        weights = [(1 - tuning.GRID_WEIGHT) * candidate.member.weight for candidate in kept] + [tuning.GRID_WEIGHT]
        return with_weights([*kept, wary._replace(member=wary.member.widened(tuning.GRID_WIDENING))], weights)

    def _with_doubts_about_noise(self, search: Search, members: list[Member]) -> list[Member]:
        if not self.learnt.shape or self.problem.has_many_slopes:
            return members
        if members[0].run_noise or self.problem.has_unequal_noise:
            members = [member.widened(tuning.NOISY_WIDENING) for member in members]
            factors = (min(own.calibration.variance_factor, tuning.MOST_NOISE_ALLOWANCE) for own in members)
            parts = (NoiseAllowance(self.problem.box.new_tensor([factor])) for factor in factors)
            return [member.with_parts(part) for member, part in zip(members, parts, strict=True)]
        possible = possible_noise(search, members[0]) if self.problem.options.doubted.values else None
        return [member.with_parts(possible) for member in members]

    def members(self, present: Sequence[Member] | None) -> list[Member]:
        """`present` are those to adjust, or None to start afresh."""
        rows = self.data.fitted_observations
        if present is None:
            found, others = self.afresh()
        else:
            found = self.adjusted([own for own in present if not own.distrust])
            others = list(present)
        if self.learnt.shape and self.data.trusted is not self.data:
            found = self._with_distrust(found, present)
        kept = self.kept(found, rows)
        search = self.search(rows)
        if not math.isfinite(kept[0].risk):
            raise FloatingPointError("No GP could be fitted to these data. Check them for extreme values.")
        if jackknife.can_refit(search, kept[0]):
            kept = jackknife.with_fragility(search, kept)
        kept = self._with_grid_member(kept, others)
        is_tuned = search.unknowns(kept[0].member) > 0
        members = with_least_error(kept, self.data, max(1, int((rows.source < 0).sum())) if is_tuned else math.inf)
        members = self._with_doubts_about_noise(search, members)
        if any(member.is_plain for member in members):
            return members
        # GPyTorch's likelihood needs a plain member, and so does a later run that no map suits.
        reserve = [replace(member, weight=0.0) for member in others if member.is_plain][:1]
        return members + _with_loudness(reserve, members[0].loudness)


def _with_loudness(members: Sequence[Member], loudness: Loudness | None) -> list[Member]:
    return [replace(member, loudness=loudness if member.run_noise else None) for member in members]


def _without_doubt(problem: Problem) -> Problem:
    """With the runs' values taken to be exact, whatever they show."""
    doubted = replace(problem.options.doubted, values=False)
    return replace(problem, options=replace(problem.options, doubted=doubted))


def _afresh_with_loudness(problem: Problem, given: Member) -> list[Member]:
    """Replicates show the pattern of the noise at once. Otherwise it comes from the errors of a fit without one."""
    loudness = fitted_loudness(problem, ()) if problem.data.observations.scatter.any() else None
    first = _Fit(problem, given, loudness).members(None)
    if first[0].run_noise is None:
        return first
    noisy = replace(problem, data=problem.data.with_noise(True))
    if loudness is not None:
        return _adjusted_with_loudness(noisy, given, first)
    if (loudness := fitted_loudness(noisy, first)) is None:
        return first
    varying = _Fit(noisy, given, loudness).members(None)
    hides_a_feature = excuses_a_misfit(noisy, varying, first)
    was_only_noticed = problem.data.new_variance == 0
    if was_only_noticed and (hides_a_feature or spares_most_runs(noisy, loudness)):
        return _Fit(_without_doubt(problem), given).members(None)
    return first if hides_a_feature else _adjusted_with_loudness(noisy, given, varying)


def _adjusted_with_loudness(problem: Problem, given: Member, present: Sequence[Member]) -> list[Member]:
    if present[0].run_noise is not None:
        present = _with_loudness(present, fitted_loudness(problem, present))
    return _Fit(problem, given).members(present)


def _members(problem: Problem, given: Member, present: Sequence[Member] | None) -> list[Member]:
    """The mean and the size of the noise each inform the other, so where there is noise they are fitted in turn."""
    if not (problem.learnt.shape and RunNoise.is_learnt(problem.options)) or problem.has_many_slopes:
        return _Fit(problem, given).members(present)
    return (
        _afresh_with_loudness(problem, given) if present is None else _adjusted_with_loudness(problem, given, present)
    )


def _with_least_noise(data: TrainingData, options: FitOptions, present: Sequence[Member] | None) -> TrainingData:
    """Runs that are in doubt are exact again, unless that is a contradiction, or members with noise are kept."""
    if options.doubted.values and present and present[0].run_noise:
        return data.with_noise(True)
    with contextlib.suppress(Contradiction):
        if options.doubted.values and len((exact := data.with_noise(False)).observations) >= 0:
            return exact
    return data


def _can_be_adjusted(members: Sequence[Member], data: TrainingData) -> bool:
    """Not if runs that have been added do not suit a map, or call for noise."""
    if math.isnan(data.new_variance) and members[0].run_noise is None:
        return False
    mapped = (member for member in members if member.weight and not member.is_plain)
    return all(Conditioned.before_any_row(member, data).would_suit(data.observations) for member in mapped)


@torch.no_grad()
def estimate(
    data: TrainingData, present: Sequence[Member], options: FitOptions, warm: bool
) -> tuple[TrainingData, list[Member]]:
    """The data, marked with any noise that the fit found, and the members of the average, best first."""
    adjusted = present if warm and _can_be_adjusted(present, data) else None
    data = _with_least_noise(data, options, adjusted)
    problem = Problem(data, options)
    fit = _Fit(problem, present[0])
    is_flat = scarce.nothing_varies(data) and data.trend.degree >= 0 and not problem.has_stated_noise
    if is_flat and options.learnt.outputscale:
        members = [scarce.without_variation(starting_member(present[0], problem, fit.announced), problem)]
    elif scarce.has_too_few_rows(data):
        members = [scarce.without_enough_rows(starting_member(present[0], problem, fit.announced), problem, fit.budget)]
    else:
        members = [member.settled() for member in _members(problem, present[0], adjusted)]
        warn_if_detached(members, problem)
    return data.with_noise(members[0].run_noise is not None) if options.doubted.values else data, members
