# %% [markdown]
# # Derivatives, and whether an adjoint pays
#
# Stephenson's example has five runs of `x + cos x + sin x`. Any fitted model predicts derivatives. One that has
# observed them is much surer of both the function and its slope.

# %%
from matplotlib import pyplot

from gpytorch_kb import KnownBoundaryGP, plotting
from gpytorch_kb.design import integrated_variance, maximin_latin_hypercube, v_optimal
from gpytorch_kb.test_functions import StephensonExample, StephensonToy

simulator = StephensonExample()
X = simulator.design
figure, rows = pyplot.subplots(2, 2, figsize=(10, 6.5), layout="constrained")
for gradients, title, axes in zip([None, simulator.gradient(X)], ["Values", "Values and slopes"], rows.T, strict=True):
    model = KnownBoundaryGP(X, simulator(X), bounds=simulator.bounds, train_dY=gradients, trend="linear").fit()
    plotting.plot_band(model, truth=simulator, ax=axes[0]).set_title(title)
    plotting.plot_band(model, wrt=(0,), truth=simulator.gradient, ax=axes[1])

# %% [markdown]
# An adjoint run costs more than a plain one. `integrated_variance` needs no outputs, so the two can be compared
# before paying for either. Fit a pilot, then plan both ways. Here an adjoint run costs two plain ones.

# %%
borehole = StephensonToy(5)
X = maximin_latin_hypercube(borehole.bounds, 10)
pilot = KnownBoundaryGP(X, borehole(X), bounds=borehole.bounds, kernel="matern52").fit()

plain = integrated_variance(pilot, v_optimal(pilot, 10))
adjoint = integrated_variance(pilot, v_optimal(pilot, 5, gradients=True), gradients=True)
print(f"expected RMSE after 10 plain runs {plain.sqrt():.2f}, after 5 adjoint runs {adjoint.sqrt():.2f}")
assert max(plain, adjoint) < integrated_variance(pilot)
