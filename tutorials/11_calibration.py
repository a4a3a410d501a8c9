# %% [markdown]
# # Calibrating a simulator
#
# A drug's level in the blood has been measured at six times. Which rates of absorption and clearance, and which volume,
# fit those measurements? The question itself chooses the 24 runs.

# %%
import numpy as np

from gpytorch_kb import KnownBoundaryGP, plotting
from gpytorch_kb.analysis import Calibration
from gpytorch_kb.design import sequential_design

hours = np.array([0.5, 1, 2, 4, 6, 10])


def simulator(run):
    absorption, clearance, volume = run[0].numpy()
    scale = 100 / volume * absorption / (absorption - clearance)
    return scale * (np.exp(-clearance * hours) - np.exp(-absorption * hours))


question = Calibration(observed=[3.6, 5.0, 5.3, 3.4, 2.1, 0.7], variance=0.15**2)
bounds = {"absorption": (0.6, 3), "clearance": (0.05, 0.5), "volume": (5, 20)}
empty = KnownBoundaryGP(None, np.empty((0, 6)), bounds=bounds, average=False)
model = sequential_design(empty, simulator, 24, batch_size=8, goal=question)
posterior = question.posterior(model)
print(posterior)
plotting.plot_posterior(posterior)
assert not posterior.findings

# %% [markdown]
# The volume and the clearance trade off against each other. The summary would say if the emulator's own uncertainty
# still mattered, or if no parameters fitted.
