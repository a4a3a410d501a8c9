"""Run the simulator, here or on an executor, and get every result into the ledger."""

import math
import signal
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from gpytorch_kb.design.ledger import Entry, Ledger
from gpytorch_kb.inputs import Names, as_outputs, as_points, as_tensor, as_values, in_column_order

STREAK = 10
"""This many failures in a row are put down to the simulator, and not to their inputs."""


class Shape(NamedTuple):
    """What the model calls its inputs and outputs. `outputs` is 0 for a model of one output."""

    names: Names
    outputs: int
    output_names: Names


def _read(result: Any, dim: int, shape: Shape) -> Entry:
    names, count, output_names = shape
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    is_pair = is_pair and not (count == 2 and all(np.prod(np.shape(part)) == 1 for part in result))
    value, slopes = result if is_pair else (result, None)
    if isinstance(value, Mapping) and not output_names:
        raise ValueError(
            f"It returned {result!r}, but the model's outputs have no names. Start from a train_Y that has them, such "
            f"as pd.DataFrame(columns={list(value)})."
        )
    if value is not None:
        value = as_tensor(in_column_order(value, "Its value", output_names, partial=True), "Its value", bool(count))
    if value is None or value.numel() != (count or 1) or value.isnan().all():
        wanted = f"{count} values" if count else "one value (for k, start from a train_Y of shape (0, k))"
        raise ValueError(f"It returned {result!r}, but must return {wanted}, or that and a gradient.")
    outcome: Entry = {
        "value": value.flatten().tolist() if count else value.item(),
        "gradient": None if count else [math.nan] * dim,
    }
    if slopes is not None:
        try:
            if count:
                outcome["gradient"] = as_outputs(
                    as_tensor(slopes, "Its gradient", True).squeeze(), "Its gradient", count, dim, None
                ).tolist()
            else:
                gradient = as_points(slopes, "Its gradient", dim, names, allow_nan=True)
                outcome["gradient"] = as_values(gradient.flatten(), "Its gradient", dim, True, "inputs").tolist()
        except Exception as error:
            outcome["unusable gradient"] = str(error)
    return outcome


def _blame(error: BaseException) -> Entry:
    """A `failure` of the run, or a `stop`, which says nothing about its input."""
    if getattr(error, "returncode", None) in (-signal.SIGINT, 128 + signal.SIGINT):  # Ctrl-C killed a subprocess.
        return {"stop": KeyboardInterrupt(str(error))}
    if isinstance(error, BrokenExecutor | CancelledError) or not isinstance(error, Exception):
        return {"stop": error}
    return {"failure": f"{type(error).__name__}: {error}"}


def _attempt(simulator: Callable[[Tensor], Any], x: list[float], shape: Shape, batch: str) -> Entry:
    """Plain numbers go both ways, since a tensor dies with its process. `batch` keeps Dask from reusing a failure."""
    try:
        return _read(simulator(torch.tensor([x], dtype=torch.float64)), len(x), shape)
    except BaseException as error:
        return _blame(error)


def _submit_here(function: Callable[..., Entry], *arguments: Any) -> Future:
    future: Future = Future()
    future.set_result(function(*arguments))
    return future


@dataclass
class Runner:
    simulator: Callable[[Tensor], Any]
    executor: Executor | None
    shape: Shape
    check: Callable[[Entry], None]
    """Raises if the model cannot take a finished run."""
    ledger: Ledger
    progress: tqdm
    _under_way: dict[Future, Entry] = field(default_factory=dict)
    _streak: list[Entry] = field(default_factory=list)
    """The first tries that have failed since the last success."""

    def _outcomes(self) -> Iterator[tuple[Entry, Entry]]:
        """Each run as it ends. It stays under way until the caller has dealt with it, so Ctrl-C cannot drop it."""
        ended: SimpleQueue[Future] = SimpleQueue()
        for future in self._under_way:  # as_completed waits for ever on a future that a pool's shutdown cancelled.
            future.add_done_callback(ended.put)
        while self._under_way:
            future = ended.get()
            entry = self._under_way[future]
            fault = CancelledError("The executor cancelled a run.") if future.cancelled() else future.exception()
            outcome = future.result() if fault is None else _blame(fault)
            if "value" in outcome:
                try:
                    self.check(entry | outcome)
                except Exception as error:
                    outcome = _blame(error)
            yield entry, outcome
            del self._under_way[future]

    def _record(self, entry: Entry, outcome: Entry, is_retry: bool) -> None:
        self.ledger.record(entry, outcome, is_retry)
        self.progress.n = len(self.ledger.having("value", "failure"))
        failed = len(self.ledger.having("failure"))
        self.progress.set_postfix({"failed": failed} if failed else {})

    def _require_no_streak(self, entry: Entry, is_first_try: bool) -> None:
        """Retries do not count, or inputs that really do fail would stop every resume."""
        if "value" in entry:
            self._streak.clear()
        elif is_first_try:
            self._streak.append(entry)
        if len(self._streak) >= STREAK:
            raise ValueError(
                f"All {STREAK} runs failed in a streak, the first with {self._streak[0]['failure']} "
                "The simulator gets a 1 x d tensor and must return a value, or a value and a gradient. A process "
                "pool must be able to pickle it. Once it works, resuming from a checkpoint retries these runs."
            )

    def _cancel(self) -> None:
        for future in self._under_way:
            future.cancel()

    def _run_round(self, entries: list[Entry], retries: list[Entry]) -> None:
        submit: Callable[..., Future] = _submit_here if self.executor is None else self.executor.submit
        first_tries = [entry for entry in entries if "round" not in entry]
        batch = uuid.uuid4().hex
        deaths = []
        try:
            self.ledger.begin(entries)
            for entry in entries:
                self._under_way[submit(_attempt, self.simulator, entry["x"], self.shape, batch)] = entry
            for entry, outcome in self._outcomes():
                if "stop" in outcome:
                    raise outcome["stop"]
                self._record(entry, outcome, entry in retries)
                self._require_no_streak(entry, entry in first_tries)
        except BaseException:
            if isinstance(self.executor, ThreadPoolExecutor | ProcessPoolExecutor):  # Dask would cancel started runs.
                self._cancel()
            for entry, outcome in self._outcomes():  # They are paid for. A second Ctrl-C gives them up.
                if "value" in outcome:  # What stopped the loop may be what made the others fail.
                    self._record(entry, outcome, is_retry=False)
                elif isinstance(outcome.get("stop"), SystemExit | BrokenExecutor):
                    deaths.append(entry)
            raise
        finally:
            self._cancel()
            for entry in entries:
                if entry.get("deaths") and entry not in deaths:
                    self.ledger.acquit(entry)

    def run(self, entries: list[Entry]) -> None:
        """Try each entry once. One that was under way when a process died runs alone, to show whether it did that."""
        due = self.ledger.due
        alone = [entry for entry in entries if self.executor is None or entry.get("deaths")]
        together = [entry for entry in entries if entry not in alone]
        for entry in alone:
            self._run_round([entry], due)
        if together:
            self._run_round(together, due)
