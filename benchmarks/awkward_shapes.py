"""What maps of the output gain and lose on fronts, peaks, tails and poles. Run: python benchmarks/awkward_shapes.py"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.stats import gmean
from timing import header, row
from trials import each

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from awkward import SHAPES, Awkward
from helpers import points

CASES = 250


class Outcome(NamedTuple):
    ratio: float
    """The error at the defaults, over that with `log_output=False`."""
    coverage: float
    overshoot: float
    """How far any mean lies outside the true values' range, over that range."""
    miss: float


def outcome(seed):
    case = Awkward.draw(seed)
    model = case.fit()
    fresh = points(1000, len(case.direction), 10**6)
    truth = case(fresh)
    prediction = model.predict(fresh)
    lower, upper = prediction.interval(0.95)
    span = truth.max() - truth.min()
    slack = 1e-6 * span  # A region of zeros is met only to round-off.
    coverage = ((lower - slack <= truth) & (truth <= upper + slack)).double().mean()
    overshoot = (prediction.mean - prediction.mean.clamp(truth.min(), truth.max())).abs().max() / span
    ratio = case.error(model) / case.error(case.fit(log_output=False))
    return Outcome(ratio, coverage.item(), overshoot.item(), case.largest_miss(model))


def main():
    found = np.array(each(outcome, range(CASES)))
    groups = {shape.__name__: found[place :: len(SHAPES)] for place, shape in enumerate(SHAPES)} | {"all": found}
    columns = "Median", "Worst", "Median coverage (worst)", "Median overshoot (worst)", "Largest miss of a run"
    header("The error over that with no map", "Shape", "Geometric mean", *columns)
    for name, own in groups.items():
        ratios, coverages, overshoots, misses = own.T
        row(
            name.replace("_", " ").capitalize(),
            *(f"{summary(ratios):.2f}" for summary in (gmean, np.median, np.max)),
            f"{np.median(coverages):.2f} ({coverages.min():.2f})",
            f"{np.median(overshoots):.2f} ({overshoots.max():.2f})",
            f"{misses.max():.2%}",
        )


if __name__ == "__main__":
    main()
