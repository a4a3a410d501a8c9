import copy
import io
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import gpytorch
import pytest
import torch
from botorch.acquisition.analytic import LogNoisyExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import ModelListGP, SingleTaskGP, SingleTaskVariationalGP
from botorch.models.transforms import Log, Normalize, Standardize, Warp
from botorch.models.transforms.input import AffineInputTransform, InputStandardize
from botorch.sampling import SobolQMCNormalSampler
from gpytorch.kernels import LinearKernel, MaternKernel, PeriodicKernel, RBFKernel, RBFKernelGrad, RQKernel, ScaleKernel
from gpytorch.means import ConstantMean, LinearMean
from gpytorch.mlls import ExactMarginalLogLikelihood, VariationalELBO
from helpers import (
    RAW_BOUNDARIES,
    RAW_BOUNDS,
    PlainGP,
    Recorder,
    adam,
    close,
    on_raw_boundaries,
    pair,
    points,
    raw_simulator,
    rbf,
    single_task,
)
from oracle import Wave

from gpytorch_kb import (
    BoundaryAdjustedKernel,
    BoundaryEvidence,
    KnownBoundary,
    KnownBoundaryGP,
    KnownBoundaryMean,
    NoiseFreeLikelihood,
    ProductMaternKernel,
    Units,
)

X, ON = points(12, RAW_BOUNDS), on_raw_boundaries()
Y = raw_simulator(X)


def moments(model, at=ON):
    normal = model.posterior(at).distribution if hasattr(model, "posterior") else model.eval()(at)
    return normal.mean, normal.lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1)


def assert_exact(model, variance=1e-20):
    mean, found = moments(model)
    close(mean, raw_simulator(ON).expand_as(mean), 1e-10)
    assert found.abs().max() <= variance


def fitted(model):
    return fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model)).model


def trained_plain():
    model = PlainGP(X, Y, *pair(RAW_BOUNDARIES, rbf([1.5, 15.0], 9.0)))
    first, last = adam(model)
    assert last < first
    return model


MODELS = {
    "plain": trained_plain,
    "standardize": lambda: fitted(single_task(input_transform=None)),
    "normalize": lambda: fitted(single_task()),
    "learnt bounds": lambda: fitted(single_task(input_transform=Normalize(2))),
    "one column": lambda: single_task(input_transform=Normalize(2, indices=[1], bounds=RAW_BOUNDS)),
    "input standardize": lambda: fitted(single_task(input_transform=InputStandardize(2))),
    "reversed": lambda: single_task(
        input_transform=AffineInputTransform(2, RAW_BOUNDS[1] / 50, RAW_BOUNDS[0], reverse=True)
    ),
    "noise free": lambda: fitted(single_task(likelihood=NoiseFreeLikelihood(Y))),
    "ours": lambda: KnownBoundaryGP(X, Y, RAW_BOUNDARIES).fit(),
}


@pytest.mark.parametrize("name", MODELS)
def test_exact_through_a_models_whole_life(name):
    model, new = MODELS[name](), points(2, RAW_BOUNDS, 4)
    assert_exact(model)
    inside = moments(model, new)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_exact(twin)
        close(moments(twin, new)[0], inside[0], 1e-7)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    for options in [{}] if name == "plain" else [{}, {"keep_transforms": False}, {"assign": True}]:
        file.seek(0)
        twin = KnownBoundaryGP(X, Y, RAW_BOUNDARIES) if name == "ours" else copy.deepcopy(model)
        twin.load_state_dict(torch.load(file), **options)
        assert_exact(twin)
        close(moments(twin, new)[0], inside[0], 1e-7)
    if name == "plain":
        assert_exact(model.get_fantasy_model(new, raw_simulator(new)))
    else:
        assert_exact(model.condition_on_observations(new, raw_simulator(new)[:, None]))
        assert_exact(model.fantasize(new.expand(3, 2, 2), SobolQMCNormalSampler(torch.Size([4]))))
    assert_exact(model)


def test_transforms_give_the_same_process_as_raw_units():
    transformed, new = single_task(train_Yvar=torch.full((12, 1), 0.01, dtype=torch.float64)), points(5, RAW_BOUNDS, 1)
    raw = PlainGP(X, Y, *pair(RAW_BOUNDARIES, rbf(0.35 * (RAW_BOUNDS[1] - RAW_BOUNDS[0]), Y.var().item())), noise=0.01)
    raw.mean_module.base_mean.constant = Y.mean()
    for actual, expected in zip(moments(transformed, new), moments(raw, new), strict=True):
        close(actual, expected, 1e-8)


