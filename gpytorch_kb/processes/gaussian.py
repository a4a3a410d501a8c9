"""The Cholesky factor, the trend's estimate, and the Gaussian log-density with its gradient in closed form."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpytorch_kb.kernels.rows import square

FIT_NUGGET = 1e-12
"""Relative to each row's variance. Any smaller, and round-off makes the likelihood too rough to optimise."""
LEAST_NUGGET = 1e-13
LEAST_EIGENVALUE = 1e-12
"""Of the trend's scaled precision, for a direction to count as identified."""


def factorize(covariance: Tensor, variance: Tensor, noise: Tensor, least: Tensor | float) -> tuple[Tensor, Tensor]:
    """The Cholesky factor of the lower triangle plus noise, and the `... x 1` nuggets from `least` up that it took."""
    diagonal = covariance.diagonal(dim1=-2, dim2=-1)
    nugget = least if isinstance(least, Tensor) else variance.new_tensor([least])
    for _ in range(math.ceil(-math.log10(LEAST_NUGGET))):
        added = torch.addcmul(noise, nugget, variance)
        root, failed = torch.linalg.cholesky_ex(covariance.diagonal_scatter(diagonal + added, dim1=-2, dim2=-1))
        # In exact arithmetic no squared pivot is below what was added. Far below it, round-off has taken over.
        sound = square(root.detach().diagonal(dim1=-2, dim2=-1)) >= 0.3 * added
        if sound.all() and not failed.any():
            return root, nugget
        nugget = nugget.where((sound.all(-1) & (failed == 0))[..., None], 10 * nugget)
    raise FloatingPointError("The covariance is not finite. Check that the lengthscales and variances are reasonable.")


def _solve_rows(triangle: Tensor, rows: Tensor, upper: bool) -> Tensor:
    """For each of `... x m x N` rows. Any batch dimensions that the triangle lacks count as more rows."""
    if (further := rows.ndim - triangle.ndim) <= 0:
        return torch.linalg.solve_triangular(triangle, rows.mT, upper=upper).mT
    folded = rows.flatten(0, further - 1).movedim(0, -3)
    solved = _solve_rows(triangle, folded.flatten(-3, -2), upper)
    return solved.unflatten(-2, folded.shape[-3:-1]).movedim(-3, 0).unflatten(0, rows.shape[:further])


def whiten(root: Tensor, rows: Tensor) -> Tensor:
    """`rows @ root^-T`."""
    return _solve_rows(root, rows, upper=False)


def unwhiten(root: Tensor, rows: Tensor) -> Tensor:
    """`rows @ root^-1`, which is the transpose of `whiten`."""
    return _solve_rows(root.mT, rows, upper=True)


def times(matrix: Tensor, vector: Tensor) -> Tensor:
    if vector.ndim == 1:
        return matrix @ vector
    if matrix.shape[:-2] == vector.shape[:-1]:
        return (vector.unsqueeze(-2) @ matrix.mT).squeeze(-2)  # This way round is several times quicker.
    return torch.einsum("...mn,...n->...m", matrix, vector)


class TrendEstimate(NamedTuple):
    """The generalised least squares estimate of `q` coefficients. The last two fields carry no gradient."""

    coefficients: Tensor
    """Zero if there were no values."""
    covariance: Tensor
    log_precision: Tensor
    rank: Tensor


def estimate_trend(basis: Tensor, residual: Tensor | None, prior_precision: Tensor | None = None) -> TrendEstimate:
    """From the whitened `... x N x q` basis and `... x N` residual.

    Directions that the rows cannot identify get no variance, and so stay at their default.
    """
    precision = basis.mT @ basis
    if prior_precision is not None:
        precision = precision + prior_precision[..., None, None] * torch.eye(basis.shape[-1]).to(basis)
    diagonal = precision.detach().diagonal(dim1=-2, dim2=-1)
    kept = diagonal > 0
    scale = diagonal.where(kept, 1.0)
    log_precision = scale.log().sum(-1)
    if precision.shape[-1] <= 1:
        nonzero = kept[..., None]
        covariance = nonzero / precision.where(nonzero, 1.0)
    else:
        outer = (scale[..., :, None] * scale[..., None, :]).sqrt()
        eigenvalues, vectors = torch.linalg.eigh(precision.detach() / outer)
        kept = eigenvalues > LEAST_EIGENVALUE
        if precision.requires_grad:  # Eigenvectors have no gradient where eigenvalues repeat.
            covariance = torch.linalg.pinv(precision / outer, atol=LEAST_EIGENVALUE, rtol=0.0, hermitian=True) / outer
        else:
            covariance = (vectors / eigenvalues.where(kept, torch.inf)[..., None, :]) @ vectors.mT / outer
        log_precision = log_precision + eigenvalues.where(kept, 1.0).log().sum(-1)
    coefficients = torch.zeros_like(diagonal) if residual is None else times(covariance, times(basis.mT, residual))
    return TrendEstimate(coefficients, covariance, log_precision, kept.sum(-1))


