"""Read a GPyTorch kernel as a product prior, or refuse it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import mul
from typing import Any

import torch
from gpytorch.kernels import Kernel, MaternKernel, ProductKernel, RBFKernel, ScaleKernel
from linear_operator import to_dense
from torch import Tensor

from gpytorch_kb.hosts.stationary import ProductMaternKernel
from gpytorch_kb.hosts.units import Units
from gpytorch_kb.kernels.factors import Factor, Opaque, Stationary
from gpytorch_kb.kernels.rows import broadcast
from gpytorch_kb.kernels.squeeze import Squeeze, limits_of
from gpytorch_kb.kernels.stationary import Gaussian, Matern
from gpytorch_kb.kernels.warp import Warp
from gpytorch_kb.processes.prior import Prior

_REMEDY = "Use RBFKernel, ProductMaternKernel, or a product of kernels that each have one column in active_dims."


def unscaled(kernel: Kernel) -> tuple[Kernel, Tensor | None]:
    """The kernel inside any `ScaleKernel`s, and their product."""
    scale = None
    while type(kernel) is ScaleKernel:
        scale = kernel.outputscale.double() * (1 if scale is None else scale)
        kernel = kernel.base_kernel
    return kernel, scale


def innermost(kernel: Kernel) -> Kernel:
    """The kernel inside any scales and warp."""
    while type(kernel) is ScaleKernel or hasattr(kernel, "warp"):
        kernel = kernel.base_kernel
    return kernel


def active_columns(kernel: Kernel) -> tuple[int, ...] | None:
    return None if kernel.active_dims is None else tuple(kernel.active_dims.flatten().tolist())


def leaves(kernel: Kernel, columns: tuple[int, ...]) -> list[tuple[Kernel, tuple[int, ...]]]:
    """The multiplied kernels and scales, with their columns, of a kernel whose `forward` sees `columns`."""
    if not isinstance(kernel, Kernel):
        raise TypeError(f"The base kernel is {kernel!r}, not a GPyTorch kernel. {_REMEDY}")
    if type(kernel) is ScaleKernel:
        return [(kernel, ()), *leaves(kernel.base_kernel, columns)]
    if type(kernel) is not ProductKernel:
        _require_product(kernel, max(len(columns), kernel.ard_num_dims or 1))
        return [(kernel, columns)]
    found = []
    for part in kernel.kernels:
        chosen = active_columns(part)
        if chosen and columns and max(chosen) >= len(columns):
            raise ValueError(f"A factor has active_dims={chosen}, but its inputs have {len(columns)} columns.")
        found += leaves(part, columns if chosen is None else tuple(columns[c] if columns else c for c in chosen))
    return found


def _require_product(kernel: Kernel, width: int) -> None:
    name = type(kernel).__name__
    if type(kernel) in (RBFKernel, ProductMaternKernel) or getattr(kernel, "is_product", False):
        return
    if kernel.num_outputs_per_input(torch.empty(1, width), torch.empty(1, width)) != 1:
        raise TypeError(
            f"{name} has several outputs per input. For gradients, wrap a plain base in BoundaryAdjustedKernelGrad."
        )
    if width > 1:
        raise TypeError(f"{name} over {width} columns is not known to be a product of one-column kernels. {_REMEDY}")


def _call(kernels: list[Kernel], origin: Tensor, unit: Tensor, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
    x1 = (x1 - origin) / unit
    x2 = (x2 - origin) / unit
    batch = broadcast(x1.shape[:-2], x2.shape[:-2], *(kernel.batch_shape for kernel in kernels))
    x1 = x1.expand(*batch, -1, -1)
    x2 = x2.expand(*batch, -1, -1)
    return reduce(mul, (to_dense(k.forward(x1.to(k.dtype), x2.to(k.dtype), diag=diag)).double() for k in kernels))


def spread_out(values: Tensor, columns: tuple[int, ...], dim: int, blank: float) -> Tensor:
    """`... x dim` values, from those of some columns or one for them all."""
    if values.shape[-1] not in (1, len(columns)):
        raise ValueError(f"The kernel has {values.shape[-1]} dimensions, but its inputs have {len(columns)} columns.")
    values = values.double().expand(*values.shape[:-1], len(columns))
    if columns == tuple(range(dim)):
        return values
    return values.new_full((*values.shape[:-1], dim), blank).index_copy(-1, values.new_tensor(columns).long(), values)


def lengthscales(prior: Prior, like: Tensor) -> Tensor:
    """Its `... x 1 x d` raw lengthscales, with 1 where it has none."""
    found = like.new_ones(1, like.shape[-1])
    for factor in (factor for factor in prior.factors if isinstance(factor, Stationary)):
        own = like.new_tensor([column in factor.columns for column in range(like.shape[-1])], dtype=torch.bool)
        found = factor.lengthscale.where(own, found)
    return found


def _with_limits(warp: Warp | None, infinite: Sequence[Any], like: Tensor, units: Units | None) -> Warp:
    """The box is the warp's, or else the unit cube of the model's units."""
    blank = torch.zeros_like(like)
    warp = warp or (Warp(blank, blank + 1, blank, blank) if units is None else Warp(*units[:2], blank, blank))
    limits = limits_of(infinite, blank[0].bool())
    return replace(warp, squeeze=Squeeze(warp.lower, warp.lower + warp.width, limits, blank, blank))


def read_kernel(
    kernel: Kernel, columns: tuple[int, ...], dim: int, units: Units | None = None, infinite: Sequence[Any] = ()
) -> Prior:
    """The prior over raw `dim`-wide points of a kernel that sees their `columns` in `units`. Its scale is unchanged."""
    kernel, scale = unscaled(kernel)
    warp = None
    if hasattr(kernel, "warp"):
        warp = kernel.warp(columns, dim, units)
        kernel = kernel.base_kernel
    if infinite:
        warp = _with_limits(warp, infinite, torch.empty(1, dim, dtype=torch.float64, device=kernel.device), units)
    sharing = defaultdict(list)
    for leaf, own in leaves(kernel, columns):
        if own:
            sharing[own].append(leaf)
        else:
            scale = leaf.outputscale.double() * (1 if scale is None else scale)
    used = [column for own in sharing for column in own]
    if len(set(used)) < len(used) or any(len(own) > 1 and len(kernels) > 1 for own, kernels in sharing.items()):
        raise TypeError(f"The factors of this kernel overlap in their columns, {list(sharing)}. {_REMEDY}")
    factors: list[Factor] = []
    for own, (leaf, *others) in sharing.items():
        if others or type(leaf) not in (RBFKernel, MaternKernel, ProductMaternKernel):
            origin, unit = (torch.zeros(dim), torch.ones(dim)) if units is None else units[:2]
            origin = origin if warp is None else origin - warp.lower  # A warp counts from its box's corner.
            function = partial(_call, [leaf, *others], origin[..., own[0], None], unit[..., own[0], None])
            factors.append(Opaque(own[0], type(leaf).__name__, function))
            continue
        lengthscale = spread_out(leaf.lengthscale, own, dim, 1.0) * (1 if units is None else units.x_scale.abs())
        build = Gaussian if type(leaf) is RBFKernel else partial(Matern, nu=leaf.nu)
        factors.append(build(sorted(own), lengthscale))
    return Prior.of(factors, scale, warp)
