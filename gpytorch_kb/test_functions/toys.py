"""Closed-form problems from Vernon, Jackson and Cumming, and from Stephenson (2008)."""

from math import pi

import torch
from torch import Tensor

from gpytorch_kb.hosts.problem import KnownBoundaryProblem

BOREHOLE_RANGES = {
    "rw": (0.05, 0.15),
    "r": (100.0, 50_000.0),
    "Tu": (63_070.0, 115_600.0),
    "Hu": (990.0, 1_110.0),
    "Tl": (63.1, 116.0),
    "Hl": (700.0, 820.0),
    "L": (1_120.0, 1_680.0),
    "Kw": (1_500.0, 15_000.0),
}


def _toy_2d(X: Tensor) -> Tensor:
    return -torch.sin(2 * pi * X[..., 1]) + 0.9 * torch.sin(2 * pi * (1 - X[..., 0]) * (1 - X[..., 1]))


def _toy_3d(X: Tensor) -> Tensor:
    return torch.sin(X[..., 0] * torch.exp(-X[..., 1])) + torch.cos(X[..., 2])


def _borehole(X: Tensor) -> Tensor:
    rw, r, Tu, Hu, Tl, Hl, L, Kw = X.unbind(-1)
    log_ratio = torch.log(r / rw)
    return 2 * pi * Tu * (Hu - Hl) / (log_ratio * (1 + Tu / Tl) + 2 * L * Tu / (rw**2 * Kw))


def _example(X: Tensor) -> Tensor:
    return (X + X.cos() + X.sin())[..., 0]


class Toy2D(KnownBoundaryProblem):
    """`-sin(2 pi x1) + 0.9 sin(2 pi (1 - x0)(1 - x1))` on the unit square.

    Args:
        case: The known boundaries: "single" (x0 = 0), "perpendicular" (also x1 = 0) or
            "parallel" (also x0 = 1).

    Example:
        >>> problem = Toy2D("parallel")
        >>> problem(torch.rand(5, 2)).shape, len(problem.boundaries)
        (torch.Size([5]), 2)
    """

    def __init__(self, case: str = "perpendicular", noise_std: float | None = None, negate: bool = False) -> None:
        cases = {"single": [{0: 0.0}], "perpendicular": [{0: 0.0}, {1: 0.0}], "parallel": [{0: 0.0}, {0: 1.0}]}
        if case not in cases:
            raise ValueError(f"case is {case!r}. Use one of {list(cases)}.")
        known = [(fixed, _toy_2d) for fixed in cases[case]]
        super().__init__(_toy_2d, {"x0": (0.0, 1.0), "x1": (0.0, 1.0)}, known, noise_std, negate)


class Toy3D(KnownBoundaryProblem):
    """`sin(x0 exp(-x1)) + cos(x2)`, known on the lines (x1, x2) = (0, 0) and (0, -pi) and the plane x0 = 0."""

    def __init__(self, noise_std: float | None = None, negate: bool = False) -> None:
        ranges = {"x0": (-2 * pi, 2 * pi), "x1": (-pi / 4, pi / 4), "x2": (-2 * pi, 2 * pi)}
        known = [(fixed, _toy_3d) for fixed in ({1: 0.0, 2: 0.0}, {1: 0.0, 2: -pi}, {0: 0.0})]
        super().__init__(_toy_3d, ranges, known, noise_std, negate)


class Borehole(KnownBoundaryProblem):
    """Flow through a borehole in m^3/yr, over Stephenson's ranges, known where rw or Kw is least.

    The columns are rw, r, Tu, Hu, Tl, Hl, L and Kw, in metres and years.
    """

    def __init__(self, noise_std: float | None = None, negate: bool = False) -> None:
        super().__init__(
            _borehole, BOREHOLE_RANGES, [({0: 0.05}, _borehole), ({7: 1_500.0}, _borehole)], noise_std, negate
        )


class StephensonToy(KnownBoundaryProblem):
    """The toy models of Stephenson (2008), section 3.1. They have no boundaries.

    Args:
        model: 1 is `x^3 + 200`, 2 is `x + cos x + 2 sin x`, 3 is `x/3 + sin x`, 4 is
            `5 sin(x^2) + 1`, and 5 is the borehole in rw, Kw and L, with the rest at their minima.

    Example:
        >>> StephensonToy(1).gradient([[2.0]])
        tensor([[12.]], dtype=torch.float64)
    """

    def __init__(self, model: int, noise_std: float | None = None, negate: bool = False) -> None:
        ranges = {
            1: {"x": (-5.0, 5.0)},
            2: {"x": (-6.0, 6.0)},
            3: {"x": (-6.0, 6.0)},
            4: {"x": (1.0, 10.0)},
            5: {name: BOREHOLE_RANGES[name] for name in ("rw", "Kw", "L")},
        }
        if model not in ranges:
            raise ValueError(f"model is {model!r}. Use 1, 2, 3, 4 or 5.")
        super().__init__(self._toy, ranges[model], [], noise_std, negate)
        self.model = model

    def _toy(self, X: Tensor) -> Tensor:
        x = X[..., 0]
        if self.model == 5:
            varied = dict(zip(self.input_names, X.unbind(-1), strict=True))
            columns = [varied.get(name, torch.full_like(x, least)) for name, (least, _) in BOREHOLE_RANGES.items()]
            return _borehole(torch.stack(columns, -1))
        return (x**3 + 200, x + x.cos() + 2 * x.sin(), x / 3 + x.sin(), 5 * torch.sin(x**2) + 1)[self.model - 1]


class StephensonExample(KnownBoundaryProblem):
    """`x + cos x + sin x` on [-5, 5], from Stephenson (2008), section 2.3. `design` holds her five runs."""

    def __init__(self, noise_std: float | None = None, negate: bool = False) -> None:
        super().__init__(_example, {"x": (-5.0, 5.0)}, [], noise_std, negate)
        self.design = torch.tensor([[-4.1], [-1.8], [0.8], [1.9], [4.2]], dtype=torch.float64)
