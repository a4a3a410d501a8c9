"""A user's GPyTorch kernel as a set of hyperparameters that our search can fit."""

import copy
from typing import Any

import torch
from gpytorch.kernels import Kernel, ProductKernel, ScaleKernel
from torch import Tensor, nn

from gpytorch_kb.fitting.hyperparameters import Hyperparameter, Values
from gpytorch_kb.hosts.bases import active_columns, innermost, leaves, read_kernel
from gpytorch_kb.processes.prior import Prior


def _log_normal(z: Tensor) -> Tensor:
    return (z / 1.5).square().sum(-1)


class GivenKernel(nn.Module):
    """It holds a copy of the kernel. The parameters that required gradients when it was given are the free ones."""

    def __init__(self, kernel: Kernel, like: Tensor) -> None:
        super().__init__()
        self.kernel, self.dim = copy.deepcopy(kernel).to(like), like.shape[-1]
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
        constraint = getattr(module := self.get_submodule(path), f"{own}_constraint", None)
        positive = constraint is not None and constraint.enforced and constraint.upper_bound.isinf().all()
        return module, own.removeprefix("raw_"), constraint if positive else None

    @torch.no_grad()
    def declarations(self, typical_lengthscale: Tensor) -> dict[str, Hyperparameter]:
        """A parameter without a prior gets a wide one about its present value, or a typical one for a lengthscale."""
        columns, declared = dict(leaves(innermost(self.kernel), self.columns)), {}
        for name in self.free:
            (module, own, constraint), raw = self._owner(name), self.get_parameter(name)
            if constraint is None:
                declared[name] = Hyperparameter(raw.flatten().clone(), False, (-10, 10), start=raw.mean().item())
                continue
            unit = (constraint.transform(raw) - constraint.lower_bound).flatten()
            if own == "lengthscale" and name in self.at_default and not hasattr(module, "period_length"):
                typical = typical_lengthscale[list(columns.get(module, self.columns))]
                unit = typical if len(typical) == len(unit) else typical.log().mean().exp().expand_as(unit)
            penalty = None if self._has_prior(module, own) else _log_normal
            declared[name] = Hyperparameter(unit, True, (-9, 9), 1.0, penalty)
        return declared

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
        """What a file needs, beside the parameters, to recognise the kernel and to fit it again."""
        parts = [module for module in self.kernel.modules() if isinstance(module, Kernel)]
        structure = [(type(k).__name__, active_columns(k), k.ard_num_dims, getattr(k, "nu", None)) for k in parts]
        text = ", ".join(f"{name}(active_dims={own}, ard_num_dims={ard}, nu={nu})" for name, own, ard, nu in structure)
        return {"structure": text, "free": self.free, "at default": sorted(self.at_default)}

    def frozen(self) -> Kernel:
        return copy.deepcopy(self.kernel).requires_grad_(False)

    @torch.no_grad()
    def assign(self, values: Values) -> None:
        for name, raw in self._raw(values).items():
            self.get_parameter(name).copy_(raw)
