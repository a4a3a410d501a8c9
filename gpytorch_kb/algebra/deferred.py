"""A covariance that is formed only if more than its diagonal is needed."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from linear_operator.operators import DenseLinearOperator, LinearOperator
from torch import Tensor

LARGEST_EAGER = 256
"""Up to this many rows, forming the covariance costs little more than deferring it."""


def require_room(size: int, like: Tensor) -> None:
    """Refuse a joint covariance, with its workspace, that the allocator would not grant."""
    try:
        like.new_empty(4, size, size)
    except RuntimeError:
        raise ValueError(
            f"The joint covariance of {size:,} rows needs about {32 * size**2 / 1e9:,.0f} GB, more than is available. "
            "Use fewer points, or marginal variances, which have no limit."
        ) from None


class DeferredCovariance(LinearOperator):
    def __init__(self, diagonal: Tensor, form: Callable[[], Tensor]) -> None:
        super().__init__(diagonal, form=form)
        self._variance, self._form, self._with_grad = diagonal, form, torch.is_grad_enabled()

    @cached_property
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

    def _expand_batch(self, batch_shape: Any) -> LinearOperator:
        return DeferredCovariance(self._variance.expand(*batch_shape, -1), self._form)

    def _mul_constant(self, other: Any) -> LinearOperator:
        return DeferredCovariance(self._variance * other[..., None], lambda: self.to_dense() * other[..., None, None])

    def to_dense(self) -> Tensor:
        return self._dense.tensor

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self.to_dense() @ rhs

    def _getitem(self, *indices: Any) -> LinearOperator:
        return self._dense._getitem(*indices)

    def _get_indices(self, *indices: Any) -> Tensor:
        return self._dense._get_indices(*indices)

    def _permute_batch(self, *dims: int) -> LinearOperator:
        return self._dense._permute_batch(*dims)

    def _unsqueeze_batch(self, dim: int) -> LinearOperator:
        return self._dense._unsqueeze_batch(dim)

    def representation(self) -> tuple[Tensor, ...]:
        return self._dense.representation()

    def representation_tree(self) -> Any:
        return self._dense.representation_tree()
