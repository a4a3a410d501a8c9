"""The checks that every process passes. A new kind of process gets a line in PROCESSES."""

import math
from dataclasses import replace
from functools import cache

import pytest
import torch
from helpers import close, points, unit_box
from oracle import Wave

from gpytorch_kb import BoundarySamples, KnownBoundary, KnownBoundaryGP
from gpytorch_kb.boundaries.layout import Layout
from gpytorch_kb.boundaries.projected import BoundarySet
from gpytorch_kb.kernels.families import KERNELS
from gpytorch_kb.kernels.product import Slack
from gpytorch_kb.kernels.rows import Segment, with_gradients
from gpytorch_kb.kernels.warp import Warp
from gpytorch_kb.processes.posterior import condition
from gpytorch_kb.processes.prior import Prior
from gpytorch_kb.processes.trend import Trend

WAVE, BOX, RUNS, NEW = Wave(3), unit_box(3), points(6, 3), points(4, 3, 1)


def f(x, wrt=()):
    return WAVE(x, wrt) + 3 * (not wrt)


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


FACE = [KnownBoundary({0: 0.0}, f)]
MANY = [*FACE, KnownBoundary({0: 1.0}, f), KnownBoundary({1: 0.0, 2: 0.5}, f), KnownBoundary({1: 1.0}, f)]
SLOPED = [*FACE, KnownBoundary({1: 1.0}, lambda x: f(x, (1,)), wrt=(1,))]
WARP = Warp(BOX[0], BOX[1], tensor(0.6, -0.4, 0.2), tensor(0.3, 0.0, -0.5))
SHAPES = {
    "lengthscale": tensor([0.5, 0.7, 0.6]),
    "ridge": tensor([0.8, -1.2, 0.5]),
    "importance": tensor([1.0, -0.5, 0.2]),
}
CORNER = [*FACE, KnownBoundary({1: 1.0}, f)]
LOOSE, LIMIT = KnownBoundary({1: 1.0}, f, error=0.1), KnownBoundary({1: -math.inf}, lambda x: 3 + x[:, 0].sin())
SLANTED, FACE_FIT = points(5, 3, 2)[:, [0, 1, 1]], {"kernel": "rbf", "lengthscale": 0.5, "outputscale": 1.0}


def model(boundaries, gradients=False, **given):
    options = {"kernel": "multiquadric", "lengthscale": 0.9, "outputscale": 1.0, "ridge": [0.5, 0.3, -0.4], **given}
    slopes = WAVE.gradient(RUNS).index_fill(0, torch.arange(1, 6), torch.nan) if gradients else None
    return KnownBoundaryGP(RUNS, f(RUNS), boundaries, bounds=BOX, train_dY=slopes, **options).state.process()


def prior(kernel="rbf", boundaries=(), warp=None, slack=None, degree=-1):
    product = Prior(
        [*KERNELS[kernel](SHAPES, {c for b in boundaries for c in b.fixed})],
        tensor(1.5)[0],
        Trend(tensor(2.0)[0], degree, BOX),
    )
    return product.warped(warp).on_boundaries(BoundarySet(Layout(boundaries), BOX), slack)


def observed(process, rows, noise=0.0):
    values = torch.cat([f(segment.points, segment.wrt) for segment in rows], -1)
    return condition(process, rows, values, torch.full_like(values, noise))


PROCESSES = {
    **{name: ([], lambda name=name: prior(name)) for name in KERNELS},
    **{f"{name} on a face": (FACE, lambda name=name: prior(name, FACE)) for name in KERNELS},
    "warped": ([], lambda: prior(warp=WARP)),
    "warped, on many": (MANY, lambda: prior("rbf", MANY, WARP)),
    "on a slope": (SLOPED, lambda: prior("matern52", SLOPED, WARP)),
    "slack": (FACE, lambda: prior("rbf", FACE, WARP, Slack(tensor([0.4]), tensor([0.2] * 3)))),
    "on runs": (FACE, lambda: observed(prior("rbf", FACE, WARP, degree=0), [Segment(RUNS)])),
    "on noisy runs": (MANY, lambda: observed(prior("matern52", MANY, degree=1), [Segment(RUNS)], 0.01)),
    "on gradients": (SLOPED, lambda: observed(prior("rbf", SLOPED, WARP, degree=0), with_gradients(RUNS[:2]))),
    "logarithmic warp": (MANY, lambda: prior("anova", MANY, replace(WARP, logarithmic=True))),
    "radial, on many": (MANY[:2], lambda: prior("multiquadric", MANY[:2], replace(WARP, logarithmic=True))),
    "transformed": (MANY, lambda: model(MANY, True, power=0.3, anchors=[1, 3, 5])),
    "departure": (CORNER, lambda: model(CORNER, True, departure=0, approach=1.0, fade=0.5)),
    "departure of the log": (FACE, lambda: model(FACE, departure=0, power=0, anchors=[1, 3, 5])),
    "departure of one sign": (
        [LOWEST := KnownBoundary({0: 0.0}, lambda x: 0.1 * f(x))][:0],
        lambda: model([LOWEST], departure=20.0, outputscale=100.0),
    ),
    "approximate": (FACE, lambda: model([*FACE, LOOSE], True, error_length=1.2)),
    "approximate, transformed": (FACE, lambda: model([*FACE, LOOSE], True, power=0.3, anchors=[1, 3, 5])),
    "approximate departure": (FACE, lambda: model([*FACE, LOOSE], True, departure=0, approach=1.0)),
    "approximate, of one sign": (
        [],
        lambda: model([KnownBoundary({0: 0.0}, lambda x: 0.1 * f(x), error=0.05)], departure=20.0, outputscale=100.0),
    ),
    "on samples with an error": (FACE, lambda: model([*FACE, BoundarySamples(SLANTED, f(SLANTED), 0.05)])),
    "on a sampled face": (FACE, lambda: model([*FACE, CORNER[1].sampled(BOX, 7)], samples=[FACE_FIT])),
    "with a limit": (SLOPED[1:], lambda: model([SLOPED[1], LIMIT], True, tail=0.3, middle=0.2, warp={"growth": 0.3})),
    "departure from a limit": ([], lambda: model([LIMIT], True, departure=0, approach=1.0)),
    "the default fit": (FACE, lambda: KnownBoundaryGP(RUNS, f(RUNS), FACE, bounds=BOX).fit().state.process()),
}
pytestmark = pytest.mark.parametrize("name", PROCESSES)


