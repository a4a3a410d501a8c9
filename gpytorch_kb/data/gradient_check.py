"""Warn of gradients that plainly contradict the values.

Between neighbouring runs, the change in the output should be close to the step times the mean of
the two gradients. A column is named only if one simple repair removes most of the misfit.
"""

import itertools
import warnings

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.data.runs import Runs
from gpytorch_kb.inputs import Names, column_label

MOST_RUNS, MOST_SWAPPED = 300, 60


def warn_of_contradictions(runs: Runs, width: Tensor, names: Names) -> None:
    observed = ~runs.slopes.isnan() & ~runs.values.isnan()[:, None]
    rows = observed.any(1).nonzero()[:MOST_RUNS, 0]
    cells = ((runs.X[rows] - runs.X[:1]) / width / 0.03).round().cpu().numpy() + 0.0
    rows = rows[np.unique(cells, axis=0, return_index=True)[1]]  # A tight cluster counts as one run.
    if len(rows) < 5 or runs.X.shape[1] > 10 * len(rows):  # Then no run has a neighbour.
        return
    X = runs.X[rows]
    Y = runs.values[rows]
    gradients = runs.slopes[rows]
    neighbours = torch.cdist(X / width, X / width).argsort(1)[:, 1 : min(X.shape[1] + 1, len(X) // 2) + 1]
    ends = torch.stack([torch.arange(len(X), device=X.device)[:, None].expand_as(neighbours), neighbours])
    first, second = ends.flatten(1).sort(0).values.unique(dim=1)
    steps = X[second] - X[first]
    changes = Y[second] - Y[first]
    slopes = torch.stack([gradients[first], gradients[second]]).nanmean(0)
    slopes = slopes.where(~slopes.isnan(), gradients.nanmean(0).nan_to_num(0.0))
    # Where the slope changes much along a step, the mean of its ends says little. A finding must survive that.
    bends = (steps * (gradients[second] - gradients[first])).abs().nansum(1)
    trust = 1 / (1 + bends / (3 * bends.median() + changes.abs().median()).clamp_min(1e-300))
    problem = slopes, observed.any(0).nonzero()[:, 0].tolist(), len(X), names
    if (finding := _finding(steps, changes, *problem)) and _finding(steps * trust[:, None], changes * trust, *problem):
        warnings.warn(
            f"The gradients contradict the values: {finding}. Check the signs, order and units of the gradients.",
            stacklevel=3,
        )


def _finding(steps: Tensor, changes: Tensor, slopes: Tensor, columns: list[int], count: int, names: Names) -> str:
    """The repair, if there is one, for these steps between `count` runs, with slopes observed in the `columns`."""
    unobserved = [column for column in range(steps.shape[1]) if column not in columns]
    if count < len(unobserved) + 5 or not changes.any():
        return ""
    nuisance = torch.linalg.qr(steps[:, unobserved]).Q  # Columns with no partials get a constant slope.

    def unexplained(terms: Tensor) -> Tensor:
        return terms - nuisance @ (nuisance.T @ terms)

    parts = unexplained(steps * slopes)[:, columns]
    changes = unexplained(changes)
    misfit = changes - parts.sum(1)
    # With few runs, a repair can fit by chance, so it must remove more.
    enough = min(misfit.square().sum() / max(4, 2000 ** (3 / count)), changes.square().sum() / 3)
    enough = max(enough, misfit.square().sum() / 1e4)  # No roughness explains a misfit this gross.
    if misfit.square().sum() < 0.02 * changes.square().sum():
        return ""

    repairs = []  # The misfit that each leaves, and what it found.
    for (i, a), (j, b) in itertools.combinations(enumerate(columns), 2) if len(columns) <= MOST_SWAPPED else ():
        swapped = unexplained(steps[:, a] * slopes[:, b] + steps[:, b] * slopes[:, a])
        left = (misfit + parts[:, i] + parts[:, j] - swapped).square().sum()
        repairs.append((left, f"columns {_name(a, names)} and {_name(b, names)} seem to be swapped"))
    sizes = parts.norm(dim=0).clamp_min(1e-300)
    every = [list(range(len(columns)))] if count > len(columns) + len(unobserved) + 3 else []
    for chosen in [[k] for k in range(len(columns))] + every:
        inverse = torch.linalg.pinv(parts[:, chosen] / sizes[chosen]) / sizes[chosen, None]
        excess = inverse @ misfit
        left = (misfit - parts[:, chosen] @ excess).square().sum()
        error = inverse.norm(dim=1) * (left / (count - len(chosen))).sqrt()
        findings = [
            f"column {_name(columns[k], names)} "
            + ("seems to have the wrong sign" if -2 < factor < -0.5 else f"would need a factor of about {factor:.2g}")
            for k, factor, sd in zip(chosen, (1 + excess).tolist(), error.tolist(), strict=True)
            if abs(factor - 1) > 4 * sd
            and (factor < -0.5 or factor > 3 or (factor < 0.3 and sizes[k] > changes.norm()))
        ]
        if findings:
            repairs.append((left * (1 + (len(chosen) > 1)), ", and ".join(findings)))
    left, finding = min(repairs, key=lambda repair: repair[0].item(), default=(enough, ""))
    return finding if left < enough else ""


def _name(column: int, names: Names) -> str:
    return repr(column_label(column, names)) if names else str(column)
