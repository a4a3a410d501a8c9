"""Noisy runs at one point. They enter only through their count, mean and scatter, so they cost no more than one."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


def first_alike(table: Tensor) -> Tensor:
    """For each of `n x d` rows, the place of the first that equals it."""
    entries = np.ascontiguousarray(table.cpu().numpy() + 0.0)  # Adding zero turns -0 into 0.
    as_bytes = entries.view(f"V{entries.itemsize * entries.shape[1]}")[:, 0]
    _, first, group = np.unique(as_bytes, return_index=True, return_inverse=True)
    return torch.from_numpy(first[group]).to(table.device)


class Pooled(NamedTuple):
    """Each has an entry for every run. The first at each point holds the result, and the others are to be dropped."""

    is_first: Tensor
    values: Tensor
    variance: Tensor
    """That of the mean where it was stated, and NaN where it is to be inferred."""
    repeats: Tensor
    """How many further runs of unknown variance the mean holds."""
    scatter: Tensor
    """Their sum of squares about it."""


def pooled(points: Tensor, values: Tensor, variance: Tensor) -> Pooled:
    """From `... x n` values and `n` variances. Stated and unknown variances are pooled apart, and exact runs not."""
    places = torch.arange(len(points), device=points.device)
    is_unknown = variance.isnan()
    is_noisy = (variance != 0) & ~values.isnan().reshape(-1, max(len(points), 1)).any(0)[: len(points)]
    first = places.clone()
    first[is_noisy] = places[is_noisy][first_alike(torch.column_stack([points, is_unknown])[is_noisy])]
    if (is_first := first == places).all():
        return Pooled(is_first, values, variance, torch.zeros_like(variance), values.new_zeros(()).expand_as(values))

    def summed(terms: Tensor) -> Tensor:
        return torch.zeros_like(terms).index_add_(-1, first, terms)

    weights = variance.reciprocal().where(is_noisy & ~is_unknown, 1.0)
    totals = summed(weights)[first]
    means = values[..., first] + summed(weights * (values - values[..., first]))[..., first] / totals
    scatter = summed((values - means).square().where(is_unknown & is_noisy, 0.0))
    variance = totals.reciprocal().where(is_noisy & ~is_unknown, variance)
    return Pooled(is_first, means, variance, (totals - 1) * is_unknown, scatter)
