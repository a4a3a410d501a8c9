"""A Gaussian process conditioned on observations, one layer at a time.

Each layer is a block row of one Cholesky factor and has its own batch shape. So new observations
cost O(n^2), and a batch of fantasies never copies the training rows.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpytorch_kb.algebra.gaussian import LEAST_NUGGET, factorize, trend_covariance, whiten
from gpytorch_kb.algebra.rows import Rows, Segment, broadcast

VARIANCE_FLOOR = 1e-30
"""Of the prior variance. At exactly zero, BoTorch's square roots give NaN gradients."""


class Prior(Protocol):
    """A process with covariance `scale * covariance` and mean `mean + basis @ coefficients`."""

    scale: Tensor

    def trend(self, rows: Rows, mean: bool) -> tuple[Tensor | None, Tensor]:
        """The `... x m` mean, if it is asked for, and the `... x m x q` basis."""

    def covariance(self, rows1: Rows, rows2: Rows) -> Tensor: ...

    def variance(self, rows: Rows) -> Tensor: ...

    def round_off(self, rows: Rows) -> Tensor | float:
        """What to add to the variances before taking a nugget from them."""


class View(NamedTuple):
    """`m` rows as some layers see them, with the trend's coefficients still at their default."""

    rows: Rows
    mean: Tensor | None
    basis: Tensor
    prior_variance: Tensor
    variance: Tensor
    whitened: tuple[Tensor, ...]


@dataclass(frozen=True)
class Layer:
    rows: Rows
    earlier: tuple[Tensor, ...]
    root: Tensor
    basis: Tensor
    residual: Tensor | None
    noise: Tensor

    @cached_property
    def _whitener(self) -> Tensor:
        return whiten(self.root, torch.eye(len(self.root)).to(self.root))

    def whiten(self, cross: Tensor) -> Tensor:
        """`cross @ root^-T`. For a small factor and many rows, a matrix product is twice as quick as a solve."""
        small = self.root.ndim == 2 and len(self.root) <= 150 and not self.root.requires_grad
        return cross @ self._whitener if small else whiten(self.root, cross)


def _squared_norms(rows: Tensor) -> Tensor:
    # The norm is quicker, but has no second derivative at zero.
    return rows.square().sum(-1) if rows.requires_grad else torch.linalg.vector_norm(rows, dim=-1).square_()


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    return matrix @ vector if vector.ndim == 1 else torch.einsum("...mn,...n->...m", matrix, vector)


