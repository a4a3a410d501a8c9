"""The route from scikit-learn, against the real package."""

import itertools

import numpy as np
import pandas as pd
import pytest
from helpers import close, points
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.integrations.sklearn import KnownBoundaryRegressor

pytestmark = pytest.mark.filterwarnings("ignore")
FRAME = pd.DataFrame(points(15, 2).numpy(), columns=["a", "b"])


def two(x):
    return pd.DataFrame({"u": np.sin(4 * x.b) * np.exp(-x.a * x.b), "v": x.a + x.b**2})


EDGE = KnownBoundary.from_frame({"a": 0.0}, lambda x: two(x).u)


@parametrize_with_checks([KnownBoundaryRegressor(average=False)])
def test_it_passes_scikit_learn_s_checks(estimator, check):
    check(estimator)


def test_the_regressor_is_the_model():
    edge = KnownBoundary.from_frame({"a": 0.0}, two, outputs=["u", "v"])
    regressor, new = KnownBoundaryRegressor([edge], kernel="rbf").fit(FRAME, two(FRAME)), FRAME[:4] / 2
    expected = KnownBoundaryGP(FRAME, two(FRAME), [edge], kernel="rbf").fit().predict(new, full_cov=True)
    mean, stddev = regressor.predict(new[["b", "a"]], return_std=True)
    close(mean, expected.mean, 1e-7)
    close(stddev, expected.stddev, 1e-7)
    close(regressor.predict(new, return_cov=True)[1][..., 0], expected.covariance[0], 1e-8)


def test_searches_find_that_the_boundary_helps_and_a_scaler_is_refused():
    y, grid = two(FRAME).u, {"boundaries": [[], [EDGE]], "kernel": ["rbf", "matern32"]}
    search = GridSearchCV(KnownBoundaryRegressor(), grid, cv=3).fit(FRAME, y)
    assert search.best_params_ == {"boundaries": [EDGE], "kernel": "rbf"}
    assert cross_val_score(search.best_estimator_, FRAME, y, cv=3).min() > 0.99
    with pytest.raises(ValueError, match="Remove the scaler"):
        make_pipeline(StandardScaler(), KnownBoundaryRegressor([KnownBoundary({0: 0.0}, 0.0)])).fit(FRAME, y)


def rough(x):
    return np.sin(2 * x[:, 1]) * np.exp(-0.4 * x[:, 0] * x[:, 1])


RAW = points(30, 2).numpy() ** 1.3 * [2, 3] + [0, 1]
RAW_EDGE = KnownBoundary.from_numpy({0: 0.0}, rough)


@pytest.mark.parametrize(
    ("scaler", "X"),
    [
        (StandardScaler(), RAW.astype(np.float32)),
        (StandardScaler(), np.column_stack([RAW, np.full(30, 9.8)])),
        (RobustScaler(), RAW),
    ],
    ids=["float32", "constant column", "robust"],
)
def test_scaled_inputs_are_refused(scaler, X):
    with pytest.raises(ValueError, match="inputs.*Remove the scaler"):
        make_pipeline(scaler, KnownBoundaryRegressor([RAW_EDGE])).fit(X, rough(RAW))


def test_a_scaled_target_is_refused():
    with pytest.raises(ValueError, match="outputs.*Remove the scaler"):
        TransformedTargetRegressor(KnownBoundaryRegressor([RAW_EDGE]), transformer=StandardScaler()).fit(
            RAW, rough(RAW)
        )


def test_a_scaler_that_leaves_no_sure_sign_does_little_harm():
    fresh = points(200, 2, 1).numpy() * [2, 3] + [0, 1]
    with pytest.warns(UserWarning, match="as a scaler would leave them|do not tend to the boundary"):
        scaled = make_pipeline(MaxAbsScaler(), KnownBoundaryRegressor([RAW_EDGE])).fit(RAW, rough(RAW))
    with pytest.raises(ValueError, match="as a scaler would leave them"):
        make_pipeline(MinMaxScaler(), KnownBoundaryRegressor([RAW_EDGE])).fit(RAW, rough(RAW))
    plain = KnownBoundaryRegressor().fit(RAW, rough(RAW))
    assert np.std(scaled.predict(fresh) - rough(fresh)) < 2 * np.std(plain.predict(fresh) - rough(fresh))


@pytest.mark.parametrize("levels", [[-1, 1], np.linspace(-1, 1, 5), np.linspace(0, 1, 4)], ids=len)
def test_a_raw_factorial_keeps_its_boundary(levels):
    X = np.array(list(itertools.product(levels, repeat=3 if len(levels) == 2 else 2)), float)
    edge, on = KnownBoundary.from_numpy({0: -1.5}, rough), np.full((1, X.shape[1]), 0.3)
    on[0, 0] = -1.5
    close(KnownBoundaryRegressor([edge]).fit(X, rough(X)).predict(on), rough(on), 1e-9)


def test_an_iterator_of_boundaries_lasts():
    regressor = KnownBoundaryRegressor((edge for edge in [RAW_EDGE]), kernel="rbf")
    for each in (regressor, regressor, clone(regressor), clone(regressor).set_params(boundaries=iter([RAW_EDGE]))):
        assert len(each.fit(RAW[:8], rough(RAW[:8])).model_.boundaries) == 1
