"""What `model.hyperparameters` gives, and what the constructor takes back."""

import pytest
import torch
from helpers import close, points, unit_box

from gpytorch_kb import KnownBoundary, KnownBoundaryGP

DOCUMENTED = {"kernel", "lengthscale", "outputscale", "calibration", "noise", "warp", "parts", "members", "weight"}


def product(x):
    return (1 + 3 * x[:, 0]) * torch.exp(torch.sin(5 * x[:, 1] * (1 + x[:, 0])))


X, FACE = points(16, 2), [KnownBoundary({0: 0.0}, product)]


@pytest.mark.parametrize("options", [{}, {"train_Yvar": "infer"}, {"log_inputs": ()}, {"log_output": True}])
def test_only_documented_keys_are_given_and_they_rebuild_the_model(options):
    model = KnownBoundaryGP(X, product(X), FACE, bounds=unit_box(2), **options).fit()
    given = model.hyperparameters
    assert all(member.keys() <= DOCUMENTED for member in (given, *given.get("members", ())))
    found, expected = (
        KnownBoundaryGP(X, product(X), FACE, bounds=unit_box(2), **given).predict(X / 2),
        model.predict(X / 2),
    )
    close(found.mean, expected.mean, 1e-7)
    close(found.stddev, expected.stddev, 1e-7, 1e-4)


@pytest.mark.parametrize("name", ["power", "ridge", "departure", "sceptical", "slack", "noise_growth"])
def test_internal_names_are_no_arguments(name):
    with pytest.raises(TypeError, match=f"no argument '{name}'"):
        KnownBoundaryGP(X, product(X), **{name: 1.0})


@pytest.mark.parametrize("parts", [{"no_such_part": {}}, {"box_cox": {"power": 0.5}}])
def test_a_part_that_is_not_whole_is_refused(parts):
    with pytest.raises(ValueError, match="no part of a GP"):
        KnownBoundaryGP(X, product(X), parts=parts)
