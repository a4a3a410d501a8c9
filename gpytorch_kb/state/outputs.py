"""The state of a model with several outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpytorch_kb.data.observations import RESOLUTION
from gpytorch_kb.data.table import Table
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.sharing import FEW, representatives
from gpytorch_kb.inputs import column_label
from gpytorch_kb.kernels.rows import Rows, join
from gpytorch_kb.processes.process import Process
from gpytorch_kb.processes.stacked import Stacked
from gpytorch_kb.state.base import LABELS, State
from gpytorch_kb.state.current import ModelState, degrees
from gpytorch_kb.state.grouping import Group, OutputsSpec
from gpytorch_kb.state.shared import Batch, batches, pooled

BLOCK_ENTRIES = 2_000_000
"""Predictions at a time, over all the outputs."""


@dataclass
class OutputsState(State):
    table: Table
    spec: OutputsSpec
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
        return tuple(each.known for each in self.spec.known)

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
        return column_label(output, self.spec.output_names, "y")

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
            for batch in batches(self.table, outputs, self.spec.of(lead), state, state.stored.read())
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
        return self.table.variance if isinstance(self.spec.noise, Tensor) else self.new_noise().expand_as(self.table.Y)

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
        spec, shape = self.spec, (self.X.shape[1], *self.output_shape)
        noise = given[2] if given[2] is not None else spec.noise[None] if isinstance(spec.noise, Tensor) else spec.noise
        return Table.checked((*given[:2], noise, given[3]), LABELS, shape, spec.names, spec.output_names)  # type: ignore[arg-type]

    def plus(self, *given: Any) -> OutputsState:
        more = self.checked(*given)
        if given[2] is not None and not isinstance(self.spec.noise, Tensor):
            raise ValueError("This model was built without stated variances, so it takes none. Leave noise out.")

        def grown(group: Group) -> ModelState:
            own = more.of(group.lead)
            with self.spec.blaming(group.lead):
                return group.state.plus(own.X, own.Y, None if given[2] is None else own.variance, own.gradients, True)

        return self._with(grown, table=self.table.plus(more))

    def replanned(self, more: Table | None, like: OutputsState | None) -> OutputsState:
        table = self.table if more is None else self.table.plus(more)
        spec = replace(self.spec, options=self.spec.options | {"bounds": self.bounds})
        if like is None and self.groups[0].state.stored.options.free:
            return OutputsState(table, spec, spec.grouped(table))

        def with_runs(group: Group) -> ModelState:
            samples = group.state.surrogates()
            return group.state.copy(
                data=spec.state_of(table, group.lead, group.shared, samples and {"samples": samples}).data
            )

        return (like or self)._with(with_runs, table=table, spec=spec, weights={})

    def fitted(self, warm: bool) -> OutputsState:
        if self.fantasies:
            raise ValueError("A fantasy model, or one with a batch shape, cannot be fitted. Fit the one it came from.")
        table, spec, groups = self.table, self.spec, []
        regroup = not warm and len(table.X) != self.data.scales.run_count and self.data.scales.run_count <= FEW
        for group in spec.grouped(table) if regroup and self.groups[0].state.stored.options.free else self.groups:
            outputs, lead, state, shared = group
            if not (shared and warm and state.degrees_of_freedom() < math.inf):  # Its weights follow the runs anyway.
                with spec.blaming(lead):
                    state = state.fitted(warm and not shared)
                if shared and state.stored.options.free:
                    chosen = outputs[
                        representatives(table.Y if len(outputs) == table.Y.shape[1] else table.Y[:, outputs])
                    ]
                    others = [spec.state_of(table, o, True).fitted(False) for o in chosen.tolist() if o != lead]
                    with torch.no_grad():
                        state.stored.assign(pooled(table, outputs, spec.of(lead), state, [state, *others]))
            groups.append(group._replace(state=state))
        return OutputsState(table, spec, groups)

    def subset(self, outputs: Sequence[int]) -> State:
        """The same GPs, for some of the outputs."""
        spec, new = self.spec, np.full(self.output_shape, -1)
        new[list(outputs)] = np.arange(len(outputs))
        used = [
            g._replace(outputs=own[own >= 0], state=g.state.copy())
            for g in self.groups
            if ((own := new[g.outputs]) >= 0).any()
        ]
        if len(outputs) == 1 and not used[0].shared:
            return used[0].state
        names = spec.output_names and tuple(spec.output_names[output] for output in outputs)
        noise = spec.noise[list(outputs)] if isinstance(spec.noise, Tensor) else spec.noise
        spec = replace(spec, known=[each.within(outputs) for each in spec.known], output_names=names, noise=noise)
        table = self.table.of(list(outputs))
        for number, group in enumerate(used):
            lead, state = int(new[group.lead] if new[group.lead] >= 0 else group.outputs[0]), group.state
            if new[group.lead] < 0:  # The GPs keep the scales of the output that they were pooled for.
                data = spec.state_of(table, lead, True).data
                state = ModelState(replace(data, scales=state.data.scales), state.stored).with_stored_noise()
            used[number] = group._replace(lead=lead, state=state)
        kept = ((batch, np.flatnonzero(new[batch.outputs] >= 0)) for batch in self.batches())
        weights = {int(new[batch.outputs[k]]): batch.weights[k] for batch, own in kept for k in own}
        return OutputsState(table, spec, used, weights=weights)
