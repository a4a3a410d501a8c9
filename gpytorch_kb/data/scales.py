"""The sizes of a problem. The fit and every tolerance are relative to them, so that units do not matter."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpytorch_kb.boundaries import KnownBoundary
from gpytorch_kb.boundaries.layout import Layout
from gpytorch_kb.data.runs import Runs
from gpytorch_kb.inputs import Wrt
from gpytorch_kb.levels import NO_LEVELS, Levels


class Scales(NamedTuple):
    """Fixed when a model is built, and kept when it is conditioned."""

    bounds: Tensor
    box: Tensor
    """Where the runs are expected. Unlike the default `bounds`, it ignores a distant boundary."""
    level: float
    spread: float
    bounds_stated: bool
    run_count: int
    """How many runs these scales come from."""
    errors: int = 0
    """How many boundaries and sets of samples have an error."""
    levels: Levels = NO_LEVELS

    @property
    def width(self) -> Tensor:
        return self.box[1] - self.box[0]

    def of_derivative(self, wrt: Wrt) -> float:
        """The typical size of a derivative."""
        return self.spread / self.width[list(wrt)].prod().item()


def _with_room(box: Tensor) -> Tensor:
    """Widen any column in which nothing varies."""
    margin = (box[0] == box[1]) * box[0].abs().where(box[0] != 0, 1.0) / 2
    return torch.stack([box[0] - margin, box[1] + margin])


def boxes(sites: Tensor, layout: Layout, bounds: Tensor | None, levels: Levels) -> tuple[Tensor, Tensor]:
    """The `bounds` and the `box`, from the `n x d` points observed, or if they are few from the samples too."""
    if bounds is not None:
        return bounds, torch.stack(torch.cat([bounds, sites]).aminmax(dim=0))
    boundaries = layout.given
    for samples in (*layout.samples, *(b.samples for b in boundaries if b.samples)) if len(sites) <= 4 else ():
        sites = torch.cat([sites, samples.X[samples.X.isfinite().all(1)].to(sites)])
    box = (
        torch.stack(sites.aminmax(dim=0)) if len(sites) else sites.new_tensor([[0.0], [1.0]]).repeat(1, sites.shape[1])
    )
    for column, choice in levels.items():
        box[:, column] = box.new_tensor(choice.ends)
    bounds = box.clone()
    lower, upper = box.clone()
    for column, at in (item for boundary in boundaries for item in boundary.fixed.items()):
        if math.isinf(at):
            continue
        width = upper[column] - lower[column]
        distant = len(sites) > 4 and width > 0 and not lower[column] - width <= at <= upper[column] + width
        for grown in [bounds] if distant else [bounds, box]:
            grown[0, column].clamp_(max=at)
            grown[1, column].clamp_(min=at)
    return _with_room(bounds), _with_room(box)


def level_and_spread(
    runs: Runs, boundaries: Sequence[KnownBoundary], sampled: Tensor, width: Tensor
) -> tuple[float, float]:
    """From the runs; failing that from the boundaries too, then the derivatives; failing all, 0 for both."""
    informative = ~runs.values.isnan()
    for boundary in boundaries:
        informative &= bool(boundary.wrt or not boundary.exact) | (boundary.offset(runs.X, width) > 0)
    values = runs.values[informative].unique()
    pooled = torch.cat([values, sampled])
    level = (values if len(values) > 2 else pooled).mean().nan_to_num(0.0).item()
    changes = [(runs.slopes * width).flatten(), *(d.values * width[list(d.wrt)].prod() for d in runs.derivatives)]
    for spread in (
        values.std() if len(values) > 2 else 0,
        pooled.std() if len(pooled) > 1 else 0,
        torch.cat(changes).square().nanmean().sqrt() / 3,
    ):
        if spread > 1e-14 * abs(level):
            return level, float(spread)
    return level, 0.0
