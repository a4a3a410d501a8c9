"""Propose, run, refit."""

import os
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from gpytorch_kb.adapters import describe
from gpytorch_kb.data.reading import Tables
from gpytorch_kb.data.runs import Runs
from gpytorch_kb.design.goals import Emulate, Goal, Request
from gpytorch_kb.design.ledger import Entry, Ledger
from gpytorch_kb.design.proposal import answer, as_goal
from gpytorch_kb.design.runner import Runner, Shape
from gpytorch_kb.inputs import ArrayLike, as_count
from gpytorch_kb.levels import Levels
from gpytorch_kb.model import KnownBoundaryGP
from gpytorch_kb.optimize import outside_inference_mode
from gpytorch_kb.state.changes import replanned


class _Start:
    """The starting model. Nothing else in the loop knows a model's internals."""

    def __init__(self, model: KnownBoundaryGP) -> None:
        self.model = model
        self.state = model.state
        self.probes = model.state.data.samples.probes
        runs = self.state.runs
        has_slopes = runs.gradients is not None or not self.state.output_shape  # As checkpoints have them.
        slopes = [runs.all_gradients.flatten() if has_slopes else runs.X.new_empty(0)]
        slopes += [extra.values for extra in runs.derivatives]
        values = (runs.Y if self.state.output_shape else runs.values).nan_to_num(0.0)
        self.numbers = {"X": runs.X, "Y": values, "slopes": torch.cat(slopes), "bounds": model.bounds}
        self.last_fresh: tuple[list[Entry], KnownBoundaryGP] | None = None

    def _runs(self, entries: list[Entry]) -> Runs:
        X, Y = (self.probes.new_tensor([entry[key] for entry in entries]) for key in ("x", "value"))
        blank = X.new_full((*Y.shape[1:], X.shape[1]), torch.nan)
        slopes = [blank if entry["gradient"] is None else X.new_tensor(entry["gradient"]) for entry in entries]
        has_slopes = any(entry["gradient"] for entry in entries)
        return self.state.read(Tables(X, Y, None, torch.stack(slopes) if has_slopes else None))

    def _failed(self, ledger: Ledger) -> Tensor:
        return self.probes.new_tensor([entry["x"] for entry in ledger.having("failure")]).view(-1, self.probes.shape[1])

    def check(self, ledger: Ledger, entry: Entry) -> None:
        """A run may be outside the output's bounds, or disagree with a boundary by more than noise can explain."""
        self._runs([entry])
        if any(all(entry["x"][c] == at for c, at in boundary.fixed.items()) for boundary in self.state.boundaries):
            replanned(self.state, self._runs([*ledger.having("value"), entry]), self.state)

    @outside_inference_mode
    def refit(self, finished: list[Entry], warm_from: KnownBoundaryGP | None = None) -> KnownBoundaryGP:
        """The model with these runs too."""
        state = replanned(self.state, self._runs(finished) if finished else None, warm_from and warm_from.state)
        return KnownBoundaryGP.from_state(state).fit(warm=warm_from is not None)

    def quick_refit(self, finished: list[Entry]) -> KnownBoundaryGP:
        """Fit afresh at 8, 10, 12, 14, 16, 20 ... runs, and warm from there, so a resumed loop gets the same model."""
        total = len(self.state.runs.X) + len(finished)
        earlier = finished[: max(0, len(finished) - total % 2 ** max(0, total.bit_length() - 3))]
        if self.last_fresh is None or self.last_fresh[0] != earlier:
            self.last_fresh = earlier, self.refit(earlier)
        return self.last_fresh[1] if earlier == finished else self.refit(finished, self.last_fresh[1])

    def propose(self, goal: Goal, seed: int, ledger: Ledger, count: int) -> Tensor:
        """The next `count` inputs. One that failed again on a retry counts twice, since that is no accident."""
        finished = ledger.having("value")
        failed = self._failed(ledger)
        runs = self.state.runs
        again = failed[[entry.get("strikes", 0) > 0 for entry in ledger.having("failure")]]
        failed = torch.cat([runs.failed, failed, again])
        runs = runs.plus(self._runs(finished)) if finished else runs
        return answer(
            goal, Request(count, failed[:0], failed, seed, self.model, runs, partial(self.quick_refit, finished))
        )

    def result(self, ledger: Ledger) -> KnownBoundaryGP:
        """Fitted afresh, and with the failures remembered."""
        state = self.refit(ledger.having("value")).state
        failed = torch.cat([self.state.runs.failed, self._failed(ledger)])
        return KnownBoundaryGP.from_state(replace(state, runs=replace(state.runs, failures=failed)))


