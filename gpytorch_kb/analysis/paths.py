"""How many sample paths carry the emulator's uncertainty into an answer, and for how many outputs at a time."""

from collections.abc import Iterator

import torch

from gpytorch_kb.adapters import describe
from gpytorch_kb.descriptions import Description

ROUNDS, PATHS = 8, 16
"""Each round has its own points and its own paths, so the spread between draws includes the estimator's error."""
OUTPUTS_AT_ONCE = 64


def in_parts(whole: Description) -> Iterator[Description]:
    """Of a few of the outputs each, since the paths of a field would not fit in memory."""
    if whole.outputs <= OUTPUTS_AT_ONCE:
        return iter([whole])
    parts = torch.arange(whole.outputs).split(OUTPUTS_AT_ONCE)
    return (describe(whole.with_outputs(places.tolist())) for places in parts)
