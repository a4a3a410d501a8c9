"""A factor is the covariance in some columns. The kernel is their product.

A factor can *pin* some of its columns: condition them on the value at one site. A stationary one
does so without subtracting nearly equal numbers, so the variance stays accurate beside a boundary.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add, mul
from typing import NamedTuple

from torch import Tensor

from gpytorch_kb.inputs import Wrt
from gpytorch_kb.kernels.distances import Expanded, are_few, exponent
from gpytorch_kb.kernels.rows import Pair, Side, as_pair, inner, once_per_side, restrict, take, total
from gpytorch_kb.kernels.slopes import Curvature
from gpytorch_kb.lazy import lazy


class Pin(NamedTuple):
    """Columns conditioned on the value at `site`, a full-width `... x 1 x d` point."""

    columns: tuple[int, ...]
    site: Tensor


class Factor(ABC):
    """The covariance in some `columns` of full-width points."""

    columns: tuple[int, ...]
    name: str
    max_order: float
    lengthscale: Tensor
    """`... x 1 x d`, for a factor that has derivatives."""
    is_radial = False
    """Whether it is a function of one distance, in lengthscales and along any `ridge`."""
    ridge: Tensor | None = None
    normals = 0
    """How many standard normal numbers `frequencies` needs for each draw. Zero if it has no spectrum."""

    def frequencies(self, normal: Tensor) -> Tensor:
        """`... x F x len(columns)` draws from the spectral density, from `F x normals` numbers."""
        raise NotImplementedError(f"Sample paths need stationary factors, such as RBF or Matern, not {self.name}.")

    def amplitudes(self, points: Tensor, count: int, seed: int) -> Tensor | float:
        """`... x n x count` random factors on those waves, for a covariance that is not stationary."""
        return 1.0

    @abstractmethod
    def pair(self, x1: Side, x2: Side, columns: tuple[int, ...], diag: bool, pins: Sequence[Pin] = ()) -> Pair:
        """The product over `columns`, which include the pinned ones."""

    def coordinates(self, offset: Tensor, columns: tuple[int, ...]) -> Tensor:
        """Those in which some full-width offsets have a lengthscale of 1."""
        raise NotImplementedError

    @once_per_side
    def _from_first(self, x: Side, columns: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        origin = x.points.detach()[..., :1, :] if x.points.shape[-2] else x.points.new_zeros(())
        return origin, self.coordinates(x.points - origin, columns)

    def sides(self, x1: Side, x2: Side, columns: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """The coordinates of both, from one of the second's points, so that a distant origin costs no digits."""
        origin, second = self._from_first(x2, columns)
        return second if x1 is x2 else self.coordinates(x1.points - origin, columns), second

    @once_per_side
    def _expanded(self, x: Side, columns: tuple[int, ...]) -> Expanded:
        return Expanded(self._from_first(x, columns)[1])

    def exponent(self, x1: Side, x2: Side, columns: tuple[int, ...], diag: bool) -> Tensor:
        """Minus half the squared distances, in those coordinates."""
        first, second = self.sides(x1, x2, columns)
        if diag or are_few(first, second):
            return exponent(first, second, diag)
        return self._expanded(x2, columns).exponent(first)

    def require_smooth(self, wrt: Wrt) -> None:
        for column in restrict(wrt, self.columns):
            if wrt.count(column) > self.max_order:
                raise ValueError(
                    f"The derivative wrt={wrt} has order {wrt.count(column)} in column {column}, but the {self.name} "
                    f"kernel gives at most order {self.max_order}. Use a smoother kernel: the RBF gives every order."
                )


