"""History matching."""

from typing import Any

import torch
from botorch.models import ModelListGP
from torch import Tensor

from gpytorch_kb.adapters import describe
from gpytorch_kb.inputs import ArrayLike, as_values, as_variances, require_same_index


def implausibility(
    model: Any,
    X: ArrayLike,
    observed: ArrayLike,
    observation_variance: ArrayLike = 0.0,
    discrepancy_variance: ArrayLike = 0.0,
    by_output: bool = False,
) -> Tensor:
    """How many standard deviations the emulator's mean at each input is from what was observed.

    Inputs above 3 are usually ruled out. Pass the rest to `v_optimal` as `mc_points`.

    Args:
        model: A single-output GP, or a `ModelListGP` of `k`.
        X: The `m x d` inputs.
        observed: The `k` measurements.
        observation_variance: Their variances, one number or `k`.
        discrepancy_variance: The variances of the simulator's distance from reality, one number or `k`.
        by_output: Give `m x k` values, in place of the `m` largest over the outputs.

    Example:
        >>> from gpytorch_kb import KnownBoundaryGP
        >>> model = KnownBoundaryGP([[0.0], [1.0]], [1.0, 3.0], lengthscale=1.0, outputscale=1.0)
        >>> implausibility(model, [[0.0], [1.0]], observed=1.0, observation_variance=0.25).round()
        tensor([0., 4.], dtype=torch.float64)
    """
    models = list(model.models) if isinstance(model, ModelListGP) else [model]
    require_same_index(observed, observation_variance, "observation_variance")
    require_same_index(observed, discrepancy_variance, "discrepancy_variance")
    targets = as_values(observed, "observed", len(models), unit="outputs")
    variances = as_variances(observation_variance, "observation_variance", len(models), unit="outputs")
    variances = variances + as_variances(discrepancy_variance, "discrepancy_variance", len(models), unit="outputs")
    distances = []
    for member, target, variance in zip(models, targets.tolist(), variances.tolist(), strict=True):
        prediction = (found := describe(member)).predict(found.points(X, "X"))
        round_off = (1e-12 * target) ** 2 + 1e-300
        distances.append((prediction.mean - target).abs() / (prediction.variance + variance + round_off).sqrt())
    return torch.stack(distances, -1) if by_output else torch.stack(distances).amax(0)
