"""Check that boundaries agree with the runs, and with each other: no emulator can be exact on two that do not."""

import itertools
import math
import warnings
from collections.abc import Sequence

from torch import Tensor

from gpytorch_kb.boundaries.boundary import KnownBoundary
from gpytorch_kb.boundaries.projected import known_on, without

GROSS_DISAGREEMENT = 1e-2
"""The share of the output's spread above which two statements of one value cannot both be meant."""


def disagrees(gap: Tensor, variance: Tensor, typical: Tensor | float = 0.0) -> Tensor:
    """Whether a run's gap from what a boundary implies is past five standard deviations, and gross for its size."""
    return gap.abs() > 5 * variance.sqrt() + GROSS_DISAGREEMENT * typical


def require_agreement(boundaries: Sequence[KnownBoundary], X: Tensor, box: Tensor, spread: float) -> None:
    """Compare each pair of boundaries at the projections of the raw points `X` onto their intersection."""
    for first, second in itertools.combinations(boundaries, 2):
        if first.samples or second.samples or math.isinf(allowed := 5 * (first.doubt + second.doubt)):
            continue
        shared = first.fixed.keys() & second.fixed.keys()
        if any((first.fixed[c], first.wrt.count(c)) != (second.fixed[c], second.wrt.count(c)) for c in shared):
            continue
        if first.function.constant is not None and (first.function.constant, first.wrt) == (
            second.function.constant,
            second.wrt,
        ):
            continue
        wrt = tuple(sorted(first.wrt + without(second.wrt, first.wrt)))
        points = first.project(second.project(X))
        one, other = (known_on(boundary, points, without(wrt, boundary.wrt), box) for boundary in (first, second))
        gap, row = (one - other).abs().max(0)
        scale = spread / (box[1] - box[0])[list(wrt)].prod() + 1e-6 * one.abs().max()
        message = (
            f"{first} and {second} disagree where they meet: at {points[row].tolist()} they give {one[row]:.9g} and "
            f"{other[row]:.9g}{f' for the derivative wrt={wrt}' if wrt else ''}. Correct one of them, drop it, or "
            'give it error="infer".'
        )
        if allowed and wrt:
            continue
        allowed += sum(b.function.error(without(wrt, b.wrt)) for b in (first, second))
        if gap > GROSS_DISAGREEMENT * scale + allowed:
            raise ValueError(message)
        if gap > 1e-5 * scale + allowed and not wrt:  # Differenced derivatives are not that precise.
            warnings.warn(f"{message} Until then the emulator is exact only to that gap.", stacklevel=2)
