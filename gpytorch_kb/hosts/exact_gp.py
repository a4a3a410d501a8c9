"""What GPyTorch and BoTorch expect of an exact model, served from a `State`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.model import FantasizeMixin
from botorch.posteriors import GPyTorchPosterior
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from gpytorch.models import ExactGP
from linear_operator.operators import DenseLinearOperator
from torch import Tensor, nn

from gpytorch_kb.data.reading import CONSTRUCTOR, Tables
from gpytorch_kb.hosts.distributions import LossTerm, RunLikelihood, RunNoise, as_multitask, joint_normal, normals_apart
from gpytorch_kb.hosts.marginal import MarginalLikelihood
from gpytorch_kb.hosts.views import modules_of, without_values
from gpytorch_kb.inputs import ArrayLike, as_columns, column_index, require_unambiguous
from gpytorch_kb.kernels.rows import Segment, join
from gpytorch_kb.optimize import outside_inference_mode
from gpytorch_kb.state.changes import subset, with_runs
from gpytorch_kb.state.joint import correlation_of
from gpytorch_kb.state.state import Fantasy, State

MOST_FANTASY_SLOPES = 100
_NOT_ASSIGNABLE = {
    "input_transform": "It scales its inputs itself: give it raw ones, and bounds.",
    "outcome_transform": "It scales its output itself: give it the raw one.",
    "covar_module": "Pass the base kernel to the constructor as kernel.",
    "mean_module": "Pass the mean to the constructor as trend.",
}


class ExactModel(ExactGP, GPyTorchModel, FantasizeMixin):  # type: ignore[misc]
    """It holds one state, or for BoTorch's `batch_cross_validation` a model for each fold."""

    _num_outputs = 1

    def __init__(self, state: State | list[Self]) -> None:
        # ExactGP's constructor would only store the training data, which are properties here.
        super(ExactGP, self).__init__()
        self.prediction_strategy = None
        self.likelihood = RunLikelihood(RunNoise())
        self.folds: Any = nn.ModuleList(state) if isinstance(state, list) else ()
        if isinstance(state, State):
            ExactGP.register_added_loss_term(self, "beyond_the_values")
            self._adopt(state)

    @classmethod
    def from_state(cls, state: State) -> Self:
        model = object.__new__(cls)
        ExactModel.__init__(model, state)
        return model.eval()

    @property
    def _supports_cache_root(self) -> bool:
        """BoTorch's cached roots take the outputs to be independent."""
        return self.num_outputs == 1

    def _adopt(self, state: State) -> None:
        self._state = state
        self._marginal = MarginalLikelihood(state)
        self.hyper = state.stored
        self._num_outputs = (*state.output_shape, 1)[0]
        self.likelihood.noise_covar.variances = state.run_noise
        ExactGP.update_added_loss_term(self, "beyond_the_values", LossTerm(self._marginal.other_terms))

    def _of_one_output(self, feature: str) -> State:
        if self.state.output_shape:
            raise ValueError(f"{feature} needs one output. Use model.subset_output([i]), or a model of that column.")
        return self.state

    @property
    def state(self) -> State:
        if self.folds:
            raise ValueError("A batch of folds has only fit and posterior. For the rest, use model.folds[i].")
        return self._state

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _NOT_ASSIGNABLE:
            raise AttributeError(f"A KnownBoundaryGP cannot be assigned this {name}. {_NOT_ASSIGNABLE[name]}")
        super().__setattr__(name, value)

    @property
    def mean_module(self) -> Mean:
        """The leading GP's prior mean given the boundaries, in raw units, with the trend at its estimate."""
        return self._of_one_output("mean_module").derived(modules_of)[0]

    @property
    def covar_module(self) -> Kernel:
        """Its calibrated prior covariance given the boundaries, in raw units. A model that takes it gets a copy."""
        return self._of_one_output("covar_module").derived(modules_of)[1]

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size([len(self.folds)]) if self.folds else self.state.batch_shape

    @property
    def train_inputs(self) -> tuple[Tensor]:
        """The `n x d` inputs of the runs that have values."""
        state = self.state
        X = state.runs.X if state.output_shape else state.runs.X[~state.runs.values.isnan()]
        X = join([X, *(f.X[..., 0, :, :] if state.output_shape else f.X for f in state.fantasies)], -2)
        return (X.expand(*self.batch_shape, -1, -1),)

    @property
    def train_targets(self) -> Tensor:
        """Their `n` values, or `n x k` for several outputs."""
        state = self.state
        Y = state.runs.Y.T if state.output_shape else state.runs.values[~state.runs.values.isnan()]
        Y = join([Y, *(f.Y for f in state.fantasies)], -1, 1).expand(*self.batch_shape, *state.output_shape, -1)
        return Y.mT if state.output_shape else Y

    @outside_inference_mode
    def set_train_data(self, inputs: Any = None, targets: Tensor | None = None, strict: bool = True) -> None:
        """Replace the runs, in raw units. The hyperparameters stay until the next `fit`."""
        state = self._of_one_output("set_train_data")
        old = state.runs
        if state.fantasies or not old.slopes.isnan().all():
            raise ValueError(
                "set_train_data would leave gradients or fantasies out of step. Build a new KnownBoundaryGP."
            )
        X = old.X if inputs is None else inputs[0] if isinstance(inputs, tuple) else inputs
        runs = state.read(Tables(X, old.Y if targets is None else targets), CONSTRUCTOR).to(old.X.device)
        if strict and runs.X.shape != old.X.shape:
            raise ValueError(f"The inputs' shape would change from {tuple(old.X.shape)}. Pass strict=False.")
        variance = old.variance if len(runs.X) == len(old.X) else runs.variance
        runs = replace(runs, variance=variance, derivatives=old.derivatives)
        self._adopt(with_runs(state, runs, keep_bounds=False))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a change of device. Stay in float64, since exact conditioning needs it."""
        for model in self.folds or [self]:
            if (device := fn(model.state.runs.X.new_empty(0)).device) != model.state.runs.X.device:
                model._adopt(model.state.to(device))
        return self

    def load_state_dict(  # type: ignore[override]
        self, state_dict: Any, strict: bool = True, keep_transforms: bool = True, assign: bool = False
    ) -> Any:
        outcome = nn.Module.load_state_dict(self, state_dict, strict)
        for model in self.folds or [self]:
            model._adopt(model.state.with_stored_noise())
        return outcome

    def subset_output(self, idcs: Any) -> Self:
        """A model of some of the outputs, by index or name."""
        chosen = self._places_of(idcs, "subset_output")
        if len(set(chosen)) < max(len(chosen), 1) or (self.state.fantasies and len(chosen) < self.num_outputs):
            raise ValueError(f"The outputs {idcs} must be distinct, and of a model that is not a fantasy.")
        return self.at_places(chosen)

    def _places_of(self, outputs: Any, argument: str) -> list[int]:
        names = self.state.spec.output_names
        outputs = as_columns(outputs, argument)
        require_unambiguous(outputs, argument, names)
        return [column_index(column, argument, self.num_outputs, names, "outputs") for column in outputs]

    def at_places(self, outputs: Sequence[int]) -> Self:
        """`subset_output`, for distinct indices that are known not to be names."""
        is_whole = list(outputs) == list(range(self.num_outputs))
        return self.from_state(self.state.copy() if is_whole else subset(self.state, outputs))

    def _points(self, X: ArrayLike) -> Tensor:
        """`... x q x d` float64 points that keep their gradients."""
        data = self.state.data
        if not isinstance(X, Tensor) or X.ndim < 2:
            flat = isinstance(X, Tensor) and X.requires_grad
            dim = data.boundaries.dim
            levels = self.state.spec.reachable
            X = X.view(-1, dim) if flat else levels.points(X, "X", dim, data.names)
        if X.shape[-1] != data.boundaries.dim:
            raise ValueError(
                f"X has shape {tuple(X.shape)}, but needs ... x q x {data.boundaries.dim}: a column per input."
            )
        return X.to(data.runs.X, copy=X.is_inference())

    @outside_inference_mode
    def forward(self, X: Tensor) -> MultivariateNormal:
        """The values at `X` given the boundaries and any derivatives, but not the runs' values.

        The trend's coefficients are held at their estimate. BoTorch's `loo_cv` builds on this.
        """
        return joint_normal(without_values(self._of_one_output("The prior")), self._points(X))

    @outside_inference_mode
    def __call__(self, X: Tensor) -> MultivariateNormal:
        if not self.training:
            return self.forward(X) if settings.prior_mode.on() else self.posterior(X).distribution
        self._of_one_output("Training by GPyTorch, in place of .fit(),")
        if settings.debug.on() and not torch.equal(self._points(X), self.train_inputs[0]):
            raise RuntimeError("You must train on the training inputs! Call .eval() to predict.")
        return self._marginal.of_values()

    @outside_inference_mode
    def posterior(  # type: ignore[override]
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Any:
        """BoTorch's differentiable Gaussian posterior of the values at `... x q x d` points.

        `observation_noise` is True for the model's own noise, or `... x q x k` variances. Outputs are correlated.
        """
        if self.training:
            self.eval()
        if self.folds:
            slices = zip(self.folds, X.expand(len(self.folds), -1, -1), strict=True)
            each = [fold.posterior(x, output_indices, observation_noise).distribution for fold, x in slices]
            covariance = DenseLinearOperator(torch.stack([normal.covariance_matrix for normal in each]))
            normal = MultivariateNormal(torch.stack([normal.mean for normal in each]), covariance)
        else:
            X = self._points(X)
            several = self.state.output_shape
            process = self.state.trained_process()
            if X.ndim > 2 and X.shape[-2] == 1 and not self.state.fantasies:
                normal = normals_apart(process, X)
            else:
                normal = joint_normal(process, X[..., None, :, :] if several else X)
            if observation_noise is not False:
                possible = (observation_noise is True) * self.state.possible_noise()[..., None]
                normal = self.likelihood.marginal(normal, noise=self._noise_at(X, observation_noise) + possible)
            if output_indices is not None and any(isinstance(output, str) for output in output_indices):
                output_indices = self._places_of(output_indices, "output_indices")
            normal = as_multitask(normal, output_indices, partial(correlation_of, self.state)) if several else normal
        posterior = GPyTorchPosterior(normal)
        return posterior if posterior_transform is None else posterior_transform(posterior=posterior, X=X)

    def _by_output(self, values: Tensor) -> Tensor:
        """From BoTorch's `... x q x k`, the process's `... x k x q`, or `... x q` for one output."""
        if self.state.output_shape:
            return torch.atleast_2d(values).mT
        return values[..., 0] if values.ndim > 1 and values.shape[-1] == 1 else values

    def _noise_at(self, X: Tensor, noise: Any) -> Tensor:
        """The variances of observations at the points. None and True stand for the model's own."""
        if noise is None or noise is True:
            return self.state.noise_at(X[..., None, :, :] if self.state.output_shape and X.ndim > 2 else X)
        noise = self._by_output(torch.as_tensor(noise, dtype=X.dtype))
        if noise.shape[-1:] not in ((), (1,), X.shape[-2:-1]) or not (noise >= 0).all():
            raise ValueError(f"The noise must be variances of shape ... x {X.shape[-2]} x {self.num_outputs}.")
        return noise.to(X)

    def _with_fantasy(self, X: Tensor, Y: Any, noise: Any, dY: Any) -> Self:
        Y, dY = (None if part is None else torch.as_tensor(part, dtype=X.dtype, device=X.device) for part in (Y, dY))
        Y = self._by_output(Y)
        noise = self._noise_at(X, noise)
        shape = (*self.state.output_shape, X.shape[-2])
        if self.state.output_shape:
            X = X[..., None, :, :]
            dY = None if dY is None else dY.transpose(-3, -2)
        if (
            Y.shape[-len(shape) :] != shape
            or (dY is not None and dY.shape[-2:] != X.shape[-2:])
            or not Y.isfinite().all()
        ):
            raise ValueError(
                f"For {X.shape[-2]} points, Y must be finite and ... x q x {self.num_outputs}, and dY ... x q x d."
            )
        return self.from_state(self.state.with_fantasy(Fantasy(X.clone(), Y.clone(), noise, dY)))

    @outside_inference_mode
    def fantasize(
        self,
        X: Tensor,
        sampler: Any,
        observation_noise: Tensor | None = None,
        gradients: bool | None = None,
        **ignored: Any,
    ) -> Self:
        """A batch of models, each of which has also seen one of the sampler's draws at the `... x q x d` points.

        The draws have the partials that all the runs have, in up to 100 inputs. `gradients` forces all, or none.
        """
        if not (X := self._points(X)).shape[-2]:
            return self.from_state(self.state.copy())
        state = self.state
        noise = True if observation_noise is None else observation_noise
        count, dim = X.shape[-2:]
        usual = ~state.data.runs.slopes.isnan().any(0) & (len(state.runs.X) > 0 and dim <= MOST_FANTASY_SLOPES)
        if not (columns := (usual.nonzero()[:, 0].tolist() if gradients is None else [*range(dim)] * gradients)):
            stated = self._noise_at(X, noise).mT if state.output_shape else self._noise_at(X, noise)[..., None]
            return self._with_fantasy(X, sampler(self.posterior(X, observation_noise=stated)), noise, None)
        points = X[..., None, :, :] if state.output_shape else X
        variances = state.row_noise([Segment(points, wrt) for wrt in [(), *zip(columns)]], self._noise_at(X, noise))
        normal = self.likelihood.marginal(joint_normal(state.trained_process(), points, columns), noise=variances)
        normal = as_multitask(normal, None, partial(correlation_of, state)) if state.output_shape else normal
        draws = sampler(GPyTorchPosterior(normal))
        Y = draws[..., :count, :]
        slopes = draws[..., count:, :].unflatten(-2, (-1, count)).movedim(-3, -1)
        dY = Y.new_full((*Y.shape, dim), torch.nan).index_copy(-1, X.new_tensor(columns).long(), slopes)
        return self._with_fantasy(X, Y, noise, dY if state.output_shape else dY[..., 0, :])

    def get_fantasy_model(self, inputs: Any, targets: Tensor, noise: Tensor | None = None) -> Any:
        """GPyTorch's form of `condition_on_observations`, with no output dimension on `targets` or `noise`."""
        X = inputs[0] if isinstance(inputs, list | tuple) else inputs
        shape = (...,) if self.state.output_shape else (..., None)
        return self.condition_on_observations(X, targets[shape], noise=None if noise is None else noise[shape])
