"""The ready-made emulator."""

import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Self

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from gpytorch_kb.boundaries import BoundarySamples, KnownBoundary
from gpytorch_kb.data.reading import Tables
from gpytorch_kb.data.runs import Derivatives
from gpytorch_kb.hosts.exact_gp import ExactModel
from gpytorch_kb.hosts.own_kernel import GivenKernel
from gpytorch_kb.inputs import (
    ArrayLike,
    Column,
    Names,
    as_columns,
    as_count,
    as_list,
    as_wrt,
    column_names,
    require_same_order,
    require_unambiguous,
)
from gpytorch_kb.kernels.rows import Segment
from gpytorch_kb.optimize import outside_inference_mode
from gpytorch_kb.processes.prediction import Prediction
from gpytorch_kb.state import changes, files, predictions
from gpytorch_kb.state.build import build_state
from gpytorch_kb.state.joint import sample_paths
from gpytorch_kb.state.summary import summary

PATH_ENTRIES = 1_000_000
"""Values of sample paths at a time."""


class KnownBoundaryGP(ExactModel):
    """An emulator that is exact on known boundaries and uses any derivatives observed.

    It is a BoTorch model and a GPyTorch `ExactGP`, in float64. Everything passed in
    or returned is in the simulator's own units. Data may be tensors, arrays, lists or pandas objects.

    Args:
        train_X: The `n x d` inputs of the runs, or None. A data frame's column names are kept.
        train_Y: The `n` or `n x 1` outputs, or None. NaN marks a run that failed. Or `n x k` for several outputs,
            with NaN for a value that is missing.
        boundaries: Any number of `KnownBoundary` and `BoundarySamples` objects.
        bounds: The `2 x d` box of interest. Default: the box around the runs and the boundaries.
        train_Yvar: The outputs' noise variances, or "infer". By default the runs are exact, unless they plainly show
            noise. 0 always interpolates them, and the gradients.
        train_dY: The `n x d` or `n x k x d` gradients at `train_X`, with NaN for a partial not observed.
        derivatives: `Derivatives` of any order at any sites, exact or noisy.
        kernel: "auto" averages several GPs, or with a given lengthscale chooses between two. "rbf", "matern52" or
            "matern32" gives one stationary GP. So does a GPyTorch kernel over raw inputs that
            `BoundaryAdjustedKernel` accepts: `fit` trains a copy, apart from any parameter that is frozen.
        trend: "constant" or "linear", with coefficients under a flat prior; "auto", a constant to which some GPs of
            an average add a plane; or a known number or function from `m x d` tensors to `m` values.
        log_inputs: The columns to take logarithms of, by index or name, or () for none. "auto" does so where the
            runs are spread over decades, and learns a shifted logarithm of the others.
        log_output: True emulates the logarithm, and False never transforms the output. "auto" learns how.
        output_bounds: What the simulator can give, such as `(0, 1)` or `(0, None)`, or a dict of those by output.
            Means, intervals and sample paths stay inside.
        levels: The only values that some inputs take, such as `{"mesh": ["coarse", "fine"], "layers": range(1, 7)}`.
            Text has no order, and a tensor holds it as its place in the list. Columns of text need no entry.
        average: False keeps only the best GP.
        lengthscale: Fixes it: a number or `d` of them, in GPyTorch's convention (theta / sqrt(2)).
        outputscale: Fixes the prior variance.
        **learnt: Fixes whatever else `hyperparameters` reports, such as `noise`, `warp`, `parts` and `members`.

    Example:
        >>> import torch
        >>> X = torch.rand(12, 2, dtype=torch.float64)
        >>> edge = KnownBoundary({0: 0.0}, lambda x: x[:, 1].cos())
        >>> model = KnownBoundaryGP(X, X.sum(1).cos(), [edge], bounds=[[0, 0], [1, 1]]).fit()
        >>> round(model.predict([[0.0, 0.0]]).mean.item(), 9)
        1.0
    """

    @outside_inference_mode
    def __init__(
        self,
        train_X: ArrayLike,
        train_Y: ArrayLike,
        boundaries: Iterable[KnownBoundary | BoundarySamples] = (),
        *,
        bounds: ArrayLike = None,
        train_Yvar: ArrayLike = None,
        train_dY: ArrayLike = None,
        derivatives: Iterable[Derivatives] = (),
        kernel: str | Kernel = "auto",
        trend: str | float | Callable[[Tensor], Tensor] = "auto",
        log_inputs: str | Iterable[Column] = "auto",
        log_output: str | bool = "auto",
        output_bounds: Any = None,
        levels: Any = None,
        average: bool = True,
        lengthscale: ArrayLike = None,
        outputscale: float | None = None,
        **learnt: Any,
    ) -> None:
        boundaries = as_list(boundaries)
        derivatives = as_list(derivatives)
        log_inputs = list(log_inputs) if isinstance(log_inputs, Iterator) else log_inputs
        options = {"bounds": bounds, "derivatives": derivatives, "kernel": kernel, "trend": trend, **learnt}
        options |= {"log_inputs": log_inputs, "log_output": log_output, "average": average, "levels": levels}
        options |= {"lengthscale": lengthscale, "outputscale": outputscale, "output_bounds": output_bounds}
        if isinstance(train_X, Tensor) and train_X.ndim == 3:
            folds = _folds(train_X, train_Y=train_Y, train_Yvar=train_Yvar, train_dY=train_dY)
            super().__init__([type(self)(boundaries=boundaries, **fold, **options) for fold in folds])
            return
        options["kernel"] = partial(GivenKernel, kernel) if isinstance(kernel, Kernel) else str(kernel)
        super().__init__(build_state(Tables(train_X, train_Y, train_Yvar, train_dY), boundaries, **options))
        self._require_unambiguous(boundaries, derivatives, log_inputs)

    def _require_unambiguous(self, boundaries: list[Any], derivatives: list[Derivatives], log_inputs: Any) -> None:
        for known in boundaries:
            require_unambiguous(known.outputs or (), f"outputs= in {known}", self.output_names)
            if isinstance(known, KnownBoundary):
                require_unambiguous(known.fixed, f"{known}", self.input_names)
        for extra in derivatives:
            require_unambiguous(extra.wrt, "The derivatives' wrt", self.input_names)
        require_unambiguous(as_columns(log_inputs, "log_inputs"), "log_inputs", self.input_names)

    @property
    def bounds(self) -> Tensor:
        """The `2 x d` box of interest."""
        return self.state.bounds.clone()

    @property
    def boundaries(self) -> tuple[KnownBoundary | BoundarySamples, ...]:
        """The boundaries and samples, with their columns as indices."""
        return self.state.boundaries

    @property
    def input_names(self) -> Names:
        """The columns' names, if the inputs came as a data frame."""
        return self.state.spec.names

    @property
    def output_names(self) -> Names:
        """Likewise."""
        return self.state.spec.output_names

    @property
    def levels(self) -> dict[Column, list[Any]]:
        """Those of each input that has any, by name or else by index."""
        names = self.input_names
        return {names[c] if names else c: list(choice.labels) for c, choice in self.state.spec.levels.items()}

    @property
    def failed(self) -> Tensor:
        """The `m x d` inputs of the runs that gave nothing but NaN. Designs learn from them where to keep away."""
        return self.state.runs.failed.clone()

    def to_frame(self, X: ArrayLike) -> Any:
        """`m x d` points as a pandas data frame, with the inputs' names, and each level as it was given.

        Example:
            >>> model = KnownBoundaryGP(None, None, bounds={"load": (0, 9)}, levels={"mesh": ["coarse", "fine"]})
            >>> model.to_frame([[4.5, 1]]).to_dict("list")
            {'load': [4.5], 'mesh': ['fine']}
        """
        return self.state.spec.reachable.to_frame(self._rows(X), self.input_names)

    @property
    def hyperparameters(self) -> dict[str, Any]:
        """The leading GP's `kernel`, `lengthscale`, `outputscale` and `calibration`, and whatever else was learnt.

        The other GPs of an average are under `members`. For several outputs it is all under `groups`.
        `KnownBoundaryGP(X, Y, boundaries, **model.hyperparameters)` needs no fit.
        """
        return self.state.hyperparameters()

    def __repr__(self) -> str:
        return f"KnownBoundaryGP: {len(self.folds)} folds" if self.folds else summary(self.state)

    @outside_inference_mode
    def fit(self, warm: bool = False) -> Self:
        """Estimate whatever was not fixed, and return the model. It is deterministic.

        Args:
            warm: Only adjust the present GPs, which takes under half the time. It suits a few added runs.
        """
        for model in self.folds or [self]:
            model._adopt(changes.fitted(model.state, warm))
        return self.eval()

    def custom_fit(self, mll: Any, **ignored: Any) -> Any:
        """What `fit_gpytorch_mll` calls. It is `fit`."""
        self.fit()
        return mll.eval()

    @outside_inference_mode
    def _rows(self, X: ArrayLike) -> Tensor:
        """`m x d` points, from any table."""
        names = self.input_names
        like = self.state.runs.X
        unmatched = None if names or isinstance(X, Tensor) else column_names(X)
        X = self.state.spec.reachable.points(X, "X", like.shape[1], names, copy=False).to(like)
        if unmatched:
            require_same_order(self.bounds, X, "X", unmatched)
        return X

    @outside_inference_mode
    def predict_mean(self, X: ArrayLike) -> Tensor:
        """The `m` means at `m x d` points, or `m x k`. It is `predict(X).mean`, without the cost of the variances.

        Example:
            >>> model = KnownBoundaryGP([[0.0], [1.0]], [2.0, 4.0], lengthscale=0.5, outputscale=1.0)
            >>> model.predict_mean([[0.5]]).round(decimals=6)
            tensor([3.], dtype=torch.float64)
        """
        return predictions.means_at(self.state, self._rows(X))

    @outside_inference_mode
    @torch.no_grad()
    def predict_noise(self, X: ArrayLike) -> Tensor:
        """The `m` variances from run to run at `m x d` points, or `m x k`, in the output's units squared.

        If the runs look exact but are too few to show that, it is the noise that they do not rule out.

        Example:
            >>> model = KnownBoundaryGP([[0.0], [1.0]], [2.0, 4.0], train_Yvar=0.25, lengthscale=0.5, outputscale=1.0)
            >>> model.predict_noise([[0.5]])
            tensor([0.2500], dtype=torch.float64)
        """
        state = self.state
        state.trained_process()
        return (state.noise_at(self._rows(X)) + state.possible_noise()[..., None]).t()

    def quantiles_at(self, X: Tensor, noise: Tensor | None) -> Callable[[Tensor], Tensor]:
        """Of the values, as the model is now. They are worked out only if they are asked for."""
        return predictions.quantiles_at(self.state, X, noise)

    def predict(
        self, X: ArrayLike, wrt: Iterable[Column] = (), full_cov: bool = False, observation_noise: bool = False
    ) -> Prediction:
        """Predict the simulator, or its derivative `wrt`, at `m x d` points.

        Args:
            X: Any number of points. A data frame's columns are matched by name.
            wrt: The columns differentiated: `(2,)` is a slope, `(0, 0)` a curvature.
            full_cov: Also give the `m x m` joint covariance, or `k` of them.
            observation_noise: Predict what a run would give, noise included, in place of the simulator's own value.

        Returns:
            A `Prediction` of `m` detached values, or `m x k`. Use `posterior` for autograd.
        """
        state = self.state
        wrt = as_columns(wrt, "wrt")
        require_unambiguous(wrt, "wrt", state.data.names)
        wrt = as_wrt(wrt, state.data.boundaries.dim, state.data.names)
        state.spec.levels.require_continuous(wrt, state.data.names)
        X = self._rows(X)
        found = predictions.derivatives_at(state, X, [wrt], full_cov)
        variance = found.variance[..., 0]
        covariance = found.covariance
        noise = None
        if observation_noise and len(wrt) < 2:
            noise = state.row_noise([Segment(X, wrt)]) if wrt else self.predict_noise(X).t()
            variance = variance + noise.t()
            covariance = None if covariance is None else covariance + noise.diag_embed()
        skewed = None if wrt else self.quantiles_at(X.clone(), noise)
        return Prediction(found.mean[..., 0], variance, covariance, found.degrees_of_freedom, skewed)

    @outside_inference_mode
    @torch.no_grad()
    def sample_paths(self, n: int, seed: int = 0) -> Callable[[ArrayLike], Tensor]:
        """Draw `n` functions that the simulator might be. Each meets the boundaries and the exact runs.

        They have about the spread that `predict` states, the skew of its intervals, and the outputs' correlation.

        Returns:
            A fixed, differentiable function from `m x d` points to `n x m` values, or `n x m x k`.

        Example:
            >>> model = KnownBoundaryGP([[0.0], [1.0]], [2.0, 4.0], lengthscale=0.5, outputscale=1.0)
            >>> model.sample_paths(3)([[0.0], [0.5]])[:, 0].round(decimals=3)
            tensor([2., 2., 2.], dtype=torch.float64)
        """
        count = as_count(n, "n")
        with torch.random.fork_rng():
            torch.manual_seed(as_count(seed, "seed", least=0))
            draw = sample_paths(self.state, count)
        block = max(1, min(self.state.block, PATH_ENTRIES // (count * self.num_outputs)))

        @outside_inference_mode
        def paths(X: ArrayLike) -> Tensor:
            points = self._points(X) if isinstance(X, Tensor) and X.requires_grad else self._rows(X)
            values = torch.cat([draw([Segment(own)]) for own in points.split(block, -2)], -1)
            return values.mT if self.state.output_shape else values

        return paths

    def predict_gradient(self, X: ArrayLike, full_cov: bool = False) -> Prediction:
        """Predict the gradient at `m x d` points: `m x d` moments, or `m x k x d`. A covariance is `md x md`.

        An input that has levels has no slope, and gets NaN.
        """
        return predictions.gradients_at(self.state, self._rows(X), full_cov)

    @outside_inference_mode
    def condition_on_observations(  # type: ignore[override]
        self, X: ArrayLike, Y: ArrayLike, noise: ArrayLike = None, dY: ArrayLike = None
    ) -> Self:
        """A new model that has also seen these runs, with the hyperparameters unchanged. It costs O(n^2).

        It is fitted again only if a run does not suit a transform that the fit chose, or shows that there is noise.

        Args:
            X: The `q x d` inputs.
            Y: The `q` or `q x k` outputs. With leading dimensions on either, the result is a batch of fantasy models.
            noise: The outputs' variances, shaped like `Y`. Default: the model's own noise.
            dY: The `q x d` or `q x k x d` gradients, with NaN for a partial not observed.
        """
        if self.state.fantasies or any(isinstance(part, Tensor) and part.ndim > 2 for part in (X, Y, noise)):
            X = self._points(X)
            return self._with_fantasy(X, Y, noise, dY) if X.shape[-2] else self.from_state(self.state.copy())
        return self.from_state(changes.with_further_runs(self.state, Tables(X, Y, noise, dY)))

    def save(self, path: str | os.PathLike) -> None:
        """Write the model to one file, atomically. The file holds numbers and text, and no code."""
        files.save(self.state, path)

    @classmethod
    @outside_inference_mode
    def load(
        cls,
        path: str | os.PathLike,
        boundaries: Iterable[KnownBoundary | BoundarySamples] = (),
        trend: Callable[[Tensor], Tensor] | None = None,
        kernel: Kernel | None = None,
    ) -> Self:
        """Read a saved model. Pass the boundaries that have functions, and any that was its trend or kernel.

        Samples and constants are in the file. Whatever is passed is checked. The kernel need only be built in the
        same way: the file holds its parameters.
        """
        return cls.from_record(files.read(path), boundaries, trend, kernel)

    @classmethod
    def from_record(cls, record: files.Record, boundaries: Iterable[Any], trend: Any, kernel: Kernel | None) -> Self:
        build = partial(GivenKernel, kernel) if isinstance(kernel, Kernel) else None
        return cls.from_state(files.restored(record, boundaries, trend, build))


def _folds(train_X: Tensor, **data: Any) -> list[dict[str, Any]]:
    """The arguments of each of the models that BoTorch's `batch_cross_validation` asks for."""
    if getattr(data["train_Y"], "shape", None) != (*train_X.shape[:2], 1):
        raise ValueError(
            f"train_X has shape {tuple(train_X.shape)}. It needs (n, d), or folds with a folds x n x 1 train_Y."
        )
    batched = {name: value for name, value in {"train_X": train_X, **data}.items() if getattr(value, "ndim", 0) == 3}
    return [data | {name: value[fold] for name, value in batched.items()} for fold in range(len(train_X))]
