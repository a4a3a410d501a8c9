"""History matching in waves."""

from __future__ import annotations

import copy
import math
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from botorch.models import ModelListGP
from scipy.special import ndtr
from torch import Tensor

from gpytorch_kb import storage
from gpytorch_kb.analysis.distributions import beyond_bounds, report
from gpytorch_kb.analysis.focus import emulating, first_runs, snapshot
from gpytorch_kb.analysis.measurements import Comparison, Measurements
from gpytorch_kb.analysis.sampler import Population, Sampler
from gpytorch_kb.analysis.waves import Wave
from gpytorch_kb.design import Goal, Request
from gpytorch_kb.design.space import Space
from gpytorch_kb.inputs import ArrayLike, Names, as_count, as_list, column_label
from gpytorch_kb.lazy import lazy
from gpytorch_kb.model import KnownBoundaryGP
from gpytorch_kb.optimize import outside_inference_mode
from gpytorch_kb.state import files

KIND, VERSION = "gpytorch_kb history match", 1
FIRST, POPULATION, PROBES = 16_384, 2048, 16
SAMPLE_MEMORY, SAMPLE_MOVES = 0.1, 48


class HistoryMatch(Goal):
    """The inputs at which the simulator may still match some observations, after one or more waves of emulators.

    An output's implausibility is `|mean - observed| / (s + 2.5 e / cutoff)`, where `s` is the standard deviation that
    `variance` and any noise give, and `e` the emulator's. So an input is ruled out only if it would still miss with
    the emulator wrong by 2.5 `e`. As a goal, it puts runs among the inputs that its waves and the present model leave.

    Args:
        observed: The `k` measurements, by place or by the outputs' names. NaN marks one that was not made.
        variance: Of the observation's error plus the simulator's discrepancy: a number, `k` of them, or a `k x k`
            covariance, which adds a joint test.
        cutoff: Inputs above this implausibility are ruled out.
        nth: 2 judges by the second-largest implausibility, which forgives one bad output in each wave.
        simulator_noise: Whether an observation is like one run of a noisy simulator, so that the model's noise adds to
            `variance`. False matches the simulator's mean.
        at: A table or dict of the control inputs at which each of `m` observations was made. `observed` then has `m`
            rows, and the match is over the other `p` inputs, which are the parameters.

    Example:
        >>> from gpytorch_kb import KnownBoundaryGP
        >>> X = torch.linspace(0, 1, 9, dtype=torch.float64)[:, None]
        >>> match = HistoryMatch(observed=1.0, variance=0.1**2).add_wave(KnownBoundaryGP(X, 2 * X).fit())
        >>> round(match.volume(), 2), match.sample(5).shape
        (0.3, torch.Size([5, 1]))
    """

    def __init__(
        self,
        observed: ArrayLike,
        variance: ArrayLike,
        cutoff: float = 3.0,
        nth: int = 1,
        simulator_noise: bool = True,
        at: Any = None,
    ) -> None:
        if np.ndim(cutoff) or hasattr(cutoff, "keys") or not cutoff > 0:
            raise ValueError(f"cutoff is {cutoff!r}, but must be a positive number. Give control inputs as at=.")
        self.measurements = Measurements(observed, variance, at)
        self.simulator_noise = simulator_noise
        self.cutoff = float(cutoff)
        self.nth = as_count(nth, "nth")
        self._waves = list[Wave]()
        if nth > (count := self.measurements.observed.numel()):
            raise ValueError(f"nth is {nth}, but only {count} outputs were observed. Lower it.")

    def add_wave(self, model: Any) -> HistoryMatch:
        """Rule out more with a fitted emulator, and return this match. The first one's bounds are the box.

        Args:
            model: A GP of the outputs, or a `ModelListGP`. If both name them, it may have only some.
        """
        first = next(iter(self._waves), None)
        wave = Wave(snapshot(model), self.measurements, self.cutoff, self.nth, self.simulator_noise, first)
        wave(wave.first.space.filling(PROBES, seed=0))  # An unfitted model is refused here.
        if strays := wave.comparison.strays:
            outputs = list(wave.comparison.names or ())
            warnings.warn(
                f"{strays} were observed, but this wave ignores them. Its outputs are {outputs}.", stacklevel=2
            )
        report(beyond_bounds(wave.comparison.controls, wave.comparison.found, "at"))
        self._waves = [*self._waves, wave]
        self.__dict__.pop("_region", None)
        return self

    @property
    def _first(self) -> Wave:
        if not self._waves:
            raise ValueError("There is no wave yet. Call add_wave with a fitted model.")
        return self._waves[0]

    @property
    def space(self) -> Space:
        return self._first.space

    @property
    def bounds(self) -> Tensor:
        """The `2 x p` box of the parameters."""
        return self.space.bounds

    @property
    def input_names(self) -> Names:
        """Those of the parameters."""
        return self._first.names

    def _largest(self, X: Tensor, level: float) -> Tensor:
        found = X.new_zeros(len(X))
        for wave in reversed(self._waves):
            if (left := found <= level).any():
                found[left] = found[left].maximum(wave(X[left]))
        return found

    def implausibility(self, X: ArrayLike) -> Tensor:
        """The largest over the waves, at `m x p` parameters. Those up to `cutoff` are left."""
        X = self.space.levels.points(X, "X", self.bounds.shape[1], self.input_names)
        return self._largest(X.to(self.bounds), math.inf)

    def _parameters(self, normal: np.ndarray) -> Tensor:
        return self.space.from_unit(torch.from_numpy(ndtr(normal)))

    def _sampler(self, seed: int) -> Sampler:
        def cost(normal: np.ndarray, level: float) -> np.ndarray:
            return self._largest(self._parameters(normal), level).cpu().numpy()

        return Sampler(cost, self.bounds.shape[1], POPULATION, np.random.default_rng(seed))

    @lazy
    def _region(self) -> Population:
        sampler = self._sampler(seed=0)
        return sampler.below(sampler.start(FIRST), self.cutoff)

    def volume(self) -> float:
        """The share of the box that is left. It is 0, with a warning that says why, if nothing is."""
        if not (volume := math.exp(self._region.log_mass)):
            warnings.warn(self._finding(), stacklevel=2)
        return volume

    def sample(self, n: int, seed: int = 0) -> Tensor:
        """`n x p` parameters that are uniform on what is left, or `0 x p` if nothing is."""
        n = as_count(n, "n", least=0)
        sampler = self._sampler(as_count(seed, "seed", least=0))
        if not (self.volume() and n):
            return self.bounds[:0]
        region = self._region
        if region.memory or len(region.points) < 2 * n:
            region = sampler.refilled(region, max(3 * n // 2, POPULATION // 2), SAMPLE_MEMORY, SAMPLE_MOVES)
        distinct = sampler.random.permutation(np.unique(region.points, axis=0))
        return self._parameters(np.resize(distinct, (n, distinct.shape[1])))

    def to_frame(self, X: Tensor) -> Any:
        """`m x p` parameters, such as those of `sample`, as a pandas data frame with text for any levels."""
        return self.space.levels.to_frame(X, self.input_names)

    def choose(self, request: Request) -> Tensor:
        match = copy.copy(self)
        comparison = Comparison(self.measurements, request.start)
        if len(request.runs.points) >= first_runs(request):
            match.add_wave(request.model)
        if not match._waves:
            return emulating(request, request.space.filling(POPULATION, request.seed), comparison)
        own = Wave(request.start, self.measurements, self.cutoff, self.nth, self.simulator_noise, match._first)
        left = match._parameters(match._region.points)
        return emulating(request, own.points(left[own.knows(left)]), comparison)

    def save(self, path: str | os.PathLike) -> None:
        """Write the observations and every wave's model to one file, atomically. It holds no code."""
        waves: list[list[Any]] = [
            list(wave.model.models) if isinstance(wave.model, ModelListGP) else [wave.model] for wave in self._waves
        ]
        if not all(isinstance(model, KnownBoundaryGP) for models in waves for model in models):
            raise TypeError(
                "Only waves of KnownBoundaryGPs can be saved. Save other models yourself, and add them again."
            )
        options = {"cutoff": self.cutoff, "nth": self.nth, "simulator_noise": self.simulator_noise}
        records = [[files.record(model.state) for model in models] for models in waves]
        storage.write(path, KIND, VERSION, {"arguments": self.measurements.record() | options, "waves": records})

    @classmethod
    @outside_inference_mode
    def load(
        cls,
        path: str | os.PathLike,
        boundaries: Iterable[Any] = (),
        trend: Callable[[Tensor], Tensor] | None = None,
        kernel: Any = None,
    ) -> HistoryMatch:
        """Read a saved match. As for a model, pass the boundaries that have functions: those of all the waves."""
        content = storage.read(path, KIND, VERSION)
        boundaries = as_list(boundaries)
        match = cls(**content["arguments"])
        for records in content["waves"]:
            models = [
                KnownBoundaryGP.from_record(record, files.saved_among(boundaries, record), trend, kernel)
                for record in records
            ]
            match.add_wave(models[0] if len(models) == 1 else ModelListGP(*models))
        return match

    def _finding(self) -> str:
        best = self._parameters(self._region.points[[self._region.costs.argmin()]])
        number, wave = max(enumerate(self._waves, 1), key=lambda pair: pair[1](best).item())
        each = wave.by_output(wave.gaps(best))[0]
        worst = each.argsort(descending=True)[: min(5, int((each > self.cutoff).sum()))]
        blamed = ", ".join(map(wave.comparison.label, worst.tolist())) or "the outputs jointly"
        on_edge = ((best - self.bounds).abs() < 0.01 * self.space.width).any(0).nonzero()[:, 0].tolist()
        edges = ", ".join(column_label(c, self.input_names) for c in on_edge if c not in self.space.levels.categories)
        return (
            f"No input matches the observations. The least implausibility is {self._region.costs.min():.3g}, at "
            f"{[float(f'{x:.4g}') for x in best[0]]}, where wave {number} objects to {blamed}. Likely causes: "
            + f"the bounds of {edges} are too narrow; "
            * bool(edges)
            + "the variance leaves out the simulator's discrepancy; an observation is in other units, or conflicts "
            "with the others; or that wave's emulator is overconfident, which validate would show."
        )

    def __repr__(self) -> str:
        title = f"HistoryMatch after {len(self._waves)} wave{'s' * (len(self._waves) != 1)}"
        if not self._waves:
            return title
        volume = math.exp(self._region.log_mass)
        return f"{title}: " + (f"{volume:.3g} of the box is left" if volume else self._finding())
