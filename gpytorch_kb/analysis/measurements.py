"""What was observed, and how a model's predictions line up with it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpytorch_kb.adapters import Outputs
from gpytorch_kb.descriptions import Description
from gpytorch_kb.inputs import (
    ArrayLike,
    Names,
    as_columns,
    as_tensor,
    column_index,
    column_label,
    column_names,
    in_column_order,
    labelled,
    require_same_index,
    require_unambiguous,
)

MOST_CORRELATED = 500
ENTRIES = 2_000_000
"""Predictions at a time."""
CORRELATED_POINTS, LEAST_EIGENVALUE = 16, 1e-3
"""The errors' correlation over the controls is a mean over this many sets of parameters, less its small parts."""


class Controls:
    """The inputs at which each of `m` observations was made, by name or index. A number holds for them all."""

    def __init__(self, at: Any) -> None:
        if at is not None and not (isinstance(at, Mapping) or hasattr(at, "keys") or column_names(at)):
            raise TypeError('at must say which inputs it gives. Use a data frame, or a dict such as {"dose": doses}.')
        if isinstance(at, list | tuple):
            at = {name: [labelled(row)[name] for row in at] for name in column_names(at) or ()}
        elif hasattr(at, "iloc") and at.ndim == 1 and isinstance(at.name, str):
            at = {at.name: at}
        given = at if isinstance(at, Mapping) else labelled(at)
        columns = {key: np.array(own.tolist() if hasattr(own, "tolist") else own, object) for key, own in given.items()}
        if len(counts := {own.size for own in columns.values()} - {1}) > 1 or 0 in counts:
            raise ValueError(f"at has columns of {sorted(counts)} entries. Give each one, or one for each observation.")
        self.count = max(counts, default=1)
        self.columns = {key: np.resize(own, self.count).tolist() for key, own in columns.items()}

    def among(self, names: Names) -> Controls:
        """Without any named columns that are not inputs."""
        return Controls(
            {key: own for key, own in self.columns.items() if not (names and isinstance(key, str) and key not in names)}
        )

    def rows(self, found: Description) -> tuple[Tensor, list[int]]:
        """`m x d` points, of which only the columns that are given mean anything, and those columns."""
        keys = as_columns(self.columns, "at")
        require_unambiguous(keys, "at", found.names)
        columns = [column_index(key, "at", found.X.shape[1], found.names) for key in keys]
        table = np.stack(found.levels.decoded(found.levels.nearest(found.bounds[[0] * self.count])), 1, dtype=object)
        for column, entries in zip(columns, self.columns.values(), strict=True):
            table[:, column] = entries
        return found.points(table, "at"), columns


def _observed(observed: ArrayLike, controls: Controls) -> tuple[Tensor, Names]:
    """`m x k`, and any names of the outputs. The table may hold the controls too."""
    rows = controls.count
    names = column_names(observed) or (column_names([observed]) if rows == 1 else None)
    names = tuple(name for name in names or () if name not in controls.columns) or names
    values = as_tensor(in_column_order(observed, "observed", names), "observed", allow_nan=True)
    if rows == 1:
        fits = values.squeeze().ndim < 2
        wanted = "one number for each output. For rows at several values of an input, give those in at="
    else:
        fits = values.shape[:1] == (rows,) and values.ndim <= 2
        wanted = f"a number, or a row of outputs, for each of at's {rows} rows"
    if not (fits and values.numel()):
        raise ValueError(f"observed has shape {tuple(values.shape)}, but must be {wanted}.")
    return values.reshape(rows, -1), names


