"""What the states of models with one output and with several have in common."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor

from gpytorch_kb.inputs import Wrt, across
from gpytorch_kb.kernels.rows import Rows, Segment, broadcast, join
from gpytorch_kb.kernels.squeeze import LOGARITHMIC
from gpytorch_kb.optimize import outside_inference_mode
from gpytorch_kb.processes.posterior import Posterior, condition
from gpytorch_kb.processes.process import Process

LABELS = "X", "Y", "noise", "dY"


class Fantasy(NamedTuple):
    """Observations that are imagined, or have a batch shape. They keep their gradients, and are never fitted."""

    X: Tensor
    Y: Tensor
    variance: Tensor
    gradients: Tensor | None


@dataclass(kw_only=True)
class State:
    """Data and hyperparameters, with the one cache of what follows from them.

    Several outputs are the last batch dimension of the process, and so of the fantasies.
    """

    fantasies: tuple[Fantasy, ...] = ()
    _cache: tuple[list[Any], dict[Callable, Any]] = field(default_factory=lambda: ([], {}))
    output_shape = ()  # type: tuple[int, ...]

    def fingerprint(self) -> list[Any]:
        raise NotImplementedError

    def given_runs(self) -> Process:
        raise NotImplementedError

    def row_noise(self, rows: Rows, variance: Tensor | None = None) -> Tensor:
        """The `... x N` noise of new rows: `variance`, or a further run's, on values, and any inferred on slopes."""
        raise NotImplementedError

    def copy(self, known: dict[Callable, Any] | None = None, **changes: Any) -> Self:
        """A state with its own copy of the hyperparameters, and with what is already `known` to follow from them."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cache": ([], {})}

    @outside_inference_mode
    def derived(self, compute: Callable[[Any], Any]) -> Any:
        """`compute(self)`, kept until a hyperparameter changes."""
        key, (cached_key, results) = self.fingerprint(), self._cache
        if key != cached_key:
            self._cache = key, (results := {})
        if compute not in results:
            with torch.no_grad():
                results[compute] = compute(self)
        return results[compute]

    def require_slopes_at(self, X: Tensor, wrts: list[Wrt]) -> None:
        """A logarithm puts 0 endlessly far away."""
        for own in (own for own in cast(Any, self).stored.modules() if hasattr(own, "of_member")):
            limits, columns = own.of_member(0).get("limits"), [c for wrt in wrts for c in across(wrt) or wrt]
            if limits is not None and ((limits == LOGARITHMIC) & (X <= 0))[:, columns].any():
                raise ValueError(
                    "A log input has no slope at its limit of 0. Ask within the runs' range, or pass log_inputs=()."
                )

    def _process(self) -> Process:
        process = self.given_runs()
        for fantasy in self.fantasies:
            process = self._imagine(process, fantasy)
        return process

    def process(self) -> Process:
        return self.derived(State._process)

    def _imagine(self, process: Process, fantasy: Fantasy) -> Posterior:
        rows, values = [Segment(fantasy.X)], [fantasy.Y]
        for column, slopes in enumerate(() if fantasy.gradients is None else fantasy.gradients.unbind(-1)):
            if (seen := ~slopes.isnan().reshape(-1, slopes.shape[-1]).any(0)).any():
                rows.append(Segment(fantasy.X if seen.all() else fantasy.X[..., seen, :], (column,)))
                values.append(slopes[..., seen])
        return condition(process, rows, join(values, -1, 1), self.row_noise(rows, fantasy.variance))

    def with_fantasy(self, fantasy: Fantasy) -> Self:
        process = self._imagine(self.process(), fantasy)
        known = {key: value for key, value in self._cache[1].items() if not isinstance(value, tuple)}  # Not modules.
        return self.copy(known | {State._process: process}, fantasies=(*self.fantasies, fantasy))

    def fantasies_on(self, device: torch.device) -> tuple[Fantasy, ...]:
        return tuple(Fantasy._make(part if part is None else part.to(device) for part in f) for f in self.fantasies)

    @property
    def batch_shape(self) -> torch.Size:
        shape = broadcast(self.output_shape, *(part.shape[:-1] for f in self.fantasies for part in (f.X[..., 0], f.Y)))
        return shape[: len(shape) - len(self.output_shape)]
