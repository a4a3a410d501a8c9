"""What runs are chosen for. A goal answers a `Request` with the next runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpytorch_kb.adapters import describe, describe_some
from gpytorch_kb.data.runs import Runs
from gpytorch_kb.design.optimal import planned
from gpytorch_kb.design.space import Space
from gpytorch_kb.inputs import ArrayLike
from gpytorch_kb.lazy import lazy
from gpytorch_kb.model import KnownBoundaryGP


@dataclass(frozen=True)
class Request:
    """What a goal knows when it chooses. Points are `m x d` tensors in the simulator's units.

    Attributes:
        n: How many runs are wanted.
        pending: The runs that are under way.
        failed: The runs that gave nothing.
        model: A `KnownBoundaryGP` that is fitted to every finished run.
        space: Where runs may be made. `space.candidates(count, seed)` fills it, and `space.allows(X)` tests points.
        seed: For anything random. It differs from batch to batch.
    """

    n: int
    pending: Tensor
    failed: Tensor
    first_seed: int
    """The user's, which is the same for each batch of a campaign."""
    start: KnownBoundaryGP
    """It has the bounds, boundaries and names, but may lack the later runs."""
    runs: Runs
    fitted: Callable[[], KnownBoundaryGP]

    @lazy
    def model(self) -> KnownBoundaryGP:
        """The loop fits it only if a goal asks for it."""
        return self.fitted()

    @lazy
    def space(self) -> Space:
        return Space.of(describe(self.start)).avoiding(self.failed, self.runs, self.start.state)

    @lazy
    def taken(self) -> Tensor:
        """The runs that have finished or failed, or are under way."""
        return torch.cat([self.runs.X, self.failed.unique(dim=0), self.pending])

    @property
    def seed(self) -> int:
        return self.first_seed * 100_003 + len(self.taken)

    def needing(self, outputs: Sequence[int]) -> "Request":
        """For a goal to which a run that lacks one of these outputs has failed."""
        is_lacking = self.runs.lacking(outputs) & ~self.runs.lacking_all
        failed = torch.cat([self.failed, self.runs.X[is_lacking]])
        return replace(self, failed=failed, runs=self.runs.at(~is_lacking)) if is_lacking.any() else self


class Goal(ABC):
    """A purpose for further runs, for `propose` and `sequential_design`.

    Example:
        >>> from gpytorch_kb.design import propose
        >>> class LeastSure(Goal):
        ...     def choose(self, request):
        ...         X = request.space.candidates(500, request.seed)
        ...         return X[request.model.predict(X).variance.topk(request.n).indices]
        >>> model = KnownBoundaryGP([[0.0], [0.2]], [1.0, 2.0], bounds=[[0], [1]], lengthscale=0.3, outputscale=1.0)
        >>> bool(propose(model, 1, LeastSure()) > 0.9)
        True
    """

    @abstractmethod
    def choose(self, request: Request) -> Tensor:
        """The next `request.n x d` runs. It must keep no state, so that a campaign can go on in another process."""


class Emulate(Goal):
    """Lower the emulator's mean variance, as `v_optimal` does. `goal="emulate"` is this over the whole box.

    Args:
        mc_points: `M x d` points that stand for the region or the input distribution that matters.

    Example:
        >>> from gpytorch_kb.design import propose
        >>> empty = KnownBoundaryGP(None, None, bounds=[[0], [10]])
        >>> bool(propose(empty, 3, Emulate(torch.linspace(2, 4, 50))).max() <= 4)
        True
    """

    def __init__(self, mc_points: ArrayLike = None) -> None:
        self.mc_points = mc_points

    def choose(self, request: Request) -> Tensor:
        gradients = not request.model.state.data.runs.slopes.isnan().all()
        description = describe_some(request.model)
        avoided = torch.cat([request.pending, request.failed.unique(dim=0)])
        return planned(description, request.space, request.n, gradients, self.mc_points, request.seed, avoided)
