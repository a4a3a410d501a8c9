"""Processes are in the simulator's units. A model's modules see scaled ones, and convert."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpytorch_kb.inputs import Wrt
from gpytorch_kb.kernels.features import FourierFeatures
from gpytorch_kb.kernels.rows import Rows, Segment, as_pair, broadcast, inner, join
from gpytorch_kb.processes.mapped import Mapped
from gpytorch_kb.processes.prior import Prior
from gpytorch_kb.processes.process import VARIANCE_FLOOR, Paths


class Units(NamedTuple):
    """How data were scaled by hand: raw x = x_offset + x_scale * x, and raw y = y_offset + y_scale * y.

    The x entries are numbers or have one value per column.

    Example:
        >>> units = Units(x_offset=[0.0, 100.0], x_scale=[2.0, 50.0], y_offset=10.0, y_scale=3.0)
    """

    x_offset: Any = 0.0
    x_scale: Any = 1.0
    y_offset: Any = 0.0
    y_scale: Any = 1.0

    def after(self, first: Units) -> Units:
        """The map that applies `first`, which holds tensors, and then this one."""
        x_offset, x_scale, y_offset, y_scale = (torch.as_tensor(p, dtype=torch.float64).to(first[0]) for p in self)
        return Units(
            x_offset + x_scale * first[0], x_scale * first[1], y_offset + y_scale * first[2], y_scale * first[3]
        )

    def to_raw(self, x: Tensor) -> Tensor:
        return self.x_offset + self.x_scale * x

    def from_raw(self, raw: Tensor) -> Tensor:
        return (raw - self.x_offset.to(raw)) / self.x_scale.to(raw)

    def chain(self, wrt: Wrt) -> Tensor:
        """The `... x 1` factor from a derivative in raw inputs to one in scaled inputs."""
        return self.x_scale[..., list(wrt)].prod(-1)


class Draws(NamedTuple):
    """The random part of a process's features."""

    fourier: FourierFeatures
    errors: list[Paths]


class InModelUnits(NamedTuple):
    """A prior as a model's modules give it. Its inputs and mean are raw, and its scale is already the model's."""

    prior: Prior
    units: Units | None
    trend_root: Any = None
    """A `q x q` root of the covariance of the trend's coefficients, over the scale."""
    nugget: float = 0.0
    mapped: Mapped | None = None
    """For a prior that is latent: the fitted process, at which the map to the simulator is linearised."""

    def with_prior(self, prior: Prior) -> InModelUnits:
        return self._replace(prior=prior)

    def _linear(self, rows: Rows) -> tuple[Any, Any]:
        """The `... x m` offsets and slopes of that map."""
        if self.mapped is None:
            return 0.0, 1.0
        if any(segment.wrt for segment in rows):
            raise ValueError("These modules are of a transformed GP, and give only values. Fit with log_output=False.")
        linear = self.mapped.linearise([Segment(segment.points) for segment in rows])
        return linear.mean - linear.carry(linear.latent.mean), linear.carry(torch.ones_like(linear.mean))

    def _raw(self, x: Tensor) -> Tensor:
        raw = x.double() if self.units is None else self.units.to_raw(x)
        if self.prior.boundaries is None or (self.units is None and x.dtype != torch.float32):
            return raw
        for places in self.prior.boundaries.places:  # Rounding must not take a point off its boundary.
            there = x == (places.to(x) if self.units is None else self.units.from_raw(places.to(x)))
            raw = raw + (places - raw.detach()).where(there, 0.0) if there.any() else raw
        return raw

    def locate(self, rows: Rows) -> Rows:
        """Rows in the model's units, ready for the other methods."""
        raw = {points: self._raw(points) for points in {segment.points for segment in rows}}
        return self.prior.locate([Segment(raw[segment.points], segment.wrt) for segment in rows])

    def _chain(self, rows: Rows, units: Units) -> Tensor:
        return join([units.chain(s.wrt) * s.points.new_ones(s.points.shape[-2]) for s in rows], -1, 1)

    def mean(self, rows: Rows) -> Tensor:
        mean, units = self.prior.mean_and_basis(rows, [*map(self.prior.gaps, rows)])[0], self.units
        if self.mapped is not None:
            offset, slope = self._linear(rows)
            mean = offset + slope * mean
        if units is not None and any(segment.wrt for segment in rows):
            is_value = torch.cat([mean.new_full(s.points.shape[-2:-1], not s.wrt) for s in rows])
            return (mean * self._chain(rows, units) - units.y_offset * is_value) / units.y_scale
        return mean if units is None else (mean - units.y_offset) / units.y_scale

    def _trend_effects(self, rows: Rows) -> Tensor:
        return self.prior.mean_and_basis(rows, None)[1] @ self.trend_root

    def covariance(self, rows1: Rows, rows2: Rows, diag: bool, same: bool = False, batch_shape: Any = ()) -> Tensor:
        """`same` says that both sides hold the same rows, so that the diagonal holds variances."""
        covariance, events = self.prior.joined(rows1, rows2, None, diag), 1 if diag else 2
        if same and covariance.numel():
            variance = covariance if diag else covariance.diagonal(dim1=-2, dim2=-1)
            if self.nugget or variance.min() < 1e16 * VARIANCE_FLOOR:
                variance = (1 + self.nugget) * variance.clamp_min(0) + VARIANCE_FLOOR
                covariance = variance if diag else covariance.diagonal_scatter(variance, dim1=-2, dim2=-1)
        if self.trend_root is not None:
            covariance = covariance + inner(self._trend_effects(rows1), self._trend_effects(rows2), diag)
        if self.mapped is not None:
            left, right = as_pair(self._linear(rows1)[1], self._linear(rows2)[1], diag)
            covariance = covariance * left * right
        if self.units is not None and any(segment.wrt for segment in (*rows1, *rows2)):
            left, right = as_pair(self._chain(rows1, self.units), self._chain(rows2, self.units), diag)
            covariance = covariance * left * right
        if self.prior.scale is not None:
            covariance = covariance * self.prior.scale[(..., *[None] * events)]
        return covariance.expand(*broadcast(batch_shape, covariance.shape[:-events]), *covariance.shape[-events:])

    def features(self, draws: Draws, rows: Rows) -> Tensor:
        """The Fourier features, as many again for each discrepancy, and one for each of the trend's coefficients."""
        features = join([self.prior.conditioned(draws.fourier, segment) for segment in rows], -2)
        for draw in draws.errors:  # Each path, scaled down, is a feature.
            paths = [draw(self.prior.locate([Segment(s.points.flatten(0, -2), s.wrt)])) for s in rows]
            each = [path.T.unflatten(0, s.points.shape[:-1]) for path, s in zip(paths, rows, strict=True)]
            features = join([features, join(each, -2) / len(paths[0]) ** 0.5], -1)
        features = features if self.trend_root is None else join([features, self._trend_effects(rows)], -1)
        features = features if self.mapped is None else features * self._linear(rows)[1][..., None]
        return features if self.prior.scale is None else features * self.prior.scale.sqrt()[..., None, None]
