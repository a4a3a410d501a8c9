"""One view of any single-output model, ours or not, for designs, diagnostics and plots."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from botorch.models.transforms.outcome import Standardize
from gpytorch.models import ExactGP
from torch import Tensor

from gpytorch_kb.algebra.posterior import Posterior
from gpytorch_kb.algebra.rows import Rows, Segment
from gpytorch_kb.boundaries import KnownBoundary
from gpytorch_kb.inputs import ArrayLike, Names, as_bounds, as_points
from gpytorch_kb.models.gp import KnownBoundaryGP
from gpytorch_kb.models.prediction import Prediction
from gpytorch_kb.modules.kernel import BoundaryAdjustedKernel


class Description(NamedTuple):
    X: Tensor
    """The raw `n x d` inputs of the runs."""
    bounds: Tensor
    boundaries: tuple[KnownBoundary, ...]
    names: Names

    def points(self, X: ArrayLike, name: str) -> Tensor:
        return as_points(X, name, self.X.shape[1], self.names).to(self.X.device)


def describe(model: Any, bounds: ArrayLike = None) -> Description:
    """Without `bounds`, a stock model's are those of its `Normalize`, or else the box around its runs."""
    if isinstance(model, KnownBoundaryGP):
        found = Description(model.emulator.runs.X, model.bounds, model.boundaries, model.input_names)
    elif hasattr(model, "train_inputs") and getattr(model, "num_outputs", 1) == 1 or hasattr(model, "model"):
        raw = (
            getattr(model, "_original_train_inputs", None) if getattr(model, "_has_transformed_inputs", False) else None
        )
        X = (getattr(model, "model", model).train_inputs[0] if raw is None else raw).detach().double()
        box = getattr(getattr(model, "input_transform", None), "bounds", None)
        box = box.double() if box is not None and box.shape == (2, X.shape[-1]) else torch.stack(X.aminmax(dim=-2))
        kernels = [module for module in model.modules() if isinstance(module, BoundaryAdjustedKernel)]
        found = Description(X, box, kernels[0].boundaries if kernels else (), None)
    else:
        raise TypeError(
            f"Expected a single-output GP, not {type(model).__name__}. For a ModelListGP, pass model.models[i]."
        )
    if found.X.ndim != 2 or len(getattr(model, "batch_shape", ())):
        raise ValueError("This model has a batch shape, as a fantasy model does. Pass an unbatched one.")
    box = found.bounds if bounds is None else as_bounds(bounds, found.X.shape[1], found.names, found.X).to(found.X)
    return found._replace(bounds=box)


@torch.no_grad()
def predict_any(model: Any, X: Tensor, full_cov: bool = False) -> Prediction:
    """The noise-free values at `m x d` raw points."""
    if isinstance(model, KnownBoundaryGP):
        return model.predict(X, full_cov=full_cov)
    model.eval()
    X = X.to(next(model.parameters()))
    blocks = X.split(len(X) if full_cov else 512)
    normals = [model.posterior(x).distribution if hasattr(model, "posterior") else model(x) for x in blocks]
    variance = torch.cat([normal.lazy_covariance_matrix.diagonal() for normal in normals]).double().clamp_min(0)
    covariance = normals[0].covariance_matrix.double() if full_cov else None
    return Prediction(torch.cat([normal.mean for normal in normals]).double(), variance, covariance)


def _output_variance(model: Any) -> Tensor:
    """A stock model's unit of variance, in raw units."""
    transform = getattr(model, "outcome_transform", None)
    if transform is not None and type(transform) is not Standardize:
        raise TypeError(f"Variances cannot be carried through {type(transform).__name__}. Use Standardize, or none.")
    return torch.ones((), dtype=torch.float64) if transform is None else transform.stdvs.double().square().squeeze()


def new_run_variance(model: Any) -> Tensor:
    """The noise variance of a further run, in raw units."""
    if isinstance(model, KnownBoundaryGP):
        return model.emulator.noise_of(model.emulator.new_variance)
    return model.likelihood.noise.detach().double().mean() * _output_variance(model)


class _StockPrior:
    """A stock model's kernel, over raw inputs. It has no trend to estimate, and no mean is needed."""

    def __init__(self, model: Any) -> None:
        self.model, self.scale = model, _output_variance(model)

    def _inputs(self, rows: Rows) -> Tensor:
        if any(segment.wrt for segment in rows):
            raise TypeError("Planning for gradient runs needs a KnownBoundaryGP.")
        X = rows[0].points.to(self.model.train_inputs[0])
        return self.model.transform_inputs(X) if hasattr(self.model, "transform_inputs") else X

    def covariance(self, rows1: Rows, rows2: Rows) -> Tensor:
        return self.model.covar_module(self._inputs(rows1), self._inputs(rows2)).to_dense().double()

    def variance(self, rows: Rows) -> Tensor:
        return self.model.covar_module(self._inputs(rows), diag=True).double()

    def round_off(self, rows: Rows) -> float:
        return 0.0

    def trend(self, rows: Rows, mean: bool) -> tuple[None, Tensor]:
        return None, rows[0].points[..., :0]


@torch.no_grad()
def variance_process(model: Any) -> Posterior:
    """A process with the model's posterior covariance, whether or not the model has been fitted."""
    runs = describe(model).X
    if isinstance(model, KnownBoundaryGP):
        return model.emulator.process()
    if not isinstance(model, ExactGP) or not hasattr(model, "covar_module"):
        raise TypeError(f"Expected a KnownBoundaryGP or an exact GP with a covar_module, not {type(model).__name__}.")
    process = Posterior(_StockPrior(model.eval()))
    noise = (model.likelihood.noise.double() * process.prior.scale).expand(len(runs))
    return process.condition(process.view([Segment(runs)], mean=False), None, noise)


def new_row_noise(model: Any, rows: list[Segment]) -> Tensor:
    if isinstance(model, KnownBoundaryGP):
        return model.emulator.row_noise(rows, model.emulator.new_variance)
    return new_run_variance(model).expand(rows[0].points.shape[-2])
