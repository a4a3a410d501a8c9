"""Sample paths of `KnownBoundaryGP`, for BoTorch's `draw_matheron_paths`."""

from __future__ import annotations

from typing import Any

import torch
from botorch.sampling.pathwise import SamplePath
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from torch import Tensor

from gpytorch_kb.algebra.features import FourierFeatures
from gpytorch_kb.algebra.rows import Rows, Segment, join
from gpytorch_kb.models.host import HostModel

FEATURES = 1024


class PosteriorPath(SamplePath):
    """Matheron's rule: a prior draw that is zero on the boundaries, plus the mean given the data less that draw."""

    def __init__(self, model: HostModel, sample_shape: torch.Size) -> None:
        super().__init__()
        model.emulator.require_trained()
        self.knowledge, process = model.emulator.knowledge, model.emulator.process()
        self.knowledge.layout.require_within_limit(constant_trend=False)
        with torch.no_grad():
            setting = model.emulator.hyper.setting()
            self.kernel, like = setting.conditioned(self.knowledge), setting.lengthscale
            seed = int(torch.randint(2**31, ()))
            self.features = FourierFeatures(
                [setting.factor()], self.knowledge.dim, FEATURES, seed, setting.warp(self.knowledge)
            )
            shape, stddev = (*sample_shape, *model.batch_shape), process.prior.scale.sqrt()
            self.weights = stddev * torch.randn(*shape, FEATURES, dtype=like.dtype, device=like.device)
            draws = [self._draw(layer.rows) for layer in process.layers]
            noises = [stddev * layer.noise.sqrt() for layer in process.layers]
            self.process = process.shifted([-d - sd * torch.randn_like(d) for d, sd in zip(draws, noises, strict=True)])

    def _draw(self, rows: Rows) -> Tensor:
        parts = []
        for segment in rows:
            projected = self.knowledge.projector.evaluate(self.features, *segment)
            features = self.kernel.session().interpolation(segment).remainder(projected)
            parts.append(torch.einsum("...mf,...f->...m", features, self.weights))
        return join(parts, -1, 1)

    def forward(self, x: Tensor) -> Tensor:
        rows = [Segment(x.to(self.weights))]
        return self._draw(rows) + self.process.mean(self.process.view(rows))

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        """The model is not an ensemble, so this changes nothing."""


@DrawMatheronPaths.register(HostModel)
def _draw_paths(model: HostModel, *, sample_shape: torch.Size, **ignored: Any) -> PosteriorPath:
    return PosteriorPath(model, sample_shape)
