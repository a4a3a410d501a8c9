# %% [markdown]
# # A whole study: Arabidopsis
#
# The simulator integrates a model of hormone signalling in a plant's root, and gives the logarithms of three
# concentrations. One of them is solvable by hand where the rate k6 or k8 is zero. Design 60 runs, fit, and validate.

# %%
import pandas as pd

from gpytorch_kb import KnownBoundaryGP, plotting
from gpytorch_kb.analysis import HistoryMatch, sobol_indices
from gpytorch_kb.design import maximin_latin_hypercube
from gpytorch_kb.diagnostics import validate
from gpytorch_kb.test_functions import Arabidopsis

simulator = Arabidopsis(outputs=["PLSp", "PLSm", "Ras"])
bounds = pd.DataFrame(simulator.bounds.numpy(), columns=simulator.input_names)
X, fresh = maximin_latin_hypercube(bounds, 60), maximin_latin_hypercube(bounds, 100, seed=1)
Y = pd.DataFrame(simulator(X).numpy(), columns=simulator.output_names)
model = KnownBoundaryGP(X, Y, simulator.boundaries, bounds=bounds).fit()

report = validate(model, fresh, simulator(fresh))
print(report)
assert report.coverage > 0.85
axes = plotting.plot_validation(report["PLSp"])

# %% [markdown]
# Which rates matter to PLSp? The intervals allow for what the runs leave unknown.

# %%
ax = plotting.plot_indices(sobol_indices(model.subset_output(["PLSp"]), n=256))

# %% [markdown]
# Suppose that all three were measured, and that measurement and simulator together may be out by 0.05. The first wave
# rules out most of the inputs. Thirty more runs among those that are left sharpen the second.

# %%
match = HistoryMatch({"PLSp": -0.5, "PLSm": -1.6, "Ras": -0.25}, variance=0.05**2)
print(match.add_wave(model))
more = match.sample(30)
model = model.condition_on_observations(more, simulator(more)).fit()
print(match.add_wave(model))
assert 0 < match.volume() < 0.01
axes = plotting.plot_match(match, ["k4", "k6", "k7", "k8"])

# %% [markdown]
# The file holds everything but the boundaries' functions.

# %%
model.save("arabidopsis.pt")
print(KnownBoundaryGP.load("arabidopsis.pt", simulator.boundaries))
