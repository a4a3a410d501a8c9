"""Our fit and the peers on one case. An error is the RMSE over the truth's standard deviation."""

import hashlib
import time
import warnings
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from peers import PEERS, botorch
from suites import remember
from threadpoolctl import threadpool_limits

ERROR_FLOOR = 1e-4


@contextmanager
def one_thread():
    """With one thread, processor time measures a fit fairly even on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            yield
    finally:
        torch.set_num_threads(threads)


def to_unit(X, bounds):
    return (X - bounds[0]) / (bounds[1] - bounds[0])


def relative_error(mean, truth):
    error = np.sqrt(np.mean((mean - truth) ** 2)) / truth.std()
    return float(error) if np.isfinite(error) else np.inf


def median_error(errors):
    return max(float(np.median(errors)), ERROR_FLOOR)


@remember(ignore=["arrays"])
def peer_error(peer, digest, arrays):
    X, y, points, truth = arrays
    with warnings.catch_warnings(action="ignore"):
        predict = PEERS[peer](X, y)
        return relative_error(predict(points), truth) if predict else np.inf


def measured_peer_errors(case, designs):
    """Cached by a digest of the data, so that the cache holds in any checkout and keeps no outside data."""
    errors = {peer: [] for peer in PEERS}
    for X, y in designs:
        arrays = to_unit(X, case.bounds), y, to_unit(case.test[0], case.bounds), case.test[1]
        digest = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
        for peer in PEERS:
            errors[peer].append(peer_error(peer, digest, arrays))
    return {peer: median_error(found) for peer, found in errors.items()}


def peer_errors(case, with_boundaries, recorded_only=False):
    """Every peer's error by its label. A case that has no recorded errors is always measured."""
    settings = [("alone", "", case.designs)]
    if with_boundaries:
        settings.append(("with_samples", " with samples", case.designs_with_samples))
    errors = {}
    for key, suffix, designs in settings:
        recorded = case.recorded.get(key, {})
        errors |= {f"{peer}{suffix} (recorded)": max(error, ERROR_FLOOR) for peer, error in recorded.items()}
        if not (recorded and recorded_only):
            errors |= {peer + suffix: error for peer, error in measured_peer_errors(case, designs).items()}
    return errors


@cache
def warm_up_botorch():
    """A process's first fit spends seconds on imports."""
    X = np.linspace(0, 1, 5)
    botorch(X[:, None], X**2)


def timed(job, *arguments):
    start = time.process_time()
    return job(*arguments), time.process_time() - start


def score(fit, runs, boundaries, case):
    model, seconds = timed(fit, *runs, boundaries, case.bounds)
    points, truth = case.test
    prediction = model.predict(points)
    lower, upper = (np.asarray(end) for end in prediction.interval(0.95))
    error = relative_error(np.asarray(prediction.mean), truth)
    stated_error = np.sqrt(np.mean(np.asarray(prediction.stddev) ** 2)) / truth.std()
    coverage = np.mean((lower <= truth) & (truth <= upper))
    return error, coverage, stated_error / max(error, np.finfo(float).eps), seconds


def our_scores(fit, case, with_boundaries):
    """Medians over the designs. The time ratio is for the last, on which BoTorch is fitted afresh."""
    warm_up_botorch()
    boundaries = case.boundaries if with_boundaries else []
    errors, coverages, widths, seconds = np.array([score(fit, runs, boundaries, case) for runs in case.designs]).T
    X, y = case.designs[-1]
    with warnings.catch_warnings(action="ignore"):
        _, botorch_seconds = timed(botorch, to_unit(X, case.bounds), y)
    return {
        "error": median_error(errors),
        "errors": errors.tolist(),
        "coverage": float(np.median(coverages)),
        "width": float(np.median(widths)),
        "seconds": float(np.median(seconds)),
        "time_ratio": float(seconds[-1] / botorch_seconds),
    }
