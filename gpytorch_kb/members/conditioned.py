"""A member, or a batch of them, given some rows. The fit, the model and the diagnostics all condition through this."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from gpytorch_kb import tuning
from gpytorch_kb.data.observations import RESOLUTION, Observations
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.kernels.rows import Segment, square
from gpytorch_kb.lazy import lazy
from gpytorch_kb.members.member import Member
from gpytorch_kb.processes.errors import linearised
from gpytorch_kb.processes.gaussian import FIT_NUGGET
from gpytorch_kb.processes.mapped import Mapped, MappedMoments
from gpytorch_kb.processes.maps import OutputMap
from gpytorch_kb.processes.posterior import Posterior
from gpytorch_kb.processes.prior import Prior
from gpytorch_kb.processes.process import VARIANCE_FLOOR, Process


class LeftOut(NamedTuple):
    """The simulator at each of the `... x n` rows that are values, given the rows of the other groups."""

    mean: Tensor
    variance: Tensor
    noise: Tensor
    """That of the row itself."""


class _LatentRows(NamedTuple):
    values: Tensor
    noise: Tensor
    resolution: Tensor
    """The part of it that even exact rows have."""
    shared_errors: Tensor | None
    suits: Tensor


@dataclass(frozen=True)
class Conditioned:
    """For `k` outputs, the rows' values are `k x 1 x N`, and each output has its own mean and constants."""

    member: Member
    data: TrainingData
    output: OutputMap
    factor: Tensor | float
    """That on the outputscale."""
    latent: Posterior
    suits: Tensor
    """`...` flags: whether the map of the output can represent the rows. Where not, the process means nothing."""

    @classmethod
    def before_any_row(cls, member: Member, data: TrainingData, factor: Tensor | float = 1.0) -> Conditioned:
        output = member.output(data)
        latent = Posterior(member.prior(data, factor, output), nugget=FIT_NUGGET)
        return cls(member, data, output, factor, latent, torch.ones_like(member.outputscale, dtype=torch.bool))

    @property
    def prior(self) -> Prior:
        return cast(Prior, self.latent.prior)

    def _latent_rows(self, rows: Observations) -> _LatentRows:
        member = self.member
        values, gains = member.latent_rows(rows, rows.rows, self.output)
        noise = member.noise(self.data, rows)
        suits = self.suits
        if gains is not None:
            suits = suits & (values * gains).isfinite().all(-1)
            suits = suits if member.transform is None else suits & member.transform.suits(rows.level)
            if not suits.all():
                values = values.where(suits[..., None], 0.0)
                gains = gains.where(suits[..., None], 1.0)
        resolution = member.floor(self.data, rows)
        if member.noise_allowance is not None:
            noise = resolution + member.noise_allowance.factor * (noise - resolution)
        if rows.has_outputs:  # They can share a factorisation only if their noise is the same in the latent space.
            resolution = rows.floor * (member.variance.outputscale / self.data.scales.spread**2)
            noise = noise - rows.floor + resolution
        elif gains is not None:
            noise = noise * square(gains)
            resolution = resolution * square(gains)
        return _LatentRows(values, noise, resolution, member.shared_errors(rows, gains, self.factor), suits)

    def would_suit(self, rows: Observations) -> bool:
        return not len(rows) or bool(self._latent_rows(rows).suits.all())

    def is_misled_by(self, rows: Observations, earlier: Observations) -> Tensor:
        """`...` flags: whether its map takes one of these further values, ordinary as it is, far from the others."""
        rows = rows[rows.kind == 0]
        earlier = earlier[earlier.kind == 0]
        if self.output.is_identity or not (len(rows) and len(earlier)):
            return torch.zeros_like(self.suits)

        def is_far(gaps: Tensor, seen: Tensor) -> Tensor:
            return gaps.abs() > tuning.SURPRISE_SHARE * (seen.amax(-1, True) - seen.amin(-1, True))

        latent = self._latent_rows(rows)
        expected = cast(MappedMoments, self.mapped(self.latent).at(rows.rows))
        gaps = latent.values - expected.latent.mean
        is_surprising = gaps.abs() > tuning.SURPRISE_DEVIATIONS * (expected.latent.variance + latent.noise).sqrt()
        is_ordinary = ~is_far(rows.values - expected.mean, earlier.values)
        return (is_surprising & is_far(gaps, self._latent_rows(earlier).values) & is_ordinary).any(-1)

    def given(self, rows: Observations) -> Conditioned:
        """With these rows too, at a cost of O(n^2) for a few."""
        if not len(rows):
            return self
        values, noise, _, shared_errors, suits = self._latent_rows(rows)
        latent = rows.assimilated(self.latent, values, noise, shared_errors, self.member.span(rows))
        return replace(self, latent=latent, suits=suits)

    def with_member(self, member: Member) -> Conditioned:
        """For a member whose map differs only beyond the rows, so that the factorisation still holds."""
        fresh = self.before_any_row(member, self.data, self.factor)
        return replace(fresh, latent=replace(self.latent, prior=fresh.prior), suits=self.suits)

    def _with_errors(self) -> Posterior:
        """For a departure of one sign: the same rows again, with the boundaries' errors linearised about its mean."""
        assert self.output.departure is not None and self.output.departure.size is not None
        factor = torch.as_tensor(self.factor).to(self.member.box)
        errors = self.member.discrepancies(self.data, replace(self.prior, scale=None), self.output, factor)
        prior = replace(self.prior, errors=linearised(errors, self.latent, self.output.departure.size))
        return self.latent.under(prior)

    def mapped(self, latent: Posterior, centre: Posterior | None = None) -> Process:
        """The simulator's process, from a latent one."""
        if self.output.is_identity:
            return latent
        return Mapped(latent, self.output, VARIANCE_FLOOR * self.data.scales.spread**2, centre)

    @lazy
    def process(self) -> Process:
        if self.member.has_one_sign and self.member.told(self.data).layout.approximate:
            return self.mapped(self._with_errors(), self.latent)
        return self.mapped(self.latent)

    def variance_ratio(self, floor: Tensor | float | None = None) -> Tensor:
        """The estimate of the variance, over the present one. `floor` is the least in raw units."""
        floor = (RESOLUTION * self.data.scales.spread) ** 2 if floor is None else floor
        return estimated_ratio(self.latent.squares(), self.latent.degrees_of_freedom) + floor / self.member.outputscale

    def latent_left_out(self, rows: Observations, groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `Posterior.left_out`, and the noise, in the order of `rows`. They must be all that it was given."""
        latent = self.latent.merged()
        (layer,) = latent.layers
        order = rows.layer.argsort(stable=True) if layer.reduction is None else torch.arange(len(rows)).to(groups)
        errors, variances = latent.left_out(groups[order])
        back = order.argsort()
        return errors[..., back], variances[..., back], layer.noise[..., back]

    def left_out(self, rows: Observations, groups: Tensor | None = None) -> LeftOut:
        """`groups` has a whole number for each row. By default each row is left out alone."""
        groups = torch.arange(len(rows)).to(rows.kind) if groups is None else groups
        count = int((rows.kind == 0).sum())  # The values come first.
        errors, variances, noise = (part[..., :count] for part in self.latent_left_out(rows, groups))
        mean = self._latent_rows(rows).values[..., :count] - errors
        points = rows.rows[0] if count else Segment(rows.points[:0])
        value, slope = self.output.raw(points, lambda wrt: mean)
        gain = square(slope(()))
        return LeftOut(value(()), (variances - noise).clamp_min(0) * gain, noise * gain)

    def largest_miss(self, rows: Observations) -> Tensor:
        """`...`: how far round-off lets the mean lie from any of the values. `rows` must be all that it was given."""
        latent = self.latent.merged()
        (layer,) = latent.layers
        count = int((rows.kind == 0).sum())
        if layer.reduction or not count:
            return layer.root.new_zeros(())
        order = rows.layer.argsort(stable=True).argsort()[:count]
        own = self._latent_rows(rows)
        nugget = latent.nugget * torch.linalg.vector_norm(layer.root, dim=-1).square()
        shifts = (nugget[..., order] + own.resolution[..., :count]) * latent.weights[0][..., order]
        if self.output.is_identity:
            return shifts.abs().amax(-1)
        mean = self.output.raw(rows.rows[0], lambda wrt: own.values[..., :count] - shifts)[0](())
        return (mean - rows.values[..., :count]).abs().amax(-1)


def estimated_ratio(squares: Tensor, degrees_of_freedom: Tensor) -> Tensor:
    """Dividing by 2 fewer gives the variance of the Student-t posterior (Stephenson 2008, section 2.2)."""
    return squares / (degrees_of_freedom - 2).clamp_min(1)
