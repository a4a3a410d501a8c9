"""The record of a sequential design: every run proposed, and what came of it."""

import math
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor

from gpytorch_kb import storage
from gpytorch_kb.boundaries import signature
from gpytorch_kb.inputs import Names
from gpytorch_kb.levels import Levels

KIND, VERSION = "gpytorch_kb checkpoint", 3
Entry = dict[str, Any]
"""One input and what came of it, as plain numbers and text.

| Key | Meaning |
| --- | --- |
| `x` | The input |
| `value` and `gradient`, or `failure` | The outcome of its last try, once that is over |
| `round` | When that try began. Tries that went to an executor together share a round. |
| `strikes` | How often it failed again after the simulator had been seen to work |
| `deaths` | How many of its tries ended with their process |
| `alone` | Whether its last try had its round to itself |
"""
DIED = "It ended its process each time that it was tried."


def _from_version_2(entries: list[Entry]) -> list[Entry]:
    """That format settled a failure once any later run had succeeded, unless it was one of ten in a row."""
    batches = [entry.pop("batch", place) for place, entry in enumerate(entries)]
    for entry, batch in zip(entries, batches, strict=True):
        entry["round"] = batches.index(batch)
    last_success = max((entry["round"] for entry in entries if "value" in entry), default=-1)
    for failed, group in groupby(entries, lambda entry: "failure" in entry and "retried" not in entry):
        streak = list(group)
        for entry in streak:
            if failed and len(streak) >= 10:
                del entry["failure"]
            elif "failure" in entry and entry["round"] < last_success:
                entry["strikes"] = math.inf
    return entries


class Ledger:
    """The entries, in the order proposed. `start`, `names`, `levels` and `boundaries` identify the starting model."""

    def __init__(
        self,
        start: dict[str, Tensor],
        names: Names,
        levels: Levels,
        boundaries: Sequence[Any],
        probes: Tensor,
        retries: int,
    ) -> None:
        self.retries = retries
        self._boundaries = boundaries
        signatures = signature.of_boundaries(boundaries, probes)
        self._owner: dict[str, Any] = {"start": start, "names": names, "boundaries": signatures}
        self._owner["text"] = {column: list(choice.labels) for column, choice in levels.items() if choice.is_text}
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
                    rescue = Path(tempfile.mkdtemp(prefix="gpytorch_kb-")) / "runs.pt"
                    self._write(rescue)
                    error.add_note(f"The finished runs are kept. To resume, pass checkpoint={str(rescue)!r}.")
                raise
            self._save()

    def _resume(self, content: dict[str, Any]) -> None:
        if content["version"] == 1:  # Its entries hold tensors, and it has no names or boundaries to compare.
            content = self._owner | content
            for entry in content["entries"]:
                entry.update({key: part.tolist() for key, part in entry.items() if isinstance(part, Tensor)})
        start = self._owner["start"]
        names = self._owner["names"]
        title = f"The checkpoint {self._path}"
        remedy = "To resume, pass the model that the first call got. For a new design, name a new file."
        if content["names"] != names:
            raise ValueError(f"{title} was saved with the input names {content['names']}, not {names}. {remedy}")
        if (text := content.get("text", {})) != self._owner["text"]:
            raise ValueError(f"{title} was saved with the levels {text}, not {self._owner['text']}. {remedy}")
        for key, stored in content["start"].items():
            own = start[key].cpu()
            if stored.shape != own.shape or not torch.allclose(stored, own, rtol=1e-9, atol=0, equal_nan=True):
                raise ValueError(f"{title} was started from a model with other runs or bounds. {remedy}")
        signature.recognise(self._boundaries, content["boundaries"], start["bounds"], title, remedy)
        self.entries = content["entries"] if content["version"] == VERSION else _from_version_2(content["entries"])
        for entry in self.doubtful:
            del entry["failure"]
        for entry in self.entries:
            if entry.get("deaths", 0) > self.retries and entry["alone"]:
                entry.update(failure=DIED, strikes=math.inf)
        self.entries = self.having("value", "failure") + self.waiting

    @property
    def last_success(self) -> int:
        """The latest round in which the simulator is known to have worked, or -1."""
        return max((entry["round"] for entry in self.having("value")), default=-1)

    @property
    def due(self) -> list[Entry]:
        """The failures that are to be tried again, now that a later run has shown that the simulator works."""
        last_success = self.last_success
        failures = [entry for entry in self.having("failure") if entry["round"] < last_success]
        return [entry for entry in failures if entry.get("strikes", 0) < self.retries]

    @property
    def doubtful(self) -> list[Entry]:
        """The failures that no success has followed. They may be an outage's, and say nothing of their inputs."""
        last_success = self.last_success
        return [entry for entry in self.having("failure") if entry["round"] >= last_success and "strikes" not in entry]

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
        new = [{"x": x} for x in X.tolist()]
        self.entries += new
        self._save()
        return new

    def begin(self, entries: list[Entry]) -> None:
        """Note a round before it starts. A process that dies can say nothing, so each try counts as a death for now."""
        number = 1 + max(entry.get("round", -1) for entry in self.entries)
        for entry in entries:
            entry.update(round=number, alone=len(entries) == 1, deaths=entry.get("deaths", 0) + 1)
        self._save()

    def acquit(self, entry: Entry) -> None:
        """Take back the death of a try that was only interrupted."""
        entry["deaths"] -= 1

    def record(self, entry: Entry, outcome: Entry, is_retry: bool) -> None:
        """`is_retry` says that the entry was `due`, so that a failure counts against its input."""
        if is_retry and "failure" in outcome:
            entry["strikes"] = entry.get("strikes", 0) + 1
        entry.pop("failure", None)
        entry.update(outcome, deaths=0)
        self._save()

    def having(self, *keys: str) -> list[Entry]:
        return [entry for entry in self.entries if entry.keys() & keys]

    @property
    def waiting(self) -> list[Entry]:
        return [entry for entry in self.entries if "value" not in entry and "failure" not in entry]
