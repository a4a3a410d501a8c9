"""Several outputs: a few that are fitted apart, and many that share their GPs."""

import copy
import math
import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.acquisition import qLogNoisyExpectedImprovement
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.acquisition.multi_objective.objective import IdentityMCMultiOutputObjective
from botorch.acquisition.objective import GenericMCObjective, ScalarizedPosteriorTransform
from botorch.fit import fit_gpytorch_mll
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import get_matheron_path_model
from gpytorch.mlls import ExactMarginalLogLikelihood
from helpers import close, coverage, error, points, unit_box
from matplotlib import pyplot
from oracle import Oracle, Wave, row, stationary

from gpytorch_kb import BoundarySamples, KnownBoundary, KnownBoundaryGP, plotting
from gpytorch_kb.acquisition import best_on_boundaries, qIntegratedVarianceReduction
from gpytorch_kb.design import integrated_variance, sequential_design, v_optimal, warped_latin_hypercube
from gpytorch_kb.diagnostics import implausibility, leave_one_out, validate

BOX, X, NEW = unit_box(2), points(14, 2), points(60, 2, 1)
FIXED = {"kernel": "rbf", "lengthscale": 0.5, "outputscale": 1.5, "trend": "constant", "bounds": BOX}
pytestmark = pytest.mark.filterwarnings("ignore:Optimization failed", "ignore:A not p.d.")


class Curve:
    def __init__(self, count):
        self.times = torch.linspace(0.2, 2, count, dtype=torch.float64)

    def __call__(self, x):
        return (2 + torch.sin(3 * x[..., 1:] + self.times)) * torch.exp(-self.times * x[..., :1] * (1 + x[..., 1:]))

    def gradients(self, x):
        return torch.func.vmap(torch.func.jacrev(self))(x)


@cache
def fitted(count):
    return KnownBoundaryGP(X, Curve(count)(X), [KnownBoundary({0: 0.0}, Curve(count))], bounds=BOX).fit()


both = pytest.mark.parametrize("count", [3, 24])


@both
def test_each_output_is_dense_conditioning_on_its_own_rows(count):
    wave, weights = Wave(2), torch.linspace(1, 2, count, dtype=torch.float64)
    edge = KnownBoundary({0: 0.0}, lambda x: wave(x)[:, None] * weights[1:], outputs=range(1, count))
    Y, dY = wave(X[:6])[:, None] * weights, (wave.gradient(X[:6])[:, None] * weights[:, None]).clone()
    Y[2, -1], dY[1:] = math.nan, math.nan
    found = KnownBoundaryGP(X[:6], Y, [edge], train_dY=dY, **FIXED).predict(NEW[:4], (1,), full_cov=True)
    for k, known, runs in ((0, [], X[:6]), (1, [edge], X[:6]), (count - 1, [edge], X[[0, 1, 3, 4, 5]])):
        rows = [*map(row, runs), row(X[0], (0,)), row(X[0], (1,))]
        oracle = Oracle(stationary("rbf", [0.5] * 2), known, wave, 1.5, "constant")
        mean, covariance = oracle.predict([row(x, (1,)) for x in NEW[:4]], rows)
        close(found.mean[:, k], weights[k] * mean, 1e-6)
        close(found.covariance[k], covariance, 1e-7)


@both
def test_predictions_are_accurate_honest_and_exact_on_the_boundary(count):
    model, truth = fitted(count), Curve(count)
    assert error(model, NEW, truth) < 0.02 and coverage(model, NEW, truth) > 0.9
    on = model.predict(at := NEW * NEW.new_tensor([0, 1]))
    close(on.mean, truth(at), 1e-9)
    assert on.stddev.max() < 1e-7 and on.mean.shape == (60, count)
    close(model.predict(X).mean, truth(X), 1e-4)
    slopes = model.predict_gradient(NEW[:5]).mean
    close(
        slopes,
        torch.autograd.functional.jacobian(lambda x: model.posterior(x).mean.sum(0), NEW[:5]).transpose(0, 1),
        1e-6,
    )
    assert f"{count} outputs" in str(model) and ("share" in str(model)) == (count > 6)


