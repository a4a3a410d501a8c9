"""The terms that a fit maximises: the runs' likelihood, the boundaries' evidence and the prior."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gpytorch_kb import tuning
from gpytorch_kb.boundaries.projected import Function
from gpytorch_kb.data.observations import RESOLUTION, Observations
from gpytorch_kb.data.runs import require_few_rows
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.inputs import Wrt, across
from gpytorch_kb.kernels.rows import Rows, join, square
from gpytorch_kb.members.member import Member
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.members.rotated import Rotated
from gpytorch_kb.processes.gaussian import density_terms, places
from gpytorch_kb.processes.prior import Prior
from gpytorch_kb.processes.reduction import reduction

UNSEEN = 1e20
"""The noise of a row that is withheld, over the outputscale. It adds only a constant to the log-density."""


def log_prior(member: Member, problem: Problem) -> Tensor | float:
    """Of the numbers that a fit moves, apart from those of a user's own kernel."""
    total: Tensor | float = 0.0
    for part in member.parts:
        numbers = part.numbers()
        for name, own in part.ranges(problem).items():
            total = total if own.prior is None else total - own.prior(own.encode(numbers[name])) / 2
    return total


def boundary_evidence(member: Member, data: TrainingData) -> Tensor | float:
    """It means something only for a member that does not map the output."""
    samples = member.told(data).samples
    return samples.log_likelihood(member.prior(data), member.outputscale.ndim) if samples.informative else 0.0


class Terms(NamedTuple):
    """At a variance s, -2 log p = size log(2 pi s) + log_determinant + squares / s."""

    squares: Tensor
    log_determinant: Tensor
    size: Tensor
    """The rows, less the trend's coefficients."""

    def plus(self, other: "Terms", weight: float = 1.0) -> "Terms":
        return Terms(*(own + weight * theirs for own, theirs in zip(self, other, strict=True)))


