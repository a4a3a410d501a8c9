"""What free samples of the boundaries say about the kernel along them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from scipy.stats import qmc
from torch import Tensor

from gpytorch_kb.boundaries import KnownBoundary
from gpytorch_kb.boundaries.projected import known_on
from gpytorch_kb.kernels.rows import Segment
from gpytorch_kb.levels import NO_LEVELS, Levels
from gpytorch_kb.processes.gaussian import density_terms
from gpytorch_kb.processes.prior import Prior

WEIGHT = 0.35
"""Below 1, because the simulator off a boundary only resembles the simulator on it."""
SAMPLES_PER_INPUT = 4
MOST_SAMPLES = 100
MOST_BOUNDARIES = 6


def _ignored_by_linear(boundary: KnownBoundary, points: Tensor, box: Tensor, limits: Tensor) -> Tensor:
    """The columns that a boundary ignores, if it is linear in each. Such a trivial case says nothing about them.

    An initial condition is one. Its samples would otherwise call for endless lengthscales.
    """
    moved = torch.eye(box.shape[1], dtype=torch.bool, device=box.device)[:, None, None]
    steps = box[0] + box.new_tensor([0.1, 0.45, 0.8])[:, None, None] * (box[1] - box[0])
    values = known_on(boundary, boundary.project(torch.where(moved, steps, points[:2])), (), limits)
    low, middle, high = values.unbind(1)
    tolerance = 1e-9 * values.std() + 1e-14 * values.abs().max()
    return ((high - low).abs().amax(1) <= tolerance) & ((high - 2 * middle + low).abs().max() <= tolerance)


class EvidenceSamples:
    """A fixed Latin hypercube in the `2 x d` box, projected onto each boundary, with the values there."""

    def __init__(
        self, boundaries: Sequence[KnownBoundary], box: Tensor, limits: Tensor, choices: Levels = NO_LEVELS
    ) -> None:
        dim = box.shape[1]
        count = min(SAMPLES_PER_INPUT * dim, MOST_SAMPLES)
        unit = torch.from_numpy(qmc.LatinHypercube(dim, rng=0).random(count)).to(box)
        self.probes = choices.from_unit(unit, box[0] + unit * (box[1] - box[0]), box)
        points = [boundary.project(self.probes) for boundary in boundaries]
        values = [known_on(boundary, at, (), limits) for boundary, at in zip(boundaries, points, strict=True)]
        levels = [known for boundary, known in zip(boundaries, values, strict=True) if not boundary.wrt]
        self.levels = torch.cat([box.new_empty(0), *levels])
        """Every sampled value of the simulator itself."""
        for b, boundary in enumerate(boundaries):
            if (ignored := _ignored_by_linear(boundary, points[b], box, limits)).any():
                points[b] = torch.where(ignored, points[b][0], points[b])  # The values stay as they are.
        varying = [b for b, known in enumerate(values) if known.std() > 1e-11 * known.abs().max()][:MOST_BOUNDARIES]
        self.informative = bool(varying)
        if varying:
            self.points = torch.stack([points[b] for b in varying])
            standardized = torch.stack([(values[b] - values[b].mean()) / values[b].std() for b in varying])
            self._variances = torch.stack([values[b].var() * (not boundaries[b].wrt) for b in varying])
            self._columns = torch.stack([standardized, torch.ones_like(standardized)], -1)

    def _terms(self, prior: Prior, batch_dims: int) -> tuple[Tensor, Tensor, Tensor]:
        """The boundaries lead the batch dimensions, of which the prior has `batch_dims`."""
        index = (slice(None), *[None] * batch_dims)
        base = replace(prior, boundaries=None, errors=())
        rows = base.locate([Segment(self.points[index])])
        covariance = base.joined(rows, rows, None)
        return density_terms([covariance], 1e-10 * covariance.diagonal(dim1=-2, dim2=-1), self._columns[index])

    def log_likelihood(self, prior: Prior, batch_dims: int = 0) -> Tensor | float:
        """The weighted log-likelihood of the samples, each boundary with a mean and a variance of its own."""
        if not self.informative:
            return 0.0
        squares, determinant, count = self._terms(prior, batch_dims)
        return -0.5 * WEIGHT * (count * squares.log() + determinant).sum(0)

    def variance(self, prior: Prior) -> float:
        """The largest prior variance that a boundary's values call for."""
        if not self.informative:
            return 0.0
        squares, _, count = self._terms(prior, 0)
        return (self._variances * squares / count).max().item()
