"""Economies, queues, markets, fisheries and health."""

import numpy as np
from scipy.integrate import quad_vec
from scipy.special import exprel, factorial

from simulators.problem import from_numpy
from simulators.solvers import state_after

AGENTS = 6


def capital(X):
    """Per worker, in Solow's economy, when pollution grows with capital and cuts output."""
    saving, share, depreciation, damage, start, years = X.T
    return state_after(years, lambda k: [saving * k**share / (1 + damage * k**2) - depreciation * k], [start])[0]


def solow_capital(X):
    saving, share, depreciation, _, start, years = X.T
    steady = saving / depreciation
    left = np.exp(-(1 - share) * depreciation * years)
    return (steady + (start ** (1 - share) - steady) * left) ** (1 / (1 - share))


def mean_wait(X):
    """In a call centre whose callers hang up at some rate."""
    load, service, impatience = X.T[:, :, None]
    calls = np.arange(1, 601)
    arrivals = load * AGENTS / service
    queue = (calls - AGENTS).clip(0)
    chances = np.cumprod(arrivals / (calls.clip(max=AGENTS) / service + queue * impatience), 1)
    return (chances * queue).sum(1) / (1 + chances.sum(1)) / arrivals[:, 0]


def erlang_wait(X):
    load, service, _ = X.T
    terms = (load[:, None] * AGENTS) ** np.arange(AGENTS + 1) / factorial(np.arange(AGENTS + 1))
    busy = terms[:, -1] / (1 - load)
    return busy / (terms[:, :-1].sum(1) + busy) * service / (AGENTS * (1 - load))


def subscribers(X):
    """As a share of the market, when some leave for good, and speak against the product."""
    innovation, imitation, churn, hostility, years = X.T

    def slope(users, former):
        joining = (innovation + imitation * users) * (1 - users - former) / (1 + hostility * former)
        return joining - churn * users, churn * users

    return state_after(years, slope, [0 * churn, 0])[0]


def bass_adopters(X):
    innovation, imitation, _, _, years = X.T
    left = np.exp(-(innovation + imitation) * years)
    return (1 - left) / (1 + imitation / innovation * left)


def fish_stock(X):
    """Under a quota that the fleet cannot fill once the stock is thin."""
    growth, capacity, shape, quota, thin, start, years = X.T

    def slope(stock):
        return [growth * stock * (1 - (stock / capacity) ** shape) - quota * stock**2 / (thin**2 + stock**2)]

    return state_after(years, slope, [start])[0]


def unfished_stock(X):
    growth, capacity, shape, _, _, start, years = X.T
    return capacity * (1 + ((capacity / start) ** shape - 1) * np.exp(-growth * shape * years)) ** (-1 / shape)


def annuity(X):
    """The price of a rising pension for a term of years, under the Gompertz-Makeham law."""
    interest, indexing, accidents, frailty, ageing, age, term = X.T

    def payment(share):
        hazard = accidents + frailty * np.exp(ageing * (age - 60)) * exprel(ageing * share * term)
        return term * np.exp((indexing - interest - hazard) * share * term)

    return quad_vec(payment, 0, 1, epsrel=1e-12)[0]


def ageless_annuity(X):
    interest, indexing, accidents, _, _, _, term = X.T
    return term * exprel((indexing - interest - accidents) * term)


def tumour(X):
    """Its volume under a steady infusion, to which some cells become resistant."""
    growth, capacity, start, dose, clearance, potency, mutation, resistant_share, days = X.T

    def slope(sensitive, resistant, drug):
        rate = growth * np.log(capacity / (sensitive + resistant))
        kill = potency * drug / (1 + drug)
        turning = mutation * drug * sensitive
        return (rate - kill) * sensitive - turning, rate * resistant + turning, dose - clearance * drug

    return state_after(days, slope, [start * (1 - resistant_share), start * resistant_share, 0])[:2].sum(0)


def gompertz_tumour(X):
    growth, capacity, start, *_, days = X.T
    return capacity * (start / capacity) ** np.exp(-growth * days)


# fmt: off
PROBLEMS = {
    "Economic growth": from_numpy(
        capital, [(0.1, 0.35), (0.25, 0.45), (0.04, 0.1), (0, 0.03), (0.5, 4), (5, 60)], [({3: 0}, solow_capital)]),
    "Call centre": from_numpy(mean_wait, [(0.4, 0.93), (2, 8), (0, 0.5)], [({2: 0}, erlang_wait)]),
    "Subscribers": from_numpy(
        subscribers, [(0.005, 0.05), (0.3, 0.9), (0, 0.25), (0, 5), (0, 12)],
        [({2: 0}, bass_adopters), ({4: 0}, 0.0)]),
    "Fishery": from_numpy(
        fish_stock, [(0.3, 0.9), (0.8, 1.5), (0.7, 2), (0, 0.25), (0.1, 0.3), (0.2, 0.8), (3, 20)],
        [({3: 0}, unfished_stock)]),
    "Life annuity": from_numpy(
        annuity, [(0.01, 0.07), (0, 0.03), (0, 0.005), (0, 0.015), (0.08, 0.12), (55, 75), (10, 40)],
        [({3: 0}, ageless_annuity)]),
    "Tumour": from_numpy(
        tumour, [(0.01, 0.04), (50, 200), (1, 10), (0, 1), (0.2, 1), (0.05, 0.2), (0, 0.005), (0, 0.1), (20, 90)],
        [({3: 0}, gompertz_tumour)]),
}
# fmt: on
