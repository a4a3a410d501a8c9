"""How a Client finds its boundaries. Ax saves only text and numbers, so a strategy holds a *label* in their place.

A label has the `key` of the call that made the strategy, and an `outline` of where the boundaries lie. Once the
parameters are known, it also has a `signature`: the boundaries' values at a few points.
"""

import uuid
from typing import Any

import numpy as np
import torch

from gpytorch_kb.boundaries import BoundarySamples
from gpytorch_kb.design.space import sobol_points
from gpytorch_kb.integrations.ax.space import Space

Label = dict[str, Any]
ByMetric = dict[str, list[Any]]
SIGNED_POINTS = 8

_GIVEN: dict[str, ByMetric] = {}
"""The boundaries of every call of `generation_strategy` in this process, by key. Nothing changes an entry."""


def _outline(boundaries: ByMetric) -> str:
    return repr(sorted(boundaries.items()))


def label_for(boundaries: ByMetric) -> Label:
    key = uuid.uuid4().hex
    _GIVEN[key] = boundaries
    return {"key": key, "outline": _outline(boundaries)}


def _values(known: Any, space: Space, points: list[list[float]]) -> list[float]:
    moved = space.moved(known, scale=1.0)
    if isinstance(moved, BoundarySamples):
        weights = torch.arange(len(moved.y)).to(moved.y).cos()
        return [*(weights @ moved.X.nan_to_num(0.0, 0.0, 0.0)).tolist(), (weights @ moved.y).item()]
    return moved.function(moved.project(space.bounds.new_tensor(points)), (), space.bounds).tolist()


def signature_of(boundaries: ByMetric, space: Space, points: list[list[float]] | None = None) -> dict[str, Any]:
    points = points or sobol_points(space.bounds, SIGNED_POINTS, seed=0).tolist()
    values = [_values(known, space, points) for _, own in sorted(boundaries.items()) for known in own]
    return {"points": points, "values": values}


def _bears(boundaries: ByMetric, signature: dict[str, Any], space: Space) -> bool:
    try:
        found = signature_of(boundaries, space, signature["points"])
    except Exception:  # They are another study's, and do not suit these parameters.
        return False
    pairs = zip(found["values"], signature["values"], strict=True)
    return all(np.allclose(own, saved, rtol=1e-12, atol=1e-7 * np.ptp(saved)) for own, saved in pairs)


def boundaries_of(label: Label, space: Space) -> ByMetric:
    """Those of the call that made the strategy, or in a later process, those that give the same values."""
    if label["key"] in _GIVEN:
        return _GIVEN[label["key"]]
    alike = [boundaries for boundaries in _GIVEN.values() if _outline(boundaries) == label["outline"]]
    saved = f"This Client was saved with the boundaries {label['outline']}"
    if not alike:
        raise ValueError(f"{saved}. Call generation_strategy with them first.")
    if "signature" in label:
        for boundaries in alike:
            if _bears(boundaries, label["signature"], space):
                return boundaries
        raise ValueError(f"{saved}, but those given have other values. Call generation_strategy with the same ones.")
    signature = signature_of(alike[0], space)
    if not all(_bears(boundaries, signature, space) for boundaries in alike[1:]):
        raise ValueError(
            f"{saved}, and without their values. Several different sets like that have been given, so resume it in a "
            "process of its own, or give it a new strategy with client.set_generation_strategy."
        )
    return alike[0]
