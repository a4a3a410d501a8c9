"""A process conditioned on observations, one layer at a time.

Each layer is a block row of one Cholesky factor and has its own batch shape. So new observations
cost O(n^2), and a batch of fantasies never copies the training rows.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpytorch_kb.kernels.rows import Rows, Segment, broadcast, join, matmul, square, total
from gpytorch_kb.lazy import lazy
from gpytorch_kb.processes.gaussian import (
    LEAST_NUGGET,
    TrendEstimate,
    estimate_trend,
    factorize,
    times,
    unwhiten,
    whiten,
)
from gpytorch_kb.processes.prior import Prior, PriorMoments
from gpytorch_kb.processes.process import Moments, Paths, Process
from gpytorch_kb.processes.reduction import Reduction, reduction


class Layer(NamedTuple):
    observed: Moments
    """The prior at the layer's rows."""
    noise: Tensor
    earlier: tuple[Tensor, ...]
    """The whitened covariance of its rows with those of each earlier layer."""
    root: Tensor
    basis: Tensor
    residual: Tensor | None
    """Whitened, like `basis`. None for rows that are only planned."""
    shared: Tensor | None = None
    """The covariance of any errors that the rows share, beyond their `noise`."""
    reduction: Reduction | None = None
    """With one, `root` is of the rows that it leaves, and whatever is whitened has the others after them."""

    @property
    def size(self) -> int:
        return sum(segment.size for segment in self.observed.rows)

    def whiten(self, values: Tensor) -> Tensor:
        """Each of `... x m x N` rows of values, times the inverse of the root."""
        if self.reduction is None:
            return whiten(self.root, values)
        inside, outside = self.reduction.split(values)
        return torch.cat([whiten(self.root, inside), outside], -1)

    def whiten_vector(self, values: Tensor) -> Tensor:
        return self.whiten(values[..., None, :])[..., 0, :]

    def unwhiten(self, whitened: Tensor) -> Tensor:
        """The transpose of `whiten_vector`."""
        if self.reduction is None:
            return unwhiten(self.root, whitened[..., None, :])[..., 0, :]
        transposed = torch.func.vjp(self.whiten_vector, whitened.new_zeros(*whitened.shape[:-1], self.size))[1]
        return transposed(whitened)[0]


