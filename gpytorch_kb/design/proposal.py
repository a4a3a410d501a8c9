"""The next batch of runs, from a model and a goal."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpytorch_kb.adapters import describe
from gpytorch_kb.design.goals import Emulate, Goal, Request
from gpytorch_kb.design.optimum import Optimum
from gpytorch_kb.inputs import ArrayLike, as_count
from gpytorch_kb.model import KnownBoundaryGP
from gpytorch_kb.optimize import outside_inference_mode

NAMED: dict[str, Callable[[], Goal]] = {
    "emulate": Emulate,
    "minimize": Optimum,
    "maximize": partial(Optimum, maximize=True),
}


def as_goal(goal: Any, model: KnownBoundaryGP) -> Goal:
    if not len(model.state.runs.sites) and "bounds" not in model.state.spec.options:
        raise ValueError("The model has no runs and no bounds, so runs could go anywhere. Build it with bounds=.")
    if isinstance(goal, Goal):
        return goal
    if not (isinstance(goal, str) and goal in NAMED):
        raise ValueError(f'goal is {goal!r}. Use "emulate", "minimize", "maximize", or a Goal such as Optimum().')
    if goal != "emulate" and model.num_outputs > 1:
        raise ValueError(f"goal={goal!r} needs a model of one output. For several, use Optimum(output=...).")
    return NAMED[goal]()


@outside_inference_mode
@torch.no_grad()
def answer(goal: Goal, request: Request) -> Tensor:
    X = describe(request.start).points(goal.choose(request), f"What {type(goal).__name__}.choose returned")
    if len(X) < request.n:
        warnings.warn(
            f"Only {len(X)} of the {request.n} runs could be chosen: the goal found no other input worth a run.",
            stacklevel=4,
        )
    return X[: request.n]


def _fitted(model: KnownBoundaryGP) -> KnownBoundaryGP:
    is_unfitted = any(group.stored.is_at_defaults for group in model.state.groups)
    return KnownBoundaryGP.from_state(model.state.copy()).fit() if is_unfitted else model


def propose(
    model: KnownBoundaryGP,
    n: int,
    goal: str | Goal = "emulate",
    pending: ArrayLike = None,
    failed: ArrayLike = None,
    seed: int = 0,
) -> Tensor:
    """The next `n x d` runs. It keeps no state, so the same arguments give the same runs in any process.

    Args:
        model: Of the runs that have finished, if any. If it has not been fitted, a copy is.
        n: The number of runs.
        goal: "emulate", "minimize", "maximize", an `Optimum`, a question from `analysis`, or a `Goal` of your own.
        pending: The `m x d` inputs of runs that are under way. The new ones keep away from them.
        failed: Those of runs that gave nothing, beside any in `model.failed`. A region where they gather is avoided.
        seed: Seeds the search.

    Example:
        >>> empty = KnownBoundaryGP(None, None, bounds={"load": (0, 9)}, levels={"mesh": ["coarse", "fine"]})
        >>> first = propose(empty, 4)
        >>> empty.to_frame(propose(empty, 2, pending=first)).shape
        (2, 2)
    """
    if not isinstance(model, KnownBoundaryGP) or model.state.fantasies:
        raise TypeError("propose takes a KnownBoundaryGP that is not a fantasy. For another model, use v_optimal.")
    found = describe(model)
    goal = as_goal(goal, model)
    pending = found.X[:0] if pending is None else found.points(pending, "pending")
    failed = found.X[:0] if failed is None else found.points(failed, "failed")
    is_given = (torch.cdist(found.failed, failed, p=1) == 0).any(1)
    failed = torch.cat([found.failed[~is_given], failed])
    n = as_count(n, "n", least=0)
    seed = as_count(seed, "seed", least=0)
    fitted = partial(_fitted, model)
    return answer(goal, Request(n, pending, failed, seed, model, model.state.runs, fitted)) if n else found.X[:0]
