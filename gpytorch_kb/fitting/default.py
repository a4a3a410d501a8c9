"""The default fit, from start to finish. See docs/fitting.md."""

import contextlib
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from gpytorch_kb.data.observations import Observations, RepeatsDiffer
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.fitting.calibration import MOST_MEMBERS, assessed, checked_by_runs, humbled, weighted
from gpytorch_kb.fitting.detachment import warn_if_detached
from gpytorch_kb.fitting.hyperparameters import (
    NOISES,
    UNBOUNDED,
    Calibration,
    Hyperparameters,
    declarations,
    flat_in_root,
)
from gpytorch_kb.fitting.noise import noticed, pays, twins
from gpytorch_kb.fitting.objective import Likelihood
from gpytorch_kb.fitting.pool import FitOptions, Pool
from gpytorch_kb.fitting.search import Candidate, Search
from gpytorch_kb.processes.posterior import Posterior

AVERAGED, SINGLE, STATIONARY = (12, 35), (6, 25), (6, 35)
"""By the kind of fit: the evaluations after which only the most promising candidates go on, and the most in all."""
HEDGE = 0.02
"""The weight of the member for coarse grids. Its variance is five times its estimate, to make up for so little."""
WARM_EVALUATIONS = 6
SCREENING_ROWS = 250
SCARCE = 12
"""Up to this many rows, the boundaries' samples help to shape the members. With more, they only make them too sure."""


def _stages(observations: Observations) -> list[Observations]:
    """Growing random subsets of the points, then all of them."""
    stages, rows = [], observations.reduced_size
    size = max(
        SCREENING_ROWS, 12 * (observations.boundaries.dim if observations.span is None else observations.span.shape[1])
    )
    while 1.6 * size < rows:
        _, point = observations.sites.unique(dim=0, return_inverse=True)
        luck = torch.from_numpy(np.random.default_rng(0).random(len(observations))).to(point.device)[
            point[observations.site] % len(observations)
        ]
        share = (size / rows) ** (1 if observations.span is None else 0.5)
        stages.append(observations[luck <= luck.kthvalue(round(share * len(luck))).values])
        size *= 3
    return [*stages, observations]


def _may_doubt(candidate: Candidate) -> bool:
    """With the lengthscale fixed, what looks like noise may only be the wrong lengthscale."""
    return any(name.endswith("lengthscale") for name in candidate.searched)


