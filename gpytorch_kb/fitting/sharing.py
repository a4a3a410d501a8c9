"""Outputs that resemble each other share their GPs. A few are fitted, and each output weighs the GPs of them all.

Each GP needs one factorisation, however many outputs it serves. See docs/outputs.md.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from torch import Tensor
from torch.nn.functional import normalize

from gpytorch_kb.data.observations import RESOLUTION, Observations
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.calibration import left_out_error
from gpytorch_kb.fitting.hyperparameters import Calibration, Hyperparameters
from gpytorch_kb.fitting.pool import on_edges
from gpytorch_kb.fitting.search import score
from gpytorch_kb.kernels.rows import Rows, join
from gpytorch_kb.processes.average import Average
from gpytorch_kb.processes.gaussian import FIT_NUGGET
from gpytorch_kb.processes.outputs import anchors_for
from gpytorch_kb.processes.posterior import Posterior
from gpytorch_kb.processes.process import Process
from gpytorch_kb.processes.stacked import Scaled

FEW = 6
"""Up to this many outputs, each is fitted apart."""
REPRESENTATIVES = 5
MOST_LONERS, LIKENESS = 32, 0.9
"""An output whose correlation with every other is below this is fitted apart, if there are few such."""
MOST_COMPARED = 2000
LEAST_WEIGHT = 0.002
NEAR = 0.15
"""About this share of the outputs count as near to any one."""


def _standardized(Y: Tensor) -> Tensor:
    return normalize((Y - Y.nanmean(0)).nan_to_num(0.0), dim=0, eps=1e-300).T


def loners(Y: Tensor) -> list[int]:
    """Which of the `n x k` outputs are not to share."""
    if not FEW < Y.shape[1] <= MOST_COMPARED:
        return list(range(Y.shape[1] * (Y.shape[1] <= FEW)))
    shapes = _standardized(Y)
    alone = ((shapes @ shapes.T).fill_diagonal_(0).abs().amax(1) < LIKENESS) & shapes.any(1)
    if len(Y) > 4 and (~alone).sum() <= FEW and len(alone) <= MOST_LONERS:
        return list(range(len(alone)))
    return alone.nonzero()[:, 0].tolist() if alone.sum() <= MOST_LONERS else []


def spread_over(count: int, most: int) -> np.ndarray:
    return np.arange(count) if count <= most else np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def representatives(Y: Tensor) -> list[int]:
    """The outputs nearest the centres of some clusters, among those that vary and are well observed."""
    some = spread_over(Y.shape[1], MOST_COMPARED)
    shapes, counts = _standardized(Y[:, some]).cpu().numpy(), (~Y[:, some].isnan()).sum(0).cpu().numpy()
    usable = shapes.any(1) & (counts >= 0.9 * np.median(counts))
    distinct, first = np.unique(shapes[usable].round(6), axis=0, return_index=True)
    if len(distinct) <= REPRESENTATIVES:
        return some[usable][first].tolist() or [int(some[len(some) // 2])]
    centres = kmeans2(distinct, REPRESENTATIVES, minit="++", rng=0)[0]
    return sorted({*some[usable][first[np.square(distinct - centres[:, None]).sum(-1).argmin(1)]].tolist()})


class Borrowed(NamedTuple):
    """One GP, for `k` outputs."""

    hyper: Hyperparameters
    latent: Posterior
    ratios: Tensor
    """Of each output's variance to the GP's own."""
    scores: Tensor
    """Infinite for an output that its map cannot represent."""

    @property
    def factors(self) -> Tensor:
        return self.ratios * self.hyper.calibration.variance_factor


def _varies(rows: Observations) -> Tensor:
    return (rows.values != rows.values[:, :1] * (rows.kind == 0)).any(1)


def _as_neighbours(ratios: Tensor, varies: Tensor) -> Tensor:
    """An output that was the same in every run may vary elsewhere, as ahead of a front. Its neighbours say how much."""
    if not len(others := varies.nonzero()[:, 0]):
        return ratios.clamp_min(1)
    after = torch.searchsorted(others, torch.arange(len(ratios)).to(others)).clamp_max(len(others) - 1)
    return ratios.where(varies, ratios[others[after]].maximum(ratios[others[(after - 1).clamp_min(0)]]).maximum(ratios))


def _for_outputs(
    hyper: Hyperparameters, data: TrainingData, rows: Observations, probes: Rows
) -> tuple[Hyperparameters, Tensor]:
    """With the constants of its map set from each output's values, and which outputs that suits."""
    suits = (_varies(rows) & (len(rows) > 3)) | hyper.is_plain
    if "power" in hyper.values:
        known = join([segment.known(())[..., 1:] for segment in (rows.rows[0], *probes)], -2)
        anchors = anchors_for(rows.level, known, rows.level[:, :0], on_edges(probes[0].points, data), insist=False)
        hyper, suits = hyper.updated(anchors=anchors.nan_to_num(1.0)), suits & ~anchors[:, 0].isnan()
    if hyper.has_one_sign:
        plain = hyper.updated(departure=0 * hyper.values["departure"])
        size = plain.latent(rows, rows.rows, plain.output(data))[0][:, rows.kind == 0].median(-1, True).values
        hyper, suits = hyper.updated(departure=size.nan_to_num(1.0, 1.0, 1.0)), suits & (size[:, 0] != 0)
    return hyper, suits


