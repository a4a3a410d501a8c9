"""Validation on held-out runs, and by leaving one run out."""

from typing import Any, cast

import numpy as np
import torch
from scipy.linalg import lapack
from torch import Tensor

from gpytorch_kb.adapters import describe
from gpytorch_kb.data.observations import Observations
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.diagnostics.report import Report
from gpytorch_kb.inputs import ArrayLike, as_values, as_variances, require_same_index
from gpytorch_kb.kernels.rows import Segment
from gpytorch_kb.model import KnownBoundaryGP
from gpytorch_kb.state.current import Member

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
    found = describe(model)
    X = found.points(X, "X")
    if not len(X):
        raise ValueError("X is empty. Give at least one held-out run, or use leave_one_out.")
    y = as_values(y, "y", len(X)).to(X)
    noise = as_variances(found.source.new_noise() if variance is None else variance, "variance", len(X)).to(X)
    marginal, first = found.predict(X), slice(MOST_JOINT_POINTS)
    covariance = noise[first].diag() + cast(Tensor, found.predict(X[first], full_cov=True).covariance)
    round_off = 1e-12 * covariance.diagonal().max() + 1e-20 * y.square().max()
    if isinstance(model, KnownBoundaryGP):
        nugget = max(member.latent.nugget for member in model.state.members())
        round_off += 30 * nugget * model.state.process().at([Segment(X[first])], mean=False).prior_variance.max()
    pivoted = _pivoted_errors((marginal.mean - y)[first], covariance, round_off.item())
    return Report(y, marginal.mean, marginal.variance, noise, marginal.degrees_of_freedom, pivoted)


def _left_out(member: Member, data: TrainingData, rows: Observations, groups: Tensor) -> tuple[Tensor, Tensor]:
    """One GP's mean and variance for each row of a value, given the other groups."""
    errors, variances = member.latent.left_out(groups)
    values, noise = (
        torch.cat([getattr(layer, name) for layer in member.latent.layers]) for name in ("values", "noise")
    )
    mean, variance = values - errors, (variances - noise).clamp_min(0)
    if member.hyper.is_plain:
        return mean, variance
    value, slope = member.hyper.output(data).raw(Segment(rows.points), lambda wrt: mean)
    return value(()), variance * slope(()).square()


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
    if not isinstance(model, KnownBoundaryGP) or model.state.fantasies:
        raise TypeError(
            "leave_one_out takes a KnownBoundaryGP that is not a fantasy. For others, use BoTorch's loo_cv."
        )
    state, runs, observations = model.state, model.state.data.runs, model.state.data.observations
    state.trained_process()
    # Runs that were added since the fit have their rows in another order.
    members = (state if len(runs.X) == state.data.scales.run_count else state.copy()).members()
    latent, valued = members[0].latent, ~runs.Y.isnan()
    if valued.sum() < 2 or not latent.layers or latent.size <= len(latent.trend.covariance):
        raise ValueError(
            "Leaving one out needs two values in train_Y off the boundaries, and more rows than trend coefficients."
        )
    rows = observations[observations.layer.argsort(stable=True)]
    place = np.unique(torch.cat([runs.X, rows.points]).cpu().numpy() + 0.0, axis=0, return_inverse=True)[1]
    of_run, of_row = torch.from_numpy(place).to(rows.run).split([len(runs.X), len(rows)])
    # A derivative that was given apart from the runs goes with a run at its point, if there is one.
    run_there = (len(runs.X) + torch.arange(len(place)).to(of_run)).scatter(
        0, of_run, torch.arange(len(of_run)).to(of_run)
    )
    groups, weights = (
        rows.run.where(rows.run >= 0, run_there[of_row]),
        runs.Y.new_tensor([m.hyper.weight for m in members]),
    )
    each, spreads = map(
        torch.stack, zip(*(_left_out(member, state.data, rows, groups) for member in members), strict=True)
    )
    means = weights @ each
    variances = weights @ (spreads + (each - means).square())

    # A run that gives no row of its own, on a boundary or exactly repeated, is still known without it.
    exact = valued & (runs.variance == 0)
    repeated = exact & (of_run[exact].bincount(minlength=len(place))[of_run] > 1)
    own = (rows.kind == 0) & (rows.run >= 0) & ~repeated[rows.run] & ~means.isnan()
    mean, variance = torch.zeros_like(runs.Y), torch.zeros_like(runs.Y)
    if (still_known := valued.index_fill(0, rows.run[own], False)).any():
        known = model.predict(runs.X[still_known])
        mean[still_known], variance[still_known] = known.mean, known.variance
    mean[rows.run[own]], variance[rows.run[own]] = means[own], variances[own]
    dof = max(state.degrees_of_freedom() - 1, 3)
    return Report(runs.Y[valued], mean[valued], variance[valued], state.run_noise(), dof)
