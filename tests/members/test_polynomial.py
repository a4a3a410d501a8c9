import numpy as np
import pytest
import torch
from helpers import close, coverage, error, points, unit_box
from scipy.special import eval_legendre

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.members.sparse_terms import ranked_terms, select
from gpytorch_kb.processes.trend import legendre_products


def basis_at(X, count):
    return legendre_products(X, (), unit_box(X.shape[1]), torch.from_numpy(ranked_terms(X.shape[1], count))).numpy()


def test_the_basis_is_scipys():
    X, terms = points(7, 3), ranked_terms(3, 60)
    close(basis_at(X, 60), (eval_legendre(terms, 2 * X.numpy()[:, None] - 1) * np.sqrt(2 * terms + 1)).prod(-1))
    assert len(np.unique(terms, axis=0)) == 60 and not terms[0].any()


@pytest.mark.parametrize("seed", range(8))
def test_a_few_terms_among_hundreds_are_found(seed):
    random, basis = np.random.default_rng(seed), basis_at(points(80, 8, seed), 800)
    ranks = 1 + random.choice(150, 8, replace=False)
    values = basis[:, ranks] @ random.choice([-1.0, 1.0], 8)
    found = select(basis, values / values.std(), 48)
    assert {*found.ranks} >= {0, *ranks} and len(found.ranks) <= 10 and found.error < 1e-18


def test_choosing_among_hundreds_does_not_seem_to_explain_noise():
    basis, noises = basis_at(points(60, 6), 600), np.random.default_rng(0).normal(size=(30, 60))
    errors = [select(basis, noise / noise.std(), 36).error for noise in noises]
    assert np.median(errors) > 0.97 and min(errors) > 0.7


def neighbours(x):
    return ((2 * x[:, 1:] - 1) * (2 * x[:, :-1] - 1)).sum(1) + x[:, 3] ** 3


@pytest.mark.parametrize("faces", [0, 1])
def test_a_sparse_polynomial_is_solved_and_saved(faces, tmp_path):
    X, new, known = points(70, 10), points(100, 10, 1), [KnownBoundary({0: 0.0}, neighbours)] * faces
    model = KnownBoundaryGP(X, neighbours(X), known, bounds=unit_box(10)).fit()
    assert "polynomial trend" in str(model) and error(model, new, neighbours) < 1e-8
    close(
        model.predict_gradient(new).mean, torch.func.vmap(torch.func.grad(lambda x: neighbours(x[None])[0]))(new), 1e-6
    )
    model.save(tmp_path / "model")
    close(KnownBoundaryGP.load(tmp_path / "model", known).predict_mean(new), neighbours(new), 1e-7)


def test_a_gp_takes_what_the_polynomial_leaves():
    def rippled(x):
        return neighbours(x) + 0.02 * torch.sin(9 * x[:, 5])

    model = KnownBoundaryGP(X := points(70, 10), rippled(X), bounds=unit_box(10)).fit()
    assert error(model, new := points(200, 10, 1), rippled) < 0.01 and coverage(model, new, rippled) > 0.85
