"""Maximise the posterior over the hyperparameters that the user left free."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.models.hyperparameters import Hyperparameters
from gpytorch_kb.models.objective import RunLikelihood, boundary_evidence, log_prior, typical_lengthscale
from gpytorch_kb.models.prior import Setting
from gpytorch_kb.optimize import minimize


class _Unknown(NamedTuple):
    """The optimiser's z gives `stride * z`, or for a positive hyperparameter `unit * exp(stride * z)`."""

    name: str
    lower: float
    upper: float
    stride: float
    unit: Tensor | None = None

    def encode(self, setting: Setting) -> Tensor:
        value = getattr(setting, self.name)
        return (value if self.unit is None else (value / self.unit).log()).flatten()

    def decode(self, part: Tensor) -> Tensor:
        return part if self.unit is None else self.unit * part.view_as(self.unit).exp()


class Found(NamedTuple):
    loss: float
    setting: Setting


class Search:
    """Everything is relative to the problem's own scales, so units matter only through round-off."""

    def __init__(self, likelihood: RunLikelihood, hyper: Hyperparameters) -> None:
        self.knowledge = knowledge = likelihood.knowledge
        self.free, self.learn_warp, box = hyper.free, hyper.learn_warp, knowledge.scales.box
        self.variance, typical = box.new_tensor(knowledge.scales.spread**2), typical_lengthscale(knowledge)
        defaults = {"lengthscale": 0.75 * typical, "outputscale": self.variance, "noise": 1e-2 * self.variance}
        self.start = hyper.setting().updated({name: defaults[name] for name in self.free})
        if hyper.choose_kernel:
            self.start = self.start._replace(kernel="rbf")
        if self.learn_warp:
            self.start = self.start._replace(box=box, bend=0 * box[0], growth=0 * box[0], slack=None)
        rows = len(likelihood.observations)
        self.enough = rows > knowledge.dim + 3 or (rows > 0 and bool(likelihood.terms(self.start)[2] > 2))
        """Whether the rows that the trend leaves over can identify a variance."""
        if not self.enough:
            self.free -= {"outputscale", "noise"}
        elif self.learn_warp and knowledge.samples.informative:
            self.start = self.start._replace(smoother=0 * box[0])
        self.profile = likelihood.exact and "outputscale" in self.free
        """Whether the best outputscale has a closed form."""
        searched = self.free - ({"outputscale"} if self.profile else set())
        searched |= {"bend", "growth", "slack", "smoother"} if self.learn_warp and self.enough else set()
        unknowns = (
            # An input that is idle on the boundaries may matter off them. Only runs can show that it does not.
            _Unknown("lengthscale", -7.0, 7.0 if self.enough else 0.0, 1.0, typical),
            _Unknown("outputscale", -20.0, 25.0, 3.0, self.variance),
            _Unknown("noise", -25.0, 2.0, 3.0, self.variance),
            _Unknown("smoother", 0.0, 12.0, 1.5),
            _Unknown("bend", -5.0, 5.0, 1.0),
            _Unknown("growth", -4.0, 4.0, 0.4),
            _Unknown("slack", -20.0, 0.0, 2.0, box.new_ones(2)),
        )
        self._unknowns = [unknown for unknown in unknowns if unknown.name in searched]

    def loss(self, setting: Setting, likelihood: RunLikelihood) -> Tensor:
        density = likelihood.profiled(setting)[0] if self.profile else likelihood.log_density(setting)
        return -(density + boundary_evidence(setting, self.knowledge) + log_prior(setting, self.knowledge))

    def best_start(self, setting: Setting, likelihood: RunLikelihood) -> Setting:
        """Try shorter lengthscales, down to the runs' spacing. At one far too long, the slope points the wrong way."""
        spacing = max(len(likelihood.observations), 1) ** (-1 / self.knowledge.dim) * self.knowledge.scales.width
        trials = [setting]
        while "lengthscale" in self.free and (trials[-1].lengthscale > spacing).all():
            trials.append(setting._replace(lengthscale=trials[-1].lengthscale / 3))
        return min(trials, key=lambda trial: self.loss(trial, likelihood).item()) if len(trials) > 1 else setting

    def improve(self, setting: Setting, likelihood: RunLikelihood, evaluations: int = 70, step: float = 1.0) -> Found:
        """Descend from `setting`, with a first move of about `step` in the logarithms."""
        if not (unknowns := [unknown for unknown in self._unknowns if getattr(setting, unknown.name) is not None]):
            return Found(self.loss(setting, likelihood).item(), setting)
        starts = [unknown.encode(setting) for unknown in unknowns]
        sizes = [len(start) for start in starts]
        lower, upper, strides = np.repeat([(u.lower, u.upper, step * u.stride) for u in unknowns], sizes, 0).T
        stride = setting.box.new_tensor(strides)

        def decode(z: Tensor) -> Setting:
            parts = zip(unknowns, (stride * z).split(sizes), strict=True)
            return setting.updated({unknown.name: unknown.decode(part) for unknown, part in parts})

        best, least = minimize(
            lambda z: self.loss(decode(z), likelihood),
            torch.cat(starts) / stride,
            lower / strides,
            upper / strides,
            evaluations,
            tolerance=max(0.1, 1e-3 * len(likelihood.observations)),
        )
        return Found(least, decode(best))
