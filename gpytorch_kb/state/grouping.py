"""Which of several outputs are fitted apart, and which share their GPs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gpytorch_kb.boundaries.outputs import ForOutputs
from gpytorch_kb.data.table import Table
from gpytorch_kb.fitting.sharing import loners, representatives
from gpytorch_kb.inputs import Names
from gpytorch_kb.state.build import build_state
from gpytorch_kb.state.current import ModelState
from gpytorch_kb.state.shared import patterns

MOST_APART = 500


class Group(NamedTuple):
    """One output, or several that share the GPs in `state`. That has the data of their `lead`."""

    outputs: np.ndarray
    lead: int
    state: ModelState
    shared: bool


@dataclass
class OutputsSpec:
    """What a model was told, apart from its runs."""

    known: list[ForOutputs]
    names: Names
    output_names: Names
    options: dict[str, Any]
    """The other arguments of `build_state`."""
    noise: Any
    """None, "infer", or each output's variance in a further run."""

    def of(self, output: int) -> list[ForOutputs]:
        return [each for each in self.known if each.place[output] >= 0]

    @contextmanager
    def blaming(self, output: int) -> Any:
        try:
            yield
        except Exception as error:
            error.add_note(f"This concerns the output {self.output_names[output] if self.output_names else output!r}.")
            raise

    def state_of(self, table: Table, output: int, shared: bool, given: Any = None) -> ModelState:
        own, boundaries = table.of(output), [each.of_one(output) for each in self.of(output)]
        X = dict(zip(self.names, own.X.T, strict=True)) if self.names and own.X.is_cpu else own.X
        variance = (
            self.noise if not isinstance(self.noise, Tensor) else own.variance if len(own.X) else self.noise[output]
        )
        # An emulator of a face is of one output, so shared GPs take samples as rows.
        options: dict[str, Any] = self.options | (
            {"samples": [None] * sum(hasattr(b, "y") for b in boundaries)} if shared else {}
        )
        with self.blaming(output):
            runs: dict[str, Any] = {"train_Yvar": variance, "train_dY": own.gradients, "missing": True}
            return build_state(
                X,
                {self.output_names[output]: own.Y} if self.output_names else own.Y,
                boundaries,
                **runs,
                **options | (given or {}),
            )

    def grouped(self, table: Table) -> list[Group]:
        """Outputs share if they are many and alike, and have the same exact boundaries and no stated noise."""
        count, groups = table.Y.shape[1], []
        covers = np.array([each.place >= 0 for each in self.known], bool).reshape(-1, count)
        apart: Any = covers[[bool(each.known.error) for each in self.known]].any(0) | callable(
            self.options.get("kernel")
        )
        apart |= (self.noise > 0).cpu().numpy() if isinstance(self.noise, Tensor) else False
        if apart.sum() > MOST_APART:
            raise ValueError(
                f"Stated noise, a boundary's error or a kernel of your own makes each output need its own fit, and "
                f"{apart.sum():,} are past the limit of {MOST_APART}. Leave those out: noise is then inferred."
            )
        kinds = np.unique(np.vstack([covers, apart]), axis=1, return_inverse=True)[1] if len(covers) else apart * 1
        for outputs in (np.flatnonzero(kinds == kind) for kind in np.unique(kinds)):
            Y = table.Y if len(outputs) == count else table.Y[:, outputs]
            alone = outputs if apart[outputs[0]] else outputs[loners(Y)]
            groups += [Group(np.array([o]), o, self.state_of(table, o, False), False) for o in alone.tolist()]
            if len(rest := np.setdiff1d(outputs, alone)):
                patterns(table, rest)  # Too many are refused at once.
                lead = int(rest[representatives(table.Y[:, rest] if len(alone) else Y)[0]])
                groups.append(Group(rest, lead, self.state_of(table, lead, True), True))
        return sorted(groups, key=lambda group: group.outputs[0])

    def regrouped(self, table: Table, saved: Sequence[dict[str, Any]]) -> list[Group]:
        """From each group's `outputs`, its `lead` if they share, and any hyperparameters."""
        if sorted(output for group in saved for output in group["outputs"]) != list(range(table.Y.shape[1])):
            raise ValueError("groups is for other outputs. Pass the hyperparameters of a model with the same ones.")
        groups = []
        for given in map(dict, saved):
            outputs, shared = np.array(given.pop("outputs")), "lead" in given
            lead = given.pop("lead", int(outputs[0]))
            groups.append(Group(outputs, lead, self.state_of(table, lead, shared, given), shared))
        return groups
