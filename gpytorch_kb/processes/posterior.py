"""A process conditioned on observations, one layer at a time.

Each layer is a block row of one Cholesky factor and has its own batch shape. So new observations
cost O(n^2), and a batch of fantasies never copies the training rows.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpytorch_kb.kernels.rows import Rows, Segment, broadcast, join, square, total
from gpytorch_kb.processes.gaussian import LEAST_NUGGET, TrendEstimate, estimate_trend, factorize, times, whiten
from gpytorch_kb.processes.prior import Prior
from gpytorch_kb.processes.process import Moments, Paths, Process
from gpytorch_kb.processes.reduction import Reduction, reduction


class _Update(NamedTuple):
    """Rows after some of the layers, with the trend's coefficients still at their default."""

    prior: Moments
    mean: Any
    variance: Tensor
    basis: Tensor
    whitened: tuple[Tensor, ...]


class Layer(NamedTuple):
    observed: Moments
    values: Any
    noise: Tensor
    earlier: tuple[Tensor, ...]
    root: Tensor
    basis: Tensor
    residual: Any
    """Whitened, like `basis`. None for rows that are only planned."""
    shared: Tensor | None = None
    """The covariance of any errors that the rows share, beyond their `noise`."""
    reduction: Reduction | None = None
    """With one, `root` is of the rows that it leaves, and whatever is whitened has the others after them."""

    def whiten(self, values: Tensor) -> Tensor:
        if self.reduction is None:
            return whiten(self.root, values)
        inside, outside = self.reduction.split(values)
        return torch.cat([whiten(self.root, inside), outside], -1)


def condition(process: Process, rows: Rows, values: Tensor | None, noise: Tensor) -> Posterior:
    """Observe the `... x N` values of the rows, with variances `noise`. Without `values`, only variances change."""
    before = as_posterior(process)
    return before.given(before.at(rows, mean=values is not None), values, noise)


def as_posterior(process: Process) -> Posterior:
    return process if isinstance(process, Posterior) else Posterior(process)


