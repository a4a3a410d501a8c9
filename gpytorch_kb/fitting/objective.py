"""The terms that a fit maximises: the runs' likelihood, the boundaries' evidence and the prior."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gpytorch_kb.data.observations import RESOLUTION, Observations
from gpytorch_kb.data.runs import require_few_rows
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.hyperparameters import Hyperparameter, Hyperparameters
from gpytorch_kb.inputs import across
from gpytorch_kb.kernels.rows import Rows, join, square
from gpytorch_kb.processes.gaussian import density_terms, places
from gpytorch_kb.processes.prior import Prior
from gpytorch_kb.processes.reduction import reduction

TILE = 300
"""Covariance tiles of this side stay in the cache."""
SAMPLES_WORTH = 0.3
"""All the samples together steer a fit as much as this share of the runs do."""


def log_prior(hyper: Hyperparameters, declared: Mapping[str, Hyperparameter]) -> Any:
    present = [(declared[name], value) for name, value in hyper.values.items()]
    return -0.5 * sum(own.penalty(own.encode(value)) for own, value in present if own.penalty)


def boundary_evidence(hyper: Hyperparameters, data: TrainingData) -> Tensor | float:
    if not ((data := hyper.told(data)).samples.informative and hyper.is_plain):
        return 0.0
    return data.samples.log_likelihood(hyper.prior(data), hyper.values["outputscale"].ndim - 1)


def _along_main_directions(
    hyper: Hyperparameters, rows: Rows, columns: Tensor, noise: Tensor
) -> tuple[Rows, Tensor, Tensor]:
    """Only the slopes along them steer a fit. The others are nearly zero, and so many that they would swamp it."""
    *dense, last = rows
    first, count, own = sum(segment.size for segment in dense), len(last.points), across(last.wrt)
    steps, slopes = hyper.main_directions(own), columns[..., first:, :].unflatten(-2, (len(own), count))
    along = torch.einsum("...cr,...cnq->...rnq", steps, slopes).flatten(-3, -2)
    per_width = noise[..., first : first + count] * hyper.box.diff(dim=0)[0, own[0]] ** 2
    noise = torch.cat([noise[..., :first], per_width.tile(hyper.rank)], -1)
    return [*dense, last._replace(along=steps)], join([columns[..., :first, :], along], -2), noise


class Likelihood:
    """The density of some observations as a function of the hyperparameters. It calls the user's functions once."""

    def __init__(self, observations: Observations, data: TrainingData) -> None:
        self.observations, self.data = observations, data
        self.rows = observations.segments(TILE) if len(observations) > TILE else observations.rows
        self._row_weights = (observations.floor[:1] / observations.floor)[:, None]
        with torch.no_grad():
            self.gaps = [*map(Prior([], trend=data.trend).on_boundaries(data.boundaries).gaps, self.rows)]
        sampled = observations.source >= 0
        self.samples = Likelihood(observations[sampled], data) if sampled.any() and not sampled.all() else None
        self.samples_weight = min(1.0, SAMPLES_WORTH * max(len(data.runs.X), 10) / max(int(sampled.sum()), 1))

    def terms(
        self, hyper: Hyperparameters, values: Any = None, noise: Any = None, vague: float = 0.0
    ) -> tuple[Tensor, ...]:
        """`density_terms`, with the Jacobian of the output's map, and the variance that they are relative to.

        Args:
            hyper: The terms depend on the outputscale only through the noise over it.
            values: In place of the observations' own.
            noise: Likewise.
            vague: The prior variance of the trend's coefficients, over the outputscale. By default their prior is flat.
        """
        output, observations = hyper.output(self.data), self.observations
        prior = hyper.prior(self.data, None, output)
        variance = hyper.values["outputscale"][..., 0] * (1 if prior.scale is None else prior.scale)
        rows = prior.locate(self.rows)
        as_told = hyper.is_plain and hyper.told(self.data) is self.data
        mean, basis = prior.mean_and_basis(rows, self.gaps if as_told else [*map(prior.gaps, rows)])
        if vague:
            basis = math.sqrt(vague) * basis
        else:  # Long lengthscales shrink the basis towards zero. Unless it is normalised, a flat prior rewards that.
            squared_norms = (square(basis) * self._row_weights).sum(-2, keepdim=True)
            basis = basis * squared_norms.where(squared_norms > 0, 1.0).rsqrt()
        latent, gains = hyper.latent(observations, self.rows, output) if values is None else (values, 1.0)
        noise = (hyper.noise(self.data, observations) if noise is None else noise) * gains**2 / variance[..., None]
        columns = join([(latent - mean)[..., None], basis], -1)
        reduced = None
        if hyper.rank and not vague and across(rows[-1].wrt):
            rows, columns, noise = _along_main_directions(hyper, rows, columns, noise)
        elif reduced := reduction(prior, rows, hyper.span(observations), None):
            (inside, outside), rows = reduced.split(columns.mT), reduced.rows
            columns, noise = inside.mT, reduced.noise(noise)
        else:
            require_few_rows(len(observations))
        tiles = prior.tiles([(first, second) for i, first in enumerate(rows) for second in rows[: i + 1]], None)
        if (shared := hyper.shared_errors(observations, gains)) is not None:
            shared = shared / variance[..., None, None]
            tiles = [tile + shared[..., r, c] for tile, (r, c) in zip(tiles, places(tiles), strict=True)]
        round_off = 0.0 if rows[-1].along is not None else prior.round_off(rows)
        squares, determinant, count = density_terms(tiles, noise, columns, round_off, flat=not vague)
        if reduced:
            more = reduced.other_terms()
            squares, determinant, count = (
                squares + outside[..., 0, :].square().sum(-1),
                determinant + more[0],
                count + more[1],
            )
        if not hyper.is_plain:  # Over the count, not the rows, or a map could gain by shrinking everything.
            determinant = determinant - 2 * count * torch.as_tensor(gains).abs().log().mean(-1)
        if self.samples is not None:  # This leaves the runs given the samples, and a little of the samples.
            both = zip((squares, determinant, count), self.samples.terms(hyper, vague=vague), strict=False)
            squares, determinant, count = (whole - (1 - self.samples_weight) * part for whole, part in both)
        return squares, determinant, count, variance

    def log_density(self, hyper: Hyperparameters, *args: Any, **options: Any) -> Tensor:
        """It takes the arguments of `terms`."""
        if not len(self.observations):
            return 0 * hyper.variance
        squares, determinant, count, variance = self.terms(hyper, *args, **options)
        return -0.5 * (count * torch.log(2 * math.pi * variance) + determinant + squares / variance)

    def profiled(self, hyper: Hyperparameters) -> Tensor:
        """The log-density, up to a constant, with the variance and any inferred noise scaled to their best."""
        squares, determinant, count, _ = self.terms(hyper)
        return -0.5 * determinant.addcmul(count, (squares / (count * self.data.scales.spread**2) + RESOLUTION**2).log())
