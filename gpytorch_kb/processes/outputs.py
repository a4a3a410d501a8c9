"""Maps between a latent process F and the simulator: f = T^-1(F), or f = T^-1(base + closeness H(F))."""

import math
from collections.abc import Callable
from functools import cached_property, reduce
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpytorch_kb.boundaries.projected import BoundarySet
from gpytorch_kb.inputs import Wrt, across
from gpytorch_kb.jets import Jet, Remembered, compose, product
from gpytorch_kb.kernels.rows import Segment, by_row, join, row_kronecker, take
from gpytorch_kb.kernels.warp import Warp, Warped

SHIFT = 1e-6
"""The closeness on an approximate face. It leaves the latent process a way to move the simulator there."""


class BoxCox:
    """T(y) = m ((y / m)^power - 1) / power, which is m log(y / m) at a power of 0. Its slope at m is 1.

    Far from the values seen it continues in straight lines, so it and its inverse are defined everywhere.

    Args:
        power: `... x 1`.
        anchors: `... x 3`: the smallest, typical (m) and largest of the values seen. All have one sign.
    """

    def __init__(self, power: Tensor, anchors: Tensor) -> None:
        self.power, self.anchors = power.where(power.abs() > 1e-9, 1e-9), anchors
        least, self.typical, most = anchors.tolist() if anchors.ndim == 1 else anchors.split(1, -1)
        self.lowest = torch.where(power < 1, power.new_tensor(1e-30), 1 / 3) * (least / self.typical)
        self.highest = torch.where(power < 0, power.new_tensor(3.0), 1e3) * (most / self.typical)

    @cached_property
    def per_projection(self) -> "BoxCox":
        """For values with one more dimension after that of the points."""
        return BoxCox(self.power[..., None], self.anchors if self.anchors.ndim == 1 else self.anchors[..., None, :])

    def _derivatives(self, value: Tensor, log: Tensor, curved: Any, first: Any, step: Any) -> Callable[[int], Tensor]:
        """For a function whose slope is (y / m)^first. Each further derivative adds `step` to that power."""

        def derivative(order: int) -> Tensor:
            if order < 2:
                return (first * log).exp() if order else value
            factor = math.prod((first + k * step) / self.typical for k in range(order - 1))
            return curved * factor * ((first + (order - 1) * step) * log).exp()

        return derivative

    def forward(self, y: Tensor) -> Callable[[int], Tensor]:
        """T's derivatives at `y`, by their order."""
        ratio, first = y / self.typical, self.power - 1.0
        inside = ratio.detach().clamp(self.lowest, self.highest) == ratio
        curved = ratio if inside.all() else ratio.clamp(self.lowest, self.highest)
        value = (self.power * (log := curved.log())).expm1() / self.power
        value = value if curved is ratio else value + (first * log).exp() * (ratio - curved)
        return self._derivatives(self.typical * value, log, inside, first, -1)

    def inverse(self, z: Tensor) -> Callable[[int], Tensor]:
        ratio, first = z / self.typical, 1.0 - self.power
        value = (log := (self.power * ratio).log1p() / self.power).exp()
        if not (inside := value.detach().clamp(self.lowest, self.highest) == value).all():
            ends = ((self.power * end.log()).expm1() / self.power for end in (self.lowest, self.highest))
            curved = ratio.clamp(*ends)
            log, inside = (self.power * curved).clamp_min(-1 + 1e-15).log1p() / self.power, ratio == curved
            value = log.exp() + (first * log).exp() * (ratio - curved)
        return self._derivatives(self.typical * value, log, inside, first, -self.power)


def anchors_for(runs: Tensor, known: Tensor, others: Tensor, edges: Tensor, insist: bool) -> Tensor:
    """As for `BoxCox`, or NaN where it does not suit.

    The values are `... x N`, `... x n x J`, `... x m` and `... x e`. Those on the box's edges may be zero.
    """
    seen, logs = join([runs, known.flatten(-2), others], -1, 1), runs.abs().log()
    suits = (seen * (sign := seen[..., :1].sign()) > 0).all(-1) & (edges * sign >= -1e-12 * runs[..., :1].abs()).all(-1)
    if not insist:  # A boundary far below every run is in effect zero, and a logarithm would plunge there, unseen.
        least, most = logs.aminmax(dim=-1, keepdim=True)
        suits &= (least - known.abs().amax(-2).log() <= ((most - least) / 2).clamp_min(3)).all(-1)
    anchors = torch.stack([seen.abs().amin(-1), logs.mean(-1).exp(), seen.abs().amax(-1)], -1)
    return (sign * anchors).where(suits[..., None], torch.nan)


