"""Random features of our kernels, which give BoTorch's pathwise sampling paths that obey the boundaries."""

from __future__ import annotations

from typing import Any

import torch
from botorch.sampling.pathwise.features import FeatureMap
from botorch.sampling.pathwise.features.generators import GenKernelFeatures
from gpytorch.kernels import Kernel
from torch import Tensor

from gpytorch_kb.algebra.features import FourierFeatures
from gpytorch_kb.algebra.rows import Segment
from gpytorch_kb.modules.kernel import BoundaryAdjustedKernel, algebra_of, scaled
from gpytorch_kb.modules.matern import ProductMaternKernel


class _Features(FeatureMap):
    """(I - P) of the base kernel's Fourier features."""

    def __init__(self, kernel: Kernel, num_outputs: int) -> None:
        super().__init__()
        self.kernel, self.batch_shape, self.num_outputs = kernel, kernel.batch_shape, 2 * (num_outputs // 2)
        # BoTorch chains a ScaleKernel's factor onto the output transform, so there must be one.
        self.input_transform, self.output_transform = None, torch.nn.Identity()
        self._seed = int(torch.randint(2**31, ()))
        self._features: FourierFeatures | None = None

    def forward(self, x: Tensor) -> Tensor:
        algebra, scale = algebra_of(self.kernel, x)
        if self._features is None:  # Under active_dims, the inputs' full width is first seen here.
            self._features = FourierFeatures(algebra.factors, x.shape[-1], self.num_outputs, seed=self._seed)
        points = x.double()
        if isinstance(self.kernel, BoundaryAdjustedKernel):
            algebra.layout.require_within_limit(constant_trend=False)
            projector = self.kernel.projector(x.shape[-1])
            projected = projector.evaluate(self._features, points, (), self.kernel.to_model_units(projector.places, x))
            features = algebra.session().interpolation(Segment(points)).remainder(projected)
        else:
            features = self._features(points, ())
        return scaled(features, None if scale is None else scale.sqrt(), False, self.batch_shape).to(x.dtype)


@GenKernelFeatures.register((BoundaryAdjustedKernel, ProductMaternKernel))
def _features(kernel: Kernel, *, num_inputs: int, num_outputs: int, **kwargs: Any) -> FeatureMap:
    return _Features(kernel, num_outputs)