def test_units_stated_by_hand():
    units = Units(RAW_BOUNDS[0], RAW_BOUNDS[1] - RAW_BOUNDS[0], 20.0, 4.0)
    model = PlainGP((X - units.x_offset) / units.x_scale, (Y - 20) / 4, *pair(RAW_BOUNDARIES, units=units))
    close(20 + 4 * moments(model, (ON - units.x_offset) / units.x_scale)[0], raw_simulator(ON))


def test_a_slope_boundary_follows_the_chain_rule():
    wave = Wave(2)
    mean, covar = pair([wave.boundary({0: 2.0}, (0,)), wave.boundary({1: 10.0})])
    model = SingleTaskGP(X, wave(X)[:, None], mean_module=mean, covar_module=covar, input_transform=Normalize(2))
    at = ON[:4].clone().requires_grad_()
    close(torch.autograd.grad(model.posterior(at).mean.sum(), at)[0][:, 0], wave(ON[:4], (0,)), 1e-9)


def test_variational_models():
    mean, covar = pair(RAW_BOUNDARIES, rbf([0.35, 0.35]))
    with warnings.catch_warnings(action="ignore"):  # BoTorch's advice against transforms with minibatches.
        transforms = {"input_transform": Normalize(2, bounds=RAW_BOUNDS), "outcome_transform": Standardize(1)}
        model = SingleTaskVariationalGP(
            X, Y[:, None], mean_module=mean, covar_module=covar, inducing_points=6, **transforms
        )
    first, last = adam(
        model, mll=VariationalELBO(model.likelihood, model.model, 12), data=(X, model.model.train_targets)
    )
    assert last < first
    for twin in (model, copy.deepcopy(model.train()), pickle.loads(pickle.dumps(model))):
        assert_exact(twin, variance=1e-4)


def test_batch_shapes():
    batch = torch.Size([3])
    covar = BoundaryAdjustedKernel(
        ScaleKernel(RBFKernel(ard_num_dims=2, batch_shape=batch), batch_shape=batch), RAW_BOUNDARIES
    )
    inputs = torch.stack([points(10, RAW_BOUNDS, seed) for seed in range(3)])
    modules = {"mean_module": KnownBoundaryMean(None, covar), "covar_module": covar}
    model = fitted(
        SingleTaskGP(
            inputs, raw_simulator(inputs)[..., None], input_transform=Normalize(2, batch_shape=batch), **modules
        )
    )
    assert_exact(model)
    unit = points(4, 2)
    close(covar(unit)[1].to_dense(), covar(unit).to_dense()[1])


@pytest.mark.parametrize("where", ["base", "wrapper"])
def test_active_dims_count_columns_in_the_full_input(where):
    wave, inputs, active = Wave(4), points(10, 4), {"active_dims": (3, 1)}
    base = ScaleKernel(RBFKernel(ard_num_dims=2, **(active if where == "base" else {})))
    boundary = wave.boundary({3: 0.2})
    mean, covar = pair([boundary], base, **(active if where == "wrapper" else {}))
    base.base_kernel.lengthscale = torch.tensor([0.3, 0.9], dtype=torch.float64)
    close(
        covar(inputs).to_dense(),
        pair([wave.boundary({0: 0.2})], rbf([0.3, 0.9], base.outputscale.item()))[1](inputs[:, [3, 1]]).to_dense(),
    )
    found = moments(PlainGP(inputs, wave(inputs), mean, covar), boundary.project(inputs))
    close(found[0], wave(boundary.project(inputs)))
    close(found[1], 0.0, 1e-25)


@pytest.mark.parametrize(
    "base",
    [
        lambda: ProductMaternKernel(0.5, 2),
        lambda: PeriodicKernel(active_dims=[0]) * ScaleKernel(MaternKernel(1.5, active_dims=[1])),
        lambda: ScaleKernel(RQKernel(active_dims=[0]) * PeriodicKernel(active_dims=[1])),
        lambda: RBFKernel(active_dims=[0]) * RQKernel(active_dims=[0]) * LinearKernel(active_dims=[1]),
    ],
)
@pytest.mark.parametrize("planes", [[{0: 0.1}, {1: 0.5}], [{0: 0.1, 1: 0.5}, {0: 0.4}]])
def test_any_product_of_one_column_kernels(base, planes):
    wave, x, base = Wave(2), points(1, 2), base().double()
    mean, covar = pair([wave.boundary(fixed) for fixed in planes], base, LinearMean(2))
    grid = torch.cartesian_prod(*(torch.tensor(v, dtype=torch.float64) for v in ([x[0, 0], 0.1, 0.4], [x[0, 1], 0.5])))
    known = grid[torch.stack([(b.project(grid) == grid).all(1) for b in covar.boundaries]).any(0)]
    weights = base(x, known).to_dense() @ torch.linalg.pinv(base(known).to_dense(), rtol=1e-12)
    close(covar(x).to_dense(), base(x).to_dense() - weights @ base(known, x).to_dense(), 1e-7)
    if "Linear" not in repr(base.kernels[-1] if hasattr(base, "kernels") else ""):  # Else the grid is degenerate.
        close(mean(x), mean.base_mean(x) + weights @ (wave(known) - mean.base_mean(known)), 1e-6)
    close(mean(known), wave(known))


