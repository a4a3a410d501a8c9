"""Products over many columns that no matrix product gives. They keep one matrix, where autograd would keep many."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

SMALL = 15_000
"""With fewer entries in all the columns, plain autograd is quicker, since it takes fewer operations."""
CACHED = 40_000
"""Entries at a time, so that each pass over them stays in the cache."""
LEAST_STRIP = 64


def is_small(u1: Tensor, u2: Tensor) -> bool:
    return max(u1.numel() * u2.shape[-2], u2.numel() * u1.shape[-2]) < SMALL


def in_strips(product: Callable[[Tensor, Tensor], Tensor], u1: Tensor, u2: Tensor | None) -> Tensor:
    """The `... x n x m` product, a few rows at a time. None stands for `u1` again, and then half of it is enough."""
    count = u1.shape[-2]
    size = max(LEAST_STRIP, CACHED // (count if u2 is None else max(1, u2.shape[-2])))
    if u2 is not None:
        return product(u1, u2) if count < 2 * size else torch.cat([product(own, u2) for own in u1.split(size, -2)], -2)
    size = min(size, max(LEAST_STRIP, -(-count // 3)))
    if count < 2 * size or u1.shape[-1] < 3:
        return product(u1, u1)
    ends = [min(start + size, count) for start in range(0, count, size)]
    strips = [product(own, u1[..., :end, :]) for own, end in zip(u1.split(size, -2), ends, strict=True)]
    lower = torch.cat([pad(strip, (0, count - strip.shape[-1])) for strip in strips], -2)
    return lower.tril() + lower.tril(-1).mT


def _column_chunks(*sides: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Columns first, and as many at a time as fit in the cache."""
    whole = torch.broadcast_tensors(*sides)[0]
    size = max(1, CACHED * whole.shape[-1] // max(1, whole.numel()))
    columns = (side[(None,) * (whole.ndim - side.ndim)].movedim(-1, 0).contiguous().split(size) for side in sides)
    return zip(*columns, strict=True)


def _over_chunk(values: Tensor, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
    return values[0] if len(values) == 1 else reduce(values, 0)


def _gathered(chunks: list[Tensor], like: Tensor) -> Tensor:
    return torch.cat(chunks).movedim(0, -1).reshape(like.shape)


class _AnovaProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u1: Tensor, u2: Tensor, share: Tensor) -> Tensor:
        product = None
        for left, right, own in _column_chunks(u1[..., :, None, :], u2[..., None, :, :], share[..., None, :]):
            varying = (left - right).square_().mul_(-0.5).exp_()
            factor = _over_chunk(torch.addcmul(1 - own, own, varying), torch.prod)
            product = factor if product is None else product.mul_(factor)
        assert product is not None
        ctx.save_for_backward(u1, u2, share, product)
        return product

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        u1, u2, share, product = ctx.saved_tensors
        weighted = upstream * product
        to_left = []
        to_right = []
        to_share = []
        for left, right, own in _column_chunks(u1[..., :, None, :], u2[..., None, :, :], share[..., None, :]):
            offset = left - right
            varying = (-0.5 * offset.square()).exp()
            others = weighted / torch.addcmul(1 - own, own, varying)
            changing = others * varying
            to_share.append(changing.sum_to_size(own.shape) - others.sum_to_size(own.shape))
            changing = changing * offset
            to_left.append((-own * changing.sum(-1, keepdim=True)).sum_to_size(left.shape))
            to_right.append((own * changing.sum(-2, keepdim=True)).sum_to_size(right.shape))
        return _gathered(to_left, u1), _gathered(to_right, u2), _gathered(to_share, share)


def anova_product(u1: Tensor, u2: Tensor, share: Tensor) -> Tensor:
    """Of 1 - share + share exp(-(u1 - u2)^2 / 2)."""
    return _AnovaProduct.apply(u1, u2, share)


def _matern_decay(offset: Tensor, nu: float) -> Tensor:
    """Minus the slope of the log of a Matern correlation."""
    if nu == 0.5:
        return offset.new_ones(()).copysign(offset.detach())
    linear = offset.abs().add_(1.0)
    if nu == 1.5:
        return offset / linear
    return offset / (offset * offset).div_(linear).add_(3.0)


class _MaternProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u1: Tensor, u2: Tensor, nu: float) -> Tensor:
        total = None
        product = None
        one = u1.new_ones(())
        for left, right in _column_chunks(u1[..., :, None, :], u2[..., None, :, :]):
            r = (left - right).abs_()
            polynomial = one.expand_as(r) if nu == 0.5 else r + 1.0
            polynomial = _over_chunk(polynomial.addcmul_(r, r, value=1 / 3) if nu == 2.5 else polynomial, torch.prod)
            total = _over_chunk(r, torch.sum) if total is None else total.add_(_over_chunk(r, torch.sum))
            product = polynomial if product is None else product * polynomial
        assert total is not None and product is not None
        correlation = total.neg_().exp_().mul_(product).nan_to_num_(0.0)  # Zero times an overflow is zero.
        ctx.save_for_backward(u1, u2, correlation)
        ctx.nu = nu
        return correlation

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        u1, u2, correlation = ctx.saved_tensors
        weighted = upstream * correlation
        to_left = []
        to_right = []
        for left, right in _column_chunks(u1[..., :, None, :], u2[..., None, :, :]):
            slopes = _matern_decay(left - right, ctx.nu) * weighted
            to_left.append(slopes.sum_to_size(left.shape))
            to_right.append(slopes.sum_to_size(right.shape))
        return -_gathered(to_left, u1), _gathered(to_right, u2), None


def matern_product(u1: Tensor, u2: Tensor, nu: float) -> Tensor:
    """Of p(r) exp(-r) with r = |u1 - u2|, where p is 1, 1 + r or 1 + r + r^2 / 3."""
    return _MaternProduct.apply(u1, u2, nu)
