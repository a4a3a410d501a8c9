"""How far to trust each fitted GP: its variance, its estimate of its own error, and so its weight."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gpytorch_kb.data.observations import RESOLUTION, Observations
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.hyperparameters import NOISES, Calibration, Hyperparameters
from gpytorch_kb.fitting.search import Candidate, Search
from gpytorch_kb.kernels.rows import Rows
from gpytorch_kb.processes.gaussian import FIT_NUGGET
from gpytorch_kb.processes.posterior import Posterior

MOST_MEMBERS = 4
LEAST_WEIGHT = 0.03
"""So light a member barely moves the mean, but its disagreement still widens the intervals where that is needed."""
MOST_ROUND_OFF = 1e-3
"""The share of the output's spread to which widening the intervals may raise the deviation at an exact run."""


def optimism(unknowns: int, rows: float) -> float:
    """The factor by which tuning understates a variance.

    By Akaike's argument, `unknowns` numbers tuned to the rows shrink their residuals by exp(2 unknowns / rows) against
    fresh ones. That counts twice: the search shrinks both the estimated variance and the share that the runs leave.
    """
    return math.exp(min(4 * unknowns / max(rows, 1), 12))


def conditioned(search: Search, hyper: Hyperparameters) -> Posterior:
    """The latent process given the rows that the search sees."""
    data, rows, output = search.likelihood.data, search.likelihood.observations, hyper.output(search.likelihood.data)
    values, gains = hyper.latent(rows, rows.rows, output)
    prior = Posterior(hyper.prior(data, hyper.variance, output), nugget=FIT_NUGGET)
    moments, noise = prior.at(rows.rows), hyper.noise(data, rows) * gains**2
    reduced = prior.given_reduced(moments, values, noise, hyper.span(rows))
    return reduced or prior.given(moments, values, noise, hyper.shared_errors(rows, gains))


def left_out_error(
    data: TrainingData, rows: Observations, hyper: Hyperparameters, latent: Posterior, layered: bool = False
) -> Tensor:
    """The mean squared error of the runs' values, each predicted from the other rows, through the output's map."""
    weights, precision = latent.precision()
    if not (count := int((rows.kind == 0).sum())):
        return weights.new_ones(weights.shape[:-1])
    predicted = latent.layers[0].values[..., : weights.shape[-1]] - weights / precision.diagonal(dim1=-2, dim2=-1)
    predicted = (
        predicted[..., rows.layer.argsort(stable=True).argsort()]
        if layered and not latent.layers[0].reduction
        else predicted
    )[..., :count]
    if not hyper.is_plain:
        predicted = hyper.output(data).raw(rows.rows[0], lambda wrt: predicted)[0](())
    counted = rows.run_values[:count] if rows.run_values.any() else slice(None)
    return (predicted - rows.values[..., :count])[..., counted].square().nanmean(-1)


def assessed(search: Search, candidates: Sequence[Candidate], probes: Rows) -> list[Candidate]:
    """The candidates with their variances estimated and calibrated, and with their risks."""
    data, done = search.likelihood.data, list(candidates)

    def risks(numbers: list[int]) -> Tensor:
        hyper = search.stacked([replace(candidates[number].hyper, calibration=Calibration()) for number in numbers])
        latent = conditioned(search, hyper)
        squares, counts = torch.broadcast_tensors(*latent.squares())
        if search.likelihood.samples is not None or hyper.rank:  # Some of the rows did not steer the fit.
            steering, _, fewer, variance = search.likelihood.terms(hyper)
            squares = (steering / variance).maximum(bool(hyper.rank) * squares * fewer / counts)
            counts = fewer.expand(squares.shape)
        # Dividing by count - 2 gives the variance of the Student-t posterior (Stephenson 2008, section 2.2).
        ratios = squares / (counts - 2).clamp_min(1) + (RESOLUTION * data.scales.spread) ** 2 / hyper.variance
        ratios = ratios if search.profile else torch.ones_like(ratios)
        found = ratios * hyper.process(data, latent).at(probes, mean=False).variance.mean(-1)
        errors = left_out_error(data, search.likelihood.observations, hyper, latent)
        checks = (errors + (RESOLUTION * data.scales.spread) ** 2).nan_to_num(math.inf).reshape(-1).tolist()
        each = zip(numbers, ratios.reshape(-1), counts.reshape(-1).tolist(), checks, strict=True)
        for number, ratio, count, check in each:
            own = candidates[number].hyper
            scaled = {name: ratio * own.values[name] for name in own.values.keys() & {"outputscale", "error", *NOISES}}
            calibration = Calibration(optimism(candidates[number].unknowns, count), search.profile)
            own = replace(own.updated(**scaled), calibration=calibration)
            done[number] = candidates[number]._replace(hyper=own, left_out=check * calibration.variance_factor)
        return found.reshape(-1) * found.new_tensor(
            [done[number].hyper.calibration.variance_factor for number in numbers]
        )

    everyone = range(len(candidates))
    found = search.each(risks, search.batches(candidates, everyone), everyone)
    return [candidate._replace(risk=risk + 1e-300) for candidate, risk in zip(done, found.tolist(), strict=True)]


