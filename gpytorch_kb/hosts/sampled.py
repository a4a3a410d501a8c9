"""A module's process, conditioned on boundary samples as well."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gpytorch_kb.hosts.units import InModelUnits
from gpytorch_kb.kernels.rows import Rows, Segment, inner
from gpytorch_kb.processes.gaussian import FIT_NUGGET, factorize, times, whiten
from gpytorch_kb.processes.process import VARIANCE_FLOOR


@dataclass(frozen=True)
class GivenSamples:
    """It answers as `InModelUnits` does. The `n x d` points, `n` values and their errors' covariance are raw."""

    before: InModelUnits
    X: Tensor
    y: Tensor
    errors: Tensor

    def __getattr__(self, name: str) -> Any:
        return getattr(self.before, name)

    def with_prior(self, prior: Any) -> "GivenSamples":
        return replace(self, before=self.before.with_prior(prior))

    @cached_property
    def _rows(self) -> Rows:
        return self.prior.locate([Segment(self.X)])

    @cached_property
    def _errors(self) -> Tensor:
        return self.errors if self.units is None else self.errors / self.units.y_scale[..., None].square()

    @cached_property
    def _root(self) -> Tensor:
        covariance = self.before.covariance(self._rows, self._rows, False, True) + self._errors
        sizes = covariance.diagonal(dim1=-2, dim2=-1)
        return factorize(covariance, sizes, FIT_NUGGET * sizes.amax(-1, keepdim=True), FIT_NUGGET)[0]

    def _whitened(self, rows: Rows) -> Tensor:
        return whiten(self._root, self.before.covariance(rows, self._rows, False))

    def mean(self, rows: Rows) -> Tensor:
        y = self.y if self.units is None else (self.y - self.units.y_offset) / self.units.y_scale
        residual = whiten(self._root, (y - self.before.mean(self._rows))[..., None, :])[..., 0, :]
        return self.before.mean(rows) + times(self._whitened(rows), residual)

    def covariance(self, rows1: Rows, rows2: Rows, diag: bool, same: bool = False, batch_shape: Any = ()) -> Tensor:
        left, before = self._whitened(rows1), self.before.covariance(rows1, rows2, diag, same, batch_shape)
        covariance = before - inner(left, left if rows1 is rows2 else self._whitened(rows2), diag)
        if not same:
            return covariance
        sizes, variance = (each if diag else each.diagonal(dim1=-2, dim2=-1) for each in (before, covariance))
        variance = variance.clamp_min(0) + FIT_NUGGET * sizes + VARIANCE_FLOOR
        return variance if diag else covariance.diagonal_scatter(variance, dim1=-2, dim2=-1)

    def features(self, draws: Any, rows: Rows) -> Tensor:
        """Matheron's rule, feature by feature. The last features stand for the samples' errors."""
        spread = torch.linalg.cholesky(self._errors + 1e-300 * torch.eye(len(self.X)).to(self.X))
        seen, own = self.before.features(draws, self._rows), self.before.features(draws, rows)
        solved = torch.linalg.solve_triangular(self._root, torch.cat([seen, spread], -1), upper=False)
        return torch.nn.functional.pad(own, (0, len(self.X))) - self._whitened(rows) @ solved
