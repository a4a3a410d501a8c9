"""The default fit. docs/fitting.md describes the method."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.models.hyperparameters import Hyperparameters
from gpytorch_kb.models.objective import RunLikelihood, boundary_evidence, log_prior, typical_lengthscale
from gpytorch_kb.models.prior import Setting
from gpytorch_kb.optimize import minimize
import os, json
O = json.loads(os.environ.get("TUNE", "{}"))
LOG = []

SCREENING_ROWS = 250


class _Unknown(NamedTuple):
    """A free hyperparameter. The optimiser's z gives `stride * z`, or for a positive one `unit * exp(stride * z)`."""

    name: str
    start: Tensor
    lower: float
    upper: float
    stride: float = 1.0
    unit: Tensor | None = None


class _Found(NamedTuple):
    loss: float
    setting: Setting


class _Search:
    """Maximises the posterior over what the user left free."""

    def __init__(self, likelihood: RunLikelihood, hyper: Hyperparameters) -> None:
        self.knowledge = knowledge = likelihood.knowledge
        self.free, box = hyper.free, knowledge.scales.box
        self.variance = box.new_tensor(knowledge.scales.spread**2)
        self.typical = typical_lengthscale(knowledge)
        defaults = {"lengthscale": 0.75 * self.typical, "outputscale": self.variance, "noise": 1e-2 * self.variance}
        self.start = hyper.setting()._replace(**{name: defaults[name] for name in self.free})
        self.learn_warp = hyper.learn_warp
        if self.learn_warp:
            self.start = self.start._replace(box=box, bend=0 * box[0], growth=0 * box[0], reach=None)
        rows = len(likelihood.observations)
        self.enough = rows > knowledge.dim + 3 or (rows > 0 and bool(likelihood.terms(self.start)[2] > 2))
        if not self.enough:
            self.free -= {"outputscale", "noise"}
        self.profile = likelihood.exact and "outputscale" in self.free

    def _unknowns(self, setting: Setting) -> list[_Unknown]:
        unknowns = []
        for name, unit, lower, upper, stride in (
            ("lengthscale", self.typical, -7.0, 7.0, 1.0),
            ("outputscale", self.variance, -20.0, 25.0, 3.0),
            ("noise", self.variance, -25.0, 2.0, 3.0),
        ):
            if name in self.free and not (name == "outputscale" and self.profile):
                unknowns.append(_Unknown(name, (getattr(setting, name) / unit).log(), lower, upper, stride, unit))
        if self.learn_warp and setting.bend is not None and setting.growth is not None:
            unknowns += [_Unknown("bend", setting.bend, -5.0, 5.0), _Unknown("growth", setting.growth, -4.0, 4.0, O.get("gs", 0.4))]
        if self.learn_warp and setting.reach is not None:
            unknowns.append(_Unknown("reach", setting.reach.log(), -8.0, 0.0, 2.0, torch.ones_like(setting.reach)))
        return unknowns

    def loss(self, setting: Setting, likelihood: RunLikelihood) -> Tensor:
        LOG.append(setting.kernel)
        density = likelihood.profiled(setting)[0] if self.profile else likelihood.log_density(setting)
        return -(density + boundary_evidence(setting, self.knowledge) + log_prior(setting, self.knowledge))

    def improve(self, setting: Setting, likelihood: RunLikelihood, steps: int, shrink: float = 1.0) -> _Found:
        if not (unknowns := self._unknowns(setting)):
            return _Found(self.loss(setting, likelihood).item(), setting)
        sizes = [unknown.start.numel() for unknown in unknowns]
        strides = shrink * np.repeat([unknown.stride for unknown in unknowns], sizes)
        lower, upper = (np.repeat([getattr(u, end) for u in unknowns], sizes) / strides for end in ("lower", "upper"))
        stride = setting.box.new_tensor(strides)

        def unpack(z: Tensor) -> Setting:
            parts = zip(unknowns, (stride * z).split(sizes), strict=True)
            return setting._replace(**{u.name: v if u.unit is None else u.unit * v.view_as(u.unit).exp() for u, v in parts})

        start = torch.cat([unknown.start.flatten() for unknown in unknowns]) / stride
        best, least = minimize(lambda z: self.loss(unpack(z), likelihood), start, lower, upper, steps, O.get("tol", 0.05))
        return _Found(least, unpack(best))


def _stages(likelihood: RunLikelihood) -> list[RunLikelihood]:
    """Growing random subsets of the points, then all of them."""
    observations, knowledge = likelihood.observations, likelihood.knowledge
    stages, size = [], max(SCREENING_ROWS, 12 * knowledge.dim)
    while 1.6 * size < len(observations):
        _, point = observations.points.unique(dim=0, return_inverse=True)
        luck = torch.from_numpy(np.random.default_rng(0).random(len(point))).to(point.device)[point]
        stages.append(RunLikelihood(observations[luck <= luck.kthvalue(size).values], knowledge))
        size *= 3
    return [*stages, likelihood]


@torch.no_grad()
def estimate(likelihood: RunLikelihood, hyper: Hyperparameters, orders: list) -> tuple[Setting, bool]:
    """The hyperparameters, and whether the variance is an estimate from exact data."""
    search, (first, *later) = _Search(likelihood, hyper), _stages(likelihood)
    start = search.start._replace(kernel="rbf") if hyper.choose_kernel else search.start
    found = [search.improve(start, first, steps=O.get("steps", 60))]
    if hyper.choose_kernel and all(wrt.count(column) <= 2 for wrt in orders for column in wrt):
        rough = (found[0].setting if O.get("warm", 1) else start)._replace(kernel="matern52")
        if "lengthscale" in search.free:
            rough = rough._replace(lengthscale=O.get("lf", 2) * rough.lengthscale)
        found.append(search.improve(rough, first, steps=O.get("steps", 60)))
    for stage in later:
        found = [min(found, key=lambda f: f.loss)] if stage is likelihood else found
        found = [search.improve(f.setting, stage, steps=25 if len(stage.observations) < 1000 else 10, shrink=0.2) for f in found]
    setting = min(found, key=lambda f: f.loss).setting
    if not search.profile:
        return setting, False
    squares, _, count = likelihood.terms(setting)
    variance = squares / max(count - 2, 1) + (1e-10 * search.knowledge.scales.spread) ** 2
    return setting._replace(outputscale=variance), True
