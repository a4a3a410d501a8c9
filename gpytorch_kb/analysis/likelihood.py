"""The chance of the observations, given some parameters and what the emulator knows there."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.distributions import LowRankMultivariateNormal

from gpytorch_kb.analysis.discrepancy import Discrepancy
from gpytorch_kb.analysis.distributions import Inputs, within_reach
from gpytorch_kb.analysis.measurements import CORRELATED_POINTS, Comparison, Gaps

RANK, LEAST_APART = 12, 0.01
"""The emulator's errors have this many parts in common, and at least this share of their variance apart."""
WORST = 1e100


def _split(comparison: Comparison) -> tuple[Tensor, Tensor]:
    """The observations' covariance, as `M` variances and an `M x r` root of the rest."""
    if comparison.covariance is None:
        return comparison.variance, comparison.variance.new_empty(len(comparison.variance), 0)
    stddev = comparison.variance.sqrt()
    sizes, directions = torch.linalg.eigh((comparison.covariance / torch.outer(stddev, stddev)).nan_to_num(0.0))
    least = sizes[0].clamp_min(1e-10)
    root = stddev[:, None] * directions * (sizes - least).clamp_min(0).sqrt()
    return least * comparison.variance, root[:, sizes > 1.001 * least]


class Likelihood:
    """The gaps are normal. Their covariance is that of the observations, the runs, the emulator and any discrepancy."""

    def __init__(self, comparison: Comparison, prior: Inputs, has_discrepancy: bool) -> None:
        self.comparison = comparison
        self.prior = prior
        self.discrepancy = Discrepancy(comparison) if has_discrepancy else None
        self.dim = prior.dim + Discrepancy.dim * has_discrepancy
        self.variances, self.root = _split(comparison)
        some = prior.at(np.random.default_rng(0).normal(size=(CORRELATED_POINTS, prior.dim)))
        loadings = comparison.loadings(within_reach(some, prior.found), RANK)
        self.loadings = self.root[:, :0] if loadings is None else math.sqrt(1 - LEAST_APART) * loadings
        self.apart = (1 - self.loadings.square().sum(1)).clamp_min(LEAST_APART)

    def errors(self, normal: np.ndarray, gaps: Gaps) -> LowRankMultivariateNormal:
        factors = [gaps.stddev[..., None] * self.loadings, self.root.expand(len(normal), -1, -1)]
        factors += [torch.zeros_like(gaps.mean)[..., None]]  # There must be at least one.
        factors += [self.discrepancy.factor(normal)] if self.discrepancy else []
        variances = self.variances + gaps.noise + self.apart * gaps.stddev.square()
        return LowRankMultivariateNormal(
            gaps.mean.new_zeros(gaps.mean.shape[1]), torch.cat(factors, -1), variances, False
        )

    def blocks(self, normal: np.ndarray) -> list[np.ndarray]:
        width = RANK + self.root.shape[1] + (self.discrepancy.roots.shape[-1] if self.discrepancy else 0)
        return np.array_split(normal, 1 + len(normal) // self.comparison.block(width))

    def gaps(self, normal: np.ndarray) -> Gaps:
        return self.comparison.gaps(within_reach(self.prior.at(normal), self.prior.found))

    def cost(self, normal: np.ndarray, level: float = math.inf) -> np.ndarray:
        """Minus its logarithm, at `N x dim` standard normal numbers."""
        found = []
        for block in self.blocks(normal):
            gaps = self.gaps(block)
            found.append(-self.errors(block, gaps).log_prob(gaps.mean))
        return torch.cat(found).nan_to_num(WORST, WORST, WORST).cpu().numpy()
