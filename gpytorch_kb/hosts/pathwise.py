"""BoTorch's pathwise sampling, with paths that obey the boundaries."""

from typing import Any

import torch
from botorch.sampling.pathwise import SamplePath
from botorch.sampling.pathwise.features import FeatureMap
from botorch.sampling.pathwise.features.generators import GenKernelFeatures
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from gpytorch.kernels import Kernel
from torch import Tensor

from gpytorch_kb.boundaries.layout import Layout
from gpytorch_kb.hosts.exact_gp import ExactModel
from gpytorch_kb.hosts.kernel import BoundaryAdjustedKernel, process_of
from gpytorch_kb.hosts.stationary import ProductMaternKernel
from gpytorch_kb.hosts.units import Draws
from gpytorch_kb.hosts.warped import WarpedKernel
from gpytorch_kb.kernels.features import FourierFeatures
from gpytorch_kb.kernels.rows import Segment, broadcast
from gpytorch_kb.optimize import outside_inference_mode


@GenKernelFeatures.register((BoundaryAdjustedKernel, ProductMaternKernel, WarpedKernel))
class _Features(FeatureMap):
    def __init__(self, kernel: Kernel, *, num_outputs: int, **ignored: Any) -> None:
        super().__init__()
        self.kernel, self.batch_shape, self._count = kernel, kernel.batch_shape, 2 * (num_outputs // 2)
        trend_root = getattr(kernel, "trend_root", None)
        layout = getattr(kernel, "layout", Layout([]))
        errors = sum(bool(boundary.error) + bool(boundary.samples) for boundary in layout.approximate)
        self.num_outputs = self._count * (1 + errors) + sum(len(samples.X) for samples in layout.samples)
        self.num_outputs += 0 if trend_root is None else len(trend_root)
        # BoTorch chains a ScaleKernel's factor onto the output transform, so there must be one.
        self.input_transform, self.output_transform = None, torch.nn.Identity()
        self._seed = int(torch.randint(2**31, ()))
        self._draws: Draws | None = None

    def forward(self, x: Tensor) -> Tensor:
        process = process_of(self.kernel, x)
        if self._draws is None:  # Under active_dims, the inputs' full width is first seen here.
            with torch.no_grad():
                prior = process_of(self.kernel, x).prior
                errors = [error.paths(torch.Size([self._count])) for error in prior.errors]
                self._draws = Draws(FourierFeatures(prior.factors, prior.warp, self._count, self._seed), errors)
        features = process.features(self._draws, process.locate([Segment(x)]))
        return features.expand(*broadcast(self.batch_shape, features.shape[:-2]), -1, -1).to(x.dtype)


@DrawMatheronPaths.register(ExactModel)
class _Paths(SamplePath):
    @outside_inference_mode
    @torch.no_grad()
    def __init__(self, model: ExactModel, *, sample_shape: torch.Size, **ignored: Any) -> None:
        super().__init__()
        self._like = model.state.data.runs.X
        self._paths = model.state.trained_process().paths(
            torch.Size([*sample_shape, *model.batch_shape, *model.state.output_shape])
        )

    def forward(self, x: Tensor) -> Tensor:
        return self._paths([Segment(x.to(self._like))])

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        """The model is not an ensemble, so this changes nothing."""
