"""The search for an optimum, beside stock BoTorch. Run: python benchmarks/optimum.py [section ...] [--tuning]"""

import itertools
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from botorch.acquisition import analytic, qLogNoisyExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import MixedSingleTaskGP, SingleTaskGP
from botorch.optim import optimize_acqf, optimize_acqf_mixed_alternating
from botorch.test_functions import synthetic
from gpytorch.mlls import ExactMarginalLogLikelihood
from scipy.optimize import NonlinearConstraint, differential_evolution
from scipy.stats import gmean
from simulators.mixed import MIXED
from suites import remember
from timing import header, row
from trials import each

from gpytorch_kb import KnownBoundaryGP
from gpytorch_kb.design import Optimum, maximin_latin_hypercube, propose, sequential_design

RUNS, SEEDS, BATCH = 30, range(5), 3
LEAST_REGRET = 1e-4
"""Over the objective's spread. Both sides often solve a problem, and further digits would decide the mean."""


class Search(NamedTuple):
    """On the unit cube, then any categories' places. Each output after the first must be at most zero."""

    outputs: Callable[[torch.Tensor], torch.Tensor]
    continuous: int
    counts: tuple[int, ...] = ()
    noise: float = 0.0
    """Over the objective's spread."""

    @property
    def bounds(self):
        return torch.tensor([(0, 1)] * self.continuous + [(0, count - 1) for count in self.counts]).double().T

    @property
    def levels(self):
        return {self.continuous + k: [*map(str, range(count))] for k, count in enumerate(self.counts)}

    def sobol(self, count, seed):
        X = torch.quasirandom.SobolEngine(self.bounds.shape[1], scramble=True, seed=seed).draw(
            count, dtype=torch.float64
        )
        X[:, self.continuous :] = (X[:, self.continuous :] * torch.tensor(self.counts)).floor()
        return X


def packaged(problem, noise=0.0, ends=None):
    lower, upper = problem.bounds if ends is None else ends

    def outputs(unit):
        X = lower + (upper - lower) * unit
        slack = problem._evaluate_slack_true(X) if hasattr(problem, "num_constraints") else X[:, :0]
        return torch.column_stack([problem._evaluate_true(X), -slack])

    return Search(outputs, problem.dim, (), noise)


def mixed(name, sign=1):
    problem = MIXED[name]
    lower, upper = problem.bounds
    width = np.where(np.arange(len(lower)) < len(problem.continuous), upper - lower, 1)

    def outputs(X):
        return torch.from_numpy(sign * problem.simulate(lower + width * X.numpy()))[:, None]

    return Search(outputs, len(problem.continuous), tuple(problem.counts))


def gardner(unit):
    x, y = 6 * unit.T
    return torch.column_stack([(2 * x).cos() * y.cos() + x.sin(), (x + y).cos() - 0.5])


TUNING = {
    "Levy, 4 inputs": packaged(synthetic.Levy(4)),
    "Hartmann, 6 inputs": packaged(synthetic.Hartmann(6)),
    "Branin, noisy": packaged(synthetic.Branin(), 0.05),
    "Hartmann, 3 inputs, noisy": packaged(synthetic.Hartmann(3), 0.1),
    "Gramacy, constrained": packaged(synthetic.ConstrainedGramacy()),
    "Hartmann, constrained": packaged(synthetic.ConstrainedHartmannSmooth()),
    "Levels apart, mixed": mixed("Apart"),
}
HELD_OUT = {
    "Six-hump camel": packaged(synthetic.SixHumpCamel()),
    "Styblinski and Tang, 4 inputs": packaged(synthetic.StyblinskiTang(4)),
    "Dixon and Price, 4 inputs": packaged(synthetic.DixonPrice(4), ends=(-2, 3)),
    "Michalewicz, 2 inputs": packaged(synthetic.Michalewicz(2)),
    "Hartmann, 4 inputs, noisy": packaged(synthetic.Hartmann(4), 0.1),
    "Styblinski and Tang, 2 inputs, noisy": packaged(synthetic.StyblinskiTang(2), 0.1),
    "Gardner, constrained": Search(gardner, 2),
    "Spring, constrained": packaged(synthetic.TensionCompressionString()),
    "Goldstein and Price, mixed": mixed("Goldstein and Price"),
    "Ringing, mixed": mixed("Ringing"),
}
PROBLEMS = TUNING | HELD_OUT


