"""Cosmology, optics, reactors, structures and flight."""

import numpy as np
from scipy.integrate import quad_vec

from simulators.problem import from_numpy
from simulators.solvers import final_state, state_after

GLASS = 1.52
AIR_DENSITY, SCALE_HEIGHT = 1.225, 7200.0


def luminosity_distance(X):
    """In Hubble lengths, for any curvature."""
    matter, dark_energy, state, redshift = X.T
    curvature = 1 - matter - dark_energy

    def rate(share):
        size = 1 + share * redshift
        return redshift / np.sqrt(matter * size**3 + curvature * size**2 + dark_energy * size ** (3 + 3 * state))

    comoving = quad_vec(rate, 0, 1, epsrel=1e-12)[0]
    return (1 + redshift) * comoving * np.sinc(np.sqrt(-curvature + 0j) * comoving / np.pi).real


def mattig_distance(X):
    matter, _, _, redshift = X.T
    return 2 * (matter * redshift + (matter - 2) * (np.sqrt(1 + matter * redshift) - 1)) / matter**2


def _through_layer(admittance, index, thickness, wavelength):
    phase = 2 * np.pi * index * thickness / wavelength
    below = np.cos(phase) + 1j * admittance * np.sin(phase) / index
    return (admittance * np.cos(phase) + 1j * index * np.sin(phase)) / below


def coating(X):
    """The reflectance of two films on glass, of which the lower absorbs."""
    top_index, top, lower_index, lower, extinction, wavelength = X.T
    admittance = _through_layer(GLASS, lower_index - 1j * extinction, lower, wavelength)
    admittance = _through_layer(admittance, top_index, top, wavelength)
    return np.abs((1 - admittance) / (1 + admittance)) ** 2


def single_film(X):
    index, thickness, _, _, _, wavelength = X.T
    upper = (1 - index) / (1 + index)
    lower = (index - GLASS) / (index + GLASS)
    echo = lower * np.exp(-4j * np.pi * index * thickness / wavelength)
    return np.abs((upper + echo) / (1 + upper * echo)) ** 2


def reactor_power(X):
    """After a step in reactivity, in dollars, by the prompt-jump approximation with temperature feedback."""
    step, decay, feedback, cooling, seconds = X.T

    def power(precursors, heat):
        return precursors / (1 - step + feedback * heat)

    def slope(precursors, heat):
        return decay * (power(precursors, heat) - precursors), power(precursors, heat) - 1 - cooling * heat

    return power(*state_after(seconds, slope, [np.ones(len(X)), 0]))


def power_without_feedback(X):
    step, decay, _, _, seconds = X.T
    return np.exp(decay * seconds * step / (1 - step)) / (1 - step)


def beam_on_springs(X):
    """The deflection under a load on a compressed beam that rests on an elastic foundation."""
    thrust, foundation, place, span, rigidity = X.T[:, :, None]
    waves = np.pi * np.arange(1, 1501) / span
    stiffness = rigidity * waves**4 - thrust * waves**2 + foundation
    return (2 / span * np.sin(waves * place * span) ** 2 / stiffness).sum(1)


def beam_column(X):
    thrust, _, place, span, rigidity = X.T
    wave = np.sqrt(thrust / rigidity)
    left = place * span
    right = (1 - place) * span
    return (np.sin(wave * left) * np.sin(wave * right) / (wave * np.sin(wave * span)) - left * right / span) / thrust


def entry_speed(X):
    """Of a capsule that falls steeply from space to some altitude, with lift."""
    speed, angle, ballistic, lift, altitude = X.T
    air_mass = AIR_DENSITY * SCALE_HEIGHT * np.exp(-altitude / SCALE_HEIGHT) / (2 * ballistic)

    def slope(_, state):
        return -air_mass * state[0] / np.sin(state[1]), -lift * air_mass / np.sin(state[1])

    return final_state(slope, [speed, angle], 1.0)[0]


def ballistic_speed(X):
    speed, angle, ballistic, _, altitude = X.T
    air_mass = AIR_DENSITY * SCALE_HEIGHT * np.exp(-altitude / SCALE_HEIGHT) / (2 * ballistic)
    return speed * np.exp(-air_mass / np.sin(angle))


# fmt: off
PROBLEMS = {
    "Luminosity distance": from_numpy(
        luminosity_distance, [(0.15, 0.6), (0, 1), (-1.3, -0.6), (0.1, 3)], [({1: 0}, mattig_distance)]),
    "Optical coating": from_numpy(
        coating, [(1.3, 2.1), (40, 130), (1.6, 2.4), (0, 80), (0, 0.3), (450, 700)], [({3: 0}, single_film)]),
    "Reactor transient": from_numpy(
        reactor_power, [(0.05, 0.5), (0.05, 0.12), (0, 0.03), (0.02, 0.3), (2, 25)],
        [({2: 0}, power_without_feedback)]),
    "Beam on springs": from_numpy(
        beam_on_springs, [(0.5, 5), (0, 200), (0.15, 0.5), (0.8, 1.2), (1, 2)], [({1: 0}, beam_column)]),
    "Atmospheric entry": from_numpy(
        entry_speed, [(6, 11), (0.6, 1.2), (250, 900), (0, 0.3), (26e3, 45e3)], [({3: 0}, ballistic_speed)]),
}
# fmt: on
