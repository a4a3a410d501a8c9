"""The emulator as a scikit-learn regressor."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from gpytorch_kb.boundaries import KnownBoundary, resolve_boundaries
from gpytorch_kb.inputs import ArrayLike, column_names
from gpytorch_kb.model import KnownBoundaryGP


def _require_raw(boundaries: Any, X: np.ndarray, names: Any) -> None:
    """A scaler before the regressor would leave the boundaries in the wrong place, and nothing else would show it."""
    known = resolve_boundaries(boundaries, X.shape[1], names)
    if known and len(X) > 2 and np.allclose(X.mean(0), 0, atol=1e-9) and np.allclose(X.std(0), 1, rtol=1e-9):
        place = known[0].fixed if isinstance(known[0], KnownBoundary) else known[0]
        raise ValueError(
            f"The inputs have been standardised, but a boundary such as {place} is in the simulator's units. Remove "
            "the scaler: the regressor scales its inputs itself."
        )


class KnownBoundaryRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """`KnownBoundaryGP` with scikit-learn's interface. Give it raw inputs and outputs, with no scaler before it.

    The arguments are the model's. `train_Yvar` is None, one variance or "infer": pass one for each run to `fit`.

    Attributes:
        model_: The fitted `KnownBoundaryGP`.

    Example:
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
        average: bool = True,
        lengthscale: ArrayLike = None,
        outputscale: float | None = None,
    ) -> None:
        self.boundaries, self.bounds, self.train_Yvar, self.derivatives = boundaries, bounds, train_Yvar, derivatives
        self.kernel, self.trend, self.log_inputs, self.log_output = kernel, trend, log_inputs, log_output
        self.average, self.lengthscale, self.outputscale = average, lengthscale, outputscale

    def fit(self, X: ArrayLike, y: ArrayLike, train_dY: ArrayLike = None, train_Yvar: ArrayLike = None) -> Self:
        """Fit to `n x d` inputs and `n` or `n x k` outputs, with any gradients and noise variances of those runs."""
        output_names = column_names(y)
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True, dtype=np.float64)
        names = tuple(getattr(self, "feature_names_in_", ())) or None
        _require_raw(self.boundaries, X, names)
        options = self.get_params(deep=False) | ({} if train_Yvar is None else {"train_Yvar": train_Yvar})
        inputs = dict(zip(names, X.T, strict=True)) if names else X
        outputs = dict(zip(output_names, y.T, strict=True)) if output_names else y
        self.model_, self._output_shape = (
            KnownBoundaryGP(inputs, outputs, train_dY=train_dY, **options).fit(),
            y.shape[1:],
        )
        return self

    def predict(self, X: ArrayLike, return_std: bool = False, return_cov: bool = False) -> Any:
        """The `m` or `m x k` means, and if asked their standard deviations or `m x m` or `m x m x k` covariance."""
        check_is_fitted(self)
        if return_std and return_cov:
            raise ValueError("Ask for return_std or return_cov, not both.")
        if hasattr(X, "iloc") and set(X.columns) == set(names := self.model_.input_names or ()):
            X = X[list(names)]
        found: Any = self.model_.predict(validate_data(self, X, reset=False, dtype=np.float64), full_cov=return_cov)
        mean, stddev = (part.cpu().numpy().reshape(-1, *self._output_shape) for part in (found.mean, found.stddev))
        if return_cov:
            return mean, found.covariance.movedim(0, -1).cpu().numpy().reshape(len(mean), *mean.shape)
        return (mean, stddev) if return_std else mean
