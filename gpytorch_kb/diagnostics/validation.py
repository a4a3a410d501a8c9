"""Validation on held-out runs, and by leaving one run out."""

from typing import Any, cast

import torch
from scipy.linalg import lapack
from torch import Tensor

from gpytorch_kb.adapters import describe
from gpytorch_kb.data.reading import Tables
from gpytorch_kb.diagnostics.report import Report, Reports
from gpytorch_kb.inputs import ArrayLike, Names, as_values, as_variances, column_label, require_same_index
from gpytorch_kb.kernels.rows import Segment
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


def _ends(model: KnownBoundaryGP, X: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    lower, upper = model.quantiles_at(X, noise.t())(torch.tensor([0.025, 0.975], dtype=torch.float64))
    return lower, upper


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
    is_ours = isinstance(model, KnownBoundaryGP)
    marginal = found.predict(X)
    first = slice(MOST_JOINT_POINTS)
    own_noise = found.source.noise_at(X).t()
    if is_ours:  # Away from the runs, the variance already allows for noise that was taken for structure.
        own_noise = own_noise + (model.state.possible_noise() - marginal.variance).relu()
    if found.several:
        table = model.state.read(Tables(X, y, own_noise if variance is None else variance))
        dof = marginal.degrees_of_freedom
        ends = _ends(model, X, table.variance)
        return Reports(table.Y, marginal.mean, marginal.variance, table.variance, dof, model.output_names, inputs, ends)
    y = as_values(y, "y", len(X)).to(X)
    noise = as_variances(own_noise if variance is None else variance, "variance", len(X)).to(X)
    covariance = noise[first].diag() + cast(Tensor, found.predict(X[first], full_cov=True).covariance)
    round_off = 1e-12 * covariance.diagonal().max() + 1e-20 * y.square().max()
    if is_ours:
        nugget = model.state.ensemble().nugget
        round_off += 30 * nugget * model.state.process().at([Segment(X[first])]).prior_variance.max()
    pivoted = _pivoted_errors((marginal.mean - y)[first], covariance, round_off.item())
    dof = marginal.degrees_of_freedom
    return Report(
        y, marginal.mean, marginal.variance, noise, dof, pivoted, inputs, _ends(model, X, noise) if is_ours else None
    )


@torch.no_grad()
def leave_one_out(model: KnownBoundaryGP) -> Any:
    """Predict each run's value from the runs at other points, in closed form, with the hyperparameters unchanged.

    A run, its replicates and every derivative at its point are dropped together. The hyperparameters have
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
    state = model.state
    state.trained_process()
    runs = state.runs
    Y = state.runs.Y
    if (valued := ~Y.isnan()).sum(0).min() < 2:
        raise ValueError(_TOO_FEW)
    found = Y.new_empty(2, *Y.shape)
    for outputs, ensemble, _ in state.served_in_order():
        if not ensemble.can_leave_out:
            raise ValueError(_TOO_FEW)
        found[..., outputs] = torch.stack(ensemble.left_out_runs(runs)).mT
    if state.components.suits(runs):
        found[0] = found[0].lerp(state.components.left_out(runs), state.components.shares.to(Y))
    found[0] = found[0].clamp(*state.output_bounds())
    # A run on a boundary gives no row, and is still known without one.
    if (still_known := (found[0].isnan() & valued).any(1)).any():
        known = model.predict(runs.X[still_known])
        own = found[:, still_known]
        found[:, still_known] = torch.stack([known.mean, known.variance]).view_as(own).where(own[0].isnan(), own)
    dof = max(state.degrees_of_freedom() - 1, 3)
    if state.output_shape:
        return Reports(
            Y, found[0], found[1], state.run_noise(), dof, model.output_names, _by_label(runs.X, model.input_names)
        )
    inputs = _by_label(runs.X[valued[:, 0]], model.input_names)
    return Report(Y[valued], found[0][valued], found[1][valued], state.run_noise(), dof, None, inputs)
