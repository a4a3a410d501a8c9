"""How far to trust each fitted member: its variance, its estimates of its own error, and so its weight."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from scipy.special import ndtri
from torch import Tensor

from gpytorch_kb import tuning
from gpytorch_kb.data.observations import RESOLUTION
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.risk import at_probes, least_scores, left_out_error, score, weights_of
from gpytorch_kb.fitting.search import Found, Search
from gpytorch_kb.members.batches import stacked
from gpytorch_kb.members.conditioned import Conditioned, estimated_ratio
from gpytorch_kb.members.kernels import Ridged
from gpytorch_kb.members.member import Member
from gpytorch_kb.members.variance import Calibration
from gpytorch_kb.processes.gaussian import FIT_NUGGET

COVERED = 0.9
"""The share of the runs left out that an interval with this probability must cover."""


class Probed(NamedTuple):
    mean: Tensor
    variance: Tensor


class Candidate(NamedTuple):
    member: Member
    """With its variance estimated and calibrated."""
    loss: float
    risk: float = math.inf
    """Its mean variance over the box: its own estimate of its squared error."""
    left_out: float = math.inf
    """Another estimate, by leaving out each run. It is noisier, but does not take the member's word for it."""
    miss: float = 0.0
    """The furthest that its nugget takes it from a run, over the output's spread."""
    at_probes: Probed | None = None
    optimism: float = 1.0
    """The factor that both estimates have for the tuning."""
    least_score: float = 0.0
    """What its distance from the other members implies."""

    @property
    def score(self) -> float:
        estimates = torch.tensor([self.risk, min(self.left_out, 1e300), self.miss], dtype=torch.float64)
        return max(score(*estimates).item() * self.optimism**-tuning.FORGIVEN, self.least_score)

    def widened(self, factor: float) -> "Candidate":
        return self._replace(member=self.member.widened(factor), risk=factor * self.risk)


def optimism(unknowns: float, rows: float) -> float:
    """The factor by which tuning understates a variance.

    By Akaike's argument, `unknowns` numbers tuned to the rows shrink their residuals by exp(2 unknowns / rows) against
    fresh ones. That counts twice: the search shrinks both the estimated variance and the share that the runs leave.
    """
    return math.exp(min(tuning.OPTIMISM * unknowns / max(rows, 1), tuning.MOST_LOG_OPTIMISM))


def conditioned_on(search: Search, member: Member) -> Conditioned:
    """Given the rows that the search sees, with no calibration."""
    return Conditioned.before_any_row(member, search.problem.data).given(search.likelihood.rows)


def _ratios_and_counts(search: Search, conditioned: Conditioned) -> tuple[Tensor, Tensor]:
    """Each member's estimated variance over its present one, and the rows that its shape rests on."""
    batch = conditioned.member
    likelihood = search.likelihood
    squares = conditioned.latent.squares()
    counts = conditioned.latent.degrees_of_freedom
    shows_more_noise = likelihood.has_replicates or len(likelihood.data.noise_on_boundaries[0])
    if likelihood.samples is not None or batch.kernel.rank or shows_more_noise:
        steering, variance = likelihood.terms(batch)  # Its rows are not just those that the member is given.
        least = squares * steering.size / counts if batch.kernel.rank else torch.zeros_like(squares)
        squares = (steering.squares / variance).maximum(least)
        counts = steering.size
    floor = (RESOLUTION * likelihood.data.scales.spread) ** 2 / batch.outputscale
    ratios = estimated_ratio(squares, counts) + floor if search.is_profiled else torch.ones_like(squares)
    return ratios, (counts - likelihood.rows.repeats.sum()).expand_as(ratios)


def _assessed_batch(search: Search, found: Sequence[Found]) -> list[Candidate]:
    rows = search.likelihood.rows
    spread = search.problem.data.scales.spread
    conditioned = conditioned_on(search, stacked([own.member for own in found]))
    ratios, counts = _ratios_and_counts(search, conditioned)
    each = list(zip((own.member for own in found), counts.reshape(-1).tolist(), strict=True))
    for_tuning = [optimism(search.unknowns(member), count) for member, count in each]
    for_choices = [optimism(sum(part.choices for part in member.parts), count) for member, count in each]
    factors = (ratios.new_tensor(for_tuning) * ratios.new_tensor(for_choices)).view_as(ratios)
    conditioned, means, variances = at_probes(conditioned, search.problem.probes, ratios * factors)
    risks = variances.mean(-1).where(conditioned.suits, math.inf) + 1e-300
    left_out = factors * (left_out_error(conditioned, rows) + (RESOLUTION * spread) ** 2)
    columns = torch.broadcast_tensors(ratios, factors, risks, left_out, conditioned.largest_miss(rows) / spread)
    table = torch.stack(columns, -1).reshape(len(found), -1).nan_to_num(math.inf, math.inf).tolist()
    candidates = []
    for place, ((member, loss), (ratio, factor, risk, error, miss)) in enumerate(zip(found, table, strict=True)):
        if member.transform is not None and (calibrated := conditioned.member.transform):
            member = member.with_parts(calibrated.of_member(member.transform, place))
        member = replace(member.rescaled(ratio), calibration=Calibration(factor, search.is_profiled))
        probed = Probed(means.expand(len(found), -1)[place], variances.expand(len(found), -1)[place])
        candidates.append(Candidate(member, loss, risk, error, miss, probed, for_tuning[place]))
    return candidates


