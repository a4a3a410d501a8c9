"""Guarded calls to a function that the user supplied: checked, de-duplicated and differentiable."""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from gpytorch_kb.boundaries.differences import Differences
from gpytorch_kb.inputs import Names, Wrt, as_array, as_tensor, column_names, in_column_order
from gpytorch_kb.levels import NO_LEVELS, Levels

REMEMBERED_ROWS = 50_000
Trace = tuple[Tensor, Tensor]
"""Rows, and values that autograd can follow back to them."""


class KnownFunction:
    """A number or a function of raw input rows, with derivatives of any order.

    It is not a module and it deep-copies to itself, so the user's callable is never copied,
    trained or cast. The callable gets its own copy of each batch of rows, as a "tensor", an "array" or a "frame".
    """

    _names: Names = None
    _levels = NO_LEVELS

    def __init__(self, value: Any, name: str, takes: str = "tensor", gradient: Callable | None = None) -> None:
        self.name = name
        self._takes = takes
        self._gradient = gradient
        self.is_traceable = takes == "tensor"
        self.has_gradient = gradient is not None
        self._callable = value if callable(value) else None
        self.constant: float | None = None
        self.constants: Any = None
        """A number for each of several outputs."""
        if not callable(value):
            if value is None or isinstance(value, str) or (np.ndim(value) > 1 and np.prod(np.shape(value)) != 1):
                raise TypeError(
                    f"{name} is a {type(value).__name__}. Give one number, or a function from (m, d) rows to m values. "
                    "For a table of values, use BoundarySamples(X, y)."
                )
            numbers = as_tensor(list(value.values()) if isinstance(value, dict) else value, name)
            if numbers.numel() == 1:
                self.constant = numbers.item()
            else:
                labels = column_names([value])
                self.constants = dict(zip(labels, numbers.tolist(), strict=True)) if labels else numbers.tolist()
        if gradient is not None and not callable(gradient):
            raise TypeError(f"gradient is {gradient!r}. Give a function from (m, d) rows to (m, d) gradients.")
        self._remembered: dict[bytes, float] = {}
        self._surveyed: tuple[Differences, set[int]] | None = None

    def __deepcopy__(self, memo: dict) -> KnownFunction:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_remembered": {}, "_surveyed": None}

    def for_columns(self, names: Names, levels: Levels = NO_LEVELS) -> KnownFunction:
        """A copy that remembers nothing, for rows with these columns. The callable sees only the levels given."""
        bound = copy.copy(self)
        bound._names = names or self._names
        bound._levels = levels or self._levels
        if self._takes == "frame" and self.constant is None and bound._names is None:
            raise ValueError(
                f"{self.name} takes a data frame, but the inputs have no names. Give train_X or bounds as a frame, or "
                "use KnownBoundary.from_numpy."
            )
        return bound

    def __call__(
        self, X: Tensor, wrt: Wrt, box: Tensor, free: Sequence[int] | None = None, remember: bool = False
    ) -> Tensor:
        """The derivative `wrt` at the `... x d` rows `X`.

        Args:
            X: Float64 rows in raw units.
            wrt: The columns differentiated.
            box: `2 x d` limits that finite differences stay within.
            free: The columns to which autograd carries gradients. Default: all.
            remember: Keep the values, for callers that send the same rows again and again.
        """
        if self.constant is not None or X.numel() == 0:
            return X.new_full(X.shape[:-1], 0.0 if wrt else self.constant or 0.0)
        if torch.is_inference_mode_enabled() or (torch.is_grad_enabled() and not X.requires_grad):
            with torch.inference_mode(False), torch.no_grad():
                return self(X, wrt, box, free, remember)
        rows = X.reshape(-1, X.shape[-1])
        free = sorted({*range(X.shape[-1])}.difference(self._levels)) if free is None else list(free)
        if torch.is_grad_enabled() or unpack_dual(X).tangent is not None:
            return Evaluate.apply(rows, self, wrt, box, free, remember).view(X.shape[:-1])
        rows, inverse = _distinct(rows.detach()) if rows.shape[0] > 1 else (rows.detach(), slice(None))
        if wrt:
            values = self._derivative(rows, wrt, box, free)
        else:
            values = self._recall(rows) if remember else self._run(self._callable, rows, rows.shape[:1]).detach()
        return self.require_finite(values, rows, bool(wrt))[inverse].view(X.shape[:-1])

    def slopes(self, X: Tensor, wrt: Wrt, columns: tuple[int, ...], box: Tensor, free: list[int]) -> Tensor:
        """The slope of the derivative `wrt` in each of the columns, as a leading dimension. They have no gradient."""
        if self._callable is None or X.numel() == 0:
            return torch.stack([self(X, tuple(sorted((*wrt, column))), box, free) for column in columns])
        with torch.inference_mode(False), torch.no_grad():
            rows, inverse = _distinct(X.detach().reshape(-1, X.shape[-1]).clone())
            slopes = self.require_finite(self._slopes(rows, wrt, list(columns), box, free, 0, None), rows, True)
        return slopes[inverse].T.unflatten(1, X.shape[:-1])

    def error(self, wrt: Wrt) -> float:
        """A generous bound on what differencing costs the derivative `wrt`, once that has been taken."""
        if self._surveyed is None or self._surveyed[1].isdisjoint(wrt) or (self._gradient and len(wrt) == 1):
            return 0.0
        return self._surveyed[0].error(wrt)

    def unchecked(self, X: Tensor, gradient: bool = False) -> Any:
        """Whatever it returns for `m x d` rows."""
        if self._callable is not None:
            return self._result(self._gradient if gradient else self._callable, X)
        if isinstance(self.constants, dict):
            return {name: np.full(len(X), number) for name, number in self.constants.items()}
        return X.new_tensor(self.constants or self.constant).expand(len(X), *np.shape(self.constants))

    def _result(self, function: Any, X: Tensor) -> Any:
        rows: Any = self._levels.nearest(X) if self._levels else X
        if self._takes == "frame":
            rows = self._levels.to_frame(rows, self._names)
        elif self._takes == "array":
            rows = rows.detach().cpu().numpy().copy()
        else:
            rows = rows.clone(memory_format=torch.contiguous_format)
        try:
            result = function(rows)
        except Exception as error:
            error.add_note(
                f"{self.name} raised this on {len(X)} float64 rows of {X.shape[1]} columns. It must map an (m, d) "
                f"{self._takes} to m values; for NumPy use KnownBoundary.from_numpy, and for names from_frame."
            )
            raise
        if result is None:
            raise TypeError(f"{self.name} returned None. It must return one value per row.")
        return result

    def _run(self, function: Any, X: Tensor, shape: tuple[int, ...]) -> Tensor:
        if function is None:
            raise ValueError(
                f"{self.name} is {len(self.constants)} numbers, but the model has one output. Give one number. For a "
                "table of values, use BoundarySamples(X, y)."
            )
        result = self._result(function, X)
        if self._takes == "frame" and len(shape) == 2:  # A column that is left out is fixed, or is differenced.
            result = in_column_order(result, f"The gradient of {self.name}", self._names, partial=True)
        if not isinstance(result, Tensor):
            is_plain = type(result) is np.ndarray and result.dtype.kind == "f"
            result = torch.from_numpy(np.array(result if is_plain else as_array(result, self.name)))
        if result.is_complex():
            raise TypeError(f"{self.name} returned complex numbers. It must return real ones.")
        if result.shape not in (shape, (*shape, 1)):
            raise ValueError(
                f"{self.name} returned shape {tuple(result.shape)} for {len(X)} rows, but must return {shape}. "
                "Index columns as x[:, j]; for a constant, pass the number itself."
            )
        return result.reshape(shape).to(X)

    def _values(self, X: Tensor) -> Tensor:
        return self._run(self._callable, X, (len(X),)).detach()

    def _recall(self, X: Tensor) -> Tensor:
        keys = X.contiguous().cpu().numpy().view(f"V{8 * X.shape[1]}").ravel().tolist()
        known = self._remembered
        values = np.array([known.get(key, np.nan) for key in keys])
        new = np.flatnonzero(np.isnan(values))
        if len(new):
            values[new] = self._values(X[new]).cpu().numpy()
            if len(known) + len(new) > REMEMBERED_ROWS:
                self._remembered = known = {}
            known.update((keys[row], values[row]) for row in new[:REMEMBERED_ROWS])
        return torch.from_numpy(values).to(X)

    def _trace(self, X: Tensor) -> Trace | None:
        """The function's values with their graph, or None if it does not run under autograd."""
        if not self.is_traceable:
            return None
        with torch.enable_grad(), contextlib.suppress(RuntimeError):  # Such as a call of .numpy() inside it.
            leaf = X.detach().clone().requires_grad_()
            return leaf, self._run(self._callable, leaf, (len(X),))
        return None

    def _survey(self, X: Tensor, box: Tensor, free: list[int]) -> tuple[Differences, set[int]]:
        """The differences for this box, and the columns that need them: autograd misses a part done in SciPy."""
        if (last := self._surveyed) and last[0].box.device == box.device:
            # A module's box moves with every call, which matters only to the differences of a noisy function.
            reach = 0 if last[1] and last[0].noise > 1e-13 else last[0].box.diff(dim=0) / 4
            if ((box - last[0].box).abs() <= reach).all():
                return last

        def gradients(rows: Tensor, free: list[int] = free) -> Tensor:
            return self._run(self._gradient, rows, rows.shape)[:, free] @ (box[1] - box[0])[free]

        differences = Differences(self._values if self._gradient is None else gradients, box, free, X[0])
        everything = free
        free = differences.columns
        probes = differences.probes
        untraced = set(free)
        if self.is_traceable and math.isfinite(differences.range):
            traced = _autograd(self._trace(probes), (), probes)[:, free]
            columns = torch.tensor(free, device=X.device).repeat(len(probes))
            found = differences.slopes(self._values, probes.repeat_interleave(len(free), 0), columns, box, 1)
            gaps = (traced - found.view_as(traced)).abs() - 1e-5 * traced.abs().nan_to_num(0.0, 0.0).amax(0)
            wrong = (gaps > X.new_tensor([differences.error((j,)) / 2 for j in free])).any(0) & differences.sees_slopes
            untraced = set(itertools.compress(free, wrong | gaps.isnan().all(0)))
        untraced |= set(everything).difference(free) if untraced else set()
        self._surveyed = (differences, untraced) if math.isfinite(differences.range) else None  # A fault may pass.
        return differences, untraced

    def _slopes(
        self, X: Tensor, wrt: Wrt, columns: list[int], box: Tensor, free: list[int], order: int, trace: Trace | None
    ) -> Tensor:
        """The `m x len(columns)` slopes of the derivative `wrt`: exact where possible, else differenced.

        `order` is the number of nested differences in the whole derivative, or 0 if this is the outermost.
        """
        if self._gradient is not None and not wrt:
            slopes = self._run(self._gradient, X, X.shape)[:, columns]
        else:
            is_traced = self._survey(X, box, free)[1].isdisjoint((*wrt, *columns))
            slopes = _autograd((trace or self._trace(X)) if is_traced else None, wrt, X)[:, columns]
        if math.isfinite(slopes.sum()):
            return slopes
        order = order or len(wrt) + (self._gradient is None) or 1
        chosen = torch.tensor(columns, device=X.device)

        def lower(stencil: Tensor) -> Tensor:
            distinct, inverse = _distinct(stencil)
            return self._derivative(distinct, wrt, box, free, order)[inverse]

        for rows, k in (part.T for part in (~slopes.isfinite()).nonzero().split(min(20_000, 1_000_000 // X.shape[1]))):
            slopes[rows, k] = self._survey(X, box, free)[0].slopes(lower, X[rows], chosen[k], box, order)
        return slopes

    def _derivative(self, X: Tensor, wrt: Wrt, box: Tensor, free: list[int], order: int = 0) -> Tensor:
        return self._slopes(X, wrt[:-1], [wrt[-1]], box, free, order, None)[:, 0] if wrt else self._values(X)

    def require_finite(self, values: Tensor, X: Tensor, differentiated: bool) -> Tensor:
        if not math.isfinite(values.sum()):
            row = (~values.isfinite()).nonzero()[0, 0]
            raise ValueError(
                f"{self.name} has no finite {'derivative' if differentiated else 'value'} at {X[row].tolist()}. It "
                "must be finite wherever the inputs project onto it, where boundaries meet too: return its limit "
                "there. If it is known on only a part, use BoundarySamples(X, y)."
            )
        return values


def _autograd(trace: Trace | None, wrt: Wrt, X: Tensor) -> Tensor:
    """The `m x d` gradient of the derivative `wrt`, or NaN where autograd cannot give it."""
    if trace is not None:
        leaf, current = trace
        with torch.enable_grad(), contextlib.suppress(RuntimeError):  # The values left the graph.
            columns: tuple[Any, ...] = (*wrt, slice(None))
            for column in columns:
                (slopes,) = torch.autograd.grad(current, leaf, torch.ones_like(current), True, bool(wrt))
                current = slopes[:, column]
            return current.detach()
    return torch.full_like(X, torch.nan)


class Evaluate(torch.autograd.Function):
    """Keeps the user's function out of the graph, and differentiates it only when asked."""

    @staticmethod
    def forward(
        ctx: Any, X: Tensor, function: KnownFunction, wrt: Wrt, box: Tensor, free: list[int], remember: bool
    ) -> Tensor:
        ctx.save_for_backward(X)
        may_trace = function.is_traceable and not (wrt or remember)
        rows, inverse = _distinct(X.detach()) if may_trace else (X.detach(), None)
        trace = function._trace(rows) if may_trace else None
        ctx.request = function, wrt, box, free, rows, inverse, trace
        if trace is None:
            return function(X.detach(), wrt, box, free, remember).clone()
        return function.require_finite(trace[1].detach().clone(), rows, False)[inverse]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (X,) = ctx.saved_tensors
        function, wrt, box, free, rows, inverse, trace = ctx.request
        slopes = torch.zeros_like(X)
        if torch.is_grad_enabled() or upstream.ndim > 1:  # A higher derivative will follow, or there are many outputs.
            for column in free:
                higher = function(X, tuple(sorted((*wrt, column))), box, free)
                slopes[:, column] = (upstream * higher).sum_to_size(len(X))
            return slopes, None, None, None, None, None
        if free and upstream.any():
            used: Any = slice(None)
            if trace is None:  # GPyTorch also sends the training rows, and discards the result.
                used = upstream.nonzero()
                rows, inverse = _distinct(X[used[:, 0]])
            found = function._slopes(rows, wrt, free, box, free, 0, trace)
            slopes[used, free] = function.require_finite(found, rows, True)[inverse]
        return upstream[:, None] * slopes, None, None, None, None, None


@cache
def _multipliers(dim: int) -> np.ndarray:
    return np.cumprod(np.full(dim, 0x9E3779B97F4A7C15, dtype=np.uint64))


def _distinct(X: Tensor) -> tuple[Tensor, Any]:
    """The distinct rows, and the index that restores `X`. Sorting hashes is far quicker than sorting rows."""
    rows = X.cpu().numpy()
    bits = rows.view(np.uint64)
    multipliers = _multipliers(rows.shape[1])
    ordered = np.sort(bits @ multipliers)
    if (ordered[1:] != ordered[:-1]).all():
        return X, slice(None)
    hashes = (bits ^ (bits >> np.uint64(32))) @ multipliers  # Round numbers differ only in their high bits.
    _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    if not np.array_equal(rows[first[inverse]], rows):
        _, first, inverse = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    return X[first], inverse