def _variance(data: ArrayLike, shape: torch.Size, names: Names) -> Tensor:
    """`m k` variances, or their covariance if it is not diagonal."""
    rows, outputs = shape
    count = shape.numel()
    if names and hasattr(data, "keys") and (rows == 1 or outputs > 1 or not hasattr(data, "iloc")):
        if missing := [name for name in names if name not in data.keys()]:  # noqa: SIM118
            raise ValueError(
                f"variance lacks the outputs {missing}. For one number by row, give an array of shape (m, 1)."
            )
        is_matrix = hasattr(data, "columns") and rows == 1 < len(data)
        data = (
            data.loc[list(names), list(names)] if is_matrix else np.atleast_2d(in_column_order(data, "variance", names))
        )
    variance = as_tensor(data, "variance", allow_nan=True).nan_to_num(0.0)
    if variance.shape == (rows,) and rows == outputs > 1:
        raise ValueError(
            f"variance has {rows} numbers, which may be by row or by output. Give an array of shape {(rows, 1)} for "
            f"rows, or {(1, rows)} for outputs."
        )
    variance = variance[:, None] if variance.shape == (rows,) else variance
    if variance.numel() == 1 or variance.shape in ((outputs,), (1, outputs), (rows, 1), shape):
        variance = variance.squeeze(0).expand(shape).flatten()
    if variance.shape not in ((count,), (count, count)):
        raise ValueError(
            f"variance has shape {tuple(variance.shape)}. Give a number, one for each output, one for each of the "
            f"{count} observations, or their {(count, count)} covariance, row by row."
        )
    variance = variance.diagonal() if variance.ndim == 2 and variance.diagonal().diag().equal(variance) else variance
    if variance.ndim == 2 and count > MOST_CORRELATED:
        raise ValueError(f"A covariance of {count:,} outputs is past the limit of {MOST_CORRELATED}. Match a subset.")
    sizes = variance if variance.ndim == 1 else variance.diagonal()
    if (sizes >= 0).all() and variance.ndim == 2:
        scaled = (variance / torch.outer(sizes, sizes).sqrt()).nan_to_num(0.0)
        sizes = torch.linalg.eigvalsh(scaled) + 1e-10 - (scaled - scaled.T).abs().max().gt(1e-8).to(sizes) * 2 * count
    if (sizes < 0).any():
        raise ValueError("variance must be zero or more, and as a matrix symmetric and positive semidefinite.")
    return variance


class Measurements:
    """`m x k` observations, in which NaN is one that was not made. Their variances run through them row by row."""

    def __init__(self, observed: ArrayLike, variance: ArrayLike, at: Any) -> None:
        self.controls = Controls(at)
        if self.controls.count > 1:
            require_same_index(at, observed, "observed")
        for rows in (at, observed) if self.controls.count > 1 else ():
            require_same_index(rows, variance, "variance")
        self.variance_labels = tuple(labelled(variance))
        self.observed, self.names = _observed(observed, self.controls)
        self.variance = _variance(variance, self.observed.shape, self.names)

    def record(self) -> dict[str, Any]:
        """The constructor's arguments, for a file."""
        observed = dict(zip(self.names, self.observed.T, strict=True)) if self.names else self.observed
        return {"observed": observed, "variance": self.variance, "at": self.controls.columns or None}


class Gaps(NamedTuple):
    """Each is `N x M`: for each set of parameters, an entry for each observation."""

    mean: Tensor
    """The emulator's mean, less what was observed."""
    stddev: Tensor
    noise: Tensor
    """The variance of a run."""


def _places(measurements: Measurements, outputs: Outputs) -> list[int]:
    """For each of the model's outputs, its column among the observations, or -1."""
    names = outputs.names
    observed = measurements.observed.shape[1]
    if names and measurements.names:
        return [measurements.names.index(name) if name in measurements.names else -1 for name in names]
    if names and (labels := measurements.variance_labels) != names and sorted(labels) == sorted(names):
        raise ValueError(
            f"variance is labelled {list(labels)}, in another order than the model's outputs, but observed has no "
            "labels. Give observed as a dict by name."
        )
    if outputs.count != observed:
        raise ValueError(
            f"The model has {outputs.count} outputs, but {observed} were observed. Give NaN for those that were not, "
            "or give a dict or a data frame, not a Series, by the outputs' names."
            + " For observations at several values of an input, give those in at=."
            * (not measurements.controls.columns)
        )
    return list(range(observed))


def _main_directions(matrix: Tensor) -> Tensor:
    """A root of a correlation matrix without its smallest parts, from one that has them."""
    directions, sizes, _ = torch.linalg.svd(matrix, full_matrices=False)
    return (directions * sizes)[:, sizes.square() > LEAST_EIGENVALUE]


