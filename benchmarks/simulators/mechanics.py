"""Flight, orbits and vibration."""

import numpy as np

from simulators.problem import from_numpy
from simulators.solvers import final_state, root, state_after


def projectile(X):
    """Height after 2 s under quadratic drag."""
    speed, angle, drag, wind = X.T

    def slope(t, state):
        _, across, up = state
        air = np.hypot(across - wind, up)
        return up, -drag * air * (across - wind), -9.81 - drag * air * up

    return final_state(slope, [0, speed * np.cos(angle), speed * np.sin(angle)], 2.0)[0]


def projectile_in_vacuum(X):
    return 2 * X[:, 0] * np.sin(X[:, 1]) - 2 * 9.81


def duffing(X):
    """Displacement at time 3 of a damped spring with a cubic term."""
    cubic, damping, frequency, start = X.T

    def slope(t, state):
        x, v = state
        return v, -2 * damping * v - frequency**2 * x - cubic * x**3

    return final_state(slope, [start, 0], 3.0)[0]


def linear_spring(X):
    _, damping, frequency, start = X.T
    damped = np.sqrt(frequency**2 - damping**2)
    return start * np.exp(-3 * damping) * (np.cos(3 * damped) + damping / damped * np.sin(3 * damped))


def true_anomaly(X):
    """The angle from periapsis, by Kepler's equation."""
    mean_anomaly, eccentricity = X.T
    half = root(lambda angle: angle - eccentricity * np.sin(angle) - mean_anomaly, -1.0, 4.0) / 2
    return 2 * np.arctan2(np.sqrt(1 + eccentricity) * np.sin(half), np.sqrt(1 - eccentricity) * np.cos(half))


def circular_anomaly(X):
    return X[:, 0].copy()


def rocket(X):
    """The speed at burnout of a sounding rocket that climbs through an exponential atmosphere."""
    dry_mass, propellant, exhaust_speed, burn_time, drag, diameter, ground_density, scale_height = X.T
    flow = propellant / burn_time

    def slope(height, speed, mass):
        resistance = np.pi / 8 * diameter**2 * drag * ground_density * np.exp(-height / scale_height) * speed**2
        return speed, (flow * exhaust_speed - resistance) / mass - 9.81, -flow

    return state_after(burn_time, slope, [0, 0, dry_mass + propellant])[1]


def rocket_in_vacuum(X):
    dry_mass, propellant, exhaust_speed, burn_time = X.T[:4]
    return exhaust_speed * np.log1p(propellant / dry_mass) - 9.81 * burn_time


def tuned_mass_damper(X):
    """The steady amplitude of a forced structure with an absorber, over its static deflection."""
    mass_ratio, forcing, tuning, damping, absorber_damping = X.T
    link = tuning**2 + 2j * absorber_damping * tuning * forcing
    absorber = mass_ratio * forcing**2 * link / (link - forcing**2)
    return 1 / np.abs(1 - forcing**2 + 2j * damping * forcing - absorber)


def bare_structure(X):
    _, forcing, _, damping, _ = X.T
    return 1 / np.hypot(1 - forcing**2, 2 * damping * forcing)


# fmt: off
PROBLEMS = {
    "Projectile": from_numpy(
        projectile, [(10, 50), (0.2, 1.4), (0, 0.05), (-10, 10)], [({2: 0}, projectile_in_vacuum)]),
    "Duffing spring": from_numpy(duffing, [(0, 1), (0, 0.4), (1, 2), (0.2, 1.5)], [({0: 0}, linear_spring)]),
    "Kepler orbit": from_numpy(true_anomaly, [(0, np.pi), (0, 0.9)], [({1: 0}, circular_anomaly)]),
    "Rocket": from_numpy(
        rocket, [(20, 80), (20, 100), (1800, 2600), (5, 25), (0, 0.8), (0.15, 0.35), (1, 1.3), (7000, 9000)],
        [({4: 0}, rocket_in_vacuum)]),
    "Tuned mass damper": from_numpy(
        tuned_mass_damper, [(0, 0.1), (0.7, 1.3), (0.85, 1.05), (0.02, 0.1), (0.05, 0.25)],
        [({0: 0}, bare_structure)]),
}
# fmt: on
