"""Searching for a minimum or a maximum, and fantasies that return gradients."""

import math

import pytest
import torch
from botorch.acquisition import qKnowledgeGradient
from botorch.sampling import SobolQMCNormalSampler
from helpers import close, points, unit_box
from oracle import Wave

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.design import sequential_design

BOX = torch.tensor([[0.0, 2e-4], [50.0, 6e-4]], dtype=torch.float64)


def bowl(x, centre=0.3):
    unit = (x - BOX[0]) / (BOX[1] - BOX[0])
    return 7 + (unit[:, 0] - centre).square() + (3 * (unit[:, 1] - 0.6)).cosh() - 1


def empty(boundaries=(), bounds=BOX):
    return KnownBoundaryGP(None, None, boundaries, bounds=bounds, kernel="rbf")


@pytest.mark.parametrize(("goal", "sign", "batch"), [("minimize", 1, 1), ("maximize", -1, 3), ("minimize", 1e-9, 1)])
def test_it_finds_the_optimum_in_any_units(goal, sign, batch):
    model = sequential_design(empty(), lambda x: sign * bowl(x), 16, batch, goal=goal)
    assert (model.train_targets / sign).min() < 7.002 and len(model.train_inputs[0].unique(dim=0)) == 16


def test_it_pays_for_no_run_beside_a_boundary_that_holds_the_optimum():
    def simulator(x):
        return bowl(x, -0.2)

    X = sequential_design(empty([KnownBoundary({0: 0.0}, simulator)]), simulator, 12, goal="minimize").train_inputs[0]
    assert X[:, 0].min() >= 0.5 and len(X.unique(dim=0)) == 12


def test_gradients_take_it_down_a_valley_in_many_inputs_and_it_resumes(tmp_path):
    def simulator(x):
        steps = (x - 0.4).cumsum(1)
        return steps.square().sum(), 2 * steps.flip(1).cumsum(1).flip(1)

    options = {"goal": "minimize", "checkpoint": tmp_path / "runs.pt"}
    sequential_design(empty(bounds=unit_box(12)), simulator, 9, **options)
    resumed = sequential_design(empty(bounds=unit_box(12)), simulator, 22, **options).train_targets
    close(resumed, sequential_design(empty(bounds=unit_box(12)), simulator, 22, goal="minimize").train_targets)
    assert resumed.min() < 1e-4 * resumed[0]


def test_it_keeps_away_from_runs_that_failed():
    with pytest.warns(UserWarning, match="failed"):
        model = sequential_design(empty(), lambda x: math.nan if x[0, 0] < 10 else bowl(x, 0.1), 16, goal="minimize")
    assert len(model.train_targets) >= 9 and model.train_targets.min() < 7.15


def test_a_goal_needs_one_output():
    with pytest.raises(ValueError, match="one output"):
        sequential_design(KnownBoundaryGP(points(5, 2), points(5, 2)), bowl, 3, goal="minimize")
    with pytest.raises(ValueError, match='"minimize"'):
        sequential_design(empty(), bowl, 3, goal="min")


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_fantasy_of_an_adjoint_run_has_its_gradient(outputs):
    wave, X, new = Wave(2), points(3, 2), points(4, 2, 1)
    Y, dY = wave(X)[:, None].expand(-1, outputs), wave.gradient(X)[:, None].expand(-1, outputs, -1)
    model = KnownBoundaryGP(X, Y, train_dY=dY, bounds=unit_box(2), kernel="rbf", lengthscale=0.3, outputscale=1.0)
    sampler = SobolQMCNormalSampler(torch.Size([512]), seed=0)
    after = model.fantasize(new[None, :1], sampler).posterior(new[1:])
    run = model.condition_on_observations(new[:1], Y[:1], dY=dY[:1]).posterior(new[1:])
    close(after.variance[0, 0], run.variance, 1e-9)
    close(after.mean.var(0)[0] + run.variance, model.posterior(new[1:]).variance, 0, 0.02)
    plain = model.fantasize(new[None, :1], SobolQMCNormalSampler(torch.Size([2])), gradients=False)
    assert (plain.posterior(new[1:]).variance[0, 0] > run.variance).all()
    if outputs == 1:
        at = points(9, 2, 2)[None].requires_grad_()
        assert torch.autograd.grad(qKnowledgeGradient(model, num_fantasies=8)(at).sum(), at)[0][0, 0].abs().min() > 0


def test_a_small_budget_is_not_spent_in_the_corners():
    start = KnownBoundaryGP(None, None, bounds=unit_box(5))
    model = sequential_design(start, lambda x: (3 * (x - 0.4)).cosh().sum(1) - 5, 22, goal="minimize")
    assert model.train_targets.min() < 0.1
