"""Run the simulator, here or on an executor, and get every result into the ledger."""

import math
import signal
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from gpytorch_kb.design.ledger import Entry, Ledger
from gpytorch_kb.inputs import Names, as_points, as_tensor, as_values


def _read(result: Any, dim: int, names: Names) -> Entry:
    value, slopes = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
    if value is None or (value := as_tensor(value, "Its value")).numel() != 1:
        raise ValueError(f"It returned {result!r}, but must return one value, or a value and a gradient.")
    outcome: Entry = {"value": value.item(), "gradient": [math.nan] * dim}
    if slopes is not None:
        try:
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


def _attempt(simulator: Callable[[Tensor], Any], x: list[float], names: Names, batch: str) -> Entry:
    """Plain numbers go both ways, since a tensor dies with its process. `batch` keeps Dask from reusing a failure."""
    try:
        return _read(simulator(torch.tensor([x], dtype=torch.float64)), len(x), names)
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
    names: Names
    check: Callable[[Entry], None]
    """Raises if the model cannot take a finished run."""
    ledger: Ledger
    progress: tqdm
    _under_way: dict[Future, Entry] = field(default_factory=dict)

    def _outcomes(self) -> Iterator[tuple[Entry, Entry]]:
        """Each run as it ends. It stays under way until the caller has dealt with it, so Ctrl-C cannot drop it."""
        ended: SimpleQueue[Future] = SimpleQueue()
        for future in self._under_way:  # as_completed waits for ever on a future that a pool's shutdown cancelled.
            future.add_done_callback(ended.put)
        while self._under_way:
            entry = self._under_way[future := ended.get()]
            fault = CancelledError("The executor cancelled a run.") if future.cancelled() else future.exception()
            outcome = future.result() if fault is None else _blame(fault)
            if "value" in outcome:
                try:
                    self.check(entry | outcome)
                except Exception as error:
                    outcome = _blame(error)
            yield entry, outcome
            del self._under_way[future]

    def _collect(self) -> None:
        for entry, outcome in self._outcomes():
            if "stop" in outcome:
                raise outcome["stop"]
            self.ledger.record(entry, outcome)
            self.progress.update()
            if "failure" in outcome:
                self.progress.set_postfix(failed=len(self.ledger.having("failure")))
                self.ledger.require_no_streak()

    def _cancel(self) -> None:
        for future in self._under_way:
            future.cancel()

    def run(self, entries: list[Entry]) -> None:
        submit: Callable[..., Future] = _submit_here if self.executor is None else self.executor.submit
        batch = uuid.uuid4().hex
        try:
            for entry in entries:
                entry["batch"] = batch if self.executor else uuid.uuid4().hex
                self._under_way[submit(_attempt, self.simulator, entry["x"], self.names, batch)] = entry
                if self.executor is None:
                    self._collect()
            self._collect()
        except BaseException:
            if isinstance(self.executor, ThreadPoolExecutor | ProcessPoolExecutor):  # Dask would cancel started runs.
                self._cancel()
            for entry, outcome in self._outcomes():  # They are paid for. A second Ctrl-C gives them up.
                if "value" in outcome:  # What stopped the loop may be what made the others fail.
                    self.ledger.record(entry, outcome)
            raise
        finally:
            self._cancel()
