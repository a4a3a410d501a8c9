"""An ODE solver in torch, so that autograd gives a simulator's gradients."""

from collections.abc import Callable

import torch
from scipy.integrate import DOP853
from torch import Tensor


def integrate(
    slope: Callable[[Tensor, Tensor], Tensor], start: Tensor, parameters: Tensor, end: float, tolerance: float = 1e-8
) -> Tensor:
    """The `s x n` states at time `end` of `n` autonomous systems, by Dormand and Prince's 8th-order rule.

    `slope` maps `s x n` states and `p x n` parameters to `s x n` rates. Each system takes its own
    steps, so a run's result does not depend on the others, and one stiff run does not slow them.
    """
    coupling, weights, error_weights = (start.new_tensor(table) for table in (DOP853.A, DOP853.B, DOP853.E5[:-1]))
    states = start
    remaining = start.new_full(start.shape[1:], end)
    steps = remaining / 100
    while len(active := remaining.nonzero()[:, 0]):
        state = states[:, active]
        rates = parameters[:, active]
        step = steps[active].minimum(remaining[active])
        stages = (step * slope(state, rates))[..., None]
        for row in coupling[1:]:
            stage = step * slope(state + stages @ row[: stages.shape[-1]], rates)
            stages = torch.cat([stages, stage[..., None]], -1)
        with torch.no_grad():
            error = ((stages @ error_weights).abs() / (1e-2 + state.abs())).amax(0).nan_to_num(torch.inf) / tolerance
        accepted = error <= 1
        states = states.index_copy(1, active[accepted], (state + stages @ weights)[:, accepted])
        remaining[active] -= step * accepted
        steps[active] = step * (0.9 * error ** (-1 / 6)).clamp(0.2, 3.0)
        if steps[active].min() < 1e-14 * end and not accepted.all():
            raise ValueError("The equations have no finite solution for some of these inputs. Stay within the bounds.")
    return states
