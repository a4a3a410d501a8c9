"""The default fit's warp, as a GPyTorch kernel."""

from functools import partial
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.priors import Prior
from torch import Tensor, nn

from gpytorch_kb.hosts.bases import active_columns, leaves, read_kernel, spread_out
from gpytorch_kb.hosts.stationary import refuse_last_dim_is_batch
from gpytorch_kb.hosts.units import InModelUnits, Units
from gpytorch_kb.inputs import ArrayLike, as_bounds
from gpytorch_kb.kernels.warp import Warp
from gpytorch_kb.members.priors import StudentT
from gpytorch_kb.members.warps import GROWTH_PRIOR, STRETCH_PRIOR


class _StudentTPrior(Prior, torch.distributions.StudentT):  # type: ignore[misc]
    def __init__(self, prior: StudentT) -> None:
        nn.Module.__init__(self)
        torch.distributions.StudentT.__init__(self, prior.degrees_of_freedom, 0.0, prior.scale, validate_args=False)
        self._transform = None


def _get(name: str, kernel: Kernel) -> Tensor:
    return getattr(kernel, name)


def _set(name: str, kernel: Kernel, value: Tensor) -> None:
    kernel.initialize(**{name: value})


class WarpedKernel(Kernel):
    """`s(x) k(v(x), v(x')) s(x')`, where v stretches one end of each input, and s lets the amplitude grow along it.

    With u an input's position in the bounds, `t = log(1 + (exp(stretch) - 1) u) / stretch`. Then v is t times the
    width, and s is the product of `exp(growth (t - 1/2))`. The parameters `stretch` and `growth`, each
    `batch_shape x 1 x d`, start at zero and have the priors of the default fit.

    Args:
        base_kernel: A kernel that `BoundaryAdjustedKernel` accepts. This one is then accepted too.
        bounds: The `2 x d` box, in the units that the kernel sees: under `Normalize`, the unit cube.

    Example:
        >>> from gpytorch.kernels import RBFKernel
        >>> WarpedKernel(RBFKernel(ard_num_dims=2), [[0, 0], [1, 1]]).stretch.shape
        torch.Size([1, 2])
    """

    stretch: Tensor
    growth: Tensor

    def __init__(self, base_kernel: Kernel, bounds: ArrayLike) -> None:
        box = as_bounds(bounds)
        leaves(base_kernel, tuple(range(box.shape[1])))
        super().__init__(batch_shape=base_kernel.batch_shape, active_dims=active_columns(base_kernel))
        self.base_kernel, self.bounds = base_kernel, box.tolist()  # GPyTorch would index a buffer as if batched.
        for name, prior in (("stretch", STRETCH_PRIOR), ("growth", GROWTH_PRIOR)):
            self.register_parameter(name, nn.Parameter(torch.zeros(*self.batch_shape, 1, box.shape[1])))
            self.register_prior(f"{name}_prior", _StudentTPrior(prior), partial(_get, name), partial(_set, name))

    @property
    def is_stationary(self) -> bool:
        return False

    def warp(self, columns: tuple[int, ...], dim: int, units: Units | None) -> Warp:
        """The warp of raw `dim`-wide points, of which this kernel sees `columns` in `units`."""
        box = torch.tensor(self.bounds, dtype=torch.float64, device=self.stretch.device)
        lower = spread_out(box[:1], columns, dim, 0.0)
        width = spread_out(box[1:] - box[:1], columns, dim, 1.0)
        if units is not None:
            lower = units.to_raw(lower)
            width = units.x_scale * width
        bend = spread_out(self.stretch, columns, dim, 0.0)
        growth = spread_out(self.growth, columns, dim, 0.0)
        return Warp(lower, width, bend, growth, logarithmic=True)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        refuse_last_dim_is_batch(params)
        prior = read_kernel(self, tuple(range(x1.shape[-1])), x1.shape[-1])
        return InModelUnits(prior).between(x1, x2, diag, self.batch_shape).to(x1.dtype)
