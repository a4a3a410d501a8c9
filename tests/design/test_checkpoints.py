"""A checkpoint stays where it was put, and belongs to one loop and one model."""

import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
import released
import torch
from helpers import Recorder, close, points
from loops import EDGE, FIXED, loop, resume, scripted
from simulators import smooth

from gpytorch_kb import Derivatives, KnownBoundary, KnownBoundaryGP

X, TOP = points(3, 2), KnownBoundary({1: 1.0}, smooth)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.pt"


def with_boundaries(*boundaries):
    return KnownBoundaryGP(None, None, boundaries, **FIXED)


def named(*names):
    return KnownBoundaryGP(None, None, **FIXED | {"bounds": pd.DataFrame(dict.fromkeys(names, [0.0, 1.0]))})


def test_a_simulator_may_change_directory(tmp_path, path, monkeypatch):
    def in_its_own_folder(x):
        Path("case").mkdir()
        os.chdir("case")
        return smooth(x)

    monkeypatch.chdir(tmp_path)
    loop(in_its_own_folder, 3, 3, None, path.name)
    assert resume(3, path) == (3, [])


def test_a_missing_folder_is_an_error_before_any_run(tmp_path):
    with pytest.raises(FileNotFoundError, match="Create it first"):
        loop(pytest.fail, 1, checkpoint=tmp_path / "typo" / "runs.pt")
    assert not list(tmp_path.iterdir())


def test_a_second_loop_is_refused_until_the_first_ends(tmp_path, path):
    def start_another(x):
        with pytest.raises(ValueError, match="Another loop"):
            loop(smooth, 2, 2, None, tmp_path / "link")
        return smooth(x)

    (tmp_path / "link").symlink_to(path)
    loop(scripted(smooth, start_another), 2, 2, None, path)
    assert resume(2, path) == (2, [])


def test_a_model_and_a_checkpoint_never_overwrite_each_other(tmp_path, path):
    model = loop(smooth, 2, 2, None, path)
    model.save(tmp_path / "model.pt")
    with pytest.raises(ValueError, match="is a gpytorch_kb checkpoint"):
        model.save(path)
    with pytest.raises(ValueError, match="is a gpytorch_kb model"):
        loop(smooth, 2, 2, None, tmp_path / "model.pt")
    assert resume(2, path) == (2, [])
    close(KnownBoundaryGP.load(tmp_path / "model.pt", [EDGE]).train_targets, model.train_targets)


@pytest.mark.parametrize(
    ("boundaries", "message"),
    [
        ([EDGE], "was not passed"),
        ([EDGE, KnownBoundary({1: 1.0}, lambda x: 2 * smooth(x))], "gives other values"),
        ([EDGE, TOP, KnownBoundary({1: 0.0}, smooth)], "saved without"),
    ],
)
def test_other_boundaries_are_refused(boundaries, message, path):
    loop(smooth, 2, 2, None, path, with_boundaries(EDGE, TOP))
    with pytest.raises(ValueError, match=f"checkpoint.*{message}.*new file"):
        resume(2, path, with_boundaries(*boundaries))
    assert resume(2, path, with_boundaries(TOP, EDGE)) == (2, [])


@pytest.mark.parametrize("other", [named("speed", "drag"), named("drag", "mass"), with_boundaries()])
def test_other_names_or_another_order_are_refused(other, path):
    loop(smooth, 2, 2, None, path, named("drag", "speed"))
    with pytest.raises(ValueError, match="input names"):
        resume(2, path, other)
    assert resume(2, path, named("drag", "speed")) == (2, [])


@pytest.mark.parametrize(
    "slopes", [lambda k: {"train_dY": k * X}, lambda k: {"derivatives": [Derivatives(X, k * X[:, 0], (0,))]}]
)
def test_other_starting_derivatives_are_refused(slopes, path):
    first, other = (KnownBoundaryGP(X, smooth(X), **FIXED, **slopes(k)) for k in (1, 2))
    loop(smooth, 1, 1, None, path, first)
    with pytest.raises(ValueError, match="other runs"):
        resume(1, path, other)


def test_a_format_1_checkpoint_migrates(path):
    shutil.copy(released.DATA / "checkpoint_v1.pt", path)
    old, recorder = torch.stack([entry["x"] for entry in torch.load(path)["entries"]]), Recorder(released.WAVE)
    with pytest.raises(ValueError, match="other runs"):
        resume(6, path)
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        model = loop(recorder, 6, 3, None, path, released.design_start())
    close(torch.cat(recorder.calls), old[4:], 0)
    close(model.train_inputs[0][3:], old[[0, 2, 3, 4, 5]], 0)
    close(model.train_targets, released.WAVE(model.train_inputs[0]))
    close(model.predict_gradient(old[2:3]).mean, released.WAVE.gradient(old[2:3]), 1e-5)
    assert torch.load(path)["version"] == 3
    unbounded = KnownBoundaryGP(released.X[:3], released.WAVE(released.X[:3]), **FIXED)
    with pytest.raises(ValueError, match="was not passed"):
        resume(6, path, unbounded)
