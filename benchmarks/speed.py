"""Speed and memory, as ratios to a peer in the same run. Run: python benchmarks/speed.py [section ...]"""

import sys
import warnings

import gpytorch
import torch
from botorch.acquisition import LogExpectedImprovement, qNegIntegratedPosteriorVariance
from botorch.cross_validation import loo_cv
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.sampling.pathwise import draw_matheron_paths
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from timing import duration, header, megabytes, row, seconds
from workloads import Workload, points, posterior_step, simulator, stock_predict, training_step

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.acquisition import qIntegratedVarianceReduction
from gpytorch_kb.design import integrated_variance, v_optimal
from gpytorch_kb.diagnostics import leave_one_out


def versus(ours, peer):
    return f"{peer / ours:.{2 if peer < 10 * ours else 0}f}x ({duration(ours)})"


def _main_jobs(runs):
    work, many = Workload(runs), points(100_000 if runs < 100 else 10_000, 6, 1)
    stock_fit, batch = seconds(lambda: work.__dict__.update(stock=work.fit_stock())), many[:512, None]
    scikit = GaussianProcessRegressor(RBF([0.5] * 6), alpha=1e-8, optimizer=None).fit(work.X, work.Y)
    for warm in (lambda: work.ours.predict(many[:9]), lambda: stock_predict(work.stock, many[:9], 9)):
        warm()
    predict = seconds(lambda: work.ours.predict(many), 2)
    stock = min(seconds(lambda block=block: stock_predict(work.stock, many, block)) for block in (256, 512, 768))
    return {
        '`fit`, kernel="rbf" | fit_gpytorch_mll on SingleTaskGP': versus(seconds(work.fit), stock_fit),
        "`fit`, all defaults | the same": versus(seconds(lambda: work.fit("auto")), stock_fit),
        "`predict`, mean and variance | SingleTaskGP at its best block size": versus(predict, stock),
        "the same | scikit-learn": versus(predict, seconds(lambda: scikit.predict(many.numpy(), return_std=True), 2)),
        "`posterior` and its gradient, 512 x 1 | SingleTaskGP": versus(
            *(seconds(posterior_step(model, batch), 2) for model in (work.ours, work.stock))
        ),
        "bare modules, one training step | stock RBF in the same model": versus(
            *(seconds(training_step(model), 2) for model in (work.bare(), work.plain()))
        ),
    }


def main_jobs():
    columns = [_main_jobs(runs) for runs in (60, 500, 2000)]
    header("Main jobs: how many times faster than the peer (our time)", "Job", "Peer", "60 runs", "500", "2,000")
    for job in columns[0]:
        row(job, *(column[job] for column in columns))


def linear_algebra():
    work, many = Workload(2000), points(10_000, 6, 1)
    model = KnownBoundaryGP(work.X, work.Y, work.boundaries, lengthscale=0.5, outputscale=1.0)
    covariance, cross = torch.exp(-torch.cdist(work.X, work.X)), torch.rand(2000, 10_000, dtype=torch.float64)
    root = torch.linalg.cholesky(covariance)
    header("Our time over the bare linear algebra's, at 2,000 runs", "Job", "Bare", "Ratio")
    model.predict(many[:9])
    bare = seconds(lambda: torch.linalg.solve_triangular(root, cross, upper=False), 2)
    row("`predict`", "triangular solve", f"{seconds(lambda: model.predict(many), 2) / bare:.2f}")
    bare = seconds(lambda: torch.cholesky_inverse(torch.linalg.cholesky(covariance)), 2)
    step = training_step(KnownBoundaryGP(work.X, work.Y, work.boundaries))
    row("likelihood and gradient", "factorisation and inverse", f"{seconds(step, 2) / bare:.2f}")


def _interfaces(work, model):
    many, new, stock = points(2048, work.dim, 1), points(2, work.dim, 2), isinstance(model, SingleTaskGP)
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
        times, peaks = [], []
        for model, bare in ((work.ours, work.bare()), (work.stock, work.plain())):
            model.posterior(work.X[:1] / 2)
            calls = [*_interfaces(work, model), training_step(bare)]
            times.append([seconds(call, 0.15) for call in calls])
            peaks.append(max(megabytes(call) for call in calls[:3]))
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


class StockGradientGP(gpytorch.models.ExactGP):
    def __init__(self, work):
        likelihood = gpytorch.likelihoods.MultitaskGaussianLikelihood(work.dim + 1)
        super().__init__(work.X, torch.cat([work.Y[:, None], work.dY], 1), likelihood)
        self.mean = gpytorch.means.ConstantMeanGrad()
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernelGrad(ard_num_dims=work.dim))

    def forward(self, x):
        return gpytorch.distributions.MultitaskMultivariateNormal(self.mean(x), self.kernel(x))


def derivatives():
    work, many = Workload(100, 8, "none", gradients=True), points(2000, 8, 1)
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
    model, region = Workload(60).bare(), points(1024, 6, 1)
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
    work, designs = Workload(20, 8), {}
    model, function = work.bare(), qNegIntegratedPosteriorVariance(work.bare(), points(1024, 8, 1))
    ours = seconds(lambda: designs.update(ours=v_optimal(model, 10)))
    options = {"batch_limit": 4, "init_batch_limit": 16}
    peer = seconds(lambda: designs.update(peer=optimize_acqf(function, work.bounds, 10, 4, 64, options)[0]))
    variances = {name: integrated_variance(model, X, mc_points=points(20_000, 8, 9)) for name, X in designs.items()}
    row(
        "10 points in 8 inputs",
        f"{versus(ours, peer)}; variance on fresh points {variances['ours'] / variances['peer']:.3f} of the peer's",
    )
    wide = Workload(1, 38)
    empty, peak = KnownBoundaryGP(None, None, wide.boundaries, bounds=wide.bounds), []
    taken = seconds(lambda: peak.append(megabytes(lambda: v_optimal(empty, 200))))
    row("200 points in 38 inputs", f"{duration(taken)}, {max(peak):.0f} MB")


def growth():
    header("Growth", "Measure", "Result")
    model, million = Workload(60).ours, points(10**6, 6, 1)
    row("memory for a million predictions", f"{megabytes(lambda: model.predict(million)):.0f} MB")
    times = [seconds(lambda count=count: model.predict(million[:count]), 3) for count in (10**5, 10**6)]
    row("time for a million predictions, over 100,000", f"{times[1] / times[0]:.1f}")
    new, times = million[:2], []
    for work in (Workload(2000), Workload(4000)):
        large = KnownBoundaryGP(work.X, work.Y, work.boundaries, lengthscale=0.3, outputscale=1.0)
        large.predict(new)
        times.append(seconds(lambda m=large: m.condition_on_observations(new, simulator(new))))
    row("adding two runs to 2,000, and to 4,000", f"{duration(times[0])}, {duration(times[1])}")
    times = []
    for dim in (25, 50):
        faces, X = [KnownBoundary({c: at}, 0.0) for c in range(dim) for at in (0, 1)], points(1050, dim)
        cube = KnownBoundaryGP(X[:50], X[:50, 0], faces, lengthscale=0.3, outputscale=1.0)
        times.append(seconds(lambda m=cube, X=X: m.predict(X[50:])))
    row("1,000 predictions with zero on every face, in 25 and 50 inputs", f"{duration(times[0])}, {duration(times[1])}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sections = {f.__name__: f for f in (main_jobs, linear_algebra, sweep, derivatives, design, growth)}
    for name in sys.argv[1:] or sections:
        sections[name]()
