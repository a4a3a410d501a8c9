"""The models and the design behind the files in tests/fixtures, which version 0.1.0 wrote by running this file."""

import json
from pathlib import Path

import pandas as pd
import torch
from helpers import points, unit_box
from oracle import Wave

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.design import sequential_design

DATA = Path(__file__).parent / "fixtures"
WAVE, X, NEW = Wave(2), points(12, 2), points(6, 2, 1)
EDGE = [WAVE.boundary({0: 0.0})]


def decay(x):
    return torch.exp(-3 * x[:, 0] * x[:, 1]) / (0.3 + x[:, 1])


def layer(x):
    return torch.sin(2 * x.sum(1)) + 2 * (x[:, 1] - 0.4).abs() * torch.exp(-100 * x[:, 0])


def kinked(x):
    return (x[:, 1] - 0.3 - 0.3 * x[:, 0]).abs() + x[:, 0] ** 2


BOUNDARIES = {
    "default": [KnownBoundary({0: 0.0}, decay), KnownBoundary({1: 1.0}, decay)],
    "matern": [KnownBoundary({0: 0.0}, kinked)],
    "slack": [KnownBoundary({0: 0.0}, layer)],
    "noisy": EDGE,
    "stated_noise": EDGE,
    "gradient": EDGE,
    "named": [KnownBoundary({"drag": 0.0}, WAVE)],
    "outside": [KnownBoundary({0: -0.3}, decay)],
    "grown": [KnownBoundary({0: 0.0}, decay)],
}


def build(name):
    box, known, many = unit_box(2), BOUNDARIES[name], points(30, 2)
    noisy = WAVE(many) + 0.05 * torch.sin(1e4 * many.sum(1))
    if name == "grown":
        more = X.new_tensor([[1.2, 0.5], [0.002, 0.3]])
        return KnownBoundaryGP(X, decay(X), known, bounds=box).fit().condition_on_observations(more, decay(more) + 1e-3)
    return {
        "default": lambda: KnownBoundaryGP(X, decay(X), known, bounds=box),
        "matern": lambda: KnownBoundaryGP(many, kinked(many), known, bounds=box),
        "slack": lambda: KnownBoundaryGP(many, layer(many), known, bounds=box),
        "noisy": lambda: KnownBoundaryGP(many, noisy, known, bounds=box, train_Yvar="infer"),
        "stated_noise": lambda: KnownBoundaryGP(many, noisy, known, bounds=box, train_Yvar=1e-3, trend="linear"),
        "gradient": lambda: KnownBoundaryGP(X[:5], WAVE(X[:5]), known, bounds=box, train_dY=WAVE.gradient(X[:5])),
        "named": lambda: KnownBoundaryGP(pd.DataFrame(X.numpy(), columns=["drag", "speed"]), WAVE(X), known),
        "outside": lambda: KnownBoundaryGP(X, decay(X), known, bounds=box),
    }[name]().fit()


def summary(model):
    inside = model.bounds[0] + NEW * (model.bounds[1] - model.bounds[0])
    found = [model.predict(inside), model.predict(inside, (1,))]
    return torch.stack([torch.stack([p.mean, p.stddev, *p.interval(0.99)]) for p in found]).tolist()


def design_start():
    return KnownBoundaryGP(X[:3], WAVE(X[:3]), EDGE, bounds=unit_box(2), kernel="rbf")


def write_checkpoint():
    """Six runs proposed: a value, a failure, a value with its gradient, a value, and two that never finished."""
    outcomes = iter([WAVE, lambda x: 1 / 0, lambda x: (WAVE(x), WAVE.gradient(x)), WAVE, None])

    def simulator(x):
        if (outcome := next(outcomes)) is None:
            raise KeyboardInterrupt
        return outcome(x)

    try:
        sequential_design(design_start(), simulator, 6, 3, checkpoint=DATA / "checkpoint_v1.pt")
    except KeyboardInterrupt:
        return


if __name__ == "__main__":
    models = {name: build(name) for name in BOUNDARIES}
    for name, model in models.items():
        model.save(DATA / f"{name}_v1.pt")
    (DATA / "predictions_v1.json").write_text(json.dumps({name: summary(model) for name, model in models.items()}))
    write_checkpoint()
