"""Bayesian calibration: the parameters that fit some measurements."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.analysis.distributions import Inputs, report
from gpytorch_kb.analysis.focus import emulating, first_runs, snapshot
from gpytorch_kb.analysis.likelihood import Likelihood
from gpytorch_kb.analysis.measurements import Comparison, Measurements
from gpytorch_kb.analysis.posterior import Posterior
from gpytorch_kb.analysis.sampler import Population, Sampler
from gpytorch_kb.design import Goal, Request
from gpytorch_kb.inputs import ArrayLike, as_count, as_flag
from gpytorch_kb.optimize import outside_inference_mode

POPULATION, SAMPLES, PLANNING_POPULATION = 1024, 4096, 512
LAST_MEMORY, LAST_MOVES = 0.15, 30
PLANNING_HEAT = 0.5
"""Runs are planned for the likelihood to this power, which is a little wider than the posterior."""


class Calibration(Goal):
    """Which parameters fit some measurements. As a goal, it puts runs where the posterior lies.

    Args:
        observed: One measurement for each output, by place or by name. With `at`, one for each of its `m` rows, or
            `m x k`. NaN marks one that was not made.
        variance: Of the measurements' errors: a number, one for each, or their covariance, row by row.
        prior: For the parameters, in a list or a dict by name: SciPy distributions, or a number that fixes one.
            Default: uniform in the model's bounds.
        at: A table or dict of the control inputs at which each measurement was made. The others are the parameters.
        discrepancy: Whether reality may differ from the simulator by a smooth function, of a size that is inferred.

    Example:
        >>> from gpytorch_kb import KnownBoundaryGP
        >>> X = torch.quasirandom.SobolEngine(2, seed=0).draw(16).double()
        >>> model = KnownBoundaryGP({"dose": X[:, 0], "gain": X[:, 1]}, X.prod(1), kernel="rbf").fit()
        >>> question = Calibration([0.3, 0.45], 0.01**2, at={"dose": [0.5, 0.75]})
        >>> question.posterior(model).samples.mean().round(decimals=2)
        tensor(0.6000, dtype=torch.float64)
    """

    def __init__(
        self, observed: ArrayLike, variance: ArrayLike, prior: Any = None, at: Any = None, discrepancy: bool = False
    ) -> None:
        self.measurements = Measurements(observed, variance, at)
        self.prior = prior
        self.discrepancy = as_flag(discrepancy, "discrepancy")

    def __repr__(self) -> str:
        return f"Calibration to {int((~self.measurements.observed.isnan()).sum())} observations"

    def _parts(self, model: Any) -> tuple[Comparison, Inputs]:
        comparison = Comparison(self.measurements, model)
        if comparison.strays:
            raise ValueError(
                f"{comparison.strays} were observed, but the model's outputs are {list(comparison.names or ())}. "
                "Correct those names, or drop them if they are not outputs."
            )
        return comparison, Inputs.of(self.prior, comparison.found, "prior", comparison.parameters)

    def _sampled(self, model: Any, size: int, heat: float, seed: int) -> tuple[Likelihood, Sampler, Population]:
        likelihood = Likelihood(*self._parts(model), self.discrepancy)
        sampler = Sampler(likelihood.cost, likelihood.dim, size, np.random.default_rng(seed))
        return likelihood, sampler, sampler.tempered(sampler.start(4 * size), heat=heat)

    @outside_inference_mode
    @torch.no_grad()
    def posterior(self, model: Any, seed: int = 0) -> Posterior:
        """Sample the parameters, allowing for a fitted emulator's errors. A warning says if that cannot be trusted."""
        model = snapshot(model)
        seed = as_count(seed, "seed", least=0)
        likelihood, sampler, population = self._sampled(model, POPULATION, 1.0, seed)
        posterior = Posterior(model, likelihood, sampler.refilled(population, SAMPLES, LAST_MEMORY, LAST_MOVES))
        report(posterior.findings)
        return posterior

    def choose(self, request: Request) -> Tensor:
        comparison, prior = self._parts(request.start)
        if len(request.runs.points) < first_runs(request):
            normal = np.random.default_rng(request.seed).normal(size=(4 * POPULATION, prior.dim))
        else:
            normal = self._sampled(request.model, PLANNING_POPULATION, PLANNING_HEAT, request.seed)[2].points
        return emulating(request, prior.at(normal), comparison)