class PosteriorMoments(Moments):
    """`before` is the same rows under only the first layers, whose work is not repeated."""

    def __init__(self, process: Posterior, prior: Moments, before: PosteriorMoments | None = None) -> None:
        self.process = process
        self.prior = prior
        self.before = before
        self.rows = prior.rows

    def _cross(self, layer: Layer) -> Tensor:
        if self.before and layer.root.ndim > self.prior.variance.ndim + 1:
            return layer.observed.covariance(self.prior).mT  # A batch on the left folds into one matrix product.
        return self.prior.covariance(layer.observed)

    @lazy
    def crosses(self) -> list[Tensor]:
        """The prior covariance with each layer's rows."""
        done = self.before.crosses if self.before else []
        return done + [self._cross(layer) for layer in self.process.layers[len(done) :]]

    @lazy
    def whitened(self) -> tuple[Tensor, ...]:
        found = self.before.whitened if self.before else ()
        for layer, cross in zip(self.process.layers[len(found) :], self.crosses[len(found) :], strict=True):
            for own, theirs in zip(found, layer.earlier, strict=True):
                cross = cross - (theirs @ own.mT).mT
            found += (layer.whiten(cross),)
        return found

    @lazy
    def given_trend(self) -> tuple[Tensor, Tensor]:
        """The variance if the trend's coefficients were known, and the effect that they still have."""
        done = len(self.before.whitened) if self.before else 0
        variance, basis = self.before.given_trend if self.before else (self.prior.variance, self.prior.basis)
        for layer, whitened in zip(self.process.layers[done:], self.whitened[done:], strict=True):
            variance = variance - _squared_norms(whitened)
            if basis.shape[-1]:
                basis = basis - matmul(whitened, layer.basis)
        return variance, basis

    @lazy
    def correction(self) -> Tensor | float:
        """What the observations add to the prior mean. It costs O(n) a row."""
        terms = [times(cross, weights) for cross, weights in zip(self.crosses, self.process.weights, strict=True)]
        if self.process.trend is not None:
            terms.append(times(self.prior.basis, self.process.trend.coefficients))
        return sum(terms[1:], terms[0]) if terms else 0.0

    @lazy
    def mean(self) -> Tensor:
        return self.prior.mean + self.correction

    @lazy
    def variance(self) -> Tensor:
        variance, basis = self.given_trend
        variance = variance.relu() + self.process.nugget * self.prior_variance  # That is the size of its round-off.
        if self.process.trend is None:
            return variance
        return variance + total(matmul(basis, self.process.trend.covariance) * basis)

    @lazy
    def prior_variance(self) -> Tensor:
        return self.prior.prior_variance

    @lazy
    def magnitude(self) -> Tensor:
        return self.prior.magnitude

    def covariance_given_trend(self, other: PosteriorMoments) -> Tensor:
        covariance = self.prior.covariance(other.prior)
        for left, right in zip(self.whitened, other.whitened, strict=True):
            covariance = covariance - matmul(left, right.mT)
        return covariance

    def covariance(self, other: PosteriorMoments) -> Tensor:
        covariance = self.covariance_given_trend(other)
        trend = self.process.trend
        if trend is None:
            return covariance
        return covariance + matmul(matmul(self.given_trend[1], trend.covariance), other.given_trend[1].mT)

    def point_by_point(self, pairs: list[tuple[int, int]]) -> list[Tensor]:
        """The `... x n` covariances of some pairs of segments at the same points. The prior must be a `Prior`."""
        found = cast(PriorMoments, self.prior).point_by_point(pairs)
        products = [(-whitened, whitened) for whitened in self.whitened]
        if self.process.trend is not None:
            basis = self.given_trend[1]
            products.append((matmul(basis, self.process.trend.covariance), basis))
        sizes = [segment.size for segment in self.rows]
        for sides in products:
            left, right = (side.split(sizes, -2) for side in sides)
            found = [own + (left[k] * right[j]).sum(-1) for own, (k, j) in zip(found, pairs, strict=True)]
        return found


def _squared_norms(rows: Tensor) -> Tensor:
    if rows.requires_grad:  # The norm is quicker, but has no second derivative at zero.
        return square(rows).sum(-1)
    return torch.linalg.vector_norm(rows, dim=-1).square_()


def condition(process: Process, rows: Rows, values: Tensor | None, noise: Tensor) -> Posterior:
    """Observe the `... x N` values of the rows, with variances `noise`. Without `values`, only variances change."""
    before = as_posterior(process)
    return before.given(before.at(rows), values, noise)


def as_posterior(process: Process) -> Posterior:
    return process if type(process) is Posterior else Posterior(process)  # A subclass has its own trend.


