"""The suites of the accuracy benchmark: each problem's runs, its test points and the peers' recorded errors."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import uqtestfuns
from joblib import Memory
from problems import PHYSICAL
from scipy.stats import qmc
from simulators.problem import from_numpy, on_boundary

DATA_FOLDER = Path(os.environ.get("KB_BENCHMARK_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))
SEEDS = range(3)
remember = Memory(Path(__file__).parent / ".cache", verbose=0).cache

# Each function of uqtestfuns 0.7 is known where this column, the most influential with a finite face, is least.
# fmt: off
UQ_FACES = {
    "Alemazkoor20D": 1, "Alemazkoor2D": 0, "Borehole": 0, "CantileverBeam2D": 1, "Cheng2D": 1,
    "ConvexFailDomain": 1, "DampedOscillator": 3, "Dette8D": 2, "DetteCurved": 2, "DetteExp": 1, "Flood": 1,
    "FourBranch": 1, "Franke1": 1, "Franke2": 1, "Franke3": 1, "Franke4": 0, "Franke5": 0, "Franke6": 0,
    "Friedman10D": 1, "Friedman6D": 1, "GaytonHat": 1, "HyperSphere": 1, "Ishigami": 0, "LimNonPoly": 0,
    "LimPoly": 0, "LinkletterDecCoeffs": 0, "LinkletterLinear": 1, "LinkletterSine": 1, "McLainS1": 0,
    "McLainS2": 0, "McLainS3": 0, "McLainS4": 1, "McLainS5": 1, "Moon3D": 0, "OTLCircuit": 1, "OTLCircuit20D": 1,
    "Piston": 1, "Piston20D": 1, "Portfolio3D": 1, "RSCircularBar": 0, "RSCircularPipeCrack": 1,
    "RSDampedOscillator": 7, "RSQuadratic": 1, "RSSpeedReducerShaft": 2, "RobotArm": 5, "SolarCell": 0, "Sulfur": 1,
    "UndampedOscillator": 4, "Webster2D": 1, "Welch20D": 11, "WingWeight": 2,
}
# fmt: on

REAL_OUTPUTS = {
    "humanity": ["day2", "day3", "day4", "day5", "day6"],
    "irsn5d": ["keff"],
    "sir": ["nS", "nI", "nR"],
    "sir_waves": ["nS", "nI", "nR"],
}
"""The files that say which runs to train on."""
SPLIT_AT_RANDOM = {"jetscape": 12, "flyer_plate": 12, "heart_inflation": 6, "ato": 1}
"""The other files, with their numbers of outputs. That of "ato" is the mean of its replicates."""


@dataclass
class Case:
    """Runs are pairs (X, y). `recorded` holds the errors of peers, under "alone", "with_samples" and "by_hand"."""

    bounds: np.ndarray
    designs: list
    tests: list
    """One for each design."""
    boundaries: list = field(default_factory=list)
    designs_with_samples: list = field(default_factory=list)
    recorded: dict = field(default_factory=dict)


def from_unit(unit, bounds):
    return (1 - unit) * bounds[0] + unit * bounds[1]


def with_samples(runs, problem, seed):
    """What users do without this package: add 4 d points of each boundary to the runs."""
    dim = problem.bounds.shape[1]
    sampler = qmc.LatinHypercube(dim, seed=100 + seed)
    samples = [on_boundary(each, from_unit(sampler.random(4 * dim), problem.bounds)) for each in problem.boundaries]
    return tuple(np.concatenate(parts) for parts in zip(runs, *samples, strict=True))


@remember(ignore=["problem"])
def simulated(name, bounds, problem):
    """The designs, the same with samples of the boundaries, and the test runs."""
    dim = bounds.shape[1]
    units = [qmc.LatinHypercube(dim, seed=seed, optimization="random-cd").random(min(10 * dim, 120)) for seed in SEEDS]
    points = [from_unit(unit, bounds) for unit in (*units, qmc.Sobol(dim, seed=99).random(512))]
    *designs, test = [(X, problem.simulate(X)) for X in points]
    return designs, [with_samples(runs, problem, seed) for seed, runs in zip(SEEDS, designs, strict=True)], test


def simulated_case(name, problem, recorded):
    designs, designs_with_samples, test = simulated(name, problem.bounds, problem)
    return Case(problem.bounds, designs, [test] * len(designs), problem.boundaries, designs_with_samples, recorded)


def read_recorded(path, name):
    return json.loads(path.read_text()).get(name, {}) if path.exists() else {}


def physical_case(name, _folder):
    return simulated_case(name, PHYSICAL[name], {})


def uq_range(marginal):
    if marginal.distribution == "uniform":
        return marginal.lower, marginal.upper
    return marginal.icdf(np.array([0.001, 0.999]))


def uq_case(name, folder):
    function = getattr(uqtestfuns, name)()
    ranges = np.array([uq_range(marginal) for marginal in function.prob_input.marginals])

    def simulate(unit):
        return function(from_unit(unit, ranges.T))

    problem = from_numpy(simulate, [(0, 1)] * len(ranges), [({UQ_FACES[name]: 0}, simulate)])
    return simulated_case(name, problem, read_recorded(folder / "uq_peer_errors.json", name))


def read_table(folder, source):
    return np.genfromtxt(folder / f"{source}.csv", delimiter=",", names=True, dtype=None, encoding="utf-8")


def inputs_and_outputs(table):
    return (np.column_stack([table[c] for c in table.dtype.names if c.startswith(kind)]) for kind in ("x_", "y_"))


def random_splits(X):
    """Flags for the rows to train on."""
    count = min(10 * X.shape[1], int(0.7 * len(X)))
    return [np.random.default_rng(seed).permutation(len(X)) < count for seed in SEEDS]


def randomly_split_case(source, number, folder):
    X, Y = inputs_and_outputs(read_table(folder, source))
    X, y, splits = X.astype(float), Y.mean(1) if source == "ato" else Y[:, number - 1], random_splits(X)
    designs = [(X[train], y[train]) for train in splits]
    tests = [(X[~train], y[~train]) for train in splits]
    return Case(np.array([X.min(0), X.max(0)]), designs, tests)


def real_case(name, folder):
    """With one design if the file splits its runs. The bounds are then the ranges of that design."""
    source, output = name.split()
    if source in SPLIT_AT_RANDOM:
        return randomly_split_case(source, int(output), folder)
    table = read_table(folder, source)
    inputs = [column for column in table.dtype.names if column not in (*REAL_OUTPUTS[source], "split")]
    X = np.column_stack([table[column] for column in inputs])
    y = table[output]
    train = table["split"] == "train"
    index = REAL_OUTPUTS[source].index(output)
    rmses = read_recorded(folder / "peer_rmse.json", source)
    recorded = {"alone": {peer: rmse[index] / y[~train].std() for peer, rmse in rmses.items()}} if rmses else {}
    bounds = np.array([X[train].min(0), X[train].max(0)])
    return Case(bounds, [(X[train], y[train])], [(X[~train], y[~train])], recorded=recorded)


def has_real_outputs(folder):
    return all((folder / f"{source}.csv").exists() for source in (*REAL_OUTPUTS, *SPLIT_AT_RANDOM))


@dataclass
class Suite:
    title: str
    names: list[str]
    load: Callable[[str, Path], Case]
    with_boundaries: bool = False


REAL_NAMES = [f"{source} {output}" for source, outputs in REAL_OUTPUTS.items() for output in outputs]
REAL_NAMES += [f"{source} {number + 1}" for source, count in SPLIT_AT_RANDOM.items() for number in range(count)]
SUITES = {
    "uq": Suite("uqtestfuns, with the face", list(UQ_FACES), uq_case, with_boundaries=True),
    "uq-plain": Suite("uqtestfuns, no boundary", list(UQ_FACES), uq_case),
    "physical": Suite("Physical simulators, with boundaries", list(PHYSICAL), physical_case, with_boundaries=True),
    "physical-plain": Suite("Physical simulators, no boundary", list(PHYSICAL), physical_case),
    "real": Suite("Real outputs", REAL_NAMES, real_case),
}
