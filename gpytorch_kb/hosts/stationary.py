"""The Matern kernel as a product over columns."""

from typing import Any

from gpytorch.kernels import Kernel
from torch import Tensor

from gpytorch_kb.kernels.rows import Side
from gpytorch_kb.kernels.stationary import Matern


def refuse_last_dim_is_batch(params: dict[str, Any]) -> None:
    if params.get("last_dim_is_batch"):
        raise ValueError("last_dim_is_batch is deprecated and not supported. Pass the batch as a leading dimension.")


class ProductMaternKernel(Kernel):
    """The product of one Matern correlation per column, which known boundaries need.

    GPyTorch's `MaternKernel` is a function of the Euclidean distance, and is not a product.

    Args:
        nu: The smoothness: 0.5, 1.5 or 2.5, which give derivatives up to order 0, 1 and 2 in each column.
        ard_num_dims: The number of columns, for a lengthscale each.
        **kwargs: GPyTorch's usual options, such as `batch_shape`, `active_dims` and `lengthscale_prior`.

    Example:
        >>> import torch
        >>> ProductMaternKernel(2.5, ard_num_dims=3)(torch.rand(5, 3)).shape
        torch.Size([5, 5])
    """

    has_lengthscale = True

    def __init__(self, nu: float = 2.5, ard_num_dims: int | None = None, **kwargs: Any) -> None:
        if nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"nu is {nu!r}. Use 0.5, 1.5 or 2.5.")
        super().__init__(ard_num_dims=ard_num_dims, **kwargs)
        self.nu = nu

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        refuse_last_dim_is_batch(params)
        factor = Matern(range(x1.shape[-1]), self.lengthscale, self.nu)
        return factor.pair(Side(x1), Side(x2), factor.columns, diag)((), ())
