"""The record of a sequential design: every run proposed, and what came of it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpytorch_kb import storage
from gpytorch_kb.models.gp import KnownBoundaryGP

KIND, VERSION = "gpytorch_kb checkpoint", 1


class Ledger:
    """Each entry has `x`, and once it is over either `value` and `gradient`, or `failure`."""

    def __init__(self, model: KnownBoundaryGP, path: str | os.PathLike | None) -> None:
        runs, self.path = model.emulator.runs, path
        self._start = {"X": runs.X.cpu(), "Y": runs.Y.nan_to_num(0.0).cpu(), "bounds": model.bounds.cpu()}
        self.entries: list[dict[str, Any]] = []
        if path is not None and Path(path).expanduser().exists():
            content = storage.read(path, KIND, VERSION)
            for name, own in self._start.items():
                stored = content["start"][name]
                if stored.shape != own.shape or not torch.allclose(stored, own, rtol=1e-9, atol=0):
                    raise ValueError(
                        f"The checkpoint {path} was started from a model with other runs or bounds. "
                        "To resume, pass the model that the first call got. For a new design, name a new file."
                    )
            self.entries = content["entries"]

    def save(self) -> None:
        if self.path is not None:
            storage.write(self.path, KIND, VERSION, {"start": self._start, "entries": self.entries})

    def propose(self, X: Tensor) -> None:
        self.entries.extend({"x": x.cpu().clone()} for x in X)
        self.save()

    def forget_if_all_failed(self) -> None:
        """The simulator was probably broken. Once mended, it gets its whole budget."""
        if len(self.having("failure")) == len(self.entries):
            self.entries.clear()
            self.save()

    def having(self, key: str) -> list[dict[str, Any]]:
        return [entry for entry in self.entries if key in entry]

    @property
    def waiting(self) -> list[dict[str, Any]]:
        return [entry for entry in self.entries if "value" not in entry and "failure" not in entry]
