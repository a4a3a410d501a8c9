"""Our error beside the best peer's, picked for each problem in hindsight. Run: python benchmarks/accuracy.py --help

A gain is the best peer's error over ours. Errors are medians over three designs, and at least 1e-4 of the output's
spread. A problem that both sides solve to that floor is left out. Simulator runs and the peers' errors are kept in
benchmarks/.cache: delete it after changing a simulator or a peer.
"""

import argparse
import json
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed
from problems import HELD_OUT
from scipy.stats import gmean
from suites import DATA_FOLDER, SUITES, has_real_outputs
from timing import header, row
from trials import ERROR_FLOOR, one_thread, our_scores, peer_errors

from gpytorch_kb import KnownBoundaryGP

LEAST_COVERAGE = 0.85


@dataclass
class Record:
    """One problem. `errors` has one entry a design. `width` is the RMS stated standard deviation over the RMSE."""

    name: str
    inputs: int
    runs: int
    peers: dict[str, float]
    error: float
    errors: list[float]
    coverage: float
    width: float
    seconds: float
    time_ratio: float

    @property
    def best_peer(self):
        return min(self.peers, key=self.peers.get)

    @property
    def gain(self):
        return self.peers[self.best_peer] / self.error

    @property
    def solved_by_both(self):
        return max(self.error, self.peers[self.best_peer]) <= ERROR_FLOOR

    @property
    def held_out(self):
        return self.name in HELD_OUT


def default_fit(X, y, boundaries, bounds, **options):
    return KnownBoundaryGP(X, y, boundaries, bounds=bounds, **options).fit()


def measure(suite, name, fit, folder, recorded_only):
    with one_thread():
        case = suite.load(name, folder)
        runs, inputs = case.designs[0][0].shape
        peers = peer_errors(case, suite.with_boundaries, recorded_only)
        try:
            return Record(name, inputs, runs, peers, **our_scores(fit, case, suite.with_boundaries))
        except Exception as error:
            error.add_note(f"While fitting {name} ({suite.title}).")
            raise


def run_suite(suite, fit=default_fit, *, jobs=1, tuning_only=False, recorded_only=False, match="", folder=DATA_FOLDER):
    """A record for each problem of a suite, with `fit(X, y, boundaries, bounds)` giving our fitted model."""
    folder = Path(folder)
    if suite == "real" and not has_real_outputs(folder):
        print(f"Skipping the real outputs: their CSV files are not in {folder}.", file=sys.stderr)
        return []
    names = [name for name in SUITES[suite].names if match in name and not (tuning_only and name in HELD_OUT)]
    return Parallel(jobs)(delayed(measure)(SUITES[suite], name, fit, folder, recorded_only) for name in names)


def summarise(records):
    """A suite's figures by their column titles, or none if no problem counts."""
    counted = [record for record in records if not record.solved_by_both]
    if not counted:
        return {}
    gains = [record.gain for record in counted]
    return {
        "Problems": len(counted),
        "Geometric mean gain": gmean(gains),
        "Median": np.median(gains),
        "Tenth centile": np.quantile(gains, 0.1),
        "Worst": min(gains),
        f"Share that cover under {LEAST_COVERAGE}": np.mean([record.coverage < LEAST_COVERAGE for record in counted]),
        "Interval width": np.median([record.width for record in counted]),
        "Fit time over BoTorch's": np.median([record.time_ratio for record in counted]),
    }


def figure(value):
    if isinstance(value, int) or value >= 100:
        return f"{value:.0f}"
    return f"{value:.2g}" if 0 < value < 0.01 else f"{value:.2f}"


def print_summary(groups):
    """One row for each title and its records."""
    summaries = {title: summary for title, records in groups.items() if (summary := summarise(records))}
    if summaries:
        header("Gains over the best peer", "Suite", *next(iter(summaries.values())))
    for title, summary in summaries.items():
        row(title, *map(figure, summary.values()))


def print_problems(title, records):
    columns = "Our error", "Best peer", "Its error", "Gain", "Coverage", "Interval width", "Fit seconds"
    header(title, "Problem", "Inputs", "Runs", *columns)
    for record in records:
        row(
            record.name + " (held out)" * record.held_out,
            record.inputs,
            record.runs,
            f"{record.error:.2g}",
            record.best_peer,
            f"{record.peers[record.best_peer]:.2g}",
            "both solve it" if record.solved_by_both else figure(record.gain),
            *map(figure, (record.coverage, record.width, record.seconds)),
        )


def print_costs(groups):
    """What a correct boundary costs: our error with it over ours without it."""
    for told, untold in (("physical", "physical-plain"), ("uq", "uq-plain")):
        pairs = zip(groups.get(SUITES[told].title, ()), groups.get(SUITES[untold].title, ()), strict=False)
        if costs := {first.name: first.error / second.error for first, second in pairs}:
            worst = ", ".join(f"{name} {costs[name]:.2f}" for name in sorted(costs, key=costs.get, reverse=True)[:6])
            print(f"\n{SUITES[told].title}, over none: median {np.median([*costs.values()]):.2f}; highest {worst}.")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--problems", action="store_true", help="also print a row for each problem")
    parser.add_argument("--match", default="", help="only the problems with this in their name")
    parser.add_argument("--tuning-only", action="store_true", help="leave out the held-out simulators")
    parser.add_argument("--recorded-only", action="store_true", help="run no peers where errors are recorded")
    parser.add_argument("--jobs", type=int, default=-1, help="worker processes (default: one for each core)")
    parser.add_argument("--options", type=json.loads, default={}, help="keywords for KnownBoundaryGP, as JSON")
    parser.add_argument(
        "--data",
        dest="folder",
        default=DATA_FOLDER,
        help="the folder of real outputs and recorded errors (default: $KB_BENCHMARK_DATA, or ../shared/data)",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is named {', '.join(sorted(unknown))}. Choose from {', '.join(SUITES)}.")
    return arguments


def main(suites, problems, options, **settings):
    groups = {}
    for suite in suites or SUITES:
        title = SUITES[suite].title
        groups[title] = records = run_suite(suite, partial(default_fit, **options), **settings)
        if any(record.held_out for record in records):
            groups[f"{title}: tuning"] = [record for record in records if not record.held_out]
            groups[f"{title}: held out"] = [record for record in records if record.held_out]
        if problems and records:
            print_problems(title, records)
    print_summary(groups)
    print_costs(groups)


if __name__ == "__main__":
    main(**vars(parse_arguments()))