def assessed(search: Search, found: Sequence[Found]) -> list[Candidate]:
    """One that overflows keeps an infinite risk."""
    candidates = [Candidate(*own) for own in found]
    everyone = range(len(found))

    def assess(places: list[int]) -> Tensor:
        for place, candidate in zip(places, _assessed_batch(search, [found[place] for place in places]), strict=True):
            candidates[place] = candidate
        return search.problem.box.new_zeros(len(places))

    search.each(assess, search.batches([own.member for own in found], everyone), everyone)
    return candidates


def checked_by_runs(search: Search, candidate: Candidate) -> Candidate:
    """With a variance that leaving out whole runs bears out. Very many slopes can fit well while the values do not."""
    rows = search.likelihood.rows
    member = candidate.member
    if not (math.isfinite(candidate.risk) and rows.run_values.sum() > 2):
        return candidate
    optimism = member.calibration.variance_factor
    conditioned = Conditioned.before_any_row(member, search.problem.data, optimism).given(rows)
    errors, variances, _ = (part[rows.run_values] for part in conditioned.latent_left_out(rows, rows.site))
    # A few runs with a large variance would hide a bias in the rest, so most must also be covered.
    overall = errors.square().nansum() / variances.nansum()
    most = (errors.square() / variances).nanquantile(COVERED) / ndtri((1 + COVERED) / 2) ** 2
    factor = max(each.nan_to_num(1.0, 1.0).item() for each in (overall, most))
    gains = member.latent_rows(rows, rows.rows, conditioned.output)[1]
    raw_errors = errors if gains is None else errors / gains[rows.run_values]
    return candidate._replace(
        member=member.widened(max(1.0, factor * (tuning.ROTATED_WIDENING if member.kernel.rank else 1))),
        risk=max(1.0, factor) * candidate.risk,
        left_out=optimism * raw_errors.square().nanmean().item() + 1e-300,
    )


def compared(candidates: Sequence[Candidate]) -> list[Candidate]:
    """With the `least_score` of each that has a map."""
    means = [own.at_probes.mean for own in candidates if own.at_probes]
    if len(means) < 2:
        return list(candidates)
    scores = means[0].new_tensor([own.score for own in candidates if own.at_probes])
    least = iter(least_scores(torch.stack(means), scores).tolist())
    found = [own if own.at_probes is None else own._replace(least_score=next(least)) for own in candidates]
    return [old if old.member.is_plain else new for old, new in zip(candidates, found, strict=True)]


def _is_unwarped_ridge(member: Member) -> bool:
    return isinstance(member.kernel, Ridged) and member.growth is None


def leading(candidates: Sequence[Candidate], most: int) -> list[list[int]]:
    """The places of the best few, best first. "plain" and "transformed" are so alike that they share a rank."""
    order = sorted(range(len(candidates)), key=lambda place: candidates[place].score)
    alike = [place for place in order if _is_unwarped_ridge(candidates[place].member)]
    return [alike if place in alike else [place] for place in order if place not in alike[1:]][:most]


def with_weights(candidates: Sequence[Candidate], weights: Sequence[float]) -> list[Candidate]:
    pairs = zip(candidates, weights, strict=True)
    return [own._replace(member=replace(own.member, weight=weight)) for own, weight in pairs]


def weighted(candidates: Sequence[Candidate], most: int) -> list[Candidate]:
    """The few that deserve real weight, best first."""
    candidates = compared(candidates)
    best = [candidates[rank[0]] for rank in leading(candidates, most)]
    weights = weights_of(torch.tensor([min(own.score, 1e300) for own in best], dtype=torch.float64))
    weights = weights[: max(1, int((weights > tuning.LEAST_WEIGHT).sum()))]
    return with_weights(best[: len(weights)], (weights / weights.sum()).tolist())


def _round_off(member: Member, data: TrainingData) -> float:
    """The mean variance at the runs that is only the nugget's."""
    rows = data.fitted_observations
    if not len(values := rows[rows.kind == 0]):
        return 0.0
    conditioned = Conditioned.before_any_row(member, data, member.calibration.variance_factor).given(rows)
    return FIT_NUGGET * conditioned.process.at(values.rows).prior_variance.mean().item()


def with_least_error(candidates: Sequence[Candidate], data: TrainingData, rows: float) -> list[Member]:
    """However well a handful of rows fit, they cannot support an error below the spread over their number."""
    spread = data.scales.spread
    members = [candidate.member for candidate in candidates]
    risk = sum(candidate.member.weight * candidate.risk for candidate in candidates)
    fading = math.exp(min(0, data.boundaries.dim + tuning.FLOOR_ROWS - rows) / tuning.FLOOR_FADING_ROWS)
    factor = min((spread / rows) ** 2 * fading / risk, 1e12)
    if factor > 1:  # It multiplies the round-off too, which must not come to pass for doubt about the runs themselves.
        round_off = sum(member.weight * _round_off(member, data) for member in members)
        factor = min(factor, (tuning.MOST_ROUND_OFF * spread) ** 2 / (round_off + 1e-300))
    return [member.widened(max(1.0, factor)) for member in members]
