"""Maps between a latent process F and the simulator: f = T^-1(F), or f = T^-1(base + closeness H(F))."""

import math
from dataclasses import dataclass
from functools import reduce
from operator import mul
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gpytorch_kb.boundaries import KnownBoundary
from gpytorch_kb.boundaries.projected import BoundarySet
from gpytorch_kb.inputs import Wrt, across
from gpytorch_kb.jets import Derivatives, Jet, Remembered, compose, product
from gpytorch_kb.kernels.rows import Segment, by_column, by_row, row_kronecker, take
from gpytorch_kb.kernels.warp import Warp, Warped
from gpytorch_kb.lazy import lazy
from gpytorch_kb.levels import Levels

SHIFT = 1e-6
"""The closeness on an approximate face. It leaves the latent process a way to move the simulator there."""
LARGEST_EXPONENT = 50.0


class Transform(Protocol):
    """An increasing function T of the simulator's `... x n` values."""

    @property
    def origin(self) -> Tensor:
        """`... x 1`: the value at which T is zero."""

    def forward(self, y: Tensor) -> Derivatives: ...

    def inverse(self, z: Tensor) -> Derivatives: ...


@dataclass(frozen=True)
class FromFaces:
    """The simulator as what it is on some faces, plus a departure from that which vanishes on each of them."""

    boundaries: BoundarySet
    columns: list[int]
    closeness: Warp
    """Its warped positions, one for each face's column, run from 0 on the face to 1 at the far side of the box."""
    categories: Levels
    """Among those columns. Every level but the face's own is at the far side."""
    faces: Tensor
    fade: Tensor | None
    """`... x 1 x 1`: any share of the faces' values that is gone by the far side."""
    size: Tensor | None
    """`... x 1`. H(F) is `size * exp(F / size)`, a departure of one sign, or F itself where this is zero or None."""
    used: Tensor | None
    """`... x 1`: in a batch, 0 for the members that are no departure, and so have a base of 0 and a closeness of 1."""

    def _each(self, x: Tensor) -> Jet:
        """The `... x n x faces` derivatives of each face's closeness, in its own column only."""
        x = take(x, self.columns)
        if self.categories:
            x = torch.where(self.categories.flags(x), self.categories.nearest(x) != self.faces, x)
        warped = Warped(self.closeness, x)

        def each(wrt: Wrt) -> Tensor:
            orders = [wrt.count(column) for column in self.columns]
            if not any(orders):
                return warped.bent
            return torch.stack([warped.derivative(face, order) for face, order in enumerate(orders)], -1)

        return each

    def _closeness(self, each: Jet, shifted: list[bool]) -> Jet:
        def closeness(wrt: Wrt) -> Tensor:
            faces = each(wrt)
            if any(shifted):
                shifts = [SHIFT * (s and column not in wrt) for s, column in zip(shifted, self.columns, strict=True)]
                faces = faces + faces.new_tensor(shifts)
            found = faces.squeeze(-1) if len(self.columns) == 1 else reduce(mul, faces.unbind(-1))
            if not set(self.columns).issuperset(wrt):
                return 0 * found
            if self.used is None:
                return found
            return self.used * found if wrt else torch.addcmul(self._unused, self.used, found)

        return Remembered(closeness)

    @lazy
    def _unused(self) -> Tensor:
        assert self.used is not None
        return 1 - self.used

    def remoteness(self, x: Tensor) -> Jet:
        """One over the closeness, kept finite on every face."""
        closeness = self._closeness(self._each(x), [True] * len(self.columns))
        return compose(lambda order: (-1) ** order * math.factorial(order) / closeness(()) ** (order + 1), closeness)

    def _base(self, each: Jet, known: Jet) -> Jet:
        if (fade := self.fade) is None:
            return lambda wrt: known(wrt) @ self.boundaries.signs

        def weights(wrt: Wrt) -> Tensor:
            kept = fade.new_tensor([column not in wrt for column in self.columns])
            moved = fade * each(wrt) - kept
            pairs = torch.stack([kept.expand_as(moved), moved], -1)
            return row_kronecker(pairs.unbind(-2)) * -float(set(self.columns).issuperset(wrt))

        terms = product(Remembered(weights), known)
        return lambda wrt: terms(wrt).sum(-1)

    def base_and_closeness(self, x: Tensor, known: Jet) -> tuple[Jet, Jet]:
        """From the jet of the known values at the projections."""
        each = self._each(x)
        loose = {c for boundary in self.boundaries.layout.approximate for c in boundary.fixed}
        base = self._base(each, known)
        closeness = self._closeness(each, [c in loose for c in self.columns])
        return (base if self.used is None else lambda wrt: self.used * base(wrt)), closeness

    @lazy
    def _signed(self) -> tuple[Tensor, Tensor]:
        """Which members are of one sign, and their sizes, with 1 for the others."""
        assert self.size is not None
        return self.size != 0, self.size.where(self.size != 0, 1.0)

    def link(self, latent: Tensor) -> Derivatives:
        """H, at F."""
        signed, size = self._signed
        grown = (latent / size).clamp_max(LARGEST_EXPONENT).exp()

        def derivative(order: int) -> Tensor:
            if order == 0:
                return torch.where(signed, grown * size, latent)
            return torch.where(signed, grown if order == 1 else grown * size ** (1 - order), float(order == 1))

        return derivative

    def unlink(self, departure: Tensor) -> tuple[Tensor, Tensor]:
        """The F at which H is `departure`, and H's slope there."""
        signed, size = self._signed
        ratio = torch.where(signed, departure / size, 1.0)
        return torch.where(signed, size * ratio.log(), departure), ratio


