"""Outputs that share their GPs, in batches that each have one factorisation for each GP."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.boundaries.layout import Layout
from gpytorch_kb.boundaries.outputs import ForOutputs
from gpytorch_kb.boundaries.projected import BoundarySet
from gpytorch_kb.data.observations import Observations, observe
from gpytorch_kb.data.runs import Runs
from gpytorch_kb.data.table import Table
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.hyperparameters import NOISES, Hyperparameters, declarations
from gpytorch_kb.fitting.pool import Pool
from gpytorch_kb.fitting.sharing import Borrowed, averaged, borrow, most_useful, spread_over, weights_of
from gpytorch_kb.kernels.rows import Segment
from gpytorch_kb.processes.prior import with_known
from gpytorch_kb.processes.process import Process
from gpytorch_kb.state.current import ModelState

BATCH_ENTRIES = 160_000
"""Rows times outputs. Larger batches are no quicker, and fragment the memory."""
KEPT_ENTRIES = 40_000_000
"""Rows times outputs times GPs."""
MOST_MEMBERS, MOST_PATTERNS, PROBES = 8, 1000, 32


@dataclass
class Batch:
    outputs: np.ndarray
    data: TrainingData
    rows: Observations
    """Their values are those of the first output only."""
    members: list[Borrowed]
    weights: Tensor
    sizes: Tensor
    """Of each output's values."""

    @cached_property
    def process(self) -> Process:
        return averaged(self.members, self.weights, self.data)

    def inferred(self, name: str) -> Tensor:
        """The `k` variances of a noise."""
        each = [member.ratios * member.hyper.values.get(name, 0.0) for member in self.members]
        return (torch.stack(each, -1) * self.weights).sum(-1)


def patterns(table: Table, outputs: np.ndarray) -> list[np.ndarray]:
    """The outputs, grouped by which of their values are missing, with the commonest first."""
    packed = np.packbits(table.missing().cpu().numpy()[outputs], axis=1)
    if (packed == packed[:1]).all():
        return [outputs]
    _, which, counts = np.unique(packed, axis=0, return_inverse=True, return_counts=True)
    if len(counts) > MOST_PATTERNS:
        raise ValueError(
            f"The outputs are missing in {len(counts):,} different patterns, past the limit of {MOST_PATTERNS:,}. Drop "
            "the runs that have gaps, or fill the gaps."
        )
    return [outputs[which == pattern] for pattern in np.argsort(-counts, kind="stable")]


def _rows(table: Table, outputs: np.ndarray, known: Sequence[ForOutputs], data: TrainingData) -> Observations:
    """Which rows carry information depends on their places alone, so one output shows that for them all."""
    own, noisy = table.of(outputs), bool(np.isnan(data.new_variance))
    one, slopes = own.of(0), torch.full_like(table.X, torch.nan)
    runs = Runs(
        table.X,
        one.Y,
        torch.full_like(one.Y, torch.nan if noisy else 0.0),
        slopes if one.gradients is None else one.gradients,
    )
    alone = BoundarySet(Layout([each.of_one(outputs[0]) for each in known], data.layout.separate), data.scales.bounds)
    spread = own.Y[:, 0].nan_to_num(0.0).abs().sum().item() / max(len(own.Y), 1)
    rows = observe(runs, alone, data.scales._replace(spread=max(spread, data.scales.spread)))
    levels = own.Y.T[:, rows.run.clamp_min(0)] if len(own.Y) else own.Y.new_empty(len(outputs), len(rows))
    for source, samples in enumerate(each for each in known if hasattr(each.known, "y")):
        there = rows.source == source
        levels[:, there] = samples.samples().to(levels)[rows.place[there]][:, samples.place[outputs]].T
    values = levels if own.gradients is None else levels.clone()
    for kind, wrt in enumerate(rows.wrts[1:], 1):
        values[:, rows.kind == kind] = own.gradients[rows.run[rows.kind == kind], :, wrt[0]].T  # type: ignore[index]
    floor = rows.floor * (data.scales.spread / max(spread, data.scales.spread)) ** 2
    return replace(rows, boundaries=data.boundaries, values=values, level=levels, floor=floor)


def batches(
    table: Table, outputs: np.ndarray, known: Sequence[ForOutputs], lead: ModelState, members: Sequence[Hyperparameters]
) -> Iterator[Batch]:
    """`lead` is the state of one of the outputs, in whose units the `members` are."""
    data = lead.data.with_noise(True) if any("noise" in hyper.values for hyper in members) else lead.data
    points = Pool(data, lead.stored.options, declarations(data.scales)).probes[0].points[:PROBES]
    size = max(BATCH_ENTRIES // max(len(data.observations), 1), 4 * len(data.observations))
    for alike in patterns(table, outputs):
        for own in np.array_split(alike, -(-len(alike) // size)):
            if any(b.function.constant is None for b in data.layout.given) or any(
                e.known.function.constants for e in known if hasattr(e.known, "function")
            ):
                layout = Layout([each.of_batch(own) for each in known], data.layout.separate)
                data = replace(data, boundaries=BoundarySet(layout, data.scales.bounds))
            rows, probes = _rows(table, own, known, data), with_known([Segment(points)], data.boundaries)
            found = [borrow(hyper, data, rows, probes) for hyper in members]
            if (lost := torch.stack([member.scores for member in found]).isinf().all(0)).any():
                output = own[int(lost.nonzero()[0])]
                raise ValueError(f'Output {output} has no one sign, which log_output=True needs. Leave it at "auto".')
            first = replace(rows, values=rows.values[0].clone(), level=rows.level[0].clone())
            yield Batch(
                own, data, first, found, weights_of(found, rows.values), rows.values.abs().mean(-1).nan_to_num(1.0)
            )
    for each in known:
        each.forget()


def pooled(
    table: Table, outputs: np.ndarray, known: Sequence[ForOutputs], lead: ModelState, fitted: Sequence[ModelState]
) -> list[Hyperparameters]:
    """The most useful GPs of the `fitted` representatives, in the units of `lead`."""
    members = []
    for state in fitted:
        ratio = (
            (lead.data.scales.spread / state.data.scales.spread) ** 2
            if "outputscale" in state.stored.options.free
            else 1
        )
        for hyper in state.stored.read():
            scaled = {name: ratio * hyper.values[name] for name in hyper.values.keys() & {"outputscale", *NOISES}}
            members.append(replace(hyper.updated(**scaled, noise_growth=None), weight=1.0))
    alike = patterns(table, outputs)[0]
    trial = [*batches(table, alike[spread_over(len(alike), 128)], known, lead, members)][0].members
    most = min(MOST_MEMBERS, max(2, KEPT_ENTRIES // max(len(lead.data.observations) * len(outputs), 1)))
    chosen = [members[k] for k in most_useful(trial, most if lead.stored.options.average else 1)]
    return chosen if lead.stored.options.average or len(chosen) == 1 else [replace(chosen[0], weight=0.0), *chosen[1:]]
