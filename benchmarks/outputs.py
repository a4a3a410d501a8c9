"""Curves, fields, history matching and Sobol indices. Run: python benchmarks/outputs.py [section ...]"""

import sys
from functools import partial

import numpy as np
import torch
from peers import scikit_learn
from scipy.stats import gmean, qmc
from simulators import curves
from simulators.curves import CURVES
from sklearn.decomposition import PCA
from sklearn.gaussian_process.kernels import RBF, Matern
from suites import DATA_FOLDER, REAL_OUTPUTS, SEEDS, from_unit
from timing import header, row, seconds, seconds_and_megabytes
from trials import each, to_unit

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.analysis import HistoryMatch, sobol_indices
from gpytorch_kb.design import maximin_latin_hypercube
from gpytorch_kb.diagnostics import implausibility


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def on_components(correlation, X, Y, points):
    """scikit-learn on the principal components that hold 99.99% of the variance."""
    pca = PCA(0.9999, svd_solver="full").fit(Y)
    scores = [scikit_learn(correlation, X, y)(points)[1] for y in pca.transform(Y).T]
    return pca.inverse_transform(np.transpose(scores))


def _curve(name):
    problem = CURVES[name]
    found = []
    bounds = problem.bounds
    dim = problem.bounds.shape[1]
    points = from_unit(qmc.Sobol(dim, seed=99).random(512), bounds)
    truth = problem.simulate(points)
    for seed in SEEDS:
        X = from_unit(qmc.LatinHypercube(dim, seed=seed, optimization="random-cd").random(10 * dim), bounds)
        Y = problem.simulate(X)
        spread = rms(truth - truth.mean(0))
        ours, alone = (KnownBoundaryGP(X, Y, b, bounds=bounds).fit().predict(points) for b in (problem.boundaries, []))
        peers = [
            on_components(k, to_unit(X, bounds), Y, to_unit(points, bounds)) for k in (RBF, partial(Matern, nu=2.5))
        ]
        errors = [rms(np.asarray(mean) - truth) / spread for mean in (ours.mean, alone.mean, *peers)]
        lower, upper = (end.numpy() for end in ours.interval(0.95))
        roughness = rms(np.diff(ours.mean.numpy(), 2)) / rms(np.diff(truth, 2))
        found.append([*errors, np.mean((lower <= truth) & (truth <= upper)), roughness])
    error, alone, *peers, coverage, roughness = np.median(found, 0)
    return error, min(peers) / error, min(peers) / alone, coverage, roughness


def accuracy():
    header("Curves and fields", "Simulator", "Our error", "Gain", "Gain with no boundary", "Coverage", "Roughness")
    results = np.array(each(_curve, CURVES))
    for name, (error, *figures) in zip(
        [*CURVES, "Median", "Geometric mean"], [*results, np.median(results, 0), gmean(results)], strict=True
    ):
        row(name, f"{error:.2g}", *(f"{figure:.2f}" for figure in figures))
    if (path := DATA_FOLDER / "humanity.csv").exists():
        table = np.genfromtxt(path, delimiter=",", names=True, dtype=None, encoding="utf-8")
        outputs = REAL_OUTPUTS["humanity"]
        inputs = [c for c in table.dtype.names if c not in (*outputs, "split")]
        train = table["split"] == "train"
        X, Y = (np.column_stack([table[column] for column in columns]) for columns in (inputs, outputs))
        mean = KnownBoundaryGP(X[train], Y[train]).fit().predict(X[~train]).mean.numpy()
        print(f"\nThe RMSE over the five outputs of the humanity model is {rms(mean - Y[~train]):.0f}.")


MEASURES = {
    "Area": lambda curves: curves.sum(-1),
    "Peak": lambda curves: curves.max(-1),
    "Difference": lambda curves: curves[..., 60] - curves[..., 40],
}