@dataclass(frozen=True)
class Posterior(Process):
    prior: Process
    layers: tuple[Layer, ...] = ()
    nugget: float = LEAST_NUGGET
    trend_precision: float = 0.0
    """Of the prior on each of the trend's coefficients. Zero is the flat prior."""

    @cached_property
    def size(self) -> int:
        """The number of rows observed."""
        return sum(segment.size for layer in self.layers for segment in layer.observed.rows)

    @cached_property
    def trend(self) -> TrendEstimate:
        """While there are fewer rows than coefficients, a flat prior leaves them all at their default."""
        basis, residuals = join([layer.basis for layer in self.layers], -2), [layer.residual for layer in self.layers]
        residual = None if any(part is None for part in residuals) else join(residuals, -1, 1)
        enough = bool(self.trend_precision) or self.size >= basis.shape[-1]
        return estimate_trend(enough * basis, residual, self.trend_precision)

    def at(self, rows: Rows, mean: bool = True) -> Moments:
        return self.updated(self.prior.at(rows, mean))

    def updated(self, moments: Moments) -> Moments:
        """Take the moments of the prior, or of a posterior with only the first layers, through the others."""
        resumed = isinstance(moments.parts, _Update)
        prior, mean, variance, basis, whitened = (
            moments.parts if resumed else (moments, moments.mean, moments.variance, moments.basis, ())
        )
        for layer in self.layers[len(whitened) :]:
            if layer.root.ndim > variance.ndim + 1:  # A batch on the left folds into one matrix product.
                cross = self.prior.covariance(layer.observed, prior).mT
            else:
                cross = self.prior.covariance(prior, layer.observed)
            for own, theirs in zip(whitened, layer.earlier, strict=True):
                cross = cross - (theirs @ own.mT).mT
            whitened += (new := layer.whiten(cross),)
            mean = None if mean is None or layer.residual is None else mean + times(new, layer.residual)
            # The norm is quicker, but has no second derivative at zero.
            explained = square(new).sum(-1) if new.requires_grad else torch.linalg.vector_norm(new, dim=-1).square_()
            variance, basis = variance - explained, basis - new @ layer.basis
        update = _Update(prior, mean, variance, basis, whitened)
        # The nugget is the size of the round-off in a variance.
        variance = torch.add(variance.relu(), prior.prior_variance, alpha=self.nugget)
        if self.layers and basis.shape[-1]:
            mean = None if mean is None else mean + times(basis, self.trend.coefficients)
            variance = variance + total(basis @ self.trend.covariance * basis)
        return Moments(prior.rows, mean, variance, prior.prior_variance, basis[..., :0], update)

    def _given_trend(self, first: _Update, second: _Update) -> Tensor:
        covariance = self.prior.covariance(first.prior, second.prior)
        for left, right in zip(first.whitened, second.whitened, strict=True):
            covariance = covariance - left @ right.mT
        return covariance

    def covariance(self, first: Moments, second: Moments) -> Tensor:
        left, right = first.parts, second.parts
        covariance = self._given_trend(left, right)
        return covariance + left.basis @ self.trend.covariance @ right.basis.mT if self.layers else covariance

    def row_by_row(self, moments: Moments, pairs: list[tuple[int, int]]) -> list[Tensor]:
        """The `... x n` covariances, point by point, of some pairs of segments. The prior must be a `Prior`."""
        rows, prior, update = moments.rows, cast(Prior, self.prior), moments.parts
        found = prior.tiles([(rows[k], rows[j]) for k, j in pairs], prior.scale, diag=True)
        terms = [(-whitened, whitened) for whitened in update.whitened]
        for sides in terms + [(update.basis @ self.trend.covariance, update.basis)] if self.layers else ():
            left, right = (side.split([segment.points.shape[-2] for segment in rows], -2) for side in sides)
            found = [own + (left[k] * right[j]).sum(-1) for own, (k, j) in zip(found, pairs, strict=True)]
        return found

    def magnitude(self, moments: Moments) -> Tensor:
        return self.prior.magnitude(moments.parts.prior)

    def given(self, moments: Moments, values: Tensor | None, noise: Tensor, shared: Tensor | None = None) -> Posterior:
        """`condition`, for a caller that already has the rows' moments."""
        update: _Update = moments.parts
        covariance = self._given_trend(update, update)
        covariance = covariance if shared is None else covariance + shared
        covariance = covariance.expand(*broadcast(covariance.shape[:-2], noise.shape[:-1]), -1, -1)
        root, nugget = factorize(covariance, self.magnitude(moments), noise, self.nugget)
        basis = torch.linalg.solve_triangular(root, update.basis, upper=False)
        residual = None if values is None else whiten(root, (values - update.mean)[..., None, :])[..., 0, :]
        layer = Layer(update.prior, values, noise, update.whitened, root, basis, residual, shared)
        return replace(self, layers=(*self.layers, layer), nugget=nugget.max().item())

    def given_reduced(self, moments: Moments, values: Tensor, noise: Tensor, span: Tensor | None) -> Posterior | None:
        """As `given`, for a first layer and a `Prior`, if its slopes can be reduced."""
        prior, update = cast(Prior, self.prior), moments.parts
        if not (found := reduction(prior, moments.rows, span, prior.scale)):
            return None
        covariance = prior.joined(found.rows, found.rows, prior.scale)
        root, nugget = factorize(covariance, covariance.diagonal(dim1=-2, dim2=-1), found.noise(noise), self.nugget)
        layer = Layer(update.prior, values, noise, (), root, update.basis, None, None, found)
        basis, residual = (
            layer.whiten(update.basis.mT).mT,
            layer.whiten((values - update.mean)[..., None, :])[..., 0, :],
        )
        return replace(self, layers=(layer._replace(basis=basis, residual=residual),), nugget=nugget.max().item())

    def merged(self) -> Posterior:
        """The same process in one layer. Its rows must be unbatched, and have values."""
        if len(self.layers) < 2:
            return self
        strips = [torch.cat([*layer.earlier, layer.root], 1) for layer in self.layers]
        root = torch.cat([pad(strip, (0, self.size - strip.shape[1])) for strip in strips])
        rows = [Segment(segment.points, segment.wrt) for layer in self.layers for segment in layer.observed.rows]
        if not any(segment.wrt for segment in rows):
            rows = [Segment(torch.cat([segment.points for segment in rows]))]
        _, values, noise, _, _, basis, residual, shared, _ = zip(*self.layers, strict=True)
        blocks = (own.diag() * 0 if block is None else block for own, block in zip(noise, shared, strict=True))
        errors = torch.block_diag(*blocks) if any(block is not None for block in shared) else None
        values, noise, residual = (torch.cat(part, -1) for part in (values, noise, residual))
        layer = Layer(self.prior.at(rows, mean=False), values, noise, (), root, torch.cat(basis), residual, errors)
        return replace(self, layers=(layer,))

    def paths(self, shape: torch.Size) -> Paths:
        """Matheron's rule: a draw from the prior, corrected by kriging what it leaves of the data."""
        draw, layers = self.prior.paths(shape), list[Layer]()
        for layer in self.layers:
            gaps = self.values_in(layer) - draw(layer.observed.rows)
            noise = layer.noise + self.nugget * layer.observed.prior_variance
            noise[..., layer.reduction.first if layer.reduction else noise.shape[-1] :] = 0
            gaps = gaps + noise.sqrt() * torch.randn_like(gaps)
            if layer.shared is not None:
                root = torch.linalg.cholesky(layer.shared + torch.diag(1e-300 + 1e-12 * layer.shared.diagonal()))
                gaps = gaps + torch.randn_like(gaps) @ root.T
            for cross, before in zip(layer.earlier, layers, strict=True):
                gaps = gaps - times(cross, before.residual)
            layers.append(layer._replace(residual=layer.whiten(gaps[..., None, :])[..., 0, :]))
        corrected = replace(self, layers=tuple(layers))
        return lambda rows: corrected.updated(self.prior.at(rows, mean=False)._replace(mean=draw(rows))).mean

    def values_in(self, layer: Layer) -> Tensor:
        """A posterior of one layer need not keep them."""
        return (
            self.prior.at(layer.observed.rows).mean + layer.residual @ layer.root.mT
            if layer.values is None
            else layer.values
        )

    def squares(self) -> tuple[Tensor, Tensor]:
        """The whitened residuals' sum of squares, once the trend is estimated, and its degrees of freedom."""
        (layer,), trend = self.merged().layers, self.trend
        return (layer.residual - times(layer.basis, trend.coefficients)).square().sum(-1), self.size - trend.rank

    def precision(self) -> tuple[Tensor, Tensor]:
        """The rows' `... x N` weights in the mean, and their `... x N x N` precision, with the trend unknown."""
        (layer,), trend = self.merged().layers, self.trend
        root, own = layer.root, layer.basis[..., : layer.root.shape[-1], :]  # Any further rows are independent.
        residual = whole = layer.residual[..., : root.shape[-1]] - times(own, trend.coefficients)
        residual = residual.reshape(-1, len(root)) if root.ndim == 2 else residual[..., None, :]
        weights = torch.linalg.solve_triangular(root, residual, upper=False, left=False)
        basis = torch.linalg.solve_triangular(root.mT, own, upper=True)
        return weights.reshape(whole.shape), torch.cholesky_inverse(root) - basis @ trend.covariance @ basis.mT

    def left_out(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's value less its prediction from the other groups' rows, and the variance of that, noise included.

        `groups` has a whole number for each row. A row that alone identifies the trend gets NaN.
        """
        merged = self.merged()
        (layer,), (weights, precision) = merged.layers, merged.precision()
        others, groups = (0, len(groups) - len(precision)), groups[: len(precision)]
        identifies = precision.diagonal() * torch.linalg.vector_norm(layer.root, dim=1).square() < 1e-9
        errors, variances, order = torch.empty_like(weights), torch.empty_like(precision[0]), groups.argsort()
        sizes = groups.bincount()[groups[order]]
        for size in sizes.unique().tolist():
            rows = order[sizes == size].view(-1, size)
            covariance = torch.linalg.inv_ex(precision[rows[:, :, None], rows[:, None, :]]).inverse
            errors[..., rows], variances[rows] = (
                times(covariance, weights[..., rows]),
                covariance.diagonal(dim1=1, dim2=2),
            )
        return pad(errors.masked_fill(identifies, torch.nan), others), pad(
            variances.masked_fill(identifies, torch.nan), others
        )
