"""Error per simulator run, beside the peers. Run: python benchmarks/accuracy.py [part of a problem's name]

The first run takes about an hour and a half, nearly all in the peers. Their scores are then kept in benchmarks/.cache.
"""

import sys
from functools import partial

import numpy as np
from peers import PEERS, PLAIN_PEERS
from problems import PROBLEMS
from scipy.stats import gmean
from timing import header, row
from trials import DESIGNS, fresh_runs, peer_score, run_counts, runs, score

from gpytorch_kb import KnownBoundaryGP


def ours(X, y, problem, with_boundaries=True):
    model = KnownBoundaryGP(X, y, problem.boundaries if with_boundaries else (), bounds=problem.bounds).fit()

    def predict(points):
        found = model.predict(points)
        return found.mean.numpy(), found.variance.numpy()

    return predict


def medians(scores):
    return {key: np.median([one[key] for one in scores]) for key in scores[0]}


def compare(name, count):
    problem, seeds = PROBLEMS[name], range(DESIGNS)
    found = {peer: medians([peer_score(peer, name, count, seed) for seed in seeds]) for peer in PEERS}
    for label, emulator in (("ours", ours), ("no boundaries", partial(ours, with_boundaries=False))):
        found[label] = medians([score(emulator, problem, runs(name, count, seed), fresh_runs(name)) for seed in seeds])
    best = min(PLAIN_PEERS, key=lambda peer: found[peer]["rmse"])
    gains = {
        label: found[best]["rmse"] / found[label]["rmse"] for label in ("ours", "no boundaries", "boundary samples")
    }
    own, peers_log_score = found["ours"], max(found[peer]["log score"] for peer in PEERS)
    row(
        name + " (held out)" * problem.held_out,
        f"**{count}**" if count == problem.headline_runs else count,
        f"{own['rmse']:.2g}",
        best,
        *(f"{gain:.3g}" if gain >= 10 else f"{gain:.2f}" for gain in gains.values()),
        f"{own['coverage']:.2f} / {found[best]['coverage']:.2f}",
        f"{own['log score']:.1f} / {peers_log_score:.1f}",
        f"{own['seconds']:.2f} / {found[best]['seconds']:.2f}",
    )
    return {**gains, "coverage": own["coverage"], "wins": own["log score"] > peers_log_score}


if __name__ == "__main__":
    columns = ["Gain", "Gain with no boundaries", "Gain of boundary samples", "Coverage", "Log score", "Fit seconds"]
    header("Every problem", "Problem", "Runs", "Our RMSE", "Best plain peer", *columns)
    chosen = [name for name in PROBLEMS if "".join(sys.argv[1:]) in name]
    results = {(name, count): compare(name, count) for name in chosen for count in run_counts(name)}
    groups = {
        "The seven headline cases": [key for key in results if key[1] == PROBLEMS[key[0]].headline_runs],
        "Tuning problems, all sizes": [key for key in results if not PROBLEMS[key[0]].held_out],
        "Held-out problems, all sizes": [key for key in results if PROBLEMS[key[0]].held_out],
        "Everything": list(results),
    }
    header("Geometric means", "Cases", *columns[:3], "Least gain", "Least coverage", "Log score above every peer's")
    for title, keys in groups.items():
        if cases := [results[key] for key in keys]:
            gains = (
                f"{gmean([case[label] for case in cases]):.2f}"
                for label in ("ours", "no boundaries", "boundary samples")
            )
            least = (f"{min(case[label] for case in cases):.2f}" for label in ("ours", "coverage"))
            row(title, *gains, *least, f"{sum(case['wins'] for case in cases)} of {len(cases)}")
