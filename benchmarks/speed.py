"""Speed and memory, as ratios to a peer in the same run. Run: python benchmarks/speed.py [section ...]"""

import sys
import warnings
from functools import partial

import gpytorch
import numpy as np
import torch
from botorch.acquisition import LogExpectedImprovement, qNegIntegratedPosteriorVariance
from botorch.cross_validation import loo_cv
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.sampling.pathwise import draw_matheron_paths
from scipy.stats import gmean, norm
from timing import duration, header, megabytes, row, seconds, seconds_and_megabytes
from workloads import (
    Workload,
    other_simulator,
    points,
    posterior_step,
    simulator,
    stock_means,
    stock_predict,
    training_step,
)

from gpytorch_kb import BoundarySamples, KnownBoundary, KnownBoundaryGP
from gpytorch_kb.acquisition import qIntegratedVarianceReduction
from gpytorch_kb.analysis import Calibration, Exceedance, propagate
from gpytorch_kb.design import integrated_variance, propose, v_optimal
from gpytorch_kb.diagnostics import leave_one_out


def versus(ours, peer):
    return f"{peer / ours:.{2 if peer < 10 * ours else 0}f}x ({duration(ours)})"


def _loop_jobs(work, fit):
    """The times of a fit, a LogEI step, three searches for its maximum, and 10,000 predictions and means."""
    model = fit()
    many = points(10_000, work.dim, 1)
    improvement = LogExpectedImprovement(model, work.Y.max())

    def step():
        at = many[:10, None].clone().requires_grad_()
        torch.autograd.grad(improvement(at).sum(), at)

    def searches():
        for seed in range(3):
            torch.manual_seed(seed)
            optimize_acqf(improvement, work.bounds, 1, 10, 512)

    if isinstance(model, SingleTaskGP):
        predictions = partial(stock_predict, model, many, 512), partial(stock_means, model, many, 512)
    else:
        predictions = partial(model.predict, many), partial(model.predict_mean, many)
    return np.array([seconds(job, 0.6) for job in (fit, step, searches, *predictions)])


def _loop(title, sizes, **workload):
    jobs = ("fit", "LogEI step", "optimize_acqf", "predict", "predict_mean")
    found = {}
    kinds = {"Defaults": {}, "`average=False`": {"average": False}, '`kernel="rbf"`': {"kernel": "rbf"}}
    header(f"{title}: how many times faster than SingleTaskGP", "Model", "Runs, inputs", *jobs)
    for runs, dim in sizes:
        work = Workload(runs, dim, "one", **workload)
        stock = _loop_jobs(work, work.fit_stock)
        for label, options in kinds.items():
            model = partial(KnownBoundaryGP, work.X, work.Y, work.boundaries, bounds=work.bounds, **options)
            found.setdefault(label, {})[f"{runs}, {dim}"] = stock / _loop_jobs(work, lambda model=model: model().fit())
    for label, each in found.items():
        for size, ratios in each.items():
            row(label, size, *(f"{ratio:.2f}" for ratio in ratios))
    for label, each in found.items():
        print(f"\n{label}, without predict_mean: {summary([ratios[:-1] for ratios in each.values()])}")


def loop():
    _loop("The loop, with one boundary", ((25, 3), (70, 6), (200, 10), (450, 7)))


def held_out_loop():
    _loop("The loop, on another simulator", ((32, 4), (100, 5), (200, 8), (350, 12)), simulator=other_simulator)


def summary(ratios):
    return f"geometric mean {gmean(ratios, None):.2f}, median {np.median(ratios):.2f}, worst {np.min(ratios):.2f}"


def linear_algebra():
    work = Workload(2000)
    many = points(10_000, 6, 1)
    model = KnownBoundaryGP(work.X, work.Y, work.boundaries, lengthscale=0.5, outputscale=1.0)
    covariance = torch.exp(-torch.cdist(work.X, work.X))
    cross = torch.rand(2000, 10_000, dtype=torch.float64)
    root = torch.linalg.cholesky(covariance)
    header("Our time over the bare linear algebra's, at 2,000 runs", "Job", "Bare", "Ratio")
    model.predict(many[:9])
    bare = seconds(lambda: torch.linalg.solve_triangular(root, cross, upper=False), 2)
    row("`predict`", "triangular solve", f"{seconds(lambda: model.predict(many), 2) / bare:.2f}")
    bare = seconds(lambda: torch.cholesky_inverse(torch.linalg.cholesky(covariance)), 2)
    step = training_step(KnownBoundaryGP(work.X, work.Y, work.boundaries))
    row("likelihood and gradient", "factorisation and inverse", f"{seconds(step, 2) / bare:.2f}")


