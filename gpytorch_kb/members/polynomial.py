"""A sparse polynomial trend, whose terms are chosen from the runs. Its coefficients have a flat prior."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.members.part import Part
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.members.sparse_terms import ranked_terms, select
from gpytorch_kb.members.trends import AddedTrend
from gpytorch_kb.optimize import one_blas_thread
from gpytorch_kb.processes.trend import PolynomialTrend, Trend, legendre_products

if TYPE_CHECKING:
    from gpytorch_kb.members.member import Member

MOST_INPUTS, LEAST_VALUES, MOST_VALUES = 100, 10, 200
CANDIDATES_PER_VALUE, MOST_CANDIDATES = 10, 1500
TERMS_PER_VALUE, MOST_TERMS = 0.6, 60
CHOICES_PER_TERM = 0.5
"""Beyond the cost of naming it. With none, a polynomial wins weight on rough and noisy runs, and loses accuracy."""


def _candidates(points: Tensor) -> Tensor:
    """On a grid, a degree near the number of levels would fit any values, and hide its error between them."""
    terms = points.new_tensor(ranked_terms(points.shape[1], min(CANDIDATES_PER_VALUE * len(points), MOST_CANDIDATES)))
    levels = points.new_tensor([len(column.unique()) for column in points.T])
    return terms[(terms <= levels / 2).all(1)]


@dataclass(frozen=True, eq=False)
class SparsePolynomial(AddedTrend, saved_as="polynomial"):
    degrees: Tensor
    """The `d` degrees of each term in turn."""
    box: Tensor
    """The `d` lower ends and then the upper ends, over which its Legendre polynomials are orthogonal."""
    cost: Tensor
    """Of choosing those terms, as `cost_of_choosing` gives it."""
    unexplained: Tensor
    """The share of the variance that the polynomial alone is expected to leave."""

    is_essential = True

    @classmethod
    def start(cls, problem: Problem, member: Member) -> Part | None:
        rows = problem.data.fitted_observations
        box = problem.data.scales.box
        rows = rows[rows.kind == 0]
        if not (cls.is_allowed(problem) and len(rows) >= LEAST_VALUES and box.shape[1] <= MOST_INPUTS):
            return None
        rows = rows[torch.from_numpy(np.random.default_rng(0).permutation(len(rows)) < MOST_VALUES).to(box.device)]
        points = problem.levels.categories.one_hot(rows.points)
        box = torch.cat([box, box.new_tensor([[0.0], [1.0]]).expand(2, points.shape[1] - box.shape[1])], 1)
        candidates = _candidates(points)
        basis = legendre_products(points, (), box, candidates.long())
        values = member.latent(problem.data, rows)
        if len(candidates) < 2 or not 0 < values.var() < math.inf:
            return None
        most = min(int(TERMS_PER_VALUE * len(rows)), MOST_TERMS, len(candidates))
        with one_blas_thread():
            found = select(basis.cpu().numpy(), (values / values.std()).cpu().numpy(), most)
        return cls(candidates[found.ranks].flatten(), box.flatten(), *box.new_tensor([[found.cost], [found.error]]))

    @property
    def _terms(self) -> Tensor:
        return self.degrees.view(-1, len(self.box) // 2).long()

    @property
    def choices(self) -> float:
        return self.cost.item() + CHOICES_PER_TERM * len(self._terms)

    def batch_key(self, data: object) -> Hashable:
        """A batch has one polynomial."""
        return *self.degrees.tolist(), *self.box.tolist()

    def stacked(self, parts: Sequence[Part]) -> Self:
        return self

    def added_to(self, trend: Trend) -> Trend:
        return PolynomialTrend(trend.known, 2, self.box.view(2, -1), categories=trend.categories, terms=self._terms)

    def describe(self, problem: Problem) -> str:
        return f"polynomial trend of {len(self._terms)} terms"
