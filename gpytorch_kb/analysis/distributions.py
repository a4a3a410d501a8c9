"""What a user says of the inputs' distribution, as a map from standard normal numbers."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from gpytorch_kb.descriptions import Description
from gpytorch_kb.design.space import Space
from gpytorch_kb.inputs import as_columns, as_tensor, column_index, column_label, labelled, require_unambiguous

Marginal = Callable[[np.ndarray], np.ndarray]
"""From standard normal numbers to an input's values."""

FURTHEST = 8.0
"""In standard deviations. Beyond this, quantile functions overflow."""
WELL_BEYOND, REPORTED_SHARE = 0.1, 0.01
"""A warning is given if this share of the points lie this share of the width outside the model's bounds."""
USAGE = "Give a SciPy distribution, such as scipy.stats.norm(2, 0.1), or a number to fix it."


def _is_distribution(given: Any) -> bool:
    return hasattr(given, "ppf") or hasattr(given, "iccdf")


def _through(below: Marginal, above: Marginal, normal: np.ndarray) -> np.ndarray:
    """Each tail has its own quantile function, which keeps its digits."""
    found = np.empty_like(normal)
    is_low = normal < 0
    found[is_low] = below(ndtr(normal[is_low]))
    found[~is_low] = above(ndtr(-normal[~is_low]))
    return found


def _among(numbers: np.ndarray, chances: np.ndarray, normal: np.ndarray) -> np.ndarray:
    return numbers[np.searchsorted(chances.cumsum()[:-1] / chances.sum(), ndtr(normal))]


def _number(given: Any, column: int, found: Description, source: str) -> float:
    """A value of one input, which may be a level's text."""
    if column in found.levels and (choice := found.levels[column]).is_text:
        return choice.encoded(np.array([given], dtype=object), source).item()
    if not isinstance(given, Real) and getattr(given, "shape", None) not in ((), (1,)):
        raise TypeError(f"{source} is {given!r}. {USAGE}")
    return as_tensor(given, source).item()


def _marginal(given: Any, column: int, found: Description, source: str) -> Marginal | float:
    if isinstance(given, Mapping):
        chances = as_tensor(list(given.values()), source).numpy()
        if not (len(chances) and (chances >= 0).all() and abs(chances.sum() - 1) < 1e-6):
            raise ValueError(f"{source} is {given!r}. Give each level its probability, so that they add up to 1.")
        return partial(_among, np.array([_number(level, column, found, source) for level in given]), chances)
    if not _is_distribution(given):
        return _number(given, column, found, source)
    marginal = partial(_through, *((given.ppf, given.isf) if hasattr(given, "ppf") else (given.icdf, given.iccdf)))
    try:
        if np.isfinite(marginal(np.array([-3.0, -1.0, 0.5]))).all():
            return marginal
    except (TypeError, ValueError) as error:
        raise TypeError(f"{source} is not one distribution with its parameters given. {USAGE}") from error
    raise ValueError(f"{source} has quantiles that are not finite. Check its parameters.")


def _by_column(given: Any, columns: Sequence[int], found: Description, name: str) -> dict[int, Any]:
    if given is None:
        return {}
    if isinstance(given, Mapping):
        keys = as_columns(given, name)
        require_unambiguous(keys, name, found.names)
        by_column = {column_index(key, name, found.X.shape[1], found.names): given[key] for key in keys}
        for column in by_column.keys() - set(columns):
            raise ValueError(f"{name} and at both give {column_label(column, found.names)}. Leave it out of one.")
        return by_column
    listed = [given] if _is_distribution(given) else list(given) if isinstance(given, Sequence) else []
    if len(listed) != len(columns):
        wanted = [column_label(column, found.names) for column in columns]
        raise ValueError(f"{name} needs a dict by name, or a list with an entry for each of {wanted}. {USAGE}")
    return {column: own for column, own in zip(columns, listed, strict=True) if own is not None}


