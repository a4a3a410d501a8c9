"""Epidemics, ecology, pharmacology and fermentation."""

import numpy as np

from simulators.problem import from_numpy
from simulators.solvers import final_state, state_after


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


def drug_slope(X):
    dose, absorption, clearance, capacity, half_saturation = X.T
    return lambda t, level: (
        dose * absorption * np.exp(-absorption * t) - (clearance + capacity / (half_saturation + level)) * level
    )


def drug_level(X):
    """Concentration 4 hours after an oral dose, with linear and saturable clearance."""
    return final_state(drug_slope(X), [0 * X[:, 0]], 4.0)[0]


def linear_drug_level(X):
    dose, absorption, clearance, _, _ = X.T
    return dose * absorption * (np.exp(-4 * clearance) - np.exp(-4 * absorption)) / (absorption - clearance)


def food_chain(X):
    """Plants at time 5, under grazers and their hunters, which both have Holling's type II response."""
    growth, capacity, start_plants, start_grazers = X.T[:4]
    grazing, grazer_handling, grazer_yield, grazer_death = X.T[4:8]
    hunting, hunter_handling, hunter_yield, hunter_death = X.T[8:]

    def slope(t, state):
        plants, grazers, hunters = state
        grazed = grazing * plants * grazers / (1 + grazing * grazer_handling * plants)
        hunted = hunting * grazers * hunters / (1 + hunting * hunter_handling * grazers)
        return (
            growth * plants * (1 - plants / capacity) - grazed,
            grazer_yield * grazed - grazer_death * grazers - hunted,
            hunter_yield * hunted - hunter_death * hunters,
        )

    return final_state(slope, [start_plants, start_grazers, 0.2], 5.0)[0]


def ungrazed_plants(X):
    growth, capacity, start = X.T[:3]
    return capacity / (1 + (capacity / start - 1) * np.exp(-5 * growth))


def antibody_level(X):
    """Free drug after an injection, in two compartments, with target-mediated disposition at quasi-steady state."""
    dose, clearance, central, exchange, peripheral, days, baseline, affinity, internalisation, turnover = X.T

    def free(total, target):
        surplus = total - target - affinity
        return (surplus + np.sqrt(surplus**2 + 4 * affinity * total)) / 2

    def slope(total, tissue, target):
        level = free(total, target)
        bound = total - level
        outflow = exchange * (level - tissue)
        return (
            -(clearance * level + outflow) / central - internalisation * bound,
            outflow / peripheral,
            turnover * (baseline - target + bound) - internalisation * bound,
        )

    total, _, target = state_after(days, slope, [dose / central, 0, baseline])
    return free(total, target)


def antibody_without_target(X):
    dose, clearance, central, exchange, peripheral, days = X.T[:6]
    back = exchange / peripheral
    half_sum = ((clearance + exchange) / central + back) / 2
    half_gap = np.sqrt(half_sum**2 - back * clearance / central)
    fast = half_sum + half_gap
    slow = half_sum - half_gap
    return (
        dose / central * ((fast - back) * np.exp(-fast * days) + (back - slow) * np.exp(-slow * days)) / (fast - slow)
    )


def fermenter(X):
    """The product of a batch culture that both its sugar and its product inhibit."""
    hours, start_cells, start_sugar, growth, half_saturation, sugar_inhibition, tolerance = X.T[:7]
    cell_yield, product_per_cell, death = X.T[7:]

    def slope(cells, sugar, product):
        uptake = sugar / (half_saturation + sugar + sugar**2 / sugar_inhibition)
        born = growth * uptake * (1 - product / tolerance) * cells
        return born - death * cells, -born / cell_yield, product_per_cell * born

    return state_after(hours, slope, [start_cells, start_sugar, 0])[2]


# fmt: off
PROBLEMS = {
    "Epidemic": from_numpy(
        epidemic, [(0, 1), (0, 0.5), (0.01, 0.1), (0, 0.1)],
        [({0: 0}, epidemic_without_spread), ({1: 0}, epidemic_without_spread)]),
    "Predator and prey": from_numpy(
        predator_prey, [(0.3, 1), (0, 1), (0, 0.5), (0.3, 1.5), (0.5, 2)],
        [({1: 0}, uncoupled_prey), ({2: 0}, uncoupled_prey)]),
    "Drug level": from_numpy(
        drug_level, [(2, 10), (0.6, 3), (0.05, 0.4), (0, 1.5), (0.5, 5)], [({3: 0}, linear_drug_level)]),
    "Food chain": from_numpy(
        food_chain, [(0.5, 1.5), (1, 3), (0.3, 1.5), (0.1, 0.6), (0, 2), (0.2, 1), (0.2, 0.6), (0.1, 0.4),
                     (0.1, 1), (0.5, 2), (0.1, 0.5), (0.02, 0.2)], [({4: 0}, ungrazed_plants)]),
    "Antibody level": from_numpy(
        antibody_level, [(200, 5000), (0.1, 0.5), (2.5, 4), (0.3, 1), (1.5, 4), (1, 28), (0, 10), (0.1, 10),
                         (0.05, 2), (0.2, 3)], [({6: 0}, antibody_without_target)]),
    "Fermenter": from_numpy(
        fermenter, [(0, 36), (0.1, 2), (50, 200), (0.2, 0.5), (0.5, 5), (100, 500), (80, 120), (0.08, 0.12),
                    (3, 4), (0.001, 0.03)], [({0: 0}, 0.0)]),
}
# fmt: on
