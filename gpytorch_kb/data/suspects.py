"""Warn of a run that is plainly a code for failure, and not a value of the simulator."""

import warnings

from gpytorch_kb.data.runs import Runs

GAP = 15.0
"""How many times the range of all the other values a suspect lies beyond them."""


def warn_of_outliers(runs: Runs) -> None:
    values = runs.Y[~runs.Y.isnan()].unique()
    if len(values) < 6:
        return
    # An output of one sign may simply span many decades.
    scaled = values.abs().log() if values[0] * values[-1] > 0 else values
    for end, others in ((0, slice(1, None)), (-1, slice(None, -1))):
        if all((v[end] - v[others]).abs().min() > GAP * (v[others].max() - v[others].min()) for v in (values, scaled)):
            warnings.warn(
                f"The runs in rows {(values[end] == runs.Y).nonzero()[:10, 0].tolist()} gave {values[end]:g}, far from "
                f"all the others, which lie from {values[others].min():.3g} to {values[others].max():.3g}. If that "
                "stands for a failure, drop those rows: it spoils the fit everywhere.",
                stacklevel=2,
            )