class _Fit:
    def __init__(self, data: TrainingData, given: Hyperparameters, options: FitOptions) -> None:
        self.data, self.given, self.options, self.declared = data, given, options, declarations(data.scales)
        if not isinstance(given.kernel, str):
            self.declared |= given.kernel.declarations(self.declared["lengthscale"].unit)
        if math.isnan(data.new_variance) and "noise" not in options.doubted and "shape" in options.free:
            # Told of noise, take the most that the runs allow. A flexible GP would otherwise fit a few runs' noise.
            self.declared["noise"] = self.declared["noise"]._replace(penalty=flat_in_root)
        self.pool, self.shaped = Pool(data, options, self.declared), "shape" in options.free
        self.review, self.evaluations = (AVERAGED if options.average else SINGLE) if self.shaped else STATIONARY
        self.stated_noise = bool((data.fitted_observations.variance > 0).any())
        self.stated_errors = bool(data.layout.emulated_samples) or any(
            0 < b.doubt < math.inf for b in data.layout.stated
        )
        self.announced = frozenset({"noise"} if math.isnan(data.new_variance) else ())

    def search(self, rows: Observations) -> Search:
        free = self.options.free
        fixed_noise = self.stated_noise or bool(self.announced - free - self.options.doubted)
        fixed_noise |= self.stated_errors or "error" in self.given.values.keys() - free
        if "noise" in self.options.doubted:  # So that a twin's noise applies. The other candidates have none.
            rows = replace(rows, variance=rows.variance.masked_fill(rows.run_values & (rows.variance == 0), math.nan))
        scarce = len(rows) <= SCARCE and self.data.samples.informative
        profile = "outputscale" in free and not fixed_noise
        return Search(Likelihood(rows, self.data), self.declared, profile, scarce or not self.shaped)

    def starts(self, search: Search, noises: frozenset[str]) -> list[Candidate]:
        found = self.pool.candidates(self.pool.start(self.given, noises), "noise" in noises or self.stated_noise)
        found = [self.prepared(search, candidate) for candidate in found]
        if search.profile or not (self.stated_errors and "outputscale" in self.options.free):
            return search.best_starts(found)
        return [*map(search.rescaled, replace(search, profile=True).best_starts(found))]

    def prepared(self, search: Search, candidate: Candidate) -> Candidate:
        searched = {
            name: mask for name, mask in candidate.searched.items() if name != "outputscale" or not search.profile
        }
        return candidate._replace(searched=searched, hyper=replace(candidate.hyper, calibration=Calibration()))

    def contest(
        self, search: Search, candidates: list[Candidate], doubt: bool, evaluations: int, step: float
    ) -> list[Candidate]:
        """Improve the candidates, and assess them. If they turn out to need noise, do that again with it."""
        count, probes = len(candidates), self.pool.probes
        noisy = twins(self.pool, candidates[0]) if doubt and _may_doubt(candidates[0]) else []

        def promising(found: list[Candidate]) -> list[int]:
            best = list(range(count))
            if count > (most := MOST_MEMBERS if self.options.average else 2):
                best = np.argsort([c.score for c in assessed(search, found[:count], probes)])[:most].tolist()
            hopeful = [
                k for k in range(count, len(found)) if found[k].loss < found[0].loss + (1 if self.shaped else -1)
            ]
            return [*best, *hopeful, *[0] * bool(hopeful)]

        review = self.review, promising
        found = assessed(search, search.improve(candidates + noisy, evaluations, step, review), probes)
        many = self.shaped and self.pool.has_many_slopes
        found[:count] = [checked_by_runs(search, c) if many or c.hyper.rank else c for c in found[:count]]
        if not (twin := noticed(search, found[:count], found[count:])):
            return found[:count]
        noises = NOISES & twin.hyper.values.keys()
        ratios = {name: twin.hyper.values[name] / twin.hyper.values["outputscale"] for name in noises}
        others = [
            c._replace(
                hyper=c.hyper.updated(**{n: ratio * c.hyper.values["outputscale"] for n, ratio in ratios.items()})
            )
            for c in self.starts(search, noises)[1:]
        ]
        noisy = self.contest(search, [self.prepared(search, twin), *others], False, self.evaluations, 1.0)
        return noisy if pays(noisy, found[:count], many) else found[:count]

    def kept(self, candidates: list[Candidate], rows: int) -> list[Candidate]:
        if not self.shaped:
            return [min(candidates, key=lambda candidate: candidate.loss)]
        rows += int(self.data.observations.spare.sum())
        return weighted(candidates, 1 if not self.options.average else MOST_MEMBERS if rows < 1000 else 2)

    def finished(self, members: list[Candidate], others: Sequence[Hyperparameters]) -> list[Hyperparameters]:
        if not math.isfinite(members[0].risk):
            raise FloatingPointError("No GP could be fitted to these data. Check them for extreme values.")
        rows = max(1, int((self.data.fitted_observations.source < 0).sum())) if members[0].unknowns else math.inf
        hypers = [
            hyper.updated(lengthscale=hyper.values["lengthscale"] * hyper.values.get("reach", 1), reach=None)
            for hyper in humbled(members, self.data, rows)
        ]
        # A later run may not suit a map of the output, as a negative one does not suit a logarithm.
        reserve = [replace(hyper, weight=0.0) for hyper in others if hyper.is_plain][:1]
        return hypers if any(hyper.is_plain for hyper in hypers) else hypers + reserve

    def afresh(self) -> tuple[list[Candidate], list[Hyperparameters]]:
        """The members, and all that were tried, best first."""
        first, *later = _stages(self.data.fitted_observations)
        search = self.search(first)
        found = self.contest(search, self.starts(search, self.announced), True, self.evaluations, 1.0)
        members = self.kept(found, self.data.fitted_observations.reduced_size)
        for rows in later:
            search, few = self.search(rows), rows.reduced_size < 800
            members = [self.prepared(search, member) for member in members]
            members = self.kept(self.contest(search, members, few, 20 if few else 8, 0.2), rows.reduced_size)
        return members, [candidate.hyper for candidate in sorted(found, key=lambda c: c.score)]

    def warm(self, present: Sequence[Hyperparameters]) -> list[Candidate]:
        search = self.search(self.data.fitted_observations)
        members = [self.prepared(search, self.pool.candidate(hyper)) for hyper in present if hyper.weight]
        return self.contest(search, members, False, WARM_EVALUATIONS, 0.1) if members else []

    def members(self, present: Sequence[Hyperparameters], warm: bool) -> list[Hyperparameters]:
        """GPs that do without the doubted boundaries compete too, so that a wrong boundary costs little."""
        own = [hyper for hyper in present if "sceptical" not in hyper.values]
        found, others = (self.warm(own), present) if warm else self.afresh()
        if self.shaped and self.data.trusted is not self.data:
            sceptic = _Fit(self.data.trusted, self.given, self.options)
            rivals = sceptic.warm([h for h in present if "sceptical" in h.values]) if warm else sceptic.afresh()[0]
            found += [c._replace(hyper=c.hyper.updated(sceptical=c.hyper.box.new_ones(1))) for c in rivals]
            noises = NOISES & min(found, key=lambda c: c.score).hyper.values.keys()
            found = [c for c in found if NOISES & c.hyper.values.keys() == noises]
        return self.finished(self.hedged(self.kept(found, self.data.fitted_observations.reduced_size), others), others)

    def hedged(self, members: list[Candidate], others: Sequence[Hyperparameters]) -> list[Candidate]:
        """A few levels cannot show what happens between them, so one member allows for the most that might."""
        spacing = self.pool.level_spacing
        if not (self.shaped and self.options.average and spacing.isfinite().any()):
            return members
        hyper = next((h for h in others if h.is_plain and "sceptical" not in h.values), members[0].hyper)
        ridge = hyper.values["ridge"] * spacing.isinf() if "ridge" in hyper.values else None
        hyper = hyper.updated(
            lengthscale=hyper.values["lengthscale"].minimum(spacing), ridge=ridge, importance=None, plane=None
        )
        search = self.search(self.data.fitted_observations)
        (hedge,) = assessed(search, [self.prepared(search, self.pool.candidate(hyper))], self.pool.probes)
        factor, student_t = hedge.hyper.calibration
        hedge = hedge._replace(hyper=replace(hedge.hyper, calibration=Calibration(5 * factor, student_t)))
        weights = [(1 - HEDGE) * member.hyper.weight for member in members] + [HEDGE]
        return [c._replace(hyper=replace(c.hyper, weight=w)) for c, w in zip([*members, hedge], weights, strict=True)]

    def without_enough_runs(self) -> list[Hyperparameters]:
        """The rows cannot identify a variance, so the boundaries' samples give the scale and the lengthscales."""
        data, free, start = self.data, self.options.free, self.pool.start(self.given, self.announced)
        # An input that is idle on the boundaries may matter off them. Only runs can show that it does not.
        lengthscale = self.declared["lengthscale"]._replace(limits=(-7, 0), penalty=lambda z: z.square().sum(-1))
        search = Search(
            Likelihood(data.fitted_observations, data), self.declared | {"lengthscale": lengthscale}, False, True
        )
        searched = {
            name: mask for name, mask in self.pool.candidate(start).searched.items() if name.endswith("lengthscale")
        }
        hyper = search.improve([Candidate(start, searched)], self.evaluations)[0].hyper
        if "outputscale" not in free:
            return [hyper]
        prior, rows = hyper.prior(data), data.fitted_observations
        variance = max(data.scales.spread**2, data.samples.variance(prior) if hyper.is_plain else 0.0)
        if len(rows) and hyper.is_plain:  # Near a boundary, a small change calls for a large variance.
            before = Posterior(prior).at(rows.rows)
            variance = max(variance, ((rows.values - before.mean).square() / before.variance).mean().item())
            # So does a difference between two runs that are close together.
            after = Posterior(prior).given(before, rows.values, hyper.noise(data, rows) / variance)
            variance = max(variance, after.squares()[0].item() / len(rows))
        # Off a boundary the simulator may vary more than on it, and two or three runs may be alike by chance.
        calibration = Calibration(36.0 if len(data.observations) else 1.0)
        return [replace(hyper.updated(outputscale=hyper.box.new_tensor([variance])), calibration=calibration)]

    def without_variation(self) -> list[Hyperparameters]:
        """Nothing shows how much the simulator may vary elsewhere, so the intervals are in effect unbounded."""
        data, hyper = self.data, self.pool.start(self.given, self.announced)
        if (count := len(data.observations)) > 1:
            warnings.warn(
                f"All {count} runs gave {data.scales.level:g}, so nothing shows how much the simulator varies, and the "
                "intervals are in effect unbounded. Add a run where it differs, or give outputscale.",
                stacklevel=2,
            )
        if "lengthscale" in self.options.free:
            hyper = hyper.updated(lengthscale=data.scales.width * count ** (-1 / data.boundaries.dim) / 2)
        hyper = hyper.updated(outputscale=hyper.box.new_tensor([max(1.0, data.scales.level**2)]))
        return [replace(hyper, calibration=Calibration(UNBOUNDED))]


