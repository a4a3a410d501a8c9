# %% [markdown]
# # A first boundary
#
# What does knowing the simulator on an edge do to an emulator? This is the two-input example of Vernon, Jackson
# and Cumming, with their hyperparameters, before any run has been made.

# %%
import math

from matplotlib import pyplot

from gpytorch_kb import KnownBoundary, KnownBoundaryGP, plotting
from gpytorch_kb.design import maximin_latin_hypercube
from gpytorch_kb.diagnostics import validate
from gpytorch_kb.test_functions import Toy2D

simulator = Toy2D()
papers = {"bounds": simulator.bounds, "trend": 0.0, "lengthscale": 0.4 / 2**0.5, "outputscale": 1.0}

figure, rows = pyplot.subplots(3, 3, figsize=(12, 9.5), layout="constrained")
for case, axes in zip(["single", "perpendicular", "parallel"], rows, strict=True):
    prior = KnownBoundaryGP(None, None, Toy2D(case).boundaries, **papers)
    plotting.plot_slice(prior, truth=simulator, axes=axes)

# %% [markdown]
# The standard deviation is zero on each red boundary and grows away from it. A boundary is a position and a
# function of full rows. Now add ten runs, and let `fit` choose the hyperparameters.

# %%
edges = [
    KnownBoundary({0: 0.0}, lambda x: -1.9 * (2 * math.pi * x[:, 1]).sin()),
    KnownBoundary({0: 1.0}, lambda x: -(2 * math.pi * x[:, 1]).sin()),
]
X, fresh = maximin_latin_hypercube(simulator.bounds, 10), maximin_latin_hypercube(simulator.bounds, 200, seed=1)
plain = KnownBoundaryGP(X, simulator(X), bounds=simulator.bounds).fit()
known = KnownBoundaryGP(X, simulator(X), edges, bounds=simulator.bounds).fit()

errors = [validate(model, fresh, simulator(fresh)).rmse for model in (plain, known)]
print(f"RMSE without the edges {errors[0]:.2f}, with them {errors[1]:.2f}")
assert errors[1] < errors[0] / 2
axes = plotting.plot_slice(known, truth=simulator)
