"""V-optimal designs: a greedy start, then all points refined together."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gpytorch_kb.adapters import describe_some
from gpytorch_kb.data.replicates import first_alike
from gpytorch_kb.data.runs import MAX_ROWS
from gpytorch_kb.descriptions import Description
from gpytorch_kb.design.criterion import IntegratedVariance, after_runs, integration_points
from gpytorch_kb.design.planning import planning_process
from gpytorch_kb.design.space import Space
from gpytorch_kb.inputs import ArrayLike, as_count
from gpytorch_kb.kernels.rows import Segment
from gpytorch_kb.optimize import outside_inference_mode
from gpytorch_kb.processes.posterior import as_posterior
from gpytorch_kb.processes.stacked import Stacked
from gpytorch_kb.state.state import State

EVALUATIONS, EVALUATIONS_OF_SEVERAL = 120, 40
"""Of the criterion. A batch of processes gets fewer, since each costs as much as a single one."""
REPLICATE_WORTH = 0.9
"""A replicate must remove this share of what a new site would. It also shows the noise, and adds nothing to a fit."""
VAGUE_TREND = 1e-3
"""Under a flat prior the criterion jumps as the runs come to identify the trend. This precision smooths the jump."""


class _Gains:
    """How much of the variance a run at each of some candidates would remove, as they are taken one at a time."""

    def __init__(self, criterion: IntegratedVariance, candidates: Tensor) -> None:
        process = criterion.process
        self.now = criterion.now[..., None]
        moments = process.at([Segment(candidates)])
        covariances = moments.covariance(criterion.region), moments.covariance(moments)
        self.with_region, self.with_candidates = (part.reshape(-1, *part.shape[-2:]) for part in covariances)
        self.noise = criterion.description.source.row_noise(moments.rows) + 10 * process.nugget * moments.prior_variance

    def _variance(self) -> Tensor:
        return self.with_candidates.diagonal(dim1=1, dim2=2).clamp_min(0) + self.noise

    def __call__(self) -> Tensor:
        return (torch.linalg.vector_norm(self.with_region, dim=-1).square() / self._variance() / self.now).sum(0)

    def take(self, place: int) -> None:
        weights = (self.with_candidates[:, place] / self._variance()[:, place, None])[..., None]
        self.with_region.addcmul_(weights, self.with_region[:, place, None].clone(), value=-1)
        self.with_candidates.addcmul_(weights, self.with_candidates[:, place, None].clone(), value=-1)


@torch.no_grad()
def _greedy(criterion: IntegratedVariance, candidates: Tensor, count: int) -> Tensor:
    """Add the candidate whose value removes the most variance, one at a time."""
    gains = _Gains(criterion, candidates)
    chosen = list[int]()
    for _ in range(count):
        chosen.append(int(gains().index_fill(0, candidates.new_tensor(chosen).long(), -1).argmax()))
        gains.take(chosen[-1])
    return candidates[chosen]


@torch.no_grad()
def _with_replicates(criterion: IntegratedVariance, X: Tensor, taken: Tensor) -> Tensor:
    """Move each run to the nearest site, old or new, if a replicate there would teach about as much."""
    width = criterion.description.bounds.diff(dim=0)
    nearest = taken[torch.cdist(X / width, taken / width).argmin(1)] if len(taken) else X[:0]
    candidates = torch.cat([X, nearest])
    gains = _Gains(criterion, candidates)
    chosen = list[int]()
    sites = list(range(len(X), len(candidates)))
    for place, distances in enumerate(torch.cdist(X / width, candidates / width).tolist()):
        site = min(sites + chosen, key=distances.__getitem__, default=place)
        each = gains()
        chosen.append(site if each[site] >= REPLICATE_WORTH * each[place] else place)
        gains.take(chosen[-1])
    return candidates[chosen]


@torch.no_grad()
def _region(
    description: Description, space: Space, n: int, mc_points: ArrayLike, seed: int
) -> tuple[Tensor, Tensor, Space]:
    """The points over which the variance is averaged, those from which the runs start, and where they may go."""
    points = integration_points(description, mc_points, min(max(2048, 16 * n), 8192), 2 * seed)
    if space.crashes is not None and (has_value := space.crashes.chance(points) < 0.5).any():
        points = points[has_value]
    wanted = max(512, 2 * n)
    allowed = space.nearest(points)[space.allows(points)]
    if mc_points is None or len(allowed) < 4 * n:
        return points, space.candidates(wanted, 2 * seed + 1), space
    around = replace(space, bounds=torch.stack(allowed.aminmax(dim=0)))
    return points, allowed[:: max(1, len(allowed) // wanted)], around


def _without_repeats(refined: Tensor, start: Tensor, taken: Tensor) -> Tensor:
    """Where the variance is down to round-off, or levels are few, nothing keeps a point off another run."""
    X = start.clone()
    for row, point in enumerate(refined):
        if not (torch.cat([taken, X]) == point).all(1).any():
            X[row] = point
    return X


def planned(
    description: Description, space: Space, n: int, gradients: bool, mc_points: ArrayLike, seed: int, avoided: Tensor
) -> Tensor:
    """As `v_optimal`. The `avoided` points count as runs. There are fewer than `n` only if the levels run out."""
    dim = space.bounds.shape[1]
    if (rows := n * (1 + dim * gradients)) > MAX_ROWS:
        raise ValueError(f"These runs would give {rows:,} rows, past the limit of {MAX_ROWS:,}. Plan fewer.")
    points, candidates, space = _region(description, space, n, mc_points, seed)
    taken = torch.cat([description.X, avoided])
    is_noisy = description.gains_by_replicates
    if space.levels and is_noisy:
        candidates = candidates.repeat(-(-n // len(candidates)), 1)
    elif space.levels:
        candidates = candidates[first_alike(candidates).unique()]
        candidates = candidates[~space.are_near(candidates, taken)]
    if not (n := min(n, len(candidates))):
        return candidates[:0]
    with torch.no_grad():
        process = as_posterior(planning_process(description.source, seed))
        variance = process.prior.at([Segment(candidates)]).prior_variance.max()
        process = replace(process, trend_precision=VAGUE_TREND / variance)
        if len(avoided):
            process = after_runs(description, process, avoided, gradients)
    criterion = IntegratedVariance(description, process, points, gradients)
    start = _greedy(criterion, candidates, n)
    evaluations = EVALUATIONS_OF_SEVERAL if isinstance(process.prior, Stacked) else EVALUATIONS
    refined = space.short_of_crashes(
        start, space.refined(lambda X: n * criterion(X).log(), start, evaluations, 3e-4 * n)
    )
    if not is_noisy:
        return _without_repeats(refined, start, taken)
    sites = description.X[(space.nearest(description.X) == description.X).all(1) & space.allows(description.X)]
    return _with_replicates(criterion, refined, sites[~space.are_near(sites, avoided)])


@outside_inference_mode
def v_optimal(
    model: Any, n: int, gradients: bool = False, mc_points: ArrayLike = None, seed: int = 0, X_pending: ArrayLike = None
) -> Tensor:
    """The `n x d` further runs that most reduce the mean posterior variance. For a noisy simulator some may repeat.

    Args:
        model: A `KnownBoundaryGP` or a `SingleTaskGP`. Its current hyperparameters are used. The default
            model plans for a range of them instead, until it has been fitted to `2 d + 2` rows.
        n: The number of runs.
        gradients: Whether each run also returns its gradient.
        mc_points: `M x d` points that stand for the region or the input distribution. Default: the bounds.
            Given at least `4 n`, the design stays in the box around them.
        seed: Seeds the candidates and the default `mc_points`.
        X_pending: Runs already under way, to keep away from. Those in `model.failed` count too.

    Example:
        >>> from gpytorch_kb import KnownBoundary, KnownBoundaryGP
        >>> model = KnownBoundaryGP(None, None, [KnownBoundary({0: 0.0}, 0.0)], bounds=[[0, 0], [1, 1]])
        >>> v_optimal(model, 4).shape
        torch.Size([4, 2])
    """
    description = describe_some(model)
    n = as_count(n, "n", least=0)
    seed = as_count(seed, "seed", least=0)
    space = Space.of(description)
    avoided = description.failed
    if isinstance(state := description.source, State):
        space = space.avoiding(description.failed, state.runs, state)
    if X_pending is not None:
        avoided = torch.cat([description.points(X_pending, "X_pending"), avoided])
    return planned(description, space, n, gradients, mc_points, seed, avoided)
