"""The emulator as a scikit-learn regressor."""

import copy
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from gpytorch_kb.declared import read_levels
from gpytorch_kb.diagnostics import leave_one_out
from gpytorch_kb.inputs import ArrayLike, as_list, column_names
from gpytorch_kb.integrations.scalers import is_surely_scaled, may_be_scaled
from gpytorch_kb.levels import NO_LEVELS, Levels
from gpytorch_kb.model import KnownBoundaryGP

HARM = 2.0
"""Boundaries that multiply the leave-one-out error by this much are doubted, if the data may have been scaled."""
RUNS_PER_INPUT = 5
"""With fewer, correct boundaries often do that by chance."""


def _doubted(known: Any) -> Any:
    doubted = copy.copy(known)
    doubted.error = "infer"
    return doubted


def _as_numbers(X: ArrayLike, levels: Levels) -> ArrayLike:
    """scikit-learn's checks refuse text. They take the inputs' names from a frame, so one stays a frame."""
    if not any(choice.is_text for choice in levels.values()):
        return X
    names = column_names(X)
    numbers = levels.encoded(X, "X", names)
    return NO_LEVELS.to_frame(torch.from_numpy(numbers), names) if names else numbers


def _fit_unless_scaled(build: Callable[..., KnownBoundaryGP], boundaries: list[Any], X: Any, Y: Any) -> KnownBoundaryGP:
    """A scaler leaves the boundaries in the wrong place. Where the tables cannot show one, the runs decide."""
    if boundaries and (is_surely_scaled(X) or is_surely_scaled(Y)):
        raise ValueError(
            f"The {'inputs' if is_surely_scaled(X) else 'outputs'} have been standardised, but {boundaries[0]} is in "
            "the simulator's units. Remove the scaler: the regressor scales its data itself."
        )
    if not (boundaries and (may_be_scaled(X) or may_be_scaled(Y))):
        return build(boundaries).fit()
    try:
        model = build(boundaries).fit()
    except ValueError as error:
        error.add_note("The data look as a scaler would leave them. If there is one, remove it.")
        raise
    if len(X) < RUNS_PER_INPUT * X.shape[1]:
        return model
    plain = build([]).fit()
    if leave_one_out(model).rmse <= HARM * leave_one_out(plain).rmse + 1e-4 * Y.std():
        return model
    warnings.warn(
        "The data look as a scaler would leave them, and the runs are predicted far better without the boundaries, so "
        'those were given error="infer". If there is a scaler, remove it. If not, use KnownBoundaryGP.',
        stacklevel=3,
    )
    return build([_doubted(known) for known in boundaries]).fit()


class KnownBoundaryRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """`KnownBoundaryGP` with scikit-learn's interface. Give it raw inputs and outputs, with no scaler before it.

    The arguments are the model's. `train_Yvar` is None, one variance or "infer": pass one for each run to `fit`.

    Attributes:
        model_: The fitted `KnownBoundaryGP`.

    Example:
        >>> from gpytorch_kb import KnownBoundary
        >>> X = np.random.default_rng(0).random((12, 2))
        >>> edge = KnownBoundary({0: 0.0}, lambda x: x[:, 1].cos())
        >>> KnownBoundaryRegressor([edge]).fit(X, np.cos(X.sum(1))).predict([[0.0, 0.0]]).round(9)
        array([1.])
    """

    def __init__(
        self,
        boundaries: Any = (),
        *,
        bounds: ArrayLike = None,
        train_Yvar: Any = None,
        derivatives: Any = (),
        kernel: Any = "auto",
        trend: Any = "auto",
        log_inputs: Any = "auto",
        log_output: Any = "auto",
        output_bounds: Any = None,
        levels: Any = None,
        average: bool = True,
        lengthscale: ArrayLike = None,
        outputscale: float | None = None,
    ) -> None:
        self.boundaries = boundaries
        self.bounds = bounds
        self.train_Yvar = train_Yvar
        self.derivatives = derivatives
        self.kernel = kernel
        self.trend = trend
        self.log_inputs = log_inputs
        self.log_output = log_output
        self.output_bounds = output_bounds
        self.levels = levels
        self.average = average
        self.lengthscale = lengthscale
        self.outputscale = outputscale

    def __setattr__(self, name: str, value: Any) -> None:
        """An iterator would be empty after its first use."""
        super().__setattr__(name, list(value) if isinstance(value, Iterator) else value)

    def fit(self, X: ArrayLike, y: ArrayLike, train_dY: ArrayLike = None, train_Yvar: ArrayLike = None) -> Self:
        """Fit to `n x d` inputs and `n` or `n x k` outputs, with any gradients and noise variances of those runs."""
        output_names = column_names(y)
        levels = read_levels(self.levels, X if self.levels or column_names(X) else None, "X", column_names(X))
        X, y = validate_data(self, _as_numbers(X, levels), y, multi_output=True, y_numeric=True, dtype=np.float64)
        names = tuple(getattr(self, "feature_names_in_", ())) or None
        options = self.get_params(deep=False) | {"levels": levels}
        options |= {} if train_Yvar is None else {"train_Yvar": train_Yvar}
        inputs = dict(zip(names, X.T, strict=True)) if names else X
        outputs = dict(zip(output_names, y.T, strict=True)) if output_names else y
        boundaries = as_list(options.pop("boundaries"))
        build = partial(KnownBoundaryGP, inputs, outputs, train_dY=train_dY, **options)
        self.model_ = _fit_unless_scaled(build, boundaries, X, y.reshape(len(y), -1))
        self._output_shape = y.shape[1:]
        return self

    def predict(self, X: ArrayLike, return_std: bool = False, return_cov: bool = False) -> Any:
        """The `m` or `m x k` means, and if asked their standard deviations or `m x m` or `m x m x k` covariance."""
        check_is_fitted(self)
        if return_std and return_cov:
            raise ValueError("Ask for return_std or return_cov, not both.")
        if hasattr(X, "iloc") and set(X.columns) == set(names := self.model_.input_names or ()):
            X = X[list(names)]
        X = validate_data(self, _as_numbers(X, self.model_.state.spec.levels), reset=False, dtype=np.float64)
        found: Any = self.model_.predict(X, full_cov=return_cov)
        mean, stddev = (part.cpu().numpy().reshape(-1, *self._output_shape) for part in (found.mean, found.stddev))
        if return_cov:
            return mean, found.covariance.movedim(0, -1).cpu().numpy().reshape(len(mean), *mean.shape)
        return (mean, stddev) if return_std else mean
