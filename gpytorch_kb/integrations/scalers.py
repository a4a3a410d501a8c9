"""Recognise columns that have been through one of scikit-learn's scalers, by the exact statistics that those leave."""

import numpy as np

EXACT = 1e-5
"""Float32 round-off in a spread. A centre has more, since it is what a subtraction leaves."""
CENTRED = 1e-2


def _is_standardised(column: np.ndarray) -> bool:
    """As by `StandardScaler` or `RobustScaler`."""
    lower, median, upper = np.quantile(column, [0.25, 0.5, 0.75])
    centres_and_spreads = (column.mean(), column.std()), (median, upper - lower)
    return any(abs(centre) < CENTRED and abs(spread - 1) < EXACT for centre, spread in centres_and_spreads)


def _has_unit_size(column: np.ndarray) -> bool:
    """As after `MinMaxScaler`, `MaxAbsScaler`, or a `StandardScaler` that does not centre."""
    return any(abs(size - 1) < EXACT for size in (np.abs(column).max(), column.std()))


def _is_coded(column: np.ndarray) -> bool:
    """Whether it may be a design's own levels, such as -1 and 1: they are round, or symmetric about 0."""
    ordered = np.sort(column)
    return np.allclose(column, column.round(3), rtol=0, atol=1e-6) or np.allclose(ordered, -ordered[::-1], atol=EXACT)


def is_surely_scaled(table: np.ndarray) -> bool:
    """Whether the `n x d` table has statistics that raw data would not have by chance or by design."""
    telling = [column for column in table.T if not _is_coded(column)]
    return bool(telling) and all(map(_is_standardised, telling))


def may_be_scaled(table: np.ndarray) -> bool:
    """Whether some column is as a scaler would leave it. Raw data on a grid often is."""
    return any(_is_standardised(column) or _has_unit_size(column) for column in table.T)
