"""Dense Gaussian conditioning in 90-digit arithmetic. It shares no code with the package.

A row is a tuple with one (location, derivative order) per column.
"""

import itertools
from functools import cache

import mpmath as mp
import numpy as np
import sympy as sp
import torch

from gpytorch_kb import KnownBoundary

mp.mp.dps = 90
_r = sp.Symbol("r")
PROFILES = {
    "rbf": sp.exp(-(_r**2) / 2),
    "matern52": (1 + sp.sqrt(5) * _r + 5 * _r**2 / 3) * sp.exp(-sp.sqrt(5) * _r),
    "matern32": (1 + sp.sqrt(3) * _r) * sp.exp(-sp.sqrt(3) * _r),
}


@cache
def _profile(kernel, order):
    return sp.lambdify(_r, sp.diff(PROFILES[kernel], _r, order), "mpmath")


def stationary(kernel, lengthscale):
    @cache
    def covariance(column, first, second):
        length, order = mp.mpf(float(lengthscale[column])), first[1] + second[1]
        offset = (mp.mpf(first[0]) - mp.mpf(second[0])) / length
        return (
            (-1) ** second[1]
            * (-1 if offset < 0 else 1) ** order
            * _profile(kernel, order)(abs(offset))
            / length**order
        )

    return covariance


def row(x, wrt=()):
    return tuple((float(at), list(wrt).count(column)) for column, at in enumerate(x))


class Wave:
    """sin(a . x + 0.3) + cos(b . x), whose derivatives of every order are known."""

    def __init__(self, dim, seed=0):
        self.a, self.b = np.random.default_rng(seed).uniform(0.5, 2.5, (2, dim))

    def __call__(self, X, wrt=()):
        X, wrt = torch.as_tensor(X, dtype=torch.float64), list(wrt)
        turn = len(wrt) * np.pi / 2
        first = self.a[wrt].prod() * torch.sin(X @ torch.tensor(self.a) + 0.3 + turn)
        return first + self.b[wrt].prod() * torch.cos(X @ torch.tensor(self.b) + turn)

    def gradient(self, X):
        return torch.stack([self(X, (column,)) for column in range(len(self.a))], -1)

    def boundary(self, fixed, wrt=()):
        return KnownBoundary(fixed, _Bound(self, wrt), wrt=wrt)

    def exact(self, row):
        total = 0
        for slopes, wave, phase in ((self.a, mp.sin, 0.3), (self.b, mp.cos, 0)):
            angle = sum(mp.mpf(s) * at + order * mp.pi / 2 for s, (at, order) in zip(slopes, row, strict=True))
            total += mp.fprod(mp.mpf(s) ** order for s, (_, order) in zip(slopes, row, strict=True)) * wave(
                angle + phase
            )
        return total


class _Bound:
    def __init__(self, wave, wrt):
        self.wave, self.wrt = wave, wrt

    def __call__(self, X):
        return self.wave(X, self.wrt)


class Oracle:
    def __init__(self, column_covariance, boundaries, wave, outputscale=1.0, trend=0.0):
        self.columns, self.wave, self.scale, self.trend = column_covariance, wave, outputscale, trend
        self.planes = [{c: (at, b.wrt.count(c)) for c, at in b.fixed.items()} for b in boundaries]
        self.known = cache(self._known)

    def base(self, first, second):
        return self.scale * mp.fprod(self.columns(c, *pair) for c, pair in enumerate(zip(first, second, strict=True)))

    def _known(self, row):
        """Boundary rows and their kriging weights. A random one on each boundary should get none."""
        choices = [{own, *(plane[c] for plane in self.planes if c in plane)} for c, own in enumerate(row)]
        rows = {
            r for r in itertools.product(*choices) if any(all(r[c] == s for c, s in p.items()) for p in self.planes)
        }
        random = np.random.default_rng(0)
        rows |= {tuple(plane.get(c, (random.random(), 0)) for c in range(len(row))) for plane in self.planes}
        rows = sorted(rows)
        if not rows:
            return []
        weights = mp.lu_solve(
            mp.matrix([[self.base(a, b) for b in rows] for a in rows]), [self.base(row, a) for a in rows]
        )
        return list(zip(rows, weights, strict=True))

    def prior(self, first, second):
        return self.base(first, second) - sum(weight * self.base(at, second) for at, weight in self.known(first))

    def _left(self, function, row):
        return function(row) - sum(weight * function(at) for at, weight in self.known(row))

    def _basis(self, row):
        def one(r):
            return int(not any(order for _, order in r))

        def linear(c):
            return lambda r: r[c][0] if one(r) else int(r[c][1] == 1 and sum(order for _, order in r) == 1)

        functions = [one, *(linear(c) for c in range(len(row)))] if self.trend == "linear" else [one]
        return [self._left(function, row) for function in functions]

    def _mean(self, row):
        level = 0 if isinstance(self.trend, str) else self.trend * self._basis(row)[0]
        return level + sum(weight * self.wave.exact(at) for at, weight in self.known(row))

    def predict(self, tests, runs=(), noise=0.0, values=None):
        """The mean and covariance of the test rows, given the wave at the rows `runs`."""

        def gram(left, right):
            return mp.matrix([[self.prior(a, b) for b in right] for a in left])

        mean, covariance = mp.matrix([self._mean(r) for r in tests]), gram(tests, tests)
        if runs:
            values = [self.wave.exact(r) for r in runs] if values is None else map(float, values)
            residual = mp.matrix([value - self._mean(r) for value, r in zip(values, runs, strict=True)])
            inverse = (gram(runs, runs) + mp.diag(np.broadcast_to(noise, len(runs)).tolist())) ** -1
            cross = gram(tests, runs)
            mean, covariance = mean + cross * inverse * residual, covariance - cross * inverse * cross.T
            if isinstance(self.trend, str):
                seen = mp.matrix([self._basis(r) for r in runs])
                left = mp.matrix([self._basis(r) for r in tests]) - cross * inverse * seen
                uncertainty = (seen.T * inverse * seen) ** -1
                mean += left * uncertainty * seen.T * inverse * residual
                covariance += left * uncertainty * left.T
        return torch.tensor(np.array(mean.tolist(), float))[:, 0], torch.tensor(np.array(covariance.tolist(), float))


def random_boundaries(random, wave, derivatives=False):
    """Overlapping, skew, interior and repeated boundaries, in any order."""
    dim, boundaries = len(wave.a), []
    for _ in range(random.integers(1, 5)):
        columns = random.choice(dim, random.integers(1, dim + 1) if random.random() < 0.6 else 1, replace=False)
        fixed = {int(column): float(random.choice([0.0, 0.45, 1.0])) for column in columns}
        boundaries.append(wave.boundary(fixed, (int(columns[0]),) if derivatives and random.random() < 0.4 else ()))
    return boundaries