def _interfaces(work, model):
    many = points(2048, work.dim, 1)
    new = points(2, work.dim, 2)
    stock = isinstance(model, SingleTaskGP)
    improvement = LogExpectedImprovement(model, work.Y.max())
    criterion = (qNegIntegratedPosteriorVariance if stock else qIntegratedVarianceReduction)(model, many[:256])
    gradient = posterior_step(model, many[:64, None]) if stock else lambda: model.predict_gradient(many[:64])
    return [
        (lambda: stock_predict(model, many, 512)) if stock else lambda: model.predict(many),
        gradient,
        posterior_step(model, many[:32, None]),
        lambda: optimize_acqf(improvement, work.bounds, 1, 4, 64, {"maxiter": 10}, retry_on_optimization_warning=False),
        lambda: model.condition_on_observations(new, simulator(new)[:, None]).posterior(many[:1]).variance,
        lambda: draw_matheron_paths(model, torch.Size([16]))(many[:256]),
        lambda: criterion(many[:8].view(4, 2, -1)),
        (lambda: loo_cv(model)) if stock else lambda: leave_one_out(model),
    ]


SWEEP = [
    (20, 2, "none"),
    (20, 2, "one", "matern52"),
    (100, 4, "parallel"),
    (100, 4, "overlapping", "matern52"),
    (200, 10, "several"),
    (200, 10, "two", "rbf", False, True),
    (40, 5, "two", "rbf", True),
    (190, 38, "two", "matern52"),
    (1000, 8, "one", "matern52"),
    (5000, 6, "one"),
]


def sweep():
    jobs = [
        "predict",
        "gradient",
        "posterior",
        "optimize_acqf",
        "condition",
        "paths",
        "variance criterion",
        "leave one out",
    ]
    header(
        "Every interface: how many times faster than SingleTaskGP",
        "Case",
        "fit",
        *jobs,
        "bare step",
        "Peak MB, ours / stock",
    )
    every = []
    for case in SWEEP:
        work = Workload(*case)
        name = f"{case[0]} runs, {work.dim} inputs, {case[2]}, {work.kernel}"
        name += ", gradients" * (work.dY is not None) + ", NumPy" * (len(case) > 5)
        large = len(work.X) > 500  # The stock fit would take minutes, so its model is timed unfitted.
        fits = [seconds(lambda w=work: w.__dict__.update(ours=w.fit()), 0.3)]
        fits.append(
            seconds(
                lambda w=work, large=large: w.__dict__.update(stock=w.single_task() if large else w.fit_stock()), 0.3
            )
        )
        times = []
        peaks = []
        for model, bare in ((work.ours, work.bare()), (work.stock, work.plain())):
            model.posterior(work.X[:1] / 2)
            calls = [*_interfaces(work, model), training_step(bare)]
            times.append([seconds(call, 0.15) for call in calls])
            peaks.append(max(megabytes(call) for call in calls[:3]))
        every += [*np.divide(times[1], times[0]), *[fits[1] / fits[0]] * (not large)]
        ratios = [
            f"{theirs / ours:.2g}" if theirs < 10 * ours else f"{theirs / ours:.0f}"
            for ours, theirs in zip(*times, strict=True)
        ]
        row(
            name,
            duration(fits[0]) if large else f"{fits[1] / fits[0]:.1f}",
            *ratios,
            f"{peaks[0]:.0f} / {peaks[1]:.0f}",
        )
    print(f"\n{summary(every)}")


class StockGradientGP(gpytorch.models.ExactGP):
    def __init__(self, work):
        likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(work.dim + 1)
        super().__init__(work.X, torch.cat([work.Y[:, None], work.dY], 1), likelihood)
        self.mean = gpytorch.means.ConstantMeanGrad()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernelGrad(ard_num_dims=work.dim))

    def forward(self, x):
        return gpytorch.distributions.MultitaskMultivariateNormal(self.mean(x), self.kernel(x))


