"""A model's runs and groups, with the one cache of what follows from them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from gpytorch_kb.boundaries import BoundarySamples, KnownBoundary
from gpytorch_kb.data.observations import RESOLUTION
from gpytorch_kb.data.output_bounds import require_within
from gpytorch_kb.data.reading import FURTHER, Columns, Tables, read_runs
from gpytorch_kb.data.runs import Runs
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.inputs import Wrt, across
from gpytorch_kb.kernels.rows import Rows, Segment, broadcast, join
from gpytorch_kb.kernels.squeeze import LOGARITHMIC
from gpytorch_kb.lazy import lazy
from gpytorch_kb.members.ensemble import Ensemble
from gpytorch_kb.optimize import outside_inference_mode
from gpytorch_kb.processes.bounded import Bounded
from gpytorch_kb.processes.posterior import Posterior, condition
from gpytorch_kb.processes.process import Process
from gpytorch_kb.processes.stacked import Stacked
from gpytorch_kb.state.components import Components
from gpytorch_kb.state.group import Group, Served
from gpytorch_kb.state.shared import SharedGroup
from gpytorch_kb.state.spec import Spec
from gpytorch_kb.state.stored import Fingerprint

BLOCK_ENTRIES = 2_000_000
"""Predictions at a time, over all the outputs and members."""
BOUND_IN_DEVIATIONS = 8.0
"""How generous a function's bound on its differencing error is."""

Result = TypeVar("Result")
Known = dict[Hashable, Any]


class Fantasy(NamedTuple):
    """Observations that are imagined, or have a batch shape. They keep their gradients, and are never fitted."""

    X: Tensor
    Y: Tensor
    variance: Tensor
    gradients: Tensor | None


class _Noises(NamedTuple):
    """Variances, shaped like the outputs."""

    run: Tensor
    slope: Tensor
    """Times the square of its column's width."""
    floor: Tensor
    possible: Tensor


