"""Outputs that resemble each other share their members. A few are fitted, and each output weighs the members of all.

Each member needs one factorisation, however many outputs it serves. See docs/outputs.md.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpytorch_kb import tuning
from gpytorch_kb.data.observations import RESOLUTION, Observations
from gpytorch_kb.fitting.likeness import likeness
from gpytorch_kb.fitting.risk import at_probes, least_scores, left_out_error, score, weights_of
from gpytorch_kb.members.batches import batches, stacked
from gpytorch_kb.members.conditioned import Conditioned
from gpytorch_kb.members.member import Member
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.members.variance import Calibration

LEAST_MAPPED_ROWS = 4
RESERVE = 1e-12
"""The factor on the weight of a member that is to serve only where no other can."""


class Shared(NamedTuple):
    """A batch of `M` members, for `k` outputs."""

    conditioned: Conditioned
    factors: Tensor
    """`k x M`, on the members' variances."""
    scores: Tensor
    """Likewise. Infinite for an output that the member's map cannot represent."""
    means: Tensor
    """`k x M x probes`."""


def _varies(rows: Observations) -> Tensor:
    """`k x 1` flags."""
    return (rows.values != rows.values[..., :1] * (rows.kind == 0)).any(-1)


def _as_neighbours(ratios: Tensor, varies: Tensor) -> Tensor:
    """An output that was the same in every run may vary elsewhere, as ahead of a front. Its neighbours say how much."""
    if not len(others := varies.nonzero()[:, 0]):
        return ratios.clamp_min(1)
    after = torch.searchsorted(others, torch.arange(len(ratios)).to(others)).clamp_max(len(others) - 1)
    neighbours = ratios[others[after]].maximum(ratios[others[(after - 1).clamp_min(0)]])
    return ratios.where(varies, neighbours.maximum(ratios))


def _for_outputs(batch: Member, problem: Problem, rows: Observations) -> tuple[Member, Tensor | bool]:
    """With the constants of its map set from each output's values, and which outputs that suits."""
    suits: Tensor | bool = True
    if batch.transform is not None:
        transform, suits = batch.transform.for_outputs(problem, rows)
        batch = batch.with_parts(transform)
    if batch.departure is not None:
        departure, has_one_sign = batch.departure.for_outputs(batch, problem.data, rows)
        batch = batch.with_parts(departure)
        suits = suits & has_one_sign
    return batch, suits


def _ratios(members: Sequence[Member], conditioned: Conditioned, rows: Observations, floor: Tensor) -> Tensor:
    """Of each output's variance to each member's own."""
    ratios = conditioned.variance_ratio(floor)
    count = int(conditioned.latent.degrees_of_freedom.min())
    ratios = ratios.expand(-1, len(members))
    each = []
    for member, own in zip(members, ratios.split(1, -1), strict=True):
        own = _as_neighbours(own, _varies(rows)) if member.is_plain else own
        if len(rows) < len(conditioned.data.runs.points) and count < tuning.FEW_SHARED_ROWS:
            own = own.clamp_min(math.exp(min(0, 3 - count)))  # So few of its runs may be alike by chance.
        if not member.calibration.student_t:  # The variance was given, or the runs are too few to estimate one.
            own = torch.ones_like(own) if member.calibration == Calibration() else own.clamp_min(1)
        each.append(own)
    return torch.cat(each, -1).nan_to_num(1.0, 1.0)


def share(members: Sequence[Member], problem: Problem, rows: Observations) -> Shared:
    """One batch, given the `k x 1 x N` rows."""
    if not len(rows):
        ones = rows.values.new_ones(len(rows.values), len(members))
        return Shared(Conditioned.before_any_row(stacked(members), problem.data), ones, ones, ones[..., None])
    batch, suits = _for_outputs(stacked(members), problem, rows)
    conditioned = Conditioned.before_any_row(batch, problem.data).given(rows)
    are_plain = rows.beside.new_tensor([member.is_plain for member in members])
    suits = suits & conditioned.suits & (are_plain | (_varies(rows) & (len(rows) >= LEAST_MAPPED_ROWS)))
    sizes = rows.values.abs().amax(-1)
    calibrations = [member.calibration.variance_factor for member in members]
    floor = (RESOLUTION * sizes).square() + 1e-200
    calibration = sizes.new_tensor(calibrations)
    factors = calibration * _ratios(members, conditioned, rows, floor)
    conditioned, means, variances = at_probes(conditioned, problem.probes_and_edges, factors)
    risks = variances[..., : tuning.SHARED_PROBES].mean(-1)
    risks = risks.maximum(variances.mean(-1) / tuning.SHARED_PROBES_TOLERANCE) + calibration * floor
    left_out = calibration * (left_out_error(conditioned, rows).nan_to_num(1.0) + floor)
    spreads = rows.level.std(-1, correction=0) + tuning.MOST_MISS * sizes + 1e-200
    scores = score(risks, left_out, conditioned.largest_miss(rows) / spreads.nan_to_num(math.inf))
    return Shared(
        conditioned, factors, scores.where(suits, torch.inf), means[..., : tuning.PROBES].expand(*scores.shape, -1)
    )


def share_all(members: Sequence[Member], problem: Problem, rows: Observations) -> tuple[list[list[int]], list[Shared]]:
    """The members' places in each batch, and the batches."""
    places = batches(members, problem.data, rows.reduced_size)
    return places, [share([members[place] for place in own], problem, rows) for own in places]


def joined_scores(members: Sequence[Member], shared: Sequence[Shared]) -> Tensor:
    """`k x M`, for the members of these batches in turn, once they have been compared."""
    scores = torch.cat([own.scores for own in shared], -1)
    least = least_scores(torch.cat([own.means for own in shared], -2), scores)
    return scores.maximum(least * scores.new_tensor([not member.is_plain for member in members]))


def shared_weights(members: Sequence[Member], scores: Tensor, rows: Observations) -> Tensor:
    allowed = scores.new_tensor([1.0 if member.weight else RESERVE for member in members])
    return weights_of(scores, allowed, likeness(rows.values[:, 0].T))


def most_useful(members: Sequence[Member], scores: Tensor, most: int) -> list[Member]:
    """Greedily, those that most improve the outputs' `k x M` scores. A plain one, which suits them all, is first."""
    logs = scores.T.log().clamp_max(700)
    chosen = list[int]()
    best = logs.amax(0)
    for _ in range(min(most, len(members))):
        with_each = -torch.logaddexp(-2 * best, -2 * logs) / 2
        totals = with_each.mean(1).index_fill(0, logs.new_tensor(chosen).long(), torch.inf)
        if chosen and totals.min() > best.mean() - tuning.LEAST_SHARED_GAIN:
            break
        chosen.append(int(totals.argmin()))
        best = with_each[chosen[-1]]
    plain = [place for place, member in enumerate(members) if member.is_plain]
    first = [place for place in chosen if place in plain] or sorted(plain, key=lambda place: logs[place].mean().item())
    return [members[place] for place in dict.fromkeys(first[:1] + chosen)][: max(most, 2)]
