"""The covariance of several outputs at some points, with the outputs' errors correlated.

Output j is L_j e_j, where L_j is the Cholesky factor of its own covariance, and the e_j have the outputs' correlation.
So each output keeps its own distribution, and a further point leaves the samples at the earlier ones as they were.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from linear_operator.operators import DenseLinearOperator, LinearOperator, RootLinearOperator
from torch import Tensor

from gpytorch_kb.hosts.deferred import DeferredCovariance
from gpytorch_kb.processes.correlation import Correlation


class _Root(LinearOperator):
    """From the `... x k x q x q` factors. Its rows are output by output."""

    def __init__(self, factors: Tensor, correlation: Correlation) -> None:
        super().__init__(factors, correlation=correlation)
        self.factors = factors
        self.correlation = correlation

    def _size(self) -> torch.Size:
        *batch, outputs, points, _ = self.factors.shape
        return torch.Size([*batch, outputs * points, outputs * points])

    def _matmul(self, rhs: Tensor) -> Tensor:
        by_output = rhs.to(self.factors).unflatten(-2, self.factors.shape[-3:-1])
        mixed = self.correlation.root_times(by_output.flatten(-2)).view(by_output.shape)
        return (self.factors @ mixed).flatten(-3, -2)

    def matmul(self, other: Any) -> Any:
        """Autograd can follow it as it is."""
        return self._matmul(other) if isinstance(other, Tensor) and other.ndim > 1 else super().matmul(other)

    def _transpose_nonbatch(self) -> LinearOperator:
        return DenseLinearOperator(self.to_dense().mT)


class CorrelatedCovariance(DeferredCovariance):
    """Neither the variances nor a sample needs the whole matrix, and the variances need no correlation either."""

    def __init__(self, own: LinearOperator, correlation: Callable[[], Correlation]) -> None:
        with_grad = torch.is_grad_enabled()

        @cache
        def root() -> _Root:
            with torch.set_grad_enabled(with_grad):
                return _Root(DenseLinearOperator(own.to_dense()).cholesky().to_dense(), correlation())

        def form() -> Tensor:
            blocks = root().factors.flatten(-3, -2)
            between = root().correlation.dense()
            return blocks @ blocks.mT * torch.kron(between, between.new_ones(own.shape[-2:]))

        super().__init__(own.diagonal(dim1=-2, dim2=-1).flatten(-2), form)
        self._root = root

    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        return RootLinearOperator(self._root())
