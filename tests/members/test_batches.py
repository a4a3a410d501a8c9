"""A batch of members against each of them alone."""

import pytest
import torch
from helpers import close, points, unit_box

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.fitting.objective import Likelihood
from gpytorch_kb.fitting.recipes import proposals, starting_member
from gpytorch_kb.kernels.rows import Segment, with_gradients
from gpytorch_kb.members.batches import batches, stacked
from gpytorch_kb.members.conditioned import Conditioned


def rising(x):
    return (1 + 2 * x[:, 0]) * (2 + torch.sin(3 * x[:, 1] + x[:, 2] * x[:, 3]))


def jostled(member, problem, random):
    """Every number that a search moves, a little way from its start."""
    for part in member.parts:
        numbers = part.numbers()
        for name, own in part.ranges(problem).items():
            step = 0.2 * torch.rand(numbers[name].shape, generator=random, dtype=torch.float64)
            step = step if own.moves is None else step * own.moves
            numbers[name] = numbers[name] + step if own.unit is None else numbers[name] * (-step).exp()
        member = member.with_parts(part.with_numbers(numbers))
    return member


@pytest.mark.parametrize("sloped", [False, True])
@pytest.mark.parametrize("faces", [0, 1])
@pytest.mark.parametrize("seed", range(2))
def test_every_recipe_gives_the_same_in_a_batch(seed, faces, sloped):
    X, random = points(7 if sloped else 22, 4, seed), torch.Generator().manual_seed(seed)
    slopes = torch.func.vmap(torch.func.grad(lambda x: rising(x[None])[0]))(X) if sloped else None
    model = KnownBoundaryGP(
        X, rising(X), [KnownBoundary({0: 0.0}, rising)] * faces, bounds=unit_box(4), train_dY=slopes
    )
    (group,), data = model.state.groups, model.state.data
    start, rows = starting_member(group.stored.read()[0], group.problem, []), data.observations
    members = [jostled(member, group.problem, random) for member in proposals(start, group.problem)]
    new = with_gradients(points(3, 4, 9)) if sloped else [Segment(points(3, 4, 9))]

    def results(member):
        moments = Conditioned.before_any_row(member, data).given(rows).process.at(new)
        return moments.mean, moments.variance, Likelihood(rows, data).profiled(member)

    sorted_into = batches(members, data, len(rows))
    assert len(members) >= 6 and len(sorted_into) == 1 + sloped
    for places in sorted_into:
        together = results(stacked([members[place] for place in places]))
        for row, place in enumerate(places):
            for batched, alone in zip(together, results(members[place]), strict=True):
                close(batched[row], alone, 1e-7, 1e-6)
