"""Validation on held-out runs, and by leaving one run out."""

import math
from typing import Any, cast

import numpy as np
import torch
from scipy.linalg import lapack
from torch import Tensor

from gpytorch_kb.adapters import describe
from gpytorch_kb.data.observations import Observations
from gpytorch_kb.data.training import TrainingData
from gpytorch_kb.diagnostics.report import Report, Reports
from gpytorch_kb.inputs import ArrayLike, Names, as_values, as_variances, column_label, require_same_index
from gpytorch_kb.kernels.rows import Segment
from gpytorch_kb.model import KnownBoundaryGP
from gpytorch_kb.state.current import ModelState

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
        table = found.source.checked(X, y, found.source.new_noise()[None] if variance is None else variance, None)
        own = found.predict(X)
        dof = own.degrees_of_freedom
        return Reports(table.Y, own.mean, own.variance, table.variance, dof, model.output_names, inputs)
    y = as_values(y, "y", len(X)).to(X)
    noise = as_variances(found.source.new_noise() if variance is None else variance, "variance", len(X)).to(X)
    marginal, first = found.predict(X), slice(MOST_JOINT_POINTS)
    covariance = noise[first].diag() + cast(Tensor, found.predict(X[first], full_cov=True).covariance)
    round_off = 1e-12 * covariance.diagonal().max() + 1e-20 * y.square().max()
    if isinstance(model, KnownBoundaryGP):
        nugget = max(member.latent.nugget for member in model.state.members())
        round_off += 30 * nugget * model.state.process().at([Segment(X[first])], mean=False).prior_variance.max()
    pivoted = _pivoted_errors((marginal.mean - y)[first], covariance, round_off.item())
    return Report(y, marginal.mean, marginal.variance, noise, marginal.degrees_of_freedom, pivoted, inputs)


def _of_member(member: Any, data: TrainingData, rows: Observations, groups: Tensor) -> tuple[Tensor, Tensor]:
    """One GP's mean and variance for each row of a value, given the other groups."""
    errors, variances = member.latent.left_out(groups)
    values = torch.cat([*map(member.latent.values_in, member.latent.layers)], -1)
    noise = torch.cat([layer.noise for layer in member.latent.layers])
    mean, variance = values - errors, (variances - noise).clamp_min(0)
    variance = variance * member.factors[:, None] if hasattr(member, "factors") else variance
    mean, variance = mean[..., rows.kind == 0], variance[..., rows.kind == 0]
    if member.hyper.is_plain:
        return mean, variance
    value, slope = member.hyper.output(data).raw(Segment(rows[rows.kind == 0].points), lambda wrt: mean)
    return value(()), variance * slope(()).square()


def _of_runs(part: Any, X: Tensor, exact: Tensor) -> Tensor:
    """For a `ModelState` or a `Batch`, the `2 x ... x n` means and variances. NaN if a run gives no row of its own."""
    if isinstance(part, ModelState):
        # Runs that were added since the fit have their rows in another order.
        members = (part if len(X) == part.data.scales.run_count else part.copy()).members()
        observations, weights = part.data.observations, X.new_tensor([member.hyper.weight for member in members])
    else:
        members, observations, weights = part.members, part.rows, part.weights.T
    if not (latent := members[0].latent).layers or latent.size <= len(latent.trend.covariance):
        raise ValueError(_TOO_FEW)
    rows = observations if latent.layers[0].reduction else observations[observations.layer.argsort(stable=True)]
    numbers = torch.arange(len(X), device=X.device)
    place = np.unique(rows.sites.cpu().numpy() + 0.0, axis=0, return_inverse=True)[1]
    of_run, of_row = (torch.from_numpy(place).to(numbers)[own] for own in (numbers, rows.site))
    # A derivative that was given apart from the runs goes with a run at its point, if there is one.
    run_there = (len(X) + torch.arange(len(place)).to(numbers)).scatter(0, of_run, numbers)
    groups = rows.run.where(rows.run >= 0, run_there[of_row])
    each, spreads = map(torch.stack, zip(*(_of_member(m, part.data, rows, groups) for m in members), strict=True))
    means = (weights[..., None] * each).sum(0)
    variances = (weights[..., None] * (spreads + (each - means).square())).sum(0)
    rows = rows[rows.kind == 0]
    repeated = exact & (of_run[exact].bincount(minlength=len(place))[of_run] > 1)
    own, found = (
        (rows.run >= 0) & ~repeated[rows.run],
        X.new_full((2, *means.shape[:-1], len(X)), torch.nan),
    )
    found[..., rows.run[own]] = torch.stack([means, variances])[..., own]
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
    runs = state.table if state.output_shape else state.data.runs
    Y, variance = (part.reshape(len(runs.X), model.num_outputs) for part in (runs.Y, runs.variance))
    if (valued := ~Y.isnan()).sum(0).min() < 2:
        raise ValueError(_TOO_FEW)
    found = Y.new_empty(2, *Y.shape)
    for outputs, part in state.parts() if state.output_shape else [([0], state)]:
        exact = valued[:, outputs[0]] & (variance[:, outputs[0]] == 0) & (not math.isnan(part.data.new_variance))
        found[..., outputs] = _of_runs(part, runs.X, exact).view(2, -1, len(Y)).mT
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
