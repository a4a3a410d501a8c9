"""The record of a sequential design: every run proposed, and what came of it."""

import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, groupby, takewhile
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor

from gpytorch_kb import storage
from gpytorch_kb.boundaries import signature
from gpytorch_kb.inputs import Names

KIND, VERSION = "gpytorch_kb checkpoint", 2
STREAK = 10
"""This many failures in a row are put down to the simulator, and not to their inputs."""
Entry = dict[str, Any]
"""Plain numbers and text: `x`, and once the run is over either `value` and `gradient`, or `failure`.

Runs that went to an executor together share a `batch`."""


class Ledger:
    """The entries are in the order in which their runs start. The arguments identify the starting model."""

    def __init__(self, start: dict[str, Tensor], names: Names, boundaries: Sequence[Any], probes: Tensor) -> None:
        self._boundaries, signatures = boundaries, signature.of_boundaries(boundaries, probes)
        self._owner: dict[str, Any] = {"start": start, "names": names, "boundaries": signatures}
        self._path: Path | None = None
        self.entries: list[Entry] = []

    @contextmanager
    def kept_in(self, path: str | os.PathLike | None) -> Iterator[None]:
        """Hold the checkpoint and resume from it. Runs that an error would take with it go to a temporary one."""
        with ExitStack() as held:
            if path is not None:
                self._path = path = storage.locate(path)  # Once, since the simulator may change directory.
                try:  # The system releases this lock when its process dies.
                    held.enter_context(filelock.FileLock(path.with_name(f".{path.name}.lock"), timeout=0))
                except filelock.Timeout:
                    raise ValueError(f"Another loop is using {path}. Let it finish, or name a new file.") from None
                if path.exists():
                    self._resume(storage.read(path, KIND, VERSION))
                self._write(path)  # A file that cannot be written must show before any run is paid for.
            try:
                yield
            except BaseException as error:
                if not self.secure():
                    self._write(rescue := Path(tempfile.mkdtemp(prefix="gpytorch_kb-")) / "runs.pt")
                    error.add_note(f"The finished runs are kept. To resume, pass checkpoint={str(rescue)!r}.")
                raise
            self._save()

    def _resume(self, content: dict[str, Any]) -> None:
        if content["version"] == 1:  # Its entries hold tensors, and it has no names or boundaries to compare.
            content = self._owner | content
            for entry in content["entries"]:
                entry.update({key: part.tolist() for key, part in entry.items() if isinstance(part, Tensor)})
        start, names, title = self._owner["start"], self._owner["names"], f"The checkpoint {self._path}"
        remedy = "To resume, pass the model that the first call got. For a new design, name a new file."
        if content["names"] != names:
            raise ValueError(f"{title} was saved with the input names {content['names']}, not {names}. {remedy}")
        for key, stored in content["start"].items():
            own = start[key].cpu()
            if stored.shape != own.shape or not torch.allclose(stored, own, rtol=1e-9, atol=0, equal_nan=True):
                raise ValueError(f"{title} was started from a model with other runs or bounds. {remedy}")
        signature.recognise(self._boundaries, content["boundaries"], start["bounds"], title, remedy)
        self.entries = content["entries"]
        for entry in self._doubtful():
            entry.pop("failure", None)
            entry["retried"] = True
        self.entries = self.having("value", "failure") + self.waiting

    def _doubtful(self) -> list[Entry]:
        """The failures that may be an outage's: those in a streak, and those that no success has followed."""
        tail = takewhile(lambda entry: "value" not in entry, reversed(self.entries))
        doubtful = [entry for entry in chain(tail, *self._streaks()) if "failure" in entry]
        for last in self.having("value")[-1:] if doubtful else ():  # It cannot vouch for runs that it overlapped.
            doubtful += [e for e in self.having("failure") if "batch" in e and e["batch"] == last.get("batch")]
        return doubtful

    def _streaks(self) -> list[list[Entry]]:
        """Retries do not count, or inputs that really do fail would stop every resume."""
        groups = groupby(self.entries, lambda entry: "failure" in entry and "retried" not in entry)
        return [streak for failed, group in groups if failed and len(streak := list(group)) >= STREAK]

    def require_no_streak(self) -> None:
        if streaks := self._streaks():
            raise ValueError(
                f"All {len(streaks[0])} runs failed in a streak, the first with {streaks[0][0]['failure']} "
                "The simulator gets a 1 x d tensor and must return a value, or a value and a gradient. A process "
                "pool must be able to pickle it. Once it works, resuming from a checkpoint retries these runs."
            )

    def _write(self, path: Path) -> None:
        storage.write(path, KIND, VERSION, self._owner | {"entries": self.entries})

    def _save(self) -> bool:
        """Whether the checkpoint is up to date. Each write is complete, so it makes up for any that failed."""
        if self._path is not None:
            try:
                self._write(self._path)
                return True
            except Exception as error:  # torch reports a full disk as a RuntimeError.
                warnings.warn(f"The checkpoint is behind until it can be written again: {error}", stacklevel=2)
        return False

    def secure(self) -> bool:
        """Save, and say whether every finished run would now outlast an exception."""
        return self._save() or not self.having("value")

    def propose(self, X: Tensor) -> list[Entry]:
        self.entries += (new := [{"x": x} for x in X.tolist()])
        self._save()
        return new

    def record(self, entry: Entry, outcome: Entry) -> None:
        entry.update(outcome)
        self._save()

    def having(self, *keys: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.keys() & keys]

    @property
    def waiting(self) -> list[Entry]:
        return [entry for entry in self.entries if "value" not in entry and "failure" not in entry]
