"""Validation on held-out runs, and by leaving one run out."""

from __future__ import annotations

from typing import Any, cast

import numpy as np
import torch
from scipy.linalg import lapack
from torch import Tensor

from gpytorch_kb.algebra.gaussian import projected_precision
from gpytorch_kb.algebra.posterior import Posterior
from gpytorch_kb.algebra.rows import Segment
from gpytorch_kb.diagnostics.report import Report
from gpytorch_kb.inputs import ArrayLike, as_values, as_variances, require_same_index
from gpytorch_kb.models.adapters import describe, new_run_variance, predict_any
from gpytorch_kb.models.gp import KnownBoundaryGP
from gpytorch_kb.models.prior import assimilate

MOST_JOINT_POINTS = 2000


def _pivoted_errors(errors: Tensor, covariance: Tensor, round_off: float) -> Tensor:
    if covariance.diagonal().max() <= round_off:
        return errors[:0]
    root, pivots, rank, _ = lapack.dpstrf(covariance.cpu().numpy(), tol=round_off, lower=1)
    ordered = errors[pivots[:rank].astype(int) - 1, None]
    return torch.linalg.solve_triangular(errors.new_tensor(root[:rank, :rank]), ordered, upper=False)[:, 0]


@torch.no_grad()
def validate(model: Any, X: ArrayLike, y: ArrayLike, variance: ArrayLike = None) -> Report:
    """Compare a model's predictions with held-out runs.

    Args:
        model: A `KnownBoundaryGP`, or another single-output GP.
        X: The `m x d` inputs. The joint measures use the first 2,000.
        y: The `m` outputs.
        variance: Their noise variances. Default: the model's own noise.

    Example:
        >>> X = torch.linspace(0, 3, 8, dtype=torch.float64)[:, None]
        >>> model = KnownBoundaryGP(X, X.sin()).fit()
        >>> validate(model, X[:-1] + 0.2, (X[:-1] + 0.2).sin()).rmse < 0.01
        True
    """
    for one, other, name in ((X, y, "y"), (X, variance, "variance"), (y, variance, "variance")):
        require_same_index(one, other, name)
    X = describe(model).points(X, "X")
    if not len(X):
        raise ValueError("X is empty. Give at least one held-out run, or use leave_one_out.")
    y = as_values(y, "y", len(X)).to(X)
    noise = as_variances(new_run_variance(model) if variance is None else variance, "variance", len(X)).to(X)
    marginal, first = predict_any(model, X), slice(MOST_JOINT_POINTS)
    covariance = noise[first].diag() + cast(Tensor, predict_any(model, X[first], full_cov=True).covariance)
    round_off = 1e-12 * covariance.diagonal().max() + 1e-20 * y.square().max()
    if isinstance(model, KnownBoundaryGP):
        process = model.emulator.process()
        round_off += 30 * process.nugget * process.prior.scale * process.prior.variance([Segment(X[first])]).max()
    pivoted = _pivoted_errors((marginal.mean - y)[first], covariance, round_off.item())
    return Report(y, marginal.mean, marginal.variance, noise, marginal.degrees_of_freedom, pivoted)


@torch.no_grad()
def leave_one_out(model: KnownBoundaryGP) -> Report:
    """Predict each run's value from the other runs, in closed form, with the hyperparameters unchanged.

    A run's value and every derivative at its point are dropped together. The hyperparameters have
    seen every run, so held-out runs are the sterner test.

    Example:
        >>> X = torch.linspace(0, 3, 8, dtype=torch.float64)[:, None]
        >>> leave_one_out(KnownBoundaryGP(X, X.sin()).fit()).mean.shape
        torch.Size([8])
    """
    if not isinstance(model, KnownBoundaryGP) or model.emulator.fantasies:
        raise TypeError(
            "leave_one_out takes a KnownBoundaryGP that is not a fantasy. For others, use BoTorch's loo_cv."
        )
    emulator = model.emulator
    runs, observations, valued = emulator.runs, emulator.observations, ~emulator.runs.Y.isnan()
    emulator.require_trained()
    process = emulator.process()
    if emulator.grown:  # Its factor then has the rows in another order.
        process = assimilate(Posterior(process.prior), observations, emulator.noise_of(torch.nan))
    process = process.merged()
    if valued.sum() < 2 or not process.layers or len(observations) <= process.layers[0].basis.shape[1]:
        raise ValueError(
            "Leaving one out needs two values in train_Y off the boundaries, and more rows than trend coefficients."
        )
    (layer,), rows = process.layers, observations[observations.beside.argsort(stable=True)]
    precision = projected_precision(layer.root, layer.basis, process.trend_covariance)
    residual = cast(Tensor, layer.residual) - layer.basis @ process.coefficients
    weights = torch.linalg.solve_triangular(layer.root.T, residual[:, None], upper=True)[:, 0]

    # A run that gives no row of its own, on a boundary or exactly repeated, is still known without it.
    exact = valued & (runs.variance == 0)
    place = torch.from_numpy(np.unique(runs.X.cpu().numpy(), axis=0, return_inverse=True)[1]).to(valued.device)
    repeated = exact & (place[exact].bincount(minlength=len(place))[place] > 1)
    own = ((rows.kind == 0) & (rows.run >= 0)).nonzero()[:, 0]
    own = own[~repeated[rows.run[own]]]
    shifts, variances = weights[own] / precision.diagonal()[own], 1 / precision.diagonal()[own]
    loose = (rows.run < 0).nonzero()[:, 0]
    for k, row in enumerate(own if len(loose) or rows.kind.any() else ()):
        same_point = loose[(rows.points[loose] == rows.points[row]).all(1)]
        together = torch.cat([(rows.run == rows.run[row]).nonzero()[:, 0], same_point])
        covariance = torch.linalg.inv(precision[together[:, None], together])[int((together == row).nonzero())]
        shifts[k], variances[k] = covariance @ weights[together], covariance[together == row]
    mean, variance = torch.zeros_like(runs.Y), torch.zeros_like(runs.Y)
    still_known = valued.index_fill(0, rows.run[own], False)
    known = model.predict(runs.X[still_known])
    mean[still_known], variance[still_known] = known.mean, known.variance
    mean[rows.run[own]] = rows.values[own] - shifts
    variance[rows.run[own]] = process.prior.scale * (variances - layer.noise[own]).clamp_min(0)
    dof = max(known.degrees_of_freedom - 1, 3)
    return Report(runs.Y[valued], mean[valued], variance[valued], emulator.run_variances(), dof)
