"""Guarded calls to a function that the user supplied: checked, de-duplicated and differentiable."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.boundaries.differences import difference
from gpytorch_kb.inputs import Wrt, as_tensor

REMEMBERED_ROWS = 50_000


class KnownFunction:
    """A number or a function of raw input rows, with derivatives of any order.

    It is not a module and it deep-copies to itself, so the user's callable is never copied,
    trained or cast. The callable gets its own copy of each batch of rows.
    """

    def __init__(self, value: Any, name: str, numpy: bool = False, gradient: Callable | None = None) -> None:
        self.name, self._numpy, self._gradient = name, numpy, gradient
        self._callable = value if callable(value) else None
        self.constant: float | None = None
        if not callable(value):
            if value is None or isinstance(value, str) or np.size(value) != 1 and np.shape(value) != (1,):
                raise TypeError(f"{name} is {value!r}. Give one number, or a function from (m, d) rows to m values.")
            self.constant = as_tensor(value, name).item()
        if gradient is not None and not callable(gradient):
            raise TypeError(f"gradient is {gradient!r}. Give a function from (m, d) rows to (m, d) gradients.")
        self._remembered: dict[bytes, float] = {}

    def __deepcopy__(self, memo: dict) -> KnownFunction:
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_remembered": {}}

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
        rows = X.reshape(-1, X.shape[-1])
        free = range(X.shape[-1]) if free is None else free
        return _Evaluate.apply(rows, self, wrt, box, free, remember).view(X.shape[:-1])

    def _run(self, function: Any, X: Tensor, shape: tuple[int, ...]) -> Tensor:
        try:
            result = function(X.detach().cpu().numpy().copy() if self._numpy else X.clone())
        except Exception as error:
            error.add_note(
                f"{self.name} raised this on {len(X)} float64 rows of {X.shape[1]} columns. It must map an (m, d) "
                "tensor to m values; for a NumPy function use KnownBoundary.from_numpy."
            )
            raise
        if result is None:
            raise TypeError(f"{self.name} returned None. It must return one value per row.")
        result = result if isinstance(result, Tensor) else torch.from_numpy(np.array(result))
        if result.is_complex():
            raise TypeError(f"{self.name} returned complex numbers. It must return real ones.")
        if result.shape not in (shape, (*shape, 1)):
            raise ValueError(
                f"{self.name} returned shape {tuple(result.shape)} for {len(X)} rows, but must return {shape}. "
                "Index columns as x[:, j]; for a constant, pass the number itself."
            )
        return result.reshape(shape).to(X)

    def _values(self, X: Tensor) -> Tensor:
        return _on_distinct_rows(lambda rows: self._run(self._callable, rows, (len(rows),)).detach(), X)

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

    def _autograd(self, X: Tensor, wrt: Wrt) -> Tensor:
        """The `m x d` gradient of the derivative `wrt`, or NaN where autograd cannot give it."""
        unknown = torch.full_like(X, torch.nan)
        with torch.enable_grad():
            X = X.detach().requires_grad_()
            try:
                current = self._run(self._callable, X, (len(X),))
                for column in (*wrt, slice(None)):
                    current = torch.autograd.grad(current.sum(), X, create_graph=bool(wrt))[0][:, column]
            except RuntimeError:  # It left the graph, for instance through NumPy.
                return unknown
        return current.detach()

    def _slopes(self, X: Tensor, wrt: Wrt, columns: Sequence[int], box: Tensor, order: int = 0) -> Tensor:
        """The `m x len(columns)` slopes of the derivative `wrt`: exact where possible, else differenced."""
        if self._gradient is not None and not wrt:
            slopes = self._run(self._gradient, X, tuple(X.shape))[:, list(columns)]
        elif self._numpy:
            slopes = X.new_full((len(X), len(columns)), torch.nan)
        else:
            slopes = self._autograd(X, wrt)[:, list(columns)]
        order = order or len(wrt) + (self._gradient is None) or 1
        missing = ~slopes.isfinite()
        for k in missing.any(0).nonzero().flatten().tolist():
            slopes[missing[:, k], k] = difference(
                lambda rows: self._derivative(rows, wrt, box, order), X[missing[:, k]], columns[k], box, order
            )
        return slopes

    def _derivative(self, X: Tensor, wrt: Wrt, box: Tensor, order: int = 0) -> Tensor:
        if not wrt:
            return self._values(X)
        return _on_distinct_rows(lambda rows: self._slopes(rows, wrt[:-1], wrt[-1:], box, order)[:, 0], X)

    def _require_finite(self, values: Tensor, X: Tensor, differentiated: bool) -> Tensor:
        if not values.sum().isfinite():
            row = (~values.isfinite()).nonzero()[0, 0]
            raise ValueError(
                f"{self.name} has no finite {'derivative' if differentiated else 'value'} at {X[row].tolist()}. It "
                "must be finite wherever the inputs project onto it, where boundaries meet too: return its limit there."
            )
        return values


class _Evaluate(torch.autograd.Function):
    """Keeps the user's function out of the graph, and differentiates it only when asked."""

    @staticmethod
    def forward(
        ctx: Any, X: Tensor, function: KnownFunction, wrt: Wrt, box: Tensor, free: Sequence[int], remember: bool
    ) -> Tensor:
        ctx.save_for_backward(X)
        ctx.request = function, wrt, box, list(free)
        rows = X.detach()
        recall = remember and not wrt
        values = _on_distinct_rows(function._recall, rows) if recall else function._derivative(rows, wrt, box)
        return function._require_finite(values, rows, bool(wrt))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (X,) = ctx.saved_tensors
        function, wrt, box, free = ctx.request
        slopes = torch.zeros_like(X)
        if torch.is_grad_enabled():  # A higher derivative will follow.
            for column in free:
                slopes[:, column] = function(X, tuple(sorted((*wrt, column))), box, free)
        elif free and upstream.any():
            used = upstream.nonzero()  # GPyTorch also sends the training rows, and discards the result.
            rows = X[used[:, 0]]
            found = _on_distinct_rows(lambda distinct: function._slopes(distinct, wrt, free, box), rows)
            slopes[used, free] = function._require_finite(found, rows, True)
        return upstream[:, None] * slopes, None, None, None, None, None


def _on_distinct_rows(function: Callable[[Tensor], Tensor], X: Tensor) -> Tensor:
    """`function(X)`, computed once per distinct row. Sorting hashes is far quicker than sorting rows."""
    rows = X.cpu().numpy()
    bits = rows.view(np.uint64)
    multipliers = np.cumprod(np.full(rows.shape[1], 0x9E3779B97F4A7C15, dtype=np.uint64))
    hashes = (bits ^ (bits >> np.uint64(32))) @ multipliers
    ordered = np.sort(hashes)
    if (ordered[1:] != ordered[:-1]).all():
        return function(X)
    _, first, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    if not np.array_equal(rows[first[inverse]], rows):
        _, first, inverse = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    return function(X[first])[inverse]