@dataclass(eq=False)
class State:
    """Several outputs are the last batch dimension of the process, and so of the fantasies."""

    runs: Runs
    spec: Spec
    groups: Sequence[Group]
    fantasies: tuple[Fantasy, ...] = ()
    components: Components = field(default_factory=Components)
    _cache: tuple[Fingerprint, Known] = field(default_factory=lambda: ([], {}), init=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cache": ([], {})}

    @lazy
    def output_shape(self) -> tuple[int, ...]:
        """One output that has members of its own has no dimension."""
        has_dimension = len(self.groups) > 1 or isinstance(self.groups[0], SharedGroup)
        return self.runs.Y.shape[1:] if has_dimension else ()

    @property
    def batch_shape(self) -> torch.Size:
        shapes = (part.shape[:-1] for fantasy in self.fantasies for part in (fantasy.X[..., 0], fantasy.Y))
        shape = broadcast(self.output_shape, *shapes)
        return shape[: len(shape) - len(self.output_shape)]

    @lazy
    def stored(self) -> nn.Module:
        return nn.ModuleList([*(group.stored for group in self.groups), *[self.components] * len(self.output_shape)])

    @property
    def data(self) -> TrainingData:
        """That of one output. What it says of the inputs holds for them all."""
        return self.groups[0].data

    @property
    def bounds(self) -> Tensor:
        return torch.stack(torch.cat([group.data.scales.bounds for group in self.groups]).aminmax(dim=0))

    @property
    def boundaries(self) -> tuple[KnownBoundary | BoundarySamples, ...]:
        return tuple(each.known for each in self.spec.known)

    def hyperparameters(self) -> dict[str, Any]:
        blend = {name: own.tolist() for name, own in self.components.numbers().items()}
        found: dict[str, Any] = {"components": blend} if blend else {}
        if not self.output_shape:
            return self.groups[0].hyperparameters() | found
        return {"groups": [group.outline() | group.hyperparameters() for group in self.groups]} | found

    def _fingerprint(self) -> Fingerprint:
        return [group.stored.fingerprint() for group in self.groups]

    @outside_inference_mode
    def derived(self, compute: Callable[..., Result], *args: Hashable) -> Result:
        """`compute(self, *args)`, kept until a hyperparameter changes."""
        fingerprint = self._fingerprint()
        cached, results = self._cache
        if fingerprint != cached:
            results = {}
            self._cache = fingerprint, results
        if (key := (compute, *args)) not in results:
            with torch.no_grad():
                results[key] = compute(self, *args)
        return results[key]

    def _knowing(self, known: Known) -> State:
        self._cache = self._fingerprint(), known
        return self

    def _served_by(self, number: int) -> list[Served]:
        group = self.groups[number]
        with self.spec.blaming(group.lead, self.runs):
            return group.served(self.runs, self.spec)

    def served_by(self, number: int) -> list[Served]:
        return self.derived(State._served_by, number)

    def already_serving(self, served: Mapping[int, list[Served]]) -> State:
        """With what some of its groups serve, by their numbers, so that it is not worked out again."""
        return self._knowing({(State._served_by, number): own for number, own in served.items()})

    def _served(self) -> list[Served]:
        return [served for number in range(len(self.groups)) for served in self.served_by(number)]

    def served(self) -> list[Served]:
        return self.derived(State._served)

    def served_in_order(self) -> list[Served]:
        """With factorisations in the order of the rows, as leaving some out needs."""
        return (self if all(own.ensemble.is_in_order for own in self.served()) else self.copy()).served()

    def ensemble(self) -> Ensemble:
        """That of a model's one output."""
        (served,) = self.served()
        return served.ensemble

    def _process(self) -> Process:
        outputs, ensembles, _ = zip(*self.served(), strict=True)
        process = Stacked([own.process for own in ensembles], outputs) if self.output_shape else ensembles[0].process
        process = self.components.blended(process, self.runs, bool(self.output_shape))
        process = self._bounded(process)
        for fantasy in self.fantasies:
            process = self._bounded(self._imagine(process, fantasy))
        return process

    def output_bounds(self) -> Tensor:
        """`2 x k`, with the one sign of any output that was said to have a logarithm."""
        lower, upper = self.spec.output_bounds.to(self.runs.Y)
        if self.groups[0].stored.options.log_output:
            signs = self.runs.Y.nansum(0).sign()
            lower = lower.clamp_min(0).where(signs > 0, lower)
            upper = upper.clamp_max(0).where(signs < 0, upper)
        return torch.stack([lower, upper])

    def _bounded(self, process: Process) -> Process:
        if not (bounds := self.output_bounds()).isfinite().any():
            return process
        lower, upper = bounds.view(2, *self.output_shape, 1)
        return Bounded(process, lower, upper, self.derived(State._noises).floor.sqrt()[..., None])

    def process(self) -> Process:
        """At the present hyperparameters, even if those are mere defaults."""
        return self.derived(State._process)

    def _trained_process(self) -> Process:
        for stored in (group.stored for group in self.groups if group.stored.is_at_defaults):
            raise ValueError(
                f"The model's {' and '.join(stored.needed)} have not been estimated. Call .fit() first, or "
                "give lengthscale and outputscale to the constructor."
            )
        return self.process()

    def trained_process(self) -> Process:
        return self.derived(State._trained_process)

    @property
    def block(self) -> int:
        """How many rows to predict at a time."""
        width = sum(len(served.outputs) * len(served.ensemble.used) for served in self.served())
        members = max(len(places) for served in self.served() for places in served.ensemble.places)
        return max(1, min(BLOCK_ENTRIES // width, *(group.block(members) for group in self.groups)))

    def degrees_of_freedom(self) -> float:
        """The least of any output's."""
        further = sum(fantasy.X.shape[-2] for fantasy in self.fantasies)
        return min(served.ensemble.degrees_of_freedom(further) for served in self.served())

    def _logarithmic_limits(self) -> Tensor:
        """`d` flags."""
        limits = [member.limits.kinds for group in self.groups for member in group.stored.read() if member.limits]
        return (torch.stack([0 * self.data.scales.width, *limits]) == LOGARITHMIC).any(0)

    def require_slopes_at(self, X: Tensor, wrts: list[Wrt]) -> None:
        """A logarithm puts 0 endlessly far away."""
        columns = [column for wrt in wrts for column in across(wrt) or wrt]
        if (self.derived(State._logarithmic_limits) & (X <= 0))[:, columns].any():
            raise ValueError(
                "A log input has no slope at its limit of 0. Ask within the runs' range, or pass log_inputs=()."
            )

    def differencing_variance(self, wrts: list[Wrt]) -> Tensor:
        """`... x c`: what taking differences of the boundaries' functions has cost each derivative."""
        found = self.runs.X.new_zeros(self.runs.Y.shape[1], len(wrts))
        for outputs, ensemble, _ in self.served():
            for boundary in ensemble.data.layout.boundaries:
                is_along = [boundary.fixed.keys().isdisjoint(wrt) for wrt in wrts]
                errors = [own and boundary.function.error(wrt) for own, wrt in zip(is_along, wrts, strict=True)]
                found[outputs] += (found.new_tensor(errors) / BOUND_IN_DEVIATIONS).square()
        return found.view(*self.output_shape, -1)

    def _noises(self) -> _Noises:
        found = self.runs.X.new_zeros(len(_Noises._fields), self.runs.Y.shape[1])
        run, slope, floor, possible = found
        for outputs, ensemble, sizes in self.served():
            stated = ensemble.data.new_variance
            run[outputs] = ensemble.run_noise_shares.sum(-1) if math.isnan(stated) else stated
            possible[outputs] = ensemble.noise_variance(lambda member: member.possible_noise) * (stated == 0)
            slope[outputs] = ensemble.noise_variance(lambda member: member.gradient_noise)
            floor[outputs] = (RESOLUTION * sizes) ** 2 + 1e-200
        return _Noises(*found.view(-1, *self.output_shape))

    def new_noise(self) -> Tensor:
        """The variance of a further run, for each output, on average over the box."""
        return self.derived(State._noises).run

    def possible_noise(self) -> Tensor:
        """For each output, what runs that are taken to be exact do not rule out."""
        return self.derived(State._noises).possible

    def noise_at(self, points: Tensor) -> Tensor:
        """The `... x k x q` variances of further runs. The points are shaped as for the process."""
        noise = self.new_noise()[..., None]
        varying = [own for own in self.served() if own.ensemble.noise_varies]
        if not varying:
            return noise.expand(*self.output_shape, points.shape[-2])
        flat = points.flatten(0, -2)
        table = noise.view(-1, 1).repeat(1, len(flat))
        for outputs, ensemble, _ in varying:
            table[outputs] = ensemble.noise_at(flat)
        table = table.view(*self.output_shape, *points.shape[:-1])
        return table.transpose(0, -2)[0] if self.output_shape and points.ndim > 2 else table

    def run_noise(self) -> Tensor:
        """The `n x k` variances of the runs, or for one output, those of the runs that have a value."""
        if not self.output_shape:
            return self.groups[0].run_noise()[~self.runs.values.isnan()]
        return self.runs.variance if isinstance(self.spec.noise, Tensor) else self.noise_at(self.runs.X).T

    def row_noise(self, rows: Rows, variance: Tensor | None = None) -> Tensor:
        """The `... x N` noise of new rows: `variance`, or a further run's, on values, and any inferred on slopes."""
        _, slope, floor, _ = (own[..., None] for own in self.derived(State._noises))
        parts = []
        for points, wrt, *_ in rows:
            if wrt:
                noise = (floor + slope) / self.data.scales.width[list(wrt)].prod() ** 2
            else:
                noise = floor + (self.noise_at(points) if variance is None else variance)
            parts.append(noise.expand(*noise.shape[:-1], points.shape[-2]))
        return join(parts, -1, 1)

    def _imagine(self, process: Process, fantasy: Fantasy) -> Posterior:
        rows = [Segment(fantasy.X)]
        values = [fantasy.Y]
        for column, slopes in enumerate(() if fantasy.gradients is None else fantasy.gradients.unbind(-1)):
            if (seen := ~slopes.isnan().reshape(-1, slopes.shape[-1]).any(0)).any():
                rows.append(Segment(fantasy.X if seen.all() else fantasy.X[..., seen, :], (column,)))
                values.append(slopes[..., seen])
        return condition(process, rows, join(values, -1, 1), self.row_noise(rows, fantasy.variance))

    def with_fantasy(self, fantasy: Fantasy) -> State:
        known: Known = {(compute,): self.derived(compute) for compute in (State._served, State._noises)}
        known[State._process,] = self._bounded(self._imagine(self.process(), fantasy))
        return replace(self.copy(), fantasies=(*self.fantasies, fantasy))._knowing(known)

    def copy(self) -> State:
        """With its own copy of the hyperparameters."""
        return replace(
            self, groups=[group.copy() for group in self.groups], components=Components(self.components.numbers())
        )

    def to(self, device: torch.device) -> State:
        fantasies = tuple(
            Fantasy._make(part if part is None else part.to(device) for part in f) for f in self.fantasies
        )
        return State(
            self.runs.to(device), self.spec, [group.to(device) for group in self.groups], fantasies, self.components
        )

    def with_stored_noise(self) -> State:
        return replace(self, groups=[group.with_stored_noise() for group in self.groups])

    def read(self, given: Tables, labels: Tables = FURTHER) -> Runs:
        """Further runs, from a user's tables. Without variances, they have those that the model was told to expect."""
        spec = self.spec
        count = self.output_shape[0] if self.output_shape else None
        if given.variance is None:
            given = given._replace(variance=spec.noise[None] if isinstance(spec.noise, Tensor) else spec.noise)
        columns = Columns(self.runs.X.shape[1], spec.names, count, spec.output_names, spec.reachable)
        runs = read_runs(given, columns, labels)
        require_within(runs.Y, spec.output_bounds, "The run in row {row}", spec.output_names)
        return runs
