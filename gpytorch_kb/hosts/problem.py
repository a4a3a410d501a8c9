"""What every test problem offers."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from botorch.test_functions.synthetic import SyntheticTestFunction
from torch import Tensor

from gpytorch_kb.boundaries import KnownBoundary
from gpytorch_kb.inputs import ArrayLike, as_tensor
from gpytorch_kb.optimize import outside_inference_mode

ClosedForm = Callable[[Tensor], Tensor]


def _negated(function: ClosedForm, X: Tensor) -> Tensor:
    return -function(X)


class KnownBoundaryProblem(SyntheticTestFunction):
    """A BoTorch test problem that maps `... x d` inputs to `...` values.

    Attributes:
        bounds: The `2 x d` box of inputs.
        simulate: The plain function, which takes inputs outside the bounds too.
        input_names: The name of each column.
        boundaries: Its `KnownBoundary` objects, negated with the problem.
    """

    def __init__(
        self,
        simulate: ClosedForm,
        ranges: Mapping[str, tuple[float, float]],
        known: Sequence[tuple[Mapping[int, float], ClosedForm]],
        noise_std: float | None,
        negate: bool,
    ) -> None:
        self.dim = len(ranges)
        self.continuous_inds = list(range(self.dim))
        self._bounds = list(ranges.values())
        super().__init__(noise_std=noise_std, negate=negate)
        self.simulate = simulate
        self.input_names = tuple(ranges)
        self.boundaries = [KnownBoundary(fixed, partial(_negated, g) if negate else g) for fixed, g in known]

    def _evaluate_true(self, X: Tensor) -> Tensor:
        return self.simulate(X)

    def forward(self, X: ArrayLike, noise: bool = True) -> Tensor:
        """The `...` outputs at `... x d` inputs, given as a tensor, an array or a list."""
        return super().forward(X if isinstance(X, Tensor) else as_tensor(X, "X"), noise=noise)

    @outside_inference_mode
    def gradient(self, X: ArrayLike) -> Tensor:
        """The noise-free `... x d` gradients at `... x d` inputs, by autograd."""
        with torch.enable_grad():
            X = as_tensor(X, "X").requires_grad_()
            return torch.autograd.grad(self(X, noise=False).sum(), X)[0]
