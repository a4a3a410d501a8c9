# %% [markdown]
# # Wrapping an outside simulator
#
# A simulator is any function from one run, a `1 x d` tensor, to its value. This one starts a program that gives the
# speed of a falling body after three seconds, from its drag and its starting speed. With no drag, the answer is known.

# %%
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd

from gpytorch_kb import KnownBoundary, KnownBoundaryGP, plotting
from gpytorch_kb.design import sequential_design
from gpytorch_kb.diagnostics import leave_one_out

PROGRAM = """
import sys
drag, speed = map(float, sys.argv[1:])
for _ in range(30_000):
    speed += 1e-4 * (9.81 - drag * speed**2)
print(speed)
"""


def simulator(run):
    return float(subprocess.check_output([sys.executable, "-c", PROGRAM, *map(str, run[0].tolist())]))


vacuum = KnownBoundary.from_frame({"drag": 0.0}, lambda x: x["speed"] + 3 * 9.81)
bounds = pd.DataFrame({"drag": [0.0, 0.02], "speed": [0.0, 30.0]})

# %% [markdown]
# `sequential_design` proposes a batch, runs it on any executor, and refits. Each finished run goes into the
# checkpoint at once, so if the script dies, running it again carries on.

# %%
with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
    empty = KnownBoundaryGP(None, None, [vacuum], bounds=bounds)
    model = sequential_design(empty, simulator, 12, batch_size=4, executor=pool, checkpoint=Path(folder) / "runs.pt")
    model.save(Path(folder) / "fall.pt")
    again = KnownBoundaryGP.load(Path(folder) / "fall.pt", [vacuum])

report = leave_one_out(again)
print(report)
assert report.rmse < 0.5
ax = plotting.plot_band(again, "drag", wrt=("drag",), at={"speed": 10.0})