def borrow(hyper: Hyperparameters, data: TrainingData, rows: Observations, probes: Rows) -> Borrowed:
    calibration, ones = hyper.calibration, rows.values.new_ones(len(rows.values))
    if not len(rows):
        return Borrowed(hyper, Posterior(hyper.prior(data, hyper.values["outputscale"][0])), ones, ones)
    hyper, suits = _for_outputs(hyper, data, rows, probes)
    output = hyper.output(data)
    values = hyper.latent(rows, rows.rows, output)[0]
    suits &= values.isfinite().all(-1)
    values = values if suits.all() else values.where(suits[:, None], 0.0)
    prior = Posterior(hyper.prior(data, hyper.values["outputscale"][0], output), nugget=FIT_NUGGET)
    latent = rows.assimilated(prior, values, hyper.noise(data, rows), None, hyper.span(rows)).merged()
    (squares, count), floor = latent.squares(), (RESOLUTION * rows.values.abs().amax(-1)).square() + 1e-200
    ratios = squares / (count - 2).clamp_min(1) + floor / hyper.values["outputscale"]
    ratios = _as_neighbours(ratios, _varies(rows)) if hyper.is_plain else ratios
    if len(rows) < len(data.runs.X) and count < 8:  # So few of its runs may be alike by chance.
        ratios = ratios.clamp_min(math.exp(min(0, 3 - int(count))))
    if not calibration.student_t:  # The variance was given, or the runs are too few to estimate one.
        ratios = ones if calibration == Calibration() else ratios.clamp_min(1)
    risks = ratios * hyper.process(data, latent).at(probes, mean=False).variance.mean(-1)
    checks = left_out_error(data, rows, hyper, latent, layered=True)
    scores = calibration.variance_factor * score(risks + floor, checks.nan_to_num(1.0) + floor)
    (layer,) = latent.layers  # The runs' and the boundaries' values would treble its size.
    lean = layer.observed._replace(rows=[s._replace(known=None) for s in layer.observed.rows], mean=None)
    latent = replace(latent, layers=(layer._replace(observed=lean, values=values if layer.reduction else None),))
    return Borrowed(
        hyper, latent, ratios.nan_to_num(1.0, 1.0), scores.nan_to_num(torch.inf, torch.inf).where(suits, torch.inf)
    )


def _resemblance(Y: Tensor, some: np.ndarray) -> Tensor:
    """Of each output to some of them, from 1 down to 0."""
    shapes = _standardized(Y)
    gaps = (1 - (shapes @ shapes[some].T).abs()).clamp_min(0)
    return (-gaps / gaps[some].flatten().quantile(NEAR).clamp(1e-12, 1 - LIKENESS)).exp()


def weights_of(members: Sequence[Borrowed], values: Tensor) -> Tensor:
    """`k` rows of weights. They are smoothed over outputs that resemble each other, or curves would have kinks."""
    scores = torch.stack([member.scores for member in members], -1)
    ratios, suits = scores / scores.amin(-1, keepdim=True), scores < torch.inf
    near = _resemblance(values.T, some := np.linspace(0, len(scores) - 1, min(len(scores), 256)).astype(int))
    logs = ratios.log().clamp_max(5)
    smoothed = (near @ logs[some] + 1e-9 * logs) / (near.sum(1, keepdim=True) + 1e-9)
    reserve = scores.new_tensor([1.0 if member.hyper.weight else 1e-12 for member in members])
    # A GP that is hopeless for an output may be wild there, whatever it does for the neighbours.
    weights = normalize(reserve * suits * (-2 * smoothed).exp() / (1 + (ratios / 10) ** 4), 1, -1, 1e-300)
    return normalize((weights - LEAST_WEIGHT).relu(), 1, -1)


def averaged(members: Sequence[Borrowed], weights: Tensor, data: TrainingData) -> Process:
    each = [Scaled(member.hyper.process(data, member.latent), member.factors) for member in members]
    return Average(each, weights, data.boundaries) if len(each) > 1 else each[0]


def most_useful(members: Sequence[Borrowed], most: int) -> list[int]:
    """Greedily, those that most improve the outputs' best scores. A plain one, which suits every output, is first."""
    logs, chosen = torch.stack([member.scores for member in members]).log().clamp_max(700), list[int]()
    best, plain = logs.amax(0), [k for k, member in enumerate(members) if member.hyper.is_plain]
    for _ in range(min(most, len(members))):
        with_each = -torch.logaddexp(-2 * best, -2 * logs) / 2
        totals = with_each.mean(1).index_fill(0, logs.new_tensor(chosen).long(), torch.inf)
        if chosen and totals.min() > best.mean() - 0.01:
            break
        chosen.append(int(totals.argmin()))
        best = with_each[chosen[-1]]
    first = [k for k in chosen if k in plain][:1] or sorted(plain, key=lambda k: logs[k].mean().item())[:1]
    return list(dict.fromkeys(first + chosen))[: max(most, 2)]
