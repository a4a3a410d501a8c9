"""Stephenson (2008): Tables 2 and 3, and the content of Figures 1 to 12. Run: python benchmarks/stephenson.py"""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from matplotlib import pyplot
from timing import header, row

from gpytorch_kb import KnownBoundaryGP, plotting
from gpytorch_kb.design import maximin_latin_hypercube
from gpytorch_kb.design.space import sobol_points
from gpytorch_kb.diagnostics import validate
from gpytorch_kb.test_functions import Borehole, StephensonExample, StephensonToy

PICTURES, DESIGNS = Path(__file__).parents[1] / "docs" / "img", 20
# Model: her figure, the numbers of runs plotted, and her (runs, value) with and without derivatives in each table.
# fmt: off
STUDIES = {
    "1": (4, (4, 5, 6, 8), [(4, 0.02798), (5, 0.02355), (5, 0.0009), (6, 0.0049)], [(5, 0.1766), (6, 1.046)]),
    "2": (5, (4, 5, 6, 8, 10), [(4, 0.0336), (8, 0.0135)], [(5, 0.0659), (8, 0.05816)]),
    "3": (6, (4, 5, 7, 10), [(5, 0.02467), (10, 0.03807)], [(5, 0.1033), (10, 0.1966)]),
    "4": (7, (10, 21, 23, 30, 40), [(21, 0.90597), (40, 0.90004)], [(23, 2.235), (40, 2.253)]),
    "4 (fixed b)": (8, (10, 19, 24, 27, 40), [(24, 0.92182), (40, 0.92875)], [(27, 1.53095), (40, 1.54153)]),
    "5": (9, (6, 9, 14, 20), [(9, 0.0372), (14, 0.0385)], [(6, 1.924), (14, 1.941)]),
}
# fmt: on


@cache
def augmented(count, seed):
    """A unit Latin hypercube grown from 4 runs, one at a time: each goes in the loneliest empty stratum."""
    if count <= 4:
        return maximin_latin_hypercube([[0], [1]], count, seed).numpy()[:, 0]
    old = augmented(count - 1, seed)
    empty = np.setdiff1d(np.arange(count), (old * count).astype(int))
    candidates = (empty + np.random.default_rng([seed, count]).random(len(empty))) / count
    return np.append(old, candidates[(1 / abs(candidates[:, None] - old)).sum(1).argmin()])


def emulator(problem, X, derivatives, **options):
    dY = problem.gradient(X) if derivatives else None
    return KnownBoundaryGP(
        X, problem(X), bounds=problem.bounds, train_dY=dY, kernel="rbf", trend="linear", **options
    ).fit()


@cache
def measures(name, count, derivatives):
    """Her measures 3.2 and 3.3, as medians over the designs."""
    problem = StephensonToy(int(name[0]))
    found = []
    (lower, upper) = problem.bounds
    fresh = sobol_points(problem.bounds, 256, 0)
    for seed in range(DESIGNS):
        if name == "5":
            X = maximin_latin_hypercube(problem.bounds, count, seed)
        else:
            X = lower + (upper - lower) * torch.from_numpy(augmented(count, seed))[:, None]
        model = emulator(problem, X, derivatives, lengthscale=(upper - lower) / 4000**0.5 if "b" in name else None)
        # Her variance is the plain estimate at the fitted lengthscale, which a model with that one fixed gives.
        model = emulator(problem, X, derivatives, lengthscale=model.hyperparameters["lengthscale"])
        report = validate(model, fresh, problem(fresh))
        found.append((report.relative_error, report.mean_stddev))
    return np.median(found, 0)


def tables():
    for measure, title in enumerate(["Table 2: prediction error", "Table 3: mean standard deviation"]):
        header(title, "Model", "Runs with derivatives", "Hers", "Ours", "Runs without", "Hers", "Ours")
        for name, (_, _, *published) in STUDIES.items():
            for pair in zip(published[measure][::2], published[measure][1::2], strict=True):
                cells = [
                    (n, hers, f"{measures(name, n, given)[measure]:.3g}")
                    for (n, hers), given in zip(pair, (True, False), strict=True)
                ]
                row(name, *cells[0], *cells[1])


def comparison_figures():
    figure, columns = pyplot.subplots(2, 6, figsize=(17, 5.5), layout="constrained")
    for (name, (number, counts, *_)), axes in zip(STUDIES.items(), columns.T, strict=True):
        for derivatives, style, label in ((True, "^-", "With derivatives"), (False, "rx-", "Without")):
            usable = [n for n in counts if derivatives or n > 4 + 2 * (name == "5")]  # Her variance needs N > q + 2.
            for ax, values in zip(axes, np.transpose([measures(name, n, derivatives) for n in usable]), strict=True):
                ax.semilogy(usable, values, style, label=label)
        axes[0].set_title(f"Figure {number}: model {name}")
        axes[1].set_xlabel("Runs")
    columns[0, 0].set_ylabel("Prediction error")
    columns[1, 0].set_ylabel("Mean standard deviation")
    columns[0, 0].legend()
    figure.savefig(PICTURES / "stephenson_comparisons.png", dpi=70)


def example_figures():
    problem = StephensonExample()
    five = problem.design
    eight = torch.cat([five, five.new_tensor([[-0.5], [3.05], [-4.9]])])
    figure, axes = pyplot.subplots(2, 3, figsize=(14, 7), layout="constrained")
    panels = [
        (1, five, True),
        (2, five, False),
        (3, five[::2], True),
        (10, five, True),
        (11, five, False),
        (12, eight, False),
    ]
    for ax, (number, X, derivatives) in zip(axes.flat, panels, strict=True):
        wrt, truth = ((0,), problem.gradient) if number >= 10 else ((), problem)
        lengthscale = emulator(problem, X, derivatives).hyperparameters["lengthscale"]
        plotting.plot_band(emulator(problem, X, derivatives, lengthscale=lengthscale), wrt=wrt, truth=truth, ax=ax)
        ax.set_title(f"Figure {number}: {len(X)} runs, {'with' if derivatives else 'no'} derivatives")
    figure.savefig(PICTURES / "stephenson_example.png", dpi=70)


def borehole():
    problem = Borehole()
    fresh = sobol_points(problem.bounds, 2000, 0)
    header("The 8-input borehole with gradients (medians over 5 designs)", "Runs", "RMSE over the spread", "Coverage")
    for count in (20, 40):
        designs = [maximin_latin_hypercube(problem.bounds, count, seed) for seed in range(5)]
        models = [KnownBoundaryGP(X, problem(X), train_dY=problem.gradient(X)).fit() for X in designs]
        reports = [validate(model, fresh, problem(fresh)) for model in models]
        rmse, coverage = np.median([(report.rmse, report.coverage) for report in reports], 0)
        row(count, f"{rmse / problem(fresh).std():.2g}", f"{coverage:.2f}")


if __name__ == "__main__":
    tables()
    comparison_figures()
    example_figures()
    borehole()
