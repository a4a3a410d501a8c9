"""Which of many outputs resemble each other over the runs."""

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from torch import Tensor
from torch.nn.functional import normalize

from gpytorch_kb import tuning

MOST_COMPARED = 2000
MOST_NEIGHBOURS = 256
LEAST_RUNS_COMPARED = 5
"""Over fewer runs, most outputs correlate by chance."""


def _standardized(Y: Tensor) -> Tensor:
    return normalize((Y - Y.nanmean(0)).nan_to_num(0.0), dim=0, eps=1e-300).T


def unlike_the_rest(Y: Tensor) -> list[int]:
    """Which of the `n x k` outputs are to be fitted apart."""
    everyone = list(range(Y.shape[1]))
    if len(everyone) <= tuning.FEW_OUTPUTS:
        return everyone
    if len(everyone) > MOST_COMPARED:
        return []
    shapes = _standardized(Y)
    alone = ((shapes @ shapes.T).fill_diagonal_(0).abs().amax(1) < tuning.LIKENESS) & shapes.any(1)
    if len(Y) >= LEAST_RUNS_COMPARED and (~alone).sum() <= tuning.FEW_OUTPUTS and len(everyone) <= tuning.MOST_UNLIKE:
        return everyone
    return alone.nonzero()[:, 0].tolist() if alone.sum() <= tuning.MOST_UNLIKE else []


def spread_over(count: int, most: int) -> np.ndarray:
    return np.arange(count) if count <= most else np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def representatives(Y: Tensor) -> list[int]:
    """The outputs nearest the centres of some clusters, among those that vary and are well observed."""
    some = spread_over(Y.shape[1], MOST_COMPARED)
    shapes = _standardized(Y[:, some]).cpu().numpy()
    counts = (~Y[:, some].isnan()).sum(0).cpu().numpy()
    usable = shapes.any(1) & (counts >= 0.9 * np.median(counts))
    distinct, first = np.unique(shapes[usable].round(6), axis=0, return_index=True)
    if len(distinct) <= tuning.REPRESENTATIVES:
        return some[usable][first].tolist() or [int(some[len(some) // 2])]
    centres = kmeans2(distinct, tuning.REPRESENTATIVES, minit="++", rng=0)[0]
    nearest = np.square(distinct - centres[:, None]).sum(-1).argmin(1)
    return sorted({*some[usable][first[nearest]].tolist()})


def likeness(Y: Tensor) -> tuple[Tensor, Tensor]:
    """The places of some of the `n x k` outputs, and each output's likeness to those, from 1 down to 0."""
    shapes = _standardized(Y)
    some = torch.from_numpy(np.linspace(0, len(shapes) - 1, min(len(shapes), MOST_NEIGHBOURS)).astype(int))
    gaps = (1 - (shapes @ shapes[some].T).abs()).clamp_min(0)
    return some, (-gaps / gaps[some].flatten().quantile(tuning.NEAR_OUTPUTS).clamp(1e-12, 1 - tuning.LIKENESS)).exp()
