"""A second opinion on a few outputs: one Matern GP for each of their principal components. See docs/outputs.md."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gpytorch_kb import tuning
from gpytorch_kb.data.runs import Runs
from gpytorch_kb.fitting.default import estimate
from gpytorch_kb.inputs import as_tensor
from gpytorch_kb.kernels.rows import Segment
from gpytorch_kb.members.kernels import Columns, Matern52
from gpytorch_kb.processes.blended import Blended
from gpytorch_kb.processes.gaussian import FIT_NUGGET
from gpytorch_kb.processes.posterior import Posterior, condition
from gpytorch_kb.processes.process import Process
from gpytorch_kb.processes.trend import Trend
from gpytorch_kb.state.build_group import build_group
from gpytorch_kb.state.group import Served


class Components(nn.Module):
    """Its numbers are buffers, so that `state_dict` has them. They are all empty for a model that has no blend."""

    NAMES = "rotation", "lengthscale", "noise", "shares", "others"
    rotation: Tensor
    """`r x r`, from the outputs, followed by the `others`, to the components."""
    lengthscale: Tensor
    """`r x d`."""
    noise: Tensor
    """Each component's variance, over that of its GP."""
    shares: Tensor
    """Of each of the `k` outputs' means, how much comes from the components."""
    others: Tensor
    """For a subset of a model's outputs, the `n x (r - k)` values of the rest."""

    def __init__(self, numbers: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        if numbers and set(numbers) != set(self.NAMES):
            raise ValueError(f"components has {sorted(numbers)}. Pass it as model.hyperparameters gives it.")
        for name in self.NAMES:
            self.register_buffer(name, as_tensor(numbers[name], name) if numbers else torch.empty(0).double())

    def __bool__(self) -> bool:
        return len(self.shares) > 0

    def numbers(self) -> dict[str, Tensor]:
        return dict(self.named_buffers()) if self else {}

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """The fit decides whether there is a blend, so take the shapes from the state too."""
        for name in (name for name in self.NAMES if prefix + name in state_dict):
            setattr(self, name, torch.empty_like(state_dict[prefix + name]))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def suits(self, runs: Runs) -> bool:
        """The blend meets every run only if the components have all of it."""
        if not (self and _are_plain(runs)):
            return False
        if (len(self.shares), self.lengthscale.shape[1]) != (runs.Y.shape[1], runs.X.shape[1]):
            raise ValueError("components is of other outputs or inputs. Pass that of a model with the same ones.")
        return not self.others.numel() or len(self.others) == len(runs.X)

    def within(self, outputs: Sequence[int], runs: Runs) -> Components:
        """For a model of only these outputs."""
        if not (self.suits(runs) and self.shares[list(outputs)].any()):
            return Components()
        rest = [place for place in range(len(self.rotation)) if place not in outputs]
        own = {"rotation": self.rotation[[*outputs, *rest]], "shares": self.shares[list(outputs)]}
        return Components(self.numbers() | own | {"others": self._values(runs)[:, rest]})

    def _values(self, runs: Runs) -> Tensor:
        return torch.cat([runs.Y, self.others.to(runs.Y).view(len(runs.Y), -1)], 1)

    def _posterior(self, runs: Runs) -> Posterior:
        scores = self._values(runs) @ self.rotation.to(runs.Y)
        kernel = Matern52(self.lengthscale.to(runs.X))
        prior = kernel.prior(runs.X[0], Columns(range(runs.X.shape[1])), on_boundaries=False).with_trend(
            Trend(scores.mean(0), degree=0)
        )
        noise = self.noise.to(runs.Y)[:, None].expand_as(scores.T)
        return condition(Posterior(prior, nugget=FIT_NUGGET), [Segment(runs.X)], scores.T, noise)

    def _loadings(self, runs: Runs) -> Tensor:
        """`k x r`, from the components back to the outputs."""
        return torch.linalg.inv(self.rotation).T[: len(self.shares)].to(runs.Y)

    def blended(self, process: Process, runs: Runs, has_outputs: bool) -> Process:
        if not self.suits(runs):
            return process
        loadings = self._loadings(runs)
        shares = self.shares.to(runs.Y)[:, None]
        return Blended(process, self._posterior(runs), *((loadings, shares) if has_outputs else (*loadings, *shares)))

    def left_out(self, runs: Runs) -> Tensor:
        """The `n x k` predictions of each run from the others."""
        errors, _ = self._posterior(runs).left_out(torch.arange(len(runs.X), device=runs.X.device))
        return runs.Y - (self._loadings(runs) @ errors).T


def _are_plain(runs: Runs) -> bool:
    return runs.gradients is None and not runs.Y.isnan().any()


def _own_errors(runs: Runs, served: Sequence[Served]) -> Tensor:
    """The `n x k` leave-one-out errors."""
    errors = torch.empty_like(runs.Y)
    for outputs, ensemble, _ in served:
        errors[:, outputs] = ensemble.left_out_runs(runs)[0].T - runs.Y[:, outputs]
    return errors


def _fitted_gps(runs: Runs, rotation: Tensor, bounds: Tensor, is_noisy: bool) -> dict[str, Tensor]:
    variance = math.nan if is_noisy else 0.0
    lengthscales = []
    noises = []
    for scores in (runs.Y @ rotation).split(1, 1):
        own = Runs(runs.X, scores, torch.full_like(scores, variance))
        group = build_group(own, new_variance=variance, bounds=bounds, kernel=Matern52.saved_as)
        _, (member,) = estimate(group.data, group.stored.read(), group.stored.options, warm=False)
        lengthscales.append(member.kernel.lengthscale)
        noises.append(member.run_noise.variance / member.outputscale if member.run_noise else scores.new_zeros(1))
    return {"lengthscale": torch.stack(lengthscales), "noise": torch.cat(noises)}


def may_blend(runs: Runs) -> bool:
    """Not if an output is constant, or follows from the others, since a component would then be round-off."""
    count, outputs = runs.Y.shape
    has_room = 1 < outputs <= tuning.MOST_BLENDED_OUTPUTS and 2 * outputs + 10 <= count <= tuning.MOST_BLENDED_RUNS
    if not (has_room and _are_plain(runs) and len(runs.points) == count):
        return False
    standardized = ((runs.Y - runs.Y.mean(0)) / runs.Y.std(0)).nan_to_num(0.0)
    return int(torch.linalg.matrix_rank(standardized, rtol=1e-8)) == outputs


@torch.no_grad()
def fitted_components(runs: Runs, served: Sequence[Served], bounds: Tensor, noise: Tensor) -> Components:
    """Each output takes the share that leaving out each run favours. `noise` has their variances."""
    own = _own_errors(runs, served)
    spreads = runs.Y.std(0)
    rotation = torch.linalg.svd((runs.Y - runs.Y.mean(0)) / spreads, full_matrices=False).Vh.T / spreads[:, None]
    numbers = {"rotation": rotation, "others": runs.Y[:0, 0], **_fitted_gps(runs, rotation, bounds, bool(noise.any()))}
    gaps = Components(numbers | {"shares": spreads}).left_out(runs) - runs.Y - own
    shares = (-(own * gaps).sum(0) / gaps.square().sum(0)).nan_to_num(0.0).clamp(0, tuning.MOST_BLENDED_SHARE)
    if noise.any():  # Noisy components would take an exact output off its runs.
        shares = shares * (noise > 0)
    ratios = (own + shares * gaps).square().sum(0) / own.square().sum(0)
    return Components(numbers | {"shares": shares} if ratios.mean() < 1 - tuning.LEAST_BLEND_GAIN else None)
