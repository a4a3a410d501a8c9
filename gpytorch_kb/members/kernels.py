"""The kernel of a member: its correlation, before any warp."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.kernels import radial, stationary
from gpytorch_kb.kernels.covariance import Branch
from gpytorch_kb.kernels.factors import Factor
from gpytorch_kb.members.options import FitOptions
from gpytorch_kb.members.part import Part, Range, Ranges
from gpytorch_kb.members.priors import AboutACommonValue, StudentT
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.processes.gaussian import FIT_NUGGET, LEAST_NUGGET
from gpytorch_kb.processes.prior import Prior

if TYPE_CHECKING:
    from gpytorch_kb.members.member import Member

LENGTHSCALE = Range(
    limits=(-7, 8), stride=1.0, prior=AboutACommonValue(centre=0.7, spread=1.5, scatter=StudentT(2, 0.9))
)
"""The heavy tails let most inputs be switched right off."""
RIDGE = Range(limits=(-50, 50), stride=0.5, prior=StudentT(3, 0.5))
IMPORTANCE = Range(limits=(-14, 6), stride=2.0, prior=AboutACommonValue(centre=-1, spread=3))
COMMON_FACTOR = Range(limits=(-6, 6), stride=2.0)
LEAST_RELATIVE_SLOPE = 0.01
"""Lengthscales that start from the gradients are at most 100 times the usual one."""


class Columns(NamedTuple):
    """Those that a kernel covers, in order. Each that a boundary fixes must be a product factor of its own."""

    free: Sequence[int]
    fixed: Sequence[int] = ()

    @property
    def all(self) -> list[int]:
        return sorted([*self.free, *self.fixed])


@dataclass(frozen=True, eq=False)
class Kernel(Part):
    lengthscale: Tensor

    slot = "kernel"
    family = "kernel"
    is_essential = True
    saved_as_logarithms = ("lengthscale",)
    title: ClassVar[str]
    least_nugget: ClassVar[float] = FIT_NUGGET
    """The variance of a GP in an average may have grown until the fit's nugget absorbs the rounding of the runs."""

    @classmethod
    def start(cls, problem: Problem, member: Member) -> Kernel | None:
        return cls(member.kernel.lengthscale)

    def restarted(self, problem: Problem) -> Kernel:
        """With whatever the user left open at its start, for a fit that does not choose the shape."""
        lengthscale = Rbf.start(problem).lengthscale if problem.learnt.lengthscale else self.lengthscale
        return Rbf(lengthscale) if problem.learnt.kernel else self.with_numbers({"lengthscale": lengthscale})

    def factors(self, width: Tensor, columns: Columns) -> list[Factor]:
        raise NotImplementedError

    def branch(self, width: Tensor, columns: Columns, on_boundaries: bool, members: int = 1) -> Branch:
        factors = self.factors(width, columns if on_boundaries else Columns(columns.all))
        return Branch([factor for factor in factors if factor.columns], members, on_boundaries)

    def prior(self, width: Tensor, columns: Columns, on_boundaries: bool) -> Prior:
        return Prior([self.branch(width, columns, on_boundaries)])

    def lengthscale_ranges(self, problem: Problem) -> Ranges:
        """Those of its `ranges` that are of lengths."""
        if not problem.learnt.lengthscale:
            return {}
        return {"lengthscale": LENGTHSCALE._replace(unit=problem.usual_lengthscale)}

    def ranges(self, problem: Problem) -> Ranges:
        return self.lengthscale_ranges(problem)

    def trainable(self, options: FitOptions) -> tuple[str, ...]:
        return ("lengthscale",) if options.learnt.lengthscale else ()

    def log_prior(self) -> Tensor | float:
        """Any beyond those of its `ranges`."""
        return 0.0

    def batch_key(self, data: TrainingData) -> Hashable:
        """A reduction of the slopes needs a batch with one kind of kernel."""
        return None if data.observations.span is None else self.saved_as

    @property
    def rank(self) -> int:
        """How many main directions steer its fit in place of all the slopes, or 0."""
        return 0

    def shortened(self, factor: Tensor | float, names: Collection[str] = ("lengthscale",)) -> Self:
        numbers = self.numbers()
        return self.with_numbers({name: factor * numbers[name] for name in names})

    def with_copies_of(self, columns: Sequence[int]) -> Self:
        """With further columns that have the numbers of these."""
        return self.with_numbers(
            {name: torch.cat([own, own[..., columns]], -1) for name, own in self.numbers().items()}
        )

    def with_further_column(self) -> Self:
        """Its lengthscale there is 1, and its other numbers are 0."""
        padded = {name: pad(own, (0, 1), value=name == "lengthscale") for name, own in self.numbers().items()}
        return self.with_numbers(padded)

    def no_longer_than(self, longest: Tensor) -> Self:
        """A kernel like this that allows for any change over these `d` lengths, of which some may be infinite."""
        return self.with_numbers({"lengthscale": self.lengthscale.minimum(longest)})

    def describe(self, problem: Problem) -> str:
        return f"{self.title} kernel"

    def _lengths(self) -> Tensor:
        return self.lengthscale[..., None, :]