def _joint(name):
    """For each measure, the coverage, and the width over that which would just cover 95%."""
    problem = CURVES[name]
    found = []
    bounds = problem.bounds
    dim = problem.bounds.shape[1]
    points = from_unit(qmc.Sobol(dim, seed=99).random(128), bounds)
    X = from_unit(qmc.LatinHypercube(dim, seed=0, optimization="random-cd").random(10 * dim), bounds)
    model = KnownBoundaryGP(X, problem.simulate(X), problem.boundaries, bounds=bounds).fit()
    paths = model.sample_paths(200)(points).numpy()
    truth = problem.simulate(points)
    for measure in MEASURES.values():
        lower, middle, upper = np.quantile(measure(paths), [0.025, 0.5, 0.975], 0)
        gaps = measure(truth) - middle
        needed = np.abs(gaps) / np.where(gaps > 0, upper - middle, middle - lower)
        found += [np.mean(needed <= 1), 1 / np.quantile(needed, 0.95)]
    return found


def joint():
    header("95% intervals from sample paths: coverage (width over that needed)", "Simulator", *MEASURES)
    for name, found in zip(CURVES, each(_joint, CURVES), strict=True):
        row(name, *(f"{coverage:.2f} ({width:.1f})" for coverage, width in zip(found[::2], found[1::2], strict=True)))


def _wave_train(X, count):
    places = torch.linspace(0, 1, count, dtype=torch.float64)
    return (2 + torch.sin(6 * places * (1 + X[:, 1:2]) + X[:, 2:3])) * torch.exp(-places * X[:, :1] * (1 + X[:, 3:]))


def _ready(X, Y, boundaries):
    return KnownBoundaryGP(X, Y, boundaries).fit().predict(X[:1] / 2)


def cost():
    header(
        "The cost of a fit and a first prediction, with one boundary", "Runs", "Outputs", "Seconds", "Single fits", "MB"
    )
    for runs, count in ((40, 120), (200, 120), (200, 10_000), (200, 100_000)):
        X = maximin_latin_hypercube([[0] * 4, [1] * 4], runs)
        Y = _wave_train(X, count)
        edge = KnownBoundary({0: 0.0}, partial(_wave_train, count=count))
        single = seconds(
            partial(_ready, X, _wave_train(X, 3)[:, 1], [KnownBoundary({0: 0.0}, lambda x: _wave_train(x, 3)[:, 1])]), 2
        )
        whole, peak = seconds_and_megabytes(partial(_ready, X, Y, [edge]))
        row(runs, f"{count:,}", f"{whole:.1f}", f"{whole / single:.1f}", f"{peak:.0f}")


MATCHES = {
    "Epidemic curve": (curves.epidemic, [20, 50, 90], 0.03),
    "Drug level curve": (curves.drug_level, [5, 30, 70], 0.04),
    "Spring's motion": (curves.spring, [15, 40, 75], 0.04),
    "Resonance curve": (curves.resonance, [20, 45, 70], 0.05),
}
"""The simulator, the outputs observed, and their standard deviation over their spread."""
SCHEDULES = {"10 d, 10 d, 10 d": (10, 10), "5 d, 3 d, 3 d": (5, 3)}
"""The runs for each input, in the first wave and in each of two more."""


def _match(task):
    name, schedule = task
    (simulate, outputs, share) = MATCHES[name]
    bounds = CURVES[name].bounds
    found = []
    first, later = (runs * bounds.shape[1] for runs in SCHEDULES[schedule])
    many = from_unit(qmc.Sobol(bounds.shape[1], seed=5).random(2**17), bounds)
    truth = np.concatenate([simulate(block)[:, outputs] for block in np.split(many, 32)])
    for seed in range(5):
        observed = truth[seed]
        variance = (share * truth.std(0)) ** 2
        matching = many[(np.square(truth - observed) < 9 * variance).all(1)]
        match = HistoryMatch(observed, variance)
        X = maximin_latin_hypercube(bounds, first, seed).numpy()
        usual = np.zeros(len(matching))
        for wave in range(3):
            model = KnownBoundaryGP(X, simulate(X)[:, outputs], bounds=bounds).fit()
            match.add_wave(model)
            usual = np.maximum(usual, implausibility(model, matching, observed, variance).numpy())
            X = np.concatenate([X, match.sample(later, wave)])
        share_matching = len(matching) / len(many)
        lost = (match.implausibility(matching).numpy() > 3).mean()
        found.append([share_matching, lost, (usual > 3).mean(), match.volume() / share_matching])
    return np.median(found, 0), np.max(found, 0)


