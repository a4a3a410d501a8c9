"""A quick design loop, and ways to disturb it."""

from itertools import count
from pathlib import Path

import torch
from helpers import Recorder, points, unit_box
from simulators import smooth

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.design import sequential_design

EDGE = KnownBoundary({0: 0.0}, 0.0)
FIXED = {"bounds": unit_box(2), "kernel": "rbf", "lengthscale": 0.3, "outputscale": 1.0}


def loop(simulator, n, batch_size=1, executor=None, checkpoint=None, model=None):
    model = model or KnownBoundaryGP(None, None, [EDGE], **FIXED)
    return sequential_design(model, simulator, n, batch_size, executor, checkpoint, mc_points=points(64, 2))


def resume(n, checkpoint, model=None):
    """The number of runs in the finished model, and the inputs that had to be run for it."""
    recorder = Recorder(smooth)
    model = loop(recorder, n, n, None, checkpoint, model)
    return len(model.train_targets), [x[0].tolist() for x in recorder.calls]


def scripted(*steps):
    """A simulator that takes one step per call, and then repeats the last."""
    calls = count()
    return lambda x, **options: steps[min(next(calls), len(steps) - 1)](x, **options)


def raising(error):
    def step(*arguments, **options):
        raise error

    return step


def finished_in(path):
    return sum("value" in entry for entry in torch.load(path)["entries"]) if path.exists() else 0


def on_write(monkeypatch, finished, action):
    """Act once, just before the first checkpoint that holds this many finished runs goes into place."""
    replace, pending = Path.replace, [action]

    def disturbed(partial, target):
        if pending and partial.suffix == ".partial" and finished_in(partial) >= finished:
            pending.pop()()
        return replace(partial, target)

    monkeypatch.setattr(Path, "replace", disturbed)
