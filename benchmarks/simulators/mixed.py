"""Functions of continuous inputs and categories. A row holds each category as the place of its level.

The levels are in no helpful order. The names are those of the papers on kriging with categories that use them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.stats import qmc


class Mixed(NamedTuple):
    function: Callable[..., np.ndarray]
    """Of the continuous columns, and then the places."""
    continuous: list[tuple[float, float]]
    counts: list[int]

    @property
    def bounds(self):
        return np.array([*self.continuous, *((0, count - 1) for count in self.counts)], dtype=float).T

    @property
    def levels(self):
        first = len(self.continuous)
        return {first + k: [f"level {place}" for place in range(count)] for k, count in enumerate(self.counts)}

    def from_unit(self, unit):
        first = len(self.continuous)
        (lower, upper) = self.bounds
        X = lower + unit * (upper - lower)
        X[:, first:] = np.floor(unit[:, first:] * self.counts)
        return X

    def design(self, runs, seed):
        return self.from_unit(
            qmc.LatinHypercube(self.bounds.shape[1], seed=seed, optimization="random-cd").random(runs)
        )

    def simulate(self, X):
        first = len(self.continuous)
        return self.function(*X[:, :first].T, *X[:, first:].T.round().astype(int))


def pick(places, *values):
    return np.array(values)[places]


def beam(length, height, section):
    inertia = pick(section, 0.0491, 0.0833, 0.0449, 0.0633, 0.0373, 0.0167)
    return length**3 / (3e9 * height**4 * inertia)


def borehole(radius, upper_flow, upper_head, lower_flow, length, conductivity, well, aquifer):
    well = pick(well, 0.1, 0.05, 0.15)
    lower_head = pick(aquifer, 740, 820, 700, 780)
    log = np.log(radius / well)
    resistance = 1 + 2 * length * upper_flow / (log * well**2 * conductivity) + upper_flow / lower_flow
    return 2 * np.pi * upper_flow * (upper_head - lower_head) / (log * resistance)


def waves(x, y, kind):
    """Its second level moves against the others."""
    return pick(kind, 1, -1, 1) * np.cos(pick(kind, 3.4, 3.5, 3.6) * np.pi * x / 2) * (1 + y) + 0.3 * y


def branin(x, level):
    y = pick(level, 10, 0, 15, 5)
    return (y - 5.1 * x**2 / (4 * np.pi**2) + 5 * x / np.pi - 6) ** 2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(x) + 10


def reactor(temperature, time, feed, catalyst, solvent):
    energy = pick(catalyst, 52, 47, 58, 50, 55)
    rate = pick(catalyst, 1.0, 0.6, 2.0, 1.4, 0.8) * np.exp(energy / 8.314e-3 * (1 / 350 - 1 / temperature))
    loss = pick(solvent, 0.2, 0.05, 0.4) * np.exp((temperature - 350) / 40)
    return feed * rate / (rate + loss) * -np.expm1(-(rate + loss) * time)


def apart(x, y, z, kind):
    """Each level has a formula of its own, beside a common part."""
    own = np.choose(kind, [np.sin(4 * x), x * y * 2, np.exp(-3 * y), (x - z) ** 2])
    return own + np.cos(2 * x + y) + z


def circuit(base, divider, first, second, feedback, transistor):
    feedback = pick(feedback, 1.2, 2.9, 0.5, 2.1)
    gain = pick(transistor, 150, 50, 300, 100, 250, 200)
    voltage = 12 * divider / (base + divider)
    load = gain * (second + 9)
    return ((voltage + 0.74) * load + 11.35 * feedback + 0.74 * feedback * load / first) / (load + feedback)


def piston(mass, area, volume, ambient, gas, pressure, spring):
    pressure = pick(pressure, 1e5, 9e4, 1.1e5)
    spring = pick(spring, 3000, 1000, 5000, 2000, 4000)
    force = pressure * area + 19.62 * mass - spring * volume / area
    energy = pressure * volume * ambient / gas
    moved = area / (2 * spring) * (np.sqrt(force**2 + 4 * spring * energy) - force)
    return 2 * np.pi * np.sqrt(mass / (spring + area**2 * energy / moved**2))


def goldstein(x, level):
    y = pick(level, 0, -2, 1, 2, -1)
    first = 1 + (x + y + 1) ** 2 * (19 - 14 * x + 3 * x**2 - 14 * y + 6 * x * y + 3 * y**2)
    return np.log(first * (30 + (2 * x - 3 * y) ** 2 * (18 - 32 * x + 12 * x**2 + 48 * y - 36 * x * y + 27 * y**2)))


def exchanger(units, ratio, inlet, arrangement):
    parallel = -np.expm1(-units * (1 + ratio)) / (1 + ratio)
    counter = -np.expm1(-units * (1 - ratio)) / (1 - ratio * np.exp(-units * (1 - ratio)))
    cross = -np.expm1(units**0.22 / ratio * np.expm1(-ratio * units**0.78))
    shell = 2 / (1 + ratio + np.hypot(1, ratio) / np.tanh(units * np.hypot(1, ratio) / 2))
    return inlet * np.choose(arrangement, [cross, parallel, counter, shell])


def column(length, radius, wall, material, ends):
    """The load at which a tube fails, by Rankine's formula."""
    stiffness = pick(material, 200e3, 70e3, 110e3, 45e3, 120e3)
    strength = pick(material, 350, 270, 880, 160, 200)
    buckling = np.pi**3 * stiffness * radius**3 * wall / (pick(ends, 1.0, 0.5, 2.0, 0.7) * length) ** 2
    return 1 / (1 / buckling + 1 / (2 * np.pi * radius * wall * strength))