def density_terms(
    tiles: Sequence[Tensor], noise: Tensor, columns: Tensor, round_off: Tensor | float = 0.0, flat: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """The parts of a Gaussian log-density, with the trend's coefficients integrated out.

    At variance s, -2 log p = count log(2 pi s) + log_determinant + squares / s.

    Args:
        tiles: The lower triangle of the unit-variance covariance, row by row.
        noise: `... x N` variances to add.
        columns: `... x N x (1 + q)`: the observations less their mean, then the trend's basis.
        round_off: Added to the variances before the nugget is taken from them.
        flat: Whether the coefficients' prior is flat. Otherwise each has variance s.

    Returns:
        `squares`, `log_determinant`, and `count`: the rows, less the coefficients that a flat prior leaves to them.
    """
    return _DensityTerms.apply(noise, columns, round_off, flat, *tiles)


def places(tiles: Sequence[Tensor]) -> list[tuple[slice, slice]]:
    """Where each tile of a lower triangle lies in the matrix."""
    count = int((2 * len(tiles)) ** 0.5)
    edges = [0, *itertools.accumulate(tile.shape[-1] for tile in tiles[-count:])]
    spans = [slice(*pair) for pair in itertools.pairwise(edges)]
    return [(spans[i], spans[j]) for i in range(count) for j in range(i + 1)]


def _assemble(tiles: Sequence[Tensor], places: list[tuple[slice, slice]]) -> Tensor:
    matrix = tiles[0].new_zeros(*tiles[0].shape[:-2], *[places[-1][0].stop] * 2)
    for (rows, across), tile in zip(places, tiles, strict=True):
        matrix[..., rows, across] = tile
    return matrix


class _DensityTerms(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, noise: Tensor, columns: Tensor, round_off: Any, flat: bool, *tiles: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.places = places(tiles)
        covariance = tiles[0] if len(tiles) == 1 else _assemble(tiles, ctx.places)
        sizes = covariance.diagonal(dim1=-2, dim2=-1).abs() + round_off
        root, ctx.nugget = factorize(covariance, sizes, noise, FIT_NUGGET)
        whitened = torch.linalg.solve_triangular(root, columns, upper=False)
        observed = whitened[..., 0]
        basis = whitened[..., 1:]
        trend = estimate_trend(basis, observed, None if flat else observed.new_ones(()))
        residual = observed - times(basis, trend.coefficients)
        ctx.parts = root, residual[..., None], basis, trend.covariance, trend.coefficients[..., None]
        squares = residual.square().sum(-1) + (not flat) * trend.coefficients.square().sum(-1)
        determinant = 2 * root.diagonal(dim1=-2, dim2=-1).log().sum(-1) + trend.log_precision
        return squares, determinant, columns.shape[-2] - flat * trend.rank

    @staticmethod
    def backward(ctx: Any, to_squares: Tensor, to_determinant: Tensor, _: Any) -> tuple[Any, ...]:  # type: ignore[override]
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "The marginal likelihood has only a first derivative, so create_graph=True is not supported. For a "
                "Hessian, difference the gradient, or put model.mean_module and model.covar_module in an ExactGP."
            )
        root, residual, basis, uncertainty, coefficients = ctx.parts
        to_squares = to_squares[..., None, None]
        to_determinant = to_determinant[..., None, None]
        solved = torch.linalg.solve_triangular(root.mT, torch.cat([residual, basis], -1), upper=True)
        weights = solved[..., :1]
        solved_basis = solved[..., 1:]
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
        return to_noise, to_columns, None, None, *to_tiles
