"""Boundaries as plain data. A function cannot be saved: its values at a few points are, to recognise it by."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from gpytorch_kb.boundaries.boundary import KnownBoundary
from gpytorch_kb.boundaries.function import KnownFunction
from gpytorch_kb.boundaries.samples import BoundarySamples
from gpytorch_kb.inputs import as_tensor, column_names, in_column_order


def _values(function: KnownFunction, points: Tensor) -> Tensor:
    """At most about 200 of its outputs, in an order that does not depend on that of any names."""
    result = function.unchecked(points)
    result = in_column_order(result, function.name, tuple(sorted(column_names(result) or ())) or None)
    values = as_tensor(result, function.name, copy=False).reshape(len(points), -1).to(points)
    return values[:, :: 1 + values.shape[1] // 200].squeeze(1).clone()


def of_function(function: KnownFunction, points: Tensor) -> dict[str, Tensor]:
    return {"points": points.clone(), "values": _values(function, points)}


def _record(each: KnownBoundary | BoundarySamples, probes: Tensor) -> dict[str, Any]:
    scope = {"error": each.error, "outputs": each.outputs}
    if isinstance(each, BoundarySamples):
        return {"X": each.X, "y": each.y, "output names": each.output_names, **scope}
    values = of_function(each.function, each.project(probes))
    constant = each.function.constant
    return {"fixed": each.fixed, "wrt": each.wrt, "constant": each.function.constants or constant, **scope, **values}


def of_boundaries(boundaries: Iterable[Any], probes: Tensor) -> list[dict[str, Any]]:
    return [_record(each, probes) for each in boundaries]


def matches(function: KnownFunction, signature: dict[str, Tensor], bounds: Tensor) -> bool:
    stored = signature["values"].to(bounds)
    tolerance = 1e-7 * (stored.amax(0) - stored.amin(0)) + 1e-12 * stored.abs().amax(0)
    found = _values(function, signature["points"].to(bounds))
    return found.shape == stored.shape and bool(((found - stored).abs() <= tolerance).all())


def _rebuilt(record: dict[str, Any]) -> Any:
    """The boundary, if its record holds all of it."""
    if "X" in record:
        samples = BoundarySamples(record["X"], record["y"], record["error"], record["outputs"])
        samples.output_names = record["output names"]
        return samples
    arguments = [record.get(key) for key in ("fixed", "constant", "wrt", "error", "outputs")]
    return None if record.get("constant") is None else KnownBoundary(*arguments)  # type: ignore[arg-type]


def _in_place(each: Any, record: dict[str, Any]) -> bool:
    if each.outputs != record.get("outputs"):
        return False
    if isinstance(each, BoundarySamples):
        return "X" in record and each.X.cpu().equal(record["X"])
    return (each.fixed, each.wrt) == (record.get("fixed"), record.get("wrt"))


def _same_values(each: Any, record: dict[str, Any], bounds: Tensor) -> bool:
    return each.y.cpu().equal(record["y"]) if "X" in record else matches(each.function, record, bounds)


def those_of(given: Sequence[Any], stored: list[dict[str, Any]], bounds: Tensor) -> list[Any]:
    """For each record, the first of these that is it, or failing that is in its place, for `recognise` to refuse."""
    found = []
    for record in stored:
        in_place = [each for each in given if _in_place(each, record)]
        alike = [each for each in in_place if each.error == record["error"] and _same_values(each, record, bounds)]
        found += (alike or in_place)[:1]
    return found


def recognise(
    given: Iterable[Any], stored: list[dict[str, Any]], bounds: Tensor, owner: str, remedy: str, rebuild: bool = False
) -> list[Any]:
    """The given boundaries, in the stored order. `owner` and `remedy` begin and end the error.

    With `rebuild`, samples and constants need not be given.
    """
    unused = list(given)
    ordered = []
    for record in stored:
        in_place = [each for each in unused if _in_place(each, record)]
        error = record.get("error", 0.0)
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
