"""For BoTorch loops: the V-optimality acquisition function, and the best point already known."""

from typing import Any

import torch
from botorch.acquisition import AcquisitionFunction
from botorch.acquisition.input_constructors import acqf_input_constructor
from botorch.models.model import Model
from botorch.utils.transforms import concatenate_pending_points, t_batch_mode_transform
from torch import Tensor

from gpytorch_kb.adapters import describe_some
from gpytorch_kb.design.criterion import IntegratedVariance, integration_points
from gpytorch_kb.design.known_best import best_on_boundaries
from gpytorch_kb.design.space import sobol_points
from gpytorch_kb.optimize import outside_inference_mode

__all__ = ["best_on_boundaries", "qIntegratedVarianceReduction"]


class qIntegratedVarianceReduction(AcquisitionFunction):
    """The share of the mean posterior variance that `q` further runs, with any pending ones, would remove.

    It maps `b x q x d` candidates to `b` shares, by a low-rank update of the model as it was at construction.
    They do not depend on the output's units: multiply by `mean_variance` for the fall itself.

    Args:
        model: A `KnownBoundaryGP`, or a `SingleTaskGP` with or without our modules.
        mc_points: `M x d` points that stand for the region or the input distribution, in the candidates' units.
        X_pending: `m x d` runs under way.
        gradients: Whether each run also returns its gradient.

    Example:
        >>> from gpytorch_kb import KnownBoundaryGP
        >>> model = KnownBoundaryGP([[0.1], [0.5]], [1.0, 2.0], lengthscale=0.2, outputscale=1.0)
        >>> qIntegratedVarianceReduction(model, torch.rand(64, 1))(torch.rand(5, 2, 1)).shape
        torch.Size([5])
    """

    @outside_inference_mode
    def __init__(
        self, model: Model, mc_points: Tensor, X_pending: Tensor | None = None, gradients: bool = False
    ) -> None:
        super().__init__(model)
        description = describe_some(model)
        self.mc_points = integration_points(description, mc_points, 1024, seed=0)
        self._to_raw = description.to_raw
        process = description.source.process()
        region = self._to_raw(self.mc_points)
        self._criterion = IntegratedVariance(description, process, region, gradients)
        self.mean_variance = self._criterion.now
        self.set_X_pending(X_pending)

    @concatenate_pending_points
    @t_batch_mode_transform()  # type: ignore[arg-type]
    def forward(self, X: Tensor) -> Tensor:
        blocks = self._to_raw(X.double()).flatten(0, -3).split(max(1, 2**18 // (X.shape[-2] * len(self.mc_points))))
        return (1 - torch.cat([self._criterion(block) for block in blocks])).view(X.shape[:-2])


@acqf_input_constructor(qIntegratedVarianceReduction)
def _construct_inputs(
    model: Model,
    bounds: list[tuple[float, float]],
    num_mc_points: int = 1024,
    mc_points: Tensor | None = None,
    X_pending: Tensor | None = None,
    gradients: bool = False,
) -> dict[str, Any]:
    if mc_points is None:
        mc_points = sobol_points(torch.as_tensor(bounds, dtype=torch.float64).T, num_mc_points, seed=0)
    return {"model": model, "mc_points": mc_points, "X_pending": X_pending, "gradients": gradients}
