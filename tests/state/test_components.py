"""The blend of a few outputs' own GPs with those of their principal components."""

import pytest
import torch
from helpers import close, points, unit_box

from gpytorch_kb import KnownBoundaryGP
from gpytorch_kb.diagnostics import leave_one_out

X, NEW, BOX = points(40, 6), points(200, 6, 1), unit_box(6)


def mixtures(x):
    """Both outputs depend on every input, while their sum and their difference each depend on half."""
    first, second = torch.sin(5 * x[:, 0] * x[:, 1] + 2 * x[:, 2]), 0.4 * torch.cos(5 * x[:, 3] * x[:, 4] + 3 * x[:, 5])
    return torch.stack([first + second, 1000 * (first - second)], 1)


@pytest.fixture(scope="module")
def model():
    return KnownBoundaryGP(X, mixtures(X), bounds=BOX).fit()


def test_it_lowers_the_error_and_meets_the_runs(model):
    apart = KnownBoundaryGP(X, mixtures(X), bounds=BOX, groups=model.hyperparameters["groups"])
    blended_error, own_error = ((each.predict_mean(NEW) - mixtures(NEW)).norm(dim=0) for each in (model, apart))
    assert "principal components" in str(model) and (blended_error < 0.9 * own_error).all()
    grown = model.condition_on_observations(NEW[:2], mixtures(NEW[:2]))
    close(grown.predict_mean(runs := torch.cat([X, NEW[:2]])), mixtures(runs), 1e-6, 1e-5)


def test_every_copy_keeps_it(model, tmp_path):
    model.save(tmp_path / "model")
    fresh = KnownBoundaryGP(X, mixtures(X), bounds=BOX)
    fresh.load_state_dict(model.state_dict())
    rebuilt = KnownBoundaryGP(X, mixtures(X), bounds=BOX, **model.hyperparameters)
    for other in (KnownBoundaryGP.load(tmp_path / "model"), fresh, rebuilt):
        close(other.predict_mean(NEW), model.predict_mean(NEW), 1e-8, 1e-8)


@pytest.mark.parametrize("outputs", [[1], [1, 0]])
def test_a_subset_predicts_as_the_whole(model, outputs, tmp_path):
    model.subset_output(outputs).save(tmp_path / "subset")
    subset = KnownBoundaryGP.load(tmp_path / "subset")
    close(subset.posterior(NEW.view(-1, 2, 6)).mean.flatten(0, 1), model.predict_mean(NEW)[:, outputs], 1e-8, 1e-8)
    values = mixtures(NEW[:1])[:, outputs]
    close(subset.condition_on_observations(NEW[:1], values).posterior(NEW[:1]).mean, values, 1e-6, 1e-5)


def test_a_run_that_lacks_an_output_is_met(model):
    values = mixtures(NEW[:1]).index_fill(1, torch.tensor([1]), torch.nan)
    close(model.condition_on_observations(NEW[:1], values).predict_mean(NEW[:1])[0, 0], values[0, 0], 1e-6)


def test_leaving_one_out_is_conditioning_on_the_others(model):
    others = KnownBoundaryGP(X[1:], mixtures(X[1:]), bounds=BOX, **model.hyperparameters)
    close([leave_one_out(model)[output].mean[0] for output in (0, 1)], others.predict_mean(X[:1])[0], 1e-5, 1e-5)
