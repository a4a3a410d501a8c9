"""A GP that is not a `KnownBoundaryGP`, seen in the simulator's units."""

from dataclasses import dataclass
from typing import Any, Self, cast

import torch
from botorch.models.transforms import Normalize, Standardize
from gpytorch.kernels import Kernel
from gpytorch.models import ExactGP
from torch import Tensor

from gpytorch_kb.hosts.kernel import BoundaryAdjustedKernel
from gpytorch_kb.hosts.link import Link
from gpytorch_kb.hosts.units import Units
from gpytorch_kb.kernels.rows import Rows, Segment
from gpytorch_kb.lazy import lazy
from gpytorch_kb.processes.posterior import Posterior, condition
from gpytorch_kb.processes.prediction import Prediction
from gpytorch_kb.processes.process import Moments, Process

STOCK_BLOCK = 512
"""Points at a time. GPyTorch may build their joint covariance."""


@dataclass(eq=False)
class _StockMoments(Moments):
    rows: Rows
    X: Tensor
    """The points as the kernel sees them."""
    kernel: Kernel
    unit: Tensor

    @lazy
    def mean(self) -> Tensor:
        return torch.zeros_like(self.variance)

    @lazy
    def variance(self) -> Tensor:
        return self.unit * self.kernel(self.X, diag=True).double()

    def covariance(self, other: Self) -> Tensor:
        return self.unit * self.kernel(self.X, other.X).to_dense().double()


class StockGP(Process):
    """As a process it is the model's prior, without a mean. Its bounds are its `Normalize`'s, or around its runs."""

    block = STOCK_BLOCK

    def __init__(self, model: Any) -> None:
        if not (hasattr(model, "train_inputs") and getattr(model, "num_outputs", 1) == 1 or hasattr(model, "model")):
            raise TypeError(
                f"Expected a single-output GP, not {type(model).__name__}. For a ModelListGP, pass model.models[i], or "
                "build one KnownBoundaryGP of all the outputs."
            )
        self.model = model
        transformed = getattr(model, "_has_transformed_inputs", False)
        X = (model._original_train_inputs if transformed else getattr(model, "model", model).train_inputs[0]).detach()
        kernel = next((module for module in model.modules() if isinstance(module, BoundaryAdjustedKernel)), None)
        self.boundaries = () if kernel is None else kernel.boundaries
        self.units = cast(Units, Link().units(getattr(kernel, "units", None) or Units(), X))
        """Any scaling by hand, between the simulator and what the model is called with."""
        box = torch.stack(X.double().aminmax(dim=-2))
        transform = getattr(model, "input_transform", None)
        if isinstance(transform, Normalize) and not transform.reverse and transform.offset.ndim == X.ndim == 2:
            ends = transform.center + box.new_tensor([[-0.5], [0.5]])
            box[:, getattr(transform, "indices", slice(None))] = transform.offset + transform.coefficient * ends
        self.X = self.units.to_raw(X)
        self.bounds = self.units.to_raw(box).sort(0).values

    @torch.no_grad()
    def predict(self, X: Tensor, full_cov: bool = False) -> Prediction:
        model = self.model.eval()
        units = self.units
        blocks = units.from_raw(X).to(next(model.parameters())).split(len(X) if full_cov else STOCK_BLOCK)
        normals = [model.posterior(x).distribution if hasattr(model, "posterior") else model(x) for x in blocks]
        variance = torch.cat([normal.lazy_covariance_matrix.diagonal() for normal in normals]).clamp_min(0)
        covariance = units.y_scale**2 * normals[0].covariance_matrix if full_cov else None
        mean = units.y_offset + units.y_scale * torch.cat([normal.mean for normal in normals])
        return Prediction(mean, units.y_scale**2 * variance, covariance)

    @property
    def _unit_of_variance(self) -> Tensor:
        transform = getattr(self.model, "outcome_transform", None)
        if transform is not None and type(transform) is not Standardize:
            raise TypeError(
                f"Variances cannot be carried through {type(transform).__name__}. Use Standardize, or none."
            )
        return (self.units.y_scale * (1 if transform is None else transform.stdvs)).square().squeeze()

    def new_noise(self) -> Tensor:
        return self.model.likelihood.noise.detach().double().mean() * self._unit_of_variance

    def noise_at(self, points: Tensor) -> Tensor:
        return self.new_noise().expand(points.shape[-2])

    def row_noise(self, rows: Rows) -> Tensor:
        return self.noise_at(rows[0].points)

    def at(self, rows: Rows) -> "_StockMoments":
        if any(segment.wrt for segment in rows):
            raise TypeError("Planning for gradient runs needs a KnownBoundaryGP.")
        X = self.units.from_raw(rows[0].points).to(self.model.train_inputs[0])
        X = self.model.transform_inputs(X) if hasattr(self.model, "transform_inputs") else X
        return _StockMoments(rows, X, self.model.covar_module, self._unit_of_variance)

    @torch.no_grad()
    def process(self) -> Posterior:
        """A process with the model's posterior covariance."""
        if not isinstance(self.model.eval(), ExactGP) or not hasattr(self.model, "covar_module"):
            raise TypeError(
                f"Expected a KnownBoundaryGP or an exact GP with a covar_module, not {type(self.model).__name__}."
            )
        noise = (self.model.likelihood.noise.double() * self._unit_of_variance).expand(len(self.X))
        return condition(self, [Segment(self.X)], None, noise)