class OutputMap(NamedTuple):
    transform: Transform | None
    departure: FromFaces | None

    @property
    def is_identity(self) -> bool:
        return self.transform is None and self.departure is None

    def _base_and_closeness(self, segment: Segment) -> tuple[Jet, Jet]:
        assert self.departure is not None
        known = at_projections(segment, self.departure.boundaries, self.transform)
        return self.departure.base_and_closeness(segment.points, known)

    def gain_on(self, boundaries: BoundarySet, boundary: KnownBoundary, segment: Segment) -> Jet:
        """The jet of the change in F that moves the simulator by one unit, at and near a boundary."""
        gains = [] if self.departure is None else [self.departure.remoteness(segment.points)]
        if self.transform is not None:
            j = [projection.fixed for projection in boundaries.layout.projections].index(boundary.fixed)
            known = at_projections(segment, boundaries, None)
            gains.append(compose(self.transform.forward(known(())[..., j]), lambda wrt: known(wrt)[..., j], 1))
        return reduce(product, gains)

    def _departed(self, segment: Segment, latent: Jet) -> tuple[Jet, list[Jet]]:
        """base + closeness H(F), and the factors of its slope in F."""
        assert self.departure is not None
        base, closeness = self._base_and_closeness(segment)
        departure = latent
        slopes = [closeness]
        if self.departure.size is not None:
            link = self.departure.link(latent(()))
            departure = compose(link, latent)
            slopes = [closeness, compose(link, latent, 1)]
        away = product(closeness, departure)
        return Remembered(lambda wrt: base(wrt) + away(wrt)), slopes

    def raw(self, segment: Segment, latent: Jet) -> tuple[Jet, Jet]:
        """The jets of f and of its slope in F, at a segment's points."""
        if self.is_identity:
            return latent, lambda wrt: torch.full_like(latent(()), not wrt)
        value, slopes = (latent, []) if self.departure is None else self._departed(segment, latent)
        if self.transform is not None:
            inverse = self.transform.inverse(value(()))
            slopes = [*slopes, compose(inverse, value, 1)]
            value = compose(inverse, value)
        return value, reduce(product, slopes)

    def _latent_values(self, segment: Segment, values: Tensor) -> tuple[Tensor, Tensor]:
        latent = values
        gain = torch.ones_like(values)
        if self.transform is not None:
            forward = self.transform.forward(values)
            latent = forward(0)
            gain = forward(1)
        if self.departure is not None:
            base, closeness = self._base_and_closeness(segment)
            latent = (latent - base(())) / closeness(())
            gain = gain / closeness(())
            if self.departure.size is not None:
                latent, slope = self.departure.unlink(latent)
                gain = gain / slope
        return latent, gain

    def latent(self, segment: Segment, observed: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """F, or its slope, and its change per unit `observed`. `values` are the simulator's at the same points."""
        latent, gain = self._latent_values(segment, values[..., : len(segment.points)])
        if not segment.wrt:
            return latent, gain
        still = self.raw(segment, lambda wrt: 0 * latent if wrt else latent)[0]  # f's slope is affine in F's.
        if count := len(across(segment.wrt)):
            return by_row(gain * (by_column(observed, count) - still(segment.wrt))), gain.tile(count)
        return gain * (observed - still(segment.wrt)), gain


def _transformed(transform: Transform, values: Tensor, is_the_point: Tensor) -> Derivatives:
    """T at the `... x n x (1 + J)` known values. The point itself has none, and T must be zero there."""
    flat = transform.forward((values + transform.origin[..., None] * is_the_point).flatten(-2))
    return lambda order: flat(order).unflatten(-1, values.shape[-2:])


def at_projections(segment: Segment, boundaries: BoundarySet, transform: Transform | None) -> Jet:
    """The jet of the transformed boundaries' values at a segment's projections, as functions of its points."""
    known = boundaries.jet(segment.points, segment.known)
    values = known.values

    def along(wrt: Wrt) -> Tensor:
        return values(wrt) * boundaries.free_in(wrt) if wrt else values(wrt)

    if transform is None:
        return along
    return known.under(transform, lambda: compose(_transformed(transform, values(()), boundaries.is_the_point), along))


def from_all_faces(segment: Segment, boundaries: BoundarySet, transform: Transform | None) -> Jet:
    """The jet of the simplest function that has the transformed values of some faces, each in a column of its own."""
    known = at_projections(segment, boundaries, transform)
    return lambda wrt: known(wrt) @ boundaries.signs
