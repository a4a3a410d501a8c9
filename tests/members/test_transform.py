"""A map of the output that is added as docs/architecture.md says: one class, and one recipe."""

from dataclasses import dataclass, replace

import torch
from helpers import close, error, points, unit_box

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.fitting.recipes import RECIPES
from gpytorch_kb.members.kernels import Ridged
from gpytorch_kb.members.part import Range
from gpytorch_kb.members.transform import OutputTransform


@dataclass(frozen=True, eq=False)
class Asinh(OutputTransform, saved_as="trial_asinh"):
    scale: torch.Tensor

    @classmethod
    def start(cls, problem, member):
        return cls(problem.variance.sqrt() / 10) if problem.may_map and member.transform is None else None

    def ranges(self, problem):
        return {"scale": Range((-7, 4), 0.5, unit=problem.variance.sqrt())} if problem.learnt.shape else {}

    def neutral(self):
        return replace(self, scale=1e9 * self.scale)

    def describe(self, problem):
        return "asinh output"

    @property
    def origin(self):
        return torch.zeros_like(self.scale)

    def transformed(self, y):
        return self.scale * (y / self.scale).asinh()

    def restored(self, z):
        return self.scale * (z / self.scale).sinh()


def heavy(x):
    return torch.sinh(5 * torch.sin(3 * x[:, 0] + 2 * x[:, 1] - 2))


def test_a_new_map_is_fitted_differentiated_and_saved(monkeypatch, tmp_path):
    X, new, face = points(25, 2), points(100, 2, 1), KnownBoundary({0: 0.0}, heavy)
    without = KnownBoundaryGP(X, heavy(X), [face], bounds=unit_box(2)).fit()
    monkeypatch.setitem(RECIPES, "heavy tails", (Asinh, Ridged))
    model = KnownBoundaryGP(X, heavy(X), [face], bounds=unit_box(2)).fit()
    assert "asinh output" in str(model) and error(model, new, heavy) < error(without, new, heavy)
    step = torch.tensor([0.0, 1e-4], dtype=torch.float64)
    differenced = (model.predict_mean(new + step) - model.predict_mean(new - step)) / 2e-4
    close(model.predict(new, (1,)).mean, differenced, 0.01, 1e-3)
    model.save(tmp_path / "model")
    close(KnownBoundaryGP.load(tmp_path / "model", [face]).predict_mean(new), model.predict_mean(new))
