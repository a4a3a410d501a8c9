"""Maximise the posterior over the hyperparameters of several GPs at once. Those of one structure share a batch."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.fitting.hyperparameters import Hyperparameter, Hyperparameters
from gpytorch_kb.fitting.objective import Likelihood, boundary_evidence, log_prior
from gpytorch_kb.kernels.rows import join
from gpytorch_kb.optimize import minimize

CHECKED_SHARE = 1 / 3
SMALL_BATCHES = 120
"""Up to this many rows, a larger batch costs little more than a small one."""


def score(risk: Any, left_out: Any) -> Any:
    return risk ** (1 - CHECKED_SHARE) * left_out**CHECKED_SHARE


class Candidate(NamedTuple):
    hyper: Hyperparameters
    searched: Mapping[str, Tensor]
    """For each hyperparameter that the search may move, which of its entries."""
    loss: float = math.inf
    risk: float = math.inf
    """Its mean calibrated variance over the box: its own estimate of its squared error."""
    left_out: float = math.inf
    """Another estimate, by leaving out each run. It is noisier, but does not take the GP's word for it."""

    @property
    def score(self) -> float:
        return score(self.risk, min(self.left_out, 1e300))

    @property
    def unknowns(self) -> int:
        return sum(int(mask.sum()) for name, mask in self.searched.items() if name != "outputscale")


