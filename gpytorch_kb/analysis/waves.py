"""One wave of a history match: how implausible one emulator finds some parameters."""

import math
from typing import Any

import torch
from torch import Tensor

from gpytorch_kb.analysis.measurements import CORRELATED_POINTS, Comparison, Gaps, Measurements
from gpytorch_kb.declared import in_terms_of
from gpytorch_kb.design.space import Space
from gpytorch_kb.inputs import Names
from gpytorch_kb.lazy import lazy

CAUTION = 2.5
"""An input is ruled out only if it would be with the emulator's mean this many standard deviations nearer."""
JOINT_CAUTION, UNEXPLAINED_SHARE = 2.0, 0.15
"""The joint test widens the emulator's variances by the first, and doubts its correlations by the second."""


def _without_worst(gaps: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The `m x k` gaps and their covariances, each without the output that adds most to its Mahalanobis distance."""
    precision = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
    added = (precision @ gaps[..., None])[..., 0].square() / precision.diagonal(dim1=1, dim2=2)
    kept = added.argsort(1)[:, :-1]
    return gaps.gather(1, kept), covariance.take_along_dim(kept[:, :, None], 1).take_along_dim(kept[:, None, :], 2)


def _error_bound(comparison: Comparison) -> Tensor:
    """A cautious covariance for the emulator's standardised errors. Any correlation is below k times the identity."""
    identity = torch.ones_like(comparison.observed).diag()
    loadings = comparison.loadings(Space.of(comparison.found).filling(CORRELATED_POINTS, seed=0), len(identity))
    if loadings is None:
        return len(identity) * identity
    return JOINT_CAUTION * (loadings @ loadings.T).fill_diagonal_(1.0).lerp(identity, UNEXPLAINED_SHARE)


class Wave:
    """It takes `N x p` parameters in the `space` and the order of the `first` wave, which by default is itself."""

    def __init__(
        self, model: Any, measurements: Measurements, cutoff: float, nth: int, has_noise: bool, first: "Wave | None"
    ) -> None:
        self.model = model
        comparison = Comparison(measurements, model)
        self.comparison = comparison
        self.cutoff = cutoff
        self.nth = nth
        self.has_noise = has_noise
        self.first = first or self
        if (count := len(comparison.observed)) < nth:
            raise ValueError(
                f"nth={nth} forgives {nth - 1} of a wave's outputs, but only {count} of this model's were observed, "
                "so it could rule out nothing. Give the wave more outputs, as in a ModelListGP."
            )
        found = comparison.found
        columns = comparison.parameters
        self.space = Space(found.bounds[:, columns], found.levels.on(columns))
        self.names: Names = found.names and tuple(found.names[column] for column in columns)
        has_other_names = self.names and self.first.names and sorted(self.names) != sorted(self.first.names)
        if len(columns) != len(self.first.space.width) or has_other_names:
            raise ValueError(
                f"This model's inputs are not the first wave's: {self.first.names or len(self.first.space.width)}."
            )
        self.is_joint = comparison.covariance is not None and count > nth

    @lazy
    def error_bound(self) -> Tensor:
        return _error_bound(self.comparison)

    def knows(self, parameters: Tensor) -> Tensor:
        """`N` flags. A later wave's runs may lack a category, and it then has nothing to say about that."""
        is_known = parameters.new_ones(len(parameters), dtype=torch.bool)
        for column, choice in self.first.space.levels.categories.items():
            place = self.names.index(self.first.names[column]) if self.names and self.first.names else column
            labels = self.space.levels.get(place, choice).labels
            flags = is_known.new_tensor([label in labels for label in choice.labels])
            is_known &= flags[choice.places(parameters[:, column])]
        return is_known

    def points(self, parameters: Tensor) -> Tensor:
        """`N x d`, in its own model's columns, with the first row of the controls."""
        own = in_terms_of(self.space.levels, self.names, parameters, self.first.space.levels, self.first.names, "X")
        X = self.comparison.controls[:1].repeat(len(own), 1)
        X[:, self.comparison.parameters] = own
        return X

    def gaps(self, parameters: Tensor) -> Gaps:
        gaps = self.comparison.gaps(self.points(parameters))
        return gaps._replace(noise=gaps.noise * self.has_noise)

    def by_output(self, gaps: Gaps) -> Tensor:
        allowed = (self.comparison.variance + gaps.noise).sqrt() + CAUTION / self.cutoff * gaps.stddev
        return gaps.mean.abs() / allowed

    def _joint(self, gaps: Gaps) -> Tensor:
        """The Mahalanobis distance of all but the forgiven outputs, as a normal score by Wilson and Hilferty's rule."""
        assert self.comparison.covariance is not None
        errors = gaps.stddev[:, :, None] * self.error_bound * gaps.stddev[:, None, :]
        noise = (gaps.noise + 1e-10 * self.comparison.variance).diag_embed()
        left = gaps.mean
        total = errors + noise + self.comparison.covariance
        for _ in range(self.nth - 1):
            left, total = _without_worst(left, total)
        root = torch.linalg.cholesky(total)
        count = left.shape[1]
        squares = torch.linalg.solve_triangular(root, left[..., None], upper=False).square().mean((1, 2))
        return (squares ** (1 / 3) - 1 + 2 / (9 * count)) / math.sqrt(2 / (9 * count))

    def __call__(self, parameters: Tensor) -> Tensor:
        found = [parameters.new_empty(0)]
        is_known = self.knows(parameters)
        size = self.comparison.block(len(self.comparison.observed) if self.is_joint else 1)
        for block in parameters[is_known].split(size) if is_known.any() else ():
            gaps = self.gaps(block)
            largest = self.by_output(gaps).topk(self.nth).values[:, -1]
            found.append(largest.maximum(self._joint(gaps)) if self.is_joint else largest)
        return parameters.new_zeros(len(parameters)).masked_scatter(is_known, torch.cat(found))
