"""Several outputs as one process. They are its last batch dimension, so points are `n x d` or `... x 1 x n x d`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gpytorch_kb.kernels.rows import Rows, join
from gpytorch_kb.processes.process import Moments, Paths, Process


@dataclass(frozen=True)
class Scaled(Process):
    """A batch of means that share a covariance, apart from the `k` factors on it."""

    process: Process
    factors: Tensor

    def at(self, rows: Rows, mean: bool = True) -> Moments:
        own, factors = self.process.at(rows, mean), self.factors[:, None]
        variance = own.variance * factors
        return Moments(rows, own.mean, variance, own.prior_variance * factors, variance[..., None][..., :0], own)

    def covariance(self, first: Moments, second: Moments) -> Tensor:
        return self.process.covariance(first.parts, second.parts) * self.factors[:, None, None]

    def magnitude(self, moments: Moments) -> Tensor:
        return self.process.magnitude(moments.parts) * self.factors[:, None]

    def paths(self, shape: torch.Size) -> Paths:
        draw = self.process.paths(shape)
        return lambda rows: torch.lerp(self.process.at(rows).mean, draw(rows), self.factors.sqrt()[:, None])


@dataclass(frozen=True)
class Stacked(Process):
    """Independent processes, each of one output or of a batch."""

    parts: Sequence[Process]
    outputs: Sequence[Sequence[int]]

    @cached_property
    def _order(self) -> Tensor | None:
        order = torch.cat([*map(torch.as_tensor, self.outputs)]).argsort()
        return None if order.equal(torch.arange(len(order))) else order

    def _joined(self, each: Sequence[Tensor], events: int = 1) -> Tensor:
        sized = [
            part.expand(*part.shape[: -events - 1], len(own), *part.shape[-events:])
            for part, own in zip(each, self.outputs, strict=True)
        ]
        joined = join(sized, -events - 1, events + 1)
        return joined if self._order is None else joined.index_select(-events - 1, self._order.to(joined.device))

    def at(self, rows: Rows, mean: bool = True) -> Moments:
        each = [part.at(rows, mean) for part in self.parts]
        means, variances, priors = list(zip(*each, strict=True))[1:4]
        variance = self._joined(variances)
        found = self._joined(means) if mean else None
        return Moments(rows, found, variance, self._joined(priors), variance[..., None][..., :0], each)

    def covariance(self, first: Moments, second: Moments) -> Tensor:
        each = zip(self.parts, first.parts, second.parts, strict=True)
        return self._joined([part.covariance(left, right) for part, left, right in each], 2)

    def magnitude(self, moments: Moments) -> Tensor:
        return self._joined([part.magnitude(own) for part, own in zip(self.parts, moments.parts, strict=True)])

    def paths(self, shape: torch.Size) -> Paths:
        each = zip(self.parts, self.outputs, strict=True)
        draws = [part.paths(torch.Size([*shape[:-1], len(own)])) for part, own in each]
        return lambda rows: self._joined([draw(rows) for draw in draws])
