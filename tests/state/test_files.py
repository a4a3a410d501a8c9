import json
import subprocess
import sys
from pathlib import Path

import pytest
import released
import released_2
import torch
from helpers import close, points, unit_box
from oracle import Wave

from gpytorch_kb import Derivatives, KnownBoundary, KnownBoundaryGP

TESTS = Path(__file__).parents[1]
WAVE, X, NEW = Wave(2), points(7, 2), points(4, 2, 1)
BOUNDARIES = [WAVE.boundary({0: 0.0}), WAVE.boundary({0: 1.0}, (0,))]


def trend(x):
    return 0.5 * x[:, 1] ** 2


def rich_model():
    dY = WAVE.gradient(X).index_fill(0, torch.tensor([2]), torch.nan)
    curvature = Derivatives(NEW[:1], WAVE(NEW[:1], (1, 1)), (1, 1), variance=0.01)
    return KnownBoundaryGP(
        X, WAVE(X), BOUNDARIES, bounds=unit_box(2), train_dY=dY, derivatives=[curvature], trend=trend
    ).fit()


def summary(model):
    return torch.stack([*model.predict(NEW).interval(), *model.predict(NEW, (1,)).interval()]).tolist()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, path = rich_model(), tmp_path_factory.mktemp("saved") / "model.pt"
    expected = summary(model)
    model.save(path)
    return path, expected


def test_a_new_process_gives_the_same_predictions(saved):
    script = f"""
import sys; sys.path[:0] = {[str(TESTS), str(TESTS / "state"), str(TESTS.parent)]}
from test_files import *
print(summary(KnownBoundaryGP.load({str(saved[0])!r}, BOUNDARIES[::-1], trend)))
"""
    close(json.loads(subprocess.check_output([sys.executable, "-c", script])), saved[1], 1e-8)
    assert torch.load(saved[0], weights_only=True)["version"] == 3


def test_a_version_1_file_still_opens():
    model = KnownBoundaryGP.load(TESTS / "fixtures" / "model_v1.pt", BOUNDARIES, trend)
    close(summary(model), json.loads((TESTS / "fixtures" / "model_v1.json").read_text()), 1e-6)


@pytest.mark.parametrize("name", released.BOUNDARIES)
def test_released_models_predict_as_they_did(name, tmp_path):
    expected = json.loads((released.DATA / "predictions_v1.json").read_text())[name]
    model = KnownBoundaryGP.load(released.DATA / f"{name}_v1.pt", released.BOUNDARIES[name])
    model.save(tmp_path / "again")
    for found in (model, KnownBoundaryGP.load(tmp_path / "again", released.BOUNDARIES[name])):
        close(released.summary(found), expected, 1e-6)
    assert model.input_names == (("drag", "speed") if name == "named" else None)
    if name != "grown":
        # Another processor rounds the runs otherwise than the file's did, and the search magnifies that.
        close(released.summary(model.fit()), released.summary(released.build(name)), 1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"train_Yvar": "infer"},
        {"train_Yvar": 0.01, "trend": "linear"},
        {"kernel": "matern32", "lengthscale": 0.5, "trend": 2},
    ],
)
def test_options_and_later_runs_survive(options, tmp_path):
    model = KnownBoundaryGP(X, WAVE(X), **options).fit().condition_on_observations(NEW / 2, WAVE(NEW / 2))
    model.save(str(tmp_path / "model"))
    loaded = KnownBoundaryGP.load(str(tmp_path / "model"))
    close(summary(loaded), summary(model), 1e-4)  # One was updated, and the other factorised afresh.
    close(summary(loaded.fit()), summary(model.fit()), 1e-6)


def test_an_unfitted_model_stays_unfitted(tmp_path):
    KnownBoundaryGP(X, WAVE(X)).save(tmp_path / "model")
    with pytest.raises(ValueError, match="fit"):
        KnownBoundaryGP.load(tmp_path / "model").predict(NEW)


@pytest.mark.parametrize(
    ("boundaries", "given_trend", "message"),
    [
        ([], trend, "was not passed"),
        ([KnownBoundary({0: 0.0}, lambda x: 1.0001 * WAVE(x)), BOUNDARIES[1]], trend, "gives other values"),
        ([*BOUNDARIES, WAVE.boundary({1: 0.0})], trend, "saved without"),
        (BOUNDARIES, None, "none was passed"),
        (BOUNDARIES, lambda x: x[:, 1], "gives other values"),
    ],
)
def test_the_wrong_functions_are_errors(saved, boundaries, given_trend, message):
    with pytest.raises(ValueError, match=message):
        KnownBoundaryGP.load(saved[0], boundaries, given_trend)


@pytest.mark.parametrize("fault", ["truncated", "flipped", "empty", "text", "foreign", "code", "newer"])
def test_bad_files_get_a_clear_error(saved, fault, tmp_path):
    path, data = tmp_path / "bad", saved[0].read_bytes()
    at = data.index(X.numpy().tobytes())
    raw = {"truncated": data[:-99], "flipped": data[:at] + b"??" + data[at + 2 :], "empty": b"", "text": b"x,y\n1,2"}
    objects = {"foreign": {"weights": X}, "code": Wave(2), "newer": {**torch.load(saved[0]), "version": 4}}
    path.write_bytes(raw[fault]) if fault in raw else torch.save(objects[fault], path)
    with pytest.raises(ValueError, match="Upgrade" if fault == "newer" else "not a gpytorch_kb model file"):
        KnownBoundaryGP.load(path, BOUNDARIES, trend)


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def fill_the_disk(content, file):
        file.write(b"half")
        raise OSError("No space left on device")

    model, path = KnownBoundaryGP(X, WAVE(X), lengthscale=0.4, outputscale=1.0), tmp_path / "model"
    model.save(path)
    before = path.read_bytes()
    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        model.save(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", released_2.FUNCTIONS)
def test_models_of_format_2_predict_as_they_did(name, tmp_path):
    expected = json.loads((released_2.DATA / "predictions.json").read_text())[name]
    model = released_2.load(name)
    model.save(tmp_path / "again")
    for found in (model, released_2.load(name, tmp_path / "again")):
        own = released_2.summary(found)
        close(own[:2], expected[:2], 1e-6)
        close(own[2:], expected[2:], 1e-6, 2e-4)  # Round-off alone moves a slope's deviation by 1e-4 of itself.