@dataclass(frozen=True)
class Posterior:
    prior: Prior
    layers: tuple[Layer, ...] = ()
    nugget: float = LEAST_NUGGET
    trend_precision: float = 0.0
    """Of the prior on each coefficient. Zero is the flat prior."""

    @cached_property
    def trend_covariance(self) -> Tensor:
        """Zero while there are fewer rows than coefficients, which then stay at their default."""
        precisions = [layer.basis.mT @ layer.basis for layer in self.layers]
        prior = self.trend_precision * torch.eye(precisions[0].shape[-1]).to(precisions[0])
        enough = self.trend_precision or sum(layer.root.shape[-1] for layer in self.layers) >= len(prior)
        return trend_covariance(sum(precisions, prior) if enough else prior)[0]

    @cached_property
    def coefficients(self) -> Tensor:
        pulls = [_times(layer.basis.mT, layer.residual) for layer in self.layers if layer.residual is not None]
        return _times(self.trend_covariance, sum(pulls[1:], pulls[0]))

    def view(self, rows: Rows, mean: bool = True) -> View:
        return self.finish(self.begin(rows, mean))

    def begin(self, rows: Rows, mean: bool = True) -> View:
        """The view before any layer."""
        variance = self.prior.variance(rows)
        return View(rows, *self.prior.trend(rows, mean), variance, variance, ())

    def finish(self, view: View) -> View:
        """Take a view from `begin` through every layer."""
        for layer in self.layers:
            view = self.advance(view, self.prior.covariance(view.rows, layer.rows))
        return view

    def advance(self, view: View, cross: Tensor) -> View:
        """Take a view through one more layer, given the prior covariance of its rows with that layer's."""
        layer = self.layers[len(view.whitened)]
        for own, theirs in zip(view.whitened, layer.earlier, strict=True):
            cross = cross - (theirs @ own.mT).mT
        whitened = layer.whiten(cross)
        return view._replace(
            mean=None if view.mean is None or layer.residual is None else view.mean + _times(whitened, layer.residual),
            basis=view.basis - whitened @ layer.basis,
            variance=view.variance - _squared_norms(whitened),
            whitened=(*view.whitened, whitened),
        )

    def mean(self, view: View) -> Tensor:
        assert view.mean is not None
        return view.mean + _times(view.basis, self.coefficients) if self.layers else view.mean

    def _floor(self, view: View) -> Tensor:
        """The size of the round-off in a variance. Adding it keeps joint covariances positive definite."""
        return self.nugget * view.prior_variance + VARIANCE_FLOOR

    def variance(self, view: View) -> Tensor:
        variance = view.variance.clamp_min(0) + self._floor(view)
        if self.layers:
            variance = variance + (view.basis @ self.trend_covariance * view.basis).sum(-1)
        return self.prior.scale * variance

    def given_trend(self, first: View, second: View) -> Tensor:
        """The unit-variance covariance of two views, were the trend known."""
        covariance = self.prior.covariance(first.rows, second.rows)
        for left, right in zip(first.whitened, second.whitened, strict=True):
            covariance = covariance - left @ right.mT
        return covariance

    def covariance(self, view: View) -> Tensor:
        variance = self.variance(view)
        if variance.shape[-1] == 1:
            return variance[..., None]
        covariance = self.given_trend(view, view)
        if self.layers:
            covariance = covariance + view.basis @ self.trend_covariance @ view.basis.mT
        return (self.prior.scale / 2 * (covariance + covariance.mT)).diagonal_scatter(variance, dim1=-2, dim2=-1)

    def condition(self, view: View, values: Tensor | None, noise: Tensor) -> Posterior:
        """Observe the rows of `view` with variances `noise`. Without `values`, only variances are updated."""
        covariance, noise = self.given_trend(view, view), noise / self.prior.scale
        batch = broadcast(covariance.shape[:-2], noise.shape[:-1])
        size = view.prior_variance + self.prior.round_off(view.rows)
        root, nugget = factorize(covariance.expand(*batch, -1, -1), size, noise, self.nugget)
        basis = torch.linalg.solve_triangular(root, view.basis, upper=False)
        residual = None if values is None or view.mean is None else whiten_vector(root, values - view.mean)
        layer = Layer(view.rows, view.whitened, root, basis, residual, noise)
        return replace(self, layers=(*self.layers, layer), nugget=nugget)

    def merged(self) -> Posterior:
        """The same process in one layer. Its layers must be unbatched."""
        if len(self.layers) < 2:
            return self
        size = sum(len(layer.root) for layer in self.layers)
        strips = [torch.cat([*layer.earlier, layer.root], 1) for layer in self.layers]
        root = torch.cat([pad(strip, (0, size - strip.shape[1])) for strip in strips])
        rows = [segment for layer in self.layers for segment in layer.rows]
        if not any(segment.wrt for segment in rows):
            rows = [Segment(torch.cat([segment.points for segment in rows]))]
        basis = torch.cat([layer.basis for layer in self.layers])
        residuals = [layer.residual for layer in self.layers if layer.residual is not None]
        residual = torch.cat(residuals) if len(residuals) == len(self.layers) else None
        noise = torch.cat([layer.noise for layer in self.layers])
        return replace(self, layers=(Layer(rows, (), root, basis, residual, noise),))

    def shifted(self, shifts: list[Tensor]) -> Posterior:
        """The process had each layer's observations been larger by `shifts`, which may add batch dimensions."""
        whitened: list[Tensor] = []
        for layer, shift in zip(self.layers, shifts, strict=True):
            explained = sum(_times(earlier, part) for earlier, part in zip(layer.earlier, whitened, strict=True))
            whitened.append(whiten_vector(layer.root, shift - explained))
        moved = (
            replace(layer, residual=part + cast(Tensor, layer.residual))
            for layer, part in zip(self.layers, whitened, strict=True)
        )
        return replace(self, layers=tuple(moved))


def whiten_vector(root: Tensor, vector: Tensor) -> Tensor:
    return whiten(root, vector[..., None, :])[..., 0, :]