class Rbf(Kernel, saved_as="rbf"):
    title = "RBF"
    least_nugget = LEAST_NUGGET

    @classmethod
    def start(cls, problem: Problem, member: Member | None = None) -> Kernel:
        """Among many slopes, each lengthscale starts in inverse proportion to its own."""
        lengthscale = problem.usual_lengthscale.clone()
        if problem.gradients is not None and problem.has_many_slopes:
            sizes = problem.slopes_per_width(problem.data.observations.values).square().mean(0).sqrt()
            relative = (sizes / sizes.square().mean().sqrt()).nan_to_num(1.0)
            lengthscale[problem.gradients.columns] /= relative.clamp_min(LEAST_RELATIVE_SLOPE)
        return cls(lengthscale)

    def factors(self, width: Tensor, columns: Columns) -> list[Factor]:
        return [stationary.Gaussian(columns.all, self._lengths())]


class Matern52(Kernel, saved_as="matern52"):
    title = "product Matern 5/2"
    least_nugget = LEAST_NUGGET
    nu: ClassVar[float] = 2.5

    @classmethod
    def start(cls, problem: Problem, member: Member) -> Kernel | None:
        is_smooth_enough = all(wrt.count(column) < cls.nu for wrt in problem.data.orders for column in wrt)
        return cls(member.kernel.lengthscale) if is_smooth_enough and not problem.is_wide else None

    def factors(self, width: Tensor, columns: Columns) -> list[Factor]:
        return [stationary.Matern(columns.all, self._lengths(), self.nu)]


class Matern32(Matern52, saved_as="matern32"):
    title = "product Matern 3/2"
    nu = 1.5


STATIONARY = (Rbf, Matern52, Matern32)
"""Those that users choose by name, and that the papers use."""


class RadialMatern(Kernel, saved_as="radial_matern52"):
    """For jumps and kinks."""

    title = "Matern"

    @classmethod
    def start(cls, problem: Problem, member: Member) -> Kernel | None:
        is_smooth_enough = all(len(wrt) <= radial.RadialMatern.max_order for wrt in problem.data.orders)
        return cls(member.kernel.lengthscale) if is_smooth_enough else None

    def factors(self, width: Tensor, columns: Columns) -> list[Factor]:
        lengths = self._lengths()
        return [radial.RadialMatern(columns.free, lengths), stationary.Matern(columns.fixed, lengths, 2.5)]


class Multiquadric(Kernel, saved_as="multiquadric"):
    """As smooth as the RBF, but it expects detail at many scales."""

    title = "inverse multiquadric"

    def _factors(self, lengths: Tensor, ridges: Tensor | None, columns: Columns) -> list[Factor]:
        free = radial.RadialMultiquadric(columns.free, lengths, ridges)
        return [free, stationary.Multiquadric(columns.fixed, lengths)]

    def factors(self, width: Tensor, columns: Columns) -> list[Factor]:
        return self._factors(self._lengths(), None, columns)


