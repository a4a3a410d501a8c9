"""Solvers that take all the runs at once."""

import numpy as np
from scipy.integrate import solve_ivp


def final_state(slope, start, end):
    start = np.array(np.broadcast_arrays(*start))

    def flat_slope(t, state):
        return np.ravel(slope(t, state.reshape(start.shape)))

    return solve_ivp(flat_slope, (0, end), start.ravel(), "DOP853", [end], rtol=1e-11, atol=1e-13).y.reshape(
        start.shape
    )


def state_after(durations, slope, start):
    """For an autonomous system whose runs each have their own duration."""
    return final_state(lambda _, state: durations * np.array(slope(*state)), start, 1.0)


def root(rising, low, high):
    """Bisects a function that is negative at `low` and positive at `high`."""
    for _ in range(64):
        middle = (low + high) / 2
        above = rising(middle) > 0
        low = np.where(above, low, middle)
        high = np.where(above, middle, high)
    return (low + high) / 2