class Comparison:
    """One model beside the `M` observations that it predicts. Each has a `row` of the controls and an `output`."""

    def __init__(self, measurements: Measurements, model: Any) -> None:
        whole = Outputs(model)
        places = torch.tensor(_places(measurements, whole))
        is_seen = ~measurements.observed[:, places].isnan() & (places >= 0)
        if not len(seen := is_seen.any(0).nonzero()[:, 0]):
            raise ValueError(f"None of the model's outputs was observed. They are {whole.names or whole.count}.")
        self.found = whole.parts[0]
        self.names = whole.names
        self.seen = seen.tolist()
        self.strays = sorted({*(measurements.names or ())} - {*whole.names}) if whole.names and -1 in places else []
        """Observed names that are not outputs, while some outputs were not observed. They may be misspelt."""
        self.outputs, seen = whole.among(self.seen)
        self.row, self.place = is_seen[:, self.seen].nonzero().T.to(self.found.X.device)
        """The `place` is that of its output among those that are `seen`."""
        self.output = seen.to(self.row)[self.place]
        flat = self.row.cpu() * measurements.observed.shape[1] + places[self.seen][self.place.cpu()]
        self.observed = measurements.observed.flatten()[flat].to(self.found.X)
        variance = measurements.variance
        self.variance = (variance.diagonal() if variance.ndim == 2 else variance)[flat].to(self.observed)
        self.covariance = variance[flat][:, flat].to(self.observed) if variance.ndim == 2 else None
        self.controls, self.controlled = measurements.controls.rows(self.found)
        self.parameters = [column for column in range(self.found.X.shape[1]) if column not in self.controlled]
        if not self.parameters:
            raise ValueError("at gives every input, so no parameter is left. Leave out those that are unknown.")

    def label(self, observation: int) -> str:
        name = column_label(self.seen[int(self.place[observation])], self.names, "y")
        return f"{name} in row {int(self.row[observation])}" if len(self.controls) > 1 else name

    def at_controls(self, X: Tensor, controls: Tensor | None = None) -> Tensor:
        """`N x m x d`: each of `N x d` points, with the controls of each row."""
        controls = self.controls if controls is None else controls
        points = X[:, None].repeat(1, len(controls), 1)
        points[..., self.controlled] = controls[:, self.controlled]
        return points

    def block(self, width: int = 1) -> int:
        """How many points to take at a time, if each observation needs `width` numbers."""
        return max(1, ENTRIES // (len(self.controls) * self.outputs.count + width * len(self.observed)))

    def gaps(self, X: Tensor) -> Gaps:
        points = self.at_controls(X).flatten(0, 1)
        each = (*self.outputs.predict(points), self.outputs.noise(points))
        mean, variance, noise = (own.reshape(len(X), len(self.controls), -1)[:, self.row, self.output] for own in each)
        return Gaps(mean - self.observed, variance.sqrt() + 1e-12 * self.observed.abs() + 1e-150, noise)

    def _over_controls(self, X: Tensor) -> Tensor:
        if len(self.controls) == 1:
            return X.new_ones(1, 1)
        total = X.new_zeros(len(self.controls), len(self.controls))
        for points in self.at_controls(X[:CORRELATED_POINTS]):
            covariance = self.outputs.parts[0].predict(points, full_cov=True).covariance
            assert covariance is not None
            covariance = covariance.view(-1, *total.shape)[0]
            total += (covariance / torch.outer(*[covariance.diagonal().sqrt()] * 2)).nan_to_num(0.0, 0.0, 0.0)
        sizes, directions = torch.linalg.eigh(total / len(X[:CORRELATED_POINTS]))
        return _main_directions(directions * sizes.clamp_min(0).sqrt())

    def loadings(self, X: Tensor, most: int) -> Tensor | None:
        """`M x r`: the main parts of the correlation of the emulator's errors, near these points. The rest is apart.

        It is the product of that over the controls and that over the outputs. None if those have separate models.
        """
        if (of_outputs := self.outputs.correlation_root()) is None:
            return None
        of_outputs = _main_directions(of_outputs)
        of_rows = self._over_controls(X)
        sizes = torch.outer(of_rows.square().sum(0), of_outputs.square().sum(0))
        first, second = torch.unravel_index(sizes.flatten().argsort(descending=True)[:most], sizes.shape)
        return of_rows[self.row][:, first] * of_outputs[self.output][:, second]
