"""Batteries, solar modules and coupled coils."""

import os

import numpy as np

from simulators.problem import from_numpy
from simulators.solvers import root

os.environ["PYBAMM_DISABLE_TELEMETRY"] = "true"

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


def junction_current(voltage, X):
    photocurrent, saturation, ideality, shunt, temperature = X.T[2:]
    thermal_voltage = 60 * 8.617e-5 * temperature
    return photocurrent - saturation * np.expm1(voltage / (ideality * thermal_voltage)) - voltage / shunt


def solar_module(X):
    """The current of 60 cells in series, by the single-diode model."""
    voltage, series = X.T[:2]
    return root(lambda current: current - junction_current(voltage + series * current, X), -100.0, 20.0)


def module_without_series_resistance(X):
    return junction_current(X[:, 0], X)


def wireless_link(X):
    """The efficiency of two coupled coils, with the load on a series-tuned receiver."""
    coupling, frequency, sender, receiver, capacitance, sender_resistance, receiver_resistance, load = X.T
    omega = 2 * np.pi * frequency
    loop = receiver_resistance + load + 1j * (omega * receiver - 1 / (omega * capacitance))
    squared_current_ratio = (omega * coupling) ** 2 * sender * receiver / np.abs(loop) ** 2
    return squared_current_ratio * load / (sender_resistance + squared_current_ratio * loop.real)


# fmt: off
PROBLEMS = {
    "Battery": from_numpy(battery, list(BATTERY_INPUTS.values()), [({0: 0}, open_circuit_voltage)]),
    "Solar module": from_numpy(
        solar_module, [(0, 34), (0, 0.8), (2, 10), (1e-10, 1e-8), (1.05, 1.4), (100, 2000), (285, 335)],
        [({1: 0}, module_without_series_resistance)]),
    "Wireless link": from_numpy(
        wireless_link, [(0, 0.5), (1.1e5, 2e5), (6e-6, 2.4e-5), (8e-6, 1.5e-5), (6e-8, 1.5e-7), (0.05, 0.3),
                        (0.1, 0.4), (2, 30)], [({0: 0}, 0.0)]),
}
# fmt: on
