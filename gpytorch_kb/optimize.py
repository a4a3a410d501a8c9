"""SciPy's L-BFGS-B on a torch function, and the autograd that it needs."""

import contextlib
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import scipy.optimize
import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def outside_inference_mode(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Tensors made in inference mode can never meet autograd, but ours are cached, and our searches use gradients."""

    @wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not torch.is_inference_mode_enabled():
            return function(*args, **kwargs)
        with torch.inference_mode(False), torch.no_grad():
            return function(*args, **kwargs)

    return wrapped


@cache
def _scipy_threads() -> Any:
    return ThreadpoolController().select(internal_api="openblas")


class _Converged(Exception):
    pass


def minimize(
    loss: Callable[[Tensor], Tensor], start: Tensor, lower: Any, upper: Any, evaluations: int, tolerance: float
) -> tuple[Tensor, float]:
    """The best point seen and its loss. It stops once four evaluations in a row together gain less than `tolerance`."""
    best, records, scale = start, [np.inf], 0.0

    def value_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best, scale
        with torch.enable_grad():
            point = start.new_tensor(flat).view_as(start).requires_grad_()
            value = loss(point)
            slopes = torch.autograd.grad(value, point)[0] if value.requires_grad else torch.zeros_like(point)
        gradient = slopes.nan_to_num(0.0, 0.0, 0.0).flatten().cpu().numpy()
        best = point.detach() if value.item() < records[-1] else best
        records.append(min(records[-1], value.item()))
        if len(records) > evaluations or (len(records) > 6 and records[-5] - records[-1] < tolerance):
            raise _Converged
        # Within a box, L-BFGS-B's first step is the whole gradient. This makes it one unit long.
        scale = scale or float(np.linalg.norm(gradient)) or 1.0
        return value.item() / scale, gradient / scale

    # SciPy's idle threads would spin on torch's cores.
    with _scipy_threads().limit(limits=1), contextlib.suppress(_Converged):
        scipy.optimize.minimize(
            value_and_gradient,
            start.flatten().cpu().numpy(),
            jac=True,
            method="L-BFGS-B",
            bounds=scipy.optimize.Bounds(lower, upper),
            options={"maxcor": 30, "ftol": 0, "gtol": 1e-10},
        )
    return best, records[-1]
