"""How uncertain the hyperparameters are, from fits that each chose them without some of the runs."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from gpytorch_kb import tuning
from gpytorch_kb.fitting.assessment import Candidate, assessed
from gpytorch_kb.fitting.search import Found, Search
from gpytorch_kb.members.withheld import Withheld


def _refits(search: Search, leader: Candidate) -> list[Candidate]:
    """Each is tuned without one fold of the runs, and then given them all."""
    member = leader.member.uncalibrated()
    starts = [member.with_parts(Withheld(member.box.new_tensor([fold]))) for fold in range(tuning.REFITS)]
    found = search.improve(starts, tuning.REFIT)
    refits = assessed(search, [Found(replace(own, withheld=None), loss) for own, loss in found])
    return [refit for refit in refits if math.isfinite(refit.risk)]


def _fragility(leader: Candidate, refits: Sequence[Candidate]) -> float:
    """The refits' mean squared distance from the leader's mean, over its own variance, at a typical probe."""
    ratios = []
    for refit in refits:
        assert refit.at_probes is not None and leader.at_probes is not None
        gaps = refit.at_probes.mean - leader.at_probes.mean
        squares = refit.at_probes.variance + leader.optimism**0.5 * gaps.square()
        ratios.append((squares / leader.at_probes.variance).log().nanmean().exp())
    fragility = torch.stack(ratios).nanmean().nan_to_num(1.0) if ratios else torch.ones(())
    return fragility.clamp(1, tuning.MOST_FRAGILITY).item()


def can_refit(search: Search, leader: Candidate) -> bool:
    """Outputs that share their members already mix several fits, and many slopes are checked on whole runs instead."""
    rows = search.likelihood.rows
    problem = search.problem
    if not (problem.learnt.shape and problem.options.average) or problem.options.is_shared:
        return False
    has_many_slopes = problem.has_many_slopes or rows.span is not None or leader.member.kernel.rank > 0
    has_enough_runs = len(rows.run[rows.run >= 0].unique()) >= tuning.FOLDS
    return has_enough_runs and len(rows) <= tuning.MOST_REFITTED_ROWS and not has_many_slopes


def with_fragility(search: Search, kept: Sequence[Candidate]) -> list[Candidate]:
    """With variances that allow for it, in place of part of the allowance for tuning.

    The other members' disagreement already shows some of that doubt, so it counts in proportion to the leader's weight.
    """
    leader = kept[0]
    factor = _fragility(leader, _refits(search, leader)) ** leader.member.weight
    return [own.widened(factor * own.optimism**-tuning.MEASURED_OPTIMISM) for own in kept]
