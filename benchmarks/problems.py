"""Every simulator by name. `PHYSICAL` have a natural boundary, and `HELD_OUT` of those play no part in tuning."""

import numpy as np
from simulators import biology, chemistry, circuits, earth, finance, heat_and_fluids, mechanics, physics, society
from simulators.problem import Problem, from_numpy

from gpytorch_kb.test_functions import Arabidopsis, Borehole, Toy2D, Toy3D


def packaged(problem):
    return Problem(lambda X: problem(X).numpy(), problem.bounds.numpy(), problem.boundaries)


def otl_circuit(X):
    Rb1, Rb2, Rf, Rc1, Rc2, gain = X.T
    load = gain * (Rc2 + 9)
    return ((12 * Rb2 / (Rb1 + Rb2) + 0.74) * load + 11.35 * Rf + 0.74 * Rf * load / Rc1) / (load + Rf)


def piston(X):
    mass, area, volume, spring, pressure, ambient, filling = X.T
    force = pressure * area + 19.62 * mass - spring * volume / area
    gas = pressure * volume * ambient / filling
    swept = area / (2 * spring) * (np.sqrt(force**2 + 4 * spring * gas) - force)
    return 2 * np.pi * np.sqrt(mass / (spring + area**2 * gas / swept**2))


def wing_weight(X):
    area, fuel, aspect, sweep, pressure, taper, thickness, load, gross, paint = X.T
    cos = np.cos(np.radians(sweep))
    shape = (aspect / cos**2) ** 0.6 * taper**0.04 * (100 * thickness / cos) ** -0.3
    return 0.036 * area**0.758 * fuel**0.0035 * pressure**0.006 * shape * (load * gross) ** 0.49 + area * paint


HELD_OUT = {**earth.PROBLEMS, **physics.PROBLEMS, **society.PROBLEMS}
PHYSICAL = {
    **biology.PROBLEMS,
    "Arabidopsis, 6 inputs": packaged(Arabidopsis()),
    **chemistry.PROBLEMS,
    **circuits.PROBLEMS,
    **finance.PROBLEMS,
    **heat_and_fluids.PROBLEMS,
    **mechanics.PROBLEMS,
    **HELD_OUT,
}

# fmt: off
PROBLEMS = {
    **PHYSICAL,
    "2-D toy, one edge": packaged(Toy2D("single")),
    "2-D toy, perpendicular": packaged(Toy2D("perpendicular")),
    "2-D toy, parallel": packaged(Toy2D("parallel")),
    "3-D toy": packaged(Toy3D()),
    "Borehole": packaged(Borehole()),
    "OTL circuit": from_numpy(
        otl_circuit, [(50, 150), (25, 70), (0.5, 3), (1.2, 2.5), (0.25, 1.2), (50, 300)], [({2: 0.5}, otl_circuit)]),
    "Piston": from_numpy(
        piston, [(30, 60), (0.005, 0.02), (0.002, 0.01), (1000, 5000), (9e4, 1.1e5), (290, 296), (340, 360)],
        [({2: 0.002}, piston)]),
    "Wing weight": from_numpy(
        wing_weight, [(150, 200), (220, 300), (6, 10), (-10, 10), (16, 45), (0.5, 1), (0.08, 0.18), (2.5, 6),
                      (1700, 2500), (0.025, 0.08)], [({7: 2.5}, wing_weight)]),
    "Arabidopsis, 38 inputs": packaged(Arabidopsis(38)),
}
# fmt: on
