"""Propose, run, refit."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, as_completed
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from gpytorch_kb.design.ledger import Ledger
from gpytorch_kb.design.optimal import v_optimal
from gpytorch_kb.inputs import ArrayLike, as_count, as_points, as_tensor, as_values
from gpytorch_kb.models.gp import KnownBoundaryGP
from gpytorch_kb.models.observations import observe
from gpytorch_kb.models.runs import Runs

HOPELESS = 10
"""If this many runs fail before any succeeds, the simulator is taken to be broken."""
_STOPPED = (KeyboardInterrupt, BrokenExecutor, CancelledError)


def _run_detached(simulator: Callable[[Tensor], Any], x: Tensor) -> Any:
    """A result that carries an autograd graph could not be sent back from another process."""
    result = simulator(x)
    if isinstance(result, tuple | list):
        return [part.detach() if isinstance(part, Tensor) else part for part in result]
    return result.detach() if isinstance(result, Tensor) else result


class _Campaign:
    def __init__(self, model: KnownBoundaryGP, ledger: Ledger, progress: tqdm) -> None:
        self.start, self.ledger, self.progress = model.emulator, ledger, progress

    def _runs(self, entries: list[dict[str, Any]]) -> Runs:
        X, Y, gradients = (torch.stack([entry[key] for entry in entries]) for key in ("x", "value", "gradient"))
        return Runs(X, Y, torch.full_like(Y, self.start.new_variance), gradients).to(self.start.runs.X.device)

    def refit(self) -> KnownBoundaryGP:
        finished = self.ledger.having("value")
        runs = self.start.runs.plus(self._runs(finished)) if finished else self.start.runs
        return KnownBoundaryGP._from_emulator(
            self.start.rebuilt(runs, copy.deepcopy(self.start.hyper), keep_bounds=True)
        ).fit()

    def _read(self, x: Tensor, result: Any) -> dict[str, Any]:
        value, slopes = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
        if value is None or (value := as_tensor(value, "Its value").cpu()).numel() != 1:
            raise ValueError(f"It returned {result!r}, but must return one value, or a value and a gradient.")
        found: dict[str, Any] = {"value": value.reshape(()), "gradient": x * torch.nan}
        if slopes is not None:
            try:
                gradient = as_points(slopes, "Its gradient", len(x), self.start.names, allow_nan=True)
                found["gradient"] = as_values(gradient.flatten(), "Its gradient", len(x), True, "inputs").cpu()
            except (TypeError, ValueError) as error:
                found["unusable gradient"] = str(error)
        observe(self._runs([{"x": x, **found}]), self.start.knowledge)  # It may lie on a boundary and disagree.
        return found

    def record(self, entry: dict[str, Any], result: Callable[[], Any]) -> None:
        try:
            entry.update(self._read(entry["x"], result()))
        except _STOPPED:
            raise
        except Exception as error:
            entry["failure"] = f"{type(error).__name__}: {error}"
        self.ledger.save()
        self.progress.update()
        if "failure" in entry:
            self.progress.set_postfix(failed=len(self.ledger.having("failure")))

    def run_waiting(self, simulator: Callable[[Tensor], Any], executor: Executor | None) -> None:
        if executor is None:
            for entry in self.ledger.waiting:
                self.record(entry, partial(simulator, entry["x"][None].clone()))
            return
        futures: dict[Future, dict[str, Any]] = {}
        try:
            for entry in self.ledger.waiting:
                futures[executor.submit(_run_detached, simulator, entry["x"][None].clone())] = entry
            for future in as_completed(futures):
                self.record(futures[future], future.result)
        except _STOPPED:
            # Runs under way are paid for, so wait for them. A second Ctrl-C gives them up.
            under_way = [future for future, entry in futures.items() if len(entry) == 1 and not future.cancel()]
            for future in as_completed(under_way):
                if not isinstance(future.exception(), _STOPPED):
                    self.record(futures[future], future.result)
            raise

    def require_hope(self) -> None:
        failed = self.ledger.having("failure")
        if len(failed) >= HOPELESS and not self.ledger.having("value"):
            self.ledger.forget_if_all_failed()
            raise ValueError(
                f"All {len(failed)} runs failed, the first with {failed[0]['failure']} The simulator gets a 1 x d "
                "tensor and must return a value, or a value and a gradient. A process pool must be able to pickle it."
            )


def sequential_design(
    model: KnownBoundaryGP,
    simulator: Callable[[Tensor], Any],
    n: int,
    batch_size: int = 1,
    executor: Executor | None = None,
    checkpoint: str | os.PathLike | None = None,
    *,
    mc_points: ArrayLike = None,
    seed: int = 0,
) -> KnownBoundaryGP:
    """Spend `n` simulator runs in V-optimal batches, refitting after each, and return a new, fitted model.

    A run that raises or returns NaN counts towards `n`, is named in a warning, and is not proposed
    again. On Ctrl-C or a broken executor, runs under way are awaited. Then, with a checkpoint, the
    interruption is raised; without one, the model so far is returned with a warning.

    Args:
        model: The starting point, with or without runs. It is not changed.
        simulator: Maps one run, a `1 x d` tensor, to its value or to `(value, gradient)`.
        n: The number of further runs.
        batch_size: The runs proposed at a time.
        executor: Any `concurrent.futures` executor, such as a process pool or Dask's `client.get_executor()`.
        checkpoint: A file that gets each run as it finishes. The same call then resumes from it.
        mc_points: As for `v_optimal`.
        seed: Seeds the designs.

    Example:
        >>> empty = KnownBoundaryGP(None, None, bounds=[[0.0], [3.0]])
        >>> len(sequential_design(empty, lambda x: x[:, 0].sin(), 6, batch_size=3).train_targets)
        6
    """
    if not isinstance(model, KnownBoundaryGP) or model.emulator.fantasies or not callable(simulator):
        raise TypeError("sequential_design takes a KnownBoundaryGP that is not a fantasy, then a function to run.")
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            f"executor is {executor!r}, not a concurrent.futures executor. For Dask, use client.get_executor()."
        )
    n, batch_size = as_count(n, "n", least=0), as_count(batch_size, "batch_size")
    if mc_points is not None:
        mc_points = as_points(mc_points, "mc_points", model.bounds.shape[1], model.input_names)
    ledger = Ledger(model, checkpoint)
    with tqdm(total=n, initial=len(ledger.entries) - len(ledger.waiting), unit="run") as progress:
        campaign = _Campaign(model, ledger, progress)
        try:
            campaign.run_waiting(simulator, executor)
            while (proposed := len(ledger.entries)) < n:
                current, failed = campaign.refit(), [entry["x"].tolist() for entry in ledger.having("failure")]
                gradients = not current.emulator.runs.gradients.isnan().all()
                count = min(batch_size, n - proposed)
                ledger.propose(v_optimal(current, count, gradients, mc_points, seed * 100_003 + proposed, failed))
                campaign.run_waiting(simulator, executor)
                campaign.require_hope()
            final = campaign.refit()
        except _STOPPED as reason:
            if checkpoint is not None:
                ledger.save()
                raise
            kept = len(ledger.having("value"))
            warnings.warn(
                f"Stopped by {type(reason).__name__}. The model has the {kept} runs that finished.", stacklevel=2
            )
            final = campaign.refit()
    for entry in ledger.having("failure"):
        warnings.warn(f"The run at {entry['x'].tolist()} failed, and was left out. {entry['failure']}", stacklevel=2)
    for entry in ledger.having("unusable gradient"):
        warnings.warn(
            f"Only the value of the run at {entry['x'].tolist()} was used. {entry['unusable gradient']}", stacklevel=2
        )
    ledger.forget_if_all_failed()
    return final
