"""BoTorch's pathwise sampling, with paths that obey the boundaries."""

from typing import Any, NamedTuple

import torch
from botorch.sampling.pathwise import SamplePath
from botorch.sampling.pathwise.features import FeatureMap
from botorch.sampling.pathwise.features.generators import GenKernelFeatures
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from gpytorch.kernels import Kernel
from torch import Tensor

from gpytorch_kb.hosts.exact_gp import ExactModel
from gpytorch_kb.hosts.kernel import BoundaryAdjustedKernel, process_of
from gpytorch_kb.hosts.stationary import ProductMaternKernel
from gpytorch_kb.hosts.units import InModelUnits
from gpytorch_kb.hosts.warped import WarpedKernel
from gpytorch_kb.kernels.rows import Segment, broadcast
from gpytorch_kb.optimize import outside_inference_mode
from gpytorch_kb.processes.process import Paths


class _Drawn(NamedTuple):
    process: InModelUnits
    batch_shape: torch.Size
    paths: Paths


@GenKernelFeatures.register((BoundaryAdjustedKernel, ProductMaternKernel, WarpedKernel))
class _Features(FeatureMap):
    """Each feature is a sample path of the kernel, scaled down. So whatever a process can draw has features."""

    def __init__(self, kernel: Kernel, *, num_outputs: int, **ignored: Any) -> None:
        super().__init__()
        self.kernel = kernel
        self.batch_shape = kernel.batch_shape
        self.num_outputs = num_outputs
        # BoTorch chains a ScaleKernel's factor onto the output transform, so there must be one.
        self.input_transform = None
        self.output_transform = torch.nn.Identity()
        self._seed = int(torch.randint(2**31, ()))
        self._drawn: _Drawn | None = None

    @torch.no_grad()
    def _draw(self, x: Tensor) -> _Drawn:
        process = process_of(self.kernel, x)
        batch = broadcast(self.batch_shape, process.at([Segment(x.flatten(0, -2)[:1])]).variance.shape[:-1])
        with torch.random.fork_rng():
            torch.manual_seed(self._seed)
            return _Drawn(process, batch, process.process.deviations(torch.Size([self.num_outputs, *batch])))

    def forward(self, x: Tensor) -> Tensor:
        process, batch, paths = self._drawn = self._drawn or self._draw(x)  # Only now is the inputs' full width known.
        x = x.expand(*broadcast(batch, x.shape[:-2]), -1, -1)
        further = x.shape[: -2 - len(batch)]
        points = x.reshape(-1, *batch, *x.shape[-2:]).movedim(0, -3).flatten(-3, -2)
        features = paths(process.raw([Segment(points)])).movedim(0, -1) / self.num_outputs**0.5
        features = features.unflatten(-2, (-1, x.shape[-2])).movedim(-3, 0)
        return features.reshape(*further, *features.shape[1:]).to(x.dtype)


@DrawMatheronPaths.register(ExactModel)
class _Paths(SamplePath):
    @outside_inference_mode
    @torch.no_grad()
    def __init__(self, model: ExactModel, *, sample_shape: torch.Size, **ignored: Any) -> None:
        super().__init__()
        self._like = model.state.runs.X
        self._paths = model.state.trained_process().paths(
            torch.Size([*sample_shape, *model.batch_shape, *model.state.output_shape])
        )

    def forward(self, x: Tensor) -> Tensor:
        return self._paths([Segment(x.to(self._like))])

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        """The model is not an ensemble, so this changes nothing."""
