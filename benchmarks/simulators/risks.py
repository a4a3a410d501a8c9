"""Simulators whose inputs are uncertain. A large output is a failure."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import stats


class Risk(NamedTuple):
    function: Callable[..., np.ndarray]
    inputs: list[Any]

    def simulate(self, X):
        return self.function(*np.asarray(X).T)

    def from_normal(self, normal):
        return np.column_stack([own.ppf(stats.norm.cdf(z)) for own, z in zip(self.inputs, normal.T, strict=True)])

    @property
    def bounds(self):
        """Five standard deviations to each side, on a normal scale."""
        return self.from_normal(np.array([[-5.0], [5.0]]).repeat(len(self.inputs), 1))


def lognormal(median, scatter):
    return stats.lognorm(scatter, scale=median)


def cantilever(stiffness, sideways, down, width):
    return 4e6 / (stiffness * width * 4) * np.hypot(down / 16, sideways / width**2)


def pulse(mass, first, second, strength, force, duration):
    frequency = np.sqrt((first + second) / mass)
    return np.abs(2 * force / (mass * frequency**2) * np.sin(frequency * duration / 2)) - 3 * strength


def bowed(x, y, z):
    return x + 0.15 * y**2 + 0.5 * np.sin(z)


def short_column(strength, moment, load):
    return 4 * moment / (5 * 15**2 * strength) + (load / (5 * 15 * strength)) ** 2


def crack(size, stress, rate, exponent):
    """Minus the logarithm of the cycles to failure, by Paris' law."""
    cycles = (size ** (1 - exponent / 2) - 0.05 ** (1 - exponent / 2)) / (exponent / 2 - 1)
    return -np.log(cycles / (rate * (1.12 * stress * np.sqrt(np.pi)) ** exponent))


def footing(cohesion, friction, weight, width, load):
    angle = np.radians(friction)
    depth = np.exp(np.pi * np.tan(angle)) * np.tan(np.pi / 4 + angle / 2) ** 2
    bearing = cohesion * (depth - 1) / np.tan(angle) + weight * (depth + width * (depth + 1) * np.tan(angle))
    return load / (width * bearing)


def roof(load, span, steel, concrete, steel_stiffness, concrete_stiffness):
    return load * span**2 / 2 * (3.81 / (concrete * concrete_stiffness) + 1.13 / (steel * steel_stiffness))


def concrete_beam(area, yielding, depth, shape, width, strength, moment):
    return moment - area * yielding * depth + shape * (area * yielding) ** 2 / (width * strength)


def flood(flow, roughness, downstream, upstream, dyke, bank, length, width):
    return downstream + (flow / (width * roughness * np.sqrt((upstream - downstream) / length))) ** 0.6 - dyke - bank


def portal_frame(first, second, third, fourth, fifth, wind, weight):
    """It collapses by whichever of three mechanisms is weakest, so its margin has kinks."""
    sway = first + second + fourth + fifth - 5 * wind
    beam = second + 2 * third + fourth - 5 * weight
    combined = first + 2 * third + 2 * fourth + fifth - 5 * wind - 5 * weight
    return -np.minimum.reduce([sway, beam, combined])


def mounted_equipment(mass, own_mass, stiffness, own_stiffness, damping, own_damping, capacity, shaking):
    """The peak force in a light oscillator on a heavy one, under white noise. It has a ridge where they resonate."""
    frequency = np.sqrt(stiffness / mass)
    own_frequency = np.sqrt(own_stiffness / own_mass)
    mean_frequency = (frequency + own_frequency) / 2
    mean_damping = (damping + own_damping) / 2
    tuning = (frequency - own_frequency) / mean_frequency
    alone = np.pi * shaking / (4 * own_damping * own_frequency**3)
    coupling = damping * own_damping * (4 * mean_damping**2 + tuning**2) + own_mass / mass * mean_damping**2
    drive = (damping * frequency**3 + own_damping * own_frequency**3) * frequency / (4 * mean_frequency**4)
    return 3 * own_stiffness * np.sqrt(alone * own_damping * drive / coupling) - capacity


def four_branches(x, y):
    curved = 3 + 0.1 * (x - y) ** 2 - np.abs(x + y) / np.sqrt(2)
    return -np.minimum(curved, 7 / np.sqrt(2) - np.abs(x - y))


normal = stats.norm
FOUR_BRANCHES = Risk(four_branches, [normal(), normal()])
TUNING = {
    "Cantilever": Risk(cantilever, [normal(2.9e7, 1.45e6), normal(500, 90), normal(1000, 100), lognormal(2.5, 0.04)]),
    "Pulse": Risk(
        pulse, [normal(*own) for own in [(1, 0.05), (1, 0.1), (0.1, 0.01), (0.5, 0.05), (1, 0.18), (1, 0.18)]]
    ),
    "Bowed": Risk(bowed, [normal()] * 3),
}
HELD_OUT = {
    "Short column": Risk(short_column, [lognormal(5, 0.1), normal(2000, 380), normal(500, 95)]),
    "Crack": Risk(crack, [lognormal(1e-3, 0.3), lognormal(60, 0.1), lognormal(1e-11, 0.3), normal(3, 0.06)]),
    "Footing": Risk(
        footing, [lognormal(20, 0.25), normal(28, 2.5), normal(18, 1), normal(2, 0.05), stats.gumbel_r(500, 60)]
    ),
    "Roof": Risk(
        roof,
        [lognormal(*own) for own in [(2e4, 0.07), (12, 0.01), (1e-3, 0.06), (0.04, 0.12), (1e11, 0.06), (2e10, 0.06)]],
    ),
    "Concrete beam": Risk(
        concrete_beam,
        [
            lognormal(*own)
            for own in [(1260, 0.05), (300, 0.1), (770, 0.05), (0.59, 0.1), (250, 0.05), (25, 0.18), (1e8, 0.2)]
        ],
    ),
    "Flood": Risk(
        flood,
        [
            lognormal(1200, 0.35),
            lognormal(30, 0.2),
            normal(50, 0.3),
            normal(55, 0.3),
            normal(8, 0.3),
            normal(55.5, 0.15),
        ]
        + [normal(5000, 4), normal(300, 2)],
    ),
    "Portal frame, three regions": Risk(
        portal_frame, [lognormal(135, 0.1)] * 5 + [lognormal(50, 0.2), lognormal(55, 0.2)]
    ),
    "Mounted equipment, a resonance": Risk(
        mounted_equipment,
        [
            lognormal(*own)
            for own in [
                (1.5, 0.1),
                (0.01, 0.1),
                (1, 0.2),
                (0.01, 0.2),
                (0.05, 0.4),
                (0.02, 0.5),
                (21.5, 0.1),
                (100, 0.1),
            ]
        ],
    ),
}
RISKS = TUNING | HELD_OUT
