"""A conditioned member's estimates of its own squared error, in the simulator's units, and the weights that follow."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from gpytorch_kb import tuning
from gpytorch_kb.data.observations import Observations
from gpytorch_kb.kernels.rows import Rows
from gpytorch_kb.members.conditioned import Conditioned
from gpytorch_kb.processes.mapped import MappedMoments


class AtProbes(NamedTuple):
    conditioned: Conditioned
    """With its map calibrated."""
    mean: Tensor
    """`... x probes`."""
    variance: Tensor


def at_probes(conditioned: Conditioned, probes: Rows, factor: Tensor) -> AtProbes:
    """`factor` is the `...` factor on its variances."""
    moments = conditioned.process.at(probes)
    member = conditioned.member
    if isinstance(moments, MappedMoments) and member.transform is not None:
        conditioned = conditioned.with_member(member.with_parts(member.transform.calibrated(moments, factor)))
        moments = moments.under(conditioned.output)
    return AtProbes(conditioned, moments.mean, factor[..., None] * moments.variance)


def left_out_error(conditioned: Conditioned, rows: Observations) -> Tensor:
    """The mean squared error of the runs' values, each predicted from the other rows."""
    if not (count := int((rows.kind == 0).sum())):
        return torch.ones_like(conditioned.member.outputscale)
    counted = rows.run_values[:count] if rows.run_values.any() else slice(None)
    errors = conditioned.left_out(rows).mean - rows.values[..., :count]
    return errors[..., counted].square().nanmean(-1)


def score(risk: Tensor, left_out: Tensor, miss: Tensor) -> Tensor:
    """A member's expected squared error. `miss` is its largest at an exact run, over the output's spread."""
    estimate = risk ** (1 - tuning.LEFT_OUT_SHARE) * left_out**tuning.LEFT_OUT_SHARE
    # A map can squash a member's means and variances to nothing. Its misses then show that its risk is no guide.
    estimate = estimate.maximum(left_out * (miss - tuning.MOST_MISS).clamp(0, 1))
    return (estimate * (miss / tuning.MOST_MISS).clamp(1, 1e6).square()).nan_to_num(torch.inf, torch.inf)


def least_scores(means: Tensor, scores: Tensor) -> Tensor:
    """The `... x M` squared errors that the best other members imply, from all their `... x M x probes` means.

    A map can be sure of itself and wrong where there are no runs. If it lies further from every one of those members
    than their own errors can explain, the rest of the distance is its own error.
    """
    distances = torch.cdist(means, means, compute_mode="donot_use_mm_for_euclid_dist") / means.shape[-1] ** 0.5
    unexplained = (distances - tuning.WITNESS_ERRORS * scores.sqrt().unsqueeze(-2)).relu().nan_to_num(torch.inf)
    is_wild = distances > tuning.WILD * means.std(-1, correction=0).unsqueeze(-2)
    unexplained = unexplained.where(is_wild | distances.isnan(), 0.0)
    is_witness = (scores.argsort(-1).argsort(-1) <= tuning.WITNESSES) & scores.isfinite()
    is_other = ~torch.eye(scores.shape[-1], dtype=torch.bool, device=scores.device)
    is_rival = scores.unsqueeze(-2) < tuning.OUTCLASSED**2 * scores.unsqueeze(-1)
    least = unexplained.where(is_witness.unsqueeze(-2) & is_other & is_rival, torch.inf).amin(-1)
    return least.square().nan_to_num(0.0, 0.0)


def weights_of(scores: Tensor, allowed: Tensor | float = 1.0, likeness: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """From `... x M` scores. A weight falls as the square of the score, since the members' errors overlap.

    Args:
        scores: Infinite for a member that cannot serve.
        allowed: `M` factors on the weights.
        likeness: For `k` outputs: the places of some, and the `k x some` likeness of each output to those. Scores
            are smoothed over outputs that are alike, or curves would have kinks.
    """
    ratios = scores / scores.amin(-1, keepdim=True)
    logs = ratios.log().clamp_max(tuning.MOST_LOG_RATIO)
    if likeness is not None:
        some, near = likeness
        logs = (near @ logs[some] + 1e-9 * logs) / (near.sum(1, keepdim=True) + 1e-9)
    # A member that is hopeless for an output may be wild there, whatever it does for the neighbours.
    weights = normalize(allowed * (-2 * logs).exp() / (1 + (ratios / tuning.HOPELESS) ** 4), 1, -1, 1e-300)
    return normalize((weights - tuning.NEGLIGIBLE_WEIGHT).relu(), 1, -1)
