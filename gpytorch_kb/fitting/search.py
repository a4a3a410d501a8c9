"""Maximise the posterior over the numbers of several members at once, in as few batches as they allow."""

import contextlib
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpytorch_kb import tuning
from gpytorch_kb.fitting.objective import Likelihood, boundary_evidence
from gpytorch_kb.fitting.unknowns import Searched, Unknowns
from gpytorch_kb.kernels.rows import join
from gpytorch_kb.members.batches import batches, stacked
from gpytorch_kb.members.member import Member
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.members.variance import Variance
from gpytorch_kb.optimize import minimize

OVERFLOWS = FloatingPointError, torch.linalg.LinAlgError


class Found(NamedTuple):
    member: Member
    loss: float
    """Minus its log posterior, up to a constant."""


Review = Callable[[list[Found]], Collection[int]]
"""From the members so far, the places of those that are to go on."""


@dataclass(frozen=True)
class Search:
    """Everything is relative to the problem's own scales, so units matter only through round-off."""

    likelihood: Likelihood
    problem: Problem
    is_profiled: bool
    """Whether the best outputscale has a closed form."""
    has_evidence: bool
    """Whether the boundaries' samples count too, for the members that do not map the output."""

    def searched(self, member: Member) -> Searched:
        parts = [part for part in member.parts if not (self.is_profiled and part is member.variance)]
        return {(part.slot, name): own for part in parts for name, own in part.ranges(self.problem).items()}

    def unknowns(self, member: Member) -> int:
        """How many numbers the search tunes, apart from the outputscale."""
        count = 0
        for (slot, name), own in self.searched(member).items():
            if slot != Variance.slot:
                count += len(getattr(member, slot).numbers()[name]) if own.moves is None else int(own.moves.sum())
        return count

    def batches(self, members: Sequence[Member], places: Sequence[int]) -> list[list[int]]:
        found = batches([members[place] for place in places], self.problem.data, self.likelihood.rows.reduced_size)
        return [[places[number] for number in numbers] for numbers in found]

    def _misfit(self, batch: Member, members: Sequence[Member]) -> Tensor:
        """The losses of a batch of these members, apart from the priors of their ranges."""
        density = self.likelihood.profiled(batch) if self.is_profiled else self.likelihood.log_density(batch)
        if isinstance(own := batch.kernel.log_prior(), Tensor):
            density = density + own
        if self.has_evidence and any(are_plain := [member.is_plain for member in members]):
            evidence = boundary_evidence(batch, self.problem.data)
            if isinstance(evidence, Tensor):
                density = density + evidence.where(evidence.new_tensor(are_plain, dtype=torch.bool), 0.0)
        return -density.reshape(-1)

    def each(self, function: Callable[[list[int]], Tensor], groups: list[list[int]], order: Sequence[int]) -> Tensor:
        """A function of batches, over them all. A member that overflows gets infinity, and takes no other with it."""
        found = []
        for places in groups:
            try:
                found.append(function(places))
            except OVERFLOWS:
                alone = [[place] for place in places]
                endless = self.problem.box.new_full((1,), math.inf)
                found.append(self.each(function, alone, places) if len(places) > 1 else endless)
        places = [place for places in groups for place in places]
        joined = join(found, 0, 1)
        joined = joined if places == list(order) else joined[[*map(places.index, order)]]
        return joined.nan_to_num(math.inf, math.inf, math.inf)

    def misfits(self, members: Sequence[Member]) -> Tensor:
        def misfit(places: list[int]) -> Tensor:
            own = [members[place] for place in places]
            return self._misfit(stacked(own), own)

        everyone = range(len(members))
        return self.each(misfit, self.batches(members, everyone), everyone)

    def losses(self, members: Sequence[Member]) -> Tensor:
        unknowns = Unknowns(members, [*map(self.searched, members)])
        return self.misfits(members) + unknowns.penalties(unknowns.start)

    @property
    def spacing(self) -> float:
        """Of the rows, in usual lengthscales."""
        dim = self.problem.data.boundaries.dim
        return max(len(self.likelihood.rows), 1) ** (-1 / dim) / (0.5 * dim**0.5)

    def best_starts(self, members: Sequence[Member]) -> list[Member]:
        """Try shorter lengthscales, down to the runs' spacing. At one far too long, the slope points the wrong way."""
        if not (lengths := members[0].kernel.lengthscale_ranges(self.problem)):
            return list(members)
        factors = [tuning.LONGEST_START]
        while factors[-1] > self.spacing and len(factors) < tuning.MOST_STARTS:
            factors.append(factors[-1] / tuning.START_RATIO)
        trials = [own.with_parts(own.kernel.shortened(factor, lengths)) for factor in factors for own in members]
        chosen = self.losses(trials).view(len(factors), -1).argmin(0).tolist()
        return [trials[best * len(members) + place] for place, best in enumerate(chosen)]

    def rescaled(self, member: Member) -> Member:
        """With about its best outputscale. That of a departure may be decades from the output's variance."""
        with contextlib.suppress(*OVERFLOWS):
            (squares, _, count), _ = self.likelihood.terms(member)
            if 0 < squares < math.inf:
                return member.with_parts(Variance((squares / count)[None]))
        return member

    def improve(self, members: Sequence[Member], budget: tuning.Budget, review: Review | None = None) -> list[Found]:
        if self.is_profiled:  # Only a noise's ratio to the outputscale counts, but its limits and prior are absolute.
            members = [
                own.rescaled(self.problem.variance / own.outputscale) if own.run_noise else own for own in members
            ]
        unknowns = Unknowns(members, [*map(self.searched, members)])
        return self.descend(unknowns, budget, review)

    def descend(self, unknowns: Unknowns, budget: tuning.Budget, review: Review | None = None) -> list[Found]:
        members = unknowns.members
        if not unknowns.blocks:
            return [Found(*pair) for pair in zip(members, self.losses(members).tolist(), strict=True)]
        strides = budget.first_step * unknowns.strides
        sorted_into = dict[tuple[int, ...], list[list[int]]]()

        def losses(steps: Tensor, active: list[int]) -> Tensor:
            z = unknowns.where_free(strides * steps, active)
            values = unknowns.decoded(z)

            def misfit(places: list[int]) -> Tensor:
                rows = [*map(active.index, places)]
                batch = unknowns.batch(places, values[rows if len(rows) > 1 else rows[0]])
                return self._misfit(batch, [members[place] for place in places])

            if tuple(active) not in sorted_into:
                sorted_into[tuple(active)] = self.batches(members, active)
            return self.each(misfit, sorted_into[tuple(active)], active) + unknowns.penalties(z)

        def found(steps: Tensor, least: list[float]) -> list[Found]:
            values = unknowns.decoded(unknowns.where_free(strides * steps, [*range(len(members))]))
            return [Found(unknowns.batch([place], values[place]), loss) for place, loss in enumerate(least)]

        tolerance = max(tuning.LEAST_GAIN, tuning.LEAST_GAIN_PER_ROW * len(self.likelihood.rows))
        check = None if review is None else (budget.review, lambda steps, least: review(found(steps, least)))
        lower, upper = (limit / strides for limit in unknowns.limits)
        first = (unknowns.start / strides).where(unknowns.free, torch.zeros_like(lower).clamp(lower, upper))
        limits = lower.cpu().numpy(), upper.cpu().numpy()
        return found(*minimize(losses, first, *limits, budget.evaluations, tolerance, check))
