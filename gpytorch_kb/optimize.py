"""L-BFGS-B on batches of torch functions, and the autograd that it needs."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Collection, Iterator
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from botorch.optim.batched_lbfgs_b import fmin_l_bfgs_b_batched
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


_BLAS_LOCK = threading.Lock()


@cache
def _openblas() -> ThreadpoolController:
    return ThreadpoolController().select(internal_api="openblas")


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """OpenBLAS's idle threads would spin on torch's cores. The limit is the process's, so one search holds it."""
    with contextlib.ExitStack() as stack:
        if _BLAS_LOCK.acquire(blocking=False):
            stack.callback(_BLAS_LOCK.release)
            stack.enter_context(_openblas().limit(limits=1))
        yield


class _Converged(Exception):
    pass


class _Progress:
    """One of the problems that `minimize` solves side by side."""

    def __init__(self, start: Tensor) -> None:
        self.best = start
        self.records = [np.inf]
        self.scale = 0.0
        self.done = False

    def record(self, point: Tensor, value: float, gradient: np.ndarray, tolerance: float) -> tuple[float, np.ndarray]:
        if value < self.records[-1]:
            self.best = point
        least = min(self.records[-1], value if value == value else np.inf)
        self.records.append(least)
        self.done = not np.isfinite(least) or (len(self.records) > 6 and self.records[-5] - least < tolerance)
        # Within a box, L-BFGS-B's first step is the whole gradient. This makes it one unit long.
        self.scale = self.scale or float(np.linalg.norm(gradient)) or 1.0
        if np.isfinite(value) and value < self.records[1] + 1e3:
            return value / self.scale, gradient / self.scale
        return (self.records[1] + 1e3) / self.scale, gradient / np.linalg.norm(gradient).clip(self.scale)


def minimize(
    losses: Callable[[Tensor, list[int]], Tensor],
    starts: Tensor,
    lower: np.ndarray | float,
    upper: np.ndarray | float,
    evaluations: int,
    tolerance: float,
    review: tuple[int, Callable[[Tensor, list[float]], Collection[int]]] | None = None,
) -> tuple[Tensor, list[float]]:
    """Descend from each of the `M x P` starts, side by side. Returns the best points seen, and their losses.

    Args:
        losses: Maps some problems' points, and their numbers, to their losses.
        starts: One row for each problem.
        lower: The limits of the `P` unknowns, or one for them all.
        upper: Likewise.
        evaluations: The most that any problem gets.
        tolerance: A problem stops once four evaluations in a row together gain less than this.
        review: After this many evaluations, a function from the best points and losses to the problems that go on.
    """
    problems = [_Progress(start) for start in starts]
    rounds = itertools.count(1)

    def results() -> tuple[Tensor, list[float]]:
        return torch.stack([problem.best for problem in problems]), [problem.records[-1] for problem in problems]

    def values_and_gradients(flat: np.ndarray, batch_indices: list[int]) -> tuple[np.ndarray, np.ndarray]:
        values, gradients = np.full(len(flat), -1e300), np.zeros_like(flat)  # This ends a search that is done.
        if not (rows := [row for row, number in enumerate(batch_indices) if not problems[number].done]):
            raise _Converged
        with torch.enable_grad():
            points = starts.new_tensor(flat[rows]).requires_grad_()
            numbers = [batch_indices[row] for row in rows]
            found = losses(points, numbers)
            slopes = torch.autograd.grad(found.sum(), points)[0] if found.requires_grad else torch.zeros_like(points)
        outcomes = zip(points.detach(), found.tolist(), slopes.nan_to_num(0.0, 0.0, 0.0).cpu().numpy(), strict=True)
        for row, number, outcome in zip(rows, numbers, outcomes, strict=True):
            values[row], gradients[row] = problems[number].record(*outcome, tolerance)
        if (count := next(rounds)) >= evaluations:
            raise _Converged
        if review and count == review[0]:
            for number in {*range(len(problems))}.difference(review[1](*results())):
                problems[number].done = True
        return values, gradients

    limits = np.stack([np.broadcast_to(limit, starts.shape[1]) for limit in (lower, upper)], 1).tolist()
    options: dict[str, Any] = {"maxcor": 30, "factr": 0, "pgtol": 1e-10, "pass_batch_indices": True}
    with one_blas_thread(), contextlib.suppress(_Converged):
        fmin_l_bfgs_b_batched(values_and_gradients, starts.cpu().numpy(), limits, **options)
    return results()
