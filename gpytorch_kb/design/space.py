"""Points in a box, and local optimisation within it, independent of the inputs' units."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from gpytorch_kb.optimize import minimize


def from_unit(unit: Tensor, bounds: Tensor) -> Tensor:
    """Exact at both ends, so that no point is rounded out of the box."""
    return torch.lerp(bounds[0], bounds[1], unit.to(bounds))


def sobol_points(bounds: Tensor, count: int, seed: int) -> Tensor:
    return from_unit(SobolEngine(bounds.shape[1], scramble=True, seed=seed).draw(count, dtype=torch.float64), bounds)


def refine(
    loss: Callable[[Tensor], Tensor],
    start: Tensor,
    bounds: Tensor,
    evaluations: int,
    tolerance: float,
    apart: bool = False,
) -> Tensor:
    """Move the `n x d` points together, downhill and within the box. With `apart`, each has a loss of its own."""
    unit = ((start - bounds[0]) / (bounds[1] - bounds[0])).nan_to_num(0.0).clamp(0, 1)

    def losses(flat: Tensor, _: list[int]) -> Tensor:
        return loss(from_unit(flat.view(-1, start.shape[1]), bounds)).view(-1)

    found = minimize(losses, unit if apart else unit.reshape(1, -1), 0.0, 1.0, evaluations, tolerance)[0]
    return from_unit(found.view_as(start), bounds)
