"""Which outputs are fitted apart, and which share their members."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from gpytorch_kb.data.runs import Runs
from gpytorch_kb.fitting.likeness import representatives, unlike_the_rest
from gpytorch_kb.state.group import Group
from gpytorch_kb.state.shared import SharedGroup, patterns, values_of
from gpytorch_kb.state.spec import Spec

MOST_APART = 500


def _cannot_share(spec: Spec, covers: np.ndarray) -> np.ndarray:
    """A flag for each output. `covers` says which boundaries each has."""
    apart = covers[[bool(each.known.error) for each in spec.known]].any(0) | callable(spec.options.get("kernel"))
    if isinstance(spec.noise, Tensor):
        apart |= (spec.noise > 0).cpu().numpy()
    if apart.sum() > MOST_APART:
        raise ValueError(
            f"Stated noise, a boundary's error or a kernel of your own makes each output need its own fit, and "
            f"{apart.sum():,} are past the limit of {MOST_APART}. Leave those out: noise is then inferred."
        )
    return np.asarray(apart)


def grouped(runs: Runs, spec: Spec) -> list[Group]:
    """Outputs share if they are many and alike, and have the same exact boundaries and no stated noise."""
    covers = np.array([each.place >= 0 for each in spec.known], bool).reshape(-1, runs.Y.shape[1])
    apart = _cannot_share(spec, covers)
    groups = list[Group]()
    kinds = np.unique(np.vstack([covers, apart]), axis=1, return_inverse=True)[1] if len(covers) else apart
    for outputs in (np.flatnonzero(kinds == kind) for kind in np.unique(kinds)):
        alone = outputs if apart[outputs[0]] else outputs[unlike_the_rest(values_of(runs, outputs))]
        groups += [spec.group_of(runs, output) for output in alone.tolist()]
        if len(rest := np.setdiff1d(outputs, alone)):
            patterns(runs, rest)  # Too many are refused at once.
            lead = int(rest[representatives(values_of(runs, rest))[0]])
            groups.append(SharedGroup.led_by(spec.group_to_share(runs, lead), rest))
    return sorted(groups, key=lambda group: group.outputs[0])


def regrouped(runs: Runs, spec: Spec, saved: Sequence[Mapping[str, Any]]) -> list[Group]:
    """From each group's `outputs`, its `lead` if they share, and its hyperparameters."""
    if sorted(output for group in saved for output in group["outputs"]) != list(range(runs.Y.shape[1])):
        raise ValueError("groups is for other outputs. Pass the hyperparameters of a model with the same ones.")
    groups = list[Group]()
    for given in map(dict, saved):
        outputs = np.array(given.pop("outputs"))
        if (lead := given.pop("lead", None)) is None:
            groups.append(spec.group_of(runs, int(outputs[0]), given))
        else:
            groups.append(SharedGroup.led_by(spec.group_to_share(runs, lead, given), outputs))
    return groups