def test_a_curve_is_as_smooth_as_the_truth():
    roughness = [Y.diff(n=2).square().mean().sqrt() for Y in (fitted(24).predict(NEW).mean, Curve(24)(NEW))]
    close(roughness[0], roughness[1], 0, 0.1)


def test_outputs_in_any_units_share_and_one_that_is_unlike_them_does_not():
    units = 10.0 ** torch.linspace(-8, 8, 24, dtype=torch.float64)

    def truth(x):
        return torch.column_stack([Curve(24)(x) * units, torch.cos(5 * x[:, 0]), 0 * x[:, 0] + 7])

    model = KnownBoundaryGP(X, truth(X), bounds=BOX).fit()
    assert [group["outputs"] for group in model.hyperparameters["groups"]] == [[*range(24), 25], [24]]
    errors = (model.predict(NEW).mean - truth(NEW)).square().mean(0).sqrt()
    assert (errors[:25] < 0.1 * truth(NEW).std(0)[:25]).all() and errors[25] < 1e-8
    assert coverage(model, NEW, truth) > 0.85


@both
def test_it_is_a_multi_output_botorch_model(count):
    model, found = fitted(count), fitted(count).predict(NEW[:6], full_cov=True)
    posterior = model.posterior(NEW[:6].view(2, 3, 2), output_indices=[2, 0], observation_noise=True)
    close(posterior.mean.flatten(0, 1), found.mean[:, [2, 0]], 1e-8)
    blocks = torch.einsum("jajb->jab", posterior.distribution.covariance_matrix[0].view(2, 3, 2, 3))
    close(blocks, found.covariance[[2, 0], :3, :3], 1e-9)
    total = ScalarizedPosteriorTransform(torch.ones(count, dtype=torch.float64))
    between = model.posterior(NEW[:6, None]).distribution.covariance_matrix
    close(model.posterior(NEW[:6, None], posterior_transform=total).variance.flatten(), between.sum((1, 2)), 1e-9)
    close(between.diagonal(dim1=1, dim2=2), found.variance, 1e-9)
    close(model.subset_output([2, 1]).predict(NEW[:6]).mean, found.mean[:, [2, 1]], 1e-8)
    close(model.subset_output([1]).posterior(NEW[:6]).variance, found.variance[:, [1]], 1e-10)
    torch.manual_seed(0)
    for function in (
        qLogNoisyExpectedHypervolumeImprovement(model, [0, 0], X, objective=IdentityMCMultiOutputObjective([0, 2])),
        qLogNoisyExpectedImprovement(
            model, X, objective=GenericMCObjective(lambda Y, X: Y[..., 0]), constraints=[lambda Y: Y[..., 1] - 1]
        ),
        qIntegratedVarianceReduction(model, NEW),
    ):
        assert optimize_acqf(function, BOX, 2, 2, 8, {"maxiter": 3})[1].isfinite()
    paths = get_matheron_path_model(model, torch.Size([300])).posterior(NEW[:6]).mean
    assert ((paths.mean(0) - found.mean).abs() < 0.5 * found.stddev).all() and 0.6 < (
        paths.std(0) / found.stddev
    ).median() < 1.4
    fantasy = model.fantasize(NEW[:4].view(2, 2, 2), SobolQMCNormalSampler(torch.Size([5])))
    assert fantasy.batch_shape == (5, 2) and fantasy.train_targets.shape == (5, 2, 16, count)
    seen, before = fantasy.train_targets[..., -2:, :], found.mean[:4].view(2, 2, count)
    assert (fantasy.posterior(NEW[:4].view(2, 2, 2)).mean - seen).abs().mean() < 0.2 * (before - seen).abs().mean()
    twin = copy.deepcopy(model)
    close(
        fit_gpytorch_mll(ExactMarginalLogLikelihood(twin.likelihood, twin)).model.predict(NEW[:6]).mean,
        found.mean,
        1e-9,
    )


