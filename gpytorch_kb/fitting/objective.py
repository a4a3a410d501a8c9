"""The terms that a fit maximises: the runs' likelihood, the boundaries' evidence and the prior."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gpytorch_kb.data.observations import RESOLUTION, Observations
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.hyperparameters import Hyperparameter, Hyperparameters
from gpytorch_kb.processes.gaussian import density_terms
from gpytorch_kb.processes.prior import Prior

TILE = 300
"""Covariance tiles of this side stay in the cache."""


def log_prior(hyper: Hyperparameters, declared: Mapping[str, Hyperparameter]) -> Any:
    present = [(declared[name], value) for name, value in hyper.values.items()]
    return -0.5 * sum(own.penalty(own.encode(value)) for own, value in present if own.penalty)


def along_boundaries(hyper: Hyperparameters, data: TrainingData) -> Prior:
    """The prior that the boundaries' samples are taken to follow."""
    if "smoother" in hyper.values:
        hyper = hyper.updated(lengthscale=hyper.values["lengthscale"] * hyper.values["smoother"].exp())
    return hyper.prior(data)


def boundary_evidence(hyper: Hyperparameters, data: TrainingData) -> Tensor | float:
    return data.samples.log_likelihood(along_boundaries(hyper, data)) if data.samples.informative else 0.0


class Likelihood:
    """The density of some observations as a function of the hyperparameters. It calls the boundaries once."""

    def __init__(self, observations: Observations, data: TrainingData) -> None:
        self.observations, self.data, self.rows = observations, data, observations.segments(TILE)
        self.exact = not observations.variance.nan_to_num(1.0).any()
        self._row_weights = (observations.floor[:1] / observations.floor)[:, None]
        with torch.no_grad():
            self.gaps = [*map(Prior([], trend=data.trend).on_boundaries(data.boundaries).gaps, self.rows)]

    def terms(
        self, hyper: Hyperparameters, values: Any = None, noise: Any = None, vague: float = 0.0
    ) -> tuple[Tensor, ...]:
        """`density_terms`, and the variance that they are relative to.

        Args:
            hyper: For exact data, the terms depend on the outputscale only through the floor on the noise.
            values: In place of the observations' own.
            noise: Likewise.
            vague: The prior variance of the trend's coefficients, over the outputscale. By default their prior is flat.
        """
        prior = hyper.prior(self.data)
        variance = hyper.values["outputscale"][..., 0] * (1 if prior.scale is None else prior.scale)
        rows = prior.kernel.locate(self.rows)
        mean, basis = prior.mean_and_basis(rows, self.gaps)
        if vague:
            basis = math.sqrt(vague) * basis
        else:  # Long lengthscales shrink the basis towards zero. Unless it is normalised, a flat prior rewards that.
            squared_norms = (basis.square() * self._row_weights).sum(-2, keepdim=True)
            basis = basis * squared_norms.where(squared_norms > 0, 1.0).rsqrt()
        tiles = prior.kernel.tiles([(first, second) for i, first in enumerate(rows) for second in rows[: i + 1]], None)
        columns = torch.cat([((self.observations.values if values is None else values) - mean)[..., None], basis], -1)
        noise = (self.observations.noise(hyper.values["noise"]) if noise is None else noise) / variance[..., None]
        return *density_terms(tiles, noise, columns, prior.kernel.round_off(rows), flat=not vague), variance

    def log_density(self, hyper: Hyperparameters, *args: Any, **options: Any) -> Tensor:
        """It takes the arguments of `terms`."""
        if not len(self.observations):
            return 0 * hyper.variance
        squares, determinant, count, variance = self.terms(hyper, *args, **options)
        return -0.5 * (count * torch.log(2 * math.pi * variance) + determinant + squares / variance)

    def profiled(self, hyper: Hyperparameters) -> tuple[Tensor, Tensor]:
        """For exact data, the log-density at the best variance, up to a constant, and that variance."""
        (squares, determinant, count, _), spread = self.terms(hyper), self.data.scales.spread
        variance = squares / count + (RESOLUTION * spread) ** 2
        return -0.5 * (count * torch.log(variance / spread**2) + determinant), variance
