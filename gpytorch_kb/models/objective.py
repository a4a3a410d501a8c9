"""The terms that a fit maximises: the runs' likelihood, the boundaries' evidence and the prior."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from gpytorch_kb.algebra.conditioned import ConditionedKernel, Session
from gpytorch_kb.algebra.evidence import Correlation
from gpytorch_kb.algebra.gaussian import (
    FIT_NUGGET,
    assemble,
    density_terms,
    factorize,
    projected_precision,
    trend_covariance,
)
from gpytorch_kb.algebra.rows import Segment, join
from gpytorch_kb.boundaries.layout import NO_BOUNDARIES
from gpytorch_kb.models.knowledge import Knowledge
from gpytorch_kb.models.observations import RESOLUTION, Observations
from gpytorch_kb.models.prior import Setting

TILE = 300
"""Covariance tiles of this side stay in the cache."""
LAYER = 3e-3
"""The typical thickness of a slack boundary's layer, over the box's width."""
SLACK_PENALTY = 6.0
"""Prior odds of about 20 to 1 that the simulator is smooth right up to its boundaries."""


def typical_lengthscale(knowledge: Knowledge) -> Tensor:
    return 0.5 * math.sqrt(knowledge.dim) * knowledge.scales.width


def log_prior(setting: Setting, knowledge: Knowledge) -> Tensor:
    """Log-normal lengthscales that share a common factor, and Student-t warps: most near none, a few strong."""
    logs = (setting.lengthscale / typical_lengthscale(knowledge)).log()
    common = logs.mean()
    penalty = (common / 1.5).square() + ((logs - common) / 0.8).square().sum()
    if setting.bend is not None and setting.growth is not None:
        for values, scale, dof in ((setting.bend, 0.6, 3), (setting.growth, 0.1, 2)):
            penalty = penalty + (dof + 1) * torch.log1p(values.square() / (dof * scale**2)).sum()
    if setting.smoother is not None:  # Exponential, which caps the pull of a boundary that is very smooth.
        penalty = penalty + 2 * setting.smoother.sum()
    if setting.slack is not None:
        penalty = penalty + SLACK_PENALTY + ((setting.slack[1] / LAYER).log() / 1.5).square()
    return -0.5 * penalty


def base_correlation(setting: Setting, knowledge: Knowledge) -> Correlation:
    along = (
        setting
        if setting.smoother is None
        else setting._replace(lengthscale=setting.lengthscale * setting.smoother.exp())
    )

    def correlation(points: Tensor) -> Tensor:
        base = ConditionedKernel([along.factor()], NO_BOUNDARIES, points, setting.warp(knowledge))
        return base.session().tile(Segment(points), Segment(points))

    return correlation


def boundary_evidence(setting: Setting, knowledge: Knowledge) -> Tensor | float:
    return knowledge.samples.log_likelihood(base_correlation(setting, knowledge))


class RunLikelihood:
    """The density of some observations as a function of the hyperparameters. It calls the boundaries once."""

    def __init__(self, observations: Observations, knowledge: Knowledge) -> None:
        self.observations, self.knowledge = observations, knowledge
        self.exact = not observations.variance.nan_to_num(1.0).any()
        self._values, self._row_weights = (
            observations.values[:, None],
            (observations.floor[:1] / observations.floor)[:, None],
        )
        self._pieces = observations.segments(TILE)
        with torch.no_grad():
            self._tables = [knowledge.table(segment) for segment in observations.rows]

    def _columns(self, session: Session) -> Tensor:
        """The observations less their prior mean, then the trend's basis."""
        segments = zip(self.observations.rows, self._tables, strict=True)
        functions = join([self.knowledge.mean_and_basis(session.interpolation(s), table) for s, table in segments], -2)
        # Long lengthscales shrink the basis towards zero. Unless it is normalised, a flat prior rewards them for that.
        basis = functions[:, 1:]
        squared_norms = (basis.square() * self._row_weights).sum(0)
        return torch.cat(
            [self._values - functions[:, :1], basis * squared_norms.where(squared_norms > 0, 1.0).rsqrt()], 1
        )

    def _tiles(self, session: Session) -> list[Tensor]:
        return [session.tile(first, second) for i, first in enumerate(self._pieces) for second in self._pieces[: i + 1]]

    def _relative_noise(self, setting: Setting) -> Tensor:
        return self.observations.noise(setting.noise) / setting.outputscale

    def terms(self, setting: Setting) -> tuple[Tensor, Tensor, Tensor]:
        """`density_terms`. For exact data they do not depend on the outputscale, but for the floor on the noise."""
        session = setting.conditioned(self.knowledge).session()
        round_off = session.kernel.round_off(self.observations.rows)
        return density_terms(self._tiles(session), self._relative_noise(setting), self._columns(session), round_off)

    def log_density(self, setting: Setting) -> Tensor:
        if not len(self.observations):
            return 0 * setting.outputscale
        squares, determinant, count = self.terms(setting)
        return -0.5 * (
            count * torch.log(2 * math.pi * setting.outputscale) + determinant + squares / setting.outputscale
        )

    def profiled(self, setting: Setting) -> tuple[Tensor, Tensor]:
        """For exact data, the log-density at the best outputscale, up to a constant, and that outputscale."""
        squares, determinant, count = self.terms(setting)
        variance = squares / count + (RESOLUTION * self.knowledge.scales.spread) ** 2
        return -0.5 * (count * torch.log(variance / self.knowledge.scales.spread**2) + determinant), variance

    def leave_rows_out(self, setting: Setting) -> tuple[Tensor, Tensor]:
        """Each row's error given the others: over its typical size, and over its standard deviation. NaN if none."""
        session = setting.conditioned(self.knowledge).session()
        covariance, columns = assemble(self._tiles(session)), self._columns(session)
        size = covariance.diagonal().abs() + session.kernel.round_off(self.observations.rows)
        root, _ = factorize(covariance, size, self._relative_noise(setting), FIT_NUGGET)
        basis = torch.linalg.solve_triangular(root, columns[:, 1:], upper=False)
        precision = projected_precision(root, basis, trend_covariance(basis.T @ basis)[0])
        # A row that alone identifies the trend cannot be predicted from the others.
        own = precision.diagonal().where(precision.diagonal() * root.square().sum(1) > 1e-9, torch.nan)
        errors = precision @ columns[:, 0] / own
        return errors * RESOLUTION / self.observations.floor.sqrt(), errors * (own / setting.outputscale).sqrt()
