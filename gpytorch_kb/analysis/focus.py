"""What the questions have in common as goals: runs that make the emulator accurate where some points lie."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.analysis.measurements import Comparison
from gpytorch_kb.design import Emulate, Request
from gpytorch_kb.model import KnownBoundaryGP

POINTS = 256


def snapshot(model: Any) -> Any:
    """A copy that a later fit of the model does not change."""
    return model.at_places(range(model.num_outputs)) if isinstance(model, KnownBoundaryGP) else copy.deepcopy(model)


def first_runs(request: Request) -> int:
    """How many runs must be in before the emulator is trusted to say where the answer lies."""
    return 2 * request.pending.shape[1] + 2


def emulating(request: Request, X: Tensor, comparison: Comparison) -> Tensor:
    """V-optimal runs for these `N x d` points, each at the controls of some observation."""
    random = np.random.default_rng(request.seed)
    points = X[torch.from_numpy(np.resize(random.permutation(len(X)), POINTS))]
    controls = comparison.controls[torch.from_numpy(random.integers(len(comparison.controls), size=POINTS))]
    points[:, comparison.controlled] = controls[:, comparison.controlled]
    return Emulate(request.space.nearest(points)).choose(request)
