"""Choose the few terms of a polynomial that explain some values, by orthogonal least squares."""

import heapq
from collections import Counter
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from gpytorch_kb import tuning

MOST_DEGREE = 14
HYPERBOLIC_POWER = 0.6
"""Terms are ranked by this norm of their degrees. Below 1, a high degree in one input comes before interactions."""
LEAST_NEW_SHARE = 1e-8
"""A term is dependent on those chosen if they leave less than this share of its sum of squares."""
REWEIGHTINGS = 8
LEAST_ERROR = 1e-20
"""Below this is round-off, which further terms must not chase."""


@cache
def ranked_terms(dim: int, count: int) -> np.ndarray:
    """The degrees of the simplest terms, with one row for each. The constant is first."""
    waiting: list[tuple[float, tuple[int, ...]]] = [(0.0, ())]
    terms: list[np.ndarray] = []
    while waiting and len(terms) < count:
        _, columns = heapq.heappop(waiting)
        terms.append(np.bincount(columns, minlength=dim))
        for column in range(max(columns, default=0), dim if len(columns) < MOST_DEGREE else 0):
            longer = (*columns, column)
            heapq.heappush(waiting, (sum(degree**HYPERBOLIC_POWER for degree in Counter(longer).values()), longer))
    return np.array(terms)


def cost_of_choosing(ranks: np.ndarray) -> np.ndarray:
    """For the first few of these terms, the logarithm of about how many sets of that size are as simple."""
    return np.cumsum(np.log1p(ranks)) - gammaln(2 + np.arange(len(ranks)))


class Selection(NamedTuple):
    error: float
    """Its squared leave-one-out error, raised by what choosing among so many could have gained by chance."""
    ranks: np.ndarray

    @property
    def cost(self) -> float:
        return float(cost_of_choosing(self.ranks)[-1])


def _best_leading(basis: np.ndarray, values: np.ndarray, ranks: np.ndarray) -> Selection:
    """The best number of these terms, taken in order."""
    Q = np.linalg.qr(basis[:, ranks])[0]
    residuals = values[:, None] - np.cumsum(Q * (values @ Q), 1)
    leverages = np.cumsum(Q**2, 1)
    errors = np.mean((residuals / (1 - leverages).clip(1e-12)) ** 2, 0) + LEAST_ERROR
    spare_rows = len(values) - 1 - np.arange(len(ranks))
    errors = errors * np.exp(tuning.OPTIMISM * cost_of_choosing(ranks) / spare_rows)
    return Selection(errors.min(), ranks[: 1 + errors.argmin()])


def _greedy_order(basis: np.ndarray, values: np.ndarray, most: int) -> np.ndarray:
    """Each step takes the term that most raises the likelihood, less the cost of naming it."""
    sizes = np.square(basis).sum(0)
    costs = np.log1p(np.arange(basis.shape[1]))
    left = sizes.copy()
    residual = values
    Q = basis[:, :0]
    ranks = [0]
    while True:
        new = basis[:, ranks[-1]] - Q @ (basis[:, ranks[-1]] @ Q)
        new = new / np.linalg.norm(new)
        Q = np.column_stack([Q, new])
        residual = residual - new * (residual @ new)
        left -= (new @ basis) ** 2
        is_new = left > LEAST_NEW_SHARE * sizes
        squares = residual @ residual
        if len(ranks) == most or not is_new.any() or squares <= LEAST_ERROR * len(values):
            return np.array(ranks)
        explained = (residual @ basis) ** 2 / (squares * np.where(is_new, left, np.inf))
        gains = -0.5 * (len(values) - len(ranks)) * np.log((1 - explained).clip(LEAST_ERROR)) - costs
        ranks.append(int(np.where(is_new, gains, -np.inf).argmax()))


def _reweighted_order(basis: np.ndarray, values: np.ndarray, most: int) -> np.ndarray:
    """By size in the interpolant of least weighted L1 norm. This finds many equal terms, where greed goes astray."""
    centred = (basis - basis.mean(0))[:, 1:]
    scales = np.arange(2, basis.shape[1] + 1) ** -0.5
    sizes = scales
    for _ in range(REWEIGHTINGS):
        weighted = centred * (scales * sizes)
        gram = weighted @ centred.T
        gram += LEAST_NEW_SHARE * gram.diagonal().mean() * np.eye(len(gram))
        sizes = np.abs(np.linalg.solve(gram, values - values.mean()) @ weighted)
    return np.array([0, *(1 + np.argsort(-sizes)[: most - 1])])


def _by_importance(basis: np.ndarray, values: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """By what each term adds to all the others, which moves an early mistake to the end. The constant stays first."""
    Q, R = np.linalg.qr(basis[:, ranks])
    inverse = np.linalg.pinv(R)
    added = (inverse @ (values @ Q)) ** 2 / (np.square(inverse).sum(1) + 1e-300)
    return ranks[[0, *(1 + np.argsort(-added[1:]))]]


def select(basis: np.ndarray, values: np.ndarray, most: int) -> Selection:
    """At most `most` of the columns of the `n x P` basis of `ranked_terms`, for values that have a variance of 1."""
    found = [_best_leading(basis, values, np.arange(most))]
    for order in _greedy_order(basis, values, most), _reweighted_order(basis, values, most):
        found.append(_best_leading(basis, values, order))
        found.append(_best_leading(basis, values, _by_importance(basis, values, order)))
    return min(found, key=lambda selection: selection.error)
