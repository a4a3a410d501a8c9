"""Finite differences that suit a function's precision, and stay inside a box, beyond which it may be undefined."""

import contextlib
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

Function = Callable[[Tensor], Tensor]
EPSILON = torch.finfo(torch.float64).eps
STEPS = 0.11 * 2.0 ** torch.arange(-14, 1, dtype=torch.float64)
"""The steps to choose from, as shares of the box's width."""
LINES, POINTS = 7, 10
TILING = int((STEPS * POINTS * LINES < 1).sum()) - 1
"""The longest step at which the lines do not overlap."""
MOST_NOISE, MOST_RARE_NOISE = 3e-3, 3e-5
"""Shares of the function's range, above which roughness on most lines, or on just one, is real detail."""
MOST_SURVEYED = 5000
"""Columns, times the numbers in a row."""
NODES = torch.arange(-2, 3, dtype=torch.float64)
TO_POLYNOMIAL = torch.linalg.vander(NODES).inverse()


def _noise_and_roughness(table: Tensor) -> tuple[float, Tensor]:
    """The noise of `d x steps x lines x points` values, and the `d x steps` noise plus truncation error.

    A high difference holds both. It is all noise once higher orders stop shrinking it, as in More and Wild's ECnoise.
    """
    table = table.where((table.diff() != 0).any(-1, keepdim=True), torch.nan)  # Rounding can make a line flat.
    fifth, eighth = ((table.diff(n=n).square().mean(-1) / math.comb(2 * n, n)).sqrt() for n in (5, 8))
    usual_fifth, usual = (sizes[:, : TILING + 1].nanmedian(-1).values for sizes in (fifth, eighth))  # Ignores a kink.
    is_staircase = usual[:, :1].isnan()
    common = usual[(2 * usual > usual_fifth) & ((usual < MOST_NOISE) | is_staircase)]
    rare = eighth[:, TILING][((2 * eighth > fifth) & (eighth < MOST_RARE_NOISE))[:, TILING]]  # A solver's extra step.
    noise = max([EPSILON, *common.tolist(), *rare.tolist()])
    return noise, fifth.nan_to_num(0.0).amax(-1).clamp_min(noise)


class Differences:
    """Fourth-order differences, with steps chosen from one call of `function` along fixed lines in the box.

    The columns that are not `free` stay as in the row `on`.
    """

    def __init__(self, function: Function, box: Tensor, free: Sequence[int], on: Tensor) -> None:
        self.box = box.clone()
        lower, upper = box
        self.width = torch.where(upper > lower, upper - lower, lower.abs().where(lower != 0, 1.0))
        random = box.new_tensor(np.random.default_rng(0).random((LINES, len(on))))
        unit = (random.argsort(0) + (1 + random[0]) / 3) / LINES  # Evenly spaced, and off any diagonal kink.
        self.probes = on.repeat(LINES, 1)
        self.probes[:, free] = (lower + unit * self.width)[:, free]
        along = STEPS.to(box)[:, None, None] * torch.arange(POINTS).to(box)
        free = [free[k] for k in range(0, len(free), 1 + len(free) * len(on) // MOST_SURVEYED)]
        self.columns = free
        """Those surveyed. Among very many, a few stand for the rest."""
        lines = self.probes.repeat(len(free), len(STEPS), POINTS, 1, 1).transpose(2, 3)
        for line, j in zip(lines, free, strict=True):
            line[..., j] = lower[j] + (unit[:, j, None] * (1 - along[..., -1:]) + along) * self.width[j]
        table = box.new_full((len(on), *lines.shape[1:-1]), torch.nan)
        # The box around a module's rows is a guess at the domain. A real fault shows again at the rows themselves.
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            table[free] = function(lines.flatten(0, -2)).view(lines.shape[:-1])
        finite = table[table.isfinite()]
        self.range = (finite.max() - finite.min()).item() if len(finite) else math.nan
        self.sees_slopes = len(finite.unique()) > POINTS  # Else rounding has hidden them.
        self.noise, self._roughness = _noise_and_roughness(table / self.range)
        others = sorted({*range(len(on))} - {*free})
        self._roughness[others] = self._roughness[free].amax(0) if free else self.noise

    def _best(self, order: int) -> tuple[Tensor, Tensor]:
        """Each column's step for `order` nested differences, and its error as a share of the range, on a unit box."""
        errors = self._roughness / STEPS.to(self.box) ** order
        # Of the steps that are precise enough, the shortest copes best beside a kink or a singularity.
        error, choice = errors.clamp_min(EPSILON ** (2 / (order + 2))).min(-1)
        return STEPS.to(self.box)[choice] * self.width, error

    def error(self, wrt: Sequence[int]) -> float:
        """A generous bound on the error of a derivative. Each one-sided difference multiplies noise by 6."""
        share = 4 * 6 ** len(wrt) * self._best(len(wrt))[1][list(wrt)].max()
        return (share * self.range / self.width[list(wrt)].prod()).nan_to_num(0.0).item()

    def slopes(self, function: Function, X: Tensor, columns: Tensor, box: Tensor, order: int) -> Tensor:
        """The slope of `function` at each of the `m x d` rows `X`, in that row's entry of `columns`.

        A function with `k x m` values has as many slopes.
        """
        rows = torch.arange(len(X), device=X.device)
        nodes = NODES.to(X)[:, None]
        lower, upper = box[:, columns]
        x = X[rows, columns]
        step = (x + self._best(order)[0][columns]) - x  # Exactly representable, which matters far from the origin.

        def within(low: Tensor, high: Tensor) -> Tensor:
            centre = x.clamp(low + 2 * step, high - 2 * step)
            stencil = X.repeat(len(nodes), 1, 1)
            stencil[:, rows, columns] = (centre + nodes * step).clamp(low, high)
            values = function(stencil.flatten(0, 1)).unflatten(-1, (len(nodes), -1))
            _, a, b, c, d = (TO_POLYNOMIAL.to(X) @ (values - values[..., 2:3, :])).unbind(-2)
            t = (x - centre) / step
            return (a + t * (2 * b + t * (3 * c + t * 4 * d))) / step

        low = lower.minimum(x)
        high = upper.maximum(x)
        lone = upper == lower
        slopes = within(low, high + 4 * step * lone)
        retry = lone & ~slopes.isfinite().view(-1, len(X)).all(0)  # A lone point does not say which side is inside.
        return within(low - 4 * step * retry, high + 4 * step * (lone & ~retry)) if retry.any() else slopes
