"""Truly stochastic simulators. Each takes rows and a NumPy generator, and gives one draw for each row."""

import math

import numpy as np
from scipy.special import lambertw

from simulators.problem import from_numpy

ODE_STEPS = 200


def _integrated(rates, state, time):
    """By the classical Runge-Kutta rule. It yields every step."""
    step = time / ODE_STEPS
    for _ in range(ODE_STEPS):
        a = rates(state)
        b = rates(state + step * a / 2)
        c = rates(state + step * b / 2)
        state = state + step * (a + 2 * b + 2 * c + rates(state + step * c)) / 6
        yield state


def _gillespie(counts, changes, rates, end, random):
    """The `species x m` counts at the `m` end times. `rates` takes some of the counts, and their places."""
    time = np.zeros(len(end))
    live = np.arange(len(end))
    changes = np.array(changes)
    while len(live):
        totals = np.cumsum(rates(counts[:, live], live), 0)
        with np.errstate(divide="ignore"):
            time[live] += random.exponential(size=len(live)) / totals[-1]
        goes_on = time[live] < end[live]
        live = live[goes_on]
        totals = totals[:, goes_on]
        counts[:, live] += changes[(totals < random.random(len(live)) * totals[-1]).sum(0)].T
    return counts


def _rounded(values, random):
    """Up or down at random, which keeps the mean smooth."""
    return np.floor(values + random.random(len(values)))


def epidemic(X, random):
    """The share that has been infected by some time."""
    spread, seeded, end, size = X.T
    size = _rounded(size, random)
    sick = _rounded(seeded * size, random)

    def rates(counts, rows):
        return [spread[rows] * counts[0] * counts[1] / size[rows], counts[1]]

    return 1 - _gillespie(np.array([size - sick, sick]), [[-1, 1], [0, -1]], rates, end, random)[0] / size


def epidemic_ode(X):
    spread, seeded, end, _ = X.T

    def rates(shares):
        return np.array([-spread * shares[0] * shares[1], (spread * shares[0] - 1) * shares[1]])

    *_, last = _integrated(rates, np.array([1 - seeded, seeded]), end)
    return 1 - last[0]


def final_size(X, random):
    """Of an epidemic among the partly immune, one generation at a time."""
    spread, immune, seeded, size = X.T
    sick = _rounded(seeded * size, random)
    healthy = _rounded((1 - immune - seeded) * size, random).astype(int)
    total = sick.copy()
    while sick.any():
        sick = random.binomial(healthy, -np.expm1(-spread * random.gamma(sick) / size))
        healthy = healthy - sick
        total = total + sick
    return total / size


def final_size_limit(X):
    spread, immune, seeded, _ = X.T
    return 1 - immune + lambertw(-spread * (1 - immune - seeded) * np.exp(-spread * (1 - immune))).real / spread


def gene_bursts(X, random):
    """A protein's count, when it is made in geometric bursts and each molecule decays."""
    rate, burst, decay, end = X.T
    bursts = random.poisson(rate * end)
    count = np.zeros(len(X))
    for number in range(bursts.max()):
        made = (random.geometric(1 / (1 + burst)) - 1) * (number < bursts)
        count += random.binomial(made, np.exp(-decay * end * random.random(len(X))))
    return count


def queue(X, random):
    """The mean wait of the first 200 customers, by Lindley's recursion."""
    load, service_scatter, arrival_scatter = X.T
    wait = np.zeros(len(X))
    total = np.zeros(len(X))
    for _ in range(200):
        service, gap = (random.gamma(scatter**-2, scatter**2) for scatter in (service_scatter, arrival_scatter))
        wait = np.maximum(wait + load * service - gap, 0)
        total += wait
    return total / 200


def _selected(share, advantage, dominance):
    own = share * (1 + advantage) + (1 - share) * (1 + dominance * advantage)
    other = share * (1 + dominance * advantage) + (1 - share)
    return share * own / (share * own + (1 - share) * other)


def drift(X, random):
    """An allele's share after 30 generations of the Wright-Fisher model."""
    advantage, dominance, share, size = X.T
    size = _rounded(size, random).astype(int)
    for _ in range(30):
        share = random.binomial(size, _selected(share, advantage, dominance)) / size
    return share


def drift_limit(X):
    advantage, dominance, share, _ = X.T
    for _ in range(30):
        share = _selected(share, advantage, dominance)
    return share


def particles(X, random):
    """How many of 100 particles pass through a rod that scatters and absorbs them."""
    thickness, albedo, forward = X.T
    owner = np.repeat(np.arange(len(X)), 100)
    depth = np.zeros(len(owner))
    heading = np.ones(len(owner))
    passed = np.zeros(len(X))
    while len(owner):
        depth = depth + heading * random.exponential(size=len(owner))
        passed += np.bincount(owner[depth > thickness[owner]], minlength=len(X))
        live = (depth > 0) & (depth < thickness[owner]) & (random.random(len(owner)) < albedo[owner])
        owner = owner[live]
        depth = depth[live]
        heading = heading[live] * np.where(random.random(len(owner)) < forward[owner], 1, -1)
    return passed