class Stationary(Factor):
    """The product of one correlation k per column, each of the offset over the `... x 1 x d` lengthscale."""

    def __init__(self, columns: Sequence[int], lengthscale: Tensor) -> None:
        self.columns = tuple(columns)
        self.lengthscale = lengthscale
        self.normals = len(self.columns)

    def on(self, columns: Sequence[int]) -> "Stationary":
        """The factor for offsets in only these columns. It matters if k differs between columns."""
        return self

    @abstractmethod
    def log_correlation(self, offset: Tensor) -> Tensor:
        """log k(offset) in each column, accurate near zero."""

    @abstractmethod
    def ratio(self, order: int, offset: Tensor) -> Tensor:
        """The `order`-th derivative of k at `offset`, over k there."""

    def between(self, u1: Tensor, u2: Tensor, diag: bool) -> Tensor:
        """The sum over columns of log k(u1 - u2)."""
        if diag:
            return total(self.log_correlation(u1 - u2))
        if u1.shape[-1] == 1:
            return self.log_correlation(u1 - u2.mT)
        offsets = u1[..., :, None, :] - u2[..., None, :, :]
        return total(self.log_correlation(offsets.flatten(-3, -2))).unflatten(-1, offsets.shape[-3:-1])

    def correlation(self, x1: Side, x2: Side, columns: tuple[int, ...], diag: bool) -> Tensor:
        """The product of k over the columns."""
        return self.on(columns).between(*self.sides(x1, x2, columns), diag).exp_()

    def given_site(self, x1: Side, x2: Side, pin: Pin, diag: bool) -> Tensor | None:
        """k(a1 - a2) - k(a1) k(a2) in the pinned columns, if there is a quicker way to it than `leak`."""
        return None

    def leak(self, x1: Side, x2: Side, pin: Pin, diag: bool, between: Tensor | None) -> Tensor:
        """k(a1) k(a2) / k(a1 - a2) - 1, for the offsets from a site. The caller may have log k(a1 - a2) already."""
        if diag and x1 is x2:
            return (2.0 * self.log_from(x1, pin)).expm1_()
        ends = add(*as_pair(self.log_from(x1, pin), self.log_from(x2, pin), diag))
        if between is None:
            between = self.on(pin.columns).between(self.offsets(x1, pin), self.offsets(x2, pin), diag)
        return (ends - between).expm1_()

    @once_per_side
    def offsets(self, x: Side, pin: Pin) -> Tensor:
        """From the site, in lengthscales."""
        columns = pin.columns
        return (take(x.points, columns) - take(pin.site, columns)) / take(self.lengthscale, columns)

    @once_per_side
    def log_from(self, x: Side, pin: Pin) -> Tensor:
        """The `... x n` log correlations with the site."""
        return total(self.on(pin.columns).log_correlation(self.offsets(x, pin)))

    def coordinates(self, offset: Tensor, columns: tuple[int, ...]) -> Tensor:
        return take(offset / self.lengthscale, columns)

    @once_per_side
    def slopes(self, x: Side, pin: Pin, wrt: Wrt) -> Tensor:
        """The `... x n` derivative `wrt` of the correlation with the site, over that correlation."""
        offsets = self.offsets(x, pin)
        ratios = [
            self.on((column,)).ratio(order, offsets[..., k, None])[..., 0] / self.lengthscale[..., column] ** order
            for k, column in enumerate(pin.columns)
            if (order := wrt.count(column))
        ]
        return reduce(mul, ratios) if ratios else offsets.new_ones(offsets.shape[:-1])

    def pair(self, x1: Side, x2: Side, columns: tuple[int, ...], diag: bool, pins: Sequence[Pin] = ()) -> Pair:
        return _StationaryPair(self, x1, x2, columns, diag, pins)


