"""Gradients in more inputs than there are runs.

Let the kernel be radial in the columns of the slopes, and let Q span the differences between the runs there, in
lengthscales. Slopes at right angles to Q are independent of every other row, and all share one `n x n` covariance.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpytorch_kb.inputs import across
from gpytorch_kb.kernels.rows import Rows, join, take
from gpytorch_kb.processes.gaussian import FIT_NUGGET, factorize, whiten
from gpytorch_kb.processes.prior import Prior


@dataclass(frozen=True)
class Reduction:
    rows: Rows
    """Those that are left. The last segment has slopes along Q only."""
    lengths: Tensor
    """`... x c x 1`."""
    Q: Tensor
    """`... x c x r`, orthonormal."""
    root: Tensor
    """Of the covariance that the other slopes share."""

    @property
    def first(self) -> int:
        """The number of rows before the slopes."""
        return sum(segment.size for segment in self.rows[:-1])

    def split(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """From `... x m x N` values of the whole rows: those of the rows left, and the others, whitened."""
        Q = self.Q[..., None, :, :]
        count = self.root.shape[-1]
        slopes = values[..., self.first :].unflatten(-1, (-1, count)) * self.lengths[..., None, :, :]
        inside = torch.einsum("...cr,...cn->...rn", Q, slopes)
        outside = whiten(self.root, (slopes - torch.einsum("...cr,...rn->...cn", Q, inside)).flatten(-3, -2))
        return join([values[..., : self.first], inside.flatten(-2)], -1), outside.reshape(slopes.shape).flatten(-2)

    def noise(self, noise: Tensor) -> Tensor:
        """The slopes are exact."""
        return torch.nn.functional.pad(noise[..., : self.first], (0, self.Q.shape[-1] * self.root.shape[-1]))

    def other_terms(self) -> tuple[Tensor, int]:
        """What the other slopes, and the change of units, add to a log-determinant and to the count of rows."""
        count = self.root.shape[-1]
        others = self.Q.shape[-2] - self.Q.shape[-1]
        determinant = others * self.root.diagonal(dim1=-2, dim2=-1).log().sum(-1) - count * self.lengths.log().sum(
            (-2, -1)
        )
        return 2 * determinant, others * count


def reduction(prior: Prior, rows: Rows, span: Tensor | None, scale: Tensor | None) -> Reduction | None:
    """For located rows whose differences have the `c x r` basis `span`, if the prior allows it."""
    if span is None or prior.warp or prior.errors or prior.trend.degree > 0:
        return None
    columns = across(rows[-1].wrt)
    factors = prior.kernel.factors_across(columns)
    if len(factors) != 1 or not (factor := factors[0]).is_radial:
        return None
    lengths = take(factor.lengthscale, columns).mT
    spanned = span / lengths
    if factor.ridge is not None:
        ridge = factor.ridge[..., [*map(factor.columns.index, columns)]].mT * lengths
        generic = torch.arange(ridge.shape[-2] * ridge.shape[-1]).to(ridge).view(ridge.shape[-2:]).square().sin()
        # Ridges go first, or their far larger slopes would swamp the others. One of zero has no direction.
        spanned = join([ridge + 1e-12 * generic, spanned], -1)
    Q = torch.linalg.qr(spanned).Q
    shared = prior.kernel.curvature(rows[-1], scale).diagonal[..., 0] * lengths[..., :1, :].square()
    sizes = shared.diagonal(dim1=-2, dim2=-1)
    root = factorize(shared, sizes, 1e-30 * sizes.amax(-1, keepdim=True), FIT_NUGGET)[0]
    return Reduction([*rows[:-1], rows[-1]._replace(along=lengths * Q)], lengths, Q, root)