def derivatives():
    work = Workload(100, 8, "none", gradients=True)
    many = points(2000, 8, 1)
    stock = StockGradientGP(work).double()
    header("100 gradient runs in 8 inputs, against RBFKernelGrad", "Job", "Times faster (our time)", "Extra MB")
    step = training_step(KnownBoundaryGP(work.X, work.Y, train_dY=work.dY))
    row("likelihood and gradient", versus(seconds(step, 2), seconds(training_step(stock), 2)), f"{megabytes(step):.0f}")
    work.ours.predict(many[:9])
    ours = seconds(lambda: work.ours.predict(many)), megabytes(lambda: work.ours.predict(many))
    with torch.no_grad(), gpytorch.settings.fast_pred_var():
        stock.eval()(many[:9])
        for label, block in (("in one call", 2000), ("in blocks of 50", 50)):
            peer = seconds(lambda block=block: [stock(part).variance for part in many.split(block)])
            row(f"2,000 variances, the peer {label}", versus(ours[0], peer), f"{ours[1]:.0f}")


def design():
    header("Design, against qNegIntegratedPosteriorVariance on a SingleTaskGP with our modules", "Job", "Result")
    model = Workload(60).bare()
    region = points(1024, 6, 1)
    for shape in ((1, 1), (32, 1), (32, 4)):
        at = points(shape[0] * shape[1], 6, 2).view(*shape, 6).requires_grad_()
        functions = (kind(model, region) for kind in (qIntegratedVarianceReduction, qNegIntegratedPosteriorVariance))
        times = [seconds(lambda f=f, at=at: torch.autograd.grad(f(at).sum(), at)) for f in functions]
        ours = qIntegratedVarianceReduction(Workload(60).ours, region)
        own = seconds(lambda f=ours, at=at: torch.autograd.grad(f(at).sum(), at))
        row(
            f"value and gradient, {shape[0]} x {shape[1]} batch",
            f"{versus(*times)}; on a KnownBoundaryGP {versus(own, times[1])}",
        )
    stock = Workload(60).stock
    at = points(32, 6, 2)[:, None].requires_grad_()
    functions = qIntegratedVarianceReduction(Workload(60).ours, region), qNegIntegratedPosteriorVariance(stock, region)
    times = [seconds(lambda f=f: torch.autograd.grad(f(at).sum(), at)) for f in functions]
    row("32 x 1, on a KnownBoundaryGP against a stock SingleTaskGP", versus(*times))
    averaged = qIntegratedVarianceReduction(Workload(60).fit("auto"), region)
    own = seconds(lambda: torch.autograd.grad(averaged(at).sum(), at))
    row("The same, at the defaults", versus(own, times[1]))
    work = Workload(20, 8)
    designs = {}
    model = work.bare()
    function = qNegIntegratedPosteriorVariance(work.bare(), points(1024, 8, 1))
    ours = seconds(lambda: designs.update(ours=v_optimal(model, 10)))
    options = {"batch_limit": 4, "init_batch_limit": 16}
    peer = seconds(lambda: designs.update(peer=optimize_acqf(function, work.bounds, 10, 4, 64, options)[0]))
    variances = {name: integrated_variance(model, X, mc_points=points(20_000, 8, 9)) for name, X in designs.items()}
    row(
        "10 points in 8 inputs",
        f"{versus(ours, peer)}; variance on fresh points {variances['ours'] / variances['peer']:.3f} of the peer's",
    )
    wide = Workload(1, 38)
    empty = KnownBoundaryGP(None, None, wide.boundaries, bounds=wide.bounds)
    peak = []
    taken = seconds(lambda: peak.append(megabytes(lambda: v_optimal(empty, 200))))
    row("200 points in 38 inputs", f"{duration(taken)}, {max(peak):.0f} MB")


def _built(runs=60, outputs=1, samples=0, slanted=False, **options):
    """A job that builds and fits a model in 4 inputs, and makes 1,000 predictions."""
    X = points(runs, 4)
    shifts = torch.linspace(0, 0.3, outputs, dtype=torch.float64)[:, None]
    new = points(1000, 4, 1)

    def truth(x):
        return simulator(x[:, None] + shifts).squeeze(1)

    known = KnownBoundary({0: 0.0}, truth, **options)
    where = points(max(samples, 1), 4, 2)[:, [0, 0, 2, 3]]
    if samples:
        known = BoundarySamples(where, truth(where)) if slanted else known.sampled([[0] * 4, [1] * 4], samples)
    return lambda: KnownBoundaryGP(X, truth(X), [known]).fit().predict(new)