class Departure(NamedTuple):
    """The simulator as what it is on some faces, plus a departure from that which vanishes on each of them."""

    boundaries: BoundarySet
    columns: list[int]
    closeness: Warp
    """Its warped positions, one for each face's column, run from 0 on the face to 1 at the far side of the box."""
    fade: Tensor | None
    """`... x 1 x 1`: any share of the faces' values that is gone by the far side."""
    size: Tensor
    """`... x 1`. H(F) is `size * exp(F / size)`, a departure of one sign, or F itself where this is zero."""

    def _each(self, x: Tensor) -> Jet:
        """The `... x n x faces` derivatives of each face's closeness, in its own column only."""
        warped = Warped(self.closeness, take(x, self.columns))

        def each(wrt: Wrt) -> Tensor:
            orders = [wrt.count(column) for column in self.columns]
            return (
                torch.stack([*map(warped.derivative, range(len(orders)), orders)], -1) if any(orders) else warped.bent
            )

        return each

    def _product(self, each: Jet, shifted: list[bool]) -> Jet:
        def closeness(wrt: Wrt) -> Tensor:
            found = each(wrt)
            if any(shifted):
                found = found + found.new_tensor(
                    [SHIFT * (s and c not in wrt) for s, c in zip(shifted, self.columns, strict=True)]
                )
            found = reduce(mul, found.unbind(-1))
            return found if set(self.columns).issuperset(wrt) else 0 * found

        return Remembered(closeness)

    def remoteness(self, x: Tensor) -> Jet:
        """One over the closeness, kept finite on every face."""
        closeness = self._product(self._each(x), [True] * len(self.columns))
        return compose(lambda order: (-1) ** order * math.factorial(order) / closeness(()) ** (order + 1), closeness)

    def parts(self, x: Tensor, known: Jet) -> tuple[Jet, Jet]:
        """The base and the closeness, from the jet of the known values at the projections."""
        each = self._each(x)

        def weights(wrt: Wrt) -> Tensor:
            """Of the projections, by inclusion and exclusion."""
            kept = x.new_tensor([column not in wrt for column in self.columns])
            moved = -kept if self.fade is None else self.fade * each(wrt) - kept
            pairs = torch.stack([kept.expand_as(moved), moved], -1)
            return row_kronecker(pairs.unbind(-2)) * -float(set(self.columns).issuperset(wrt))

        base = product(Remembered(weights), known)
        loose = {column for boundary in self.boundaries.layout.approximate for column in boundary.fixed}
        return lambda wrt: base(wrt).sum(-1), self._product(each, [column in loose for column in self.columns])

    def link(self, latent: Tensor) -> Callable[[int], Tensor]:
        """H's derivatives at F, by their order."""
        count = int(self.size.count_nonzero())
        size = self.size if count in (0, self.size.numel()) else self.size.where(self.size != 0, 1.0)
        grown: Any = (latent / size).clamp_max(50.0).exp() if count else None

        def derivative(order: int) -> Tensor:
            if count == self.size.numel():
                return grown if order == 1 else grown * size ** (1 - order)
            plain = torch.full_like(latent, order == 1) if order else latent
            return torch.where(self.size != 0, grown * size ** (1 - order), plain) if count else plain

        return derivative


class OutputMap(NamedTuple):
    transform: BoxCox | None
    departure: Departure | None

    def _parts(self, segment: Segment) -> tuple[Jet, Jet]:
        assert self.departure is not None
        return self.departure.parts(segment.points, at_projections(segment, self.departure.boundaries, self.transform))

    def gain_on(self, boundaries: BoundarySet, boundary: Any, segment: Segment) -> Jet:
        """The jet of the change in F that moves the simulator by one unit, at and near a boundary."""
        gains = [] if self.departure is None else [self.departure.remoteness(segment.points)]
        if self.transform is not None:
            j = [projection.fixed for projection in boundaries.layout.projections].index(boundary.fixed)
            known = at_projections(segment, boundaries, None)
            gains.append(compose(self.transform.forward(known(())[..., j]), lambda wrt: known(wrt)[..., j], 1))
        return reduce(product, gains)

    def raw(self, segment: Segment, latent: Jet) -> tuple[Jet, Jet]:
        """The jets of f and of its slope in F, at a segment's points."""
        value, slopes = latent, []
        if self.departure is not None:
            (base, closeness), link = self._parts(segment), self.departure.link(latent(()))
            away = product(closeness, compose(link, latent))
            value, slopes = Remembered(lambda wrt: base(wrt) + away(wrt)), [closeness, compose(link, latent, 1)]
        if self.transform is not None:
            inverse = self.transform.inverse(value(()))
            value, slopes = compose(inverse, value), [*slopes, compose(inverse, value, 1)]
        return value, reduce(product, slopes)

    def latent(self, segment: Segment, observed: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """F, or its slope, and its change per unit `observed`. `values` are the simulator's at the same points."""
        if count := len(across(segment.wrt)):
            observed, values = (
                observed.reshape(-1, count, len(segment.points)).transpose(0, 1),
                values[..., : len(segment.points)],
            )
        latent, gain = values, torch.ones_like(values)
        if self.transform is not None:
            latent, gain = map(self.transform.forward(values), (0, 1))
        if self.departure is not None:
            (base, closeness), size = self._parts(segment), self.departure.size
            latent, gain, signed = (latent - base(())) / closeness(()), gain / closeness(()), size != 0
            ratio = (latent / size.where(signed, 1.0)).where(signed, 1.0)
            latent, gain = torch.where(signed, size * ratio.log(), latent), gain / ratio
        if not segment.wrt:
            return latent, gain
        still = self.raw(segment, lambda wrt: 0 * latent if wrt else latent)[0]  # f's slope is affine in F's.
        slopes = gain * (observed - still(segment.wrt))
        return (by_row(slopes), gain.tile(count)) if count else (slopes, gain)


def at_projections(segment: Segment, boundaries: BoundarySet, transform: BoxCox | None) -> Jet:
    """The jet of the transformed boundaries' values at a segment's projections, as functions of its points."""
    known = boundaries.jet(segment.points, segment.known)

    def along(wrt: Wrt) -> Tensor:
        return known(wrt) * boundaries.free_in(wrt) if wrt else known(wrt)

    if transform is None:
        return along
    transform = transform.per_projection
    # The point itself has no value. T is zero at the typical one, as it must be there.
    derivatives = transform.forward(known(()) + transform.typical * boundaries.is_the_point)
    return compose(derivatives, along)
