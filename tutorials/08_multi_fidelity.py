# %% [markdown]
# # A cheap solver as a boundary
#
# Make fidelity an input, and a cheap solver is the simulator itself where that input is 0. Here the output is the share
# of a population that an epidemic has reached by day 30. Fidelity sets the number of time steps, from 12 to 1,200.

# %%
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskMultiFidelityGP
from botorch.models.transforms import Normalize
from gpytorch.mlls import ExactMarginalLogLikelihood

from gpytorch_kb import KnownBoundary, KnownBoundaryGP
from gpytorch_kb.design import maximin_latin_hypercube


def solve(x, steps):
    contact, recovery, ill = x[:, 0], x[:, 1], x[:, 2]
    well = 1 - ill
    for _ in range(steps):
        caught = 30 / steps * contact * well * ill
        well, ill = well - caught, ill + caught - 30 / steps * recovery * ill
    return 1 - well


bounds = torch.tensor([[0.1, 0.05, 0.002, 0.0], [0.5, 0.2, 0.05, 1.0]], dtype=torch.float64)
cheap = KnownBoundary({3: 0.0}, lambda x: solve(x, 12))

X, fresh = maximin_latin_hypercube(bounds, 12), maximin_latin_hypercube(bounds, 300, seed=1)
X[:, 3] = fresh[:, 3] = 1.0  # Every costly run is at full fidelity.
y, truth = solve(X, 1200), solve(fresh, 1200)

# %% [markdown]
# The boundary is called at every prediction. If it is too slow for that, `sampled` calls it once. BoTorch's
# multi-fidelity model gets the same 90 cheap values.

# %%
samples = cheap.sampled(bounds, 90)
models = {
    "12 runs alone": KnownBoundaryGP(X, y, bounds=bounds).fit(),
    "with the cheap solver": KnownBoundaryGP(X, y, [cheap], bounds=bounds).fit(),
    "with 90 samples of it": KnownBoundaryGP(X, y, [samples], bounds=bounds).fit(),
}
torch.manual_seed(0)
both = torch.cat([X, samples.X]), torch.cat([y, samples.y])[:, None]
stock = SingleTaskMultiFidelityGP(*both, data_fidelities=[3], input_transform=Normalize(4, bounds=bounds))
models["SingleTaskMultiFidelityGP"] = fit_gpytorch_mll(ExactMarginalLogLikelihood(stock.likelihood, stock)).model

errors = {name: (model.posterior(fresh).mean[:, 0] - truth).square().mean().sqrt() for name, model in models.items()}
for name, error in {"the cheap solver alone": (solve(fresh, 12) - truth).square().mean().sqrt(), **errors}.items():
    print(f"{name:<28}RMSE {error:.4f}")
assert errors["with 90 samples of it"] < errors["SingleTaskMultiFidelityGP"]
