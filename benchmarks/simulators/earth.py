"""Water, ice, soil and climate."""

import numpy as np
from scipy.integrate import quad_vec
from scipy.special import exp1, exprel

from simulators.problem import from_numpy
from simulators.solvers import root, state_after

ICE_CONDUCTIVITY, SNOW_CONDUCTIVITY = 2.2, 0.3
ICE_PER_JOULE_DAY = 86400 / 3.07e8
"""The metres of ice that one watt per square metre makes in a day."""


def infiltration(X):
    """The centimetres of ponded water that a soil takes in, by Green and Ampt's equation."""
    conductivity, suction, deficit, hours = X.T
    storage = suction * deficit + 1e-300
    return root(lambda depth: depth - storage * np.log1p(depth / storage) - conductivity * hours, 0.0, 100.0)


def oxygen_deficit(X):
    """Downstream of an outfall, when the waste also settles at a rate that goes as its square."""
    waste, decay, aeration, settling, first_deficit, days = X.T

    def slope(waste, deficit):
        return -decay * waste - settling * waste**2, decay * waste - aeration * deficit

    return state_after(days, slope, [waste, first_deficit])[1]


def streeter_phelps(X):
    waste, decay, aeration, _, first_deficit, days = X.T
    return np.exp(-aeration * days) * (first_deficit + decay * waste * days * exprel((aeration - decay) * days))


def warming(X):
    """Of the surface after a step in forcing, with a deep ocean and a feedback that weakens as it warms."""
    forcing, feedback, weakening, exchange, surface_capacity, deep_capacity, years = X.T

    def slope(surface, deep):
        uptake = exchange * (surface - deep)
        imbalance = forcing - feedback * surface + weakening * surface**2
        return (imbalance - uptake) / surface_capacity, uptake / deep_capacity

    return state_after(years, slope, [0 * forcing, 0])[0]


def warming_without_ocean(X):
    forcing, feedback, weakening, _, capacity, _, years = X.T
    gap = np.sqrt(feedback**2 - 4 * weakening * forcing)
    return 2 * forcing / (feedback + gap / np.tanh(gap * years / (2 * capacity)))


def drawdown(X):
    """Beside a well in a leaky aquifer, by Hantush's integral, for 1,000 cubic metres a day."""
    transmissivity, storativity, distance, days, leakance = X.T

    def rate(share):
        spread = distance**2 * storativity / (4 * transmissivity * days * share)
        return np.exp(-spread - leakance * days * share / storativity) / share

    return 1000 / (4 * np.pi * transmissivity) * quad_vec(rate, 0, 1, epsrel=1e-11)[0]


def theis_drawdown(X):
    transmissivity, storativity, distance, days, _ = X.T
    return 1000 / (4 * np.pi * transmissivity) * exp1(distance**2 * storativity / (4 * transmissivity * days))


def _friction_safety(plane, friction, shaking):
    return np.tan(friction) / np.tan(plane + np.arctan(shaking))


def slope_safety(X):
    """The least factor of safety of a wedge that slides on a plane, in an earthquake."""
    cohesion, friction, angle, height, unit_weight, shaking = X.T

    def safety(plane):
        weight = unit_weight * height**2 / 2 * np.sin(angle - plane) / (np.sin(angle) * np.sin(plane))
        driving = weight * (np.sin(plane) + shaking * np.cos(plane))
        return cohesion * height / np.sin(plane) / driving + _friction_safety(plane, friction, shaking)

    return safety(root(lambda plane: safety(plane + 1e-20j).imag, 0.01, angle - 1e-12))


def cohesionless_safety(X):
    _, friction, angle, _, _, shaking = X.T
    return _friction_safety(angle, friction, shaking)


def lake_ice(X):
    """Its thickness under snow, while the water below brings heat."""
    frost, snow, transfer, water_heat, days = X.T

    def slope(ice):
        resistance = ice / ICE_CONDUCTIVITY + snow / SNOW_CONDUCTIVITY + 1 / transfer
        return [ICE_PER_JOULE_DAY * (frost / resistance - water_heat)]

    return state_after(days, slope, [0 * frost])[0]


def stefan_ice(X):
    frost, snow, transfer, _, days = X.T
    cover = ICE_CONDUCTIVITY * (snow / SNOW_CONDUCTIVITY + 1 / transfer)
    return np.sqrt(cover**2 + 2 * ICE_CONDUCTIVITY * ICE_PER_JOULE_DAY * frost * days) - cover


# fmt: off
PROBLEMS = {
    "Infiltration": from_numpy(
        infiltration, [(0.1, 3), (0, 30), (0.1, 0.4), (0.5, 6)], [({1: 0}, lambda X: X[:, 0] * X[:, 3])]),
    "Oxygen sag": from_numpy(
        oxygen_deficit, [(5, 30), (0.1, 0.6), (0.2, 1.5), (0, 0.05), (0, 3), (0.5, 8)], [({3: 0}, streeter_phelps)]),
    "Global warming": from_numpy(
        warming, [(2, 6), (0.9, 1.8), (0, 0.03), (0, 1.2), (5, 12), (50, 200), (5, 150)],
        [({3: 0}, warming_without_ocean)]),
    "Leaky aquifer": from_numpy(
        drawdown, [(100, 1000), (2e-4, 2e-3), (20, 200), (0.1, 2), (0, 3e-3)], [({4: 0}, theis_drawdown)]),
    "Slope stability": from_numpy(
        slope_safety, [(0, 30), (0.35, 0.7), (0.5, 1.1), (5, 20), (16, 22), (0, 0.25)],
        [({0: 0}, cohesionless_safety)]),
    "Lake ice": from_numpy(lake_ice, [(8, 25), (0, 0.25), (5, 25), (0, 7), (10, 120)], [({3: 0}, stefan_ice)]),
}
# fmt: on