@dataclass(frozen=True, eq=False)
class Ridged(Multiquadric, saved_as="ridged_multiquadric"):
    """It may also change quickly along one oblique direction."""

    ridge: Tensor
    """That direction, per width of the box. The columns that boundaries fix have no part in it."""

    @classmethod
    def start(cls, problem: Problem, member: Member) -> Kernel:
        """Along the least-squares slope of what the member emulates."""
        if problem.is_wide:
            return Multiquadric(member.kernel.lengthscale)
        rows = problem.data.observations
        points = rows.points[rows.kind == 0]
        values = member.latent(problem.data)[rows.kind == 0]
        unit = problem.to_unit(points) * ~problem.is_category
        if member.likeness is not None:
            unit[:, problem.is_category] = member.likeness.places(problem.levels.categories, points)
        slopes = torch.ones_like(problem.usual_lengthscale)
        if len(values):
            slopes = torch.linalg.pinv(unit - unit.mean(0), rtol=1e-8) @ (values - values.mean())
        slopes = slopes.masked_fill(problem.is_category & (problem.fixed_columns | (member.likeness is None)), 0.0)
        if member.departure is None:
            slopes = slopes.masked_fill(problem.fixed_columns, 0.0)
        return cls(member.kernel.lengthscale, slopes / slopes.norm().clamp_min(1e-300))

    def ranges(self, problem: Problem) -> Ranges:
        ridge = {"ridge": RIDGE._replace(moves=(self.ridge != 0) | ~(problem.fixed_columns | problem.is_category))}
        return self.lengthscale_ranges(problem) | (ridge if problem.learnt.shape else {})

    def factors(self, width: Tensor, columns: Columns) -> list[Factor]:
        return self._factors(self._lengths(), (self.ridge / width)[..., None, :], columns)

    def no_longer_than(self, longest: Tensor) -> Self:
        return super().no_longer_than(longest).with_numbers({"ridge": self.ridge * longest.isinf()})


@dataclass(frozen=True, eq=False)
class Additive(Kernel, saved_as="anova"):
    """A product of `1 - share + share * RBF`. Small shares make the simulator nearly a sum of one-input effects."""

    importance: Tensor
    """The logits of the shares."""

    title = "nearly additive"

    @classmethod
    def start(cls, problem: Problem, member: Member) -> Kernel | None:
        lengthscale = member.kernel.lengthscale
        return None if problem.is_wide else cls(lengthscale, torch.zeros_like(lengthscale))

    def ranges(self, problem: Problem) -> Ranges:
        return self.lengthscale_ranges(problem) | ({"importance": IMPORTANCE} if problem.learnt.shape else {})

    def factors(self, width: Tensor, columns: Columns) -> list[Factor]:
        return [stationary.Anova(columns.all, self._lengths(), self.importance[..., None, :].sigmoid())]

    def no_longer_than(self, longest: Tensor) -> Self:
        return super().no_longer_than(longest).with_numbers({"importance": torch.zeros_like(self.importance)})


@dataclass(frozen=True, eq=False)
class Branches(Kernel):
    """The kernels of a batch whose members have several kinds. Its `lengthscale` is theirs, side by side."""

    kernels: Sequence[Kernel]
    sizes: Sequence[int]
    on_boundaries: Sequence[bool]

    def numbers(self) -> dict[str, Tensor]:
        return {"lengthscale": self.lengthscale}

    def with_numbers(self, numbers: Mapping[str, Tensor]) -> Self:
        """Each branch takes its own rows of the numbers that it has."""
        pieces = {name: value.split(list(self.sizes), -2) for name, value in numbers.items()}
        kernels = [
            kernel.with_numbers({name: own[place] for name, own in pieces.items() if hasattr(kernel, name)})
            for place, kernel in enumerate(self.kernels)
        ]
        return type(self)(numbers.get("lengthscale", self.lengthscale), kernels, self.sizes, self.on_boundaries)

    def with_copies_of(self, columns: Sequence[int]) -> Self:
        return replace(self, kernels=[kernel.with_copies_of(columns) for kernel in self.kernels])

    def with_further_column(self) -> Self:
        return replace(self, kernels=[kernel.with_further_column() for kernel in self.kernels])

    def prior(self, width: Tensor, columns: Columns, on_boundaries: bool) -> Prior:
        each = zip(self.kernels, self.sizes, self.on_boundaries, strict=True)
        return Prior([kernel.branch(width, columns, on, size) for kernel, size, on in each])


@dataclass(frozen=True, eq=False)
class CommonFactor(Part, saved_as="common_factor"):
    """A factor on every lengthscale, by which a search moves very many at once. The fit ends by taking it in."""

    factor: Tensor

    slot = "common_factor"

    @classmethod
    def start(cls, problem: Problem, member: Member) -> Part | None:
        is_needed = problem.has_many_slopes and problem.learnt.lengthscale and not member.kernel.rank
        return cls(problem.box.new_ones(1)) if is_needed else None

    def ranges(self, problem: Problem) -> Ranges:
        return {"factor": COMMON_FACTOR._replace(unit=torch.ones_like(self.factor))}

    def neutral(self) -> Self:
        return type(self)(torch.ones_like(self.factor))
