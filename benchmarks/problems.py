"""The simulators of the accuracy benchmark. Those marked `held_out` played no part in tuning the fit."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.integrate import solve_ivp
from scipy.special import ndtr

from gpytorch_kb.boundaries import KnownBoundary
from gpytorch_kb.test_functions import Arabidopsis, Borehole, Toy2D, Toy3D

os.environ["PYBAMM_DISABLE_TELEMETRY"] = "true"


@dataclass
class Problem:
    simulate: Callable[[np.ndarray], np.ndarray]
    bounds: np.ndarray
    boundaries: list[KnownBoundary]
    headline_runs: int | None = None
    held_out: bool = False


def packaged(problem, **options):
    return Problem(lambda X: problem(X).numpy(), problem.bounds.numpy(), problem.boundaries, **options)


def from_numpy(simulate, ranges, known, **options):
    boundaries = [KnownBoundary.from_numpy(fixed, g) for fixed, g in known]
    return Problem(simulate, np.array(ranges, float).T, boundaries, **options)


def final_state(slope, start, end):
    start = np.array(np.broadcast_arrays(*start))

    def flat_slope(t, state):
        return np.ravel(slope(t, state.reshape(start.shape)))

    return solve_ivp(flat_slope, (0, end), start.ravel(), "DOP853", [end], rtol=1e-11, atol=1e-13).y.reshape(
        start.shape
    )


def black_scholes_call(spot, variance, rate_time, dividend_time=0.0, strike=100.0):
    asset, cash = spot * np.exp(-dividend_time), strike * np.exp(-rate_time)
    spread = np.sqrt(np.maximum(variance, 1e-300))
    d = np.log(asset / cash) / spread + spread / 2
    return asset * ndtr(d) - cash * ndtr(d - spread)


def call(X):
    spot, vol, years, rate = X.T
    return black_scholes_call(spot, vol**2 * years, rate * years)


def heston_put(X):
    import QuantLib as ql

    today = ql.Date(2, 1, 2025)
    ql.Settings.instance().evaluationDate = today
    rate, dividend = (ql.YieldTermStructureHandle(ql.FlatForward(today, r, ql.Actual365Fixed())) for r in (0.03, 0.02))
    option = ql.VanillaOption(ql.PlainVanillaPayoff(ql.Option.Put, 100.0), ql.EuropeanExercise(today + 365))
    prices = []
    for spot, v0, theta, kappa, xi, rho in X.tolist():
        quote = ql.QuoteHandle(ql.SimpleQuote(spot))
        process = ql.HestonProcess(rate, dividend, quote, v0, kappa, theta, max(xi, 1e-8), rho)
        option.setPricingEngine(ql.AnalyticHestonEngine(ql.HestonModel(process)))
        prices.append(option.NPV())
    return np.array(prices)


def heston_put_without_vol_of_vol(X):
    spot, v0, theta, kappa, _, _ = X.T
    variance = theta - (v0 - theta) * np.expm1(-kappa) / kappa
    return black_scholes_call(spot, variance, 0.03, 0.02) - spot * np.exp(-0.02) + 100 * np.exp(-0.03)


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


def epidemic(X):
    """The recovered fraction after 10 days of a susceptible-infected-recovered model with vaccination."""
    contact, recovery, seeded, vaccination = X.T

    def slope(t, state):
        susceptible, infected, _ = state
        new = contact * susceptible * infected
        return -new - vaccination * susceptible, new - recovery * infected, recovery * infected

    return final_state(slope, [1 - seeded, seeded, 0], 10.0)[2]


def epidemic_without_spread(X):
    """Holds with no contact, and with no recovery."""
    return -X[:, 2] * np.expm1(-10 * X[:, 1])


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


def predator_prey(X):
    """Prey at time 2 in the Lotka-Volterra model."""
    growth, predation, conversion, death, prey = X.T

    def slope(t, state):
        x, y = state
        return x * (growth - predation * y), y * (conversion * x - death)

    return final_state(slope, [prey, 1], 2.0)[0]


def uncoupled_prey(X):
    """Holds with no predation, and with no conversion."""
    growth, predation, _, death, prey = X.T
    return prey * np.exp(2 * growth + predation * np.expm1(-2 * death) / death)


def drug_level(X):
    """Concentration 4 hours after an oral dose, with linear and saturable clearance."""
    dose, absorption, clearance, capacity, half_saturation = X.T

    def slope(t, level):
        return dose * absorption * np.exp(-absorption * t) - (clearance + capacity / (half_saturation + level)) * level

    return final_state(slope, [0 * dose], 4.0)[0]


def linear_drug_level(X):
    dose, absorption, clearance, _, _ = X.T
    return dose * absorption * (np.exp(-4 * clearance) - np.exp(-4 * absorption)) / (absorption - clearance)


BATTERY_INPUTS = {
    "Current function [A]": (0, 7.5),
    "Initial concentration in negative electrode [mol.m-3]": (15_000, 29_000),
    "Initial concentration in positive electrode [mol.m-3]": (17_000, 32_000),
    "Negative particle diffusivity [m2.s-1]": (1e-14, 6e-14),
    "Positive particle diffusivity [m2.s-1]": (2e-15, 1e-14),
}


def battery(X):
    """The voltage of PyBaMM's single-particle model with electrolyte after 10 minutes of discharge."""
    import pybamm

    parameters = pybamm.ParameterValues("Chen2020")
    parameters.update({**dict.fromkeys(BATTERY_INPUTS, "[input]"), "Upper voltage cut-off [V]": 5.0})
    solver = pybamm.IDAKLUSolver(rtol=1e-8, atol=1e-8)
    simulation = pybamm.Simulation(pybamm.lithium_ion.SPMe(), parameter_values=parameters, solver=solver)
    runs = (simulation.solve([0, 600], inputs=dict(zip(BATTERY_INPUTS, x, strict=True))) for x in X.tolist())
    return np.array([run["Voltage [V]"].entries[-1] for run in runs])


