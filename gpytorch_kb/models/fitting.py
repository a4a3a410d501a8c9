"""The default fit: which candidates are tried, and how the winner is calibrated. See docs/fitting.md."""

from __future__ import annotations

from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.inputs import Wrt
from gpytorch_kb.models.hyperparameters import Hyperparameters
from gpytorch_kb.models.objective import LAYER, SLACK_PENALTY, RunLikelihood, base_correlation
from gpytorch_kb.models.observations import RESOLUTION
from gpytorch_kb.models.prior import Setting
from gpytorch_kb.models.search import Found, Search

SCREENING_ROWS = 250
# These widen the standard deviation. They were set on the tuning problems of benchmarks/accuracy.py.
WIDENING = {"rbf": 2.0, "matern52": 1.5}
WIDENING_UNWARPED = 1.2
OPTIMISM = 0.65


def _leader(candidates: list[Found]) -> Found:
    return min(candidates, key=attrgetter("loss"))


def _stages(likelihood: RunLikelihood) -> list[RunLikelihood]:
    """Growing random subsets of the points, then all of them."""
    observations, knowledge = likelihood.observations, likelihood.knowledge
    stages, size = [], max(SCREENING_ROWS, 12 * knowledge.dim)
    while 1.6 * size < len(observations):
        _, point = observations.points.unique(dim=0, return_inverse=True)
        luck = torch.from_numpy(np.random.default_rng(0).random(len(point))).to(point.device)[point]
        stages.append(RunLikelihood(observations[luck <= luck.kthvalue(size).values], knowledge))
        size *= 3
    return [*stages, likelihood]


def _with_slack(search: Search, leader: Found, likelihood: RunLikelihood) -> list[Found]:
    """Refit with slack boundaries, where a quick look suggests that the runs do not follow on smoothly from them."""
    variance = likelihood.profiled(leader.setting)[1] if search.profile else leader.setting.outputscale
    spread = (search.variance / variance).sqrt().item()
    shares = [min(1.0, 1e-3 * spread), min(1.0, 3e-2 * spread), 1.0]
    trials = [leader.setting._replace(slack=variance.new_tensor([share, LAYER])) for share in shares]
    gains = [leader.loss - search.loss(trial, likelihood).item() + SLACK_PENALTY / 2 for trial in trials]
    starts = []
    if max(gains[:-1]) > 1:
        starts.append(trials[gains.index(max(gains))])
    if gains[-1] > -0.25 * len(likelihood.observations):  # The boundaries add little, and may have misled the leader.
        starts.append(search.best_start(search.start._replace(slack=trials[-1].slack), likelihood))
    return [search.improve(start, likelihood) for start in starts]


def _widening(setting: Setting, likelihood: RunLikelihood, warped: bool) -> Tensor:
    """The factor on the standard deviation that allows for tuned hyperparameters and a kernel that is not the truth."""
    errors, standardized = likelihood.leave_rows_out(setting)
    # The more of the spread that the fit explains with few rows per input, the more of that is luck.
    explained = errors.square().nanmean().rsqrt().clamp(1, 1e4)
    luck = explained ** (OPTIMISM * min(0.3, likelihood.knowledge.dim / len(errors)))
    base = WIDENING[setting.kernel] if warped else WIDENING_UNWARPED
    return base * luck * standardized.square().nanmean().sqrt().clamp_min(1)


@torch.inference_mode(False)
@torch.no_grad()
def estimate(likelihood: RunLikelihood, hyper: Hyperparameters, orders: list[Wrt]) -> tuple[Setting, bool]:
    """The hyperparameters, and whether the outputscale is an estimate from exact data."""
    search, (first, *later) = Search(likelihood, hyper), _stages(likelihood)
    candidates = [search.improve(search.best_start(search.start, first), first)]
    rough = candidates[0].setting._replace(kernel="matern52")
    if hyper.choose_kernel and all(wrt.count(column) <= rough.factor().max_order for wrt in orders for column in wrt):
        stretch = 2 if "lengthscale" in search.free else 1
        candidates.append(search.improve(rough._replace(lengthscale=stretch * rough.lengthscale), first))
    if search.learn_warp and search.enough and search.knowledge.layout.boundaries:
        candidates += _with_slack(search, _leader(candidates), first)
    for stage in later:
        evaluations = 25 if len(stage.observations) < 1000 else 10
        contenders = [_leader(candidates)] if stage is likelihood else candidates
        candidates = [search.improve(found.setting, stage, evaluations, step=0.2) for found in contenders]
    setting = _leader(candidates).setting
    if not search.enough and "outputscale" in hyper.free:
        sampled = search.knowledge.samples.variance(base_correlation(setting, search.knowledge))
        setting = setting._replace(outputscale=search.variance.clamp_min(sampled))
    if not search.profile:
        return setting, False
    squares, _, count = likelihood.terms(setting)
    # Dividing by count - 2 gives the variance of the Student-t posterior (Stephenson 2008, section 2.2).
    setting = setting._replace(outputscale=squares / (count - 2).clamp_min(1) + RESOLUTION**2 * search.variance)
    if "lengthscale" in search.free:
        setting = setting._replace(
            outputscale=setting.outputscale * _widening(setting, likelihood, search.learn_warp) ** 2
        )
    return setting, True
