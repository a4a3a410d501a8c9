"""The default fit: which candidates are tried, and how the winner is calibrated. See docs/fitting.md."""

from collections.abc import Set
from dataclasses import replace
from operator import attrgetter

import numpy as np
import torch

from gpytorch_kb.data.observations import RESOLUTION
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.hyperparameters import LAYER, SLACK_PENALTY, Calibration, Hyperparameters
from gpytorch_kb.fitting.objective import Likelihood, along_boundaries
from gpytorch_kb.fitting.search import Candidate, Search
from gpytorch_kb.processes.gaussian import FIT_NUGGET
from gpytorch_kb.processes.posterior import Posterior, condition

SCREENING_ROWS = 250
# These widen the standard deviation. They were set on the tuning problems of benchmarks/accuracy.py.
WIDENING = {"rbf": 2.0, "matern52": 1.5}
WIDENING_UNWARPED = 1.2
OPTIMISM = 0.65


def _leader(candidates: list[Candidate]) -> Candidate:
    return min(candidates, key=attrgetter("loss"))


def _stages(data: TrainingData) -> list[Likelihood]:
    """Growing random subsets of the points, then all of them."""
    observations, stages, size = data.fitted_observations, [], max(SCREENING_ROWS, 12 * data.boundaries.dim)
    while 1.6 * size < len(observations):
        _, point = observations.points.unique(dim=0, return_inverse=True)
        luck = torch.from_numpy(np.random.default_rng(0).random(len(point))).to(point.device)[point]
        stages.append(observations[luck <= luck.kthvalue(size).values])
        size *= 3
    return [Likelihood(stage, data) for stage in (*stages, observations)]


def _with_slack(search: Search, leader: Candidate, likelihood: Likelihood) -> list[Candidate]:
    """Refit with slack boundaries, where a quick look suggests that the runs do not follow on smoothly from them."""
    variance = likelihood.profiled(leader.hyper)[1] if search.profile else leader.hyper.variance
    spread = search.data.scales.spread / variance.sqrt().item()
    slacks = [variance.new_tensor([min(1.0, share), LAYER]) for share in (1e-3 * spread, 3e-2 * spread, 1.0)]
    trials = [leader.hyper.updated(slack=slack) for slack in slacks]
    gains = [leader.loss - search.loss(trial, likelihood).item() + SLACK_PENALTY / 2 for trial in trials]
    starts = [trials[gains.index(max(gains))]] if max(gains[:-1]) > 1 else []
    if gains[-1] > -0.25 * len(likelihood.observations):  # The boundaries add little, and may have misled the leader.
        starts.append(search.best_start(search.start.updated(slack=slacks[-1]), likelihood))
    return [search.improve(start, likelihood) for start in starts]


def _widening(hyper: Hyperparameters, data: TrainingData, warped: bool) -> float:
    """The factor on the standard deviation that allows for tuned hyperparameters and a kernel that is not the truth."""
    rows, prior = data.fitted_observations, Posterior(hyper.prior(data, hyper.variance), nugget=FIT_NUGGET)
    posterior = condition(prior, rows.rows, rows.values, rows.floor)
    errors, variances = posterior.left_out(torch.arange(len(rows), device=rows.run.device))
    # The more of the spread that the fit explains with few rows per input, the more of that is luck.
    explained = (errors.square() * RESOLUTION**2 / rows.floor).nanmean().rsqrt().clamp(1, 1e4)
    luck = explained ** (OPTIMISM * min(0.3, data.boundaries.dim / len(errors)))
    base = WIDENING[str(hyper.kernel)] if warped else WIDENING_UNWARPED
    return (base * luck * (errors.square() / variances).nanmean().sqrt().clamp_min(1)).item()


@torch.no_grad()
def estimate(data: TrainingData, hyper: Hyperparameters, free: Set[str]) -> Hyperparameters:
    """`hyper` with the `free` ones estimated, and calibrated."""
    first, *later = stages = _stages(data)
    search = Search(stages[-1], hyper, free)
    candidates = [search.improve(search.best_start(search.start, first), first)]
    if "kernel" in free and all(wrt.count(column) <= 2 for wrt in data.orders for column in wrt):
        smooth, stretch = candidates[0].hyper, 2 if "lengthscale" in free else 1
        candidates.append(
            search.improve(smooth.updated("matern52", lengthscale=stretch * smooth.values["lengthscale"]), first)
        )
    if "slack" in free and search.enough and data.layout.boundaries:
        candidates += _with_slack(search, _leader(candidates), first)
    for stage in later:
        evaluations = 25 if len(stage.observations) < 1000 else 10
        contenders = [_leader(candidates)] if stage is later[-1] else candidates
        candidates = [search.improve(found.hyper, stage, evaluations, step=0.2) for found in contenders]
    hyper, least = _leader(candidates).hyper, search.declared["outputscale"].unit
    if not search.enough and "outputscale" in free:
        hyper = hyper.updated(outputscale=least.clamp_min(data.samples.variance(along_boundaries(hyper, data))))
    if not search.profile:
        return hyper.updated(smoother=None)
    squares, _, count, variance = stages[-1].terms(hyper)
    # Dividing by count - 2 gives the variance of the Student-t posterior (Stephenson 2008, section 2.2).
    estimated = squares / (count - 2).clamp_min(1) + RESOLUTION**2 * least
    hyper = hyper.updated(outputscale=hyper.values["outputscale"] * estimated / variance, smoother=None)
    widening = _widening(hyper, data, "bend" in free) if search.searched else 1.0
    return replace(hyper, calibration=Calibration(widening**2, student_t=True))
