# %% [markdown]
# # Arabidopsis, from design to history matching
#
# The simulator integrates a model of hormone signalling in a plant's root. It is solvable by hand where the rate k6
# or k8 is zero. Design 60 runs, fit, and validate on runs that the emulator has not seen.

# %%
import pandas as pd
from SALib.analyze import sobol as analyse
from SALib.sample import sobol as sample

from gpytorch_kb import KnownBoundaryGP, plotting
from gpytorch_kb.design import integrated_variance, maximin_latin_hypercube, v_optimal
from gpytorch_kb.diagnostics import implausibility, validate
from gpytorch_kb.test_functions import Arabidopsis

simulator = Arabidopsis()
names, bounds = list(simulator.input_names), simulator.bounds
X = v_optimal(KnownBoundaryGP(None, None, simulator.boundaries, bounds=bounds).fit(), 60)
runs = pd.DataFrame(X.numpy(), columns=names)
model = KnownBoundaryGP(runs, simulator(X), simulator.boundaries, bounds=bounds).fit()

fresh = maximin_latin_hypercube(bounds, 100, seed=1)
report = validate(model, fresh, simulator(fresh))
print(report)
assert report.rmse < 0.15
axes = plotting.plot_validation(report)
axes = plotting.plot_slice(model, columns=("k6", "k8"), truth=simulator, resolution=30)

# %% [markdown]
# The emulator is cheap enough for Sobol indices, here through SALib.

# %%
space = {"num_vars": 6, "names": names, "bounds": bounds.T.tolist()}
points = sample.sample(space, 1024, calc_second_order=False, seed=0)
indices = analyse.analyze(space, model.predict(points).mean.numpy(), calc_second_order=False, seed=0)
print(pd.Series(indices["ST"], names, name="total effect").round(2).to_string())

# %% [markdown]
# Suppose that log PLSp was measured as 0.5, with a standard deviation of 0.05, and that the simulator may be as far
# again from the plant. History matching rules out the inputs that are more than three standard deviations away. The
# next wave of runs is designed to teach the most about those that remain, whether or not it lies among them.

# %%
kept = points[implausibility(model, points, 0.5, observation_variance=0.05**2, discrepancy_variance=0.05**2) < 3]
wave = v_optimal(model, 10, mc_points=kept)
ratio = integrated_variance(model, wave, mc_points=kept) / integrated_variance(model, mc_points=kept)
print(f"{len(kept) / len(points):.0%} of the space remains, and ten more runs leave {ratio:.0%} of its variance")
assert ratio < 0.8
