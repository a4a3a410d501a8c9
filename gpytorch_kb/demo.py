"""Emulate the Arabidopsis model from 60 runs. Run: python -m gpytorch_kb.demo"""

import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.mlls import ExactMarginalLogLikelihood

from gpytorch_kb import KnownBoundaryGP
from gpytorch_kb.design import maximin_latin_hypercube
from gpytorch_kb.design.space import sobol_points
from gpytorch_kb.diagnostics import validate
from gpytorch_kb.test_functions import Arabidopsis

RUNS, FRESH_RUNS = 60, 2000


def main() -> None:
    torch.manual_seed(0)
    simulator = Arabidopsis()
    bounds = simulator.get_buffer("bounds")
    X = maximin_latin_hypercube(bounds, RUNS)
    fresh = sobol_points(bounds, FRESH_RUNS, seed=1)
    Y = simulator(X)
    truth = simulator(fresh)
    stock = SingleTaskGP(X, Y[:, None], input_transform=Normalize(simulator.dim, bounds=bounds))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(stock.likelihood, stock))
    models = {
        "BoTorch's SingleTaskGP": stock,
        "KnownBoundaryGP, no boundaries": KnownBoundaryGP(X, Y, bounds=bounds).fit(),
        "KnownBoundaryGP, k6 = 0 and k8 = 0": KnownBoundaryGP(X, Y, simulator.boundaries, bounds=bounds).fit(),
    }
    print(f"Arabidopsis root model: 6 inputs, {RUNS} runs, tested on {FRESH_RUNS:,} fresh runs.\n")
    print(f"{'Emulator':<36}{'RMSE':>8}{'95% coverage':>15}")
    for name, model in models.items():
        report = validate(model, fresh, truth)
        print(f"{name:<36}{report.rmse:>8.3f}{report.coverage:>15.1%}")


if __name__ == "__main__":
    main()