def test_a_pair_reused_in_a_second_model_leaves_the_first_whole():
    mean, covar = pair(RAW_BOUNDARIES)
    first = single_task(12, mean_module=mean, covar_module=covar)
    second = single_task(5, mean_module=mean, covar_module=covar, input_transform=Normalize(2))
    assert second.mean_module.kernel is second.covar_module is not covar
    assert second.covar_module.base_kernel.raw_outputscale is covar.base_kernel.raw_outputscale
    for model in (first, second, *ModelListGP(first, second).models):
        assert_exact(model)
    second.outcome_transform = None  # This fires the hook; BoTorch then needs the attribute gone.
    del second.outcome_transform
    second.set_train_data(targets=raw_simulator(points(5, RAW_BOUNDS)), strict=False)
    assert_exact(second)


def test_priors_count_once_and_the_state_has_no_extra_keys():
    base = RBFKernel(lengthscale_prior=gpytorch.priors.GammaPrior(2, 2))
    model = PlainGP(X, Y, *pair(RAW_BOUNDARIES, base))
    assert len(list(model.named_priors())) == 1
    assert [key for key in model.state_dict() if key.startswith("mean_module")] == [
        "mean_module.base_mean.raw_constant"
    ]


def test_hosts_that_copy_the_mean_apart_from_the_kernel():
    model = single_task(likelihood=NoiseFreeLikelihood(Y), input_transform=None)
    with warnings.catch_warnings(action="ignore"):  # BoTorch rounds the fantasy model's noise.
        fantasy = LogNoisyExpectedImprovement(model, X, num_fantasies=2).model
    assert fantasy.mean_module.kernel is fantasy.covar_module
    assert_exact(fantasy)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: single_task(outcome_transform=Log()), "cannot be carried through this Log"),
        (lambda: single_task(input_transform=Warp(2, [0, 1])), "cannot be carried through this Warp"),
        (lambda: single_task(input_transform=Normalize(2, transform_on_eval=False)), "applied always"),
        (lambda: single_task(mean_module=ConstantMean()).posterior(ON), "lacks the matching KnownBoundaryMean"),
        (lambda: single_task(covar_module=RBFKernel()).posterior(ON), "lacks the matching BoundaryAdjustedKernel"),
        (lambda: single_task(covar_module=pair(RAW_BOUNDARIES)[1]).posterior(ON), "half a pair"),
        (lambda: SingleTaskGP(X, X, covar_module=pair(RAW_BOUNDARIES)[1]), "ModelListGP"),
        (lambda: pair(RAW_BOUNDARIES, MaternKernel(ard_num_dims=2)), "ProductMaternKernel"),
        (lambda: pair(RAW_BOUNDARIES, ScaleKernel(MaternKernel()))[1](X).to_dense(), "ProductMaternKernel"),
        (lambda: pair(RAW_BOUNDARIES, RBFKernel() + RBFKernel())[0](X), "product"),
        (lambda: pair(RAW_BOUNDARIES, RBFKernel() * RBFKernel())[0](X), "overlap"),
        (lambda: pair(RAW_BOUNDARIES, RBFKernelGrad()), "several outputs"),
        (lambda: pair([KnownBoundary({0: 0.0}, 1.0)], LinearKernel())[0](X[:, :1]), "independent values"),
        (lambda: pair(RAW_BOUNDARIES, RBFKernel(active_dims=[0])), "fixes column 1"),
        (lambda: pair([KnownBoundary({4: 0.0}, 0.0)]), "column 4, but the inputs have 2"),
        (
            lambda: single_task(covar_module=ScaleKernel(pair(RAW_BOUNDARIES)[1], active_dims=[1, 0])),
            "active_dims of its own",
        ),
        (lambda: pair(RAW_BOUNDARIES)[1].forward(X, X, last_dim_is_batch=True), "last_dim_is_batch"),
        (lambda: KnownBoundaryMean(ConstantMean(), RBFKernel()), "holds one BoundaryAdjustedKernel"),
        (lambda: pair([KnownBoundary({0: 2.0}, 0.0), KnownBoundary({1: 10.0}, 1.0)])[0](X), "disagree where they meet"),
    ],
)
def test_what_cannot_be_honoured_is_refused(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_a_run_that_contradicts_its_boundary_gets_a_warning():
    inputs = torch.cat([X, ON[:1] + 1e-5])
    model = PlainGP(
        inputs, raw_simulator(inputs) + (torch.arange(13) == 12), *pair(RAW_BOUNDARIES, rbf([1.5, 15], 9.0))
    )
    with pytest.warns(UserWarning, match="Run 12 is on or beside a boundary"):
        moments(model)


def test_float32():
    boundary = KnownBoundary({0: 0.1}, lambda x: x[:, 1].sin())
    inputs = points(8, 2).float()
    model = PlainGP(inputs, inputs[:, 1].sin(), *pair([boundary])).float()
    mean, variance = moments(model, boundary.project(inputs))
    assert mean.dtype == torch.float32
    close(mean, inputs[:, 1].sin(), 1e-6)
    close(variance, 0.0, 1e-25)


def test_the_function_sees_each_row_once():
    recorder = Recorder(raw_simulator)
    mean, covar = pair([KnownBoundary({0: 2.0}, recorder)])
    model = fitted(single_task(mean_module=mean, covar_module=covar))
    assert [len(call) for call in recorder.calls] == [12]
    model.posterior(points(50, RAW_BOUNDS, 3)[:, None]).mean.sum()
    assert [len(call) for call in recorder.calls] == [12, 50]


def test_many_marginal_variances_form_no_joint_covariance(monkeypatch):
    model, many = single_task(), points(5000, RAW_BOUNDS, 2)
    joint = model.posterior(many[:300]).distribution.covariance_matrix
    monkeypatch.setattr("gpytorch_kb.hosts.deferred.require_room", lambda *_: pytest.fail("It was formed."))
    close(model.posterior(many).variance[:300, 0], joint.diagonal())


def test_above_800_rows_in_a_process_that_never_imports_botorch_itself():
    script = """
import gpytorch, torch, gpytorch_kb
from helpers import PlainGP, close, pair, points, rbf
from oracle import Wave
wave, X, new = Wave(4), points(900, 4), points(20, 4, 1)
mean, covar = pair([wave.boundary({0: 0.0})], rbf([0.8] * 4))
found = PlainGP(X, wave(X), mean, covar, noise=1e-6).eval()(new)
noisy = covar(X).to_dense() + 1e-6 * torch.eye(900, dtype=torch.float64)
weights = torch.linalg.solve(noisy, covar(X, new).to_dense()).T
close(found.mean, mean(new) + weights @ (wave(X) - mean(X)), 1e-7)
close(found.variance, (covar(new).to_dense() - weights @ covar(X, new).to_dense()).diagonal(), 1e-10)
"""
    tests = Path(__file__).parents[1]
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path[:0] = {[str(tests), str(tests.parent)]}\n{script}"], check=True
    )


