import sys

import numpy as np
import pytest
import torch
from helpers import Recorder, close, pair, points, unit_box
from scipy import optimize, special

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.boundaries import KnownFunction

BOX, X = unit_box(2), points(20, 2)
T = torch.linspace(0, 1, 201, dtype=torch.float64)
EDGE = torch.stack([0 * T, T], 1)
FIXED = {"lengthscale": 0.5, "outputscale": 1.0, "bounds": BOX}


def simulator(x):
    return torch.sin(4 * x[:, 1]) * torch.exp(-x[:, 0] * x[:, 1]) + x[:, 0] ** 2


def wave(x):
    assert ((x >= 0) & (x <= 1)).all()
    return np.sin(4 * x[:, 1])


def bisected(x):
    return np.array([optimize.bisect(lambda y, v=v: y + y**3 - v - v**3, -2, 2.3, xtol=1e-5) for v in wave(x)])


IMPRECISE = {
    "4 decimals": (KnownBoundary.from_numpy({0: 0.0}, lambda x: wave(x).round(4)), 3e-3, 0.2),
    "6 decimals": (KnownBoundary.from_numpy({0: 0.0}, lambda x: wave(x).round(6)), 4e-4, 0.05),
    "bisected": (KnownBoundary.from_numpy({0: 0.0}, bisected), 2e-3, 0.2),
    "partly rounded": (KnownBoundary.from_numpy({0: 0.0}, lambda x: (wave(x) - x[:, 1]).round(4) + x[:, 1]), 6e-3, 0.3),
    "rare jumps": (KnownBoundary.from_numpy({0: 0.0}, lambda x: wave(x) + 1e-5 * (x[:, 1] > 0.5)), 1e-3, 0.1),
    "rounded in torch": (KnownBoundary({0: 0.0}, lambda x: simulator(x).round(decimals=4)), 3e-3, 0.2),
}


@pytest.mark.parametrize("kind", IMPRECISE)
def test_steps_suit_an_imprecise_function(kind):
    boundary, slope_error, curvature_error = IMPRECISE[kind]
    model = KnownBoundaryGP(X, simulator(X), [boundary], **FIXED)
    close(model.predict(EDGE, (1,)).mean, 4 * torch.cos(4 * T), slope_error)
    close(model.predict(EDGE[::10], (1, 1)).mean, -16 * torch.sin(4 * T[::10]), curvature_error)


def test_slopes_beside_a_rounded_boundary_are_as_good_as_stated():
    at = points(200, 2, 1).requires_grad_()
    truth = torch.autograd.grad(simulator(at).sum(), at)[0]
    found = KnownBoundaryGP(X, simulator(X), [IMPRECISE["4 decimals"][0]], bounds=BOX).fit().predict_gradient(at)
    assert ((found.mean - truth).abs() < 2 * found.stddev).double().mean(0).min() > 0.85


def test_a_rounded_gradient_gives_curvatures():
    function = KnownFunction(wave, "f", takes="array", gradient=lambda x: (4 * np.cos(4 * x)).round(4))
    close(function(EDGE, (1, 1), BOX, [1]), -16 * torch.sin(4 * T), 0.02)


@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (lambda t: np.sin(200 * t), lambda t: 200 * torch.cos(200 * t)),
        (lambda t: np.abs(t - 0.301), lambda t: torch.sign(t - 0.301)),
        (lambda t: np.log(t + 1e-2), lambda t: 1 / (t + 1e-2)),
    ],
)
def test_real_detail_is_not_taken_for_noise(function, slope):
    close(KnownFunction(lambda x: function(x[:, 1]), "f", takes="array")(EDGE, (1,), BOX, [1]), slope(T), 1e-7)


def test_steps_are_measured_once_whatever_the_units_or_the_first_rows():
    recorder = Recorder(lambda x: simulator(x).round(decimals=4))
    function = KnownFunction(recorder, "f")
    function(EDGE[7:8], (1,), BOX, [1])
    assert len(recorder.calls) <= 4 and all((rows[:, 0] == 0).all() for rows in recorder.calls)
    recorder.calls.clear()
    slopes = function(EDGE, (1,), BOX, [1])
    assert len(recorder.calls) == 1
    close(slopes, 4 * torch.cos(4 * T), 3e-3)
    close(KnownFunction(recorder, "f")(EDGE, (1,), BOX, [1]), slopes, 0)
    rescaled = KnownFunction(lambda x: 1e-9 * recorder((x - 50) / 1e4), "f")
    close(1e13 * rescaled(50 + 1e4 * EDGE, (1,), 50 + 1e4 * BOX, [1]), slopes, 1e-8)


