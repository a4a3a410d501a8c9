"""A batch of separately fitted models, which is what BoTorch's `batch_cross_validation` builds."""

from __future__ import annotations

from typing import Any

import torch
from botorch.posteriors import GPyTorchPosterior
from gpytorch.models import GP
from linear_operator.operators import DenseLinearOperator
from torch import Tensor, nn

from gpytorch_kb.models.distributions import RawUnitNormal


class Folds(GP):
    """One model per leading row of `train_X`, `train_Y`, and `train_Yvar` and `train_dY` if they have one."""

    num_outputs = 1

    def __init__(self, model_class: type, train_X: Tensor, train_Y: Tensor, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        if getattr(train_Y, "shape", None) != (*train_X.shape[:2], 1):
            raise ValueError(
                f"train_X has shape {tuple(train_X.shape)}. It needs (n, d), or folds with a folds x n x 1 train_Y."
            )
        batched = [name for name in ("train_Yvar", "train_dY") if getattr(kwargs.get(name), "ndim", 0) == 3]
        self.models: Any = nn.ModuleList(
            model_class(X, Y, *args, **{**kwargs, **{name: kwargs[name][fold] for name in batched}})
            for fold, (X, Y) in enumerate(zip(train_X, train_Y, strict=True))
        )
        self.likelihood, self.batch_shape = self.models[0].likelihood, train_X.shape[:1]

    def fit(self) -> Folds:
        for model in self.models:
            model.fit()
        return self

    def custom_fit(self, mll: Any, **ignored: Any) -> Any:
        self.fit()
        return mll.eval()

    def posterior(self, X: Tensor, observation_noise: bool = False) -> GPyTorchPosterior:
        """Each fold's posterior at its own `q x d` slice of the `folds x q x d` points."""
        slices = zip(self.models, X.expand(len(self.models), -1, -1), strict=True)
        normals = [
            model.posterior(points, observation_noise=observation_noise).distribution for model, points in slices
        ]
        covariance = DenseLinearOperator(torch.stack([normal.covariance_matrix for normal in normals]))
        return GPyTorchPosterior(RawUnitNormal(torch.stack([normal.mean for normal in normals]), covariance))
