"""What a design for the default fit plans with, since it cannot know what that fit will choose."""

from typing import Any

from scipy.special import ndtri
from scipy.stats import qmc

from gpytorch_kb.boundaries import KnownBoundary
from gpytorch_kb.boundaries.layout import Layout
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.hyperparameters import Hyperparameters
from gpytorch_kb.processes.gaussian import FIT_NUGGET
from gpytorch_kb.processes.posterior import Posterior, condition
from gpytorch_kb.processes.process import Process
from gpytorch_kb.processes.stacked import Stacked
from gpytorch_kb.state.current import ModelState

GUESSES = 8
"""Their lengthscales, warps and amplitudes scatter widely about those that suit a typical simulator."""


def _guesses(state: ModelState, seed: int) -> Process:
    """A batch of GPs that might suit the simulator, given where the runs are, and not what they gave."""
    data, pool = state.data, state.pool()
    width, dim, one = pool.box.diff(dim=0)[0], data.boundaries.dim, pool.box.new_ones(1)
    quantiles = qmc.LatinHypercube(3 * dim, scramble=False, rng=seed).random(GUESSES)
    lengths, stretches, growths = width.new_tensor(ndtri(quantiles)).view(GUESSES, 3, dim).unbind(1)
    values = {
        "lengthscale": 0.5 * dim**0.5 * width * (0.4 * lengths).exp(),
        "stretch": pool.log_stretch * (pool.limits == 0) + 2.5 * stretches * ~pool.logged,
        "growth": 0.3 * growths,
        "outputscale": one * data.scales.spread**2,
    }
    values |= {"limits": pool.limits} if pool.limits.any() else {}
    values |= (
        {"departure": 0 * one, "approach": 3 + 0 * width}
        if pool.has_faces and not any(b.wrt for b in data.layout.given)
        else {}
    )
    layout = Layout([KnownBoundary(b.fixed, 0.0, b.wrt) for b in data.layout.boundaries])
    blank = TrainingData.at_scales(data.runs, layout, "constant", data.scales, None, data.new_variance)
    hyper = Hyperparameters("multiquadric", values, pool.box)
    process = hyper.process(blank, Posterior(hyper.prior(blank, hyper.variance), nugget=FIT_NUGGET))
    rows = data.observations
    noise = rows.floor + rows.variance.nan_to_num(state.new_noise().item())
    return condition(process, rows.rows, None, noise) if len(rows) else process


def planning_process(source: Any, seed: int) -> Process:
    """A batch of guesses, until the default fit has enough rows to be believed."""
    if not isinstance(source, ModelState) or "shape" not in source.stored.options.free or source.fantasies:
        return source.process()
    rows = source.data.observations
    believed = source.stored.fitted and (rows.source < 0).sum() >= 2 * source.X.shape[1] + 2
    return source.process() if believed or len(rows) >= 500 else Stacked([_guesses(source, seed)], [range(GUESSES)])
