"""A covariance that is formed only if more than its diagonal is needed."""

from collections.abc import Callable
from typing import Any

import torch
from linear_operator.operators import DenseLinearOperator, LinearOperator
from torch import Tensor

from gpytorch_kb.lazy import lazy
from gpytorch_kb.processes.prediction import require_room

LARGEST_EAGER = 256
"""Up to this many rows, forming the covariance costs little more than deferring it."""


class DeferredCovariance(LinearOperator):
    def __init__(self, diagonal: Tensor, form: Callable[[], Tensor]) -> None:
        super().__init__(diagonal, form=form)
        self._variance = diagonal
        self._form = form
        self._with_grad = torch.is_grad_enabled()

    @lazy
    def _dense(self) -> DenseLinearOperator:
        require_room(self.shape[-1], self._variance)
        with torch.set_grad_enabled(self._with_grad):
            return DenseLinearOperator(self._form().expand(self.shape))

    def _size(self) -> torch.Size:
        return torch.Size([*self._variance.shape, self._variance.shape[-1]])

    def _diagonal(self) -> Tensor:
        return self._variance

    def _transpose_nonbatch(self) -> LinearOperator:
        return self

    def evaluate_kernel(self) -> LinearOperator:
        return self

    def _mapped(self, variance: Tensor, change: Callable[[Tensor], Tensor]) -> LinearOperator:
        return DeferredCovariance(variance, lambda: change(self.to_dense()))

    def _expand_batch(self, batch_shape: Any) -> LinearOperator:
        return self._mapped(self._variance.expand(*batch_shape, -1), lambda dense: dense)

    def _mul_constant(self, other: Any) -> LinearOperator:
        return self._mapped(self._variance * other[..., None], lambda dense: dense * other[..., None, None])

    def _permute_batch(self, *dims: int) -> LinearOperator:
        return self._mapped(self._variance.permute(*dims, -1), lambda dense: dense.permute(*dims, -2, -1))

    def _unsqueeze_batch(self, dim: int) -> LinearOperator:
        return self._mapped(self._variance.unsqueeze(dim), lambda dense: dense.unsqueeze(dim))

    def detach(self) -> LinearOperator:
        return self._mapped(self._variance.detach(), Tensor.detach)

    def to(self, *args: Any, **kwargs: Any) -> LinearOperator:
        return self._mapped(self._variance.to(*args, **kwargs), lambda dense: dense.to(*args, **kwargs))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return DenseLinearOperator, (self.to_dense().detach(),)

    def to_dense(self) -> Tensor:
        return self._dense.tensor

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.to_dense() @ rhs

    def _getitem(self, *indices: Any) -> LinearOperator:
        return self._dense._getitem(*indices)

    def _get_indices(self, *indices: Any) -> Tensor:
        return self._dense._get_indices(*indices)

    def representation(self) -> tuple[Tensor, ...]:
        return self._dense.representation()

    def representation_tree(self) -> Any:
        return self._dense.representation_tree()
