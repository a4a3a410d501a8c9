"""What a design for the default fit plans with, since it cannot know what that fit will choose."""

from scipy.special import ndtri
from scipy.stats import qmc
from torch import Tensor

from gpytorch_kb.boundaries import KnownBoundary
from gpytorch_kb.boundaries.layout import Layout
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.hyperparameters import Hyperparameters, declarations
from gpytorch_kb.fitting.pool import Pool
from gpytorch_kb.processes.gaussian import FIT_NUGGET
from gpytorch_kb.processes.posterior import Posterior, condition
from gpytorch_kb.processes.process import Process
from gpytorch_kb.processes.stacked import Stacked
from gpytorch_kb.state.current import ModelState

T = dict(M=8, L=1.5, sl=0.4, st=2.5, gr=0.7, ap=2.0, kernel="multiquadric", share=0.3, dep=True, loo=0.0, mode="mix")


def _guesses(state: ModelState, seed: int) -> Process:
    """A batch of GPs that might suit the simulator, given where the runs are, and not what they gave."""
    data, pool = state.data, Pool(state.data, state.stored.options, declarations(state.data.scales))
    width, dim, M = pool.box.diff(dim=0)[0], data.boundaries.dim, T["M"]
    draws = width.new_tensor(ndtri(qmc.LatinHypercube(3 * dim, scramble=False, rng=seed).random(M))).view(M, 3, dim)
    one = width.new_ones(1)
    values = {
        "lengthscale": T["L"] * (dim / 4) ** 0.5 * width * (T["sl"] * draws[:, 0]).exp(),
        "stretch": pool.log_stretch * (pool.limits == 0) + T["st"] * draws[:, 1] * ~pool.logged,
        "growth": T["gr"] * draws[:, 2],
        "outputscale": one * data.scales.spread**2,
    }
    values |= {"limits": pool.limits} if pool.limits.any() else {}
    values |= {"departure": 0 * one, "approach": T["ap"] + 0 * width} if pool.has_faces and T["dep"] else {}
    layout = Layout([KnownBoundary(b.fixed, 0.0, b.wrt) for b in data.layout.boundaries if b.error != "infer"])
    blank = TrainingData.at_scales(data.runs, layout, "constant", data.scales, None, data.new_variance)
    hyper = Hyperparameters(T["kernel"], values, pool.box)
    process = hyper.process(blank, Posterior(hyper.prior(blank, hyper.variance), nugget=FIT_NUGGET))
    rows = data.observations
    return condition(process, rows.rows, None, hyper.noise(data, rows)) if len(rows) else process


def planning_process(state: ModelState, seed: int) -> tuple[Process, Tensor]:
    """A batch of processes, with the weight of each."""
    M, like = T["M"], state.X
    if len(state.X) < 2 * state.X.shape[1] + 2 or not state.stored.fitted:
        return Stacked([_guesses(state, seed)], [range(M)]), like.new_full((M,), 1 / M)
    if T["mode"] == "mix":
        own, weights = [state.process()], [1.0]
    else:
        own = [m.hyper.process(state.data, m.latent) for m in state.members()]
        weights = [m.hyper.weight for m in state.members()]
    places = [[M + k] for k in range(len(own))]
    weights = [T["share"] / M] * M + [(1 - T["share"]) * w for w in weights]
    return Stacked([_guesses(state, seed), *own], [range(M), *places]), like.new_tensor(weights)
