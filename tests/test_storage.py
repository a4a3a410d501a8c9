import enum
import stat
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import close, points

from gpytorch_kb import KnownBoundary, KnownBoundaryGP, storage

X, Trend = points(5, 2), enum.StrEnum("Trend", ["linear"])


def model(**options):
    return KnownBoundaryGP(X, X.sum(1).sin(), lengthscale=0.5, outputscale=1.0, **options).fit()


def assert_it_loads(saved, path, boundaries=()):
    saved.save(path)
    close(KnownBoundaryGP.load(path, boundaries).predict(X / 2).mean, saved.predict(X / 2).mean, 1e-8)


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_over_a_file_keeps_its_mode(mode, tmp_path):
    (path := tmp_path / "model.pt").touch()
    path.chmod(mode)
    assert_it_loads(model(), path)
    assert stat.S_IMODE(path.stat().st_mode) == mode


@pytest.mark.parametrize("trend", [np.str_("constant"), Trend.linear])
def test_options_from_numpy_or_an_enum_load(trend, tmp_path):
    edge = [KnownBoundary({np.int64(0): np.float32(0)}, np.float64(0.5))]
    assert_it_loads(model(boundaries=edge, trend=trend, kernel=np.str_("rbf")), tmp_path / "model.pt", edge)


def test_a_released_file_that_holds_numpy_text_opens():
    found = KnownBoundaryGP.load(Path(__file__).parent / "fixtures" / "numpy_text_v1.pt").predict([[0.4]])
    close(torch.cat([found.mean, found.stddev]), torch.tensor([0.9319528992, 0.0028847951], dtype=torch.float64), 1e-6)


def test_loading_leaves_what_the_user_has_allowed_torch_to_load(tmp_path):
    with torch.serialization.safe_globals([np.dtype]):
        before = set(torch.serialization.get_safe_globals())
        assert_it_loads(model(), tmp_path / "model.pt")
        assert set(torch.serialization.get_safe_globals()) == before


def test_numpy_values_load_at_any_depth(tmp_path):
    content = {np.str_("a"): [(np.bool_(True), np.float64(0.5)), {np.int32(1): np.array([np.float32(2)])}]}
    storage.write(tmp_path / "file", "gpytorch_kb test", 1, content)
    assert storage.read(tmp_path / "file", "gpytorch_kb test", 1)["a"] == [(True, 0.5), {1: [2.0]}]


@pytest.mark.parametrize("setting", [{"save.compute_crc32": False}, {"load.mmap": True}])
def test_torchs_settings_do_not_damage_a_file(setting, tmp_path):
    with pytest.importorskip("torch.utils.serialization.config").patch(setting):
        assert_it_loads(model(), tmp_path / "model.pt")


def test_another_programs_file_can_be_replaced(tmp_path):
    torch.save({"format": "weights"}, tmp_path / "model.pt")
    assert_it_loads(model(), tmp_path / "model.pt")
