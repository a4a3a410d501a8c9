"""The link from our mean and kernel to the transforms of the model that holds them.

Boundaries are stated in the simulator's units, but BoTorch hands a model's modules transformed
inputs and expects transformed outputs. GPyTorch never fires forward hooks, so the link is made
by torch's process-wide hook on submodule assignment, which returns at once for other parents.

A model and its modules share one `Link`. It holds the transform objects themselves, outside
`_modules`: that survives copying and pickling, adds nothing to `state_dict`, and outlives
pathwise sampling's temporary removal of `outcome_transform`. Their coefficients are read on each
call, since loading and learnt bounds replace them. Transforms are never called, as that refits them.
"""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from botorch.models import MultiTaskGP
from botorch.models.model import Model
from botorch.models.transforms.input import AffineInputTransform, InputStandardize, Normalize
from botorch.models.transforms.outcome import Standardize
from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.models import GP
from torch import Tensor, nn

from gpytorch_kb.hosts.units import Units

_HONOURED = {
    "input_transform": (Normalize, InputStandardize, AffineInputTransform),
    "outcome_transform": (Standardize,),
}


@dataclass
class Link:
    transforms: dict[str, Any] = field(default_factory=dict)
    kernel_tokens: set[str] = field(default_factory=set)
    mean_tokens: set[str] = field(default_factory=set)
    has_derivative_rows: bool = False

    def check(self) -> None:
        if self.has_derivative_rows and self.transforms:
            raise ValueError(
                f"The model's {' and '.join(self.transforms)} would corrupt derivative rows. Use KnownBoundaryGP, "
                "which scales by the chain rule, or pass outcome_transform=None and no input_transform."
            )
        for name, transform in self.transforms.items():
            always = all(getattr(transform, f"transform_on_{when}", True) for when in ("train", "eval", "fantasize"))
            if type(transform) not in _HONOURED[name] or not always:
                raise TypeError(
                    f"Known boundaries cannot be carried through this {type(transform).__name__}. As {name} use "
                    f"{' or '.join(kind.__name__ for kind in _HONOURED[name])}, applied always, or none; otherwise "
                    "transform the data and the boundaries yourself."
                )

    def require_pair(self, token: str) -> None:
        if token not in self.kernel_tokens & self.mean_tokens:
            lacking = "KnownBoundaryMean" if token in self.kernel_tokens else "BoundaryAdjustedKernel"
            raise ValueError(
                f"This model holds half a pair: it lacks the matching {lacking}. Give it both covar = "
                "BoundaryAdjustedKernel(base, boundaries) and mean = KnownBoundaryMean(base_mean, covar)."
            )

    def units(self, stated: Units | None, like: Tensor) -> Units | None:
        """The map to raw units from those of the `... x d` points: `... x 1 x d` for x, and `... x 1` for y."""
        if stated is None and not self.transforms:
            return None
        if (transform := self.transforms.get("input_transform")) is None:
            shift = like.new_zeros(1, like.shape[-1], dtype=torch.float64)
            stretch = torch.ones_like(shift)
        else:
            shift = transform.offset.double()
            stretch = transform.coefficient.double()
            if transform.reverse:
                shift = -shift / stretch
                stretch = 1 / stretch
            if getattr(transform, "indices", None) is not None:
                blank = shift.new_zeros(*shift.shape[:-1], like.shape[-1])
                shift = blank.index_copy(-1, transform.indices, shift)
                stretch = (blank + 1).index_copy(-1, transform.indices, stretch)
        if (transform := self.transforms.get("outcome_transform")) is not None:
            level = transform.means[..., 0].double()
            spread = transform.stdvs[..., 0].double()
        else:
            level = shift.new_zeros(1)
            spread = shift.new_ones(1)
        found = Units(shift, stretch, level, spread)
        return found if stated is None else stated.after(found)

    @property
    def input_width(self) -> int:
        """The number of columns that the input transform expects, or 0."""
        return getattr(self.transforms.get("input_transform"), "_d", 0)