@dataclass(frozen=True)
class Search:
    """Everything is relative to the problem's own scales, so units matter only through round-off."""

    likelihood: Likelihood
    declared: Mapping[str, Hyperparameter]
    profile: bool
    """Whether the best outputscale has a closed form."""
    evidence: bool
    """Whether the boundaries' samples count too, for the GPs that do not transform the output."""

    def batches(self, candidates: Sequence[Candidate], numbers: Collection[int]) -> list[list[int]]:
        alike = defaultdict(list)
        for number in numbers:
            hyper = candidates[number].hyper
            kernel = hyper.kernel if isinstance(hyper.kernel, str) else number
            linearised = bool(self.likelihood.data.layout.approximate) and hyper.has_one_sign
            alike[
                kernel,
                "departure" in hyper.values,
                hyper.rank,
                linearised,
                self.evidence and hyper.is_plain,
            ].append(number)
        return list(alike.values())

    def _value(self, hyper: Hyperparameters, name: str) -> Tensor:
        own = self.declared[name]
        return hyper.values[name] if name in hyper.values else torch.full_like(own.unit, own.neutral)

    def stacked(self, hypers: Sequence[Hyperparameters]) -> Hyperparameters:
        """One batch. A GP that lacks a hyperparameter gets its neutral value."""
        if len(hypers) == 1:
            return hypers[0]
        present = {name: value for hyper in hypers for name, value in hyper.values.items()}
        values = {name: torch.stack([self._value(hyper, name) for hyper in hypers]) for name in present}
        return replace(
            hypers[0], values=values | {name: present[name] for name in present.keys() & {"anchors", "limits"}}
        )

    def _misfit(self, hyper: Hyperparameters) -> Tensor:
        """The loss, apart from the declared priors."""
        density = self.likelihood.profiled(hyper) if self.profile else self.likelihood.log_density(hyper)
        own = 0.0 if isinstance(hyper.kernel, str) else hyper.kernel.log_prior(hyper.values)
        evidence = boundary_evidence(hyper, self.likelihood.data) if self.evidence else 0.0
        return -sum((term for term in (evidence, own) if isinstance(term, Tensor)), density).reshape(-1)

    def each(self, function: Callable[[list[int]], Tensor], groups: list[list[int]], order: Sequence[int]) -> Tensor:
        """A function of batches, over them all. A GP that overflows gets infinity, and takes no other with it."""
        found = []
        for numbers in groups:
            try:
                found.append(function(numbers))
            except (FloatingPointError, torch.linalg.LinAlgError):
                alone = [[number] for number in numbers]
                endless = self.likelihood.data.scales.box.new_full((1,), math.inf)
                found.append(self.each(function, alone, numbers) if len(numbers) > 1 else endless)
        places = [number for numbers in groups for number in numbers]
        joined = join(found, 0, 1) if places == list(order) else torch.cat(found)[[*map(places.index, order)]]
        return joined.nan_to_num(math.inf, math.inf, math.inf)

    def losses(self, candidates: Sequence[Candidate]) -> Tensor:
        def loss(numbers: list[int]) -> Tensor:
            hyper = self.stacked([candidates[number].hyper for number in numbers])
            return self._misfit(hyper) - log_prior(hyper, self.declared)

        everyone = range(len(candidates))
        return self.each(loss, self.batches(candidates, everyone), everyone)

    def best_starts(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Try shorter lengthscales, down to the runs' spacing. At one far too long, the slope points the wrong way."""
        dim, count = self.likelihood.data.boundaries.dim, len(self.likelihood.observations)
        lengths = [name for name in candidates[0].searched if name.endswith("lengthscale")]
        spacing = max(count, 1) ** (-1 / dim) / (0.5 * dim**0.5)
        factors = [(2.0 if count > 2 else 1.0) / 3**k for k in range(8) if k == 0 or 2 / 3 ** (k - 1) > spacing]
        if not lengths:
            return list(candidates)
        trials = [
            [c._replace(hyper=c.hyper.updated(**{n: factor * c.hyper.values[n] for n in lengths})) for c in candidates]
            for factor in factors
        ]
        together = [[c for trial in trials for c in trial]] if count <= SMALL_BATCHES else trials
        chosen = torch.cat([*map(self.losses, together)]).view(len(trials), -1).argmin(0).tolist()
        return [trials[best][number] for number, best in enumerate(chosen)]

    def rescaled(self, candidate: Candidate) -> Candidate:
        """With about its best outputscale. That of a departure may be decades from the output's variance."""
        with contextlib.suppress(FloatingPointError, torch.linalg.LinAlgError):
            squares, _, count, _ = self.likelihood.terms(candidate.hyper)
            if 0 < squares < math.inf:
                return candidate._replace(hyper=candidate.hyper.updated(outputscale=(squares / count)[None]))
        return candidate

    def improve(
        self, candidates: Sequence[Candidate], evaluations: int, step: float = 1.0, review: Any = None
    ) -> list[Candidate]:
        """Descend from the candidates, with a first move of about `step` strides.

        `review` is a number of evaluations, and a function from the candidates by then to those that are to go on.
        """
        unknowns = {name: own for name, own in self.declared.items() if any(name in c.searched for c in candidates)}
        if not unknowns:
            return [c._replace(loss=loss) for c, loss in zip(candidates, self.losses(candidates).tolist(), strict=True)]
        sizes, like = [len(own.unit) for own in unknowns.values()], candidates[0].hyper.box
        settings = [(*(own.limits or ()), step * own.stride) for own in unknowns.values()]
        lower, upper, strides = np.repeat(settings, sizes, 0).T
        start = torch.stack(
            [torch.cat([u.encode(self._value(c.hyper, n)) for n, u in unknowns.items()]) for c in candidates]
        )
        mask = torch.stack(
            [torch.cat([c.searched.get(n, u.unit.isnan()) for n, u in unknowns.items()]) for c in candidates]
        )
        stride, fixed = like.new_tensor(strides), dict[tuple[int, ...], Hyperparameters]()
        unit = torch.cat([own.unit for own in unknowns.values()])
        positive = torch.cat([own.unit.new_full(own.unit.shape, own.positive).bool() for own in unknowns.values()])

        def decoded(z: Tensor, numbers: list[int]) -> tuple[Tensor, Any]:
            """The values and the log priors, for all the batches at once."""
            z = torch.where(mask[numbers], stride * z, start[numbers])
            parts = zip(unknowns.values(), z.nan_to_num(0.0, 0.0, 0.0).split(sizes, -1), strict=True)
            return (unit * z.exp()).where(positive, z), -0.5 * sum(u.penalty(part) for u, part in parts if u.penalty)

        def moved(hyper: Hyperparameters, values: Tensor, numbers: list[int]) -> Hyperparameters:
            names = {name for number in numbers for name in candidates[number].searched}
            parts = zip(unknowns, values.split(sizes, -1), strict=True)
            return hyper.updated(**{name: part for name, part in parts if name in names})

        def losses(z: Tensor, active: list[int]) -> Tensor:
            values, log_priors = decoded(z, active)

            def misfit(numbers: list[int]) -> Tensor:
                if tuple(numbers) not in fixed:
                    fixed[tuple(numbers)] = self.stacked([candidates[number].hyper for number in numbers])
                rows = [*map(active.index, numbers)]
                return self._misfit(moved(fixed[tuple(numbers)], values[rows if len(rows) > 1 else rows[0]], numbers))

            return self.each(misfit, self.batches(candidates, active), active) - log_priors

        def found(z: Tensor, least: list[float]) -> list[Candidate]:
            each = enumerate(zip(candidates, decoded(z, [*range(len(z))])[0], least, strict=True))
            return [c._replace(hyper=moved(c.hyper, values, [k]), loss=loss) for k, (c, values, loss) in each]

        tolerance = max(0.06, 5e-4 * len(self.likelihood.observations))
        check = review and (review[0], lambda z, least: review[1](found(z, least)))
        first = (start / stride).where(mask, like.new_tensor(np.clip(0, lower, upper) / strides))
        return found(*minimize(losses, first, lower / strides, upper / strides, evaluations, tolerance, check))