def ringing(frequency, time, offset, damper, drive):
    damping = pick(damper, 0.3, 0.05, 0.6, 0.15)
    phase = pick(drive, 0.0, 1.0, 0.4)
    return offset + np.exp(-damping * frequency * time) * np.cos(frequency * time + phase)


def settling(diameter, temperature, roundness, grain, fluid):
    """The speed at which a grain sinks, by Ferguson and Church's formula."""
    density = pick(fluid, 1000, 1120, 850)
    viscosity = pick(fluid, 1.0, 4.0, 12.0) * 1e-3 * np.exp((20 - temperature) / 40) / density
    weight = 9.81 * (pick(grain, 2650, 1400, 7800, 3900, 5200) / density - 1)
    size = diameter / 1000
    return weight * size**2 / (18 * viscosity / roundness + np.sqrt(0.3 * weight * size**3) / roundness**2)


TUNING = {
    "Beam": Mixed(beam, [(10, 20), (1, 2)], [6]),
    "Borehole": Mixed(
        borehole, [(100, 5e4), (63070, 115600), (990, 1110), (63.1, 116), (1120, 1680), (9855, 12045)], [3, 4]
    ),
    "Waves": Mixed(waves, [(0, 1), (0, 1)], [3]),
    "Branin": Mixed(branin, [(-5, 10)], [4]),
    "Reactor": Mixed(reactor, [(320, 380), (0.5, 3), (1, 2)], [5, 3]),
    "Apart": Mixed(apart, [(0, 1)] * 3, [4]),
    "Column": Mixed(column, [(500, 3000), (10, 30), (1, 4)], [5, 4]),
}
HELD_OUT = {
    "Circuit": Mixed(circuit, [(50, 150), (25, 70), (1.2, 2.5), (0.25, 1.2)], [4, 6]),
    "Piston": Mixed(piston, [(30, 60), (0.005, 0.02), (0.002, 0.01), (290, 296), (340, 360)], [3, 5]),
    "Goldstein and Price": Mixed(goldstein, [(-2, 2)], [5]),
    "Heat exchanger": Mixed(exchanger, [(0.2, 5), (0.1, 0.95), (20, 80)], [4]),
    "Settling": Mixed(settling, [(0.1, 2), (5, 40), (0.6, 1)], [5, 3]),
    "Ringing": Mixed(ringing, [(1, 2.5), (0.5, 2), (0, 1)], [4, 3]),
}
MIXED = TUNING | HELD_OUT