class Linked:
    """A module that takes part in the link."""

    link: Link | None = None
    role: str
    """Either "kernel", "mean", or "derivatives" for a module whose rows are not all values."""
    token: str
    """Shared by a mean and its kernel. It survives copying."""
    is_view = False
    """Whether its parameters are those of a `KnownBoundaryGP`."""


def _own_copy(child: nn.Module, link: Link) -> nn.Module:
    """A module that another model holds is copied, to leave that model whole."""
    members = [module for module in child.modules() if isinstance(module, Linked)]
    if any(member.is_view and member.link is None for member in members):
        return copy.deepcopy(child)
    if others := [member.link for member in members if member.link is not None and member.link is not link]:
        return copy.deepcopy(child, {id(shared): shared for shared in (*child.parameters(), *others)})
    return child


def _relink(model: GP, children: dict[str, Any], link: Link) -> None:
    modules = [module for child in children.values() if child is not None for module in child.modules()]
    members: list[Any] = [module for module in modules if isinstance(module, Linked)]
    if members and (isinstance(model, MultiTaskGP) or getattr(model, "_num_outputs", 1) > 1):
        raise ValueError(
            "Each output needs its own boundaries. Use KnownBoundaryGP, or one model each in a ModelListGP."
        )
    kernels = {member.token: member for member in members if member.role == "kernel"}
    link.kernel_tokens = set(kernels)
    link.mean_tokens = {member.token for member in members if member.role == "mean"}
    link.has_derivative_rows = any(member.role == "derivatives" for member in members)
    for member in members:
        member.link = link
        if member.role == "mean" and member.token in kernels:  # Hosts copy a mean apart from its kernel.
            member.__dict__["kernel"] = kernels[member.token]
    for outer in (module for module in modules if isinstance(module, Kernel) and module.active_dims is not None):
        columns = tuple(outer.active_dims.flatten().tolist())
        if any(inner in outer.modules() and inner.columns != columns for inner in kernels.values()):
            raise ValueError(
                f"A {type(outer).__name__} around the BoundaryAdjustedKernel has active_dims of its own, which "
                "the mean would not see. Set active_dims on the BoundaryAdjustedKernel instead."
            )
    for scale in (module for module in modules if isinstance(module, ScaleKernel)):
        if any(k in scale.modules() and any(b.error for b in k.boundaries) for k in kernels.values()):
            raise ValueError(
                "A ScaleKernel around the BoundaryAdjustedKernel would scale the boundaries' errors too. Put it inside."
            )
    model.__dict__["_known_boundary_link"] = link


def _on_assignment(parent: nn.Module, name: str, child: nn.Module | None) -> nn.Module | None:
    if not isinstance(parent, GP | Model):
        return None
    link = parent.__dict__.get("_known_boundary_link")
    children = {**parent._modules, name: child}
    if isinstance(parent, GP) and not any(
        isinstance(module, GP) for module in (() if child is None else child.modules())
    ):
        if child is not None and any(isinstance(module, Linked) for module in child.modules()):
            link = link or Link()
            children[name] = child = _own_copy(child, link)
        if link is not None:
            _relink(parent, children, link)
    transforms = {key: children[key] for key in _HONOURED if children.get(key) is not None}
    if transforms or name in _HONOURED:
        # A variational model keeps the transforms, and a GP below it keeps the modules.
        below = (getattr(module, "_known_boundary_link", None) for module in children.values())
        for found in filter(None, (link, *below)):
            Link(transforms, has_derivative_rows=found.has_derivative_rows).check()
            found.transforms = {
                key: value
                for key, value in {**found.transforms, **transforms}.items()
                if key != name or child is not None
            }
    return child


nn.modules.module.register_module_module_registration_hook(_on_assignment)  # type: ignore[arg-type]
