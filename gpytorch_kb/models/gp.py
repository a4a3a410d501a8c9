"""The ready-made emulator."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from botorch.posteriors import GPyTorchPosterior
from torch import Tensor

from gpytorch_kb.boundaries import KnownBoundary, resolve_boundaries
from gpytorch_kb.inputs import (
    ArrayLike,
    Column,
    Names,
    Wrt,
    as_bounds,
    as_points,
    as_tensor,
    as_wrt,
    column_names,
    in_column_order,
)
from gpytorch_kb.models import files
from gpytorch_kb.models.emulator import Emulator, Fantasy
from gpytorch_kb.models.fitting import estimate
from gpytorch_kb.models.folds import Folds
from gpytorch_kb.models.gradient_check import warn_of_contradictions
from gpytorch_kb.models.host import HostModel
from gpytorch_kb.models.hyperparameters import Hyperparameters, positive
from gpytorch_kb.models.knowledge import Knowledge
from gpytorch_kb.models.prediction import Prediction, predict
from gpytorch_kb.models.prior import KERNELS
from gpytorch_kb.models.runs import Derivatives, Runs


class KnownBoundaryGP(HostModel):
    """An emulator that is exact on known boundaries and uses any derivatives observed.

    It is a single-output BoTorch model and a GPyTorch `ExactGP`, in float64. Everything passed in
    or returned is in the simulator's own units. Data may be tensors, arrays, lists or pandas objects.

    Args:
        train_X: The `n x d` inputs of the runs, or None. A data frame's column names are kept.
        train_Y: The `n` or `n x 1` outputs, or None.
        boundaries: Any number of `KnownBoundary` objects.
        bounds: The `2 x d` box of interest. Default: the box around the runs and the boundaries.
        train_Yvar: None for a deterministic simulator, the outputs' noise variances, or "infer".
        train_dY: The exact `n x d` gradients at `train_X`, with NaN for a partial not observed.
        derivatives: `Derivatives` of any order at any sites, exact or noisy.
        kernel: "rbf", "matern52" or "matern32" for that stationary kernel. "auto" chooses one, and
            learns a warp unless the lengthscale is fixed.
        trend: "constant" or "linear", with coefficients under a flat prior; or a known number or
            function from `m x d` tensors to `m` values.
        lengthscale: Fixes it: a number or `d` of them, in GPyTorch's convention (theta / sqrt(2)).
        outputscale: Fixes the prior variance.
        warp: Fixes the warp, as `hyperparameters` reports it.
        noise: Fixes the noise variance that "infer" would estimate, as `hyperparameters` reports it.

    Example:
        >>> X = torch.rand(12, 2, dtype=torch.float64)
        >>> edge = KnownBoundary({0: 0.0}, lambda x: x[:, 1].cos())
        >>> model = KnownBoundaryGP(X, X.sum(1).cos(), [edge], bounds=[[0, 0], [1, 1]]).fit()
        >>> round(model.predict([[0.0, 0.0]]).mean.item(), 9)
        1.0
    """

    def __new__(cls, train_X: ArrayLike = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(train_X, Tensor) and train_X.ndim == 3:  # The folds of BoTorch's batch_cross_validation.
            return Folds(cls, train_X, *args, **kwargs)
        return super().__new__(cls)

    def __init__(
        self,
        train_X: ArrayLike,
        train_Y: ArrayLike,
        boundaries: Iterable[KnownBoundary] = (),
        *,
        bounds: ArrayLike = None,
        train_Yvar: ArrayLike = None,
        train_dY: ArrayLike = None,
        derivatives: Iterable[Derivatives] = (),
        kernel: str = "auto",
        trend: str | float | Callable[[Tensor], Tensor] = "constant",
        lengthscale: ArrayLike = None,
        outputscale: float | None = None,
        warp: Mapping[str, Any] | None = None,
        noise: float | None = None,
    ) -> None:
        extras = list(derivatives) if isinstance(derivatives, Iterable) else [derivatives]
        if not all(isinstance(extra, Derivatives) for extra in extras):
            raise TypeError(
                "derivatives takes Derivatives(X, values, wrt) objects. Pass gradients at train_X as train_dY."
            )
        names = column_names(train_X) or column_names(bounds) or next((e.names for e in extras if e.names), None)
        if train_X is None:
            train_X = _no_inputs(bounds, extras, lengthscale, names)
        if noise is not None and train_Yvar is not None and not isinstance(train_Yvar, str):
            raise ValueError("Both noise and train_Yvar state the noise variance. Give one of them.")
        train_Yvar = "infer" if noise is not None and train_Yvar is None else train_Yvar
        runs = Runs.checked(train_X, train_Y, train_Yvar, train_dY, None, names)
        dim, device = runs.X.shape[1], runs.X.device
        runs = replace(runs, derivatives=tuple(extra.resolved(dim, names, device) for extra in extras))
        box = None if bounds is None else as_bounds(bounds, dim, names, runs.sites).to(device)
        spread = 1.0 if outputscale is None else positive(outputscale, "outputscale", ()).sqrt().item()
        knowledge = Knowledge.gather(resolve_boundaries(boundaries, dim, names), trend, runs, box, spread)
        inferred = isinstance(train_Yvar, str)
        lengthscale = in_column_order(lengthscale, "lengthscale", names)
        hyper = Hyperparameters(knowledge, kernel, lengthscale, outputscale, noise, warp, inferred)
        stated = runs.variance if len(runs.X) or train_Yvar is None or inferred else as_tensor(train_Yvar, "train_Yvar")
        emulator = Emulator(runs, knowledge, hyper, names, math.nan if inferred else stated.mean().nan_to_num(0).item())
        for wrt in emulator.orders:
            KERNELS["rbf" if kernel == "auto" else kernel](range(dim), runs.X).require_smooth(wrt)
        warn_of_contradictions(runs, knowledge.scales.width, names)
        super().__init__(emulator)

    @property
    def bounds(self) -> Tensor:
        """The `2 x d` box of interest."""
        return self.emulator.knowledge.scales.bounds.clone()

    @property
    def boundaries(self) -> tuple[KnownBoundary, ...]:
        """The boundaries, with their columns as indices."""
        return self.emulator.knowledge.layout.given

    @property
    def input_names(self) -> Names:
        """The columns' names, if the inputs came as a data frame."""
        return self.emulator.names

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """`kernel`, `lengthscale` and `outputscale` in raw units, with `warp` and `noise` if the model has them.

        `KnownBoundaryGP(X, Y, boundaries, **model.hyperparameters)` needs no fit.
        """
        return self.emulator.hyper.as_arguments(with_noise=math.isnan(self.emulator.new_variance))

    def fit(self) -> Self:
        """Estimate whatever was not fixed, and return the model. It is deterministic, and starts afresh each time."""
        if self.emulator.fantasies:
            raise ValueError("A fantasy model cannot be fitted. Fit the model that it came from.")
        if self.emulator.grown:
            self._adopt(self.emulator.rebuilt(self.emulator.runs, self.emulator.hyper))
        self.emulator.hyper.assign(*estimate(self.emulator.likelihood, self.emulator.hyper, self.emulator.orders))
        return self.eval()

    def custom_fit(self, mll: Any, **ignored: Any) -> Any:
        """What `fit_gpytorch_mll` calls. It is `fit`."""
        self.fit()
        return mll.eval()

    @torch.inference_mode(False)  # What is cached on the way must stay usable by autograd.
    def _predict(self, X: ArrayLike, wrts: list[Wrt], full_cov: bool) -> Prediction:
        emulator = self.emulator
        emulator.require_trained()
        knowledge, process = emulator.knowledge, emulator.process()
        X = as_points(X, "X", knowledge.dim, emulator.names, copy=False).to(emulator.runs.X)
        return predict(process, X, wrts, full_cov, knowledge.projection_count, emulator.degrees_of_freedom())

    def predict(self, X: ArrayLike, wrt: Iterable[Column] = (), full_cov: bool = False) -> Prediction:
        """Predict the simulator, or its derivative `wrt`, at `m x d` points.

        Args:
            X: Any number of points. A data frame's columns are matched by name.
            wrt: The columns differentiated: `(2,)` is a slope, `(0, 0)` a curvature.
            full_cov: Also give the `m x m` joint covariance.

        Returns:
            A `Prediction` of `m` detached values. Use `posterior` for autograd.
        """
        found = self._predict(X, [as_wrt(wrt, self.emulator.knowledge.dim, self.input_names)], full_cov)
        return replace(found, mean=found.mean[..., 0], variance=found.variance[..., 0])

    def predict_gradient(self, X: ArrayLike, full_cov: bool = False) -> Prediction:
        """Predict the gradient at `m x d` points: `m x d` moments, and with `full_cov` an `md x md` covariance."""
        return self._predict(X, [(column,) for column in range(self.emulator.knowledge.dim)], full_cov)

    def posterior(  # type: ignore[override]
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Any:
        """BoTorch's differentiable Gaussian posterior of the values at `... x q x d` points."""
        if self.training:
            self.eval()
        emulator, X = self.emulator, self._points(X)
        normal = self._predictive(X)
        if observation_noise is not False:
            noise = emulator.noise_of(emulator.new_variance) if observation_noise is True else observation_noise[..., 0]
            normal = self.likelihood.marginal(normal, noise=noise.to(X))
        posterior = GPyTorchPosterior(normal)
        return posterior if posterior_transform is None else posterior_transform(posterior=posterior, X=X)

    def condition_on_observations(  # type: ignore[override]
        self, X: ArrayLike, Y: ArrayLike, noise: ArrayLike = None, dY: ArrayLike = None
    ) -> Self:
        """A new model that has also seen these runs, with the hyperparameters unchanged. It costs O(n^2).

        Args:
            X: The `... x q x d` inputs.
            Y: The `... x q x 1` outputs, or `q` of them. A further leading dimension holds fantasies.
            noise: The outputs' variances, shaped like `Y`. Default: the model's own noise.
            dY: The `... x q x d` gradients, with NaN for a partial not observed.
        """
        emulator = self.emulator
        hyper = copy.deepcopy(emulator.hyper)
        tensors = [part for part in (X, Y, noise, dY) if isinstance(part, Tensor)]
        if not emulator.fantasies and not any(part.ndim > 2 or part.requires_grad for part in tensors):
            more = Runs.checked(X, Y, noise, dY, emulator.knowledge.dim, emulator.names, ("X", "Y", "noise", "dY"))
            if noise is None:
                more.variance.fill_(emulator.new_variance)
            return self._from_emulator(emulator.with_runs(more, hyper))
        X = self._points(X)
        Y, variance = (
            torch.as_tensor(part, dtype=X.dtype, device=X.device)
            for part in (Y, emulator.new_variance if noise is None else noise)
        )
        Y, variance = (part[..., 0] if part.ndim > 1 and part.shape[-1] == 1 else part for part in (Y, variance))
        dY = None if dY is None else torch.as_tensor(dY, dtype=X.dtype, device=X.device)
        if (
            Y.shape[-1:] != X.shape[-2:-1]
            or (dY is not None and dY.shape[-2:] != X.shape[-2:])
            or not Y.isfinite().all()
        ):
            raise ValueError(f"For X of shape {tuple(X.shape)}, Y must be finite and ... x q x 1, and dY ... x q x d.")
        if not X.shape[-2]:
            return self._from_emulator(replace(emulator, hyper=hyper))
        return self._from_emulator(emulator.with_fantasy(Fantasy(X, Y, variance, dY), hyper))

    def get_fantasy_model(self, inputs: Any, targets: Tensor, noise: Tensor | None = None) -> Self:
        """GPyTorch's form of `condition_on_observations`, with no output dimension on `targets` or `noise`."""
        X = inputs[0] if isinstance(inputs, list | tuple) else inputs
        return self.condition_on_observations(X, targets[..., None], None if noise is None else noise[..., None])

    def save(self, path: str | os.PathLike) -> None:
        """Write the model to one file, atomically. The file holds numbers and text, and no code."""
        files.save(self.emulator, path)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike,
        boundaries: Iterable[KnownBoundary] = (),
        trend: Callable[[Tensor], Tensor] | None = None,
    ) -> Self:
        """Read a saved model. Pass its boundaries, and its trend if that is a function: both are checked."""
        return cls._from_emulator(files.load(path, boundaries, trend)).eval()


def _no_inputs(bounds: ArrayLike, derivatives: list[Derivatives], lengthscale: ArrayLike, names: Names) -> Tensor:
    """An empty `0 x d` table, where something says what d is."""
    if bounds is not None:
        return as_bounds(bounds, None, names)[:0]
    if derivatives:
        return derivatives[0].X[:0]
    if lengthscale is not None and (lengths := as_tensor(lengthscale, "lengthscale")).ndim:
        return lengths.new_empty(0, lengths.numel())
    raise ValueError("With no runs, the model needs bounds: a (2, d) box of the inputs of interest.")