@torch.no_grad()
def estimate(
    data: TrainingData, present: Sequence[Hyperparameters], options: FitOptions, warm: bool
) -> tuple[TrainingData, list[Hyperparameters]]:
    """The members of the average, best first, and the data marked with any noise that the fit found."""
    if "noise" in options.doubted and warm and "noise" in present[0].values:
        data = data.with_noise(True)
    elif "noise" in options.doubted:
        with contextlib.suppress(RepeatsDiffer):
            len((exact := data.with_noise(False)).observations)
            data = exact
    fit, rows = _Fit(data, present[0], options), data.fitted_observations
    levels = torch.cat([rows.level[rows.kind == 0], data.samples.levels])
    constant = len(rows) > 0 and bool((levels == levels[:1]).all() and not rows.values[rows.kind > 0].any())
    coefficients = max(0, 1 + data.trend.degree * data.boundaries.dim) - data.level_is_unknown
    if constant and "outputscale" in options.free and data.trend.degree >= 0 and not fit.stated_noise:
        members = fit.without_variation()
    elif len(rows) - coefficients <= 2:
        members = fit.without_enough_runs()
    else:
        members = fit.members(present, warm)
        if len(data.runs.X) >= 5 * data.boundaries.dim:  # Fewer often look detached by chance.
            warn_if_detached(members, fit.pool)
    return data.with_noise("noise" in members[0].values) if "noise" in options.doubted else data, members