def test_the_nugget_survives_conditioning():
    model, new = single_task(likelihood=NoiseFreeLikelihood(Y, 1e-10)), points(2, RAW_BOUNDS, 4)
    model.posterior(ON)
    twice = model.condition_on_observations(new, raw_simulator(new)[:, None]).fantasize(
        ON[:1] + 0.3, SobolQMCNormalSampler(torch.Size([2]))
    )
    close(twice.likelihood.noise, 1e-10, 0, 1e-12)
    close(moments(twice, new)[0], raw_simulator(new).expand(2, 2), 1e-6)


def test_boundary_evidence_is_a_dense_restricted_likelihood_and_trains_the_lengthscale():
    model = single_task(4, likelihood=NoiseFreeLikelihood(Y[:4]))
    evidence = BoundaryEvidence(model.covar_module, RAW_BOUNDS)

    def dense(length):
        total, model.covar_module.lengthscale = 0, torch.full((2,), length, dtype=torch.float64)
        for at in evidence.samples.points:
            unit, values = (at - RAW_BOUNDS[0]) / (RAW_BOUNDS[1] - RAW_BOUNDS[0]), raw_simulator(at)
            correlation = torch.exp(-0.5 * (torch.cdist(unit, unit) / length) ** 2) + 1.01e-10 * torch.eye(
                8, dtype=torch.float64
            )
            inverse = correlation.inverse()
            residual = values - inverse.sum(0) @ values / inverse.sum()
            total -= 0.5 * (7 * (residual @ inverse @ residual).log() + correlation.logdet() + inverse.sum().log())
        return 0.35 * total, evidence()

    (short, found_short), (long, found_long) = dense(0.05), dense(0.15)
    close(found_long - found_short, long - short, 1e-5)
    adam(model, steps=40, extra=lambda: evidence() / 4)
    assert evidence() > found_long + 1
