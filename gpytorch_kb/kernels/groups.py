"""Conditioning on boundaries that share columns.

Each block's functions split into the span of its sites and the rest. For every choice of span or
rest in each block, the boundaries know some points of a finite grid, and the ordinary Gaussian
update on that grid is all that is needed. docs/mathematics.md has the formula.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.boundaries.layout import Group
from gpytorch_kb.inputs import Wrt
from gpytorch_kb.kernels.rows import Pair, Side, inner, once_per_side, pad_one, restrict, row_kronecker
from gpytorch_kb.kernels.sites import Sites

Term = Tensor | float
"""A factor that is not a tensor is 1."""


def _sum_of_products(terms: list[tuple[Term, Term]]) -> Term | None:
    """In few passes. None stands for zero."""
    found: Term | None = None
    for left, right in terms:
        if isinstance(left, Tensor) and isinstance(right, Tensor) and isinstance(found, Tensor):
            found = torch.addcmul(found, left, right)
        else:
            term = right if isinstance(left, float) else left if isinstance(right, float) else left * right
            found = term if found is None else found + term
    return found


class GroupAlgebra:
    def __init__(self, group: Group, sites: Sequence[Sites]) -> None:
        self.group = group
        self.sites = sites
        self.columns = tuple(column for block in group.blocks for column in block.columns)
        self._updates: dict[tuple, tuple[Tensor, Tensor]] = {}

    def _update(self, blocks: tuple[int, ...], known: np.ndarray) -> tuple[Tensor, Tensor]:
        """For the unknown grid points: a root of their remaining covariance, and their regression on the known."""
        key = blocks, known.tobytes()
        if key not in self._updates:
            whitening = self.sites[0].locations.new_ones(1, 1)
            for root in (self.sites[b].root for b in blocks):
                inverse = torch.linalg.solve_triangular(root, torch.eye(root.shape[-1]).to(root), upper=False)
                whitening = row_kronecker([whitening[..., :, None, :], inverse[..., None, :, :]]).flatten(-3, -2)
            basis, triangle = torch.linalg.qr(whitening[..., ~known])
            root = torch.linalg.solve_triangular(triangle, torch.eye(triangle.shape[-1]).to(triangle), upper=True)
            self._updates[key] = root, -root @ (basis.mT @ whitening[..., known])
        return self._updates[key]

    def weights(self, by_block: Sequence[Tensor]) -> Tensor:
        """The `... x n x J` weights of the group's projections, from each block's weights on its sites."""
        if len(by_block) == 1:
            return by_block[0]
        grid = row_kronecker([pad_one(weights) for weights in by_block])
        known = grid * torch.as_tensor(self.group.owners.ravel() >= 0, device=grid.device)
        for blocks, indices, is_known in self.group.partly_known:
            regressed = grid[..., indices[~is_known]] @ self._update(blocks, is_known)[1]
            known = known.index_add(-1, torch.as_tensor(indices[is_known], device=grid.device), regressed)
        # So far, index 0 along a block means the rest, (I - P) f. Restate it in values of f.
        for b, weights in enumerate(by_block):
            along = known.unflatten(-1, (int(np.prod(self.group.shape[:b])), self.group.shape[b], -1))
            rest = along[..., :1, :]
            sites = along[..., 1:, :]
            known = torch.cat([rest, sites - weights[..., None, :, None] * rest], -2).flatten(-3)
        return known[..., self.group.known]

    @once_per_side
    def _features(self, x: Side, wrt: Wrt, blocks: tuple[int, ...], known_bytes: bytes) -> Tensor:
        """Their inner product is what the known points of a grid leave of its span."""
        known = np.frombuffer(known_bytes, bool).copy()
        members = [self.sites[b] for b in blocks]
        weights = row_kronecker([sites.weights(x, restrict(wrt, sites.columns)) for sites in members])
        return (weights[..., ~known] if known.any() else weights) @ self._update(blocks, known)[0]

    def residual(self, x1: Side, x2: Side, diag: bool) -> Pair:
        """The covariance that the group leaves: a sum of what each choice leaves, with no subtraction."""
        residuals = [sites.residual(x1, x2, diag) for sites in self.sites]
        if len(residuals) == 1:
            return residuals[0]
        takes = self.group.takes

        @cache
        def covariance(wrt1: Wrt, wrt2: Wrt) -> Tensor:
            own = [(restrict(wrt1, sites.columns), restrict(wrt2, sites.columns)) for sites in self.sites]

            def unexplained(blocks: tuple[int, ...], known: np.ndarray) -> Tensor:
                key = blocks, known.tobytes()
                return inner(self._features(x1, wrt1, *key), self._features(x2, wrt2, *key), diag)

            @cache
            def span(b: int) -> Tensor:
                return unexplained((b,), np.zeros(len(self.sites[b].orders), bool))

            @cache
            def leaves(b: int, alive: tuple[int, ...], grid: tuple[int, ...]) -> Tensor | float | None:
                """The terms for blocks b onwards, or None for zero. `alive` boundaries fix no block taken as rest."""
                if b == len(self.sites):
                    known = np.zeros([len(self.sites[g].orders) for g in grid], bool)
                    for number in alive:
                        known[tuple(takes[number].get(g, slice(None)) for g in grid)] = True
                    return None if known.all() else unexplained(grid, known.ravel()) if grid else 1.0
                others = tuple(number for number in alive if b not in takes[number])
                terms: list[tuple[Term, Term | None]] = [(residuals[b](*own[b]), leaves(b + 1, others, grid))]
                if others == alive or len(self.sites[b].orders) == 1:  # The span factors out of the grid.
                    terms.append((span(b), leaves(b + 1, alive, grid)))
                else:
                    terms.append((1.0, leaves(b + 1, alive, (*grid, b))))
                return _sum_of_products([(factor, rest) for factor, rest in terms if rest is not None])

            result = torch.as_tensor(leaves(0, tuple(range(len(takes))), ()))
            # It refers to itself, which would keep every matrix alive until a garbage collection.
            leaves = None  # type: ignore[assignment]
            return result

        return covariance
