"""Learn how the noise varies over the inputs, from the replicates' scatter and the errors of leaving out each site."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpytorch_kb import tuning
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.log_variance import NoiseEvidence, regression
from gpytorch_kb.kernels.rows import Segment
from gpytorch_kb.members.ensemble import Ensemble, of_one_output
from gpytorch_kb.members.loudness import MONOTONE, WAVES, SmoothLoudness
from gpytorch_kb.members.member import Member
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.members.warps import GROWTH

BUMPS, MOST_SHAPES, POINTS = 64, 300, 512
"""Very many inputs get fewer shapes each. The result is matched to the basis at this many points of the box."""
MONOTONE_VARIANCE, WAVE_VARIANCE, BUMP_VARIANCE, SIZE_VARIANCE = 0.3, 0.03, 0.1, 1.0
"""What each block of terms usually adds to the variance of the log variance. The first two are for each input."""
MARGIN = 0.05
"""Of the mean's range. The noise may follow the mean's distance from a level this far beyond it."""
QUIETER, LOUDER = 2.0, 0.7
"""How far the log variance may go beyond its range over the sites."""
AMPLITUDE_POWER, AMPLITUDE_FLOOR = 0.35, 0.5
"""The GP's standard deviation follows this power of the loudness plus this floor. A mean varies even in silence."""
TIED_SHARE = 0.5
"""Counts and yes-or-no outputs tie by chance. Such a site is given this share of the least scatter seen elsewhere."""
RIDGE = 1e-6


def _untied(scatter: Tensor, repeats: Tensor) -> Tensor:
    if not scatter.any():
        return scatter
    return scatter.maximum(TIED_SHARE * scatter[scatter > 0].min() * (repeats > 0))


def _evidence(data: TrainingData, ensemble: Ensemble | None) -> NoiseEvidence:
    rows = data.observations
    errors = torch.zeros_like(rows.values)
    doubt = torch.full_like(rows.values, torch.inf)
    if ensemble is not None and (count := int((rows.kind == 0).sum())):
        mean, variance = ensemble.left_out(rows, rows.site)
        errors[:count] = (mean - rows.values[:count]).nan_to_num(0.0)
        doubt[:count] = variance.nan_to_num(torch.inf)
    own = rows.run_values & rows.variance.isnan()
    of_rows = NoiseEvidence(rows.points, rows.repeats, _untied(rows.scatter, rows.repeats), errors.square(), doubt)
    points, gaps = data.noise_on_boundaries
    on_boundaries = NoiseEvidence(points, 0 * gaps, 0 * gaps, gaps.square(), 0 * gaps)
    return NoiseEvidence(
        *(torch.cat([first[own], second]) for first, second in zip(of_rows, on_boundaries, strict=True))
    )


def _left_out_error(problem: Problem, members: Sequence[Member]) -> Tensor:
    return _evidence(problem.data, of_one_output(members, problem.data)).squared_error.mean()


def excuses_a_misfit(problem: Problem, varying: Sequence[Member], constant: Sequence[Member]) -> bool:
    """Whether the runs are predicted far worse with the pattern. It has then hidden a feature, such as a front."""
    return bool(_left_out_error(problem, varying) > tuning.VARYING_NOISE_COST * _left_out_error(problem, constant))


def spares_most_runs(problem: Problem, loudness: SmoothLoudness) -> bool:
    """Whether nearly all the noise is in a few runs. They then lie on a feature that the rest do not resolve."""
    at_runs = loudness.at(problem.data.runs.points)
    return bool(at_runs.median() < tuning.SPARED_SHARE * at_runs.mean())


