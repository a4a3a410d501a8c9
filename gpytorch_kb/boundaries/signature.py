"""Functions cannot be saved. Their values at a few points are, to recognise them by."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from gpytorch_kb.boundaries.boundary import KnownBoundary
from gpytorch_kb.boundaries.function import KnownFunction


def of_function(function: KnownFunction, points: Tensor, bounds: Tensor) -> dict[str, Tensor]:
    return {"points": points.clone(), "values": function(points, (), bounds)}


def of_boundaries(boundaries: Iterable[KnownBoundary], probes: Tensor, bounds: Tensor) -> list[dict[str, Any]]:
    return [{"fixed": b.fixed, "wrt": b.wrt, **of_function(b.function, b.project(probes), bounds)} for b in boundaries]


def matches(function: KnownFunction, signature: dict[str, Tensor], bounds: Tensor) -> bool:
    stored = signature["values"].to(bounds)
    tolerance = 1e-7 * (stored.max() - stored.min()) + 1e-12 * stored.abs().max()
    return bool((function(signature["points"].to(bounds), (), bounds) - stored).abs().max() <= tolerance)


def recognise(
    given: Iterable[KnownBoundary], stored: list[dict[str, Any]], bounds: Tensor, owner: str, remedy: str
) -> list[KnownBoundary]:
    """The given boundaries, in the stored order. `owner` and `remedy` begin and end the error."""
    unused, ordered = list(given), []
    for record in stored:
        in_place = [b for b in unused if (b.fixed, b.wrt) == (record["fixed"], record["wrt"])]
        match = next((b for b in in_place if matches(b.function, record, bounds)), None)
        if match is None:
            place = f"{record['fixed']}" + (f" with wrt={record['wrt']}" if record["wrt"] else "")
            fault = "the function passed for it gives other values" if in_place else "it was not passed"
            raise ValueError(f"{owner} was saved with a boundary at {place}, but {fault}. {remedy}")
        unused.remove(match)
        ordered.append(match)
    if unused:
        raise ValueError(f"{owner} was saved without {unused[0]}. {remedy}")
    return ordered
