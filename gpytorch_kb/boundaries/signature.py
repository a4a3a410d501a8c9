"""Boundaries as plain data. A function cannot be saved: its values at a few points are, to recognise it by."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from gpytorch_kb.boundaries.boundary import KnownBoundary
from gpytorch_kb.boundaries.function import KnownFunction
from gpytorch_kb.boundaries.samples import BoundarySamples


def of_function(function: KnownFunction, points: Tensor, bounds: Tensor) -> dict[str, Tensor]:
    return {"points": points.clone(), "values": function(points, (), bounds)}


def _record(each: KnownBoundary | BoundarySamples, probes: Tensor, bounds: Tensor) -> dict[str, Any]:
    if isinstance(each, BoundarySamples):
        return {"X": each.X, "y": each.y, "error": each.error}
    values = of_function(each.function, each.project(probes), bounds)
    return {"fixed": each.fixed, "wrt": each.wrt, "error": each.error, "constant": each.function.constant, **values}


def of_boundaries(boundaries: Iterable[Any], probes: Tensor, bounds: Tensor) -> list[dict[str, Any]]:
    return [_record(each, probes, bounds) for each in boundaries]


def matches(function: KnownFunction, signature: dict[str, Tensor], bounds: Tensor) -> bool:
    stored = signature["values"].to(bounds)
    tolerance = 1e-7 * (stored.max() - stored.min()) + 1e-12 * stored.abs().max()
    return bool((function(signature["points"].to(bounds), (), bounds) - stored).abs().max() <= tolerance)


def _rebuilt(record: dict[str, Any]) -> Any:
    """The boundary, if its record holds all of it."""
    if "X" in record:
        return BoundarySamples(**record)
    constant = record.get("constant")
    return None if constant is None else KnownBoundary(record["fixed"], constant, record["wrt"], record["error"])


def _in_place(each: Any, record: dict[str, Any]) -> bool:
    if isinstance(each, BoundarySamples):
        return "X" in record and each.X.cpu().equal(record["X"])
    return (each.fixed, each.wrt) == (record.get("fixed"), record.get("wrt"))


def _same_values(each: Any, record: dict[str, Any], bounds: Tensor) -> bool:
    return each.y.cpu().allclose(record["y"], 1e-9, 0) if "X" in record else matches(each.function, record, bounds)


def recognise(
    given: Iterable[Any], stored: list[dict[str, Any]], bounds: Tensor, owner: str, remedy: str, rebuild: bool = False
) -> list[Any]:
    """The given boundaries, in the stored order. `owner` and `remedy` begin and end the error.

    With `rebuild`, samples and constants need not be given.
    """
    unused, ordered = list(given), []
    for record in stored:
        in_place, error = [each for each in unused if _in_place(each, record)], record.get("error", 0.0)
        alike = [each for each in in_place if _same_values(each, record, bounds)]
        if match := next((each for each in alike if each.error == error), None):
            unused.remove(match)
        elif in_place or not (match := rebuild and _rebuilt(record)):
            what = f"{len(record['X']):,} boundary samples" if "X" in record else f"a boundary at {record['fixed']}"
            what += f" with wrt={record.get('wrt')}" * bool(record.get("wrt"))
            fault = "the one passed gives other values" if in_place else "it was not passed"
            fault = f"with error={error!r}, not {alike[0].error!r}" if alike else fault
            raise ValueError(f"{owner} was saved with {what}, but {fault}. {remedy}")
        ordered.append(match)
    if unused:
        raise ValueError(f"{owner} was saved without {unused[0]}. {remedy}")
    return ordered