@both
def test_it_is_saved_and_rebuilt(count, tmp_path):
    truth, edges = Curve(count), [KnownBoundary({0: 0.0}, Curve(count))]
    grown = fitted(count).condition_on_observations(NEW[:2], truth(NEW[:2]), dY=truth.gradients(NEW[:2]))
    close(grown.predict_gradient(NEW[:2]).mean, truth.gradients(NEW[:2]), 1e-3)
    fresh = KnownBoundaryGP(X, truth(X), edges, bounds=BOX)
    fresh.load_state_dict(fitted(count).state_dict())
    grown.save(tmp_path / "model.pt")
    for model, twin in (
        (grown, KnownBoundaryGP.load(tmp_path / "model.pt", edges)),
        (grown, pickle.loads(pickle.dumps(grown))),
        (fitted(count), fresh),
        (fitted(count), KnownBoundaryGP(X, truth(X), edges, bounds=BOX, **fitted(count).hyperparameters)),
    ):
        close(twin.predict(NEW).mean, model.predict(NEW).mean, 1e-6)
        close(twin.predict(NEW).stddev, model.predict(NEW).stddev, 1e-6)
    assert error(KnownBoundaryGP.load(tmp_path / "model.pt", edges).fit(), NEW, truth) < 0.02
    with pytest.raises(ValueError, match="other values"):
        KnownBoundaryGP.load(tmp_path / "model.pt", [KnownBoundary({0: 0.0}, lambda x: truth(x).flip(1))])


@both
def test_leaving_one_out_is_dropping_that_run(count):
    Y = Curve(count)(X)
    Y[3, 1] = math.nan
    report = leave_one_out(KnownBoundaryGP(X, Y, [KnownBoundary({0: 0.0}, Curve(count))], **FIXED))
    without = KnownBoundaryGP(X[1:], Y[1:], [KnownBoundary({0: 0.0}, Curve(count))], **FIXED).predict(X[:1])
    close(report.mean[:1], without.mean, 1e-6)
    close(report.variance[:1], without.variance, 1e-8)
    assert len(report[1].mean) == 13 and math.isfinite(report.rmse) and "all" in str(report)


@both
def test_it_is_validated_designed_for_and_drawn(count, tmp_path):
    model, truth = fitted(count), Curve(count)
    report = validate(model, NEW, truth(NEW))
    close(report[2].rmse, (model.predict(NEW).mean - truth(NEW))[:, 2].square().mean().sqrt())
    assert report.coverage > 0.9 and leave_one_out(model).standardized_errors.shape == (14, count)
    assert implausibility(model, NEW, truth(NEW[:1])[0], 1e-6).argmin() == 0
    assert (integrated_variance(model, v_optimal(model, 4)) / integrated_variance(model, NEW[:4])).mean() < 0.9
    assert warped_latin_hypercube(model, 8)[:, 0].mean() > 0.5
    close(best_on_boundaries(model, output=0)[1], 3.0, 1e-8)
    axes = [plotting.plot_band(model, truth=truth, output=1), plotting.plot_curve(model, NEW[:2], truth.times, truth)]
    axes += [*plotting.plot_slice(model, truth=truth, output=1, resolution=8), *plotting.plot_validation(report)]
    assert all(ax.has_data() for ax in axes)
    pyplot.close("all")


@pytest.mark.parametrize("count", [2, 12])
@pytest.mark.parametrize("adjoint", [False, True])
def test_the_loop_starts_from_no_runs_and_keeps_partial_ones(count, adjoint, tmp_path):
    def simulator(x):
        values = Curve(count)(x).index_fill(1, torch.tensor([1] * bool(x[0, 1] > 0.8)).long(), math.nan)
        return (values, Curve(count).gradients(x)) if adjoint else tuple(values[0].tolist())

    start = KnownBoundaryGP(None, None, [KnownBoundary({0: 0.0}, Curve(count))], bounds=BOX, kernel="rbf")
    model = sequential_design(start, simulator, 10, 5, checkpoint=tmp_path / "runs.pt")
    assert model.train_targets.shape == (10, count) and model.train_targets.isnan().any()
    assert error(model, NEW, Curve(count)) < (0.01 if adjoint else 0.1)
    again = sequential_design(start, print, 10, 5, checkpoint=tmp_path / "runs.pt")
    close(again.predict(NEW).mean, model.predict(NEW).mean)


