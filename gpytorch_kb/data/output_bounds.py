"""The values that a simulator can give."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gpytorch_kb.inputs import Names, as_array, column_index, column_label, require_unambiguous

ROUND_OFF = 1e-7
"""Of the values' size. It lets a float32 value lie on a bound."""


def as_limits(pair: Any, label: str) -> list[float]:
    usage = "Give (lower, upper), with None for a side that has no bound, or a dict of those by output."
    if isinstance(pair, str) or not hasattr(pair, "__len__") or len(pair) != 2:
        raise ValueError(f"{label} is {pair!r}. {usage}")
    ends = [
        as_array(default if end is None else end, label)
        for end, default in zip(pair, (-math.inf, math.inf), strict=True)
    ]
    if any(end.ndim for end in ends) or not ends[0] < ends[1]:
        raise ValueError(f"{label} is {pair!r}, but needs two numbers, with the lower first. {usage}")
    return [float(end) for end in ends]


def read_output_bounds(given: Any, count: int, names: Names) -> Tensor:
    """`2 x k`, with infinities where there is no bound."""
    bounds = torch.tensor([[-math.inf], [math.inf]], dtype=torch.float64).repeat(1, count)
    if isinstance(given, Mapping):
        require_unambiguous(given, "output_bounds", names)
        places = [column_index(output, "output_bounds", count, names, "outputs") for output in given]
        if len(set(places)) < len(places):
            raise ValueError(f"output_bounds has {list(given)}, which gives one output twice. Give each once.")
        for place, (output, pair) in zip(places, given.items(), strict=True):
            bounds[:, place] = bounds.new_tensor(as_limits(pair, f"output_bounds[{output!r}]"))
    elif given is not None:
        bounds[:] = bounds.new_tensor(as_limits(given, "output_bounds"))[:, None]
    return bounds


def require_within(values: Tensor, bounds: Tensor, source: str, names: Names = None) -> None:
    """For `n x k` values, in which NaN is missing."""
    if not (len(values) and bounds.isfinite().any()):
        return
    lower, upper = bounds.to(values)
    slack = ROUND_OFF * values.nan_to_num(0.0).abs().amax(0)
    for row, output in ((values < lower - slack) | (values > upper + slack)).nonzero()[:1].tolist():
        label = f" for {column_label(output, names, 'y')}" if values.shape[1] > 1 else ""
        raise ValueError(
            f"{source.format(row=row)} gave {values[row, output]:g}{label}, outside the output_bounds "
            f"({lower[output]:g}, {upper[output]:g}). Widen those, or correct the value."
        )
