"""Samples on a face become a boundary, whose function is an emulator of that face.

As rows of a GP they would be far less use: the GPs that gain most need a value at every projection.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb import tuning
from gpytorch_kb.boundaries import BoundarySamples, KnownBoundary, KnownFunction
from gpytorch_kb.boundaries.layout import contains
from gpytorch_kb.boundaries.projected import known_on
from gpytorch_kb.data.runs import Runs
from gpytorch_kb.inputs import Wrt
from gpytorch_kb.kernels.rows import Segment, join
from gpytorch_kb.lazy import lazy
from gpytorch_kb.levels import Levels
from gpytorch_kb.optimize import outside_inference_mode
from gpytorch_kb.processes.process import Moments, Paths, Process
from gpytorch_kb.state.group import Group


class Surrogate(KnownFunction):
    """The mean of an emulator of the `free` columns. Its uncertainty is the source of a `Discrepancy`."""

    def __init__(self, group: Group, free: list[int]) -> None:
        super().__init__(self, "The emulator of the samples")
        self.group = group
        self.free = free
        self._callable = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "process"}

    @lazy
    @outside_inference_mode
    @torch.no_grad()
    def process(self) -> Process:
        return self.group.ensemble().process

    def _within(self, points: Tensor, wrt: Wrt) -> Segment:
        return Segment(points[..., self.free].to(self.group.data.runs.X), tuple(map(self.free.index, wrt)))

    def __call__(self, X: Tensor, wrt: Wrt, *args: object, **options: object) -> Tensor:
        return self.process.at([self._within(X, wrt)]).mean.to(X)

    def _moments(self, segment: Segment, apart: bool) -> Moments:
        """`apart` makes each point a batch of its own."""
        if (key := (self, segment.wrt, apart)) not in (memo := segment.known.memo if segment.known else {}):
            points = segment.points[..., None, :] if apart else segment.points
            memo[key] = self.process.at([self._within(points, segment.wrt)])
        return memo[key]

    def _tile(self, first: Segment, second: Segment, diag: bool) -> Tensor:
        if not set(self.free).issuperset(first.wrt + second.wrt):
            return first.points.new_zeros(())
        same = first.known is second.known
        if diag and same and first.wrt == second.wrt:
            return self._moments(first, False).variance.to(first.points)
        memo = first.known.memo if same and first.known else {}  # Every step of a fit asks for the runs' own.
        if (key := (self, first.wrt, second.wrt, diag)) not in memo:
            left = self._moments(first, diag)
            right = self._moments(second, diag)
            tile = left.joint_covariance() if left is right else left.covariance(right)
            memo[key] = (tile[..., 0, 0] if diag else tile).to(first.points)
        return memo[key]

    def between(self, pairs: Sequence[tuple[Segment, Segment]], diag: bool) -> list[Tensor]:
        return [self._tile(*pair, diag) for pair in pairs]

    def deviations(self, shape: torch.Size) -> Paths:
        draw = self.process.deviations(shape)

        def one(points: Tensor, wrt: Wrt) -> Tensor:
            along = set(self.free).issuperset(wrt)
            return along * draw([self._within(points, wrt * along)]).to(points)

        return lambda rows: join([one(segment.points, segment.wrt) for segment in rows], -1, 1)


def _on_face(other: KnownBoundary, face: KnownBoundary, free: list[int], box: Tensor, points: Tensor) -> Tensor:
    full = points.new_zeros(len(points), box.shape[1]).index_copy(1, points.new_tensor(free).long(), points)
    return known_on(other, face.project(full), (), box)


def _edges(face: KnownBoundary, others: Sequence[KnownBoundary], free: list[int], box: Tensor) -> list[KnownBoundary]:
    """Where boundaries that have no error cross the face, in its own columns."""
    crossing = [b for b in others if not (b.error or face.error) and b.fixed.keys().isdisjoint(face.fixed)]
    return [
        KnownBoundary(
            {free.index(column): at for column, at in other.fixed.items()},
            partial(_on_face, other, face, free, box),
            [free.index(column) for column in other.wrt],
        )
        for other in crossing
    ]


def _fills(X: Tensor, levels: Levels) -> bool:
    """Whether the samples fill their box, by rank. A coarse grid or a curve needs the runs to fill its gaps."""
    if not levels.categories.are_all_in(X) or not (X := X[:, ~levels.flags(X)]).numel():
        return False
    ranks = torch.stack([column.unique(return_inverse=True)[1] for column in X.T], 1).double().cpu()
    if len(X) < X.shape[1] + 4 or ranks.amax(0).min() < tuning.FEW_LEVELS:
        return False
    probes, chance = torch.from_numpy(np.random.default_rng(0).random((256 + len(X), X.shape[1]))).split([256, len(X)])
    own, usual = (torch.cdist(probes, each).amin(1).mean() for each in ((ranks + 0.5) / (ranks.amax(0) + 1), chance))
    return bool(own < 1.5 * usual)


def with_surrogates(
    stated: Sequence[Any],
    box: Tensor,
    levels: Levels,
    saved: Sequence[Any] | None,
    every_face: bool,
    build: Callable[..., Group],
) -> list[Any]:
    """The boundaries, with one in place of each set of samples that lies on a face of its own.

    Args:
        stated: Boundaries and samples.
        box: The region of interest.
        levels: Those of the inputs.
        saved: The emulators' hyperparameters, or None, for each set of samples. Without this they are fitted.
        every_face: False leaves alone all the samples that can be rows, which those at infinity cannot.
        build: Takes the free columns, the samples, their edges, their bounds and any hyperparameters.
    """
    found = list(stated)
    sets = [k for k, each in enumerate(stated) if isinstance(each, BoundarySamples)]
    if saved is not None and len(saved) != len(sets):
        raise ValueError(f"samples has {len(saved)} entries, for {len(sets)} BoundarySamples. Pass the same ones.")
    for k in sorted(sets, key=lambda k: (stated[k].doubt, list(stated[k].fixed.items()))):
        samples = stated[k]
        given = None if saved is None else saved[sets.index(k)]
        free = [column for column in range(box.shape[1]) if column not in samples.fixed]
        planes = [each for each in found if isinstance(each, KnownBoundary)]
        at_limit = samples.X.isinf().any()
        face: Any = samples.fixed and free and KnownBoundary(samples.fixed, 0.0, error=samples.error)
        own_face = face and not any(contains(face, other) or contains(other, face) for other in planes)
        if own_face and (
            given or at_limit or (saved is None and every_face and _fills(samples.X[:, free], levels.on(free)))
        ):
            X = samples.X[:, free].to(box)
            bounds = torch.stack(torch.cat([box[:, free], X]).aminmax(dim=0))
            y = samples.y.to(box)[:, None]
            group = build(free, Runs(X, y, torch.zeros_like(y)), _edges(face, planes, free, box), bounds, given)
            face.function = Surrogate(group, free)
            face.samples = samples
            face.slot = samples.slot
            face.levels = levels
            found[k] = face
        elif at_limit:
            raise ValueError(f"{samples} lie in a limit that another boundary gives, or at one point. Drop them.")
    return found
