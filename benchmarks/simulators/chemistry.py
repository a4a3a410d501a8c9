"""Kinetics, equilibria and reactors."""

import numpy as np
from scipy.special import exprel

from simulators.problem import from_numpy
from simulators.solvers import final_state, root, state_after

GAS_CONSTANT = 8.314
WATER_PRODUCT = 1e-14


def catalyst_pellet(X):
    """The effectiveness factor of a slab with Langmuir kinetics and a film outside it."""
    thiele, adsorption, biot = X.T

    def surface(log_centre):
        def slope(_, state):
            level, gradient = state
            return gradient, thiele**2 * level / (1 + adsorption * np.exp(log_centre) * level)

        return np.exp(log_centre) * final_state(slope, [np.ones(len(X)), 0], 1.0)

    def excess(log_centre):
        level, gradient = surface(log_centre)
        return level + gradient / biot - 1

    return surface(root(excess, -20.0, 0.0))[1] * (1 + adsorption) / thiele**2


def first_order_pellet(X):
    thiele, _, biot = X.T
    return 1 / (thiele / np.tanh(thiele) + thiele**2 / biot)


def titration(X):
    """The pH of a weak acid mixed with a strong base."""
    acid, base, pKa = X.T
    return root(lambda pH: acid / (1 + 10 ** (pKa - pH)) + WATER_PRODUCT * 10**pH - 10**-pH - base, 0.0, 14.0)


def acid_without_base(X):
    """The largest root of the charge balance, a cubic in the hydrogen ions."""
    acid, _, pKa = X.T
    Ka = 10**-pKa
    linear = -Ka * acid - WATER_PRODUCT
    p = linear - Ka**2 / 3
    q = 2 * Ka**3 / 27 - Ka * linear / 3 - Ka * WATER_PRODUCT
    radius = 2 * np.sqrt(-p / 3)
    return -np.log10(radius * np.cos(np.arccos(3 * q / (p * radius)) / 3) - Ka / 3)


def compressibility(X):
    """Peng and Robinson's compressibility factor above the critical point, from reduced temperature and pressure."""
    temperature, pressure, acentric = X.T
    alpha = (1 + (0.37464 + 1.54226 * acentric - 0.26992 * acentric**2) * (1 - np.sqrt(temperature))) ** 2
    A = 0.45724 * alpha * pressure / temperature**2
    B = 0.0778 * pressure / temperature
    return root(lambda Z: 1 - 1 / (Z - B) + A / (Z**2 + 2 * B * Z - B**2), B, 5.0)


def arrhenius(rate_at_320, activation, temperature):
    return rate_at_320 * np.exp(activation / GAS_CONSTANT * (1 / 320 - 1 / temperature))


def batch_reactor(X):
    """The conversion of an exothermic first-order reaction, which can run away from its cooling jacket."""
    rate, activation, jacket, adiabatic_rise, cooling, minutes = X.T

    def slope(log_left, temperature):
        constant = arrhenius(rate, activation, temperature)
        return -constant, adiabatic_rise * constant * np.exp(log_left) - cooling * (temperature - jacket)

    return -np.expm1(state_after(minutes, slope, [0, jacket])[0])


def isothermal_reactor(X):
    rate, activation, jacket, _, _, minutes = X.T
    return -np.expm1(-arrhenius(rate, activation, jacket) * minutes)


def consecutive_reactions(X):
    """The intermediate R of A + B -> R, R + B -> S."""
    first_rate, second_rate, start_a, start_b, hours = X.T

    def slope(a, b, r):
        made = first_rate * a * b
        lost = second_rate * r * b
        return -made, -made - lost, made - lost

    return state_after(hours, slope, [start_a, start_b, 0])[2]


def single_reaction(X):
    rate, _, a, b, hours = X.T
    progress = rate * hours * exprel(rate * hours * (b - a))
    return a * b * progress / (1 + b * progress)


# fmt: off
PROBLEMS = {
    "Catalyst pellet": from_numpy(catalyst_pellet, [(0.1, 10), (0, 10), (1, 100)], [({1: 0}, first_order_pellet)]),
    "Titration": from_numpy(titration, [(0.05, 0.15), (0, 0.1), (3, 8)], [({1: 0}, acid_without_base)]),
    "Real gas": from_numpy(compressibility, [(1.05, 3), (0, 10), (0, 0.4)], [({1: 0}, 1.0)]),
    "Batch reactor": from_numpy(
        batch_reactor, [(0.002, 0.05), (5e4, 9e4), (300, 330), (0, 100), (0.05, 0.5), (10, 60)],
        [({3: 0}, isothermal_reactor)]),
    "Consecutive reactions": from_numpy(
        consecutive_reactions, [(0.1, 5), (0, 2), (0.5, 2), (0.5, 3), (0, 4)],
        [({1: 0}, single_reaction), ({4: 0}, 0.0)]),
}
# fmt: on
