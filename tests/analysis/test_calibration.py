"""Posteriors, against those that are known in closed form."""

import math
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import close, points, unit_box
from scipy import stats

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.analysis import Calibration, HistoryMatch, proposals
from gpytorch_kb.design import propose, sequential_design

pytestmark = pytest.mark.filterwarnings("error")
X, DOSES = points(40, 3), np.linspace(0.1, 0.9, 6)
MIXING = torch.tensor([[1.0, 0.5, 0.0], [1.0, 0.0, -1.0], [0.2, 1.0, 1.0]], dtype=torch.float64)


@cache
def linear():
    return KnownBoundaryGP(X, X @ MIXING.T, bounds=unit_box(3), trend="linear", lengthscale=1.0, outputscale=1e-20)


def response(x):
    return x["gain"] * x["dose"] + x["offset"]


@cache
def dosed():
    runs = pd.DataFrame(X.numpy(), columns=["gain", "dose", "offset"])
    return KnownBoundaryGP(runs, response(runs), bounds=unit_box(3), kernel="rbf").fit()


def test_a_linear_model_with_normal_priors_and_correlated_errors():
    covariance, observed = 0.02**2 * (torch.eye(3).double() + 0.8), MIXING @ X.new_tensor([0.45, 0.55, 0.5])
    posterior = Calibration(observed, covariance, [stats.norm(0.5, 0.05)] * 3).posterior(linear())
    spread = torch.linalg.inv(MIXING.T @ torch.linalg.solve(covariance, MIXING) + 400 * torch.eye(3))
    mean = spread @ (MIXING.T @ torch.linalg.solve(covariance, observed) + 200)
    for samples, centre, variance in zip(posterior.samples.T, mean, spread.diagonal(), strict=True):
        assert stats.kstest(samples, stats.norm(centre, variance.sqrt()).cdf).statistic < 0.04
    close(posterior.predict().stddev, (MIXING @ spread @ MIXING.T).diagonal().sqrt(), 0, 0.1)
    assert "x2" in str(posterior) and not posterior.findings


def test_two_modes_get_their_own_weights():
    model = KnownBoundaryGP(X[:, :1], (X[:, 0] - 0.5).square(), bounds=unit_box(1), kernel="rbf").fit()
    samples = Calibration(0.09, 0.002**2, stats.triang(1.0)).posterior(model).samples
    close((samples > 0.5).double().mean(), 0.8, 0.04)


def test_controls_fixed_parameters_and_predictions():
    observed = 0.6 * DOSES + 0.2
    posterior = Calibration(observed, 0.01**2, {"offset": 0.2}, pd.DataFrame({"dose": DOSES})).posterior(dosed())
    frame, stddev = posterior.to_frame(), 0.01 / np.linalg.norm(DOSES)
    assert list(frame) == ["gain", "offset"] and (frame["offset"] == 0.2).all()
    close([frame["gain"].mean(), frame["gain"].std()], [0.6, stddev], 0.1 * stddev)
    close(torch.stack(posterior.predict({"dose": [0.5]}).interval())[:, 0], [0.5 - stddev, 0.5 + stddev], 0.2 * stddev)


def test_a_discrepancy_takes_up_what_no_input_can_fit():
    def reality(dose):
        return 0.6 * dose + 0.2 + 0.05 * np.sin(7 * dose)

    doses, new = np.linspace(0.05, 0.95, 14), np.array([0.23, 0.61])
    with pytest.warns(UserWarning, match="No input fits.*y0 in row"):
        Calibration(reality(doses), 0.003**2, at={"dose": doses}).posterior(dosed())
    posterior = Calibration(reality(doses), 0.003**2, at={"dose": doses}, discrepancy=True).posterior(dosed())
    lower, upper = posterior.samples.quantile(X.new_tensor([0.025, 0.975]), 0)
    assert lower[0] < 0.6 < upper[0] and "discrepancy" in str(posterior)
    close(posterior.predict({"dose": new}).mean, reality(new), 0.005)


def test_a_noisy_simulator_widens_the_posterior():
    model = KnownBoundaryGP(
        X[:, :1], X[:, 0], train_Yvar=0.05**2, trend=lambda x: x[:, 0], lengthscale=1.0, outputscale=1e-12
    )
    close(Calibration(0.5, 0.02**2).posterior(model).samples.std(), math.hypot(0.05, 0.02), 0.004)


def curve(x):
    return torch.exp(-3 * x[:, :1] * torch.linspace(0.2, 1, 4)) * (1 + x[:, 1:])


def test_runs_go_where_they_narrow_the_posterior():
    truth = X.new_tensor([[0.3, 0.7]])
    question, start = (
        Calibration(curve(truth)[0], 0.003**2),
        KnownBoundaryGP(X[:4, :2], curve(X[:4, :2]), bounds=unit_box(2), kernel="rbf"),
    )
    with pytest.warns(UserWarning, match="still dominates"):
        question.posterior(start.fit())
    model = sequential_design(start, curve, 9, 3, goal=question)
    close(question.posterior(model).samples.mean(0), truth[0], 0.003)
    assert (model.train_inputs[0][-3:] - truth).abs().max() < 0.1


