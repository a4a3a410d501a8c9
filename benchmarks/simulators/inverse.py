"""Simulators to calibrate. Each maps `m x p` parameters to all that is observed, and has a uniform prior."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Inverse(NamedTuple):
    simulate: Callable[[np.ndarray], np.ndarray]
    ends: list[tuple[float, float]]
    error: float
    """The observations' standard deviation."""

    @property
    def bounds(self):
        return np.array(self.ends, dtype=float).T


def columns(function):
    return lambda X: function(*X.T[:, :, None])


@columns
def cooling(start, rate, room):
    return room + (start - room) * np.exp(-rate * np.linspace(0.2, 4, 8))


@columns
def banana(x, y, z):
    return np.hstack([y - 2 * x**2, z + 0.5 * x, x * z / 5])


@columns
def mirrored(x, y, z):
    return np.hstack([x**2 + 0.3 * y, np.sin(y) + z, z * np.exp(-y / 2), 0.03 * x])


@columns
def growth(start, rate, capacity, shape, loss):
    times = np.linspace(0.5, 6, 12)
    return (
        capacity * (1 + ((capacity / start) ** shape - 1) * np.exp(-rate * shape * times)) ** (-1 / shape)
        - loss * times
    )


@columns
def oral_dose(absorption, clearance, volume):
    """Swapping the two rates gives the same curve, so it has two modes."""
    times = np.array([0.25, 0.5, 1, 2, 3, 5, 8])
    gap = absorption - clearance + 1e-12
    return 10 * np.sqrt(absorption * clearance) / volume * np.exp(-clearance * times) * -np.expm1(-gap * times) / gap


@columns
def enzyme(speed, saturation, inhibition, background):
    """The speed and the saturation trade off along a curved ridge."""
    doses = np.array([0.2, 0.5, 1, 2, 4, 8])
    return background + speed * doses / (saturation + doses + doses**2 / inhibition)


@columns
def oscillator(amplitude, frequency, damping, phase, drift):
    times = np.linspace(0, 4, 15)
    return amplitude * np.exp(-damping * times) * np.cos(frequency * times + phase) + drift * times


@columns
def predation(birth, appetite, death, gain, prey, hunters):
    def rates(state):
        return np.array([birth - appetite * np.exp(state[1]), gain * np.exp(state[0]) - death])

    state = np.log([prey, hunters])
    seen = []
    for _ in range(8):
        for _ in range(2):
            state = state + 0.2 * rates(state + 0.1 * rates(state))
        seen += list(np.exp(state))
    return np.hstack(seen)


@columns
def impedance(series, first, first_time, second, second_time, power, diffusion):
    frequency = 1j * np.logspace(-1.5, 1.5, 10)
    arcs = first / (1 + (frequency * first_time) ** power) + second / (1 + frequency * second_time)
    total = series + arcs + diffusion / np.sqrt(frequency)
    return np.hstack([total.real, total.imag])


@columns
def spectrum(first, first_place, first_width, second, second_place, second_width, level, slope):
    places = np.linspace(0, 1, 50)
    peaks = first / (1 + ((places - first_place) / first_width) ** 2)
    return peaks + second * np.exp(-(((places - second_place) / second_width) ** 2)) + level + slope * places


TUNING = {
    "Cooling": Inverse(cooling, [(50, 100), (0.2, 2), (10, 30)], 1.0),
    "Banana": Inverse(banana, [(-1, 1), (-0.5, 2), (-1, 1)], 0.04),
    "Mirrored": Inverse(mirrored, [(-1.5, 1.5), (-1, 1), (0, 2)], 0.05),
    "Growth": Inverse(growth, [(0.05, 0.5), (0.5, 2), (2, 6), (0.5, 2), (0, 0.2)], 0.06),
}
HELD_OUT = {
    "Oral dose, two modes": Inverse(oral_dose, [(0.2, 2), (0.2, 2), (2, 6)], 0.03),
    "Enzyme, a curved ridge": Inverse(enzyme, [(1, 5), (0.5, 5), (3, 30), (0, 0.3)], 0.02),
    "Oscillator": Inverse(oscillator, [(0.5, 1.5), (1.5, 2.5), (0.1, 0.6), (-0.5, 0.5), (-0.1, 0.1)], 0.04),
    "Predation": Inverse(predation, [(0.6, 1.2), (0.4, 0.8), (0.5, 1), (0.3, 0.6), (1, 2), (0.8, 1.5)], 0.08),
    "Impedance": Inverse(impedance, [(0.5, 1.5), (1, 3), (0.05, 0.3), (1, 3), (1, 5), (0.7, 1), (0.1, 0.5)], 0.04),
    "Spectrum, 50 observations": Inverse(
        spectrum,
        [(1, 2), (0.25, 0.35), (0.08, 0.15), (0.5, 1.5), (0.62, 0.75), (0.1, 0.2), (0, 0.5), (-0.3, 0.3)],
        0.05,
    ),
}
INVERSE = TUNING | HELD_OUT
