"""V-optimal designs: a greedy start, then all points refined together."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gpytorch_kb.adapters import describe_some
from gpytorch_kb.data.runs import MAX_ROWS
from gpytorch_kb.design.criterion import IntegratedVariance, after_runs, integration_points
from gpytorch_kb.design.planning import planning_process
from gpytorch_kb.design.space import refine, sobol_points
from gpytorch_kb.inputs import ArrayLike, as_count
from gpytorch_kb.kernels.rows import Segment
from gpytorch_kb.optimize import outside_inference_mode
from gpytorch_kb.processes.posterior import as_posterior
from gpytorch_kb.processes.stacked import Stacked

EVALUATIONS = 40
"""For a batch of processes, each of which costs as much as a single one."""
VAGUE_TREND = 1e-3
"""Under a flat prior the criterion jumps as the runs come to identify the trend. This precision smooths the jump."""


@torch.no_grad()
def _greedy(criterion: IntegratedVariance, candidates: Tensor, count: int) -> Tensor:
    """Add the candidate whose value removes the most variance, one at a time."""
    process = criterion.process
    moments = process.at([Segment(candidates)])
    with_region, with_candidates = moments.covariance(criterion.region), moments.covariance(moments)
    noise = criterion.description.source.row_noise(moments.rows) + 10 * process.nugget * moments.prior_variance
    with_region, with_candidates = (part.reshape(-1, *part.shape[-2:]) for part in (with_region, with_candidates))
    chosen: list[int] = []
    for _ in range(count):
        variance = with_candidates.diagonal(dim1=1, dim2=2).clamp_min(0) + noise
        gains = (torch.linalg.vector_norm(with_region, dim=-1).square() / variance / criterion.now[..., None]).sum(0)
        gains[chosen] = -1
        chosen.append(best := int(gains.argmax()))
        weights = (with_candidates[:, best] / variance[:, best, None])[..., None]
        with_region.addcmul_(weights, with_region[:, best, None].clone(), value=-1)
        with_candidates.addcmul_(weights, with_candidates[:, best, None].clone(), value=-1)
    return candidates[chosen]


@outside_inference_mode
def v_optimal(
    model: Any, n: int, gradients: bool = False, mc_points: ArrayLike = None, seed: int = 0, X_pending: ArrayLike = None
) -> Tensor:
    """The `n x d` further runs that most reduce the mean posterior variance.

    Args:
        model: A `KnownBoundaryGP` or a `SingleTaskGP`. Its current hyperparameters are used. The default
            model plans for a range of them instead, until it has been fitted to `2 d + 2` rows.
        n: The number of runs.
        gradients: Whether each run also returns its gradient.
        mc_points: `M x d` points that stand for the region or the input distribution. Default: the bounds.
            Given at least `4 n`, the design stays in the box around them.
        seed: Seeds the candidates and the default `mc_points`.
        X_pending: Runs already under way, or failed, to keep away from.

    Example:
        >>> from gpytorch_kb import KnownBoundary, KnownBoundaryGP
        >>> model = KnownBoundaryGP(None, None, [KnownBoundary({0: 0.0}, 0.0)], bounds=[[0, 0], [1, 1]])
        >>> v_optimal(model, 4).shape
        torch.Size([4, 2])
    """
    description, n, seed = describe_some(model), as_count(n, "n", least=0), as_count(seed, "seed", least=0)
    bounds, dim = description.bounds, description.bounds.shape[1]
    if (rows := n * (1 + dim * gradients)) > MAX_ROWS:
        raise ValueError(f"These runs would give {rows:,} rows, past the limit of {MAX_ROWS:,}. Plan fewer.")
    if n == 0:
        return bounds.new_empty(0, dim)
    points = integration_points(description, mc_points, min(max(2048, 16 * n), 8192), 2 * seed)
    wanted = max(512, 2 * n)
    if mc_points is not None and len(points) >= 4 * n:  # Start in the region, and stay in the box around it.
        candidates = points[:: max(1, len(points) // wanted)].clamp(*bounds)
        bounds = torch.stack(points.clamp(*bounds).aminmax(dim=0))
    else:
        candidates = sobol_points(bounds, wanted, 2 * seed + 1)
    with torch.no_grad():
        process, taken = as_posterior(planning_process(description.source, seed)), description.X
    variance = process.prior.at([Segment(candidates)]).prior_variance.max().detach()
    process = replace(process, trend_precision=VAGUE_TREND / variance)
    if X_pending is not None and len(pending := description.points(X_pending, "X_pending")):
        with torch.no_grad():
            process, taken = after_runs(description, process, pending, gradients), torch.cat([taken, pending])
    criterion = IntegratedVariance(description, process, points, gradients)
    start = _greedy(criterion, candidates, n)
    refined = refine(
        lambda X: n * criterion(X).log(),
        start,
        bounds,
        evaluations=EVALUATIONS if isinstance(process.prior, Stacked) else 120,
        tolerance=3e-4 * n,
    )
    # Where the variance is down to round-off, nothing keeps a point off a run already made.
    repeats = torch.cdist(refined, torch.cat([taken, refined]), p=1).eq(0).sum(1, keepdim=True) > 1
    return torch.where(repeats, start, refined)
