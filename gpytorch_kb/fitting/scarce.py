"""Members for data that cannot identify a variance, and for a grid that cannot show what lies between its levels."""

import warnings
from dataclasses import replace

import torch
from torch import Tensor

from gpytorch_kb import tuning
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.objective import Likelihood
from gpytorch_kb.fitting.search import Search
from gpytorch_kb.fitting.unknowns import Unknowns
from gpytorch_kb.members.member import Member
from gpytorch_kb.members.priors import Normal
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.members.variance import Calibration, Variance
from gpytorch_kb.processes.posterior import Posterior


def nothing_varies(data: TrainingData) -> bool:
    rows = data.fitted_observations
    levels = torch.cat([rows.level[rows.kind == 0], data.samples.levels])
    return len(rows) > 0 and bool((levels == levels[:1]).all() and not rows.values[rows.kind > 0].any())


def has_too_few_rows(data: TrainingData) -> bool:
    coefficients = (data.plane_coefficients if data.trend.degree > 0 else 1 + data.trend.degree) - data.level_is_unknown
    return len(data.fitted_observations) - coefficients <= 2


def without_variation(start: Member, problem: Problem) -> Member:
    """Nothing shows how much the simulator may vary elsewhere, so the intervals are in effect unbounded."""
    scales = problem.data.scales
    count = len(problem.data.observations)
    if count > 1:
        warnings.warn(
            f"All {count} runs gave {scales.level:g}, so nothing shows how much the simulator varies, and the "
            "intervals are in effect unbounded. Add a run where it differs, or give outputscale.",
            stacklevel=2,
        )
    if problem.learnt.lengthscale:
        spacing = scales.width * count ** (-1 / len(scales.width))
        start = start.with_parts(start.kernel.with_numbers({"lengthscale": spacing / 2}))
    variance = Variance(start.box.new_tensor([max(1.0, scales.level**2)]))
    return replace(start, variance=variance, calibration=Calibration(tuning.UNBOUNDED))


def _least_variance(member: Member, data: TrainingData) -> float:
    """The largest that the output's spread, the boundaries' values or the few rows call for."""
    variance = data.scales.spread**2
    prior = member.prior(data)
    rows = data.fitted_observations
    if not member.is_plain:
        return variance
    variance = max(variance, data.samples.variance(prior))
    if len(rows):  # Near a boundary, a small change calls for a large variance.
        before = Posterior(prior).at(rows.rows)
        variance = max(variance, ((rows.values - before.mean).square() / before.variance).mean().item())
        # So does a difference between two runs that are close together.
        after = Posterior(prior).given(before, rows.values, member.noise(data, rows) / variance)
        variance = max(variance, after.squares().item() / len(rows))
    return variance


def without_enough_rows(start: Member, problem: Problem, budget: tuning.Budget) -> Member:
    """The boundaries' samples give the scale and the lengthscales."""
    data = problem.data
    searched = {("kernel", name): own for name, own in start.kernel.lengthscale_ranges(problem).items()}
    if usual := searched.get(("kernel", "lengthscale")):
        # An input that is idle on the boundaries may matter off them. Only runs can show that it does not.
        searched["kernel", "lengthscale"] = usual._replace(limits=(usual.limits[0], 0), prior=Normal(1.0))
    search = Search(Likelihood(data.fitted_observations, data), problem, is_profiled=False, has_evidence=True)
    member = search.descend(Unknowns([start], [searched]), budget)[0].member
    if not problem.learnt.outputscale:
        return member
    variance = Variance(member.box.new_tensor([_least_variance(member, data)]))
    return member.with_parts(variance).widened(tuning.SCARCE_WIDENING if len(data.observations) else 1.0)


def level_spacing(data: TrainingData) -> Tensor:
    """For a column in which a grid of runs has very few levels, the widest gap between them. Else infinity."""
    X = data.runs.points.sort(0).values
    if len(X) < tuning.LEAST_GRID_RUNS or data.observations.kind.any():
        return torch.full_like(data.scales.width, torch.inf)
    gaps = X.diff(dim=0)
    levels = 1 + (gaps > 0).sum(0)
    has_gaps = (levels > 1) & (levels <= tuning.FEW_LEVELS)
    for column, choice in data.scales.levels.items():
        has_gaps[column] &= choice.is_ordered and levels[column] < len(choice.labels)
    return gaps.amax(0).where(has_gaps, torch.inf)
