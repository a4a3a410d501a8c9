"""Simulators whose output is a curve or a field. Each is solvable where one input is zero."""

import numpy as np
from scipy.integrate import solve_ivp
from scipy.special import log_ndtr

from simulators.biology import drug_slope
from simulators.problem import from_numpy

TIMES = np.linspace(0.01, 1, 100)


def paths(slope, start, end, times=TIMES):
    """The states of all runs, as states x runs x times."""
    start = np.array(np.broadcast_arrays(*start), float)

    def flat(t, state):
        return np.ravel(slope(t, state.reshape(start.shape)))

    found = solve_ivp(flat, (0, end), start.ravel(), "DOP853", end * times, rtol=1e-10, atol=1e-12)
    return found.y.reshape(*start.shape, -1)


def epidemic(X):
    """The infected fraction over 30 days."""
    contact, recovery, seeded, vaccination = X.T

    def slope(t, state):
        new = contact * state[0] * state[1]
        return -new - vaccination * state[0], new - recovery * state[1]

    return paths(slope, [1 - seeded, seeded], 30)[1]


def drug_level(X):
    """The concentration over 12 hours after a dose, with linear and saturable clearance."""
    return paths(drug_slope(X), [0 * X[:, 0]], 12)[0]


def linear_drug_level(X):
    dose, absorption, clearance = X.T[:3, :, None]
    fall = np.exp(-12 * TIMES * clearance) - np.exp(-12 * TIMES * absorption)
    return dose * absorption * fall / (absorption - clearance)


def spring(X):
    """The displacement of a hardening spring that is let go, over 6 seconds."""
    hardening, damping, stiffness, start = X.T
    return paths(lambda t, s: (s[1], -damping * s[1] - stiffness * s[0] - hardening * s[0] ** 3), [start, 0], 6)[0]


def linear_spring(X):
    _, damping, stiffness, start = X.T[:, :, None]
    rate = np.sqrt(stiffness - damping**2 / 4)
    t = 6 * TIMES
    return start * np.exp(-damping * t / 2) * (np.cos(rate * t) + damping / (2 * rate) * np.sin(rate * t))


def prey(X):
    """The prey of the Lotka-Volterra model, over 4 years."""
    predation, growth, conversion, death, start = X.T

    def slope(t, state):
        return state[0] * (growth - predation * state[1]), state[1] * (conversion * state[0] - death)

    return paths(slope, [start, 1], 4)[0]


PLACES, MOMENTS = np.linspace(0, 1, 24), np.linspace(0.05, 1, 20)


def invasion(X):
    """Fisher's equation between two walls: a field of 24 places by 20 times."""
    growth, diffusion, level, tilt = X.T

    def slope(t, u):
        mirrored = np.concatenate([u[1:2], u, u[-2:-1]])
        return diffusion * np.diff(mirrored, 2, axis=0) * 23**2 + growth * u * (1 - u)

    found = paths(slope, level * (1 + tilt * np.cos(np.pi * PLACES)[:, None]), 1, MOMENTS)
    return found.transpose(1, 0, 2).reshape(len(X), -1)


def diffusion_only(X):
    _, diffusion, level, tilt = X.T[:, :, None, None]
    decay = np.exp(-diffusion * 2 * 23**2 * (1 - np.cos(np.pi / 23)) * MOMENTS)
    return (level * (1 + tilt * np.cos(np.pi * PLACES)[:, None] * decay)).reshape(len(X), -1)


def resonance(X):
    """The amplitude of a mass with a tuned damper, at 100 frequencies."""
    share, tuning, own_damping, damping = X.T[:, :, None]
    w = 0.5 + TIMES
    coupling = tuning**2 + 2j * damping * tuning * w
    return np.abs(1 / (1 - w**2 + 2j * own_damping * w - share * w**2 * coupling / (coupling - w**2)))


def travelling_front(X):
    """A solute along a column after one day, carried by a flow, dispersed and decaying."""
    decay, speed, dispersion, inlet = X.T[:, :, None]
    fast = np.sqrt(speed**2 + 4 * decay * dispersion)
    width = np.sqrt(2 * dispersion)
    logs = [(speed - own) * TIMES / width**2 + log_ndtr((own - TIMES) / width) for own in (fast, -fast)]
    return inlet * np.exp(logs).sum(0)


def pendulum(X):
    """Its angle over 10 seconds, while its string is let out, so that its period drifts."""
    lengthening, length, damping, start = X.T

    def slope(t, state):
        now = length * (1 + lengthening * t)
        return state[1], -(damping + 2 * length * lengthening / now) * state[1] - 9.81 / now * state[0]

    return paths(slope, [start, 0], 10)[0]


def steady_pendulum(X):
    _, length, damping, start = X.T[:, :, None]
    rate = np.sqrt(9.81 / length - damping**2 / 4)
    t = 10 * TIMES
    return start * np.exp(-damping * t / 2) * (np.cos(rate * t) + damping / (2 * rate) * np.sin(rate * t))


def _known(simulate, ranges, column, function):
    return from_numpy(simulate, ranges, [({column: 0.0}, function)])


CURVES = {
    "Epidemic curve": _known(
        epidemic,
        [(0, 0.6), (0.05, 0.25), (0.005, 0.05), (0, 0.05)],
        0,
        lambda X: X[:, 2:3] * np.exp(-30 * TIMES * X[:, 1:2]),
    ),
    "Drug level curve": _known(drug_level, [(2, 10), (0.6, 3), (0.05, 0.4), (0, 1.5), (0.5, 5)], 3, linear_drug_level),
    "Spring's motion": _known(spring, [(0, 1), (0.1, 0.8), (1, 3), (0.3, 1.2)], 0, linear_spring),
    "Prey curve": _known(
        prey,
        [(0, 1), (0.2, 0.8), (0.1, 0.5), (0.3, 1), (0.5, 2)],
        0,
        lambda X: X[:, 4:] * np.exp(4 * TIMES * X[:, 1:2]),
    ),
    "Invasion field": _known(invasion, [(0, 6), (0.01, 0.2), (0.02, 0.3), (0, 0.9)], 0, diffusion_only),
    "Resonance curve": _known(resonance, [(0, 0.2), (0.7, 1.2), (0.05, 0.2), (0.1, 0.3)], 0, resonance),
    "Travelling front": _known(
        travelling_front, [(0, 1.5), (0.25, 0.75), (0.001, 0.006), (0.5, 2)], 0, travelling_front
    ),
    "Drifting oscillation": _known(pendulum, [(0, 0.06), (2, 4), (0.05, 0.4), (0.1, 0.3)], 0, steady_pendulum),
}
