"""How honest our 95% intervals are, on the physical simulators. Run: python benchmarks/intervals.py [--tuning]

By default it uses the simulators that played no part in tuning.
"""

import itertools
import sys

import numpy as np
from peers import PEERS
from problems import HELD_OUT, PHYSICAL
from scipy.stats import gmean, qmc
from suites import SEEDS, from_unit, physical_case, remember
from timing import header, row
from trials import by_hand, each, interval_score, to_unit

from gpytorch_kb import KnownBoundaryGP

RUNS_PER_INPUT = 2, 5, 10
LEAST_COVERAGE = 0.85
NORMAL_RATIO = 1.96 / 0.6745
"""Half of a 95% interval over the median error, if the errors are normal and the interval is right."""


@remember
def design(name, runs_per_input, seed):
    problem = PHYSICAL[name]
    dim = problem.bounds.shape[1]
    unit = qmc.LatinHypercube(dim, seed=seed, optimization="random-cd").random(min(runs_per_input * dim, 120))
    X = from_unit(unit, problem.bounds)
    return X, problem.simulate(X)


def ours(task):
    """One fit's coverage, width over that which its errors warrant, and interval score."""
    name, runs_per_input, with_boundaries, seed = task
    case = physical_case(name, None)
    boundaries = case.boundaries if with_boundaries else []
    (points, truth) = case.tests[0]
    prediction = (
        KnownBoundaryGP(*design(name, runs_per_input, seed), boundaries, bounds=case.bounds).fit().predict(points)
    )
    lower, upper = (end.numpy() for end in prediction.interval(0.95))
    width = np.median(upper - lower) / 2 / np.median(np.abs(prediction.mean.numpy() - truth)) / NORMAL_RATIO
    return np.mean((lower <= truth) & (truth <= upper)), width, interval_score(lower, upper, truth)


@remember
def peer_scores(name):
    """The least median interval score of any peer, without the boundaries and with them."""
    case = physical_case(name, None)
    points, truth = case.tests[0]

    def score(fit, X, y):
        predict = fit(to_unit(X, case.bounds), y)
        return interval_score(*predict(to_unit(points, case.bounds))[::2], truth) if predict else np.inf

    def least(peers, designs):
        return np.nanmin([np.median([score(fit, *runs) for runs in designs]) for fit in peers.values()])

    peers = {peer: fit for peer, fit in PEERS.items() if peer != "sparse_chaos"}  # It gives no intervals.
    alone = least(peers, case.designs)
    return alone, min(
        alone, least(by_hand(case), case.designs), least(peers | by_hand(case), case.designs_with_samples)
    )


def main(names):
    grid = names, RUNS_PER_INPUT, (False, True), SEEDS
    coverages, widths, scores = np.reshape(np.transpose(each(ours, itertools.product(*grid))), (3, *map(len, grid)))
    columns = f"Cover under {LEAST_COVERAGE}", "Median coverage", "Worst", "Median width"
    header(f"Single fits to {len(names)} simulators", "Runs per input", "Boundary", *columns)
    for (size, runs_per_input), told in itertools.product(enumerate(RUNS_PER_INPUT), (0, 1)):
        own = coverages[:, size, told]
        width = np.median(widths[:, size, told])
        figures = f"{np.mean(own < LEAST_COVERAGE):.0%}", *(f"{x:.2f}" for x in (np.median(own), own.min(), width))
        row(runs_per_input, ("No", "Yes")[told], *figures)
    gains = np.array(each(peer_scores, names)) / np.median(scores[:, -1], -1)
    header("The best peer's interval score over ours", "Boundary", "Wins", "Geometric mean", "Median", "Worst")
    for told, own in zip(("No", "Yes"), gains.T, strict=True):
        row(told, f"{(own > 1).sum()} of {len(own)}", *(f"{x:.2f}" for x in (gmean(own), np.median(own), own.min())))


if __name__ == "__main__":
    main([name for name in PHYSICAL if (name in HELD_OUT) != ("--tuning" in sys.argv)])
