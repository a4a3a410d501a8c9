"""The distribution of the outputs, when the inputs are uncertain."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import ndtri
from scipy.stats import qmc
from torch import Tensor

from gpytorch_kb.adapters import describe
from gpytorch_kb.analysis.distributions import Inputs, beyond_bounds, is_table, report, within_reach
from gpytorch_kb.analysis.estimates import Estimate
from gpytorch_kb.analysis.focus import snapshot
from gpytorch_kb.analysis.paths import PATHS, ROUNDS, in_parts
from gpytorch_kb.descriptions import Description
from gpytorch_kb.inputs import ArrayLike, Column, as_count, as_tensor, column_label
from gpytorch_kb.optimize import outside_inference_mode

POINTS = 4096
LEAST_TAIL = 1e-3


class _Round(NamedTuple):
    X: Tensor
    noise: Tensor
    """A standard normal number for each of the `N` points."""
    rows: Tensor
    """`PATHS x N`: the points that each path takes. Drawing a table's rows again shows what it leaves uncertain."""


def _rounds(inputs: Any, found: Description, random: np.random.Generator) -> Iterator[_Round]:
    table = found.points(inputs, "inputs") if is_table(inputs) else None
    distribution = Inputs.of(inputs if table is None else None, found, "inputs")
    if table is not None and len(table) < 2:
        raise ValueError("inputs has under two samples. Give many, or a distribution for each input.")
    for _ in range(ROUNDS):
        normal = ndtri(qmc.Sobol(distribution.dim + 1, rng=random).random(POINTS).clip(1e-12, 1 - 1e-12))
        X = distribution.at(normal) if table is None else table[random.permutation(len(table))[:POINTS]]
        rows = np.arange(len(X))[None] if table is None else random.integers(len(X), size=(PATHS, len(X)))
        yield _Round(X, X.new_tensor(normal[: len(X), -1]), torch.from_numpy(rows).to(X.device))


class Spread:
    """The distribution of each output. Each statistic is an `Estimate`, with its own `mean` and `interval`.

    Attributes:
        mean: Of one number, or of `k` for several outputs.
        stddev: Likewise. With several outputs, `spread["heat"]` gives the distribution of one, by index or name.
    """

    def __init__(self, found: Description, rounds: list[_Round], has_noise: bool, seed: int) -> None:
        self._found = found
        self._rounds = rounds
        self._has_noise = has_noise
        self._seed = seed
        draws = self._statistic(lambda values: torch.stack([values.mean(1), values.std(1)], 1))
        self.mean, self.stddev = (Estimate(own.mean(0), own) for own in draws.unbind(1))

    def _statistic(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """A function of each round's `paths x N x k` values. They are not kept, since a field's would be too many."""
        found = []
        for part in in_parts(self._found):
            each = []
            for number, (X, normal, rows) in enumerate(self._rounds):
                values = part.paths(PATHS, self._seed * ROUNDS + number)(X)
                values = part.runs(X, values, normal) if self._has_noise else values
                each.append(function(values.take_along_dim(rows[..., None], 1)))
            found.append(torch.cat(each))
        return torch.cat(found, -1) if self._found.several else found[0][..., 0]

    @outside_inference_mode
    @torch.no_grad()
    def quantile(self, q: ArrayLike) -> Estimate:
        """The value that an output is below with probability `q`. Several `q` are a leading dimension."""
        chances = as_tensor(q, "q")
        if not ((chances >= LEAST_TAIL) & (chances <= 1 - LEAST_TAIL)).all():
            raise ValueError(
                f"q is {q!r}, but must lie from {LEAST_TAIL} to {1 - LEAST_TAIL}. For a far tail, use Exceedance."
            )

        def quantiles(values: Tensor) -> Tensor:
            found = np.quantile(values.cpu().numpy(), chances.cpu().numpy(), 1, method="hazen")
            return values.new_tensor(found).movedim(chances.ndim, 0)

        draws = self._statistic(quantiles)
        return Estimate(draws.mean(0), draws)

    @outside_inference_mode
    @torch.no_grad()
    def __getitem__(self, output: Column) -> "Spread":
        own = describe(self._found.with_outputs([self._found.output_index(output)]))
        return Spread(replace(own, several=False), self._rounds, self._has_noise, self._seed)

    def __repr__(self) -> str:
        names = self._found.output_names
        pairs = list(zip(self.mean.texts(), self.stddev.texts(), strict=True))
        lines = [
            f"{column_label(k, names, 'y')}: mean {own[0]}, deviation {own[1]}" for k, own in enumerate(pairs[:12])
        ]
        return "\n".join(lines + [f"and {len(pairs) - 12:,} more outputs"] * (len(pairs) > 12))


@outside_inference_mode
@torch.no_grad()
def propagate(model: Any, inputs: Any = None, seed: int = 0, simulator_noise: bool = True) -> Spread:
    """The outputs' means, standard deviations and quantiles, with intervals for what the runs leave unknown.

    Args:
        model: A fitted `KnownBoundaryGP`, or another single-output GP.
        inputs: SciPy distributions, in a list or a dict by name. A number fixes an input, and one that is left out is
            uniform in the bounds. Or a table of samples, for inputs that depend on each other.
        seed: Seeds the points and the paths.
        simulator_noise: Whether a noisy simulator's own scatter counts. False gives the distribution of its mean.

    Example:
        >>> from scipy import stats
        >>> from gpytorch_kb import KnownBoundaryGP
        >>> X = torch.linspace(-4, 4, 9, dtype=torch.float64)
        >>> propagate(KnownBoundaryGP(X, 1 + 2 * X, kernel="rbf").fit(), [stats.norm()]).stddev.mean.round(decimals=2)
        tensor(2., dtype=torch.float64)
    """
    found = describe(model)
    seed = as_count(seed, "seed", least=0)
    rounds = list(_rounds(inputs, found, np.random.default_rng(seed)))
    report(beyond_bounds(rounds[0].X, found, "the inputs' distribution"))
    rounds = [own._replace(X=within_reach(own.X, found)) for own in rounds]
    return Spread(describe(snapshot(model)), rounds, simulator_noise, seed)
