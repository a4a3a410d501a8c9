"""The state of a model with several outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gpytorch_kb.boundaries import KnownBoundary, resolve_boundaries
from gpytorch_kb.boundaries.outputs import ForOutputs
from gpytorch_kb.data.observations import RESOLUTION
from gpytorch_kb.data.table import Table
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.sharing import FEW, loners, representatives
from gpytorch_kb.inputs import ArrayLike, Names, as_bounds, column_label, column_names
from gpytorch_kb.kernels.rows import Rows, join
from gpytorch_kb.processes.process import Process
from gpytorch_kb.processes.stacked import Stacked
from gpytorch_kb.state.base import LABELS, State
from gpytorch_kb.state.build import build_state, no_inputs
from gpytorch_kb.state.current import ModelState, degrees
from gpytorch_kb.state.shared import Batch, batches, patterns, pooled

MOST_APART = 500
BLOCK_ENTRIES = 2_000_000
"""Predictions at a time, over all the outputs."""


class Group(NamedTuple):
    """One output, or several that share the GPs in `state`. That has the data of their `lead`."""

    outputs: np.ndarray
    lead: int
    state: ModelState
    shared: bool


@dataclass
class Setting:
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


@dataclass
class OutputsState(State):
    table: Table
    setting: Setting
    groups: list[Group]
    weights: dict[int, Tensor] = field(default_factory=dict)
    """For a subset, each shared output's weights in the whole. They would depend on the others."""

    @cached_property
    def output_shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (self.table.Y.shape[1],)

    @cached_property
    def stored(self) -> nn.Module:
        return nn.ModuleList([group.state.stored for group in self.groups])

    @property
    def data(self) -> TrainingData:
        """That of one output. What it says of the inputs holds for them all."""
        return self.groups[0].state.data

    @property
    def X(self) -> Tensor:
        return self.table.X

    @property
    def bounds(self) -> Tensor:
        return torch.stack(torch.cat([group.state.bounds for group in self.groups]).aminmax(dim=0))

    @property
    def boundaries(self) -> tuple[Any, ...]:
        return tuple(each.known for each in self.setting.known)

    @property
    def block(self) -> int:
        own = min(group.state.block for group in self.groups)
        return max(
            1,
            min(
                own,
                BLOCK_ENTRIES // sum(len(batch.outputs) * len(batch.members) for batch in self.batches())
                if self.batches()
                else own,
            ),
        )

    def label(self, output: int) -> str:
        return column_label(output, self.setting.output_names, "y")

    def fingerprint(self) -> list[Any]:
        return [number for group in self.groups for number in group.state.fingerprint()]

    def outline(self) -> list[dict[str, Any]]:
        return [{"outputs": g.outputs.tolist()} | ({"lead": g.lead} if g.shared else {}) for g in self.groups]

    def hyperparameters(self) -> dict[str, Any]:
        return {"groups": [own | g.state.hyperparameters() for own, g in zip(self.outline(), self.groups, strict=True)]}

    def _batches(self) -> list[Batch]:
        found = [
            batch
            for outputs, lead, state, shared in self.groups
            if shared
            for batch in batches(self.table, outputs, self.setting.of(lead), state, state.stored.read())
        ]
        for batch in found if self.weights else ():
            batch.weights = torch.stack([self.weights[output] for output in batch.outputs.tolist()]).to(self.X)
        return found

    def batches(self) -> list[Batch]:
        return self.derived(OutputsState._batches)

    def parts(self) -> list[tuple[np.ndarray, Any]]:
        """Each output that is apart with its `ModelState`, and then each `Batch` with its outputs."""
        apart = [(group.outputs, group.state) for group in self.groups if not group.shared]
        return [*apart, *((batch.outputs, batch) for batch in self.batches())]

    def given_runs(self) -> Process:
        outputs, parts = zip(*self.parts(), strict=True)
        return Stacked([part.process if isinstance(part, Batch) else part.process() for part in parts], outputs)

    def trained_process(self) -> Process:
        for group in self.groups:
            group.state.require_estimates()
        return self.process()

    def degrees_of_freedom(self) -> float:
        """The least of any output's."""
        return min(
            degrees(part.members[0], 0) if isinstance(part, Batch) else part.degrees_of_freedom()
            for _, part in self.parts()
        )

    def _noises(self) -> Tensor:
        """`3 x k` variances: of a further run, of a slope times its width, and the least of any value."""
        found = self.X.new_zeros(3, *self.output_shape)
        for outputs, part in self.parts():
            own = part.inferred("noise") if isinstance(part, Batch) else part.new_noise()
            size = part.sizes if isinstance(part, Batch) else own.new_tensor(part.data.scales.spread)
            for row, variance in zip(
                found, (own, part.inferred("gradient_noise"), (RESOLUTION * size) ** 2 + 1e-200), strict=True
            ):
                row[outputs] = variance
        return found

    def new_noise(self) -> Tensor:
        return self.derived(OutputsState._noises)[0]

    def run_noise(self) -> Tensor:
        """The `n x k` variances of the runs."""
        return (
            self.table.variance if isinstance(self.setting.noise, Tensor) else self.new_noise().expand_as(self.table.Y)
        )

    def row_noise(self, rows: Rows, variance: Tensor | None = None) -> Tensor:
        (own, sloped, floor), width, parts = self.derived(OutputsState._noises)[..., None], self.data.scales.width, []
        for points, wrt, *_ in rows:
            noise = (floor + sloped) / width[wrt[0]] ** 2 if wrt else floor + (own if variance is None else variance)
            parts.append(noise.expand(*noise.shape[:-1], points.shape[-2]))
        return join(parts, -1, 1)

    def _with(self, change: Callable[[Group], ModelState], **changes: Any) -> OutputsState:
        groups = [group._replace(state=change(group)) for group in self.groups]
        return replace(self, groups=groups, **{"_cache": ([], {}), **changes})  # type: ignore[arg-type]

    def copy(self, known: dict[Callable, Any] | None = None, **changes: Any) -> OutputsState:
        return self._with(lambda group: group.state.copy(), _cache=(self.fingerprint(), known or {}), **changes)

    def to(self, device: torch.device) -> OutputsState:
        return self._with(
            lambda g: g.state.to(device), table=self.table.to(device), fantasies=self.fantasies_on(device)
        )

    def with_stored_noise(self) -> OutputsState:
        return self._with(lambda group: group.state.with_stored_noise())

    def checked(self, *given: Any) -> Table:
        setting, shape = self.setting, (self.X.shape[1], *self.output_shape)
        noise = (
            given[2]
            if given[2] is not None
            else setting.noise[None]
            if isinstance(setting.noise, Tensor)
            else setting.noise
        )
        return Table.checked((*given[:2], noise, given[3]), LABELS, shape, setting.names, setting.output_names)  # type: ignore[arg-type]

    def plus(self, *given: Any) -> OutputsState:
        more = self.checked(*given)
        if given[2] is not None and not isinstance(self.setting.noise, Tensor):
            raise ValueError("This model was built without stated variances, so it takes none. Leave noise out.")

        def grown(group: Group) -> ModelState:
            own = more.of(group.lead)
            with self.setting.blaming(group.lead):
                return group.state.plus(own.X, own.Y, None if given[2] is None else own.variance, own.gradients, True)

        return self._with(grown, table=self.table.plus(more))

    def replanned(self, more: Table | None, like: OutputsState | None) -> OutputsState:
        table = self.table if more is None else self.table.plus(more)
        setting = replace(self.setting, options=self.setting.options | {"bounds": self.bounds})
        if like is None and self.groups[0].state.stored.options.free:
            return OutputsState(table, setting, setting.grouped(table))

        def with_runs(group: Group) -> ModelState:
            samples = group.state.surrogates()
            return group.state.copy(
                data=setting.state_of(table, group.lead, group.shared, samples and {"samples": samples}).data
            )

        return (like or self)._with(with_runs, table=table, setting=setting, weights={})

    def fitted(self, warm: bool) -> OutputsState:
        if self.fantasies:
            raise ValueError("A fantasy model, or one with a batch shape, cannot be fitted. Fit the one it came from.")
        table, setting, groups = self.table, self.setting, []
        regroup = not warm and len(table.X) != self.data.scales.run_count and self.data.scales.run_count <= FEW
        for group in setting.grouped(table) if regroup and self.groups[0].state.stored.options.free else self.groups:
            outputs, lead, state, shared = group
            if not (shared and warm and state.degrees_of_freedom() < math.inf):  # Its weights follow the runs anyway.
                with setting.blaming(lead):
                    state = state.fitted(warm and not shared)
                if shared and state.stored.options.free:
                    chosen = outputs[
                        representatives(table.Y if len(outputs) == table.Y.shape[1] else table.Y[:, outputs])
                    ]
                    others = [setting.state_of(table, o, True).fitted(False) for o in chosen.tolist() if o != lead]
                    with torch.no_grad():
                        state.stored.assign(pooled(table, outputs, setting.of(lead), state, [state, *others]))
            groups.append(group._replace(state=state))
        return OutputsState(table, setting, groups)

    def subset(self, outputs: Sequence[int]) -> State:
        """The same GPs, for some of the outputs."""
        setting, new = self.setting, np.full(self.output_shape, -1)
        new[list(outputs)] = np.arange(len(outputs))
        used = [
            g._replace(outputs=own[own >= 0], state=g.state.copy())
            for g in self.groups
            if ((own := new[g.outputs]) >= 0).any()
        ]
        if len(outputs) == 1 and not used[0].shared:
            return used[0].state
        names = setting.output_names and tuple(setting.output_names[output] for output in outputs)
        noise = setting.noise[list(outputs)] if isinstance(setting.noise, Tensor) else setting.noise
        setting = replace(
            setting, known=[each.within(outputs) for each in setting.known], output_names=names, noise=noise
        )
        table = self.table.of(list(outputs))
        for number, group in enumerate(used):
            lead, state = int(new[group.lead] if new[group.lead] >= 0 else group.outputs[0]), group.state
            if new[group.lead] < 0:  # The GPs keep the scales of the output that they were pooled for.
                data = setting.state_of(table, lead, True).data
                state = ModelState(replace(data, scales=state.data.scales), state.stored).with_stored_noise()
            used[number] = group._replace(lead=lead, state=state)
        kept = ((batch, np.flatnonzero(new[batch.outputs] >= 0)) for batch in self.batches())
        weights = {int(new[batch.outputs[k]]): batch.weights[k] for batch, own in kept for k in own}
        return OutputsState(table, setting, used, weights=weights)