def features():
    header("A default fit and 1,000 predictions, over those with one exact boundary", "With", "Time", "MB")
    plain = seconds(_built(), 2)
    for label, options in {
        "One exact boundary, 60 runs in 4 inputs": {},
        "600 runs": {"runs": 600},
        "A stated error": {"error": 0.01},
        "An inferred error": {"error": "infer"},
        **{f"{count:,} samples of a face": {"samples": count} for count in (100, 1000)},
        **{f"{count:,} samples of a slanted plane": {"samples": count, "slanted": True} for count in (100, 1000)},
        **{f"{count:,} outputs": {"outputs": count} for count in (3, 100, 1000)},
    }.items():
        taken, peak = seconds_and_megabytes(_built(**options))
        row(label, f"{taken / plain:.1f}x ({duration(taken)})", f"{peak:.0f}")


def _question_jobs(runs=40, dim=4, outputs=20, controls=1):
    """A posterior, its next batch, a small probability, and the outputs' moments, from a model that is fitted."""
    shifts = torch.linspace(0, 0.3, outputs, dtype=torch.float64)[:, None]

    def truth(x):
        return simulator(x[:, None] + shifts).squeeze(1)

    X = points(runs, dim)
    model = KnownBoundaryGP(X, truth(X), bounds=[[0] * dim, [1] * dim]).fit()
    where = torch.full((controls, dim), 0.4, dtype=torch.float64)
    where[:, -1] = points(controls, 1, 3)[:, 0]
    question = Calibration(truth(where), (0.02 * truth(X).std()) ** 2, at={dim - 1: where[:, -1]})
    inputs = [norm(0.5, 0.1)] * dim
    typical = 0.5 + 0.1 * torch.special.ndtri(points(10**5, dim, 4))
    risk = Exceedance(simulator(typical).quantile(1 - 1e-4), inputs)
    return [
        partial(question.posterior, model),
        partial(propose, model, 4, question),
        partial(risk.probability, model),
        partial(propose, model, 4, risk),
        partial(propagate, model, inputs),
    ]


def questions():
    jobs = "posterior", "its next 4 runs", "probability", "its next 4 runs", "propagate"
    header("The questions: seconds (MB)", "Size", *jobs)
    for label, size in {
        "40 runs, 4 inputs, 20 outputs": {},
        "400 runs": {"runs": 400},
        "200 outputs": {"outputs": 200},
        "10 rows of controls": {"controls": 10},
        "400 runs in 40 inputs": {"runs": 400, "dim": 40},
    }.items():
        costs = map(seconds_and_megabytes, _question_jobs(**size))
        row(label, *(f"{taken:.1f} ({peak:.0f})" for taken, peak in costs))


def growth():
    header("Growth", "Measure", "Result")
    model = Workload(60).ours
    million = points(10**6, 6, 1)
    row("memory for a million predictions", f"{megabytes(lambda: model.predict(million)):.0f} MB")
    times = [seconds(lambda count=count: model.predict(million[:count]), 3) for count in (10**5, 10**6)]
    row("time for a million predictions, over 100,000", f"{times[1] / times[0]:.1f}")
    new = million[:2]
    times = []
    for work in (Workload(2000), Workload(4000)):
        large = KnownBoundaryGP(work.X, work.Y, work.boundaries, lengthscale=0.3, outputscale=1.0)
        large.predict(new)
        times.append(seconds(lambda m=large: m.condition_on_observations(new, simulator(new))))
    row("adding two runs to 2,000, and to 4,000", f"{duration(times[0])}, {duration(times[1])}")
    times = []
    for dim in (25, 50):
        faces = [KnownBoundary({c: at}, 0.0) for c in range(dim) for at in (0, 1)]
        X = points(1050, dim)
        cube = KnownBoundaryGP(X[:50], X[:50, 0], faces, lengthscale=0.3, outputscale=1.0)
        times.append(seconds(lambda m=cube, X=X: m.predict(X[50:])))
    row("1,000 predictions with zero on every face, in 25 and 50 inputs", f"{duration(times[0])}, {duration(times[1])}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sections = {
        f.__name__: f
        for f in (loop, held_out_loop, linear_algebra, sweep, derivatives, design, features, questions, growth)
    }
    for name in sys.argv[1:] or sections:
        sections[name]()
