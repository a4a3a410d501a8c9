"""Pipes, shocks and fins."""

import numpy as np
from scipy.special import lambertw, softmax

from simulators.problem import from_numpy
from simulators.solvers import final_state, root

STEFAN_BOLTZMANN = 5.670e-8


def pipe_friction(X):
    """The Darcy friction factor, by Colebrook's equation."""
    reynolds, roughness = X.T
    return root(lambda x: x + 2 * np.log10(roughness / 3.7 + 2.51 * x / reynolds), 1.0, 30.0) ** -2


def smooth_pipe_friction(X):
    scale = 2 / np.log(10)
    return (scale * lambertw(X[:, 0] / (2.51 * scale)).real) ** -2


def burgers(X):
    """The velocity of a sine wave that steepens into a viscous shock, by the Cole-Hopf transform."""
    position, time, viscosity = X.T
    offsets = np.linspace(-14, 14, 1401)[:, None]
    phase = np.pi * (position - np.sqrt(4 * viscosity * time) * offsets)
    return -(softmax(-(offsets**2) - np.cos(phase) / (2 * np.pi * viscosity), 0) * np.sin(phase)).sum(0)


def initial_wave(X):
    return -np.sin(np.pi * X[:, 0])


def radiating_fin(X):
    """The heat that a metre of straight fin with an insulated tip loses by convection and radiation."""
    length, thickness, conductivity, convection, emissivity, base, air, walls = X.T

    def at_base(tip):
        def slope(_, state):
            temperature, heat = np.minimum(state[0], 2 * base), state[1]  # The cap keeps bad guesses finite.
            loss = convection * (temperature - air) + emissivity * STEFAN_BOLTZMANN * (temperature**4 - walls**4)
            return length * heat / (conductivity * thickness), 2 * length * loss

        return final_state(slope, [tip, 0], 1.0)

    return at_base(root(lambda tip: at_base(tip)[0] - base, np.minimum(air, walls), base))[1]


def convecting_fin(X):
    length, thickness, conductivity, convection, _, base, air, _ = X.T
    decay = np.sqrt(2 * convection / (conductivity * thickness))
    return conductivity * thickness * decay * (base - air) * np.tanh(decay * length)


# fmt: off
PROBLEMS = {
    "Pipe friction": from_numpy(pipe_friction, [(4e3, 1e6), (0, 0.05)], [({1: 0}, smooth_pipe_friction)]),
    "Burgers shock": from_numpy(burgers, [(-1, 1), (0, 1), (0.01, 0.2)], [({1: 0}, initial_wave)]),
    "Radiating fin": from_numpy(
        radiating_fin, [(0.02, 0.1), (0.001, 0.005), (15, 400), (5, 100), (0, 1), (400, 900), (280, 320), (250, 350)],
        [({4: 0}, convecting_fin)]),
}
# fmt: on