def _blank(problem: Problem) -> SmoothLoudness:
    dim = problem.box.shape[1]
    zeros = problem.box.new_zeros
    shapes = min(MONOTONE + len(WAVES), max(1, MOST_SHAPES // dim))
    centres = problem.to_unit(problem.filling(BUMPS)).flatten()
    logged = problem.logged.to(problem.box)
    return SmoothLoudness(
        problem.box.flatten(), logged, centres, zeros(shapes * dim), zeros(BUMPS), zeros(1), zeros(2), zeros(dim)
    )


def _sizes(mean: Tensor) -> Tensor:
    """Noise often grows with the output, and dies out towards a level at which the output saturates."""
    least, most = mean.aminmax()
    margin = MARGIN * (most - least)
    sizes = [mean, (mean - least + margin).log(), (most - mean + margin).log()]
    return torch.column_stack(sizes + [mean.abs().log()] * bool(least * most > 0))


def _blocks(blank: SmoothLoudness, sizes: int) -> tuple[Tensor, Tensor]:
    """The block of each term but the constant, and the usual variance of its coefficient."""
    dim = len(blank.logged)
    places = torch.arange(len(blank.by_input))
    is_wave = places >= MONOTONE * dim
    blocks = torch.cat([2 + places % dim + dim * is_wave, torch.zeros(BUMPS).long(), torch.ones(sizes).long()])
    variances = [SIZE_VARIANCE if block == 1 else BUMP_VARIANCE for block in blocks[len(places) :]]
    totals = torch.cat([torch.where(is_wave, WAVE_VARIANCE, MONOTONE_VARIANCE), torch.tensor(variances)])
    return blocks.to(blank.level.device), (totals / blocks.bincount()[blocks]).to(blank.level)


def _growth(problem: Problem, points: Tensor, logs: Tensor) -> Tensor:
    """From the least-squares slopes. Across a boundary, the kernel has its own way to grow."""
    unit = problem.to_unit(points)
    logs = (logs.exp() + AMPLITUDE_FLOOR).log()
    slopes = torch.linalg.pinv(unit - unit.mean(0)) @ (logs - logs.mean())
    return (AMPLITUDE_POWER * slopes * ~problem.fixed_columns).clamp(*GROWTH.limits)


def fitted_loudness(problem: Problem, members: Sequence[Member]) -> SmoothLoudness | None:
    """None unless the runs show that the noise varies. With no members yet, only the scatter counts."""
    ensemble = of_one_output(members, problem.data) if members else None
    evidence = _evidence(problem.data, ensemble)
    blank = _blank(problem)
    if len(evidence.points) < tuning.LEAST_NOISY_ROWS or not evidence.pooled_variance() > 0:
        return None
    points = torch.cat([evidence.points, problem.filling(POINTS)])
    count = len(evidence.points)
    basis = blank.basis(points)
    sizes = _sizes(ensemble.process.at([Segment(points)]).mean) if ensemble else basis[:, :0]
    terms = torch.cat([basis[:, :-1], sizes], 1)
    terms = torch.cat([((terms - terms.mean(0)) / terms.std(0)).nan_to_num(0.0, 0.0, 0.0), basis[:, -1:]], 1)
    blocks, usual = _blocks(blank, sizes.shape[1])
    varying = regression(evidence, terms[:count], blocks, usual)
    constant = regression(evidence, terms[:count, -1:], blocks[:0], usual[:0])
    fits = evidence.log_likelihood(terms[:count] @ varying.coefficients), evidence.log_likelihood(constant.coefficients)
    gain = (fits[0] - fits[1]) / varying.dispersion - (varying.complexity - constant.complexity)
    if not gain > tuning.VARYING_NOISE_GAIN:
        return None
    # The mean is no term of the basis, so its effect is matched by least squares.
    logs = varying.log_mean_variance(terms)
    span = torch.stack([logs[:count].min() - QUIETER, logs[:count].max() + LOUDER])
    level = logs[count:].clamp(*span).exp().mean().log()
    logs = logs.clamp(span[0] - 1, span[1] + 1) - level
    gram = basis.T @ basis + RIDGE * len(basis) * torch.eye(basis.shape[1]).to(basis)
    numbers = {"span": span - level, "growth": _growth(problem, points[count:], logs[count:])}
    return blank.with_coefficients(torch.linalg.solve(gram, basis.T @ logs)).with_numbers(numbers)
