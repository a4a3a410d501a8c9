"""The fit's objective as GPyTorch takes it: a normal distribution of the runs' values, and an added term."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gpytorch_kb.data.observations import RESOLUTION, Observations
from gpytorch_kb.fitting.hyperparameters import Hyperparameters, declarations
from gpytorch_kb.fitting.objective import Likelihood, boundary_evidence, log_prior
from gpytorch_kb.hosts.deferred import DeferredCovariance
from gpytorch_kb.hosts.distributions import RunsNormal
from gpytorch_kb.processes.gaussian import FIT_NUGGET
from gpytorch_kb.state.current import ModelState

VAGUE = 1e4
"""A normal distribution cannot have a flat prior on its trend. This many times the outputscale stands in for one."""


class MarginalLikelihood:
    def __init__(self, state: ModelState) -> None:
        self.state = state

    @cached_property
    def _values(self) -> Likelihood:
        """Every run with a value. One that the fit leaves out, as on a boundary, gets too much variance to matter."""
        data, runs = self.state.data, self.state.data.runs
        if self.state.fantasies or not len(run := (~runs.Y.isnan()).nonzero()[:, 0]):
            raise ValueError("GPyTorch's marginal likelihood needs runs with values, and no fantasies. Use .fit().")
        used = torch.isin(run, data.fitted_observations.run[data.fitted_observations.kind == 0])
        floor = data.scales.spread**2 * torch.full_like(runs.Y[run], RESOLUTION**2).where(used, VAGUE**2)
        Y, variance = runs.Y[run], runs.variance[run]
        rows = Observations(
            data.boundaries, ((),), runs.X, 0 * run, run, Y, variance, floor, run, ~used, Y, 0 * run - 1, run < 0, run
        )
        return Likelihood(rows, data)

    def _plain(self, members: list[Hyperparameters]) -> Hyperparameters:
        for hyper in members:
            if hyper.is_plain:
                return hyper
        raise ValueError("With log_output=True the runs are not normal, as GPyTorch's likelihood needs. Use .fit().")

    @cached_property
    def _all_rows(self) -> Likelihood:
        return Likelihood(self.state.data.fitted_observations, self.state.data)

    def of_values(self) -> RunsNormal:
        """The uncalibrated prior of the runs' values given the boundaries, under the first GP with no transform."""
        hyper, likelihood = self._plain(self.state.stored.read()), self._values
        prior: Any = hyper.prior(self.state.data, hyper.values["outputscale"][0])
        rows = likelihood.observations
        located = prior.locate(rows.rows)
        mean, basis = prior.mean_and_basis(located, [*map(prior.gaps, located)])
        effects, variance = (VAGUE * prior.scale).sqrt() * basis, prior.variance(located)
        extra = FIT_NUGGET * variance + rows.floor

        def form() -> Tensor:
            return prior.joined(located, located, prior.scale) + effects @ effects.T + extra.diag()

        normal = RunsNormal(mean, DeferredCovariance(variance + effects.square().sum(1) + extra, form))
        normal.density = lambda values, added=0.0: likelihood.log_density(hyper, values, rows.floor + added, VAGUE)
        return normal

    def other_terms(self) -> Tensor | float:
        """What makes it up to the members' weighted objectives: derivatives, evidence, priors, and the other GPs."""
        members, data = self.state.stored.read(), self.state.data
        declared = declarations(data.scales)
        terms = sum(hyper.weight * (boundary_evidence(hyper, data) + log_prior(hyper, declared)) for hyper in members)
        if len(members) > 1 or not data.fitted_observations.run_values.all():
            densities = (
                [
                    m.hyper.weight * self._all_rows.log_density(members[m.number], vague=VAGUE)
                    for m in self.state.members()
                ]
                if len(members) > 1
                else [self._all_rows.log_density(members[0], vague=VAGUE)]
            )
            terms = terms + sum(densities) - self._values.log_density(self._plain(members), vague=VAGUE)
        return terms