class _Recalled:
    """A trend's function, which every step of a fit asks at the same points."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.found = dict[tuple[bytes, torch.Size, Wrt], Tensor]()

    def __call__(self, x: Tensor, wrt: Wrt) -> Tensor:
        if (key := (x.cpu().numpy().tobytes(), x.shape, wrt)) not in self.found:
            self.found[key] = self.function(x, wrt)
        return self.found[key]


def _along_main_directions(
    kernel: Rotated, width: Tensor, rows: Rows, columns: Tensor, noise: Tensor
) -> tuple[Rows, Tensor, Tensor]:
    """Only the slopes along them steer a fit. The others are nearly zero, and so many that they would swamp it."""
    *dense, last = rows
    first = sum(segment.size for segment in dense)
    count = len(last.points)
    own = across(last.wrt)
    steps = kernel.steps(width, own)
    slopes = columns[..., first:, :].unflatten(-2, (len(own), count))
    along = torch.einsum("...cr,...cnq->...rnq", steps, slopes).flatten(-3, -2)
    per_width = noise[..., first : first + count] * width[own[0]] ** 2
    noise = torch.cat([noise[..., :first], per_width.tile(kernel.rank)], -1)
    return [*dense, last._replace(along=steps)], join([columns[..., :first, :], along], -2), noise


class Likelihood:
    """The density of some rows as a function of a member, or of a batch. It calls the user's functions once."""

    def __init__(self, rows: Observations, data: TrainingData) -> None:
        self.rows = rows
        self.data = data
        self.segments = rows.segments(tuning.TILE) if len(rows) > tuning.TILE else rows.rows
        self._row_weights = (rows.floor[:1] / rows.floor)[:, None]
        self._trend = None if isinstance(data.trend.known, Tensor) else _Recalled(data.trend.known)
        sampled = rows.source >= 0
        self._has_runs = not sampled.all()
        self.has_replicates = bool(rows.repeats.any())
        self.samples = Likelihood(rows[sampled], data) if sampled.any() and self._has_runs else None
        self._samples_weight = min(
            1.0, tuning.SAMPLES_WORTH * max(len(data.runs.points), 10) / max(int(sampled.sum()), 1)
        )

    def _normalised(self, basis: Tensor) -> Tensor:
        """Long lengthscales shrink the basis towards zero. Unless it is normalised, a flat prior rewards that."""
        squared_norms = (square(basis) * self._row_weights).sum(-2, keepdim=True)
        return basis * squared_norms.where(squared_norms > 0, 1.0).rsqrt()

    def _of_rows(
        self,
        member: Member,
        prior: Prior,
        rows: Rows,
        columns: Tensor,
        noise: Tensor,
        shared: Tensor | None,
        flat: bool,
    ) -> Terms:
        """As `density_terms`, with as few of the slopes as will do."""
        rest = None
        if isinstance(member.kernel, Rotated) and flat and across(rows[-1].wrt):
            width = member.box[1] - member.box[0]
            rows, columns, noise = _along_main_directions(member.kernel, width, rows, columns, noise)
        elif reduced := reduction(prior, rows, member.span(self.rows), None):
            inside, outside = reduced.split(columns.mT)
            rows = reduced.rows
            columns = inside.mT
            noise = reduced.noise(noise)
            log_determinant, count = reduced.other_terms()
            rest = Terms(outside[..., 0, :].square().sum(-1), log_determinant, torch.as_tensor(count))
        else:
            require_few_rows(len(self.rows))
        tiles = prior.tiles([(first, second) for i, first in enumerate(rows) for second in rows[: i + 1]], None)
        if shared is not None:
            tiles = [tile + shared[..., r, c] for tile, (r, c) in zip(tiles, places(tiles), strict=True)]
        round_off = 0.0 if rows[-1].along is not None else prior.round_off(rows)
        terms = Terms(*density_terms(tiles, noise, columns, round_off, flat))
        return terms if rest is None else terms.plus(rest)

    def _on_boundaries(self, member: Member, variance: Tensor) -> Terms | None:
        """A run's gap from an exact boundary is its noise alone."""
        points, gaps = self.data.noise_on_boundaries
        if member.run_noise is None or not len(gaps) or not self._has_runs:
            return None
        noise = (member.noise_at(points) + self.rows.floor[0]) / variance[..., None]
        return Terms((gaps.square() / noise).sum(-1), noise.log().sum(-1), torch.as_tensor(len(gaps)))

    def _within_sites(self, noise: Tensor) -> Terms:
        """The replicates' scatter about their means, whose `noise` is over the outputscale."""
        of_runs = noise * (1 + self.rows.repeats)
        repeats = self.rows.repeats
        return Terms((self.rows.scatter / of_runs).sum(-1), of_runs.log() @ repeats, repeats.sum())

    def terms(
        self, member: Member, values: Tensor | None = None, noise: Tensor | None = None, vague: float = 0.0
    ) -> tuple[Terms, Tensor]:
        """The terms, with the Jacobian of the output's map, and the variance that they are relative to.

        Args:
            member: The terms depend on its outputscale only through the noise over it.
            values: In place of the rows' own.
            noise: Likewise.
            vague: The prior variance of the trend's coefficients, over the outputscale. By default their prior is flat.
        """
        output = member.output(self.data)
        prior = member.prior(self.data, None, output)
        prior = prior if self._trend is None else prior.with_trend(replace(prior.trend, known=self._trend))
        variance = member.outputscale if prior.scale is None else member.outputscale * prior.scale
        moments = prior.at(self.segments)
        basis = math.sqrt(vague) * moments.basis if vague else self._normalised(moments.basis)
        latent, gains = member.latent_rows(self.rows, self.segments, output) if values is None else (values, None)
        columns = join([(latent - moments.mean)[..., None], basis], -1)
        noise = (member.noise(self.data, self.rows) if noise is None else noise) / variance[..., None]
        within = self._within_sites(noise) if self.has_replicates else None
        noise = noise if gains is None else noise * square(gains)
        shared = member.shared_errors(self.rows, gains)
        shared = None if shared is None else shared / variance[..., None, None]
        unseen = None if member.withheld is None else member.withheld.among(self.rows)
        noise = noise if unseen is None else torch.where(unseen, UNSEEN, noise)
        terms = self._of_rows(member, prior, moments.rows, columns, noise, shared, flat=not vague)
        terms = terms if unseen is None else terms._replace(size=terms.size - unseen.sum(-1))
        if gains is not None:  # Over the count, not the rows, or a map could gain by shrinking everything.
            logs = gains.abs().log()
            jacobian = logs.mean(-1) if unseen is None else (logs * ~unseen).sum(-1) / (~unseen).sum(-1)
            terms = terms._replace(log_determinant=terms.log_determinant - 2 * terms.size * jacobian)
        if self.samples is not None:  # This leaves the runs given the samples, and a little of the samples.
            terms = terms.plus(self.samples.terms(member, vague=vague)[0], self._samples_weight - 1)
        if not vague and (gaps := self._on_boundaries(member, variance)):
            terms = terms.plus(gaps)
        return terms if within is None else terms.plus(within), variance

    def log_density(
        self, member: Member, values: Tensor | None = None, noise: Tensor | None = None, vague: float = 0.0
    ) -> Tensor:
        if not len(self.rows):
            return 0 * member.outputscale
        (squares, log_determinant, count), variance = self.terms(member, values, noise, vague)
        return -0.5 * (count * torch.log(2 * math.pi * variance) + log_determinant + squares / variance)

    def profiled(self, member: Member) -> Tensor:
        """The log-density, up to a constant, with the variance and any inferred noise scaled to their best."""
        (squares, log_determinant, count), _ = self.terms(member)
        relative = squares / (count * self.data.scales.spread**2) + RESOLUTION**2
        return -0.5 * log_determinant.addcmul(count, relative.log())