def checked_by_runs(search: Search, candidate: Candidate) -> Candidate:
    """With a variance that leaving out whole runs bears out. Very many slopes can fit well while the values do not."""
    rows, hyper = search.likelihood.observations, candidate.hyper
    if not (math.isfinite(candidate.risk) and rows.run_values.sum() > 2):
        return candidate
    gaps, variances = (part[rows.run_values] for part in conditioned(search, hyper).left_out(rows.site))
    # A few runs with a large variance would hide a bias in the rest, so nine in ten must also be covered.
    factors = gaps.square().nansum() / variances.nansum(), (gaps.square() / variances).nanquantile(0.9) / 1.645**2
    factor = max(each.nan_to_num(1.0, 1.0).item() for each in factors)
    widening = max(1.0, factor * (2 if hyper.rank else 1))  # Main directions come from the run left out, too.
    calibration = hyper.calibration._replace(variance_factor=widening * hyper.calibration.variance_factor)
    gains = hyper.latent(rows, rows.rows, hyper.output(search.likelihood.data))[1] * torch.ones_like(rows.values)
    left_out = hyper.calibration.variance_factor * (gaps / gains[rows.run_values]).square().nanmean().item() + 1e-300
    hyper = replace(hyper, calibration=calibration)
    return candidate._replace(hyper=hyper, risk=max(1.0, factor) * candidate.risk, left_out=left_out)


def weighted(candidates: Sequence[Candidate], most: int = MOST_MEMBERS) -> list[Candidate]:
    """The few that deserve real weight, best first. It falls as the square of the score, since their errors overlap."""
    best = sorted(candidates, key=lambda candidate: candidate.score)[:most]
    weights = [1.0, *((best[0].score / candidate.score) ** 2 for candidate in best[1:])]
    weights = [weight for weight in weights if weight > LEAST_WEIGHT * sum(weights)] or [1.0]
    return [c._replace(hyper=replace(c.hyper, weight=w / sum(weights))) for c, w in zip(best, weights, strict=False)]


def _round_off(data: TrainingData, hyper: Hyperparameters) -> float:
    """The mean variance at the runs that is only the nugget's."""
    rows = data.fitted_observations
    values = rows[rows.kind == 0]
    process = hyper.process(data, hyper.posterior(data, rows))
    return FIT_NUGGET * process.at(values.rows).prior_variance.mean().item() if len(values) else 0.0


def humbled(members: Sequence[Candidate], data: TrainingData, rows: float) -> list[Hyperparameters]:
    """However well a handful of rows fit, they cannot support an error below the spread over their number."""
    scales, risk = data.scales, sum(member.hyper.weight * member.risk for member in members)
    least = (scales.spread / rows) ** 2 * math.exp(min(0, len(scales.width) + 4 - rows) / 2)
    factor = min(least / risk, 1e12)
    if factor > 1:  # It multiplies the round-off too, which must not come to pass for doubt about the runs themselves.
        round_off = sum(member.hyper.weight * _round_off(data, member.hyper) for member in members)
        factor = min(factor, (MOST_ROUND_OFF * scales.spread) ** 2 / (round_off + 1e-300))
    factor = max(1.0, factor)
    calibrations = (Calibration(factor * m.hyper.calibration[0], m.hyper.calibration[1]) for m in members)
    return [replace(member.hyper, calibration=own) for member, own in zip(members, calibrations, strict=True)]