class _StationaryPair:
    """Every derivative is the values' correlation times ratios, so one exponential serves them all."""

    def __init__(
        self, factor: Stationary, x1: Side, x2: Side, columns: tuple[int, ...], diag: bool, pins: Sequence[Pin]
    ) -> None:
        self.factor = factor
        self.x1 = x1.points
        self.x2 = x2.points
        self.columns = columns
        self.diag = diag
        self.sides = (x1, x2)
        self.pins = pins
        self.pinned_columns = tuple(column for pin in pins for column in pin.columns)
        self._column_ratios: dict[tuple[int, int, int], Tensor] = {}
        self._ratios_across: dict[tuple, Tensor] = {}
        self._products: dict[tuple[Wrt, Wrt], Tensor] = {}

    @lazy
    def _unpinned_and_leaks(self) -> tuple[Tensor | None, list[Tensor]]:
        """None stands for ones."""
        factor = self.factor
        (x1, x2) = self.sides
        pins = self.pins
        between = None
        if self.diag and x1 is x2:
            unpinned = None if pins else x1.points.new_ones(x1.points.shape[:-1])
        elif pins and pins[0].columns == self.columns:
            between = factor.on(self.columns).between(
                factor.offsets(x1, pins[0]), factor.offsets(x2, pins[0]), self.diag
            )
            unpinned = between.exp()
        else:
            unpinned = factor.correlation(x1, x2, self.columns, self.diag)
        return unpinned, [factor.leak(x1, x2, pin, self.diag, between) for pin in pins]

    def _in_closed_form(self) -> Tensor | None:
        """The values' covariance, if the factor has one for each pin."""
        each = [self.factor.given_site(*self.sides, pin, self.diag) for pin in self.pins]
        if not each or any(own is None for own in each):
            return None
        rest = tuple(column for column in self.columns if column not in self.pinned_columns)
        if rest and not (self.diag and self.sides[0] is self.sides[1]):
            each.append(self.factor.correlation(*self.sides, rest, self.diag))
        return reduce(mul, each)

    def _ratio(self, column: int, wrt1: Wrt, wrt2: Wrt) -> Tensor:
        _, order1, order2 = key = column, wrt1.count(column), wrt2.count(column)
        if key not in self._column_ratios:
            left, right = as_pair(self.x1[..., column], self.x2[..., column], self.diag)
            length = self.factor.lengthscale[..., column] if self.diag else self.factor.lengthscale[..., column, None]
            offsets = (left - right) / length
            ratio = self.factor.on((column,)).ratio(order1 + order2, offsets[..., None] if self.diag else offsets)
            ratio = ratio[..., 0] if self.diag else ratio
            self._column_ratios[key] = ratio * ((-1) ** order2 / length ** (order1 + order2))
        return self._column_ratios[key]

    def _pinned(self, wrt1: Wrt, wrt2: Wrt) -> Tensor:
        if not (wrt1 or wrt2) and (closed := self._in_closed_form()) is not None:
            return closed
        (x1, x2) = self.sides
        product, leaks = self._unpinned_and_leaks
        for pin, leak in zip(self.pins, leaks, strict=True):
            own1 = restrict(wrt1, pin.columns)
            own2 = restrict(wrt2, pin.columns)
            term = leak
            if own1 or own2:
                ends = mul(*as_pair(self.factor.slopes(x1, pin, own1), self.factor.slopes(x2, pin, own2), self.diag))
                term = ends + ends * leak - reduce(mul, [self._ratio(column, own1, own2) for column in {*own1, *own2}])
            product = term if product is None else product * term
        assert product is not None
        if len(self.pins) % 2 == 0:
            return product
        return -product if self.diag else product.neg_()

    def __call__(self, wrt1: Wrt, wrt2: Wrt) -> Tensor:
        key = restrict(wrt1, self.pinned_columns), restrict(wrt2, self.pinned_columns)
        if key not in self._products:
            self._products[key] = self._pinned(*key)
        product = self._products[key]
        for column in sorted({*wrt1, *wrt2}.intersection(self.columns).difference(self.pinned_columns)):
            product = product * self._ratio(column, wrt1, wrt2)
        return product

    def _across(self, order: int, columns: tuple[int, ...]) -> Tensor:
        """The `... x n x m x c` ratios of a derivative at the first points."""
        if (order, columns) not in self._ratios_across:
            length = take(self.factor.lengthscale, columns)
            u1 = take(self.x1, columns) / length
            u2 = take(self.x2, columns) / length
            offsets = u1 - u2 if self.diag else (u1[..., :, None, :] - u2[..., None, :, :]).flatten(-3, -2)
            ratios = self.factor.on(columns).ratio(order, offsets) / length**order
            self._ratios_across[order, columns] = (
                ratios if self.diag else ratios.unflatten(-2, (u1.shape[-2], u2.shape[-2]))
            )
        return self._ratios_across[order, columns]

    def slopes(self, wrt: Wrt, columns: tuple[int, ...]) -> Tensor:
        """The `... x n x m x c` covariances of a derivative with each slope at the second points."""
        slopes = -self(wrt, ())[..., None] * self._across(1, columns)
        for column in set(wrt).intersection(columns):
            slopes[..., columns.index(column)] = self(wrt, (column,))
        return slopes

    def curvature(self, columns: tuple[int, ...]) -> Curvature:
        values = self((), ())[..., None]
        ratios = self._across(1, columns)
        if self.factor.is_radial:
            length = take(self.factor.lengthscale, columns)
            return Curvature(
                [(-values, ratios, ratios)], values / (length if self.diag else length[..., None, :]).square()
            )
        return Curvature([(-values, ratios, ratios)], values * (ratios.square() - self._across(2, columns)))


class Opaque(Factor):
    """Any covariance of one column, known only by its values: `function(x1, x2, diag)`."""

    max_order = 0

    def __init__(self, column: int, name: str, function: Callable[[Tensor, Tensor, bool], Tensor]) -> None:
        self.columns = (column,)
        self.name = name
        self.function = function

    def pair(self, x1: Side, x2: Side, columns: tuple[int, ...], diag: bool, pins: Sequence[Pin] = ()) -> Pair:
        first = take(x1.points, columns)
        second = take(x2.points, columns)
        covariance = self.function(first, second, diag)
        for pin in pins:
            site = take(pin.site, columns)
            weights = self.function(first, site, False) / self.function(site, site, False)
            covariance = covariance - inner(weights, self.function(second, site, False), diag)
        return lambda wrt1, wrt2: covariance
