"""The models and the design behind tests/fixtures/format_2, which version 0.2.0 wrote by running this file."""

import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import RBFKernel, RQKernel
from helpers import points, unit_box
from oracle import Wave

from gpytorch_kb import BoundarySamples, KnownBoundary, KnownBoundaryGP
from gpytorch_kb.design import sequential_design

DATA = Path(__file__).parent / "fixtures" / "format_2"
WAVE, X, MANY = Wave(2), points(16, 2), points(40, 2)
TIMES = torch.linspace(0.2, 2, 24, dtype=torch.float64)
WIDE = 60


def decay(x):
    return torch.exp(-3 * x[:, 0] * x[:, 1]) / (0.3 + x[:, 1])


def curve(x):
    return (2 + torch.sin(3 * x[:, 1:] + TIMES)) * torch.exp(-TIMES * x[:, :1] * (1 + x[:, 1:]))


def few(x):
    return torch.stack([decay(x), WAVE(x), x[:, 0] ** 2 + x[:, 1]], 1)


def saturating(x):
    return (1 + x[:, 1]) * (1 - 1 / (1 + 3 * x[:, 0]))


def two_directions(x):
    weights = torch.arange(1, WIDE + 1, dtype=torch.float64)
    return torch.sin(x @ weights.sin() / 4) + torch.exp(x @ weights.cos() / 8)


def layer(x):
    return torch.sin(2 * x.sum(1)) + 2 * (x[:, 1] - 0.4).abs() * torch.exp(-100 * x[:, 0])


def noise(*shape):
    return torch.from_numpy(np.random.default_rng(0).normal(size=shape))


def own_kernel():
    return RBFKernel(active_dims=[0]) * RQKernel(active_dims=[1])


EDGE = KnownBoundary({0: 0.0}, decay)
FUNCTIONS = {
    "one_output": [EDGE],
    "two_faces": [EDGE, KnownBoundary({1: 1.0}, decay)],
    "no_boundary": [],
    "a_few": [KnownBoundary({0: 0.0}, few)],
    "shared_curve": [KnownBoundary({0: 0.0}, curve)],
    "noisy_curve": [],
    "inferred_error": [KnownBoundary({0: 0.0}, lambda x: 0.98 * decay(x), error="infer")],
    "wrong_boundary": [KnownBoundary({0: 0.0}, lambda x: 3 * x[:, 1], error="infer")],
    "stated_error": [KnownBoundary({0: 0.0}, lambda x: decay(x) + 0.01, error=0.01)],
    "samples": [],
    "limit": [KnownBoundary({0: math.inf}, lambda x: 1 + x[:, 1])],
    "wide_gradients": [],
    "gradients": [EDGE],
    "noticed_noise": [],
    "noisy_gradients": [],
    "thin_layer": [KnownBoundary({0: 0.0}, layer)],
    "no_logs": [],
    "logs": [],
    "grid": [],
    "named_kernel": [KnownBoundary({"drag": 0.0}, decay)],
    "own_kernel": [EDGE],
    "grown": [EDGE],
}
"""For each file, the boundaries that `load` needs."""


def _unfitted(name):
    box, known = unit_box(2), FUNCTIONS[name]
    if name == "a_few":
        return KnownBoundaryGP(X, pd.DataFrame(few(X).numpy(), columns=[*"uvw"]), known, bounds=box)
    if name == "shared_curve":
        return KnownBoundaryGP(X, curve(X), known, bounds=box)
    if name == "noisy_curve":
        return KnownBoundaryGP(MANY, curve(MANY) + 0.03 * noise(40, 24), bounds=box)
    if name == "samples":
        diagonal = points(10, 1, 3).expand(-1, 2)
        return KnownBoundaryGP(X, decay(X), [EDGE.sampled(box, 25), BoundarySamples(diagonal, decay(diagonal))])
    if name == "limit":
        return KnownBoundaryGP(4 * X, saturating(4 * X), known, bounds=4 * box)
    if name == "wide_gradients":
        runs = points(10, WIDE).requires_grad_()
        (slopes,) = torch.autograd.grad(two_directions(runs).sum(), runs)
        return KnownBoundaryGP(runs, two_directions(runs), bounds=unit_box(WIDE), train_dY=slopes)
    if name == "gradients":
        slopes = torch.func.vmap(torch.func.grad(lambda x: decay(x[None])[0]))(X[:6])
        return KnownBoundaryGP(X[:6], decay(X[:6]), known, bounds=box, train_dY=slopes)
    if name == "noticed_noise":
        return KnownBoundaryGP(MANY, decay(MANY) * (1 + 0.1 * noise(40)), bounds=box)
    if name == "noisy_gradients":
        return KnownBoundaryGP(X, WAVE(X), bounds=box, train_dY=WAVE.gradient(X) + 0.3 * noise(16, 2))
    if name == "thin_layer":
        return KnownBoundaryGP(MANY, layer(MANY), known, bounds=box)
    if name == "no_logs":
        return KnownBoundaryGP(X, decay(X), bounds=box, log_inputs=())
    if name == "logs":
        return KnownBoundaryGP(X + 0.1, decay(X), log_inputs=[1], log_output=True)
    if name == "grid":
        runs = torch.cartesian_prod(*[torch.linspace(0, 1, 4, dtype=torch.float64)] * 2)
        return KnownBoundaryGP(runs, WAVE(runs))
    if name == "named_kernel":
        return KnownBoundaryGP(pd.DataFrame(X.numpy(), columns=["drag", "speed"]), decay(X), known, kernel="matern52")
    if name == "own_kernel":
        return KnownBoundaryGP(X, decay(X), known, bounds=box, kernel=own_kernel())
    return KnownBoundaryGP(X, decay(X), known, bounds=box)


def build(name):
    model = _unfitted(name).fit()
    if name == "grown":
        more = X.new_tensor([[0.9, 0.5], [0.002, 0.3]])
        return model.condition_on_observations(more, decay(more))
    return model


def load(name, path=None):
    kernel = own_kernel() if name == "own_kernel" else None
    return KnownBoundaryGP.load(path or DATA / f"{name}.pt", FUNCTIONS[name], kernel=kernel)


def summary(model):
    """The means and standard deviations of some values, and of slopes where the kernel has them."""
    inside = points(6, model.bounds, 1)
    found = [model.predict(inside), model.predict(inside, observation_noise=True)]
    if isinstance(model.hyperparameters.get("kernel", ""), str):
        found.append(model.predict(inside, (1,)))
    return torch.stack([torch.stack([each.mean, each.stddev]) for each in found]).tolist()


def design_start():
    return KnownBoundaryGP(X[:3], decay(X[:3]), [EDGE], bounds=unit_box(2), kernel="rbf")


def write_checkpoint():
    """Six runs proposed: a value, a failure, two more values, and two that never finished."""
    outcomes = iter([decay, lambda x: 1 / 0, decay, decay, None])

    def simulator(x):
        if (outcome := next(outcomes)) is None:
            raise KeyboardInterrupt
        return outcome(x)

    try:
        sequential_design(design_start(), simulator, 6, 3, checkpoint=DATA / "checkpoint.pt")
    except KeyboardInterrupt:
        (DATA / ".checkpoint.pt.lock").unlink(missing_ok=True)


if __name__ == "__main__":
    for name in FUNCTIONS:
        build(name).save(DATA / f"{name}.pt")
    (DATA / "predictions.json").write_text(json.dumps({name: summary(load(name)) for name in FUNCTIONS}))
    write_checkpoint()
