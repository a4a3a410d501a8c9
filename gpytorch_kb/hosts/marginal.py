"""The fit's objective as GPyTorch takes it: a normal distribution of the runs' values, and an added term."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpytorch_kb.data.observations import RESOLUTION, Observations
from gpytorch_kb.fitting.objective import Likelihood, boundary_evidence, log_prior
from gpytorch_kb.hosts.deferred import DeferredCovariance
from gpytorch_kb.hosts.distributions import RunsNormal
from gpytorch_kb.lazy import lazy
from gpytorch_kb.members.member import Member
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.processes.gaussian import FIT_NUGGET
from gpytorch_kb.state.state import State

VAGUE = 1e4
"""A normal distribution cannot have a flat prior on its trend. This many times the outputscale stands in for one."""


def _first_plain(members: Sequence[Member]) -> Member:
    for member in members:
        if member.is_plain:
            return member
    raise ValueError("With log_output=True the runs are not normal, as GPyTorch's likelihood needs. Use .fit().")


class MarginalLikelihood:
    """For a model of one output."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.data = state.data
        self.stored = state.groups[0].stored

    @lazy
    def _problem(self) -> Problem:
        return self.state.groups[0].problem

    @lazy
    def _values(self) -> Likelihood:
        """Every run with a value. One that the fit leaves out, as on a boundary, gets too much variance to matter."""
        data = self.data
        runs = self.data.runs
        fitted = self.data.fitted_observations
        if self.state.fantasies or not len(run := (~runs.values.isnan()).nonzero()[:, 0]):
            raise ValueError("GPyTorch's marginal likelihood needs runs with values, and no fantasies. Use .fit().")
        holder = runs.first[run].where(runs.variance[run, 0] != 0, run)
        values = runs.values[run]
        used = torch.isin(holder, fitted.run[fitted.kind == 0])
        rows = Observations(
            boundaries=data.boundaries,
            wrts=((),),
            sites=runs.X,
            kind=torch.zeros_like(run),
            site=run,
            values=values,
            variance=runs.variance[run, 0],
            floor=data.scales.spread**2 * torch.full_like(values, RESOLUTION**2).where(used, VAGUE**2),
            run=run,
            beside=~used,
            level=values,
            source=torch.full_like(run, -1),
            spare=torch.zeros_like(used),
            place=run,
            repeats=torch.zeros_like(values),
            scatter=torch.zeros_like(values),
        )
        return Likelihood(rows, data)

    @lazy
    def _all_rows(self) -> Likelihood:
        return Likelihood(self.data.fitted_observations, self.data)

    def of_values(self) -> RunsNormal:
        """The uncalibrated prior of the runs' values given the boundaries, under the first member with no map."""
        member = _first_plain(self.stored.read())
        likelihood = self._values
        prior = member.prior(self.data, 1.0)
        floor = likelihood.rows.floor
        assert prior.scale is not None
        moments = prior.at(likelihood.rows.rows)
        effects = (VAGUE * prior.scale).sqrt() * moments.basis
        extra = FIT_NUGGET * moments.variance + floor

        def form() -> Tensor:
            return moments.covariance(moments) + effects @ effects.T + extra.diag()

        normal = RunsNormal(moments.mean, DeferredCovariance(moments.variance + effects.square().sum(1) + extra, form))
        normal.density = lambda values, added=0.0: likelihood.log_density(member, values, floor + added, VAGUE)
        return normal

    def other_terms(self) -> Tensor | float:
        """What makes it up to the members' weighted objectives: derivatives, evidence, priors and other members."""
        members = self.stored.read()
        terms = sum(member.weight * log_prior(member, self._problem) for member in members)
        terms += sum(member.weight * boundary_evidence(member, self.data) for member in members if member.is_plain)
        if len(members) == 1 and self.data.fitted_observations.run_values.all():
            return terms
        weights = {0: 1.0}
        if len(members) > 1:
            weights = dict(zip(self.state.ensemble().used, self.state.ensemble().weights.tolist(), strict=True))
        for place, weight in weights.items():
            terms = terms + weight * self._all_rows.log_density(members[place], vague=VAGUE)
        return terms - self._values.log_density(_first_plain(members), vague=VAGUE)