def matching():
    header(
        "Three waves: median (worst)",
        "Simulator",
        "Runs",
        "True region",
        "Matching inputs lost",
        "By the usual formula",
        "Left, over the true region",
    )
    tasks = [(name, schedule) for schedule in SCHEDULES for name in MATCHES]
    for task, (median, worst) in zip(tasks, each(_match, tasks), strict=True):
        row(
            *task,
            f"{median[0]:.1%}",
            *(f"{median[k]:{f}} ({worst[k]:{f}})" for k, f in ((1, ".1%"), (2, ".1%"), (3, ".2f"))),
        )


def _ishigami():
    parts = np.array([(1 + 0.1 * np.pi**4 / 5) ** 2 / 2, 49 / 8, 0.01 * np.pi**8 * (1 / 18 - 1 / 50)])

    def function(U):
        X = np.pi * (2 * U - 1)
        return np.sin(X[:, 0]) * (1 + 0.1 * X[:, 2] ** 4) + 7 * np.sin(X[:, 1]) ** 2

    return function, np.array([[parts[0], parts[1], 0], [parts[0] + parts[2], parts[1], parts[2]]]) / parts.sum()


def _product(factors, variances):
    """Of factors that each have mean 1."""
    whole = np.prod(1 + variances)
    return (lambda U: factors(U).prod(1)), np.array([variances, variances * whole / (1 + variances)]) / (whole - 1)


_G, _RATES = np.array([0, 1, 4.5, 9.0]), np.array([2.5, 1.5, 1, 0.5, 0.2])
KNOWN_INDICES = {
    "Ishigami": _ishigami(),
    "Sobol's g": _product(lambda U: (np.abs(4 * U - 2) + _G) / (1 + _G), 1 / (3 * (1 + _G) ** 2)),
    "Waves": _product(lambda U: 1 + np.cos(np.pi * U * [1, 2, 1, 2, 1]) * _RATES / 3, _RATES**2 / 18),
}


def _indices(task):
    (name, per_input) = task
    found = []
    function, truth = KNOWN_INDICES[name]
    for seed in range(10):
        dim = truth.shape[1]
        X = qmc.LatinHypercube(dim, seed=seed).random(per_input * dim)
        indices = sobol_indices(KnownBoundaryGP(X, function(X), bounds=[[0] * dim, [1] * dim]).fit(), seed)
        lower, upper = np.array([indices.first.interval(0.95), indices.total.interval(0.95)]).transpose(1, 0, 2)
        errors = np.array([indices.first.mean, indices.total.mean]) - truth
        found.append([np.mean((lower <= truth) & (truth <= upper)), np.mean(upper - lower), np.abs(errors).mean()])
    return np.mean(found, 0)


def sensitivity():
    header(
        "95% intervals of Sobol indices, over ten designs",
        "Function",
        "Runs per input",
        "Coverage",
        "Mean width",
        "Mean error",
    )
    tasks = [(name, per_input) for name in KNOWN_INDICES for per_input in (15, 40)]
    for task, figures in zip(tasks, each(_indices, tasks), strict=True):
        row(*task, f"{figures[0]:.2f}", *(f"{figure:.3f}" for figure in figures[1:]))


if __name__ == "__main__":
    sections = {section.__name__: section for section in (accuracy, joint, cost, matching, sensitivity)}
    for chosen in sys.argv[1:] or sections:
        sections[chosen]()
