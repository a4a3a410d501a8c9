"""Finite differences that stay inside a box, beyond which a function may be undefined."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


def difference(
    function: Callable[[Tensor], Tensor], X: Tensor, columns: Tensor, box: Tensor, order: int, precision: float
) -> Tensor:
    """The slope of `function` at each of the `m x d` rows `X`, in that row's entry of `columns`, to second order.

    `order` is the number of nested differences in the whole derivative. With the values' relative
    `precision`, it sets the step.
    """
    rows = torch.arange(len(X), device=X.device)
    (lower, upper), x = box[:, columns], X[rows, columns]
    width = torch.where(upper > lower, upper - lower, x.abs().where(x != 0, 1.0))
    step = precision ** (1 / (order + 2)) * width
    step = (x + step) - x  # Exactly representable, which matters far from the origin.
    inward = (x - step < lower).to(X) - ((x + step > upper) & (x - step >= lower)).to(X)

    def slope(shift: Tensor) -> Tensor:
        stencil = X.repeat(3, 1, 1)
        stencil[:, rows, columns] += (shift + X.new_tensor([[-1.0], [0.0], [1.0]])) * step
        below, middle, above = function(stencil.flatten(0, 1)).view(3, -1)
        return ((above - below) / 2 - shift * (above - 2 * middle + below)) / step

    slopes = slope(inward)
    retry = (upper == lower) & ~slopes.isfinite()  # A lone point does not say which side is inside.
    return slope(torch.where(retry, -inward, inward)) if retry.any() else slopes
