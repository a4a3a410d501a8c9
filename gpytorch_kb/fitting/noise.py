"""Notice noise that the user did not announce, by fitting twins of one member with it and without it."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from gpytorch_kb import tuning
from gpytorch_kb.boundaries.layout import Layout
from gpytorch_kb.data.observations import Contradiction, RepeatsDiffer
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.assessment import Candidate, conditioned_on
from gpytorch_kb.fitting.objective import Likelihood
from gpytorch_kb.fitting.search import Found, Search
from gpytorch_kb.members.kernels import Multiquadric
from gpytorch_kb.members.member import Member
from gpytorch_kb.members.noise import NOISES, Noise, RunNoise
from gpytorch_kb.members.options import FitOptions, Learnt
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.members.variance import Variance

FIRST_SHARE_OF_ERROR = 0.01
"""A twin's noise starts below this share of the squared error that a fit to fewer rows has found."""


def twins(problem: Problem, exact: Member, left_out: float) -> list[Member]:
    """With each kind of noise that is in doubt added in turn: in the gradients, the samples, and the values."""
    found = [exact]
    rows = problem.data.fitted_observations
    for kind in NOISES:
        is_open = kind.is_doubted(problem.options) and getattr(exact, kind.slot) is None
        if is_open and kind.affects(rows).sum() >= tuning.LEAST_NOISY_ROWS:
            noise = kind.start(problem).rescaled(exact.variance.outputscale / problem.variance)
            if kind is RunNoise:
                noise = replace(noise, variance=noise.variance.clamp_max(FIRST_SHARE_OF_ERROR * left_out))
            found.append(found[-1].with_parts(noise))
    return found[1:]


def _share(search: Search, member: Member, noise: Noise) -> float:
    """Of the variance of a row given the others, how much this noise makes up, on average over its rows."""
    rows = search.likelihood.rows
    _, variances, own = conditioned_on(search, member).latent_left_out(rows, torch.arange(len(rows)).to(rows.kind))
    return (own / variances)[noise.affects(rows)].nanmean().item()


def _is_refuted(search: Search, noise: RunNoise, exact: Sequence[Candidate]) -> bool:
    """What one member takes for noise, another may resolve. And noise would scatter the values of a flat region."""
    if min(own.score for own in exact) < tuning.RESOLVED_SHARE * noise.variance.item() and not _absorbs_noise(exact):
        return True
    rows = search.likelihood.rows
    values = rows.values[rows.run_values].sort().values
    count = max(tuning.LEAST_NOISY_ROWS, math.ceil(tuning.CROWD_SHARE * len(values)))
    crowds = values.unfold(0, min(count, len(values)), 1)
    deviations = noise.variance.sqrt()
    return bool((crowds[:, -1] - crowds[:, 0] < tuning.CROWD_WIDTH * deviations).any())


def _absorbs_noise(exact: Sequence[Candidate]) -> bool:
    """A variance can grow until the nugget stands in for noise. The likelihood then has nothing to gain from it."""
    return exact[0].miss > tuning.MOST_MISS


def noticed(search: Search, exact: Sequence[Candidate], noisy: Sequence[Candidate]) -> Candidate | None:
    """The best of the `twins` of the first exact candidate, if its noise is plain."""
    best = exact[0]
    before = exact[0].member
    for twin in noisy:
        (noise,) = [own for own in twin.member.noises if getattr(before, own.slot) is None]
        before = twin.member
        gain = best.loss - twin.loss
        is_in_values = isinstance(noise, RunNoise)
        least_gain = -tuning.NOISE_GAIN if is_in_values and _absorbs_noise([best]) else tuning.NOISE_GAIN
        if not gain > least_gain or (isinstance(noise, RunNoise) and _is_refuted(search, noise, exact)):
            continue
        if gain > tuning.OVERWHELMING_NOISE_GAIN or _share(search, twin.member, noise) > tuning.NOISE_SHARE:
            best = twin
    return None if best is exact[0] else best


def pays(noisy: Sequence[Candidate], exact: Sequence[Candidate], has_many_slopes: bool) -> bool:
    """Noise that one member needs must not leave the best far worse. Among many slopes it absorbs any misfit."""
    if has_many_slopes:
        return min(own.left_out for own in noisy) < tuning.MANY_SLOPES_NOISE_COST * min(own.left_out for own in exact)
    return min(own.score for own in noisy) < tuning.NOISE_COST * min(own.score for own in exact)


def _stationary_fit(data: TrainingData, noise: RunNoise, is_learnt: bool) -> Found:
    problem = Problem(data, FitOptions(Learnt(lengthscale=True, outputscale=True, noise=is_learnt)))
    search = Search(Likelihood(data.observations, data), problem, is_profiled=False, has_evidence=False)
    start = Member(problem.box, Multiquadric(problem.usual_lengthscale), Variance.start(problem), run_noise=noise)
    return search.improve(search.best_starts([start]), tuning.STATIONARY)[0]


@torch.no_grad()
def _could_be_noise(gap: float, data: TrainingData) -> bool:
    """Whether the runs off the boundaries, taken alone, allow a noise that could make such a gap."""
    runs = data.runs
    width = data.scales.width
    away = ~runs.values.isnan()
    for boundary in data.layout.boundaries:
        away &= boundary.offset(runs.X, width) > 0
    if math.isinf(gap) or away.sum() < tuning.LEAST_EXPLAINING_RUNS:
        return False
    runs = replace(runs.at(away), gradients=None, derivatives=()).with_variance(math.nan)
    alone = TrainingData.at_scales(runs, Layout([]), "constant", data.scales, None, math.nan)
    least = width.new_tensor([gap / tuning.EXPLAINED_DEVIATIONS]).square()
    free, fixed = (_stationary_fit(alone, RunNoise(least), is_learnt) for is_learnt in (True, False))
    assert free.member.run_noise is not None
    return bool(free.member.run_noise.variance >= least) or fixed.loss - free.loss < tuning.EXPLAINED_LOSS


def reconciled(data: TrainingData, may_be_noisy: bool) -> TrainingData:
    """The data, taken as noisy if that is allowed and explains runs that contradict each other or a boundary."""
    try:
        len(data.observations)
    except Contradiction as found:
        if not (may_be_noisy and (isinstance(found, RepeatsDiffer) or _could_be_noise(found.gap, data))):
            raise
        return reconciled(data.with_noise(True), may_be_noisy=False)
    return data
