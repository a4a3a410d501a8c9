"""Validation on held-out runs, and by leaving one run out."""

import math
from typing import Any, cast

import numpy as np
import torch
from scipy.linalg import lapack
from torch import Tensor

from gpytorch_kb.adapters import describe
from gpytorch_kb.data.reading import Tables
from gpytorch_kb.diagnostics.report import Report, Reports
from gpytorch_kb.inputs import ArrayLike, Names, as_values, as_variances, column_label, require_same_index
from gpytorch_kb.kernels.rows import Segment
from gpytorch_kb.members.ensemble import Ensemble
from gpytorch_kb.model import KnownBoundaryGP

MOST_JOINT_POINTS = 2000
_TOO_FEW = "Leaving one out needs two values in train_Y off the boundaries, and more rows than trend coefficients."


def _by_label(X: Tensor, names: Names) -> dict[str, Tensor]:
    return {column_label(column, names): values for column, values in enumerate(X.T)}


def _pivoted_errors(errors: Tensor, covariance: Tensor, round_off: float) -> Tensor:
    if covariance.diagonal().max() <= round_off:
        return errors[:0]
    root, pivots, rank, _ = lapack.dpstrf(covariance.cpu().numpy(), tol=round_off, lower=1)
    ordered = errors[pivots[:rank].astype(int) - 1, None]
    return torch.linalg.solve_triangular(errors.new_tensor(root[:rank, :rank]), ordered, upper=False)[:, 0]


@torch.no_grad()
def validate(model: Any, X: ArrayLike, y: ArrayLike, variance: ArrayLike = None) -> Any:
    """Compare a model's predictions with held-out runs, in a `Report`, or `Reports` for several outputs.

    Args:
        model: A `KnownBoundaryGP`, or another single-output GP.
        X: The `m x d` inputs. The joint measures use the first 2,000.
        y: The `m` outputs, or `m x k`.
        variance: Their noise variances. Default: the model's own noise.

    Example:
        >>> X = torch.linspace(0, 3, 8, dtype=torch.float64)[:, None]
        >>> model = KnownBoundaryGP(X, X.sin()).fit()
        >>> validate(model, X[:-1] + 0.2, (X[:-1] + 0.2).sin()).rmse < 0.01
        True
    """
    for one, other, name in ((X, y, "y"), (X, variance, "variance"), (y, variance, "variance")):
        require_same_index(one, other, name)
    found = describe(model)
    X = found.points(X, "X")
    if not len(X):
        raise ValueError("X is empty. Give at least one held-out run, or use leave_one_out.")
    inputs = _by_label(X, found.names)
    if found.several:
        table = model.state.read(Tables(X, y, found.source.new_noise()[None] if variance is None else variance))
        own = found.predict(X)
        dof, ends = own.degrees_of_freedom, own.interval()
        return Reports(table.Y, own.mean, own.variance, table.variance, dof, model.output_names, inputs, ends)
    y = as_values(y, "y", len(X)).to(X)
    noise = as_variances(found.source.new_noise() if variance is None else variance, "variance", len(X)).to(X)
    marginal, first = found.predict(X), slice(MOST_JOINT_POINTS)
    covariance = noise[first].diag() + cast(Tensor, found.predict(X[first], full_cov=True).covariance)
    round_off = 1e-12 * covariance.diagonal().max() + 1e-20 * y.square().max()
    if isinstance(model, KnownBoundaryGP):
        nugget = model.state.ensemble().nugget
        round_off += 30 * nugget * model.state.process().at([Segment(X[first])]).prior_variance.max()
    pivoted = _pivoted_errors((marginal.mean - y)[first], covariance, round_off.item())
    dof = marginal.degrees_of_freedom
    return Report(y, marginal.mean, marginal.variance, noise, dof, pivoted, inputs, marginal.interval())


def _of_runs(ensemble: Ensemble, X: Tensor, exact: Tensor) -> Tensor:
    """The `2 x ... x n` means and variances. NaN if a run gives no row of its own."""
    rows = ensemble.rows()
    if not len(rows) or any((batch.latent.degrees_of_freedom < 1).any() for batch in ensemble.batches):
        raise ValueError(_TOO_FEW)
    numbers = torch.arange(len(X), device=X.device)
    place = np.unique(rows.sites.cpu().numpy() + 0.0, axis=0, return_inverse=True)[1]
    of_run, of_row = (torch.from_numpy(place).to(numbers)[own] for own in (numbers, rows.site))
    # A derivative that was given apart from the runs goes with a run at its point, if there is one.
    run_there = (len(X) + torch.arange(len(place)).to(numbers)).scatter(0, of_run, numbers)
    means, variances = ensemble.left_out(rows, rows.run.where(rows.run >= 0, run_there[of_row]))
    runs, repeated = rows.run[rows.kind == 0], exact & (of_run[exact].bincount(minlength=len(place))[of_run] > 1)
    own, found = (runs >= 0) & ~repeated[runs], X.new_full((2, *means.shape[:-1], len(X)), torch.nan)
    found[..., runs[own]] = torch.stack([means, variances])[..., own]
    return found


@torch.no_grad()
def leave_one_out(model: KnownBoundaryGP) -> Any:
    """Predict each run's value from the other runs, in closed form, with the hyperparameters unchanged.

    A run's value and every derivative at its point are dropped together. The hyperparameters have
    seen every run, so held-out runs are the sterner test.

    Example:
        >>> X = torch.linspace(0, 3, 8, dtype=torch.float64)[:, None]
        >>> leave_one_out(KnownBoundaryGP(X, X.sin()).fit()).mean.shape
        torch.Size([8])
    """
    if not isinstance(model, KnownBoundaryGP) or model.state.fantasies:
        raise TypeError(
            "leave_one_out takes a KnownBoundaryGP that is not a fantasy. For others, use BoTorch's loo_cv."
        )
    (state := model.state).trained_process()
    runs, Y = state.runs, state.runs.Y
    if (valued := ~Y.isnan()).sum(0).min() < 2:
        raise ValueError(_TOO_FEW)
    found = Y.new_empty(2, *Y.shape)
    for outputs, ensemble, _ in state.served_in_order():
        exact = valued[:, outputs[0]] & (runs.variance[:, outputs[0]] == 0)
        exact &= not math.isnan(ensemble.data.new_variance)
        found[..., outputs] = _of_runs(ensemble, runs.X, exact).view(2, -1, len(Y)).mT
    if state.components.suits(runs):
        found[0] = found[0].lerp(state.components.left_out(runs), state.components.shares.to(Y))
    found[0] = found[0].clamp(*state.output_bounds())
    # A run that gives no row of its own, on a boundary or exactly repeated, is still known without it.
    if (still_known := (found[0].isnan() & valued).any(1)).any():
        known, own = model.predict(runs.X[still_known]), found[:, still_known]
        found[:, still_known] = torch.stack([known.mean, known.variance]).view_as(own).where(own[0].isnan(), own)
    dof = max(state.degrees_of_freedom() - 1, 3)
    if state.output_shape:
        return Reports(
            Y, found[0], found[1], state.run_noise(), dof, model.output_names, _by_label(runs.X, model.input_names)
        )
    inputs = _by_label(runs.X[valued[:, 0]], model.input_names)
    return Report(Y[valued], found[0][valued], found[1][valued], state.run_noise(), dof, None, inputs)