def test_an_outage_while_measuring_is_not_remembered():
    recorder = Recorder(lambda x: 1 / 0)
    function = KnownFunction(recorder, "f")
    with pytest.raises(ZeroDivisionError):
        function(EDGE, (1,), BOX, [1])
    recorder.function = lambda x: simulator(x).round(decimals=4)
    close(function(EDGE, (1,), BOX, [1]), 4 * torch.cos(4 * T), 3e-3)


@pytest.mark.parametrize("decimals", [2, 3, 4])
def test_differenced_noise_is_no_disagreement(decimals):
    rounded = KnownBoundary.from_numpy({0: 0.0}, lambda x: wave(x).round(decimals))
    slope = KnownBoundary({1: 0.0}, 4.0, wrt=(1,))
    on = EDGE[::20]
    dY = torch.stack([torch.nan * on[:, 1], 4 * torch.cos(4 * on[:, 1])], 1)
    model = KnownBoundaryGP(on, None, [rounded, slope], train_dY=dY, **FIXED)
    close(model.predict(on, (1,)).mean, dY[:, 1], 50 * 10.0**-decimals)
    with pytest.raises(ValueError, match="disagree"):
        KnownBoundaryGP(None, None, [rounded, KnownBoundary({1: 0.0}, 6.0, wrt=(1,))], **FIXED)


@pytest.mark.parametrize("offset", [0.0, 300.0, 1e5, 1e7])
def test_single_precision_torch_keeps_autograd(offset):
    function = KnownFunction(lambda x: offset + torch.sin(4 * x[:, 1].float()), "f")
    close(function(EDGE, (1,), BOX, [1]), 4 * torch.cos(4 * T), 2e-6)


@pytest.mark.parametrize("first", [[0.3], [0.0], [1e-30], [0.3, 0.3 + 1e-14], [-20.0, -19.0]])
def test_a_part_done_in_scipy_is_noticed_whatever_comes_first(first):
    def function(x):
        return x[:, 1] + torch.from_numpy(special.erf(x[:, 1].detach().numpy()))

    mean, _ = pair([KnownBoundary({0: 0.0}, function)])

    def slopes(places):
        at = torch.tensor([[0.0, place] for place in places], dtype=torch.float64, requires_grad=True)
        return torch.autograd.grad(mean(at).sum(), at)[0][:, 1]

    slopes(first)
    for places in ([0.3], [0.0], [0.1, 0.5, 0.9]):
        close(slopes(places), 1 + 2 / np.pi**0.5 * np.exp(-np.square(places)), 1e-8)


@pytest.mark.parametrize("strict", [False, True])
def test_a_lone_row_may_be_near_the_end_of_the_domain(strict):
    def function(x):
        if strict and (x[:, 1] > 1).any():
            raise ValueError("Out of range.")
        return x[:, 1].square().where(x[:, 1] <= 1, torch.nan)

    row = torch.tensor([[0.0, 0.99 if strict else 1.0]], dtype=torch.float64)
    close(KnownFunction(function, "f")(row, (1,), row.repeat(2, 1), [1]), 2 * row[:, 1], 1e-8)


@pytest.mark.parametrize("wrt", [(), (1,), (1, 1)])
def test_inference_mode_changes_nothing(wrt):
    function, expected = KnownFunction(simulator, "f"), KnownFunction(simulator, "f")(X, wrt, BOX)
    with torch.inference_mode():
        close(function(X.clone(), wrt, BOX.clone()), expected, 0)
    at = X.clone().requires_grad_()
    close(torch.autograd.grad(function(at, (), BOX).sum(), at)[0], torch.autograd.grad(simulator(at).sum(), at)[0])


def test_one_value_takes_few_python_calls():
    function, row, calls = KnownFunction(lambda x: x[:, 1], "f"), X[:1], []
    with torch.no_grad():
        sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name) if event == "call" else None)
        try:
            function(row, (), BOX)
        finally:
            sys.setprofile(None)
    assert len(calls) <= 7, calls


def test_a_masked_value_is_missing():
    with pytest.raises(ValueError, match="no finite value"):
        KnownFunction(lambda x: np.ma.masked_less(x[:, 1], 0.5), "f", takes="array")(EDGE, (), BOX)
