# %% [markdown]
# # Design, and a BoTorch loop
#
# Runs beside a boundary teach little. A warped Latin hypercube moves away from it, and a V-optimal design minimises
# the mean variance outright. Before the first run, `fit` learns the hyperparameters from the boundaries alone.

# %%
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.optim import optimize_acqf
from matplotlib import pyplot

from gpytorch_kb import KnownBoundaryGP, plotting
from gpytorch_kb.acquisition import best_on_boundaries
from gpytorch_kb.design import integrated_variance, maximin_latin_hypercube, v_optimal, warped_latin_hypercube
from gpytorch_kb.test_functions import Toy2D

torch.manual_seed(0)
simulator = Toy2D("parallel")
empty = KnownBoundaryGP(None, None, simulator.boundaries, bounds=simulator.bounds).fit()
designs = {
    "Latin hypercube": maximin_latin_hypercube(simulator.bounds, 10),
    "Warped": warped_latin_hypercube(empty, 10),
    "V-optimal": v_optimal(empty, 10),
}
figure, axes = pyplot.subplots(1, 3, figsize=(11, 3.6), layout="constrained")
for (name, design), ax in zip(designs.items(), axes, strict=True):
    plotting.plot_design(empty, design, ax=ax).set_title(f"{name}: variance {integrated_variance(empty, design):.2g}")

# %% [markdown]
# To BoTorch the emulator is an ordinary model. An acquisition function does not know that the boundaries are free,
# so count their best value as already found.

# %%
_, best_known = best_on_boundaries(empty)
X = v_optimal(empty, 4)
Y = simulator(X)
for _ in range(4):
    model = KnownBoundaryGP(X, Y, simulator.boundaries, bounds=simulator.bounds).fit()
    improvement = LogExpectedImprovement(model, best_f=max(best_known, Y.max()))
    new, _ = optimize_acqf(improvement, simulator.bounds, q=1, num_restarts=4, raw_samples=128)
    X, Y = torch.cat([X, new]), torch.cat([Y, simulator(new)])

print(f"best on the boundaries {best_known:.3f}, best run {Y.max():.3f}")
assert abs(best_known - 1.9) < 1e-6  # The true maximum lies on x0 = 0, and cost no run.
