"""All that only models from format 1 need: two parts that no fit proposes any more, and the step to format 2."""

import copy
import math
from dataclasses import dataclass, fields
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gpytorch_kb.boundaries.layout import Block
from gpytorch_kb.inputs import Wrt
from gpytorch_kb.kernels.factors import Factor, Stationary
from gpytorch_kb.kernels.product import SitesOf, exact_sites
from gpytorch_kb.kernels.rows import Pair, Side, inner, once_per_side
from gpytorch_kb.kernels.sites import Sites
from gpytorch_kb.kernels.squeeze import Squeeze
from gpytorch_kb.kernels.warp import Warp
from gpytorch_kb.members.member import Conditioning
from gpytorch_kb.members.warps import Bend


class _SlackSites(Sites):
    """Sites that still hold exactly, but of whose values a `share` fades within a thin layer.

    What fades becomes variance. With a share of 1, beyond the layer, this is the unconditioned kernel.
    """

    def __init__(self, full: Sites, layer: Sites, share: Tensor) -> None:
        super().__init__(full.factor, full.block, full.locations)
        self.full = full
        self.layer = layer
        self.share = share
        self.round_off = full.round_off

    @property
    def root(self) -> Tensor:
        return self.full.root

    def _weights(self, x: Side, wrt: Wrt) -> Tensor:
        return torch.lerp(self.full.weights(x, wrt), self.layer.weights(x, wrt), self.share)

    @once_per_side
    def _faded(self, x: Side, wrt: Wrt) -> Tensor:
        return self.share * (self.full.weights(x, wrt) - self.layer.weights(x, wrt)) @ self.root

    def _residual(self, x1: Side, x2: Side, diag: bool) -> Pair:
        full = self.full.residual(x1, x2, diag)
        return cache(lambda wrt1, wrt2: full(wrt1, wrt2) + inner(self._faded(x1, wrt1), self._faded(x2, wrt2), diag))

    weights, residual = _weights, _residual  # Both parts are already exact on the sites.


@dataclass(frozen=True, eq=False)
class Slack(Conditioning, saved_as="slack"):
    share: Tensor
    """Of the boundaries' values, how much fades."""
    thickness: Tensor
    """Of the layer, over the box's width."""

    def _sites(self, width: Tensor, factor: Factor, block: Block, locations: Tensor) -> Sites:
        full = exact_sites(factor, block, locations)
        if not isinstance(factor, Stationary):
            return full
        thin = copy.copy(factor)
        thin.lengthscale = (self.thickness * width)[None]
        return _SlackSites(full, exact_sites(thin, block, locations), self.share[None])

    def batch_key(self, data: object) -> object:
        """Such a model had one member, which shares a batch with nothing."""
        return object()

    def sites_of(self, width: Tensor) -> SitesOf:
        return partial(self._sites, width)


@dataclass(frozen=True, eq=False)
class _StraightenedWarp(Warp):
    straight: Tensor | None = None

    def curved_span(self, steepness: Tensor) -> tuple[Tensor, Tensor]:
        assert self.straight is not None
        first, last = super().curved_span(steepness)
        return torch.where(self.straight[0], 0.0, first), torch.where(self.straight[1], 1.0, last)


@dataclass(frozen=True, eq=False)
class StraightenedBend(Bend, saved_as="straightened_bend"):
    straight: Tensor
    """`2 d` flags, for the box's lower and then its upper faces: whether a straight line starts right there."""

    def batch_key(self, data: object) -> object:
        return object()

    def warp(self, box: Tensor, growth: Tensor, squeeze: Squeeze | None) -> Warp:
        usual = super().warp(box, growth, squeeze)
        shared = {field.name: getattr(usual, field.name) for field in fields(usual)}
        return _StraightenedWarp(**shared, straight=self.straight.view(2, -1).bool())


def to_format_2(content: dict[str, Any]) -> dict[str, Any]:
    """Its outputscale included the calibration, and its warp was straight from the box's faces on."""
    old = content["hyperparameters"]
    is_inferred = math.isnan(content["new_variance"])
    new = {name: old[f"log_{name}"].flatten() for name in ("lengthscale", "outputscale", *["noise"] * is_inferred)}
    new |= {name: old[name] for name in ("box", "bend", "growth") if old[name].any()}
    new |= {"slack": old["slack"].log()} if old["slack"].all() else {}
    new["setup"] = old["box"].new_tensor([old["kernel"], 1, 1, old["student"], content["trained"]])
    # The straight line stays wherever predictions inside the bounds depend on it.
    sites = [content["scales"]["bounds"], content["runs"]["X"], *(record["X"] for record in content["derivatives"])]
    used = torch.cat([*sites, *(record["points"] for record in content["boundaries"])])
    straight = torch.stack([used.amin(0) < old["box"][0], used.amax(0) > old["box"][1]]) & (old["bend"] != 0)
    if straight.any():
        new["straight"] = straight.double()
    free = [*content["free"], "calibration", *["kernel"] * content["choose_kernel"], *["shape"] * content["learn_warp"]]
    doubted = ["gradient_noise", *["noise"] * (content["new_variance"] == 0)]
    return content | {
        "version": 2,
        "hyperparameters": {f"{name}_0": value for name, value in new.items()},
        "options": {"free": free, "doubted": doubted},
        "trend": "auto" if content["trend"] == "constant" else content["trend"],
        "own kernel": None,
        "surrogates": None,
    }