@dataclass(frozen=True)
class Inputs:
    """Some independent inputs. Those that have no `marginals` and are not `fixed` are uniform in the bounds."""

    found: Description
    varied: list[int]
    """The columns that the normal numbers stand for."""
    marginals: dict[int, Marginal]
    fixed: dict[int, float]

    @classmethod
    def of(cls, given: Any, found: Description, name: str, columns: Sequence[int] | None = None) -> Inputs:
        """`given` is a list with an entry for each of the `columns`, by default all, or a dict by name or index."""
        columns = range(found.X.shape[1]) if columns is None else columns
        pairs = _by_column(given, columns, found, name).items()
        each = {c: _marginal(own, c, found, f"{column_label(c, found.names)} in {name}") for c, own in pairs}
        fixed = {column: own for column, own in each.items() if isinstance(own, float)}
        if not (varied := [column for column in columns if column not in fixed]):
            raise ValueError(
                f"{name} fixes every input, so there is no distribution. For one point, use the model's predict."
            )
        inputs = cls(found, varied, {column: own for column, own in each.items() if callable(own)}, fixed)
        found.points(inputs.at(np.linspace(-4, 4, 201)[:, None].repeat(len(varied), 1)), name)  # Levels must be known.
        return inputs

    @property
    def dim(self) -> int:
        return len(self.varied)

    def at(self, normal: np.ndarray) -> Tensor:
        """`N x d` points, from `N x dim` standard normal numbers."""
        bounds = self.found.bounds
        normal = normal[:, : self.dim].clip(-FURTHEST, FURTHEST)
        unit = np.full((len(normal), bounds.shape[1]), 0.5)
        unit[:, self.varied] = ndtr(normal)
        X = Space.of(self.found).from_unit(torch.from_numpy(unit))
        for column, marginal in self.marginals.items():
            X[:, column] = X.new_tensor(marginal(normal[:, self.varied.index(column)]))
        for column, number in self.fixed.items():
            X[:, column] = number
        return X


def is_table(given: Any) -> bool:
    """Whether these are samples of the inputs, and not their distributions."""
    if hasattr(given, "shape"):
        return True
    entries = list(labelled(given).values()) or (given if isinstance(given, Sequence) else [])
    has_samples = any(isinstance(entry, list) or getattr(entry, "ndim", 0) == 1 for entry in entries)
    if has_samples and any(map(_is_distribution, entries)):
        raise ValueError(
            "inputs mixes samples with distributions. Give only one kind: a distribution's rvs draws samples."
        )
    return has_samples


def within_reach(X: Tensor, found: Description) -> Tensor:
    """The points, held where a boundary's function is likely to be defined: within a width, and on zero's near side."""
    lower, upper = found.bounds
    least = (2 * lower - upper).maximum(lower.where(lower >= 0, -torch.inf) / 1000)
    most = (2 * upper - lower).minimum(upper.where(upper <= 0, torch.inf) / 1000)
    return X.where(found.levels.flags(X), X.clamp(least, most))


def beyond_bounds(X: Tensor, found: Description, subject: str, weights: Tensor | None = None) -> list[str]:
    """A sentence, if many of these points lie well outside the model's bounds."""
    margin = WELL_BEYOND * found.bounds.diff(dim=0)
    weights = X.new_ones(len(X)) if weights is None else weights
    is_outside = (found.bounds[0] - margin > X) | (found.bounds[1] + margin < X)
    if not (share := (weights @ is_outside.any(1).to(X) / weights.sum()).item()) > REPORTED_SHARE:
        return []
    column = int((weights @ is_outside.to(X)).argmax())
    label = column_label(column, found.names)
    ends = found.bounds[:, column].tolist()
    return [
        f"{share:.0%} of {subject} lies well beyond the model's bounds, most of all in {label}, whose bounds are "
        f"{ends}. The emulator is a guess there. Widen the bounds, and make runs there."
    ]


def report(findings: Sequence[str]) -> None:
    for finding in findings:
        warnings.warn(finding, stacklevel=5)
