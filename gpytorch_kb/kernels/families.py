"""The kernels that have names. Saved models refer to them by place, so add new ones last."""

from collections.abc import Callable, Collection, Mapping
from functools import partial

from torch import Tensor

from gpytorch_kb.kernels.factors import Factor
from gpytorch_kb.kernels.radial import RadialMatern, RadialMultiquadric
from gpytorch_kb.kernels.stationary import Anova, Gaussian, Matern, Multiquadric

Values = Mapping[str, Tensor]


def _product(kind: Callable[..., Factor], values: Values, fixed: Collection[int]) -> list[Factor]:
    lengthscale = values["lengthscale"]
    return [kind(range(lengthscale.shape[-1]), lengthscale)]


def _anova(values: Values, fixed: Collection[int]) -> list[Factor]:
    return _product(partial(Anova, share=values.get("importance", 0 * values["lengthscale"]).sigmoid()), values, fixed)


def _radial(
    kind: Callable[..., Factor], alone: Callable[..., Factor], values: Values, fixed: Collection[int]
) -> list[Factor]:
    """Radial in the free columns. Each column that a boundary fixes must be a factor of its own."""
    lengthscale = values["lengthscale"]
    free = [column for column in range(lengthscale.shape[-1]) if column not in fixed]
    factors = [kind(free, lengthscale, values.get("ridge")), alone(sorted(fixed), lengthscale)]
    return [factor for factor in factors if factor.columns]


KERNELS: dict[str, Callable[[Values, Collection[int]], list[Factor]]] = {
    "rbf": partial(_product, Gaussian),
    "matern52": partial(_product, partial(Matern, nu=2.5)),
    "matern32": partial(_product, partial(Matern, nu=1.5)),
    "anova": _anova,
    "multiquadric": partial(_radial, RadialMultiquadric, Multiquadric),
    "radial_matern52": partial(_radial, RadialMatern, partial(Matern, nu=2.5)),
}
"""Each gives its factors, from `... x 1 x d` hyperparameters and the columns that boundaries fix."""

STATIONARY = ("rbf", "matern52", "matern32")
"""Those that users choose, and the papers use."""
