"""A user's GPyTorch kernel as a part of a member that our search can fit."""

import copy
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from gpytorch.kernels import Kernel, ProductKernel, ScaleKernel
from torch import Tensor

from gpytorch_kb.hosts.bases import active_columns, innermost, leaves, read_kernel
from gpytorch_kb.members import kernels
from gpytorch_kb.members.options import FitOptions
from gpytorch_kb.members.part import Range, Ranges
from gpytorch_kb.members.priors import Normal
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.processes.prior import Prior
from gpytorch_kb.state.stored import UsersKernel

Values = Mapping[str, Tensor]
"""Some of a kernel's parameters, flattened. One that has only a lower bound is given as its excess over that."""

POSITIVE, UNBOUNDED = Range(limits=(-9, 9), stride=1.0, prior=Normal(1.5)), Range(limits=(-10, 10), stride=1.0)


class GivenKernel(UsersKernel):
    """It holds a copy of the kernel. The parameters that required gradients when it was given are the free ones."""

    def __init__(self, kernel: Kernel, like: Tensor) -> None:
        super().__init__()
        self.kernel = copy.deepcopy(kernel).to(like)
        self.dim = like.shape[-1]
        self.columns = active_columns(kernel) or tuple(range(self.dim))
        if kernel.batch_shape:
            raise ValueError(f"The kernel has batch shape {tuple(kernel.batch_shape)}. Give it none.")
        self.separate = type(innermost(kernel)) is ProductKernel
        scales = [module for module in self.kernel.modules() if type(module) is ScaleKernel]
        self.sets_variance = any(
            self._has_prior(s, "outputscale") or not s.raw_outputscale.requires_grad for s in scales
        )
        for scale in scales if not self.sets_variance else ():  # The model's own outputscale does their job.
            scale.raw_outputscale.requires_grad_(False)
        self.free = [f"kernel.{name}" for name, value in self.kernel.named_parameters() if value.requires_grad]
        self.at_default = {name for name in self.free if not self.get_parameter(name).any()}

    @staticmethod
    def _has_prior(module: Any, name: str) -> bool:
        return f"{name}_prior" in module._priors

    def _owner(self, name: str) -> tuple[Any, str, Any]:
        """The module with this parameter, its name there, and its constraint if that has only a lower bound."""
        path, _, own = name.rpartition(".")
        module = self.get_submodule(path)
        constraint = getattr(module, f"{own}_constraint", None)
        positive = constraint is not None and constraint.enforced and constraint.upper_bound.isinf().all()
        return module, own.removeprefix("raw_"), constraint if positive else None

    @torch.no_grad()
    def present(self) -> dict[str, Tensor]:
        """The `Values` of the free parameters."""
        values = {}
        for name in self.free:
            constraint = self._owner(name)[2]
            raw = self.get_parameter(name)
            values[name] = (
                raw.clone() if constraint is None else constraint.transform(raw) - constraint.lower_bound
            ).flatten()
        return values

    def ranges(self, usual_lengthscale: Tensor) -> Ranges:
        """A parameter without a prior gets a wide one about its present value, or the usual one for a lengthscale."""
        columns = dict(leaves(innermost(self.kernel), self.columns))
        ranges = {}
        for name, unit in self.present().items():
            module, own, constraint = self._owner(name)
            if own == "lengthscale" and name in self.at_default and not hasattr(module, "period_length"):
                usual = usual_lengthscale[list(columns.get(module, self.columns))]
                unit = usual if len(usual) == len(unit) else usual.log().mean().exp().expand_as(unit)
            prior = None if self._has_prior(module, own) else POSITIVE.prior
            ranges[name] = UNBOUNDED if constraint is None else POSITIVE._replace(unit=unit, prior=prior)
        return ranges

    def _raw(self, values: Values) -> dict[str, Tensor]:
        raw = {name: values[name].view_as(self.get_parameter(name)) for name in self.free if name in values}
        for name in raw:
            if (constraint := self._owner(name)[2]) is not None:
                raw[name] = constraint.inverse_transform(constraint.lower_bound + raw[name])
        return raw

    def _with(self, values: Values) -> Kernel:
        replaced = {id(self.get_parameter(name)): raw for name, raw in self._raw(values).items()}
        return copy.deepcopy(self.kernel, replaced) if replaced else self.kernel

    def prior(self, values: Values) -> Prior:
        return read_kernel(self._with(values), self.columns, self.dim)

    def log_prior(self, values: Values) -> Tensor | float:
        kernel = self._with(values) if any(True for _ in self.kernel.named_priors()) else self.kernel
        return sum(prior.log_prob(get(module)).sum() for _, module, prior, get, _ in kernel.named_priors())

    def record(self) -> dict[str, Any]:
        parts = [module for module in self.kernel.modules() if isinstance(module, Kernel)]
        structure = [(type(k).__name__, active_columns(k), k.ard_num_dims, getattr(k, "nu", None)) for k in parts]
        text = ", ".join(f"{name}(active_dims={own}, ard_num_dims={ard}, nu={nu})" for name, own, ard, nu in structure)
        return {"structure": text, "free": self.free, "at default": sorted(self.at_default)}

    def part(self) -> "_OwnKernel":
        return _OwnKernel(torch.ones(self.dim, dtype=torch.float64), self, {})

    @torch.no_grad()
    def assign(self, part: kernels.Kernel) -> None:
        assert isinstance(part, _OwnKernel)
        for name, raw in self._raw(part.values).items():
            self.get_parameter(name).copy_(raw)


@dataclass(frozen=True, eq=False)
class _OwnKernel(kernels.Kernel):
    """Its `lengthscale` is not used."""

    module: GivenKernel
    values: Values
    """Those that a search has moved from the module's own."""

    saved_as = "own"

    def numbers(self) -> dict[str, Tensor]:
        return self.module.present() | dict(self.values)

    def with_numbers(self, numbers: Values) -> Self:
        return replace(self, values={**self.values, **numbers})

    def restarted(self, problem: Problem) -> Self:
        return self.with_numbers({name: own.unit for name, own in self.ranges(problem).items() if own.unit is not None})

    def prior(self, width: Tensor, columns: kernels.Columns, on_boundaries: bool) -> Prior:
        return self.module.prior(self.values)

    def ranges(self, problem: Problem) -> Ranges:
        return self.module.ranges(problem.usual_lengthscale)

    def lengthscale_ranges(self, problem: Problem) -> Ranges:
        return {name: own for name, own in self.ranges(problem).items() if name.endswith("lengthscale")}

    def trainable(self, options: FitOptions) -> tuple[str, ...]:
        return ()

    def log_prior(self) -> Tensor | float:
        return self.module.log_prior(self.values)

    def batch_key(self, data: object) -> Hashable:
        """It shares a batch with nothing, not even itself."""
        return object()

    def describe(self, problem: Problem) -> str:
        return "your kernel"
