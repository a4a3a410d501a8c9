import copy
import pickle

import torch
from helpers import Recorder, close, coverage, error, points, unit_box

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.members.formula import FormulaInput

PARTS = {"formula": {"sharpness": 0.5, "per_unit": 3.0}}


def formula(x):
    return torch.sin(7 * x[:, 1] * x[:, 2]) + torch.cos(9 * x[:, 3])


def through_the_formula(x):
    return formula(x) + x[:, 0] * torch.cos(1.5 * formula(x))


def fixed_model(function, X):
    fixed = {"kernel": "rbf", "lengthscale": 0.8, "outputscale": 1.0, "trend": 0.0, "parts": PARTS}
    return KnownBoundaryGP(X, through_the_formula(X), [KnownBoundary({0: 0.0}, function)], bounds=unit_box(4), **fixed)


def test_it_is_dense_conditioning_with_one_more_input():
    X, new = points(9, 4), points(5, 4, 1)
    on_face = torch.cat([X, new]).index_fill(1, torch.tensor([0]), 0.0)
    seen = torch.cat([X, on_face])

    def kernel(first, second):
        first, second = (torch.column_stack([x / 0.8, 1.5 * formula(x)]) for x in (first, second))
        return (-0.5 * torch.cdist(first, second).square()).exp()

    weights = torch.linalg.solve(kernel(seen, seen), kernel(seen, new))
    found = fixed_model(formula, X).predict(new)
    close(found.mean, through_the_formula(seen) @ weights, 1e-8)
    close(found.variance, 1 - (kernel(seen, new) * weights).sum(0), 1e-8)


def test_it_costs_no_further_call():
    model = fixed_model(recorder := Recorder(formula), points(9, 4))
    model.predict(points(2, 4, 1))
    recorder.calls.clear()
    model.predict(points(5, 4, 2))
    assert [len(rows) for rows in recorder.calls] == [5]


def test_a_function_of_the_formula_is_learnt_from_few_runs(monkeypatch):
    X, new, face = points(30, 4), points(200, 4, 1), KnownBoundary({0: 0.0}, formula)
    model = KnownBoundaryGP(X, through_the_formula(X), [face], bounds=unit_box(4)).fit()
    monkeypatch.setattr(FormulaInput, "start", lambda problem, member: None)
    without = KnownBoundaryGP(X, through_the_formula(X), [face], bounds=unit_box(4)).fit()
    assert "formula as an input" in str(model) and coverage(model, new, through_the_formula) > 0.85
    assert error(model, new, through_the_formula) < error(without, new, through_the_formula) / 10
    for kernel in (copy.deepcopy(model.covar_module), pickle.loads(pickle.dumps(model.covar_module))):
        close(kernel(new[:3]).to_dense(), model.covar_module(new[:3]).to_dense())
