"""What designs, analyses and plots need of a model. Ours and a stock GP each answer in their own way."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from botorch.sampling.pathwise import draw_matheron_paths
from torch import Tensor

from gpytorch_kb.hosts.stock import STOCK_BLOCK, StockGP
from gpytorch_kb.inputs import ArrayLike, Column, Names, column_index, require_unambiguous
from gpytorch_kb.levels import Levels
from gpytorch_kb.model import KnownBoundaryGP
from gpytorch_kb.processes.prediction import Prediction, runs_about
from gpytorch_kb.state.joint import correlation_of
from gpytorch_kb.state.state import State


@dataclass(frozen=True, kw_only=True)
class Description(ABC):
    """Everything in it is in the simulator's units."""

    model: Any
    source: State | StockGP
    """It gives the `process`, fitted or not, and the noise of further runs."""
    predict: Callable[..., Prediction]
    X: Tensor
    """The `n x d` inputs of the runs."""
    failed: Tensor
    """Those of the runs that gave nothing."""
    bounds: Tensor
    boundaries: tuple[Any, ...]
    """Boundaries and samples."""
    names: Names = None
    outputs: int = 1
    output_names: Names = None
    levels: Levels = field(default_factory=Levels)
    reachable: Levels = field(default_factory=Levels)
    """The levels, with any more at which a boundary lies."""
    several: bool = False
    """Whether the process has a batch of outputs."""

    def points(self, X: ArrayLike, name: str) -> Tensor:
        return self.reachable.points(X, name, self.X.shape[1], self.names).to(self.X.device)

    def output_index(self, output: Column) -> int:
        require_unambiguous([output], "output", self.output_names)
        return column_index(output, "output", self.outputs, self.output_names, "outputs")

    @property
    @abstractmethod
    def gains_by_replicates(self) -> bool:
        """Whether a design should consider a second run at a site."""

    @abstractmethod
    def to_raw(self, X: Tensor) -> Tensor:
        """From the points that the model itself is called with."""

    @abstractmethod
    def with_outputs(self, places: Sequence[int]) -> Any:
        """A model of only these."""

    @abstractmethod
    def paths(self, count: int, seed: int) -> Callable[[Tensor], Tensor]:
        """Sample paths, from `m x d` points to `count x m x k` values."""

    @abstractmethod
    def runs(self, X: Tensor, means: Tensor, normal: Tensor) -> Tensor:
        """Runs at `m x d` points, about `P x m x k` means, by `m` standard normal numbers."""

    @abstractmethod
    def held(self, values: Tensor) -> Tensor:
        """`... x k` values, within any `output_bounds`."""

    @abstractmethod
    def correlation_root(self) -> Tensor:
        """`k x r`: what the outputs' errors have in common."""

    @abstractmethod
    def constant_outputs(self) -> Tensor:
        """`k` flags, for those that were the same in all of two or more runs."""


@dataclass(frozen=True, kw_only=True)
class OwnDescription(Description):
    model: KnownBoundaryGP
    source: State

    @classmethod
    def of(cls, model: KnownBoundaryGP) -> Description:
        state = model.state
        return cls(
            model=model,
            source=state,
            predict=model.predict,
            X=state.runs.X,
            failed=state.runs.failed,
            bounds=model.bounds,
            boundaries=model.boundaries,
            names=model.input_names,
            outputs=model.num_outputs,
            output_names=model.output_names,
            levels=state.spec.levels,
            reachable=state.spec.reachable,
            several=bool(state.output_shape),
        )

    @property
    def gains_by_replicates(self) -> bool:
        return bool(self.source.new_noise().any())

    def to_raw(self, X: Tensor) -> Tensor:
        return X

    def with_outputs(self, places: Sequence[int]) -> KnownBoundaryGP:
        return self.model.at_places(places)

    def paths(self, count: int, seed: int) -> Callable[[Tensor], Tensor]:
        draw = self.model.sample_paths(count, seed)
        return lambda X: draw(X).view(count, len(X), -1)

    def runs(self, X: Tensor, means: Tensor, normal: Tensor) -> Tensor:
        """They have the skew that `predict` states."""
        noise = self.source.noise_at(X)
        if not noise.any():
            return means
        found = runs_about(self.source.process(), X, noise, means.mT.reshape(-1, *noise.shape), normal)
        return self.held(found.view(means.mT.shape).mT)

    def held(self, values: Tensor) -> Tensor:
        return values.clamp(*self.source.output_bounds())

    def correlation_root(self) -> Tensor:
        if self.outputs == 1:
            return self.X.new_ones(1, 1)
        correlation = correlation_of(self.source)
        return (1 - correlation.independent) ** 0.5 * correlation.U

    def constant_outputs(self) -> Tensor:
        Y = self.model.train_targets.view(-1, self.outputs)
        return (Y[:1] == Y).all(0) & (len(Y) > 1)


@dataclass(frozen=True, kw_only=True)
class StockDescription(Description):
    """Of any other GP of one output."""

    source: StockGP

    @classmethod
    def of(cls, model: Any) -> Description:
        stock = StockGP(model)
        return cls(
            model=model,
            source=stock,
            predict=stock.predict,
            X=stock.X,
            failed=stock.X[:0],
            bounds=stock.bounds,
            boundaries=stock.boundaries,
        )

    @property
    def gains_by_replicates(self) -> bool:
        """Its likelihood always has some noise, which need not be the simulator's."""
        return False

    def to_raw(self, X: Tensor) -> Tensor:
        return self.source.units.to_raw(X)

    def with_outputs(self, places: Sequence[int]) -> Any:
        return self.model

    def paths(self, count: int, seed: int) -> Callable[[Tensor], Tensor]:
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            draw = draw_matheron_paths(self.model, torch.Size([count]))

        def values(X: Tensor) -> Tensor:
            blocks = self.source.units.from_raw(X).split(STOCK_BLOCK)
            return torch.cat([draw(block) for block in blocks], -1)[..., None]

        return values

    def runs(self, X: Tensor, means: Tensor, normal: Tensor) -> Tensor:
        return means + (self.source.noise_at(X).sqrt() * normal)[:, None]

    def held(self, values: Tensor) -> Tensor:
        return values

    def correlation_root(self) -> Tensor:
        return self.X.new_ones(1, 1)

    def constant_outputs(self) -> Tensor:
        """Its runs are not read."""
        return self.X.new_zeros(1, dtype=torch.bool)