def open_circuit_voltage(X):
    from pybamm.input.parameters.lithium_ion import Chen2020

    negative = Chen2020.graphite_LGM50_ocp_Chen2020(X[:, 1] / 33_133)
    return Chen2020.nmc_LGM50_ocp_Chen2020(X[:, 2] / 63_104) - negative


def on_boundary(boundary, X):
    """`X` projected onto a boundary, with the known values there."""
    points = boundary.project(torch.as_tensor(X))
    return points.numpy(), boundary.function(points, (), torch.stack(points.aminmax(dim=0))).numpy()


# fmt: off
PROBLEMS = {
    "2-D toy, one edge": packaged(Toy2D("single"), headline_runs=20),
    "2-D toy, perpendicular": packaged(Toy2D("perpendicular"), headline_runs=10),
    "2-D toy, parallel": packaged(Toy2D("parallel"), headline_runs=10),
    "Arabidopsis, 6 inputs": packaged(Arabidopsis(), headline_runs=60),
    "Borehole": packaged(Borehole(), headline_runs=40),
    "Heston put": from_numpy(
        heston_put, [(70, 130), (0.01, 0.16), (0.01, 0.16), (0.5, 4), (0, 0.8), (-0.9, 0)],
        [({4: 0}, heston_put_without_vol_of_vol)], headline_runs=40),
    "Black-Scholes call": from_numpy(
        call, [(60, 140), (0, 0.5), (0, 2), (0, 0.1)], [({1: 0}, call), ({2: 0}, call)], headline_runs=40),
    "3-D toy": packaged(Toy3D()),
    "Projectile": from_numpy(
        projectile, [(10, 50), (0.2, 1.4), (0, 0.05), (-10, 10)], [({2: 0}, projectile_in_vacuum)]),
    "Epidemic": from_numpy(
        epidemic, [(0, 1), (0, 0.5), (0.01, 0.1), (0, 0.1)],
        [({0: 0}, epidemic_without_spread), ({1: 0}, epidemic_without_spread)]),
    "OTL circuit": from_numpy(
        otl_circuit, [(50, 150), (25, 70), (0.5, 3), (1.2, 2.5), (0.25, 1.2), (50, 300)], [({2: 0.5}, otl_circuit)]),
    "Battery": from_numpy(battery, list(BATTERY_INPUTS.values()), [({0: 0}, open_circuit_voltage)], held_out=True),
    "Duffing spring": from_numpy(
        duffing, [(0, 1), (0, 0.4), (1, 2), (0.2, 1.5)], [({0: 0}, linear_spring)], held_out=True),
    "Predator and prey": from_numpy(
        predator_prey, [(0.3, 1), (0, 1), (0, 0.5), (0.3, 1.5), (0.5, 2)],
        [({1: 0}, uncoupled_prey), ({2: 0}, uncoupled_prey)], held_out=True),
    "Drug level": from_numpy(
        drug_level, [(2, 10), (0.6, 3), (0.05, 0.4), (0, 1.5), (0.5, 5)], [({3: 0}, linear_drug_level)], held_out=True),
    "Piston": from_numpy(
        piston, [(30, 60), (0.005, 0.02), (0.002, 0.01), (1000, 5000), (9e4, 1.1e5), (290, 296), (340, 360)],
        [({2: 0.002}, piston)], held_out=True),
    "Wing weight": from_numpy(
        wing_weight, [(150, 200), (220, 300), (6, 10), (-10, 10), (16, 45), (0.5, 1), (0.08, 0.18), (2.5, 6),
                      (1700, 2500), (0.025, 0.08)], [({7: 2.5}, wing_weight)], held_out=True),
    "Arabidopsis, 38 inputs": packaged(Arabidopsis(38)),
}
# fmt: on
