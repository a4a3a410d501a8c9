"""What each part of the default fit earns, on the tuning problems. Run: python benchmarks/ablation.py [part ...]

Each row fits everything again without one part. An error ratio above 1 means that the part helps.
"""

import sys
import warnings
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import numpy as np
from accuracy import LEAST_COVERAGE, default_fit
from joblib import Parallel, delayed
from problems import HELD_OUT
from scipy.stats import gmean
from suites import DATA_FOLDER, SUITES, has_real_outputs
from timing import header, row
from trials import median_error, one_thread, score

from gpytorch_kb import tuning
from gpytorch_kb.fitting.recipes import RECIPES


def without_member(name):
    return patch.dict(RECIPES, {key: own for key, own in RECIPES.items() if key != name}, clear=True)


NUMBERS = {
    "The allowance for tuning": {"OPTIMISM": 0},
    "Leave-one-out in the weights": {"LEFT_OUT_SHARE": 0},
    "The fourth member": {"MOST_MEMBERS": 3},
    "The review's patience: 6 evaluations for 12": {"AVERAGED": tuning.AVERAGED._replace(review=6)},
    "The last 10 evaluations": {"AVERAGED": tuning.AVERAGED._replace(evaluations=25)},
    "Shorter starting lengthscales": {"MOST_STARTS": 1},
    "The least rows for a plane": {"ROWS_PER_COEFFICIENT": 1},
    "Logging inputs over decades": {"LOG_ODDS_OF_LOG_INPUT": 1e9},
    "Marking down missed runs and wild maps": {"MOST_MISS": 1e9, "WILD": 1e9},
}
PATCHES = {f'The member "{name}"': partial(without_member, name) for name in RECIPES if "rotated" not in name}
PATCHES |= {part: partial(patch.multiple, tuning, **numbers) for part, numbers in NUMBERS.items()}
OPTIONS = {
    "Averaging": {"average": False},
    "Maps of the output": {"log_output": False},
    "Logarithmic warps": {"log_inputs": ()},
    "Noticing noise": {"train_Yvar": 0},
}


def measure(suite, name, part):
    """The median error, coverage and seconds over the designs."""
    with one_thread(), warnings.catch_warnings(action="ignore"), PATCHES.get(part, nullcontext)():
        case, fit = suite.load(name, DATA_FOLDER), partial(default_fit, **OPTIONS.get(part, {}))
        boundaries = case.boundaries if suite.with_boundaries else []
        designs = range(len(case.designs) if suite is SUITES["physical"] else 1)  # The larger suites need no repeats.
        errors, coverages, _, seconds = np.array([score(fit, design, boundaries, case) for design in designs]).T
        return median_error(errors), np.median(coverages), np.median(seconds)


def main(wanted):
    suites = [SUITES[key] for key in ("physical", "uq", *["real"] * has_real_outputs(DATA_FOLDER))]

    def run(part):
        problems = [[(suite, name, part) for name in suite.names if name not in HELD_OUT] for suite in suites]
        return [np.array(Parallel(-1)(delayed(measure)(*problem) for problem in each)) for each in problems]

    whole = run(None)
    columns = *(suite.title for suite in suites), "Worst problem", f"Problems that cover under {LEAST_COVERAGE}"
    header("Error without a part, over the error with it", "Left out", *columns, "Time")
    for part in ("Nothing", *(part for part in (*PATCHES, *OPTIONS) if any(word in part for word in wanted))):
        found = whole if part == "Nothing" else run(part)
        ratios = [own / full for own, full in zip(found, whole, strict=True)]
        together, failures = np.concatenate(ratios), (np.concatenate(found)[:, 1] < LEAST_COVERAGE).sum()
        errors = *(gmean(own[:, 0]) for own in ratios), together[:, 0].max()
        row(part, *(f"{ratio:.2f}" for ratio in errors), failures, f"{np.median(together[:, 2]):.2f}")


if __name__ == "__main__":
    main(sys.argv[1:] or [""])