def harvest(X, random=None):
    """The catch over 20 years from a stock that grows by Ricker's rule, in weather that varies."""
    growth, effort, stock, weather = X.T
    catch = np.zeros(len(X))
    for _ in range(20):
        luck = weather * random.normal(size=len(X)) - weather**2 / 2 if random else 0
        stock = stock * np.exp(growth * (1 - stock) + luck)
        catch = catch + effort * stock
        stock = (1 - effort) * stock
    return catch


def enzyme(X, random):
    """The share of a substrate that is converted, when the product inhibits the enzyme."""
    affinity, inhibition, end, size = X.T
    size = _rounded(size, random)

    def rates(counts, rows):
        left = counts[0] / size[rows]
        return [counts[0] / (affinity[rows] * (1 + inhibition[rows] * (1 - left)) + left)]

    return 1 - _gillespie(size[None].copy(), [[-1]], rates, end, random)[0] / size


def enzyme_ode(X):
    affinity, inhibition, end, _ = X.T
    *_, left = _integrated(lambda s: -s / (affinity * (1 + inhibition * (1 - s)) + s), np.ones(len(X)), end)
    return 1 - left


def neuron(X, random=None):
    """The mean output of a noisy, leaky unit that excites itself."""
    drive, feedback, leak, shaking = X.T
    level = np.zeros(len(X))
    total = np.zeros(len(X))
    for _ in range(100):
        output = 1 / (1 + np.exp(4 - 4 * level))
        kick = shaking * random.normal(size=len(X)) if random else 0
        level = level + 0.05 * (drive + feedback * output - leak * level) + 0.05**0.5 * kick
        total = total + output
    return total / 100


def warehouse(X, random):
    """The daily cost of an (s, S) policy over 60 days."""
    reorder, batch, demand, shortage = X.T
    stock = reorder + batch
    ordered = np.zeros(len(X))
    cost = np.zeros(len(X))
    for _ in range(60):
        stock = stock + ordered - random.exponential(demand)
        ordered = np.where(stock < reorder, reorder + batch - stock, 0)
        cost += 30 * (ordered > 0) + np.maximum(stock, 0) + shortage * np.maximum(-stock, 0)
    return cost / 60


def asian_option(X, random=None):
    """A Monte Carlo price from 20 paths, with a smoothed payoff."""
    strike, rate, end, volatility = (column[:, None] for column in X.T)
    price = np.ones((len(X), 20))
    average = 0
    for _ in range(12):
        shock = volatility * np.sqrt(end / 12) * random.normal(size=price.shape) if random else 0
        price = price * np.exp((rate - volatility**2 / 2) * end / 12 + shock)
        average = average + price / 12
    return (np.exp(-rate * end) * 0.05 * np.logaddexp(0, (average - strike) / 0.05)).mean(1)


TUNING = {
    "Epidemic": from_numpy(epidemic, [(1.2, 4), (0.02, 0.1), (1, 6), (50, 400)], [({3: math.inf}, epidemic_ode)]),
    "Genetic drift": from_numpy(drift, [(0, 0.3), (0, 1), (0.05, 0.5), (30, 1000)], [({3: math.inf}, drift_limit)]),
    "Harvest": from_numpy(harvest, [(0.4, 1.6), (0.05, 0.5), (0.1, 1), (0, 0.4)], [({3: 0.0}, harvest)]),
    "Particles": from_numpy(
        particles, [(0.2, 4), (0, 0.95), (0.5, 0.95)], [({1: 0.0}, lambda X: 100 * np.exp(-X[:, 0]))]
    ),
    "Gene bursts": from_numpy(gene_bursts, [(0.5, 6), (1, 15), (0.1, 1), (1, 5)], []),
    "Queue": from_numpy(queue, [(0.3, 0.95), (0.3, 1.5), (0.3, 1.5)], []),
    "Neuron": from_numpy(neuron, [(0.2, 1.2), (0, 1), (0.7, 1.5), (0, 0.5)], [({3: 0.0}, neuron)]),
    "Asian option": from_numpy(asian_option, [(0.8, 1.2), (0, 0.1), (0.5, 3), (0, 0.4)], [({3: 0.0}, asian_option)]),
}
HELD_OUT = {
    "Final size": from_numpy(
        final_size, [(1.2, 4), (0, 0.5), (0.01, 0.05), (100, 2000)], [({3: math.inf}, final_size_limit)]
    ),
    "Enzyme": from_numpy(enzyme, [(0.1, 2), (0, 4), (0.3, 3), (20, 200)], [({3: math.inf}, enzyme_ode)]),
    "Warehouse": from_numpy(warehouse, [(0, 30), (5, 40), (3, 12), (2, 15)], []),
}
STOCHASTIC = TUNING | HELD_OUT
