"""Derivative observations in a user's own `ExactGP`, in two layouts over one algebra."""

from collections.abc import Iterable
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor

from gpytorch_kb.hosts.bases import active_columns, innermost, leaves
from gpytorch_kb.hosts.kernel import BoundaryAdjustedKernel, WrapperKernel, process_of
from gpytorch_kb.hosts.link import Linked
from gpytorch_kb.hosts.mean import KnownBoundaryMean, mean_derivative
from gpytorch_kb.hosts.stationary import refuse_last_dim_is_batch
from gpytorch_kb.hosts.units import with_batch
from gpytorch_kb.inputs import ArrayLike, as_points, as_wrt
from gpytorch_kb.kernels.rows import Rows, Segment, join, shared, with_gradients


def derivative_rows(X: ArrayLike, wrt: Iterable[int] = ()) -> Tensor:
    """Inputs for `DerivativeKernel`: the `... x n x d` points, then the order of `wrt` in each column.

    Example:
        >>> derivative_rows(torch.tensor([[0.5, 2.0]]), wrt=(1,))
        tensor([[0.5000, 2.0000, 0.0000, 1.0000]])
    """
    X = X if isinstance(X, Tensor) and X.is_floating_point() and X.ndim > 1 else as_points(X, "X")
    wrt = as_wrt(wrt, X.shape[-1])
    return torch.cat([X, X.new_tensor([wrt.count(column) for column in range(X.shape[-1])]).expand_as(X)], -1)


def _sorted_rows(x: Tensor) -> tuple[list[Segment], Tensor]:
    """Segments that cover the rows of `derivative_rows`, and the `... x n` place of each row among them."""
    orders = x.detach()[..., x.shape[-1] // 2 :]
    if x.shape[-1] % 2 or (orders < 0).any() or (orders != orders.round()).any():
        raise ValueError(
            f"These {x.shape[-1]}-column inputs are not points followed by whole derivative orders. Build them with "
            "derivative_rows(X, wrt); in optimize_acqf, hold the order columns at 0 with fixed_features."
        )
    points = x[..., : x.shape[-1] // 2]
    if not orders.any():
        return [Segment(points)], torch.arange(x.shape[-2], device=x.device).expand(x.shape[:-1])
    patterns, kinds = orders.long().flatten(0, -2).unique(dim=0, return_inverse=True)
    kinds = kinds.view(x.shape[:-1])
    segments: list[Segment] = []
    places = torch.zeros_like(kinds)
    start = 0
    for kind, pattern in enumerate(patterns):
        used = (kinds == kind).view(-1, x.shape[-2]).any(0)
        places = torch.where(kinds == kind, start + used.cumsum(0) - 1, places)
        own = points[..., used, :]
        start = start + int(used.sum())
        own = own if own.requires_grad else shared(own, segments)
        segments.append(Segment(own, tuple(torch.repeat_interleave(pattern).tolist())))
    return segments, places


def _pick(values: Tensor, places: Tensor, dim: int) -> Tensor:
    return values.take_along_dim(places[(None,) * (values.ndim - places.ndim)], dim)


class _DerivativeKernel(WrapperKernel, Linked):
    role = "derivatives"

    def __init__(self, covar_module: Kernel) -> None:
        super().__init__()
        if not isinstance(inner := innermost(covar_module), BoundaryAdjustedKernel):
            leaves(inner, (active_columns(inner) or ()) if isinstance(inner, Kernel) else ())
        self.base_kernel = covar_module

    def _rows(self, x: Tensor) -> tuple[Rows, Tensor]:
        raise NotImplementedError

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        refuse_last_dim_is_batch(params)
        same = x1.shape == x2.shape and torch.equal(x1, x2)
        if diag and not same:
            return self.forward(x1, x2).diagonal(dim1=-2, dim2=-1)
        (rows1, places1) = self._rows(x1)
        (rows2, places2) = self._rows(x2)
        process = process_of(self.base_kernel, rows1[0].points)
        if diag:
            return _pick(with_batch(process.variance(process.at(rows1)), self.batch_shape, 1), places1, -1).to(x1.dtype)
        covariance = with_batch(process.covariance(process.at(rows1), process.at(rows2), same), self.batch_shape, 2)
        return _pick(_pick(covariance, places1[..., :, None], -2), places2[..., None, :], -1).to(x1.dtype)


class DerivativeKernel(_DerivativeKernel):
    """The covariance of any mix of values and derivatives, one per row of `derivative_rows`.

    Args:
        covar_module: A `BoundaryAdjustedKernel`, or a plain base that one would accept.

    Example:
        >>> from gpytorch.kernels import RBFKernel
        >>> X = torch.rand(4, 2)
        >>> DerivativeKernel(RBFKernel())(torch.cat([derivative_rows(X), derivative_rows(X[:2], (0,))])).shape
        torch.Size([6, 6])
    """

    def _rows(self, x: Tensor) -> tuple[Rows, Tensor]:
        return _sorted_rows(x)


class BoundaryAdjustedKernelGrad(_DerivativeKernel):
    """In place of `RBFKernelGrad`: `n (d + 1)` rows, the value and then each slope, point by point.

    Args:
        covar_module: A `BoundaryAdjustedKernel`, or a plain base that one would accept.

    Example:
        >>> from gpytorch.kernels import RBFKernel
        >>> BoundaryAdjustedKernelGrad(RBFKernel())(torch.rand(4, 2)).shape
        torch.Size([12, 12])
    """

    def _rows(self, x: Tensor) -> tuple[Rows, Tensor]:
        count, dim = x.shape[-2:]
        return with_gradients(x), torch.arange(count * (dim + 1), device=x.device).view(dim + 1, count).T.flatten()

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        return x1.shape[-1] + 1


class _DerivativeMean(Mean, Linked):
    role = "derivatives"

    def __init__(self, mean_module: Mean) -> None:
        super().__init__()
        self.base_mean = mean_module

    def _derivatives(self, rows: Rows) -> Tensor:
        if isinstance(self.base_mean, KnownBoundaryMean):
            return self.base_mean.derivatives(rows)
        return join([mean_derivative(self.base_mean, segment.points, segment.wrt) for segment in rows], -1, 1)


class DerivativeMean(_DerivativeMean):
    """The mean that goes with `DerivativeKernel`: `... x n x 2d` rows to `... x n` values.

    Args:
        mean_module: A `KnownBoundaryMean`, or a plain single-output mean.

    Example:
        >>> from gpytorch.means import ConstantMean
        >>> DerivativeMean(ConstantMean())(derivative_rows(torch.rand(4, 2), (0,))).shape
        torch.Size([4])
    """

    def forward(self, x: Tensor) -> Tensor:
        rows, places = _sorted_rows(x)
        return _pick(self._derivatives(rows), places, -1)


class KnownBoundaryMeanGrad(_DerivativeMean):
    """In place of `ConstantMeanGrad`: `... x n x d` points to `... x n x (d + 1)` values and slopes.

    Args:
        mean_module: A `KnownBoundaryMean`, or a plain single-output mean.

    Example:
        >>> from gpytorch.means import ConstantMean
        >>> KnownBoundaryMeanGrad(ConstantMean())(torch.rand(4, 2)).shape
        torch.Size([4, 3])
    """

    def forward(self, x: Tensor) -> Tensor:
        return self._derivatives(with_gradients(x)).unflatten(-1, (x.shape[-1] + 1, x.shape[-2])).mT.contiguous()
