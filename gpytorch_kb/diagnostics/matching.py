"""History matching."""

from typing import Any

from torch import Tensor

from gpytorch_kb.adapters import Outputs
from gpytorch_kb.inputs import ArrayLike, as_variances, require_same_index


def implausibility(
    model: Any,
    X: ArrayLike,
    observed: ArrayLike,
    observation_variance: ArrayLike = 0.0,
    discrepancy_variance: ArrayLike = 0.0,
    by_output: bool = False,
    simulator_noise: bool = True,
) -> Tensor:
    """How many standard deviations the emulator's mean at each input is from what was observed.

    Inputs above 3 are usually ruled out. Pass the rest to `v_optimal` as `mc_points`. For waves, use
    `analysis.HistoryMatch`.

    Args:
        model: A GP of `k` outputs, or a `ModelListGP`.
        X: The `m x d` inputs.
        observed: The `k` measurements.
        observation_variance: Their variances, one number or `k`.
        discrepancy_variance: The variances of the simulator's distance from reality, one number or `k`.
        by_output: Give `m x k` values, in place of the `m` largest over the outputs.
        simulator_noise: Whether the model's noise counts too, as for one run of a noisy simulator. False matches the
            simulator's mean.

    Example:
        >>> from gpytorch_kb import KnownBoundaryGP
        >>> model = KnownBoundaryGP([[0.0], [1.0]], [1.0, 3.0], lengthscale=1.0, outputscale=1.0)
        >>> implausibility(model, [[0.0], [1.0]], observed=1.0, observation_variance=0.25).round()
        tensor([0., 4.], dtype=torch.float64)
    """
    outputs = Outputs(model)
    mean, variance = outputs.predict(X)
    targets = outputs.in_order(observed, "observed")
    if simulator_noise:
        variance = variance + outputs.noise(X)
    for name, own in {
        "observation_variance": observation_variance,
        "discrepancy_variance": discrepancy_variance,
    }.items():
        require_same_index(None if outputs.names else observed, own, name)
        own = outputs.in_order(own, name) if hasattr(own, "keys") else own
        variance = variance + as_variances(own, name, outputs.count, "outputs").to(mean)
    distances = (mean - targets.to(mean)).abs() / (variance + (1e-12 * targets.to(mean)) ** 2 + 1e-300).sqrt()
    return distances if by_output else distances.amax(-1)