def test_names_are_kept_and_matched(tmp_path):
    inputs, outputs = pd.DataFrame(X.numpy(), columns=["a", "b"]), pd.DataFrame(Curve(3)(X).numpy(), columns=[*"uvw"])
    edge = KnownBoundary.from_frame(
        {"a": 0.0}, lambda x: {"w": 2 + np.sin(3 * x.b + 2), "u": 2 + np.sin(3 * x.b + 0.2)}, outputs=["u", "w"]
    )
    model = KnownBoundaryGP(inputs, outputs, [edge], train_Yvar={"w": 0.0, "v": 1e-4, "u": 0.0}).fit()
    on = model.predict({"b": 0.5, "a": 0.0})
    close(on.mean[0, ::2], Curve(3)(X.new_tensor([0, 0.5]))[::2])
    assert model.output_names == (*"uvw",) and on.stddev[0, 1] > 1e-3 > on.stddev[0, 0]
    close(
        model.predict(X, observation_noise=True).variance - model.predict(X).variance,
        X.new_tensor([0, 1e-4, 0]).expand(14, 3),
    )
    close(validate(model, inputs, outputs[[*"wvu"]])["w"].rmse, 0.0, 1e-4)
    model.save(tmp_path / "model.pt")
    again = KnownBoundaryGP.load(tmp_path / "model.pt", [edge])
    close(again.subset_output(["v"]).predict(NEW).mean, model.predict(NEW).mean[:, 1], 1e-8)


@both
def test_constants_and_samples_need_no_function(count, tmp_path):
    def truth(x):
        return Curve(count).times + x[:, :1] * Curve(count)(x)

    diagonal = NEW[:12, [0, 0]]
    known = [KnownBoundary({0: 0.0}, Curve(count).times), BoundarySamples(diagonal, truth(diagonal))]
    KnownBoundaryGP(X, truth(X), known, bounds=BOX).fit().save(tmp_path / "model.pt")
    at = torch.cat([diagonal, NEW * NEW.new_tensor([0, 1])])
    close(KnownBoundaryGP.load(tmp_path / "model.pt").predict(at).mean, truth(at), 1e-4)


def test_noise_in_a_curve_is_noticed():
    runs = points(60, 2)
    noisy = Curve(30)(runs) + 0.03 * torch.randn(60, 30, dtype=torch.float64, generator=torch.manual_seed(0))
    model = KnownBoundaryGP(runs, noisy, bounds=BOX).fit()
    assert (model.predict(NEW).mean - Curve(30)(NEW)).std() < 0.025 and coverage(model, NEW, Curve(30)) > 0.88
    close(model.state.new_noise().sqrt().median(), 0.03, 0.01)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: KnownBoundaryGP(X, Curve(3)(X), [KnownBoundary({0: 0.0}, Curve(2))]), "a column for each output"),
        (lambda: KnownBoundaryGP(X, Curve(3)(X), [KnownBoundary({0: 0.0}, 1.0, outputs=[3])]), "outputs have 3"),
        (lambda: KnownBoundaryGP(X, X[:, 0], [KnownBoundary({0: 0.0}, 1.0, outputs=[1])]), "has one"),
        (lambda: KnownBoundaryGP(X, X[:, 0], [KnownBoundary({0: 0.0}, [1.0, 2.0])]), "has one output"),
        (lambda: KnownBoundaryGP(X, Curve(3)(X), train_dY=X), "runs, outputs and inputs"),
        (lambda: KnownBoundaryGP(X, Curve(14)(X), train_Yvar=X[:, 0]), "one per output"),
        (lambda: KnownBoundaryGP(X, X * X.new_tensor([1, math.nan])), "missing from every run"),
        (lambda: KnownBoundaryGP(X, torch.zeros(14, 100_001)), "100,000"),
        (lambda: KnownBoundaryGP(X, Curve(501)(X), train_Yvar=0.1), "limit of 500"),
        (lambda: KnownBoundaryGP(X, Curve(9)(X)).predict(X), "fit"),
        (lambda: fitted(3).covar_module, "subset_output"),
        (lambda: plotting.plot_band(fitted(3)), "output="),
    ],
)
def test_a_refusal_names_the_remedy(build, message):
    with pytest.raises(ValueError, match=message):
        build()