@dataclass(frozen=True)
class Posterior(Process):
    prior: Process
    layers: tuple[Layer, ...] = ()
    nugget: Tensor | float = LEAST_NUGGET
    """The share of each row's prior variance that keeps the factorisation sound. For a batch it is `... x 1`."""
    trend_precision: Tensor | None = None
    """Of the prior on each of the trend's coefficients. None is the flat prior."""

    @lazy
    def size(self) -> int:
        """The number of rows observed."""
        return sum(layer.size for layer in self.layers)

    @lazy
    def trend(self) -> TrendEstimate | None:
        """While there are fewer rows than coefficients, a flat prior leaves them all at their default."""
        if not self.layers or not self.layers[0].basis.shape[-1]:
            return None
        basis = join([layer.basis for layer in self.layers], -2)
        residuals = [layer.residual for layer in self.layers if layer.residual is not None]
        residual = join(residuals, -1, 1) if len(residuals) == len(self.layers) else None
        enough = self.trend_precision is not None or self.size >= basis.shape[-1]
        return estimate_trend(enough * basis, residual, self.trend_precision)

    @property
    def degrees_of_freedom(self) -> Tensor:
        """The rows, less the trend's coefficients that they identify."""
        return self.size - (self.layers[0].root.new_zeros(()) if self.trend is None else self.trend.rank)

    def _detrended(self) -> list[Tensor]:
        """Each layer's whitened residuals, once the trend is estimated."""
        residuals = [cast(Tensor, layer.residual) for layer in self.layers]
        if self.trend is None:
            return residuals
        pairs = zip(residuals, self.layers, strict=True)
        return [residual - times(layer.basis, self.trend.coefficients) for residual, layer in pairs]

    @lazy
    def weights(self) -> list[Tensor]:
        """Each layer's part of K^-1 (y - trend), by back-substitution."""
        residuals = self._detrended()
        weights = list[Tensor]()
        for layer in reversed(self.layers):
            own = layer.unwhiten(residuals.pop())
            residuals = [r - times(cross.mT, own) for r, cross in zip(residuals, layer.earlier, strict=True)]
            weights.insert(0, own)
        return weights

    def squares(self) -> Tensor:
        """The whitened residuals' sum of squares, once the trend is estimated."""
        return join(self._detrended(), -1, 1).square().sum(-1)

    def at(self, rows: Rows) -> PosteriorMoments:
        return PosteriorMoments(self, self.prior.at(rows))

    def updated(self, moments: PosteriorMoments) -> PosteriorMoments:
        """Take the moments of a posterior that has only the first layers through the others."""
        return PosteriorMoments(self, moments.prior, moments)

    def _with(self, layer: Layer, gaps: Tensor | None, nugget: Tensor) -> Posterior:
        """With one more layer, whose values lie `gaps` from the prior mean."""
        if gaps is not None:
            for cross, before in zip(layer.earlier, self.layers, strict=True):
                gaps = gaps - times(cross, cast(Tensor, before.residual))
            layer = layer._replace(residual=layer.whiten_vector(gaps))
        return replace(self, layers=(*self.layers, layer), nugget=nugget)

    def given(
        self, moments: PosteriorMoments, values: Tensor | None, noise: Tensor, shared: Tensor | None = None
    ) -> Posterior:
        """`condition`, for a caller that already has the rows' moments."""
        covariance = moments.covariance_given_trend(moments)
        covariance = covariance if shared is None else covariance + shared
        covariance = covariance.expand(*broadcast(covariance.shape[:-2], noise.shape[:-1]), -1, -1)
        root, nugget = factorize(covariance, moments.magnitude, noise, self.nugget)
        basis = torch.linalg.solve_triangular(root, moments.given_trend[1], upper=False)
        layer = Layer(self._unevaluated(moments.prior), noise, moments.whitened, root, basis, None, shared)
        return self._with(layer, None if values is None else values - moments.prior.mean, nugget)

    def _unevaluated(self, observed: Moments) -> Moments:
        """A layer keeps its rows, but not the means and boundary values there, which for a field are large."""
        return observed.bare() if isinstance(observed, PriorMoments) else observed

    def given_reduced(self, rows: Rows, values: Tensor, noise: Tensor, span: Tensor | None) -> Posterior | None:
        """As `condition`, for a first layer and a `Prior`, if its slopes can be reduced."""
        prior = cast(Prior, self.prior)
        moments = prior.at(rows)
        if not (found := reduction(prior, moments.rows, span, prior.scale)):
            return None
        covariance = prior.joined(found.rows, found.rows, prior.scale)
        root, nugget = factorize(covariance, covariance.diagonal(dim1=-2, dim2=-1), found.noise(noise), self.nugget)
        layer = Layer(moments.bare(), noise, (), root, moments.basis, None, None, found)
        return self._with(layer._replace(basis=layer.whiten(moments.basis.mT).mT), values - moments.mean, nugget)

    def under(self, prior: Process) -> Posterior:
        """The same observations of a prior that has the same mean, but another covariance. No slopes may be reduced."""
        found = replace(self, prior=prior, layers=())
        for layer in self.merged().layers:
            moments = found.at(layer.observed.rows)
            values = moments.prior.mean + times(layer.root, cast(Tensor, layer.residual))
            found = found.given(moments, values, layer.noise, layer.shared)
        return found

    def merged(self) -> Posterior:
        """The same process in one layer. Its points must be unbatched, and have values."""
        if len(self.layers) < 2:
            return self
        strips = [join([*layer.earlier, layer.root], -1) for layer in self.layers]
        root = join([pad(strip, (0, self.size - strip.shape[-1])) for strip in strips], -2)
        rows = [Segment(segment.points, segment.wrt) for layer in self.layers for segment in layer.observed.rows]
        if not any(segment.wrt for segment in rows):
            rows = [Segment(torch.cat([segment.points for segment in rows]))]
        noise = join([layer.noise for layer in self.layers], -1, 1)
        basis = join([layer.basis for layer in self.layers], -2)
        residual = join([cast(Tensor, layer.residual) for layer in self.layers], -1, 1)
        shared, *later = (layer.shared for layer in self.layers)
        assert all(errors is None for errors in later), "Rows that share errors come first."
        shared = None if shared is None else pad(shared, (0, self.size - shared.shape[-1]) * 2)
        return replace(self, layers=(Layer(self.prior.at(rows), noise, (), root, basis, residual, shared),))

    def _drawn_noise(self, layer: Layer, like: Tensor) -> Tensor:
        variance = layer.noise + self.nugget * layer.observed.prior_variance
        if layer.reduction:  # Its slopes are exact.
            variance = pad(variance[..., : layer.reduction.first], (0, layer.size - layer.reduction.first))
        noise = variance.sqrt() * torch.randn_like(like)
        if layer.shared is None:
            return noise
        jitter = 1e-300 + 1e-12 * layer.shared.diagonal(dim1=-2, dim2=-1)
        return noise + times(torch.linalg.cholesky(layer.shared + jitter.diag_embed()), torch.randn_like(like))

    def deviations(self, shape: torch.Size) -> Paths:
        """Matheron's rule: a draw from the prior, less what kriging makes of that draw's own observations."""
        draw = self.prior.deviations(shape)
        kriging = replace(self, layers=())
        for layer in self.layers:
            drawn = draw(layer.observed.rows)
            kriging = kriging._with(layer, drawn + self._drawn_noise(layer, drawn), torch.as_tensor(self.nugget))
        kept = 1 + self.nugget**0.5  # The variance includes that share of the prior's, and so must the paths.
        return lambda rows: kept * draw(rows) - kriging.at(rows).correction

    def left_out(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's value less its prediction from the other groups' rows, and the variance of that, noise included.

        `groups` has a whole number for each row. A row that alone identifies the trend gets NaN. The slopes that a
        reduction mixes get zeros.
        """
        merged = self.merged()
        (layer,) = merged.layers
        size = merged.layers[0].root.shape[-1]
        (residual,) = merged._detrended()
        weights = unwhiten(layer.root, residual[..., None, :size])[..., 0, :]
        precision = torch.cholesky_inverse(layer.root)
        if merged.trend is not None:  # It is estimated without the group, too.
            basis = unwhiten(layer.root, layer.basis[..., :size, :].mT)
            precision = precision - basis.mT @ merged.trend.covariance @ basis
        diagonal = precision.diagonal(dim1=-2, dim2=-1)
        identifies = diagonal * _squared_norms(layer.root) < 1e-9
        errors = weights / diagonal
        variances = 1 / diagonal
        order = groups[:size].argsort()
        counts = groups[:size].bincount()[groups[order]]
        for count in counts[counts > 1].unique().tolist():
            rows = order[counts == count].view(-1, count)
            covariance = torch.linalg.inv_ex(precision[..., rows[:, :, None], rows[:, None, :]]).inverse
            errors[..., rows] = times(covariance, weights[..., rows])
            variances[..., rows] = covariance.diagonal(dim1=-2, dim2=-1)
        errors, variances = (part.masked_fill(identifies, torch.nan) for part in (errors, variances))
        return pad(errors, (0, len(groups) - size)), pad(variances, (0, len(groups) - size))


@dataclass(frozen=True)
class UncertainTrend(Posterior):
    """A prior whose trend's coefficients are drawn about zero, with the `... x q x q` covariance `spread spread^T`."""

    spread: Tensor | None = None

    @lazy
    def trend(self) -> TrendEstimate | None:
        if self.spread is None:
            return None
        zero = self.spread.new_zeros(())
        return TrendEstimate(zero.expand(self.spread.shape[-1]), self.spread @ self.spread.mT, zero, zero)

    def deviations(self, shape: torch.Size) -> Paths:
        draw = self.prior.deviations(shape)
        if self.spread is None:
            return draw
        coefficients = times(self.spread, torch.randn(*shape, self.spread.shape[-1]).to(self.spread))
        return lambda rows: draw(rows) + times(self.prior.at(rows).basis, coefficients)
