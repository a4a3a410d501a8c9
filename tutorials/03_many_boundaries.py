# %% [markdown]
# # Many boundaries of differing dimension
#
# A boundary may fix any number of inputs. Here `sin(x0 exp(-x1)) + cos(x2)` is known on two lines and a plane. It is
# also symmetric about x2 = 0, so its slope across that plane is zero.

# %%
from math import pi

import torch
from matplotlib import pyplot

from gpytorch_kb import KnownBoundary, KnownBoundaryGP, plotting
from gpytorch_kb.design import integrated_variance
from gpytorch_kb.test_functions import Toy3D

simulator = Toy3D()
boundaries = [
    KnownBoundary({1: 0.0, 2: 0.0}, lambda x: x[:, 0].sin() + 1),
    KnownBoundary({1: 0.0, 2: -pi}, lambda x: x[:, 0].sin() - 1),
    KnownBoundary({0: 0.0}, lambda x: x[:, 2].cos()),
    KnownBoundary({2: 0.0}, 0.0, wrt=(2,)),
]
options = {"bounds": simulator.bounds, "trend": 0.0, "lengthscale": [2.2, 0.28, 2.2], "outputscale": 2.0}
models = [KnownBoundaryGP(None, None, boundaries[:count], **options) for count in range(5)]
variances = [integrated_variance(model).item() for model in models]
print("mean variance as boundaries are added:", [round(variance, 2) for variance in variances])
assert variances == sorted(variances, reverse=True)

# %% [markdown]
# The slice x1 = 0 holds both lines. The slice x1 = -pi / 8 meets only the planes, and still gains from the lines
# nearby. A dashed boundary is one on which a derivative is known.

# %%
figure, rows = pyplot.subplots(2, 3, figsize=(12, 6.5), layout="constrained")
for x1, axes in zip([0.0, -pi / 8], rows, strict=True):
    plotting.plot_slice(models[-1], columns=(0, 2), at={1: x1}, truth=simulator, axes=axes)

slope = models[-1].predict([[1.0, 0.5, 0.0]], wrt=(2,))
assert torch.allclose(slope.mean, torch.zeros(1, dtype=torch.float64), atol=1e-10)
