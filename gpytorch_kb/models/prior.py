"""The model's prior: one setting of the hyperparameters, given the boundaries."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from gpytorch_kb.algebra.conditioned import ConditionedKernel
from gpytorch_kb.algebra.factors import Gaussian, Matern, Stationary
from gpytorch_kb.algebra.posterior import Posterior
from gpytorch_kb.algebra.rows import Rows, join
from gpytorch_kb.algebra.warp import Warp
from gpytorch_kb.models.knowledge import Knowledge
from gpytorch_kb.models.observations import Observations

KERNELS: dict[str, Callable[..., Stationary]] = {
    "rbf": Gaussian,
    "matern52": partial(Matern, nu=2.5),
    "matern32": partial(Matern, nu=1.5),
}
IMPLAUSIBLE = 5.0
"""A run beside a boundary that is this many standard deviations from the other runs' prediction disagrees with it."""


class Setting(NamedTuple):
    """Hyperparameters in raw units. `bend` and `growth` are those of `Warp`, over `box`."""

    kernel: str
    lengthscale: Tensor
    outputscale: Tensor
    noise: Tensor
    box: Tensor
    bend: Tensor | None = None
    growth: Tensor | None = None
    slack: Tensor | None = None
    """The share of the boundaries' values that fades within a layer, and its thickness over the box's width."""
    smoother: Tensor | None = None
    """The log of how much longer each lengthscale is on the boundaries. Only the fit's objective uses it."""

    def updated(self, values: Mapping[str, Any]) -> Setting:
        return self._replace(**values)

    def factor(self) -> Stationary:
        return KERNELS[self.kernel](range(len(self.lengthscale)), self.lengthscale[None])

    def warp(self, knowledge: Knowledge) -> Warp | None:
        if self.bend is None or self.growth is None:
            return None
        return Warp(self.box, knowledge.warpable * self.bend, knowledge.warpable * self.growth)

    def conditioned(self, knowledge: Knowledge) -> ConditionedKernel:
        slack = None if self.slack is None else (self.slack[0], self.slack[1] * self.box.diff(dim=0))
        return ConditionedKernel([self.factor()], knowledge.layout, knowledge.locations, self.warp(knowledge), slack)


class BoundaryPrior:
    """With `coefficients`, the trend is taken as known."""

    def __init__(self, setting: Setting, knowledge: Knowledge, coefficients: Tensor | None = None) -> None:
        self.coefficients = coefficients
        self.setting, self.knowledge, self.scale = setting, knowledge, setting.outputscale
        self.kernel = setting.conditioned(knowledge)

    def trend(self, rows: Rows, mean: bool) -> tuple[Tensor | None, Tensor]:
        session, knowledge = self.kernel.session(), self.knowledge
        functions = join(
            [knowledge.mean_and_basis(session.interpolation(s), knowledge.table(s, mean)) for s in rows], -2
        )
        if self.coefficients is not None:
            functions = functions[..., :1] + functions[..., 1:] @ self.coefficients[..., None]
        return functions[..., 0] if mean else None, functions[..., 1:]

    def covariance(self, rows1: Rows, rows2: Rows) -> Tensor:
        return self.kernel.session().covariance(rows1, rows2)

    def variance(self, rows: Rows) -> Tensor:
        return self.kernel.session().variance(rows)

    def round_off(self, rows: Rows) -> Tensor | float:
        return self.kernel.round_off(rows)


def assimilate(process: Posterior, observations: Observations, inferred_noise: Tensor) -> Posterior:
    """Condition on observations: first those away from the boundaries, then those beside them.

    Beside a boundary the prior variance is tiny, so a solver's small error would pass for a huge
    slope. If any such row is implausible, those of its kind get the largest error as a standard deviation.
    """
    for beside in (False, True):
        if len(part := observations[observations.beside == beside]):
            view, noise = process.view(part.rows), part.noise(inferred_noise)
            if beside and process.layers:
                squared = (part.values - process.mean(view)).square()
                squared = squared * (squared > IMPLAUSIBLE**2 * (process.variance(view) + noise))
                noise = (
                    noise + squared.new_zeros(len(part.wrts)).scatter_reduce(0, part.kind, squared, "amax")[part.kind]
                )
            process = process.condition(view, part.values, noise)
    # Each layer costs a little on every prediction, and merging copies the whole factor.
    few_and_large = 1 < len(process.layers) < 5 and len(process.layers[0].root) > 1000
    return process if few_and_large else process.merged()
