"""The V-optimality criterion: the mean posterior variance after some further runs."""

from typing import Any

import torch
from torch import Tensor

from gpytorch_kb.adapters import describe
from gpytorch_kb.descriptions import Description
from gpytorch_kb.design.space import Space
from gpytorch_kb.inputs import ArrayLike
from gpytorch_kb.kernels.rows import Segment, with_gradients
from gpytorch_kb.optimize import outside_inference_mode
from gpytorch_kb.processes.posterior import Posterior, as_posterior, condition
from gpytorch_kb.processes.process import Process


def after_runs(description: Description, process: Process, X: Tensor, gradients: bool) -> Posterior:
    """The process once runs at the `... x q x d` points are in, whatever they return."""
    rows = with_gradients(X) if gradients else [Segment(X)]
    return condition(process, rows, None, description.source.row_noise(rows))


def integration_points(description: Description, mc_points: ArrayLike, count: int, seed: int) -> Tensor:
    if mc_points is None:
        return Space.of(description).filling(count, seed)
    if not len(points := description.points(mc_points, "mc_points")):
        raise ValueError("mc_points is empty. Give at least one point of the region of interest.")
    return points


class IntegratedVariance:
    """The criterion as a low-rank update: the integration points meet the existing runs only once."""

    def __init__(self, description: Description, process: Process, mc_points: Tensor, gradients: bool) -> None:
        self.description = description
        self.process = as_posterior(process)
        self.gradients = gradients
        with torch.no_grad():
            self.region = self.process.at([Segment(mc_points)])
            self.now = self.region.variance.mean(-1)

    def __call__(self, X: Tensor) -> Tensor:
        """The `...` shares of the mean variance that are left after runs at the `... x q x d` points."""
        X = X[..., None, :, :] if self.now.ndim and X.ndim > 2 else X
        after = after_runs(self.description, self.process, X, self.gradients)
        shares = after.updated(self.region).variance.mean(-1) / self.now
        return shares.mean(-1) if self.now.ndim else shares


@outside_inference_mode
@torch.no_grad()
def integrated_variance(
    model: Any, X_new: ArrayLike = None, gradients: bool = False, mc_points: ArrayLike = None
) -> Tensor:
    """The mean posterior variance over the region, after further runs at `X_new`. It needs no outputs.

    Args:
        model: A `KnownBoundaryGP`, fitted or not, or a `SingleTaskGP`.
        X_new: The `q x d` further runs, or None for the variance now.
        gradients: Whether each further run also returns its gradient.
        mc_points: `M x d` points that stand for the region. Default: 4,096 Sobol points in the bounds.

    Returns:
        One variance for each output, in its units squared.

    Example:
        >>> from gpytorch_kb import KnownBoundaryGP
        >>> model = KnownBoundaryGP(None, None, bounds=[[0], [1]], lengthscale=0.2, outputscale=1.0)
        >>> adjoint_runs, plain_runs = [[0.2], [0.5], [0.8]], [[0.1], [0.4], [0.6], [0.9]]
        >>> bool(integrated_variance(model, adjoint_runs, gradients=True) < integrated_variance(model, plain_runs))
        True
    """
    description = describe(model)
    process = description.source.process()
    points = integration_points(description, mc_points, 4096, seed=2**20)
    if X_new is not None and len(X_new := description.points(X_new, "X_new")):
        process = after_runs(description, process, X_new, gradients)
    block = min(2048, description.source.block)
    return torch.cat([process.at([Segment(x)]).variance for x in points.split(block)], -1).mean(-1)
