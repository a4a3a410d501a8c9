"""Sobol's sensitivity indices of the simulator, with the emulator's uncertainty about them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import stats
from scipy.special import ndtri
from torch import Tensor

from gpytorch_kb.adapters import describe
from gpytorch_kb.analysis.distributions import Inputs, beyond_bounds, is_table, report, within_reach
from gpytorch_kb.analysis.estimates import Estimate
from gpytorch_kb.analysis.paths import PATHS, ROUNDS, in_parts
from gpytorch_kb.inputs import ArrayLike, Names, as_count, column_label
from gpytorch_kb.optimize import outside_inference_mode


class Shares(Estimate):
    """Indices of `d` inputs, or `k x d` for several outputs."""

    def interval(self, probability: float = 0.95) -> tuple[Tensor, Tensor]:
        """An end that is within its own interval's width of 0 is 0, since no path is quite idle in any input."""
        lower, upper = super().interval(probability)
        return lower.where(2 * lower > upper.clamp_max(0.02), 0.0).clamp(0, 1), upper.clamp(0, 1)


@dataclass(frozen=True, repr=False)
class SobolIndices:
    """Each input's share of the variance: `first` alone, and `total` with all its interactions."""

    first: Estimate
    total: Estimate
    input_names: Names
    output_names: Names

    def __repr__(self) -> str:
        lines = [f"{'':<24}{'first order':<22}total"]
        dim = self.first.mean.shape[-1]
        parts = [[part.view(-1, dim) for part in (own.mean, *own.interval())] for own in (self.first, self.total)]
        count = len(parts[0][0])
        for output in range(min(count, 6)):
            for column in parts[1][0][output].argsort(descending=True)[:12].tolist():
                label = f"{column_label(output, self.output_names, 'y')}: " * (count > 1)
                cells = ("{:.2f} ({:.2f} to {:.2f})".format(*(part[output, column] for part in own)) for own in parts)
                lines.append(f"{label + column_label(column, self.input_names):<24}" + "   ".join(cells))
        return "\n".join(lines + [f"and {count - 6:,} more outputs"] * (count > 6))


def _round(draw: Callable[[Tensor], Tensor], A: Tensor, B: Tensor) -> np.ndarray:
    """The `2 x PATHS x k x d` first-order and total indices of some paths, from two sets of `n x d` points."""
    n, dim = A.shape

    def values(X: Tensor) -> np.ndarray:
        return draw(X).mT.reshape(-1, n).cpu().numpy()

    mixed = np.stack([values(torch.where(column, B, A)) for column in torch.eye(dim, dtype=torch.bool).to(A.device)])
    with np.errstate(all="ignore"):
        result = stats.sobol_indices(func={"f_A": values(A), "f_B": values(B), "f_AB": mixed}, n=n)
    return np.stack([result.first_order, result.total_order]).reshape(2, PATHS, -1, dim)


@outside_inference_mode
@torch.no_grad()
def sobol_indices(
    model: Any, seed: int = 0, bounds: ArrayLike = None, n: int = 1024, inputs: Any = None
) -> SobolIndices:
    """First-order and total indices, for independent inputs.

    They are SciPy's estimates on 128 sample paths, so their intervals allow for what the runs leave unknown. An output
    that was the same in every run gets NaN.

    Args:
        model: A fitted `KnownBoundaryGP`, or another single-output GP.
        seed: Seeds the points and the paths.
        bounds: The `2 x d` box. Default: the model's.
        n: Each path is evaluated at `n (d + 2)` points. It is rounded up to a power of 2.
        inputs: Their distributions, as for `propagate`. By default they are uniform in the bounds.

    Example:
        >>> from gpytorch_kb import KnownBoundaryGP
        >>> X = torch.rand(20, 2, dtype=torch.float64)
        >>> model = KnownBoundaryGP(X, 2 * X[:, 0] + X[:, 1], bounds=[[0, 0], [1, 1]]).fit()
        >>> sobol_indices(model).total.mean.round(decimals=2)
        tensor([0.8000, 0.2000], dtype=torch.float64)
    """
    if is_table(inputs):
        raise ValueError("Sobol indices need independent inputs. Give each a distribution, in place of a table.")
    n = 2 ** (as_count(n, "n", least=2) - 1).bit_length()
    seed = as_count(seed, "seed", least=0)
    found = describe(model)
    distribution = Inputs.of(inputs, describe(model, bounds), "inputs")
    random = np.random.default_rng(seed)
    units = (stats.qmc.Sobol(2 * distribution.dim, rng=random).random(n) for _ in range(ROUNDS))
    rounds = [[distribution.at(half) for half in np.split(ndtri(unit), 2, 1)] for unit in units]
    if inputs is not None:
        report(beyond_bounds(rounds[0][0], found, "the inputs' distribution"))
        rounds = [[within_reach(X, found) for X in pair] for pair in rounds]
    each = []
    for part in in_parts(found):
        indices = [_round(part.paths(PATHS, seed * ROUNDS + number), *pair) for number, pair in enumerate(rounds)]
        each.append(np.concatenate(indices, 1))
    draws = found.bounds.new_tensor(np.concatenate(each, 2))
    draws[:, :, found.constant_outputs()] = torch.nan  # They have no variance to share out.
    first, total = (Shares(own.mean(0).clamp(0, 1), own) for own in (draws if found.several else draws[:, :, 0]))
    return SobolIndices(first, total, found.names, found.output_names)