def test_a_sampler_that_cannot_move_says_so(monkeypatch):
    monkeypatch.setattr(proposals.Mixture, "step", lambda self, points, *_: points)
    with pytest.warns(UserWarning, match="has not converged"):
        Calibration(MIXING.sum(1) / 2, 0.3**2).posterior(linear())


def test_a_history_match_holds_a_dose_fixed_and_is_saved(tmp_path):
    match = HistoryMatch([0.32, 0.68], 0.01**2, at={"dose": [0.2, 0.8]}).add_wave(dosed())
    close(match.volume(), 0.06**2 / 0.6, 0, 0.15)  # A parallelogram.
    assert match.input_names == ("gain", "offset") and match.implausibility([[0.6, 0.2]]) < 0.1
    runs = dosed().to_frame(propose(dosed(), 3, match))
    assert runs["dose"].between(0.2, 0.8).all() and (runs["gain"] - 0.6).abs().max() < 0.12
    face, first = KnownBoundary.from_frame({"dose": 0.0}, response), dosed().to_frame(X[:9])
    match.add_wave(KnownBoundaryGP(first[["dose", "offset", "gain"]], response(first), [face], kernel="rbf").fit())
    match.save(tmp_path / "match.pt")
    again = HistoryMatch.load(tmp_path / "match.pt", [face])
    close(again.implausibility(X[:, :2]), match.implausibility(X[:, :2]), 1e-6)
    with pytest.raises(ValueError, match="it was not passed"):
        HistoryMatch.load(tmp_path / "match.pt")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observed": [1, 2], "at": {"dose": DOSES}}, "6 rows"),
        ({"observed": DOSES}, "at="),
        ({"observed": DOSES, "at": {"doze": DOSES}}, "doze"),
        ({"observed": DOSES, "at": DOSES}, "which inputs"),
        ({"observed": DOSES, "at": {"dose": DOSES}, "prior": {"dose": 0.5}}, "both give dose"),
        ({"observed": 1.0, "prior": [stats.norm()]}, "an entry for each"),
        ({"observed": 1.0, "prior": {"gain": (0, 1)}}, "SciPy distribution"),
        ({"observed": 1.0, "prior": {"gain": stats.norm(0, -1)}}, "not finite"),
    ],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Calibration(variance=0.01, **arguments).posterior(dosed())


def test_labels_on_a_variance_are_not_ignored():
    observed, at = pd.Series(0.5 * DOSES + 0.2), pd.DataFrame({"dose": DOSES})
    with pytest.raises(ValueError, match="another order"):
        Calibration(observed, pd.Series(0.01 * DOSES)[::-1], at=at)
    two = KnownBoundaryGP(X, {"r": X[:, 0], "s": X[:, 1]}, lengthscale=1.0, outputscale=1.0)
    covariance = pd.DataFrame([[1.0, 0.1], [0.1, 2.0]], [*"sr"], [*"sr"])
    with pytest.raises(ValueError, match="another order"):
        Calibration([0.5, 0.5], covariance).posterior(two)


def test_controls_beyond_the_bounds_are_reported_and_other_columns_ignored():
    with pytest.warns(UserWarning, match="of at lies well beyond"):
        HistoryMatch([0.5, 0.6], 0.01, at={"dose": [10, 20]}).add_wave(dosed())
    posterior = Calibration(0.5 * DOSES + 0.2, 0.02**2, at={"dose": DOSES}).posterior(dosed())
    close(posterior.predict({"dose": [0.5], "note": ["any"]}).mean, [0.45], 0.01)
    with pytest.warns(UserWarning, match="of at lies well beyond"):
        posterior.predict({"dose": [50]})


def test_a_table_may_hold_the_controls_but_no_misspelt_output():
    runs = pd.DataFrame(X.numpy(), columns=["gain", "dose", "offset"])
    outputs = {"level": response(runs), "drift": runs["offset"]}
    model = KnownBoundaryGP(runs, outputs, trend="linear", lengthscale=1.0, outputscale=1.0)
    table = pd.DataFrame({"dose": DOSES, "level": 0.6 * DOSES + 0.3, "drift": 0.3})
    variance = {"level": 0.02**2, "drift": 0.01**2}
    posterior = Calibration(table, variance, at=table[["dose"]]).posterior(model)
    close(posterior.samples.mean(0), [0.6, 0.3], 0.02)
    misspelt = table.rename(columns={"drift": "Drift"})
    with pytest.raises(ValueError, match=r"\['Drift'\] were observed"):
        Calibration(misspelt, 0.02**2, at=table[["dose"]]).posterior(model)
    with pytest.warns(UserWarning, match="this wave ignores them"):
        HistoryMatch(misspelt, 0.02**2, at=table[["dose"]]).add_wave(model)