@remember
def truth(name):
    """The least feasible value, by differential evolution, and the objective's spread."""
    problem = PROBLEMS[name]
    values = problem.outputs(problem.sobol(4096, 0))
    bounds = problem.bounds.T.tolist()

    def outputs(X):
        return problem.outputs(torch.from_numpy(np.atleast_2d(X.T))).numpy().T

    options = {"integrality": np.arange(len(bounds)) >= problem.continuous, "popsize": 60, "tol": 1e-9, "polish": False}
    constraints = [NonlinearConstraint(lambda X: outputs(X)[1:], -np.inf, 0)] * (values.shape[1] > 1)
    options |= {"vectorized": True, "updating": "deferred", "constraints": constraints}
    least = min(differential_evolution(lambda X: outputs(X)[0], bounds, rng=seed, **options).fun for seed in range(3))
    return least, values[:, 0].std().item()


def simulator_of(name, seed):
    problem = PROBLEMS[name]
    generator = torch.Generator().manual_seed(seed)
    noise = problem.noise * truth(name)[1]
    return lambda X: (Y := problem.outputs(X)) + noise * torch.randn(Y.shape, generator=generator)


def regret(name, point):
    """A search that found nothing feasible has a regret of ten spreads."""
    least, spread = truth(name)
    return 10.0 if point is None else max((PROBLEMS[name].outputs(point)[0, 0].item() - least) / spread, LEAST_REGRET)


def model_of(problem, X, Y):
    options = {"bounds": problem.bounds, "levels": problem.levels, "train_Yvar": "infer" if problem.noise else None}
    return KnownBoundaryGP(X, Y, **options)


def goal_and_start(name):
    problem = PROBLEMS[name]
    X = problem.sobol(1, 0)
    Y = problem.outputs(X)
    return Optimum(constraints=dict.fromkeys(range(1, Y.shape[1]), (None, 0))), X[:0], Y[:0]


def reported(name, goal, model):
    is_feasible = (PROBLEMS[name].outputs(model.train_inputs[0])[:, 1:] <= 0).all(1)
    return regret(name, goal.best(model).point if is_feasible.any() else None)


def ours(name, seed, batch=1):
    goal, X, Y = goal_and_start(name)
    start = model_of(PROBLEMS[name], X, Y)
    return reported(name, goal, sequential_design(start, simulator_of(name, seed), RUNS, batch, goal=goal, seed=seed))


def ask_and_tell(name, seed):
    (goal, X, Y) = goal_and_start(name)
    simulator = simulator_of(name, seed)
    while len(X) < RUNS:
        new = propose(model_of(PROBLEMS[name], X, Y), BATCH, goal, seed=seed)
        X = torch.cat([X, new])
        Y = torch.cat([Y, *map(simulator, new.split(1))])
    return reported(name, goal, model_of(PROBLEMS[name], X, Y).fit())


def stock_model(problem, X, Y):
    model = MixedSingleTaskGP(X, Y, list(problem.levels)) if problem.counts else SingleTaskGP(X, Y)
    return fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model)).model


def stock_acquisition(problem, model, X, Y):
    """BoTorch maximises, so the outputs are negated."""
    is_feasible = (Y[:, 1:] >= 0).all(1)
    constraints = dict.fromkeys(range(1, Y.shape[1]), (0.0, None))
    if problem.noise:
        return qLogNoisyExpectedImprovement(model, X)
    if not constraints:
        return analytic.LogExpectedImprovement(model, Y.max())
    if not is_feasible.any():
        return analytic.LogProbabilityOfFeasibility(model, constraints)
    return analytic.LogConstrainedExpectedImprovement(model, Y[is_feasible, 0].max(), 0, constraints)


def plain_loop(name, seed, fit):
    """BoTorch's usual loop, from the same first runs as ours. Returns the regret, and the share on the bounds."""
    problem = PROBLEMS[name]
    simulator = simulator_of(name, seed)
    torch.manual_seed(seed)
    first = problem.bounds.shape[1] + 2
    X = problem.sobol(first, seed)
    Y = -simulator(X)
    categories = {column: list(range(len(own))) for column, own in problem.levels.items()}
    while len(X) < RUNS:
        function = stock_acquisition(problem, fit(problem, X, Y), X, Y)
        options = {"num_restarts": 8, "raw_samples": 512}
        if categories:
            new = optimize_acqf_mixed_alternating(function, problem.bounds, cat_dims=categories, **options)[0]
        else:
            new = optimize_acqf(function, problem.bounds, 1, retry_on_optimization_warning=False, **options)[0]
        X = torch.cat([X, new])
        Y = torch.cat([Y, -simulator(new)])
    values = fit(problem, X, Y).posterior(X).mean[:, 0] if problem.noise else Y[:, 0]
    value, place = values.where((Y[:, 1:] >= 0).all(1), -torch.inf).max(0)
    on_bounds = ((X[first:, : problem.continuous] - 0.5).abs() > 0.499).double().mean().item()
    return regret(name, X[place, None] if value.isfinite() else None), on_bounds


