"""New states from old ones: with other runs, with fitted members, or with fewer outputs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from gpytorch_kb import tuning
from gpytorch_kb.boundaries.outputs import ForOutputs
from gpytorch_kb.data.reading import FURTHER, Tables, warn_of_failures
from gpytorch_kb.data.runs import Runs
from gpytorch_kb.state.components import Components, fitted_components, may_blend
from gpytorch_kb.state.group import Group, Served
from gpytorch_kb.state.grouping import grouped
from gpytorch_kb.state.state import State


def _grown(state: State, number: int, runs: Runs, own: Runs) -> tuple[Group, list[Served]]:
    """A group with its `own` further runs, and what it serves, if that is known yet. `runs` are all of them."""
    old = state.groups[number]
    group = old.copy().with_data(old.data.plus(own))
    if not group.lacks_noise:
        served = group.updated(partial(state.served_by, number), len(state.runs.X))
        if served is not None:
            return group, served
    if group.stored.is_fitted and group.can_be_fitted:  # Its members would now be worse than those of a new fit.
        return group.fitted(runs, state.spec, warm=False), []
    group = group.with_first_noise() if group.lacks_noise else group
    return group, group.served(runs, state.spec)


@torch.no_grad()
def with_further_runs(state: State, given: Tables) -> State:
    """At a cost of O(n^2). A group is fitted again only if its members cannot take them."""
    if given.variance is not None and state.output_shape and not isinstance(state.spec.noise, torch.Tensor):
        raise ValueError("This model was built without stated variances, so it takes none. Leave noise out.")
    more = state.read(given)
    warn_of_failures(more, FURTHER.Y)
    runs = state.runs.plus(more)
    groups = []
    known = {}
    for number, old in enumerate(state.groups):
        with state.spec.blaming(old.lead, runs):
            own = old.as_own(more) if given.variance is None else more.of([old.lead])
            group, served = _grown(state, number, runs, own)
        groups.append(group)
        if served:
            known[number] = served
    return _with_groups(state, runs, groups).already_serving(known)


def with_runs(state: State, runs: Runs, keep_bounds: bool) -> State:
    """With these runs in place of its own, and the scales that they give. It shares its hyperparameters."""
    groups = []
    for group in state.groups:
        with state.spec.blaming(group.lead, runs):
            groups.append(group.with_data(group.data.rescaled(group.as_own(runs), keep_bounds)))
    return _with_groups(state, runs, groups)


def _which_are_noisy(groups: Sequence[Group]) -> list[bool]:
    return [math.isnan(group.data.new_variance) for group in groups]


def _with_groups(state: State, runs: Runs, groups: Sequence[Group]) -> State:
    """The components of a subset lack the other outputs of these runs, and exact ones cannot take new noise."""
    keeps_blend = _which_are_noisy(state.groups) == _which_are_noisy(groups) and not state.components.others.numel()
    components = Components(state.components.numbers() if keeps_blend else None)
    return State(runs, state.spec, groups, components=components)


def replanned(state: State, more: Runs | None, like: State | None) -> State:
    """With any further runs and the same bounds, ready to be fitted, from the hyperparameters of any `like`."""
    runs = state.runs if more is None else state.runs.plus(more)
    if like is None and state.output_shape and state.groups[0].stored.options.learnt:
        spec = replace(state.spec, options=state.spec.options | {"bounds": state.bounds})
        return State(runs, spec, grouped(runs, spec))
    return with_runs((like or state).copy(), runs, keep_bounds=True)


def fitted(state: State, warm: bool) -> State:
    """Estimate the hyperparameters, in place."""
    if state.fantasies:
        raise ValueError("A fantasy model, or one with a batch shape, cannot be fitted. Fit the one it came from.")
    count = state.data.scales.run_count
    groups = state.groups
    is_fresh = not warm and groups[0].stored.options.learnt
    were_too_few = count <= tuning.FEW_OUTPUTS and count != len(state.runs.X)  # To show which outputs are alike.
    if is_fresh and were_too_few and state.output_shape:
        groups = grouped(state.runs, state.spec)
    each = []
    for group in groups:
        with state.spec.blaming(group.lead, state.runs):
            each.append(group.fitted(state.runs, state.spec, warm))
    state = State(state.runs, state.spec, each, components=state.components)
    return _with_fitted_components(state) if is_fresh else state


def _with_fitted_components(state: State) -> State:
    """Boundaries make the outputs' own GPs far the better. Other options say what the user wants of each output."""
    options = state.groups[0].stored.options
    is_default = options.learnt.shape and options.average and not options.log_output and options.doubted.values
    is_plain = state.data.stated_trend == "auto" and not (state.spec.known or state.spec.levels.categories)
    if not (is_default and is_plain and may_blend(state.runs)):
        return replace(state, components=Components())
    components = fitted_components(state.runs, state.served(), state.bounds, state.new_noise())
    served = {number: state.served_by(number) for number in range(len(state.groups))}
    return replace(state, components=components).already_serving(served)


def subset(state: State, outputs: Sequence[int]) -> State:
    """The same members, for some of the outputs."""
    outputs = list(outputs)
    places = np.full(state.runs.Y.shape[1], -1)
    places[outputs] = np.arange(len(outputs))
    runs = state.runs.of(outputs)
    spec = state.spec.within(outputs)
    groups = []
    for number, group in enumerate(state.groups):
        if (places[group.outputs] >= 0).any():
            groups.append(group.copy().within(places, runs, spec, partial(state.served_by, number)))
    found = State(runs, spec, groups, components=state.components.within(outputs, state.runs))
    if found.output_shape:
        return found
    known = [ForOutputs(each, 1, None) for each in groups[0].data.layout.originals]  # As any model of one output has.
    return replace(found, spec=replace(spec, known=known))
