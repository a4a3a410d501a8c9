"""Options and bonds."""

import numpy as np
from scipy.special import exprel, ndtr
from scipy.stats import poisson

from simulators.problem import from_numpy
from simulators.solvers import root


def black_scholes_call(spot, variance, rate_time, dividend_time=0.0, strike=100.0):
    asset = spot * np.exp(-dividend_time)
    cash = strike * np.exp(-rate_time)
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


def merton_call(X):
    """A call on an asset with lognormal jumps."""
    spot, vol, years, rate, dividend, intensity, jump_mean, jump_vol = X.T
    jumps = np.arange(60)[:, None]
    log_growth = jump_mean + jump_vol**2 / 2
    shifted = spot * np.exp(jumps * log_growth - intensity * years * np.expm1(log_growth))
    prices = black_scholes_call(shifted, vol**2 * years + jumps * jump_vol**2, rate * years, dividend * years)
    return (poisson.pmf(jumps, intensity * years) * prices).sum(0)


def call_without_jumps(X):
    spot, vol, years, rate, dividend = X.T[:5]
    return black_scholes_call(spot, vol**2 * years, rate * years, dividend * years)


def bond_yield(X):
    """The yield to maturity of a bond with a continuous coupon, priced as a share of par."""
    price, coupon, years = X.T
    return root(lambda rate: price - coupon * years * exprel(-rate * years) - np.exp(-rate * years), -1.0, 2.0)


def zero_coupon_yield(X):
    return -np.log(X[:, 0]) / X[:, 2]


# fmt: off
PROBLEMS = {
    "Heston put": from_numpy(
        heston_put, [(70, 130), (0.01, 0.16), (0.01, 0.16), (0.5, 4), (0, 0.8), (-0.9, 0)],
        [({4: 0}, heston_put_without_vol_of_vol)]),
    "Black-Scholes call": from_numpy(
        call, [(60, 140), (0, 0.5), (0, 2), (0, 0.1)], [({1: 0}, call), ({2: 0}, call)]),
    "Merton call": from_numpy(
        merton_call, [(70, 130), (0.1, 0.4), (0.1, 2), (0, 0.08), (0, 0.04), (0, 2), (-0.3, 0.1), (0.05, 0.4)],
        [({5: 0}, call_without_jumps)]),
    "Bond yield": from_numpy(bond_yield, [(0.7, 1.2), (0, 0.1), (1, 30)], [({1: 0}, zero_coupon_yield)]),
}
# fmt: on
