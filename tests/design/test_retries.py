"""A failure is first taken to be an accident."""

import multiprocessing
import shutil
import signal
import subprocess
import sys
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext, suppress

import pytest
import released_2
import torch
from helpers import Recorder, close, unit_box
from loops import loop, raising, scripted
from simulators import fatal_at, smooth

from gpytorch_kb import KnownBoundaryGP
from gpytorch_kb.design import sequential_design

OUTAGE = raising(ConnectionError("The licence server is down."))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.pt"


@pytest.mark.filterwarnings("error:The run at")
def test_one_accident_beside_the_optimum_costs_one_run():
    def bowl(x):
        return (x - 0.4).square().sum(1)

    accidents = [ConnectionError("The node was lost.")]

    def simulator(x):
        if accidents and bowl(x) < 0.01:
            raise accidents.pop()
        return bowl(x)

    recorder = Recorder(simulator)
    model = sequential_design(KnownBoundaryGP(None, None, bounds=unit_box(2)), recorder, 16, goal="minimize")
    assert not accidents and len(recorder.calls) == 17 and len(model.train_targets) == 16
    assert model.train_targets.min() < 1e-5


@pytest.mark.parametrize("length", [1, 4, 9])
@pytest.mark.parametrize(("batch_size", "threads"), [(1, False), (12, False), (3, True)])
@pytest.mark.filterwarnings("error:The run at")
def test_a_short_outage_spends_no_run(length, batch_size, threads):
    recorder = Recorder(scripted(smooth, smooth, *[OUTAGE] * length, smooth))
    with ThreadPoolExecutor(3) if threads else nullcontext() as pool:
        assert len(loop(recorder, 12, batch_size, pool).train_targets) == 12
    assert len(recorder.calls) == 12 + length


@pytest.mark.parametrize("retries", [0, 1, 2])
def test_an_input_that_always_fails_is_given_up(retries, path):
    def simulator(x):
        return smooth(x) * (torch.nan if x.equal(recorder.calls[0]) else 1)

    recorder = Recorder(simulator)
    start = KnownBoundaryGP(None, None, bounds=unit_box(2), kernel="rbf")
    for _ in range(2):
        with pytest.warns(UserWarning, match="failed, and was left out"):
            assert len(sequential_design(start, recorder, 5, checkpoint=path, retries=retries).train_targets) == 4
        assert len(recorder.calls) == 5 + retries


def test_an_accident_in_the_last_run_is_tried_again():
    assert len(loop(scripted(smooth, smooth, OUTAGE, smooth), 3).train_targets) == 3


def second_input():
    return loop(smooth, 4, 4).train_inputs[0][1].tolist()


@pytest.mark.filterwarnings("ignore:The run at")
def test_an_input_that_kills_the_process_stops_two_calls(path):
    script = f"""
import sys; sys.path[:0] = {sys.path}
from loops import loop
from simulators import fatal_at
loop(fatal_at({second_input()}), 4, 4, None, {str(path)!r})
"""
    for _ in range(2):
        assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    for _ in range(2):
        with pytest.warns(UserWarning, match="ended its process"):
            assert len(loop(smooth, 4, 4, None, path).train_targets) == 3


def test_an_input_that_kills_a_worker_takes_no_other_with_it(path):
    simulator, model, calls = fatal_at(second_input()), None, 0
    with pytest.warns(UserWarning, match="ended its process") as caught:
        while model is None and (calls := calls + 1) <= 3:
            with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool, suppress(BrokenExecutor):
                model = loop(simulator, 4, 4, pool, path)
    assert len(model.train_targets) == 3 and sum("The run at" in str(each.message) for each in caught) == 1


def test_an_input_that_calls_exit_is_given_up_and_ctrl_c_blames_none(path):
    for stop in (KeyboardInterrupt, KeyboardInterrupt, KeyboardInterrupt, SystemExit, SystemExit):
        with pytest.raises(stop):
            loop(raising(stop), 2, 2, None, path)
    with pytest.warns(UserWarning, match="ended its process"):
        assert len(loop(smooth, 2, 2, None, path).train_targets) == 1


def test_a_format_2_checkpoint_migrates(path):
    shutil.copy(released_2.DATA / "checkpoint.pt", path)
    old = torch.tensor([entry["x"] for entry in torch.load(path)["entries"]], dtype=torch.float64)
    recorder = Recorder(released_2.decay)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        model = loop(recorder, 6, 3, None, path, released_2.design_start())
    close(torch.cat(recorder.calls), old[4:], 0)
    close(model.train_inputs[0][3:], old[[0, 2, 3, 4, 5]], 0)
    close(model.train_targets, released_2.decay(model.train_inputs[0]))
