"""One emulator on one design of one problem. Simulator runs and the peers' scores are kept on disk."""

import time
import warnings
from pathlib import Path

import numpy as np
from joblib import Memory
from peers import PEERS
from problems import PROBLEMS
from scipy.stats import qmc

DESIGNS = 7
remember = Memory(Path(__file__).parent / ".cache", verbose=0).cache


def run_counts(name):
    dim = PROBLEMS[name].bounds.shape[1]
    return sorted({5 * dim, 10 * dim, 20 * dim, PROBLEMS[name].headline_runs or 5 * dim})


@remember
def runs(name, count, seed):
    problem = PROBLEMS[name]
    X = qmc.scale(qmc.LatinHypercube(problem.bounds.shape[1], rng=seed).random(count), *problem.bounds)
    return X, problem.simulate(X)


def fresh_runs(name):
    return runs(name, 2000, 1000)


def score(emulator, problem, train, test):
    start = time.perf_counter()
    predict = emulator(*train, problem)
    seconds = time.perf_counter() - start
    mean, variance = predict(test[0])
    error, variance = mean - test[1], np.maximum(variance, 1e-30)
    return {
        "rmse": np.sqrt(np.mean(error**2)),
        "coverage": np.mean(error**2 <= 1.96**2 * variance),
        "log score": -np.mean(np.log(2 * np.pi * variance) + error**2 / variance) / 2,
        "seconds": seconds,
    }


@remember
def peer_score(peer, name, count, seed):
    with warnings.catch_warnings(action="ignore"):
        return score(PEERS[peer], PROBLEMS[name], runs(name, count, seed), fresh_runs(name))
