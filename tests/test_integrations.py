"""The routes from scikit-learn and Ax, against the real packages."""

import math
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from ax.adapter.transforms.standardize_y import StandardizeY
from ax.adapter.transforms.unit_x import UnitX
from ax.api.client import Client
from ax.api.configs import ChoiceParameterConfig, RangeParameterConfig
from helpers import close, points
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.integrations.ax import generation_strategy
from gpytorch_kb.integrations.sklearn import KnownBoundaryRegressor

pytestmark = pytest.mark.filterwarnings("ignore")
FRAME = pd.DataFrame(points(15, 2).numpy(), columns=["a", "b"])


def two(x):
    return pd.DataFrame({"u": np.sin(4 * x.b) * np.exp(-x.a * x.b), "v": x.a + x.b**2})


EDGE = KnownBoundary.from_frame({"a": 0.0}, lambda x: two(x).u)


@parametrize_with_checks([KnownBoundaryRegressor()])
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


def cost(x):
    return 300 + 40 * (np.log10(x["rate"]) + 1.5) ** 2 + 90 * (x["load"] - 4) ** 2 / 16 + x["load"] * np.sqrt(x["rate"])


def strategy(**options):
    faces = [KnownBoundary.from_frame(fixed, cost) for fixed in ({"load": 0.0}, {"rate": 1e-3})]
    return generation_strategy({"cost": faces, "mass": KnownBoundary({"load": 0.0}, 1.0)}, seed=0, **options)


def client_with(plan, *extra):
    client = Client(random_seed=0)
    ranges = (
        RangeParameterConfig("rate", (1e-3, 1.0), "float", scaling="log"),
        RangeParameterConfig("load", (0, 10), "float"),
    )
    client.configure_experiment([*ranges, *extra])
    client.configure_optimization("-cost", ["mass <= 4"])
    client.set_generation_strategy(plan)
    return client


def run(client, rounds, batch=1):
    for _ in range(rounds):
        for index, x in client.get_next_trials(batch).items():
            client.complete_trial(index, {"cost": float(cost(x)), "mass": 1 + x["load"]})
    return client


def test_ax_is_exact_on_the_boundaries_finds_the_optimum_and_resumes(tmp_path):
    client = run(run(client_with(strategy(kernel="rbf"), ChoiceParameterConfig("g", [9.8], "float")), 5), 2, 2)
    on = [{"rate": 0.2, "load": 0.0, "g": 9.8}, {"rate": 1e-3, "load": 7.0, "g": 9.8}]
    for x, found in zip(on, client.predict(on), strict=True):
        close(found["cost"], [cost(x), 0.0], 1e-6)
    trials = client.summarize()
    assert trials.cost[trials.mass <= 4.001].min() < cost({"rate": 10**-1.5, "load": 3}) + 1
    client.save_to_json_file(path := str(tmp_path / "client.json"))
    script = f"""
import sys; sys.path[:0] = {sys.path!r}
from test_integrations import *
try:
    Client.load_from_json_file({path!r}).get_next_trials(1)
except ValueError as error:
    print(error)
strategy(kernel="rbf")
print(run(Client.load_from_json_file({path!r}), 1).predict({on[:1]!r})[0]["cost"][0])
"""
    lines = subprocess.check_output([sys.executable, "-W", "ignore", "-c", script], text=True).splitlines()
    assert any("Call generation_strategy" in line for line in lines) and math.isclose(float(lines[-1]), cost(on[0]))


@pytest.mark.parametrize(
    ("extra", "transform", "message"),
    [
        ([ChoiceParameterConfig("alloy", ["a", "b", "c"], "str")], None, "parameter 'alloy'"),
        ([], UnitX, "parameter 'rate'"),
        ([], StandardizeY, "has transformed"),
    ],
)
def test_ax_refuses_what_it_cannot_follow(extra, transform, message):
    plan = strategy(initialization_budget=3)
    plan.nodes_by_name["MBM"].generator_specs[0].generator_kwargs["transforms"] += [transform] * bool(transform)
    with pytest.raises(ValueError, match=message):
        run(client_with(plan, *extra), 4)
