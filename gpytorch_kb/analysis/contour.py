"""Runs that best settle on which side of a threshold some points lie: stepwise uncertainty reduction (Bect, 2012)."""

import numpy as np
import torch
from scipy.special import owens_t
from torch import Tensor

from gpytorch_kb.design import Request
from gpytorch_kb.kernels.rows import Segment
from gpytorch_kb.state.state import State

POINTS, CANDIDATES = 512, 256


def _doubt(scores: Tensor, explained: Tensor) -> Tensor:
    """The expected p (1 - p) of passing, once this share of the variance is explained. The scores are those now."""
    ratio = ((1 - explained) / (1 + explained)).sqrt()
    return scores.new_tensor(2 * owens_t(scores.cpu().numpy(), ratio.cpu().numpy()))


def _doubtful(scores: Tensor, weights: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """The places of some points that may lie on either side, and weights for them that stand for all the points."""
    doubt = weights.log() + torch.special.log_ndtr(-scores.abs().nan_to_num(torch.inf).clamp_max(1e100))
    luck = doubt.new_tensor(np.random.default_rng(seed).gumbel(size=len(doubt)))
    keys, rows = (doubt + luck).topk(min(count, len(doubt)))
    log_chances = (doubt[rows] - keys[-1]).clamp_max(0)  # Of being drawn.
    return rows, (weights[rows].log() - log_chances).softmax(0)


def most_settling(request: Request, state: State, X: Tensor, margin: Tensor, stddev: Tensor, weights: Tensor) -> Tensor:
    """Up to `request.n` runs, for a state of one output and its margins at `N x d` weighted points."""
    kept, shares = _doubtful(margin / stddev, weights, max(POINTS, 4 * request.n), request.seed)
    space = request.space
    count = len(kept)
    X = X[kept]
    scores = (margin / stddev)[kept, None]
    candidates = space.nearest(X[: max(CANDIDATES, 2 * request.n)]).unique(dim=0)
    candidates = candidates[space.allows(candidates) & ~space.are_near(candidates, request.taken)]
    points = torch.cat([X, request.pending, candidates])
    rows = [Segment(points)]
    covariance = state.process().at(rows).joint_covariance().view(len(points), -1).clone()
    noise = state.row_noise(rows).view(-1) + 1e-8 * covariance.diagonal()
    first = covariance.diagonal()[:count].clone()
    pending = range(count, count + len(request.pending))
    chosen = list[int]()
    left = list(range(pending.stop, len(points)))

    def take(place: int) -> None:
        covariance.sub_(torch.outer(covariance[place], covariance[place]) / (covariance[place, place] + noise[place]))

    for place in pending:
        take(place)
    while left and len(chosen) < request.n:
        removed = covariance[:count, left].square() / (covariance.diagonal().clamp_min(0) + noise)[left]
        explained = 1 - (covariance.diagonal()[:count, None] - removed) / first[:, None]
        chosen.append(left.pop(int((shares @ _doubt(scores, explained.clamp(0, 1)).nan_to_num(0.0)).argmin())))
        take(chosen[-1])
    return points[chosen]
