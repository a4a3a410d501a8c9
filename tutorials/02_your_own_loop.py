# %% [markdown]
# # In your own GPyTorch loop
#
# The mean and the kernel are ordinary GPyTorch modules. Give a model both, and train it as usual.

# %%
import gpytorch
import torch

from gpytorch_kb import BoundaryAdjustedKernel, BoundaryEvidence, KnownBoundaryMean, NoiseFreeLikelihood, plotting
from gpytorch_kb.design import maximin_latin_hypercube
from gpytorch_kb.test_functions import Toy2D

simulator = Toy2D("parallel")
X = maximin_latin_hypercube(simulator.bounds, 10)
y = simulator(X)


class Model(gpytorch.models.ExactGP):
    def __init__(self):
        super().__init__(X, y, NoiseFreeLikelihood(y))
        base = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=2))
        self.covar_module = BoundaryAdjustedKernel(base, simulator.boundaries)
        self.mean_module = KnownBoundaryMean(gpytorch.means.ZeroMean(), self.covar_module)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


# %% [markdown]
# The likelihood of the runs ignores what the boundaries say about the lengthscales. `BoundaryEvidence` adds that to
# the loss. GPyTorch's loss is per run, so divide by their number.

# %%
model = Model().double()
mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
evidence = BoundaryEvidence(model.covar_module, simulator.bounds)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
for _ in range(100):
    optimizer.zero_grad()
    loss = -mll(model(X), y) - evidence() / len(y)
    loss.backward()
    optimizer.step()

on_edge = simulator.boundaries[0].project(X)
assert torch.allclose(model.eval()(on_edge).mean, simulator(on_edge))
print("lengthscales", model.covar_module.lengthscale.detach().numpy().round(2))
axes = plotting.plot_slice(model, truth=simulator, bounds=simulator.bounds)