def _finish(runner: Runner, propose: Callable[[Ledger, int], Tensor], n: int, batch_size: int) -> None:
    """Run until `n` inputs have been tried, and no failure is owed another try."""
    ledger = runner.ledger
    runner.run(ledger.waiting[: max(0, n - len(ledger.having("value", "failure")))])
    last_tries = Counter[int]()
    while True:
        batch = ledger.due
        if (room := min(batch_size - len(batch), n - len(ledger.entries))) > 0:
            batch += ledger.propose(propose(ledger, room))
        if not batch and last_tries[ledger.last_success] < ledger.retries:
            # No run is left to show whether the simulator works, so the last failures are tried again regardless.
            last_tries[ledger.last_success] += 1
            batch = ledger.doubtful
        if not batch:
            return
        runner.run(batch)


def _warn_of_faults(ledger: Ledger, levels: Levels) -> None:
    def place(entry: Entry) -> str:
        shown = [levels.label(column, x) if column in levels else repr(x) for column, x in enumerate(entry["x"])]
        return f"[{', '.join(shown)}]"

    hint = "" if ledger.having("value") else " None succeeded: the simulator gets each run as a (1, d) tensor."
    for entry in ledger.having("failure"):
        cause = entry["failure"].rstrip(".")
        warnings.warn(f"The run at {place(entry)} failed, and was left out. {cause}.{hint}", stacklevel=3)
    for entry in ledger.having("unusable gradient"):
        fault = entry["unusable gradient"]
        warnings.warn(f"Only the value of the run at {place(entry)} was used. {fault}", stacklevel=3)


def sequential_design(
    model: KnownBoundaryGP,
    simulator: Callable[[Tensor], Any],
    n: int,
    batch_size: int = 1,
    executor: Executor | None = None,
    checkpoint: str | os.PathLike | None = None,
    *,
    goal: str | Goal = "emulate",
    mc_points: ArrayLike = None,
    seed: int = 0,
    retries: int = 1,
) -> KnownBoundaryGP:
    """Spend `n` simulator runs in batches, refitting after each, and return a new, fitted model.

    A run that raises or returns NaN is tried again once a later run has succeeded. If it still fails, it is named in
    a warning and kept in the model's `failed`. Either way it counts once towards `n`.

    Whatever stops the loop (Ctrl-C, an error, ten failures in a row), runs under way are awaited.
    Then, with a checkpoint, the cause is raised; without one, the model so far is returned with a warning.

    Args:
        model: The starting point, with or without runs. It is not changed.
        simulator: Maps one run, a `1 x d` tensor, to its value or to `(value, gradient)`. For `k` outputs those
            have `k` and `k x d` entries, and a NaN among the values is missing data.
        n: The number of further runs.
        batch_size: The runs proposed at a time.
        executor: Any `concurrent.futures` executor, such as a process pool or Dask's `client.get_executor()`.
        checkpoint: A file that gets each run as it finishes. The same call then resumes from it, and retries
            the runs that were interrupted or that no success has followed.
        goal: As for `propose`.
        mc_points: As for `v_optimal`.
        seed: Seeds the designs.
        retries: How many more tries a run gets if it fails, or if it ends its process.

    Example:
        >>> empty = KnownBoundaryGP(None, None, bounds=[[0.0], [3.0]])
        >>> len(sequential_design(empty, lambda x: x[:, 0].sin(), 6, batch_size=3).train_targets)
        6
    """
    if not isinstance(model, KnownBoundaryGP) or model.state.fantasies or not callable(simulator):
        raise TypeError("sequential_design takes a KnownBoundaryGP that is not a fantasy, then a function to run.")
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            f"executor is {executor!r}, not a concurrent.futures executor. For Dask, use client.get_executor()."
        )
    if mc_points is not None and goal != "emulate":
        raise ValueError(f'mc_points is for goal="emulate", not {goal!r}. Leave it out.')
    goal = as_goal(goal, model) if mc_points is None else Emulate(describe(model).points(mc_points, "mc_points"))
    n = as_count(n, "n", least=0)
    batch_size = as_count(batch_size, "batch_size")
    start = _Start(model)
    shape = Shape(model.input_names, sum(model.state.output_shape), model.output_names)
    seed = as_count(seed, "seed", least=0)
    retries = as_count(retries, "retries", least=0)
    ledger = Ledger(start.numbers, model.input_names, model.state.spec.levels, model.boundaries, start.probes, retries)
    with (
        ledger.kept_in(checkpoint),
        tqdm(total=n, initial=len(ledger.having("value", "failure")), unit="run") as progress,
    ):
        runner = Runner(simulator, executor, shape, partial(start.check, ledger), ledger, progress)
        try:
            _finish(runner, partial(start.propose, goal, seed), n, batch_size)
        except BaseException as reason:
            if ledger.secure():
                raise
            kept = len(ledger.having("value"))
            warnings.warn(f"Stopped by {reason!r}. The {kept} runs that finished are kept.", stacklevel=2)
        _warn_of_faults(ledger, model.state.spec.levels)
        return start.result(ledger)
