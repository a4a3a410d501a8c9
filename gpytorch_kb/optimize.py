"""SciPy's L-BFGS-B on a torch function."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import scipy.optimize
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor


@cache
def _scipy_threads() -> Any:
    return ThreadpoolController().select(internal_api="openblas")


def minimize(
    loss: Callable[[Tensor], Tensor], start: Tensor, lower: Any, upper: Any, steps: int, tolerance: float
) -> tuple[Tensor, float]:
    """The best point seen and its loss. It stops once three steps in a row together gain less than `tolerance`."""
    best, least, history = start, np.inf, []

    def value_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best, least
        with torch.enable_grad():
            point = start.new_tensor(flat).view_as(start).requires_grad_()
            value = loss(point)
            slopes = torch.autograd.grad(value, point)[0] if value.requires_grad else torch.zeros_like(point)
        if value.item() < least:
            best, least = point.detach(), value.item()
        return value.item(), slopes.nan_to_num(0.0, 0.0, 0.0).flatten().cpu().numpy()

    def stop_when_flat(intermediate_result: Any) -> None:
        history.append(intermediate_result.fun)
        if len(history) > 3 and history[-4] - history[-1] < tolerance:
            raise StopIteration

    options = {"maxiter": steps, "maxfun": steps + steps // 4 + 3, "maxls": 6, "maxcor": 30, "ftol": 0, "gtol": tolerance}
    with _scipy_threads().limit(limits=1):  # Its idle threads would spin on torch's cores.
        scipy.optimize.minimize(
            value_and_gradient,
            start.flatten().cpu().numpy(),
            jac=True,
            method="L-BFGS-B",
            bounds=scipy.optimize.Bounds(lower, upper),
            callback=stop_when_flat,
            options=options,
        )
    return best, least
