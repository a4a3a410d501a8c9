import pytest
import torch
from helpers import close, coverage, error, points, unit_box

from gpytorch_kb import KnownBoundaryGP
from gpytorch_kb.jets import derivatives_of
from gpytorch_kb.members.logit import Logit


@pytest.mark.parametrize("tightness", [[0.0, 0.0], [0.5, 40.0], [300.0, 2.0]])
def test_its_closed_forms_are_inverses_and_agree_with_autograd(tightness):
    logit = Logit(*torch.tensor([[-2.0, 3.0], tightness, [0, 0]], dtype=torch.float64))
    y = torch.linspace(-2.5, 3.5, 23, dtype=torch.float64)
    z = logit.forward(y)(0)
    close(logit.inverse(z)(0), y)
    for closed, at in ((logit.forward, y), (logit.inverse, z)):
        by_autograd = derivatives_of(lambda x, closed=closed: closed(x)(0), at)
        for order in (1, 2, 3):
            close(closed(at)(order), by_autograd(order), 1e-8, 1e-6)


def front(x):
    return 3 * torch.sigmoid(12 * (x[:, 0] * (0.6 + x[:, 1]) - 0.5) + torch.sin(3 * x[:, 2])) - 1


@pytest.fixture(scope="module")
def fitted():
    return KnownBoundaryGP(X := points(30, 3), front(X), bounds=unit_box(3)).fit()


def test_an_output_that_saturates_is_learnt_from_few_runs(fitted):
    X, new = points(30, 3), points(200, 3, 1)
    unmapped = KnownBoundaryGP(X, front(X), bounds=unit_box(3), log_output=False).fit()
    assert "saturating" in str(fitted) and coverage(fitted, new, front) > 0.85
    assert error(fitted, new, front) < error(unmapped, new, front) / 3


def test_a_later_run_beyond_a_level_is_met(fitted):
    close(fitted.condition_on_observations([[1.0, 1.0, 0.5]], [2.5]).predict_mean([[1.0, 1.0, 0.5]]), [2.5], 1e-4)


def test_an_output_that_is_always_zero_can_share_members_with_fronts():
    X = points(30, 3)
    Y = torch.stack([0 * X[:, 0], *(front(X + shift) for shift in torch.linspace(0, 0.1, 8))], 1)
    model = KnownBoundaryGP(X, Y, bounds=unit_box(3)).fit()
    close(model.predict_mean(X), Y, 1e-3)
