"""A regression for the logarithm of a variance, with a ridge penalty for each block of terms.

The coefficients come from Fisher scoring, and the penalties from MacKay's updates of the evidence.
"""

from typing import NamedTuple

import torch
from torch import Tensor

STEPS, LONGEST_STEP = 25, 1.5
"""A step is shortened until no log variance moves by more than that."""
PRIOR_WORTH = 1.0
"""How many well determined coefficients a block's usual variance counts for."""
MOST_DISPERSION = 10.0
LEVEL_VARIANCE = 4.0
"""The prior variance of the constant, about its start. Errors alone may not show whether there is any noise."""


class NoiseEvidence(NamedTuple):
    """What each of `n` sites says about the noise there."""

    points: Tensor
    repeats: Tensor
    """Its runs, less one."""
    scatter: Tensor
    """Their sum of squares about their mean."""
    squared_error: Tensor
    """Of that mean, as the other sites predict it."""
    doubt: Tensor
    """The variance of that prediction. Where it is infinite, only the scatter counts."""

    def _shares_and_squares(self, variance: Tensor) -> tuple[Tensor, Tensor]:
        """The noise's share of each error's variance, and the squared errors over that variance."""
        of_mean = variance / (1 + self.repeats)
        return of_mean / (of_mean + self.doubt), self.squared_error / (of_mean + self.doubt)

    def log_likelihood(self, logs: Tensor) -> Tensor:
        between = (logs.exp() / (1 + self.repeats) + self.doubt).log().nan_to_num(0.0, 0.0)
        within = self.repeats * logs + self.scatter / logs.exp()
        return -0.5 * (within + between + self._shares_and_squares(logs.exp())[1]).sum()

    def score_and_information(self, logs: Tensor) -> tuple[Tensor, Tensor]:
        shares, squares = self._shares_and_squares(logs.exp())
        score = self.scatter / logs.exp() - self.repeats + shares * (squares - 1)
        return score / 2, (self.repeats + shares.square()) / 2

    def pooled_variance(self) -> Tensor:
        """A start: from the scatter if there is any, or else from the errors."""
        return self.scatter.sum() / self.repeats.sum() if self.scatter.any() else self.squared_error.mean()


class Regression(NamedTuple):
    coefficients: Tensor
    covariance: Tensor
    dispersion: Tensor
    """How much more the sites' variances scatter than those of normal noise would."""
    complexity: Tensor
    """What the log evidence is below the log-likelihood."""

    def log_mean_variance(self, terms: Tensor) -> Tensor:
        """A variance that is uncertain is larger on average. The constant's doubt is the same everywhere."""
        doubt = ((terms[:, :-1] @ self.covariance[:-1, :-1]) * terms[:, :-1]).sum(1)
        return terms @ self.coefficients + doubt / 2


def regression(evidence: NoiseEvidence, terms: Tensor, blocks: Tensor, usual: Tensor) -> Regression:
    """Fit `n x p` terms, of which the last is the constant.

    Args:
        evidence: Of the `n` sites.
        terms: Those before the constant should be centred.
        blocks: A whole number for each of those.
        usual: The variance of each one's coefficient, before the evidence adjusts it for its whole block.
    """
    coefficients = torch.zeros_like(terms[0])
    factors = torch.ones_like(usual)
    dispersion = terms.new_ones(())
    coefficients[-1] = start = evidence.pooled_variance().log()
    centre = torch.zeros_like(coefficients).index_fill(0, blocks.new_tensor([len(usual)]), start)

    def by_block(values: Tensor) -> Tensor:
        return torch.zeros_like(values).index_add(0, blocks, values)[blocks]

    for _ in range(STEPS):
        prior = torch.cat([factors * usual, usual.new_tensor([LEVEL_VARIANCE])])
        score, information = evidence.score_and_information(terms @ coefficients)
        root = torch.linalg.cholesky(terms.T @ (information[:, None] * terms) / dispersion + prior.reciprocal().diag())
        covariance = torch.cholesky_inverse(root)
        step = covariance @ (terms.T @ score / dispersion - (coefficients - centre) / prior)
        coefficients = coefficients + step / ((terms @ step).abs().max() / LONGEST_STEP).clamp_min(1)
        determined = 1 - covariance.diagonal() / prior
        squares = by_block(coefficients[:-1].square() / usual)
        factors = (squares + PRIOR_WORTH) / (by_block(determined[:-1]) + PRIOR_WORTH)
        dispersion = _dispersion(score, information, evidence.repeats, determined.sum())
    penalty = ((coefficients - centre).square() / prior + prior.log()).sum() / 2
    return Regression(coefficients, covariance, dispersion, penalty + root.diagonal().log().sum())


def _dispersion(score: Tensor, information: Tensor, repeats: Tensor, determined: Tensor) -> Tensor:
    """Pearson's estimate, from the sites that have replicates. Heavy tails would pass for structure without it."""
    has_repeats = repeats > 0
    squares = (score.square() / information)[has_repeats].sum()
    return (squares / (has_repeats.sum() - determined).clamp_min(has_repeats.sum() / 2 + 1)).clamp(1, MOST_DISPERSION)
