"""The Cholesky factor, the flat-prior trend, and the Gaussian log-density with its gradient in closed form."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

FIT_NUGGET = 1e-12
"""Relative to each row's variance. Any smaller, and round-off makes the likelihood too rough to optimise."""
LEAST_NUGGET = 1e-13


def factorize(covariance: Tensor, variance: Tensor, noise: Tensor, nugget: float) -> tuple[Tensor, float]:
    """The Cholesky factor of the lower triangle plus noise, with the least nugget from `nugget` up that is sound."""
    diagonal = covariance.diagonal(dim1=-2, dim2=-1)
    while nugget < 1:
        added = nugget * variance + noise
        root, failed = torch.linalg.cholesky_ex(covariance.diagonal_scatter(diagonal + added, dim1=-2, dim2=-1))
        # In exact arithmetic no squared pivot is below what was added. Far below it, round-off has taken over.
        if not failed.any() and (root.diagonal(dim1=-2, dim2=-1).square() >= 0.3 * added).all():
            return root, nugget
        nugget *= 10
    raise FloatingPointError("The covariance is not finite. Check that the lengthscales and variances are reasonable.")


def whiten(root: Tensor, cross: Tensor) -> Tensor:
    """`cross @ root^-T`. An unbatched factor is never expanded over the batch."""
    if root.ndim == 2:
        flat = cross.flatten(0, -2) if cross.ndim > 1 else cross[None]
        return torch.linalg.solve_triangular(root, flat.mT, upper=False).mT.reshape(cross.shape)
    return torch.linalg.solve_triangular(root, cross.mT, upper=False).mT


def trend_covariance(precision: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The pseudo-inverse of the coefficients' precision, and without gradients its log-determinant and rank.

    Directions that the rows cannot identify get no variance, and so stay at their default.
    """
    diagonal = precision.diagonal(dim1=-2, dim2=-1).detach()
    seen = diagonal > 0
    scale = diagonal.where(seen, 1.0)
    if precision.shape[-1] <= 1:
        return seen[..., None] / precision.where(seen[..., None], 1.0), scale.log().sum(-1), seen.sum(-1)
    outer = (scale[..., :, None] * scale[..., None, :]).sqrt()
    eigenvalues = torch.linalg.eigvalsh(precision.detach() / outer)
    kept = eigenvalues > 1e-12
    inverse = torch.linalg.pinv(precision / outer, atol=1e-12, rtol=0.0, hermitian=True) / outer
    return inverse, eigenvalues.where(kept, 1.0).log().sum(-1) + scale.log().sum(-1), kept.sum(-1)


def projected_precision(root: Tensor, whitened_basis: Tensor, covariance: Tensor) -> Tensor:
    """The inverse covariance once the trend is integrated out."""
    solved = torch.linalg.solve_triangular(root.mT, whitened_basis, upper=True)
    return torch.cholesky_inverse(root).sub_(solved @ covariance @ solved.mT)


def density_terms(
    tiles: Sequence[Tensor], noise: Tensor, columns: Tensor, round_off: Tensor | float = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    """The parts of a Gaussian log-density whose trend has a flat prior.

    At variance s, -2 log p = count log(2 pi s) + log_determinant + squares / s.

    Args:
        tiles: The lower triangle of the unit-variance covariance, row by row.
        noise: `... x N` variances to add.
        columns: `... x N x (1 + q)`: the observations less their mean, then the trend's basis.
        round_off: Added to the variances before the nugget is taken from them.

    Returns:
        `squares`, `log_determinant`, and `count`, the rows less the coefficients they identify.
    """
    return _DensityTerms.apply(noise, columns, round_off, *tiles)


def _places(tiles: Sequence[Tensor]) -> list[tuple[slice, slice]]:
    count = int((2 * len(tiles)) ** 0.5)
    edges = [0, *itertools.accumulate(tile.shape[-1] for tile in tiles[-count:])]
    spans = [slice(*pair) for pair in itertools.pairwise(edges)]
    return [(spans[i], spans[j]) for i in range(count) for j in range(i + 1)]


def assemble(tiles: Sequence[Tensor]) -> Tensor:
    """The matrix whose lower triangle the tiles give, row by row."""
    if len(tiles) == 1:
        return tiles[0]
    places = _places(tiles)
    matrix = tiles[0].new_zeros(*tiles[0].shape[:-2], *[places[-1][0].stop] * 2)
    for (rows, across), tile in zip(places, tiles, strict=True):
        matrix[..., rows, across] = tile
    return matrix


class _DensityTerms(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, noise: Tensor, columns: Tensor, round_off: Any, *tiles: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.places, size = _places(tiles), columns.shape[-2]
        covariance = assemble(tiles)
        root, ctx.nugget = factorize(
            covariance, covariance.diagonal(dim1=-2, dim2=-1).abs() + round_off, noise, FIT_NUGGET
        )
        whitened = torch.linalg.solve_triangular(root, columns, upper=False)
        observed, basis = whitened[..., :1], whitened[..., 1:]
        uncertainty, trend_determinant, rank = trend_covariance(basis.mT @ basis)
        coefficients = uncertainty @ (basis.mT @ observed)
        residual = observed - basis @ coefficients
        ctx.parts = root, residual, basis, uncertainty, coefficients
        determinant = 2 * root.diagonal(dim1=-2, dim2=-1).log().sum(-1) + trend_determinant
        return residual.square().sum((-2, -1)), determinant, size - rank

    @staticmethod
    def backward(ctx: Any, to_squares: Tensor, to_determinant: Tensor, _: Any) -> tuple[Any, ...]:  # type: ignore[override]
        root, residual, basis, uncertainty, coefficients = ctx.parts
        to_squares, to_determinant = to_squares[..., None, None], to_determinant[..., None, None]
        solved = torch.linalg.solve_triangular(root.mT, torch.cat([residual, basis], -1), upper=True)
        weights, solved_basis = solved[..., :1], solved[..., 1:]
        scaled = torch.cat([to_squares * weights, to_determinant * solved_basis @ uncertainty], -1)
        # The inverse is symmetric, and its transpose has the same memory order as the tiles.
        to_covariance = torch.cholesky_inverse(root).mT
        if root.ndim == 2:
            to_covariance.addmm_(scaled, solved.mT, beta=to_determinant.item(), alpha=-1)
        else:
            to_covariance.mul_(to_determinant).sub_(scaled @ solved.mT)
        diagonal = to_covariance.diagonal(dim1=-2, dim2=-1)
        to_noise = diagonal.clone()
        diagonal.mul_(1 + ctx.nugget)
        to_columns = 2 * torch.cat([scaled[..., :1], scaled[..., 1:] - scaled[..., :1] * coefficients.mT], -1)
        to_tiles = [to_covariance[..., r, c] if r == c else 2 * to_covariance[..., r, c] for r, c in ctx.places]
        return to_noise, to_columns, None, *to_tiles
