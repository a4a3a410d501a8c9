"""What a design for the default fit plans with, since it cannot know what that fit will choose."""

from dataclasses import replace

from scipy.special import ndtri
from scipy.stats import qmc

from gpytorch_kb.boundaries import KnownBoundary
from gpytorch_kb.boundaries.layout import Layout
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.hosts.stock import StockGP
from gpytorch_kb.members.conditioned import Conditioned
from gpytorch_kb.members.departures import Departure
from gpytorch_kb.members.kernels import Multiquadric
from gpytorch_kb.members.limits import Limits
from gpytorch_kb.members.member import Member
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.members.variance import Variance
from gpytorch_kb.members.warps import Growth, Stretch
from gpytorch_kb.processes.posterior import condition
from gpytorch_kb.processes.process import Process
from gpytorch_kb.processes.stacked import Stacked
from gpytorch_kb.state.state import State

GUESSES = 8
LENGTHSCALE_SCATTER, STRETCH_SCATTER, GROWTH_SCATTER, APPROACH = 0.4, 2.5, 0.3, 3.0
"""The guesses scatter widely about the numbers that suit a typical simulator."""
MOST_GUESSED_ROWS = 500


def _guesses(problem: Problem, seed: int) -> Member:
    """A batch of members that might suit the simulator."""
    dim = problem.data.boundaries.dim
    quantiles = qmc.LatinHypercube(3 * dim, scramble=False, rng=seed).random(GUESSES)
    lengths, stretches, growths = problem.box.new_tensor(ndtri(quantiles)).view(GUESSES, 3, dim).unbind(1)
    usual = 0.5 * dim**0.5 * (problem.box[1] - problem.box[0])
    member = Member(problem.box, Multiquadric(usual * (LENGTHSCALE_SCATTER * lengths).exp()), Variance.start(problem))
    stretch = problem.log_ratios * (problem.limits == 0) + STRETCH_SCATTER * stretches * ~problem.logged
    stretch = stretch * ~problem.is_category
    growths = growths * ~problem.is_category
    member = member.with_parts(Stretch(stretch), Growth(GROWTH_SCATTER * growths), Limits.start(problem, member))
    if problem.has_faces and not any(boundary.wrt for boundary in problem.data.layout.given):
        return replace(member, departure=Departure.starting_at(problem, APPROACH))
    return member


def _guessed(state: State, seed: int) -> Process:
    """Given where the runs are, and not what they gave."""
    data = state.data
    rows = state.data.observations
    layout = Layout([KnownBoundary(b.fixed, 0.0, b.wrt) for b in data.layout.boundaries])
    blank = TrainingData.at_scales(data.runs, layout, "constant", data.scales, None, data.new_variance)
    process = Conditioned.before_any_row(_guesses(state.groups[0].problem, seed), blank).process
    noise = rows.floor + rows.variance.where(~rows.variance.isnan(), state.noise_at(rows.points) / (1 + rows.repeats))
    return condition(process, rows.rows, None, noise) if len(rows) else process


def planning_process(source: State | StockGP, seed: int) -> Process:
    """A batch of guesses, until the default fit has enough rows to be believed."""
    if not isinstance(source, State) or source.output_shape or source.fantasies:
        return source.process()
    stored = source.groups[0].stored
    rows = source.data.observations
    is_believed = stored.is_fitted and (rows.source < 0).sum() >= 2 * source.runs.X.shape[1] + 2
    if is_believed or not stored.options.learnt.shape or len(rows) >= MOST_GUESSED_ROWS:
        return source.process()
    return Stacked([_guessed(source, seed)], [range(GUESSES)])
