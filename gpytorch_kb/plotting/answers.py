"""Pictures of posteriors, history matches and Sobol indices."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import pyplot
from matplotlib.axes import Axes
from scipy.stats import binned_statistic_2d

from gpytorch_kb.analysis import HistoryMatch, Posterior, SobolIndices
from gpytorch_kb.inputs import (
    Column,
    Names,
    as_columns,
    column_index,
    column_label,
    require_unambiguous,
)
from gpytorch_kb.plotting.axes import bin_edges, label_side, panels_of


def _shown(columns: Sequence[Column] | None, dim: int, names: Names) -> list[int]:
    return [column_index(c, "The plot", dim, names) for c in as_columns(columns or range(min(dim, 6)), "The plot")]


def _grid(count: int, margin: float = 0.0) -> tuple[Any, np.ndarray]:
    size = 1.5 + 1.7 * count
    return pyplot.subplots(count, count, figsize=(size + margin, size), layout="constrained", squeeze=False)


def plot_posterior(posterior: Posterior, columns: Sequence[Column] | None = None, bins: int = 32) -> np.ndarray:
    """A grid of axes, by default over the first six parameters: each one's distribution, and below it each pair's.

    Example:
        >>> from gpytorch_kb import KnownBoundaryGP
        >>> from gpytorch_kb.analysis import Calibration
        >>> X = torch.rand(15, 2, dtype=torch.float64)
        >>> model = KnownBoundaryGP(X, X.sum(1), kernel="rbf").fit()
        >>> plot_posterior(Calibration(1.0, 0.01).posterior(model)).shape
        (2, 2)
    """
    samples = posterior.samples.cpu()
    levels = posterior.levels
    names = posterior.names
    shown = _shown(columns, len(names), names)
    least, most = samples.aminmax(dim=0)
    room = 0.5 * (least == most) * least.abs().where(least != 0, 1.0)
    bounds = torch.stack([least - room, most + room])
    axes = _grid(len(shown))[1]
    for (i, y), (j, x) in itertools.product(enumerate(shown), repeat=2):
        ax = axes[i, j]
        edges = [bin_edges(bounds, levels, column, bins) for column in (x, y)]
        if i > j:
            ax.hist2d(samples[:, x].numpy(), samples[:, y].numpy(), edges, cmap="Blues", cmin=1, vmin=-2)
            label_side(ax, "y", y, bounds, levels, names)
        elif i == j:
            ax.hist(samples[:, x].numpy(), edges[0])
            ax.set(yticks=[])
        label_side(ax, "x", x, bounds, levels, names)
        ax.set_visible(i >= j)
        ax.label_outer()
    return axes


def plot_match(match: HistoryMatch, columns: Sequence[Column] | None = None, bins: int = 16) -> np.ndarray:
    """A grid of axes over pairs of inputs, by default the first six.

    Below the diagonal is the least implausibility over the other inputs, as far as a sample finds it. Above it is the
    optical depth: the share of the other inputs that is left. On it is each input's distribution.

    Example:
        >>> from gpytorch_kb import KnownBoundaryGP
        >>> X = torch.rand(15, 2, dtype=torch.float64)
        >>> plot_match(HistoryMatch(1.0, 0.01).add_wave(KnownBoundaryGP(X, X.sum(1)).fit())).shape
        (2, 2)
    """
    kept = match.sample(4096)
    dim = match.bounds.shape[1]
    names = match.input_names
    shown = _shown(columns, dim, names)
    tried = torch.cat([match.space.filling(16_384, seed=0), kept])
    values = match.implausibility(tried).cpu()
    points = tried.T.cpu().numpy()
    left = kept.T.cpu().numpy()
    levels = match.space.levels
    scale = match.volume() / left.shape[1] if left.size else 0
    figure, axes = _grid(len(shown), margin=1.5)
    images: dict[str, Any] = {}
    for (i, y), (j, x) in itertools.product(enumerate(shown), repeat=2):
        ax = axes[i, j]
        edges = [bin_edges(match.bounds, levels, column, bins) for column in (x, y)]
        if i > j:
            least = binned_statistic_2d(points[x], points[y], values, "min", edges).statistic
            images["Least implausibility"] = ax.pcolormesh(
                *edges, least.T, cmap="RdYlGn_r", vmin=0, vmax=2 * match.cutoff
            )
        elif i < j:
            counts = np.histogram2d(left[x], left[y], edges)[0]
            depth = np.ma.masked_equal(counts, 0) * counts.size * scale
            top = np.clip(12 * scale * len(kept), 1e-300, 1)
            images["Optical depth"] = ax.pcolormesh(*edges, depth.T, cmap="viridis", vmin=0, vmax=top)
        label_side(ax, "x", x, match.bounds, levels, names)
        label_side(ax, "y", y, match.bounds, levels, names)
        if i == j:
            ax.hist(left[x], edges[0], color="grey")
            ax.set(yticks=[])
            ax.autoscale(axis="y")
        ax.label_outer()
    for (label, image), side in zip(images.items(), np.array_split(axes, 2), strict=False):
        figure.colorbar(image, ax=side, label=label, extend="max")
    return axes


def plot_indices(indices: SobolIndices, output: Column = 0, ax: Axes | None = None) -> Axes:
    """Bars for each input's first-order and total index, with their 95% intervals.

    Example:
        >>> from gpytorch_kb.analysis import sobol_indices
        >>> from gpytorch_kb import KnownBoundaryGP
        >>> X = torch.rand(15, 2, dtype=torch.float64)
        >>> len(plot_indices(sobol_indices(KnownBoundaryGP(X, X.sum(1)).fit(), n=64)).patches)
        4
    """
    (ax,) = panels_of(ax, 1)
    dim = indices.first.mean.shape[-1]
    require_unambiguous([output], "output", indices.output_names)
    row = column_index(output, "output", indices.first.mean.numel() // dim, indices.output_names, "outputs")
    for shift, label, own in ((-0.2, "First order", indices.first), (0.2, "Total", indices.total)):
        mean, lower, upper = (part.view(-1, dim)[row].cpu() for part in (own.mean, *own.interval()))
        ax.bar(
            np.arange(dim) + shift,
            mean.numpy(),
            0.4,
            yerr=torch.stack([mean - lower, upper - mean]).relu(),
            label=label,
        )
    ax.set_xticks(range(dim), [column_label(c, indices.input_names) for c in range(dim)], parse_math=False)
    ax.set_ylabel("Share of the variance")
    ax.legend(fontsize="small")
    return ax
