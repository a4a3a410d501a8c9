"""How alike the levels of each category are.

With r the box's width over the kernel's lengthscale in a category's column, the covariance of levels i and j is

    (1 - p) a_i a_j exp(-r^2 (z_i - z_j)^2 / 2) + p [i = j],    where p = 1 - exp(-r^2 s / 2).

A member with no `Likeness` has a = 1, z = 0 and s = 1, so any two levels have the correlation exp(-r^2 / 2).

Unless a boundary lies at a level, z goes to the kernel as one more input instead, in place of the exponential. A ridge
can then follow levels that shift the other inputs' effect.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from gpytorch_kb.kernels.category import Category
from gpytorch_kb.kernels.rows import square
from gpytorch_kb.levels import Levels
from gpytorch_kb.members.part import Part, Range, Ranges
from gpytorch_kb.members.priors import AboutACommonValue, Normal, StudentT
from gpytorch_kb.members.problem import Problem
from gpytorch_kb.processes.prior import Prior

if TYPE_CHECKING:
    from gpytorch_kb.members.member import Member

PLACE = Range(limits=(-10, 10), stride=0.3, prior=Normal(0.6))
LOADING = Range(limits=(-10, 10), stride=0.15, prior=StudentT(1, 0.3))
OWN_SHARE = Range(limits=(-16, 3), stride=3.0, prior=AboutACommonValue(centre=-3, spread=4))
FIRST_OWN_SHARE = 0.05
LEAST_OWN_VARIANCE = 1e-12
"""It keeps boundaries at two levels apart."""
SHRINKAGE = 1e-3
"""On the least-squares effects from which the places start."""


def _counts(categories: Levels) -> list[int]:
    return [len(choice.labels) for choice in categories.values()]


@dataclass(frozen=True, eq=False)
class Likeness(Part, saved_as="likeness"):
    """Levels often stand for a hidden number, such as a material's stiffness, or scale one common response."""

    place: Tensor
    """z, for the levels of each category in turn."""
    loading: Tensor
    """a - 1, likewise."""
    own_share: Tensor
    """s, for each category."""

    slot = "likeness"

    @classmethod
    def start(cls, problem: Problem, member: Member) -> Part | None:
        """Each level starts at its effect on what the member emulates. A level with no run is like any other."""
        categories = problem.levels.categories
        rows = problem.data.observations
        rows = rows[rows.kind == 0]
        if not (categories and len(rows) and problem.has_every_category):
            return None
        values = member.latent(problem.data, rows)
        counts = _counts(categories)
        terms = torch.cat([problem.to_unit(rows.points) * ~problem.is_category, *categories.indicators(rows.points)], 1)
        terms = terms - terms.mean(0)
        effects = torch.linalg.solve(terms.T @ terms + SHRINKAGE * torch.eye(terms.shape[1]).to(terms), values @ terms)
        places = [(own - own.mean()) / (own.max() - own.min()) for own in effects[-sum(counts) :].split(counts)]
        place = torch.cat(places).nan_to_num(0.0, 0.0, 0.0)
        return cls(place, torch.zeros_like(place), place.new_full((len(counts),), FIRST_OWN_SHARE))

    def ranges(self, problem: Problem) -> Ranges:
        """The lengthscale alone says how far apart two levels are."""
        if not problem.learnt.shape:
            return {}
        counts = _counts(problem.levels.categories)
        are_many = self.place.new_tensor([count > 2 for count in counts], dtype=torch.bool)
        are_later = torch.cat([torch.arange(count) >= (count == 2) for count in counts]).to(are_many)
        return {
            "place": PLACE._replace(moves=are_many.repeat_interleave(self.place.new_tensor(counts).long())),
            "loading": LOADING._replace(moves=are_later),
            "own_share": OWN_SHARE._replace(unit=torch.ones_like(self.own_share), moves=are_many),
        }

    def places(self, categories: Levels, points: Tensor) -> Tensor:
        """`... x n x C`: z, for each category of `... x n x d` points."""
        each = zip(categories.indicators(points), self.place.split(_counts(categories), -1), strict=True)
        return torch.stack([(flags * place[..., None, :]).sum(-1) for flags, place in each], -1)

    def coordinates(self, categories: Levels, columns: list[int], width: Tensor, points: Tensor) -> Tensor:
        """Those of some columns, in the units of their lengthscales."""
        return self.places(categories, points)[..., [*map([*categories].index, columns)]] * width[columns]

    def neutral(self) -> Self:
        return replace(super().neutral(), own_share=torch.ones_like(self.own_share))

    def describe(self, problem: Problem) -> str:
        return "learnt likeness of levels"


def _table(reach: Tensor, place: Tensor, loading: Tensor, own_share: Tensor) -> Tensor:
    """`... x L x L`, from the `... x 1` square of r."""
    own = (LEAST_OWN_VARIANCE - (-0.5 * reach * own_share).expm1())[..., None]
    correlations = (-0.5 * reach[..., None] * square(place[..., :, None] - place[..., None, :])).exp()
    common = (1 + loading)[..., :, None] * (1 + loading)[..., None, :] * correlations
    return common.lerp(torch.eye(place.shape[-1]).to(place), own.clamp_max(1))


def with_categories(prior: Prior, member: Member, categories: Levels, fixed: Collection[int]) -> Prior:
    """That of a member or a batch, with a factor for each category. Boundaries lie in the `fixed` columns."""
    branches = prior.branches
    is_warped = prior.warp is not None
    counts = _counts(categories)
    lengthscale = member.settled().kernel.lengthscale
    lower, upper = member.box
    zeros = lower.new_zeros(sum(counts))
    sizes = [branch.members for branch in branches]
    likeness = member.likeness or Likeness(zeros, zeros, lower.new_ones(len(counts)))
    numbers = likeness.place.split(counts, -1), likeness.loading.split(counts, -1), likeness.own_share.split(1, -1)
    factors = [list(branch.factors) for branch in branches]
    for (column, choice), place, *own in zip(categories.items(), *numbers, strict=True):
        table = _table(
            square((upper - lower)[column] / lengthscale[..., column, None]), place * (column in fixed), *own
        )
        tables = table.split(sizes, -3) if len(sizes) > 1 else [table]
        lengths = lengthscale.split(sizes, -2) if len(sizes) > 1 else [lengthscale]
        for of_branch, part, length in zip(factors, tables, lengths, strict=True):
            of_branch.append(Category(column, choice, part, lower[column] * is_warped, length[..., None, :]))
    return replace(prior, branches=[old._replace(factors=own) for old, own in zip(branches, factors, strict=True)])
