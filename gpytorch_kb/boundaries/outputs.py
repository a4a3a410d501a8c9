"""A boundary of several outputs, as a boundary of one of them or of a batch."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.boundaries.differences import Differences
from gpytorch_kb.boundaries.function import Evaluate, KnownFunction
from gpytorch_kb.boundaries.samples import BoundarySamples
from gpytorch_kb.inputs import Names, Wrt, as_array, column_index, in_column_order

CALL_ENTRIES = 500_000
"""The most values asked of a function at once."""
KEPT_ENTRIES = 25_000_000


class ForOutputs:
    """A boundary or samples, in a model with `count` outputs. Batches of those share its calls."""

    def __init__(self, known: Any, count: int, names: Names) -> None:
        self.known = known
        self.count = count
        is_table = isinstance(known, BoundarySamples) and known.y.ndim > 1
        if count == 1 and (is_table or not {0, *(names or ())}.issuperset(known.outputs or ())):
            raise ValueError(f"{known} is for other outputs, but the model has one. Give train_Y a column for each.")
        chosen = [column_index(c, f"{known}", count, names, "outputs") for c in known.outputs or ()]
        if known.outputs is not None and (not chosen or len(set(chosen)) < len(chosen)):
            raise ValueError(f"{known} must name at least one output, and none twice.")
        self.covered = np.array(chosen or range(count))
        self.place = np.full(count, -1)
        self.place[self.covered] = np.arange(len(self.covered))
        self.names = names and tuple(names[output] for output in self.covered)
        self.forget()
        self.differences: Differences | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_kept": []}

    def within(self, outputs: Sequence[int]) -> "ForOutputs":
        """For a model of only these outputs."""
        subset = copy.copy(self)
        subset.place = self.place[list(outputs)]
        return subset

    def _table(self, result: Any, X: Tensor, name: str, last: tuple[int, ...] = ()) -> Tensor:
        """`m x covered x last` values, from those of the outputs covered or of them all."""
        if not isinstance(result, Tensor):
            result = list(result.values()) if isinstance(result, dict) and not self.names else result
            result = torch.from_numpy(as_array(result if last else in_column_order(result, name, self.names), name))
        shape = (len(X), len(self.covered), *last)
        if result.shape == (len(X), self.count, *last) and len(self.covered) < self.count:
            result = result[:, self.covered]
        if result.shape != shape and not (shape[1] == 1 and result.shape == (len(X), *last)):
            raise ValueError(
                f"{name} gave shape {tuple(result.shape)}, but needs {shape}: a column for each output. If it is of "
                "only some of them, name those in outputs=."
            )
        return result.reshape(shape).to(X)

    def values(self, X: Tensor, gradient: bool = False, chosen: Any = slice(None)) -> Tensor:
        function = self.known.function
        last = X.shape[1:] if gradient else ()
        if function.constant is not None:
            return X.new_full((1, 1), function.constant).expand(len(X), len(self.covered))[:, chosen]
        size = max(1, CALL_ENTRIES // len(self.covered))
        for start in range(0, max(len(X), 1), size):
            x = X[start : start + size]
            part = self._table(function.unchecked(x, gradient), x, function.name, last)[:, chosen]
            if not start:
                found = X.new_empty(len(X), *part.shape[1:])
            found[start : start + size] = part
        return found

    def _from_array(self, place: int, gradient: bool, X: np.ndarray) -> Tensor:
        return self.values(torch.from_numpy(X), gradient, [place])[:, 0]

    def samples(self) -> Tensor:
        y = self.known.y
        labels = self.known.output_names
        y = dict(zip(labels, y.view(len(y), -1).cpu().T, strict=True)) if labels and self.names else y
        return self._table(y, self.known.X, "The samples' y")

    def of_one(self, output: int) -> Any:
        if self.count == 1:
            return self.known
        one = copy.copy(self.known)
        place = int(self.place[output])
        one.outputs = None
        if isinstance(one, BoundarySamples):
            one.y = self.samples()[:, place]
        elif (function := one.function).constants is not None:
            one.function = KnownFunction(self.values(torch.zeros(1, 1, dtype=torch.float64))[0, place], function.name)
        elif function.is_traceable and function.constant is None:
            one.function = KnownFunction(partial(self.values, chosen=[place]), function.name)
        elif function.constant is None:
            gradient = partial(self._from_array, place, True) if function.has_gradient else None
            one.function = KnownFunction(partial(self._from_array, place, False), function.name, "array", gradient)
        return one

    def of_batch(self, outputs: np.ndarray) -> Any:
        batch = copy.copy(self.known)
        if not isinstance(batch, BoundarySamples):
            batch.function = _BatchFunction(self, torch.from_numpy(self.place[outputs]))
        return batch

    def _derivative(self, wrt: Wrt, box: Tensor, order: int, X: Tensor) -> Tensor:
        """Its `covered x m` values."""
        if len(wrt) == 1 and self.known.function.has_gradient:
            return self.values(X, True)[..., wrt[0]].T
        if not wrt:
            return self.values(X).T
        if self.differences is None or not self.differences.box.equal(box):
            free = self.known.varied(X.shape[1])
            some = slice(None, None, 7)
            self.differences = Differences(lambda x: self.values(x, chosen=some).sum(1), box, free, X[0])
        columns = torch.full((len(X),), wrt[-1], device=X.device)
        return self.differences.slopes(partial(self._derivative, wrt[:-1], box, order), X, columns, box, order)

    def derivative(self, X: Tensor, wrt: Wrt, box: Tensor, places: Tensor) -> Tensor:
        """Of the outputs at `places`. The last few calls are kept, since the next batch will ask for the same rows."""
        keys = [(wrt, row) for row in X.contiguous().cpu().numpy().view(f"V{8 * X.shape[1]}").ravel().tolist()]
        for rows, found in self._kept:
            if all(key in rows for key in keys):
                return found[places][:, [rows[key] for key in keys]]
        found = self._derivative(wrt, box, len(wrt), X).detach()
        self.known.function.require_finite(found.sum(0), X, bool(wrt))
        if len(places) < len(self.covered):
            self._kept.append(({key: row for row, key in enumerate(keys)}, found))
            while len(self._kept) > 40 or sum(kept.numel() for _, kept in self._kept[:-1]) > KEPT_ENTRIES:
                del self._kept[0]
        return found[places]

    def forget(self) -> None:
        self._kept: list[tuple[dict, Tensor]] = []


class _BatchFunction(KnownFunction):
    """It maps `P x n x d` points to `P x k x 1 x n` values, and `... x 1 x 1 x n x d` to `... x k x 1 x n`.

    The dimension after the outputs is for the members of an average.
    """

    def __init__(self, source: ForOutputs, places: Tensor) -> None:
        super().__init__(self, source.known.function.name)
        self.source = source
        self.places = places
        self._callable = None
        self.is_traceable = False

    def __call__(
        self, X: Tensor, wrt: Wrt, box: Tensor, free: Sequence[int] | None = None, remember: bool = False
    ) -> Tensor:
        if X.ndim > 2:
            leading = X.shape[:1] if X.ndim == 3 else X.shape[:-4]
            values = self(X.reshape(-1, X.shape[-1]), wrt, box, free)
            return values.unflatten(1, (*leading, 1, X.shape[-2])).movedim(0, -3)
        if not len(X):
            return X.new_empty(len(self.places), 0)
        if X.requires_grad and torch.is_grad_enabled():
            return Evaluate.apply(X, self, wrt, box, free, False)
        return self.source.derivative(X.detach(), wrt, box, self.places)

    def error(self, wrt: Wrt) -> float:
        """That of a sum of some of the outputs, so it is more generous still."""
        is_given = self.source.known.function.has_gradient and len(wrt) == 1
        return 0.0 if is_given or self.source.differences is None else self.source.differences.error(wrt)
