"""The link from our mean and kernel to the transforms of the model that holds them.

Boundaries are stated in the simulator's units, but BoTorch hands a model's modules transformed
inputs and expects transformed outputs. GPyTorch never fires forward hooks, so the link is made
by torch's process-wide hook on submodule assignment, which returns at once for other parents.

A model and its modules share one `Link`. It holds the transform objects themselves, outside
`_modules`: that survives copying and pickling, adds nothing to `state_dict`, and outlives
pathwise sampling's temporary removal of `outcome_transform`. Their coefficients are read on each
call, since loading and learnt bounds replace them. Transforms are never called, as that refits them.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from botorch.models import MultiTaskGP
from botorch.models.model import Model
from botorch.models.transforms.input import AffineInputTransform, InputStandardize, Normalize
from botorch.models.transforms.outcome import Standardize
from gpytorch.models import GP
from torch import Tensor, nn

_HONOURED = {
    "input_transform": (Normalize, InputStandardize, AffineInputTransform),
    "outcome_transform": (Standardize,),
}


class Units(NamedTuple):
    """How data were scaled by hand: raw x = x_offset + x_scale * x, and raw y = y_offset + y_scale * y.

    The x entries are numbers or have one value per column.

    Example:
        >>> units = Units(x_offset=[0.0, 100.0], x_scale=[2.0, 50.0], y_offset=10.0, y_scale=3.0)
    """

    x_offset: Any = 0.0
    x_scale: Any = 1.0
    y_offset: Any = 0.0
    y_scale: Any = 1.0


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
        shift = like.new_zeros(1, like.shape[-1], dtype=torch.float64)
        stretch = torch.ones_like(shift)
        if (transform := self.transforms.get("input_transform")) is not None:
            shift, stretch = transform.offset.double(), transform.coefficient.double()
            if transform.reverse:
                shift, stretch = -shift / stretch, 1 / stretch
            if getattr(transform, "indices", None) is not None:
                blank = shift.new_zeros(*shift.shape[:-1], like.shape[-1])
                shift, stretch = (
                    blank.index_copy(-1, transform.indices, shift),
                    (blank + 1).index_copy(-1, transform.indices, stretch),
                )
        if (transform := self.transforms.get("outcome_transform")) is not None:
            level, spread = transform.means[..., 0].double(), transform.stdvs[..., 0].double()
        else:
            level, spread = shift.new_zeros(1), shift.new_ones(1)
        if stated is None:
            return Units(shift, stretch, level, spread)
        x_offset, x_scale, y_offset, y_scale = (
            torch.as_tensor(part, dtype=torch.float64, device=like.device) for part in stated
        )
        return Units(x_offset + x_scale * shift, x_scale * stretch, y_offset + y_scale * level, y_scale * spread)


class Linked:
    """A module that takes part in the link. A mean and its kernel share a `token` that survives copying."""

    link: Link | None = None

    def register(self, link: Link, modules: list[Any]) -> None:
        """Record this module in the link of the model that holds `modules`."""
        raise NotImplementedError


def _own_copy(child: nn.Module, link: Link) -> nn.Module:
    """A module that another model holds is copied, with its parameters shared, to leave that model whole."""
    others = [module.link for module in child.modules() if isinstance(module, Linked) and module.link is not None]
    if all(other is link for other in others):
        return child
    return copy.deepcopy(child, {id(shared): shared for shared in (*child.parameters(), *others)})


def _relink(model: GP, children: dict[str, Any], link: Link) -> None:
    modules = [module for child in children.values() if child is not None for module in child.modules()]
    members = [module for module in modules if isinstance(module, Linked)]
    if members and (isinstance(model, MultiTaskGP) or getattr(model, "_num_outputs", 1) > 1):
        raise ValueError("Each output needs its own boundaries. Put one single-output model each in a ModelListGP.")
    link.kernel_tokens, link.mean_tokens, link.has_derivative_rows = set(), set(), False
    for member in members:
        member.link = link
        member.register(link, modules)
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
