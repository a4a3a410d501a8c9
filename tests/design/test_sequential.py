import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import Recorder, close, points, unit_box
from simulators import logged, smooth

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.design import sequential_design
from gpytorch_kb.test_functions import StephensonToy, Toy2D


def start():
    return KnownBoundaryGP(None, None, [KnownBoundary({0: 0.0}, 0.0)], bounds=unit_box(2), kernel="rbf")


@pytest.fixture(scope="module")
def serial():
    return sequential_design(start(), smooth, 6, batch_size=3)


def test_it_learns_the_simulator_and_leaves_the_start_alone(capsys):
    first, fresh = start(), points(50, 2)
    model = sequential_design(first, lambda x: smooth(x).item(), 11, batch_size=4)
    assert len(model.train_targets) == 11 and len(first.train_targets) == 0 and "11/11" in capsys.readouterr().err
    close(model.predict(fresh).mean, smooth(fresh), 0.06)


def test_a_simulator_with_gradients():
    problem = Toy2D()
    empty = KnownBoundaryGP(None, None, problem.boundaries, bounds=problem.bounds)
    model = sequential_design(empty, lambda x: (problem(x), problem.gradient(x)), 4, batch_size=2)
    close(model.predict_gradient(model.train_inputs[0]).mean, problem.gradient(model.train_inputs[0]), 1e-6)


def test_an_adjoint_with_the_wrong_sign_is_named():
    problem = StephensonToy(5)
    with pytest.warns(UserWarning, match="wrong sign"):
        empty = KnownBoundaryGP(None, None, bounds=problem.bounds, kernel="rbf")
        sequential_design(empty, lambda x: (problem(x), -problem.gradient(x)), 8, 8)


def test_a_killed_loop_resumes_with_no_run_lost_or_repeated(serial, tmp_path):
    log, checkpoint, tests = tmp_path / "log", tmp_path / "runs.pt", Path(__file__).parents[1]
    log.touch()
    script = f"""
import sys; sys.path[:0] = {[str(tests), str(tests / "design"), str(tests.parent)]}
from test_sequential import *
sequential_design(start(), partial(logged, {str(log)!r}, 5), 6, 3, checkpoint={str(checkpoint)!r})
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert len(log.read_text().splitlines()) == 4
    for _ in range(2):
        model = sequential_design(start(), partial(logged, log, 0), 6, 3, checkpoint=checkpoint)
        assert [json.loads(line) for line in log.read_text().splitlines()] == model.train_inputs[0].tolist()
    close(model.train_inputs[0], serial.train_inputs[0], 1e-5)
    with pytest.raises(ValueError, match="other runs"):
        sequential_design(model, smooth, 6, checkpoint=checkpoint)


@pytest.mark.parametrize("threads", [False, True])
def test_failed_runs_are_reported_and_not_proposed_again(threads):
    def flaky(x):
        if x[0, 0] > 0.8:
            raise RuntimeError("The mesh tangled.")
        return smooth(x) * (torch.nan if x[0, 1] < 0.2 else 1)

    recorder = Recorder(flaky)
    with ThreadPoolExecutor(2) as pool, pytest.warns(UserWarning, match="failed") as caught:
        model = sequential_design(start(), recorder, 12, 3, pool if threads else None)
    tried, messages = torch.cat(recorder.calls), "".join(str(warning.message) for warning in caught)
    distinct = tried.unique(dim=0)
    assert len(distinct) == 12 == len(model.train_targets) + len(caught) and torch.pdist(distinct).min() > 0.01
    assert len(caught) <= len(tried) - 12 <= 2 * len(caught)
    assert "mesh tangled" in messages and "nan" in messages


def test_a_broken_simulator_is_an_error_and_spends_no_budget(tmp_path):
    with pytest.raises(ValueError, match="All 10 runs failed.*IndexError"):
        sequential_design(start(), lambda x: x[1], 50, 5, checkpoint=tmp_path / "runs")
    assert len(sequential_design(start(), smooth, 2, 2, checkpoint=tmp_path / "runs").train_targets) == 2


def test_a_short_trial_that_fails_is_forgotten_and_a_bad_gradient_costs_no_value(tmp_path):
    with pytest.warns(UserWarning, match="returned None"):
        sequential_design(start(), lambda x: None, 2, checkpoint=tmp_path / "runs")
    with pytest.warns(UserWarning, match="Only the value"):
        model = sequential_design(start(), lambda x: (smooth(x), [1, 2, 3]), 2, checkpoint=tmp_path / "runs")
    assert len(model.train_targets) == 2


def _interrupted(number, calls, x):
    calls.append(x)
    if len(calls) == number:
        raise KeyboardInterrupt
    time.sleep(0.1)
    return smooth(x)


def test_ctrl_c_without_a_checkpoint_returns_what_finished():
    with pytest.warns(UserWarning, match="KeyboardInterrupt"):
        assert len(sequential_design(start(), partial(_interrupted, 5, []), 9, 3).train_targets) == 4


def test_ctrl_c_keeps_the_runs_under_way(tmp_path):
    calls = []
    with ThreadPoolExecutor(3) as pool, pytest.raises(KeyboardInterrupt):
        sequential_design(start(), partial(_interrupted, 3, calls), 3, 3, pool, tmp_path / "runs")
    recorder = Recorder(smooth)
    assert len(sequential_design(start(), recorder, 3, 3, checkpoint=tmp_path / "runs").train_targets) == 3
    assert len(recorder.calls) == 1 and torch.equal(recorder.calls[0], calls[2])