@cache
def process_of(name):
    return PROCESSES[name][1]()


def moments(process, rows):
    found = process.at(rows)
    return found.mean, process.covariance(found, found)


def test_it_is_exact_on_its_boundaries(name):
    boundaries, process = PROCESSES[name][0], process_of(name)
    assert (process.at([Segment(NEW)]).variance > 1e-12).all()
    for boundary in boundaries:
        for wrt in [boundary.wrt] + [(2,)] * (2 not in boundary.fixed and not boundary.wrt):
            found = process.at([Segment(boundary.project(NEW), wrt)])
            close(found.mean, f(boundary.project(NEW), wrt), 1e-10)
            close(found.variance, 0.0, 1e-14)


def test_its_covariance_is_symmetric_and_semidefinite(name):
    process, rows = process_of(name), with_gradients(torch.cat([NEW, NEW[:1], 1.4 * NEW[1:2] - 0.3]))
    covariance = moments(process, rows)[1]
    close(covariance, covariance.T, 1e-10)
    close(covariance.diagonal(), process.at(rows, mean=False).variance, 1e-9)
    close(process.covariance(process.at(rows[:1]), process.at(rows[1:])), covariance[:6, 6:], 1e-10)
    assert torch.linalg.eigvalsh(covariance).min() > -1e-10


def test_its_derivatives_are_differences(name):
    process, step = process_of(name), 1e-5
    for column, shift in enumerate(step * torch.eye(3, dtype=torch.float64)):
        at = torch.cat([NEW, 1.3 * NEW[:1] - 0.15])
        slopes, other = process.at([Segment(at, (column,))]), process.at([Segment(RUNS / 2, (1,))])
        ahead, behind = (process.at([Segment(at + sign * shift)]) for sign in (1, -1))
        close(slopes.mean, (ahead.mean - behind.mean) / (2 * step), 1e-5)
        differenced = (process.covariance(ahead, other) - process.covariance(behind, other)) / (2 * step)
        close(process.covariance(slopes, other), differenced, 1e-5)


def test_conditioning_in_steps_is_dense_conditioning_at_once(name):
    process, first, second = process_of(name), [Segment(RUNS / 2)], with_gradients(0.5 + RUNS[:1] / 2)
    mean, covariance = moments(process, [Segment(NEW), *first, *second])
    gain = torch.linalg.solve(covariance[4:, 4:] + 1e-4 * torch.eye(10), covariance[4:, :4]).T
    values = torch.cat([f(segment.points, segment.wrt) for segment in (*first, *second)])
    for after in (observed(observed(process, first, 1e-4), second, 1e-4), observed(process, first + second, 1e-4)):
        found = moments(after, [Segment(NEW)])
        close(found[0], mean[:4] + gain @ (values - mean[4:]), 1e-6)
        close(found[1], covariance[:4, :4] - gain @ covariance[4:, :4], 1e-7)


def test_its_paths_have_its_moments(name):
    process, rows = process_of(name), [Segment(NEW), Segment(NEW[:2], (2,))]
    (mean, covariance), draws = moments(process, rows), torch.cat([process.paths((500,))(rows) for _ in range(8)])
    stddev = covariance.diagonal().sqrt()
    close((draws.mean(0) - mean) / stddev, 0.0, 0.08)
    close((draws.T.cov() - covariance) / stddev.outer(stddev), 0.0, 0.25)
    for boundary in PROCESSES[name][0]:
        on = Segment(boundary.project(NEW), boundary.wrt)
        close(process.paths((2,))([on]), f(on.points, on.wrt).expand(2, -1), 1e-9)


def test_several_outputs_share_one_factorisation(name):
    process, rows = process_of(name), [Segment(RUNS / 2)]
    values, noise = f(RUNS / 2) + tensor([0.0], [0.01], [-0.02]), torch.full((6,), 1e-4, dtype=torch.float64)
    together = condition(process, rows, values, noise)
    assert together.layers[-1].root.shape == (6, 6)
    close(together.at([Segment(NEW)]).mean[2], condition(process, rows, values[2], noise).at([Segment(NEW)]).mean)
