"""Read a GPyTorch kernel as a product of one-dimensional factors, or refuse it."""

from __future__ import annotations

from collections import defaultdict
from functools import partial, reduce
from operator import mul

import torch
from gpytorch.kernels import Kernel, MaternKernel, ProductKernel, RBFKernel, ScaleKernel
from linear_operator import to_dense
from torch import Tensor

from gpytorch_kb.algebra.factors import Factor, Gaussian, Matern, Opaque
from gpytorch_kb.algebra.rows import broadcast
from gpytorch_kb.modules.matern import ProductMaternKernel

_REMEDY = "Use RBFKernel, ProductMaternKernel, or a product of kernels that each have one column in active_dims."


def unscaled(kernel: Kernel) -> tuple[Kernel, list[ScaleKernel]]:
    """The kernel inside any `ScaleKernel`s, and those."""
    scales = []
    while type(kernel) is ScaleKernel:
        scales.append(kernel)
        kernel = kernel.base_kernel
    return kernel, scales


def active_columns(kernel: Kernel) -> tuple[int, ...] | None:
    return None if kernel.active_dims is None else tuple(kernel.active_dims.flatten().tolist())


def total_scale(scales: list[ScaleKernel]) -> Tensor | None:
    return reduce(mul, (scale.outputscale.double() for scale in scales)) if scales else None


def leaves(kernel: Kernel, columns: tuple[int, ...]) -> tuple[list[tuple[Kernel, tuple[int, ...]]], list[ScaleKernel]]:
    """The multiplied kernels with their columns, and the scales, of a kernel whose `forward` sees `columns`."""
    kernel, scales = unscaled(kernel)
    if not isinstance(kernel, Kernel):
        raise TypeError(f"The base kernel is {kernel!r}, not a GPyTorch kernel. {_REMEDY}")
    if type(kernel) is not ProductKernel:
        _require_product(kernel, max(len(columns), kernel.ard_num_dims or 1))
        return [(kernel, columns)], scales
    found: list[tuple[Kernel, tuple[int, ...]]] = []
    for part in kernel.kernels:
        chosen = active_columns(part)
        if chosen and columns and max(chosen) >= len(columns):
            raise ValueError(f"A factor has active_dims={chosen}, but its inputs have {len(columns)} columns.")
        inner, more = leaves(part, columns if chosen is None else tuple(columns[c] if columns else c for c in chosen))
        found, scales = found + inner, scales + more
    return found, scales


def _require_product(kernel: Kernel, width: int) -> None:
    name = type(kernel).__name__
    if kernel.num_outputs_per_input(torch.empty(1, width), torch.empty(1, width)) != 1:
        raise TypeError(
            f"{name} has several outputs per input. For gradients, wrap a plain base in BoundaryAdjustedKernelGrad."
        )
    if width > 1 and type(kernel) not in (RBFKernel, ProductMaternKernel):
        raise TypeError(f"{name} over {width} columns is not known to be a product of one-column kernels. {_REMEDY}")


def _call(kernels: list[Kernel], x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
    batch = broadcast(x1.shape[:-2], x2.shape[:-2], *(kernel.batch_shape for kernel in kernels))
    x1, x2 = x1.expand(*batch, -1, -1), x2.expand(*batch, -1, -1)
    return reduce(mul, (to_dense(k.forward(x1.to(k.dtype), x2.to(k.dtype), diag=diag)).double() for k in kernels))


def factors_of(kernel: Kernel, columns: tuple[int, ...], dim: int) -> tuple[list[Factor], Tensor | None]:
    """The factors, over `dim`-wide points, and the `batch_shape` variance, of a kernel that sees `columns`."""
    found, scales = leaves(kernel, columns)
    sharing = defaultdict(list)
    for leaf, own in found:
        sharing[own].append(leaf)
    used = [column for own in sharing for column in own]
    if len(set(used)) < len(used) or any(len(own) > 1 and len(kernels) > 1 for own, kernels in sharing.items()):
        raise TypeError(f"The factors of this kernel overlap in their columns, {[own for _, own in found]}. {_REMEDY}")
    factors: list[Factor] = []
    for own, (leaf, *others) in sharing.items():
        if others or type(leaf) not in (RBFKernel, MaternKernel, ProductMaternKernel):
            factors.append(Opaque(own[0], type(leaf).__name__, partial(_call, [leaf, *others])))
            continue
        lengthscale = leaf.lengthscale.double()
        if lengthscale.shape[-1] not in (1, len(own)):
            raise ValueError(
                f"The kernel has ard_num_dims={lengthscale.shape[-1]}, but its inputs have {len(own)} columns."
            )
        lengthscale = lengthscale.expand(*lengthscale.shape[:-1], len(own))
        if own != tuple(range(dim)):
            places = torch.tensor(own, device=lengthscale.device)
            lengthscale = lengthscale.new_ones(*lengthscale.shape[:-1], dim).index_copy(-1, places, lengthscale)
        is_rbf = type(leaf) is RBFKernel
        factors.append(Gaussian(sorted(own), lengthscale) if is_rbf else Matern(sorted(own), lengthscale, leaf.nu))
    return factors, total_scale(scales)
