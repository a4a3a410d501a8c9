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
from trials import ERROR_FLOOR, one_thread, score

from gpytorch_kb import tuning
from gpytorch_kb.fitting import recipes
from gpytorch_kb.members.formula import FormulaInput


def without_member(name):
    """Through the module, since a worker would get only a copy of a dict that this script held."""
    table = recipes.RECIPES if name in recipes.RECIPES else recipes.POLYNOMIALS
    return patch.dict(table, {key: own for key, own in table.items() if key != name}, clear=True)


def without_part(kind):
    return patch.object(kind, "start", lambda problem, member: None)


NUMBERS = {
    "The allowance for tuning": {"OPTIMISM": 0},
    "Sparing the scores part of that allowance": {"FORGIVEN": 0},
    "Leave-one-out in the weights": {"LEFT_OUT_SHARE": 0},
    "The fourth member": {"MOST_MEMBERS": 3},
    "The last 10 evaluations": {"AVERAGED": tuning.AVERAGED._replace(evaluations=25)},
    "Shorter starting lengthscales": {"MOST_STARTS": 1},
}
MEMBERS = [name for name in recipes.RECIPES | recipes.POLYNOMIALS if not name.startswith(("rotated", "bounded"))]
PATCHES = {f'The member "{name}"': partial(without_member, name) for name in MEMBERS}
PATCHES |= {"The formula as an input": partial(without_part, FormulaInput)}
PATCHES |= {part: partial(patch.multiple, tuning, **numbers) for part, numbers in NUMBERS.items()}
OPTIONS = {"Averaging": {"average": False}, "Maps of the output": {"log_output": False}}
SLOW = {"SolarCell"}
"""Its boundary takes far longer than the fit."""
REAL_STRIDE = 3
"""The outputs of one simulator are alike, so only some are used."""


def measure(suite, name, part):
    """The error, coverage and seconds on the first design."""
    with one_thread(), warnings.catch_warnings(action="ignore"), PATCHES.get(part, nullcontext)():
        case = suite.load(name, DATA_FOLDER)
        fit = partial(default_fit, **OPTIONS.get(part, {}))
        error, coverage, _, seconds = score(fit, 0, case.boundaries if suite.with_boundaries else [], case)
        return max(error, ERROR_FLOOR), coverage, seconds


def main(wanted):
    suites = [SUITES[key] for key in ("physical", "uq", "uq-plain", *["real"] * has_real_outputs(DATA_FOLDER))]
    names = [[name for name in suite.names if name not in {*HELD_OUT, *SLOW}] for suite in suites]
    names[3:] = [own[::REAL_STRIDE] for own in names[3:]]

    def run(part):
        each = zip(suites, names, strict=True)
        return [np.array(Parallel(-1)(delayed(measure)(suite, name, part) for name in own)) for suite, own in each]

    whole = run(None)
    columns = *(suite.title for suite in suites), "Worst problem", f"Problems that cover under {LEAST_COVERAGE}"
    header("Error without a part, over the error with it", "Left out", *columns, "Time")
    for part in ("Nothing", *(part for part in (*PATCHES, *OPTIONS) if any(word in part for word in wanted))):
        found = whole if part == "Nothing" else run(part)
        ratios = [own / full for own, full in zip(found, whole, strict=True)]
        together = np.concatenate(ratios)
        failures = (np.concatenate(found)[:, 1] < LEAST_COVERAGE).sum()
        errors = *(gmean(own[:, 0]) for own in ratios), together[:, 0].max()
        row(part, *(f"{ratio:.2f}" for ratio in errors), failures, f"{np.median(together[:, 2]):.2f}")


if __name__ == "__main__":
    main(sys.argv[1:] or [""])
