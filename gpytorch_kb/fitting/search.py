"""Maximise the posterior over the hyperparameters that the user left free."""

from collections.abc import Set
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.fitting.hyperparameters import Calibration, Hyperparameters, declarations
from gpytorch_kb.fitting.objective import Likelihood, boundary_evidence, log_prior
from gpytorch_kb.optimize import minimize


class Candidate(NamedTuple):
    loss: float
    hyper: Hyperparameters


class Search:
    """Everything is relative to the problem's own scales, so units matter only through round-off."""

    def __init__(self, likelihood: Likelihood, hyper: Hyperparameters, free: Set[str]) -> None:
        self.data, self.declared, scales = likelihood.data, declarations(likelihood.data.scales), likelihood.data.scales
        if not isinstance(hyper.kernel, str):
            own = hyper.kernel.declarations(self.declared["lengthscale"].unit)
            self.declared, free = {**self.declared, **own}, {*free, *own}
        starts = {name: self.declared[name].default for name in free & self.declared.keys() - {"slack", "smoother"}}
        if "lengthscale" in free:
            starts["lengthscale"] = 0.75 * starts["lengthscale"]
        self.start = replace(hyper, calibration=Calibration()).updated("rbf" if "kernel" in free else None, **starts)
        if "bend" in free:
            self.start = replace(self.start.updated(slack=None), box=scales.box, straight=None)
        rows = len(likelihood.observations)
        self.enough = rows > len(scales.width) + 3 or (rows > 0 and bool(likelihood.terms(self.start)[2] > 2))
        """Whether the rows that the trend leaves over can identify a variance."""
        if not self.enough:
            free = {name for name in free if name not in ("outputscale", "noise", "bend", "growth")}
            # An input that is idle on the boundaries may matter off them. Only runs can show that it does not.
            self.declared["lengthscale"] = self.declared["lengthscale"]._replace(limits=(-7, 0))
        elif "smoother" in free and self.data.samples.informative:
            self.start = self.start.updated(smoother=self.declared["smoother"].default)
        self.profile = likelihood.exact and "outputscale" in free
        """Whether the best outputscale has a closed form."""
        self.searched = [
            name for name in self.declared if name in free and not (self.profile and name == "outputscale")
        ]

    def loss(self, hyper: Hyperparameters, likelihood: Likelihood) -> Tensor:
        density = likelihood.profiled(hyper)[0] if self.profile else likelihood.log_density(hyper)
        own = 0.0 if isinstance(hyper.kernel, str) else hyper.kernel.log_prior(hyper.values)
        return -(density + boundary_evidence(hyper, self.data) + log_prior(hyper, self.declared) + own)

    def best_start(self, hyper: Hyperparameters, likelihood: Likelihood) -> Hyperparameters:
        """Try shorter lengthscales, down to the runs' spacing. At one far too long, the slope points the wrong way."""
        dim, lengths = self.data.boundaries.dim, [name for name in self.searched if name.endswith("lengthscale")]
        ratio, trials = 0.375 * dim**0.5 * max(len(likelihood.observations), 1) ** (1 / dim), [hyper]
        while lengths and ratio > 3 ** (len(trials) - 1):
            trials.append(hyper.updated(**{name: trials[-1].values[name] / 3 for name in lengths}))
        return min(trials, key=lambda trial: self.loss(trial, likelihood).item()) if len(trials) > 1 else hyper

    def improve(
        self, hyper: Hyperparameters, likelihood: Likelihood, evaluations: int = 70, step: float = 1.0
    ) -> Candidate:
        """Descend from `hyper`, with a first move of about `step` in the logarithms."""
        if not (unknowns := {name: self.declared[name] for name in self.searched if name in hyper.values}):
            return Candidate(self.loss(hyper, likelihood).item(), hyper)
        sizes = [len(own.unit) for own in unknowns.values()]
        lower, upper, strides = np.repeat([(*own.limits, step * own.stride) for own in unknowns.values()], sizes, 0).T
        stride = hyper.box.new_tensor(strides)

        def decode(z: Tensor) -> Hyperparameters:
            parts = zip(unknowns.items(), (stride * z).split(sizes), strict=True)
            return hyper.updated(**{name: own.decode(part) for (name, own), part in parts})

        best, least = minimize(
            lambda z: self.loss(decode(z), likelihood),
            torch.cat([own.encode(hyper.values[name]) for name, own in unknowns.items()]) / stride,
            lower / strides,
            upper / strides,
            evaluations,
            tolerance=max(0.1, 1e-3 * len(likelihood.observations)),
        )
        return Candidate(least, decode(best))