@remember
def stock(name, seed):
    return plain_loop(name, seed, stock_model)


def over_seeds(function, names, seeds=SEEDS):
    """`names x seeds x figures`."""
    each(truth, [name for name in names if name in PROBLEMS])
    return np.reshape(each(lambda task: function(*task), itertools.product(names, seeds)), (len(names), len(seeds), -1))


def summarised(names, table):
    for name, figures in zip(names, table, strict=True):
        row(name, *(f"{figure:.2g}" for figure in figures))
    for title, summary in {"Geometric mean": gmean, "Median": np.median, "Most": np.max}.items():
        row(title, *(f"{figure:.2g}" for figure in summary(table, 0)))


def regrets(names):
    own, peer = np.median(over_seeds(lambda *task: (ours(*task), stock(*task)[0]), names), 1).T
    header(f"Regret after {RUNS} runs, over the objective's spread", "Problem", "Ours", "Stock", "Ratio")
    summarised(names, np.column_stack([own, peer, own / peer]))


def batches(names):
    names = names[::2]
    asked, looped = np.median(over_seeds(lambda *task: (ask_and_tell(*task), ours(*task, BATCH)), names, range(3)), 1).T
    header(f"Regret in batches of {BATCH}", "Problem", "`propose`", "`sequential_design`", "Ratio")
    summarised(names, np.column_stack([asked, looped, asked / looped]))


def plain(names):
    def both(*task):
        return *plain_loop(*task, lambda problem, X, Y: model_of(problem, X, Y).fit()), *stock(*task)

    names = [name for name in names if "," not in name or name.endswith("inputs")]
    header("A plain LogEI loop", "Problem", "Our regret", "Share on the bounds", "Stock's regret", "Its share")
    for name, figures in zip(names, np.median(over_seeds(both, names, range(3)), 1), strict=True):
        row(name, *(f"{figure:.2g}" for figure in figures))


CRASHES = {
    "A corner of two inputs, in 4": (4, lambda X: X[:, 0] + X[:, 1]),
    "A slab, in 6": (6, lambda X: -X[:, 2]),
    "A curved region, in 3": (3, lambda X: X[:, 0] * X[:, 1] / (0.2 + X[:, 2])),
    "A ball, in 2": (2, lambda X: -(X - 0.65).norm(dim=1)),
    "Two corners, in 3": (3, lambda X: (X[:, 0] - X[:, 1]).abs()),
}
"""The simulator crashes on the fifth of the box where this is largest."""


def crashing(name, seed, goal):
    """The share of 20 later runs that crash, and the regret. The bowl's lowest point is a little inside the region."""
    dim, danger = CRASHES[name]
    many = Search(None, dim).sobol(2**16, 0)
    edge = danger(many).quantile(0.8)
    centre = many[(danger(many) - danger(many).quantile(0.85)).abs().argsort()[seed]]

    def simulator(X):
        return (2 * (X - centre)).cosh().sum(1).masked_fill(danger(X) > edge, torch.nan)

    bounds = Search(None, dim).bounds
    X = maximin_latin_hypercube(bounds, 10 * dim, seed)
    start = KnownBoundaryGP(X, simulator(X), bounds=bounds, average=False)
    model = sequential_design(start, simulator, 20, 2, goal=goal, seed=seed)
    values = simulator(many)[danger(many) <= edge]
    return (len(model.failed) - len(start.failed)) / 20, (
        (model.train_targets.min() - values.min()) / values.std()
    ).item()


def crashes(_):
    def both(*task):
        return crashing(*task, "emulate")[0], *crashing(*task, "minimize")

    found = over_seeds(both, list(CRASHES), range(3))
    header("Later runs that crash: mean (worst)", "Region", "To emulate", "To minimise", "Median regret")
    for name, own in zip([*CRASHES, "All"], [*found, found.reshape(-1, 3)], strict=True):
        row(name, *(f"{share.mean():.0%} ({share.max():.0%})" for share in own.T[:2]), f"{np.median(own[:, 2]):.4f}")


if __name__ == "__main__":
    os.environ["TQDM_DISABLE"] = "1"
    sections = {section.__name__: section for section in (regrets, batches, plain, crashes)}
    for chosen in [argument for argument in sys.argv[1:] if argument != "--tuning"] or sections:
        sections[chosen](list(TUNING if "--tuning" in sys.argv else HELD_OUT))