def output_count(train_Y: ArrayLike, boundaries: Any, bounds: ArrayLike) -> tuple[int, Names]:
    """How many outputs there are, and their names. With no runs, the boundaries say."""
    if train_Y is None and bounds is not None:
        box = as_bounds(bounds)
        whole = [
            each for each in resolve_boundaries(boundaries, box.shape[1], column_names(bounds)) if not each.outputs
        ]
        for each in whole[:1]:
            train_Y = (
                each.function.unchecked(each.project(box.mean(0).expand(2, -1)))
                if isinstance(each, KnownBoundary)
                else each.y
            )
            train_Y = train_Y if np.ndim(train_Y) != 2 or len(train_Y) > 1 else None
    names = column_names(train_Y)
    shape = (
        (0, len(names))
        if names
        else np.shape(train_Y)
        if hasattr(train_Y, "shape")
        else np.shape(train_Y[:1])
        if isinstance(train_Y, list | tuple)
        else ()
    )
    return shape[1] if len(shape) == 2 else 1, names


def build_outputs(
    given: tuple[Any, ...], boundaries: Any, count: int, output_names: Names, groups: Any = None, **options: Any
) -> OutputsState:
    """`given` is the constructor's inputs, outputs, variances and gradients."""
    X, Y, variance, gradients = given
    if options.pop("derivatives", ()):
        raise ValueError(
            "Derivatives are of one output. Give gradients as an (n, k, d) train_dY, or fit outputs apart."
        )
    names = column_names(X) or column_names(options.get("bounds"))
    X = no_inputs(options.get("bounds"), [], options.get("lengthscale"), names) if X is None else X
    labels = "train_X", "train_Y", "train_Yvar", "train_dY"
    table = Table.checked((X, Y, variance, gradients), labels, (None, count), names, output_names)
    if len(table.X) and (empty := table.missing().all(1)).any():
        output = column_label(int(empty.nonzero()[0]), output_names, "y")
        raise ValueError(f"The output {output} is missing from every run. Drop its column.")
    if options.get("bounds") is not None:
        options["bounds"] = as_bounds(options["bounds"], table.X.shape[1], names, table.X)
    if not (variance is None or isinstance(variance, str)):
        stated = (
            table
            if len(table.X)
            else Table.checked(
                (table.X.new_zeros(1, table.X.shape[1]), torch.zeros(1, count), variance, None),
                labels,
                (None, count),
                None,
                output_names,
            )
        )
        variance = stated.variance.masked_fill(stated.Y.isnan(), torch.nan).nanmean(0).nan_to_num(0.0)
    known = [ForOutputs(each, count, output_names) for each in resolve_boundaries(boundaries, table.X.shape[1], names)]
    setting = Setting(known, names, output_names, {k: v for k, v in options.items() if v is not None}, variance)
    return OutputsState(table, setting, setting.grouped(table) if groups is None else setting.regrouped(table, groups))
