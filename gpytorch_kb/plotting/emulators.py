"""Pictures of emulators, designs and validations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from gpytorch_kb.adapters import describe, describe_one
from gpytorch_kb.boundaries import BoundarySamples
from gpytorch_kb.descriptions import Description
from gpytorch_kb.design.space import Space
from gpytorch_kb.diagnostics import Report
from gpytorch_kb.inputs import (
    ArrayLike,
    Column,
    as_columns,
    as_outputs,
    as_values,
    as_wrt,
    column_index,
    column_label,
    require_unambiguous,
)
from gpytorch_kb.model import KnownBoundaryGP
from gpytorch_kb.plotting.axes import label_side, panels_of

Truth = Callable[[Tensor], ArrayLike]
_BOUNDARY = {"color": "crimson", "linewidth": 3, "clip_on": False, "zorder": 3}


def _indices(columns: Iterable[Column] | Column, count: int, found: Description) -> list[int]:
    columns = as_columns(columns, "The plot")
    require_unambiguous(columns, "The plot", found.names)
    indices = [column_index(column, "The plot", found.X.shape[1], found.names) for column in columns]
    if len(set(indices)) != count or len(indices) != count:
        raise ValueError(f"This plot needs {count} different columns, not {columns!r}.")
    return indices


def _anchor(at: Mapping[Column, float] | ArrayLike, found: Description) -> Tensor:
    """The point that the plot passes through: by default the middle of the bounds."""
    if at is not None and not isinstance(at, Mapping):
        return found.points(at, "at")[0]
    point: list[Any] = Space.of(found).from_unit(torch.full_like(found.bounds[0], 0.5)).tolist()
    for column, choice in found.levels.items():
        point[column] = choice.decoded(found.X.new_tensor([point[column]]))[0]
    for key, value in (at or {}).items():
        point[_indices(key, 1, found)[0]] = value if isinstance(value, str) else float(value)
    return found.points([point], "at")[0]


def _across(found: Description, column: int, count: int) -> Tensor:
    """Up to `count` places along a column."""
    if column in found.levels:
        numbers = found.levels[column].within(*found.bounds[:, column].cpu())
        return numbers[:: -(-len(numbers) // count)]
    lower, upper = found.bounds[:, column].tolist()
    return torch.linspace(lower, upper, count, dtype=torch.float64)


def _frame(ax: Axes, found: Description, columns: list[int], through: Tensor | None) -> None:
    """Label the axes, and draw the boundaries that meet the slice through a point, or all of them."""
    for name, column in zip("xy", columns, strict=False):
        label_side(ax, name, column, found.bounds, found.levels, found.names)
    for boundary in found.boundaries:
        if isinstance(boundary, BoundarySamples):
            if len(columns) == 2:
                ax.plot(*boundary.X[:, columns].T.cpu(), ".", color="crimson", markersize=3, zorder=3)
            continue
        place: list[Any] = [boundary.fixed.get(column) for column in columns]
        meets = through is None or all(through[c] == at for c, at in boundary.fixed.items() if c not in columns)
        inside = all(found.bounds[0, c] <= at <= found.bounds[1, c] for c, at in boundary.fixed.items() if c in columns)
        style: dict[str, Any] = {**_BOUNDARY, "linestyle": "--" if boundary.wrt else "-"}
        if not (meets and inside):
            continue
        if len(place) == 2 and None not in place:
            ax.plot(*place, marker="s", **style)
        elif place[0] is not None:
            ax.axvline(place[0], **style)
        elif place[-1] is not None:
            ax.axhline(place[-1], **style)


def _draw_runs(ax: Axes, X: Tensor, columns: list[int], color: str = "black") -> None:
    ax.scatter(
        X[:, columns[0]].cpu(), X[:, columns[1]].cpu(), s=22, c=color, edgecolors="white", linewidths=0.6, zorder=4
    )


def _true(truth: Truth, points: Tensor, model: Any, output: Column | None) -> Tensor:
    values = truth(points.clone())
    if output is not None and (np.ndim(values) == 2 and np.shape(values)[1] > 1 or isinstance(values, dict)):
        values = as_outputs(values, "The truth", len(points), model.num_outputs, model.output_names)
        values = values[:, describe(model).output_index(output)]
    return as_values(values, "The truth", len(points))


def plot_slice(
    model: Any,
    columns: Sequence[Column] = (0, 1),
    at: Mapping[Column, float] | ArrayLike = None,
    truth: Truth | None = None,
    axes: Sequence[Axes] | None = None,
    bounds: ArrayLike = None,
    resolution: int = 60,
    output: Column | None = None,
) -> list[Axes]:
    """The mean, the standard deviation and, given the truth, the standardised error on a 2-D slice.

    Boundaries that meet the slice are red, and every run is drawn where it projects onto it.

    Args:
        model: A `KnownBoundaryGP`, or another single-output GP.
        columns: The two columns that vary, by index or name.
        at: The other columns' values, as a dict or a whole point. Default: the middle of the bounds.
        truth: The simulator, from `m x d` tensors to `m` values.
        axes: Two axes, or three with `truth`.
        bounds: The `2 x d` box. Default: the model's.
        resolution: The grid points along each side.
        output: Which to draw, for a model with several. `truth` may give it or them all.

    Example:
        >>> from gpytorch_kb.test_functions import Toy2D
        >>> problem = Toy2D()
        >>> model = KnownBoundaryGP(None, None, problem.boundaries, bounds=problem.bounds).fit()
        >>> plot_slice(model, truth=problem)[-1].get_title()
        'Standardised error'
    """
    found = describe_one(model, output, bounds)
    varied = _indices(columns, 2, found)
    through = _anchor(at, found)
    sides = [_across(found, column, resolution) for column in varied]
    points = through.repeat(len(sides[0]) * len(sides[1]), 1)
    points[:, varied] = torch.cartesian_prod(*sides).to(points)
    prediction = found.predict(points)
    fields: list[tuple[str, Tensor, dict[str, Any]]] = [
        ("Mean", prediction.mean, {"levels": 16, "cmap": "viridis"}),
        ("Standard deviation", prediction.stddev, {"levels": 16, "cmap": "Blues"}),
    ]
    if truth is not None:
        observed = _true(truth, points, model, output).to(points)
        report = Report(observed, prediction.mean, prediction.variance, 0 * observed, prediction.degrees_of_freedom)
        scale = {"levels": np.arange(-3.25, 3.5, 0.5), "cmap": "PuOr", "extend": "both"}
        fields.append(("Standardised error", report.standardized_errors, scale))
    panels = panels_of(axes, len(fields))
    for ax, (title, values, style) in zip(panels, fields, strict=True):
        grid = values.view(*map(len, sides)).T.cpu()
        if found.levels.on(varied):  # Contours would run between the levels.
            reach = 3.25 if "extend" in style else None
            filled: Any = ax.pcolormesh(*sides, grid, cmap=style["cmap"], vmin=reach and -reach, vmax=reach)
        else:
            filled = ax.contourf(*sides, grid, **style)
        ax.figure.colorbar(filled, ax=ax, ticks=range(-3, 4) if "extend" in style else None)
        ax.set_title(title)
        _draw_runs(ax, found.X, varied)
        _frame(ax, found, varied, through)
    return panels


def plot_band(
    model: Any,
    column: Column = 0,
    wrt: Iterable[Column] = (),
    at: Mapping[Column, float] | ArrayLike = None,
    truth: Truth | None = None,
    ax: Axes | None = None,
    bounds: ArrayLike = None,
    output: Column | None = None,
) -> Axes:
    """The mean and 95% interval of the value, or of the derivative `wrt`, along one column.

    `truth` gives the same quantity. Observations on the line are drawn, and replicates as their mean.
    The rest is as for `plot_slice`.

    Example:
        >>> X = torch.linspace(0, 3, 5, dtype=torch.float64)[:, None]
        >>> plot_band(KnownBoundaryGP(X, X.sin()).fit(), wrt=(0,), truth=torch.cos).get_ylabel()
        'df / dx0'
    """
    found = describe_one(model, output, bounds)
    (varied,) = _indices(column, 1, found)
    through = _anchor(at, found)
    wrt = as_wrt(wrt, found.X.shape[1], found.names)
    ours = isinstance(model, KnownBoundaryGP)
    if wrt and not ours:
        raise TypeError("Plotting a derivative needs a KnownBoundaryGP.")
    line = _across(found, varied, 400)
    points = through.repeat(len(line), 1)
    points[:, varied] = line
    prediction = found.predict(points, wrt) if ours else found.predict(points)
    (ax,) = panels_of(ax, 1)
    lower, upper = prediction.interval(0.95)
    if is_discrete := varied in found.levels:
        ax.vlines(line, lower.cpu(), upper.cpu(), alpha=0.25, linewidth=8, label="95% interval")
    else:
        ax.fill_between(line, lower.cpu(), upper.cpu(), alpha=0.25, linewidth=0, label="95% interval")
    ax.plot(line, prediction.mean.cpu(), "o" if is_discrete else "-", label="Mean")
    if truth is not None:
        ax.plot(
            line, _true(truth, points, model, output).cpu(), "kx" if is_discrete else "k--", linewidth=1, label="Truth"
        )
    if ours and not found.several and wrt in (seen := model.state.data.observations).wrts:
        others = [c for c in range(len(through)) if c != varied]
        seen = seen[(seen.kind == seen.wrts.index(wrt)) & (seen.points[:, others] == through[others]).all(1)]
        ax.scatter(seen.points[:, varied].cpu(), seen.values.cpu(), s=22, c="black", zorder=4)
    _frame(ax, found, [varied], through)
    below = " ".join(f"d{column_label(c, found.names)}" for c in wrt)
    ax.set_ylabel(f"d{len(wrt) if len(wrt) > 1 else ''}f / {below}" if wrt else "f", parse_math=False)
    ax.legend(fontsize="small")
    return ax


def plot_design(model: Any, X: ArrayLike, columns: Sequence[Column] = (0, 1), ax: Axes | None = None) -> Axes:
    """A proposed `n x d` design in blue, with the model's runs in black and its boundaries in red, in two columns.

    Example:
        >>> plot_design(KnownBoundaryGP(None, None, bounds=[[0, 0], [1, 1]]), torch.rand(5, 2)).get_xlabel()
        'x0'
    """
    found = describe(model)
    shown = _indices(columns, 2, found)
    (ax,) = panels_of(ax, 1)
    _draw_runs(ax, found.X, shown)
    _draw_runs(ax, found.points(X, "X"), shown, "tab:blue")
    _frame(ax, found, shown, None)
    return ax


def plot_validation(report: Report, axes: Sequence[Axes] | None = None) -> list[Axes]:
    """Three panels: predictions against outputs, standardised errors, and pivoted errors or else a normal Q-Q plot.

    Example:
        >>> from gpytorch_kb.diagnostics import leave_one_out
        >>> X = torch.linspace(0, 3, 8, dtype=torch.float64)[:, None]
        >>> len(plot_validation(leave_one_out(KnownBoundaryGP(X, X.sin()).fit())))
        3
    """
    report = getattr(report, "pooled", report)
    agreement, errors, joint = panels = panels_of(axes, 3)
    observed = report.observed.cpu()
    mean = report.mean.cpu()
    z = report.standardized_errors.cpu()
    agreement.errorbar(observed, mean, 2 * (report.variance + report.noise).sqrt().cpu(), fmt=".", elinewidth=0.6)
    agreement.axline((mean.mean().item(),) * 2, slope=1, color="grey", linewidth=0.8)
    agreement.set(xlabel="Simulator", ylabel="Prediction, with 2 standard deviations")
    errors.plot(mean, z, ".")
    errors.set(xlabel="Prediction", ylabel="Standardised error")
    if report.pivoted_errors is None:
        joint.plot(torch.special.ndtri((torch.arange(len(z)) + 0.5) / len(z)), z.sort().values, ".")
        joint.axline((0, 0), slope=1, color="grey", linewidth=0.8)
        joint.set(xlabel="Normal quantile", ylabel="Standardised error")
    else:
        joint.plot(report.pivoted_errors.cpu(), ".")
        joint.set(xlabel="Pivoting order", ylabel="Pivoted Cholesky error")
    for ax in (errors,) if report.pivoted_errors is None else (errors, joint):
        ax.axhspan(-2, 2, color="grey", alpha=0.15, linewidth=0)
    return panels


def plot_curve(
    model: Any, X: ArrayLike, along: ArrayLike = None, truth: Truth | None = None, ax: Axes | None = None
) -> Axes:
    """All `k` outputs as a curve with its 95% band, at each of a few inputs. `along` gives their `k` places.

    Example:
        >>> X = torch.linspace(1, 2, 6, dtype=torch.float64)[:, None]
        >>> len(plot_curve(KnownBoundaryGP(X, (X * torch.linspace(0, 3, 20)).sin()).fit(), [[1.1], [1.9]]).lines)
        2
    """
    (ax,) = panels_of(ax, 1)
    X = describe(model).points(X, "X")
    prediction = model.predict(X)
    places = (
        torch.arange(model.num_outputs)
        if along is None
        else as_values(along, "along", model.num_outputs, unit="outputs")
    )
    curves = zip(*(part.view(len(X), -1).cpu() for part in (prediction.mean, *prediction.interval())), strict=True)
    for point, (mean, lower, upper) in zip(X.tolist(), curves, strict=True):
        where = ", ".join(describe(model).levels.label(column, float(f"{x:.3g}")) for column, x in enumerate(point))
        (line,) = ax.plot(places, mean, label=f"Mean at ({where})".replace("$", r"\$"))
        band = ax.fill_between(places, lower, upper, color=line.get_color(), alpha=0.25, linewidth=0)
    band.set_label("95% interval")
    if not (truth is None or callable(truth)):
        raise TypeError("truth must be the simulator, as a function of the inputs. Plot values on the returned axes.")
    if truth is not None:
        true = as_outputs(truth(X), "The truth", len(X), model.num_outputs, model.output_names)
        ax.plot(places, true.T.cpu(), "k--", linewidth=1)[0].set_label("Truth")
    ax.set_xlabel("Output" if along is None else str(getattr(along, "name", None) or "Place"), parse_math=False)
    ax.set_ylabel("f")
    ax.legend(fontsize="small")
    return ax
