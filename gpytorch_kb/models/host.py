"""What GPyTorch and BoTorch expect of an exact model, served from an `Emulator`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.model import FantasizeMixin
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.models import ExactGP
from torch import Tensor, nn

from gpytorch_kb.algebra.posterior import Posterior
from gpytorch_kb.algebra.rows import join
from gpytorch_kb.inputs import ArrayLike, as_points
from gpytorch_kb.models.distributions import LossTerm, RunLikelihoodModule, RunNoise, TrainingNormal, joint_normal
from gpytorch_kb.models.emulator import Emulator
from gpytorch_kb.models.knowledge import Knowledge
from gpytorch_kb.models.prior import BoundaryPrior, assimilate
from gpytorch_kb.models.runs import Runs


class HostModel(ExactGP, GPyTorchModel, FantasizeMixin):  # type: ignore[misc]
    _num_outputs = 1

    def __init__(self, emulator: Emulator) -> None:
        # ExactGP's constructor would only store the training data, which are properties here.
        super(ExactGP, self).__init__()
        self.hyper, self.likelihood = emulator.hyper, RunLikelihoodModule(RunNoise(emulator.run_variances))
        self.prediction_strategy = None
        ExactGP.register_added_loss_term(self, "boundaries_and_prior")
        self._adopt(emulator)

    @classmethod
    def _from_emulator(cls, emulator: Emulator) -> Self:
        model = object.__new__(cls)
        HostModel.__init__(model, emulator)
        return model.eval()

    def _adopt(self, emulator: Emulator) -> None:
        self.emulator, self.likelihood.noise_covar.variances = emulator, emulator.run_variances
        ExactGP.update_added_loss_term(self, "boundaries_and_prior", LossTerm(emulator.boundaries_and_prior))

    @property
    def batch_shape(self) -> torch.Size:
        return self.emulator.batch_shape

    @property
    def train_inputs(self) -> tuple[Tensor]:
        """The `n x d` inputs of the runs that have values."""
        runs = self.emulator.runs
        X = join([runs.X[~runs.Y.isnan()], *(fantasy.X for fantasy in self.emulator.fantasies)], -2)
        return (X.expand(*self.batch_shape, -1, -1),)

    @property
    def train_targets(self) -> Tensor:
        """Their `n` values."""
        Y = self.emulator.runs.Y
        return join([Y[~Y.isnan()], *(f.Y for f in self.emulator.fantasies)], -1, 1).expand(*self.batch_shape, -1)

    def set_train_data(self, inputs: Any = None, targets: Tensor | None = None, strict: bool = True) -> None:
        """Replace the runs, in raw units. The hyperparameters stay until the next `fit`."""
        old = self.emulator
        if old.fantasies or not old.runs.gradients.isnan().all():
            raise ValueError(
                "set_train_data would leave gradients or fantasies out of step. Build a new KnownBoundaryGP."
            )
        X = old.runs.X if inputs is None else inputs[0] if isinstance(inputs, tuple) else inputs
        runs = Runs.checked(X, old.runs.Y if targets is None else targets, None, None, old.knowledge.dim, old.names)
        if strict and runs.X.shape != old.runs.X.shape:
            raise ValueError(f"The inputs' shape would change from {tuple(old.runs.X.shape)}. Pass strict=False.")
        variance = old.runs.variance if len(runs.X) == len(old.runs.X) else runs.variance + old.new_variance
        runs = replace(runs, variance=variance, derivatives=old.runs.derivatives).to(old.runs.X.device)
        self._adopt(old.rebuilt(runs, old.hyper))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a change of device. Stay in float64, since exact conditioning needs it."""
        old = self.emulator
        device = fn(old.runs.X.new_empty(0)).device
        if device != old.runs.X.device:
            self.hyper.to(device)
            runs, scales = old.runs.to(device), old.knowledge.scales
            scales = scales._replace(bounds=scales.bounds.to(device), box=scales.box.to(device))
            knowledge = Knowledge.at_scales(old.knowledge.layout, old.knowledge.trend, scales)
            moved = tuple(fantasy.to(device) for fantasy in old.fantasies)
            self._adopt(replace(old, runs=runs, knowledge=knowledge, fantasies=moved, _cache=None))
        return self

    def load_state_dict(  # type: ignore[override]
        self, state_dict: Any, strict: bool = True, keep_transforms: bool = True, assign: bool = False
    ) -> Any:
        return nn.Module.load_state_dict(self, state_dict, strict, assign)

    def _points(self, X: ArrayLike) -> Tensor:
        """`... x q x d` float64 points that keep their gradients."""
        dim, like = self.emulator.knowledge.dim, self.emulator.runs.X
        if not isinstance(X, Tensor) or X.ndim < 2:
            flat = isinstance(X, Tensor) and X.requires_grad
            X = X.view(-1, dim) if flat else as_points(X, "X", dim, self.emulator.names)
        if X.shape[-1] != dim:
            raise ValueError(f"X has shape {tuple(X.shape)}, but needs ... x q x {dim}: a column per input.")
        return X.to(like)

    def _log_density(self, targets: Tensor) -> Tensor:
        own = self.train_targets
        if targets.shape != own.shape or not torch.equal(targets.to(own), own):
            raise ValueError("The marginal likelihood is that of the model's own runs. Pass model.train_targets.")
        if not len(own) or self.emulator.fantasies:
            raise ValueError("GPyTorch's marginal likelihood needs runs with values, and no fantasies. Use .fit().")
        self.emulator.hyper.student.zero_()
        return self.emulator.likelihood.log_density(self.emulator.hyper.setting())

    def forward(self, X: Tensor) -> MultivariateNormal:
        """The values at `X` given the boundaries and any derivatives, but not the runs' values.

        The trend's coefficients are held at their estimate. BoTorch's `loo_cv` builds on this.
        """
        emulator, X = self.emulator, self._points(X)
        setting, fitted = emulator.hyper.setting(), emulator.process()
        prior = BoundaryPrior(setting, emulator.knowledge, fitted.coefficients if fitted.layers else None)
        derivatives = emulator.observations[emulator.observations.kind > 0]
        return joint_normal(assimilate(Posterior(prior, nugget=fitted.nugget), derivatives, setting.noise), X)

    def __call__(self, X: Tensor) -> MultivariateNormal:
        if self.training:
            own = self.train_inputs[0]
            if settings.debug.on() and not torch.equal(self._points(X), own):
                raise RuntimeError("You must train on the training inputs! Call .eval() to predict.")
            return TrainingNormal(own.shape[-2], self._log_density, lambda: self.forward(X))
        return self.forward(X) if settings.prior_mode.on() else self._predictive(self._points(X))

    def _predictive(self, X: Tensor) -> MultivariateNormal:
        self.emulator.require_trained()
        return joint_normal(self.emulator.process(), X)
