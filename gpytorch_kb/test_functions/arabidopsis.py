"""Hormonal crosstalk in the root of Arabidopsis thaliana (Liu et al. 2010, 2013)."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from gpytorch_kb.hosts.problem import KnownBoundaryProblem
from gpytorch_kb.test_functions.ode import integrate

END_TIME = 2.0
# fmt: off
NOMINAL_RATES = {
    "k1": 1.0, "k1a": 1.0, "k2": 0.2, "k2a": 2.8, "k2b": 1.0, "k2c": 0.01, "k3": 2.0, "k3a": 0.45, "k4": 1.0,
    "k5": 1.0, "k6": 0.3, "k6a": 0.2, "k7": 1.0, "k8": 1.0, "k9": 1.0, "k10": 0.0003, "k10a": 0.5, "k11": 5.0,
    "k12": 0.1, "k12a": 0.1, "k13": 1.0, "k14": 3.0, "k15": 0.085, "k16a": 1.0, "k17": 0.1, "k18": 0.1,
    "k18a": 1.0, "k19": 1.0, "k20a": 0.8, "k20b": 1.0, "k20c": 0.3, "k1v21": 1.0, "k22a": 1.0, "k1v23": 0.75,
    "k1v24": 10.0, "k25a": 1.0, "k25b": 1.0, "k3auxin": 1.0,
}
# Each receptor's two forms sum to a constant, so only the active form is integrated.
START = {
    "Auxin": 0.1, "X": 0.1, "PLSp": 0.1, "Ras": 1.0, "CK": 0.1, "ET": 0.1, "PLSm": 0.1, "Res": 0.3, "CTR1s": 0.3,
    "PIN1m": 0.0, "PIN1pi": 0.0, "PIN1pm": 0.0,
}
# fmt: on
SWITCHED_OFF = ("k1a", "k2a", "k3a", "k18a")
RATE_RANGES: dict[int, dict[str, tuple[float, float]]] = {
    6: {name: (0.0, most) for name, most in {"k4": 10, "k6": 1, "k6a": 20, "k7": 10, "k8": 10, "k9": 1}.items()},
    38: {
        name: (0.0 if name in (*SWITCHED_OFF, "k12a") else rate / 10, rate * 10) for name, rate in NOMINAL_RATES.items()
    },
}


def _rates(X: Tensor) -> dict[str, Tensor]:
    """The varied rates. Each input runs over [-1, 1], linearly in its rate's square root."""
    ranges = RATE_RANGES[X.shape[-1]]
    lower, upper = X.new_tensor(list(ranges.values())).sqrt().T
    return dict(zip(ranges, (lower + (upper - lower) * (X + 1) / 2).square().unbind(-1), strict=True))


def _slope(names: list[str], state: Tensor, varied: Tensor) -> Tensor:
    k = SimpleNamespace(**{**NOMINAL_RATES, **dict(zip(names, varied, strict=True))})
    Auxin, X, PLSp, Ras, CK, ET, PLSm, Res, CTR1s, PIN1m, PIN1pi, PIN1pm = state
    auxin_made = k.k1a / (1 + X / k.k1) + k.k2 + k.k2a * ET / (1 + CK / k.k2b) * PLSp / (k.k2c + PLSp)
    to_membrane = k.k1v24 * PIN1pi - k.k25a * PIN1pm / (1 + Auxin / k.k25b)
    return torch.stack(
        [
            auxin_made - (k.k3 + k.k3a * PIN1pm / (k.k3auxin + Auxin)) * Auxin,
            k.k16a * (0.3 - CTR1s) - k.k17 * X,  # k16 is tied to 0.3 k16a.
            k.k8 * PLSm - k.k9 * PLSp,
            k.k4 * Auxin * (START["Ras"] - Ras) - k.k5 * Ras,
            k.k18a / (1 + Auxin / k.k18) - k.k19 * CK,
            k.k12 + k.k12a * Auxin * CK - k.k13 * ET,
            k.k6 * Ras * k.k6a / (k.k6a + ET) - k.k7 * PLSm,
            (k.k10 + k.k10a * PLSp) * (START["Res"] - Res) - k.k11 * Res * ET,
            k.k14 * Res * (START["CTR1s"] - CTR1s) - k.k15 * CTR1s,
            k.k20a / (k.k20b + CK) * X * Auxin / (k.k20c + Auxin) - k.k1v21 * PIN1m,
            k.k22a * PIN1m - k.k1v23 * PIN1pi - to_membrane,
            to_membrane,
        ]
    )


def _fed_decay(source: Tensor | float, decay: Tensor) -> Tensor:
    """y at the end time, where y' = exp(-source t) - decay y and y(0) = 0."""
    half_gap = (decay - source) * END_TIME / 2
    close = half_gap.abs() < 1e-3
    apart = half_gap.where(~close, 1.0)
    sinhc = torch.where(close, 1 + half_gap**2 / 6 + half_gap**4 / 120, apart.sinh() / apart)
    return END_TIME * torch.exp(-(decay + source) * END_TIME / 2) * sinhc


def _log_plsp_without_transcription(X: Tensor) -> Tensor:
    """Holds where k6 = 0, and where k8 = 0, which removes its second term."""
    k = SimpleNamespace(**_rates(X))
    return torch.log(START["PLSp"] * torch.exp(-k.k9 * END_TIME) + k.k8 * START["PLSm"] * _fed_decay(k.k7, k.k9))


def _ethylene_without_feedback(X: Tensor) -> Tensor:
    """Holds where the rates in `SWITCHED_OFF` are 0, and where k12a = 0, which removes `induced`."""
    k = SimpleNamespace(**_rates(X))
    basal = START["ET"] * torch.exp(-k.k13 * END_TIME) + k.k12 * _fed_decay(0.0, k.k13)
    steady = k.k2 / k.k3
    induced = steady * _fed_decay(k.k19, k.k13) + (START["Auxin"] - steady) * _fed_decay(k.k3 + k.k19, k.k13)
    return basal + k.k12a * START["CK"] * induced


class Arabidopsis(KnownBoundaryProblem):
    """The Arabidopsis ODE model at time 2, integrated for all runs at once.

    Each input runs over [-1, 1], linearly in the square root of its rate constant.

    Args:
        dim: With 6, the inputs are k4, k6, k6a, k7, k8 and k9, and the output is log PLSp, known
            where k6 = 0 or k8 = 0. With 38, the output is ET, known where k12a = 0 or
            k1a = k2a = k3a = k18a = 0. The 38 ranges are assumed, not published.
        outputs: Names of chemicals, such as "PLSp", "PLSm" and "Auxin", to give the `... x k` logarithms of in its
            place. With 6 inputs the boundaries then cover "PLSp", if it is among them.

    Example:
        >>> round(Arabidopsis()(torch.zeros(1, 6, dtype=torch.float64)).item(), 6)
        -1.072925
    """

    def __init__(
        self, dim: int = 6, noise_std: float | None = None, negate: bool = False, outputs: Sequence[str] = ()
    ) -> None:
        if dim not in RATE_RANGES:
            raise ValueError(f"dim is {dim!r}. Use 6 or 38.")
        names = list(RATE_RANGES[dim])
        closed_form = _log_plsp_without_transcription if dim == 6 else _ethylene_without_feedback
        zeroed = [("k6",), ("k8",)] if dim == 6 else [("k12a",), SWITCHED_OFF]
        known = [({names.index(name): -1.0 for name in rates}, closed_form) for rates in zeroed]
        if unknown := set(outputs) - set(START):
            raise ValueError(f"outputs has {sorted(unknown)}. Choose from {list(START)}.")
        known = known if not outputs or (dim == 6 and "PLSp" in outputs) else []
        super().__init__(self._output, dict.fromkeys(names, (-1.0, 1.0)), known, noise_std, negate)
        self.output_names = tuple(outputs)
        for boundary in self.boundaries if outputs else ():
            boundary.outputs = (self.output_names.index("PLSp"),)

    def _output(self, X: Tensor) -> Tensor:
        rates = _rates(X.reshape(-1, self.dim).double())
        varied = torch.stack(list(rates.values()))
        start = varied.new_tensor(list(START.values()))[:, None].expand(-1, varied.shape[1])
        final = dict(zip(START, integrate(partial(_slope, list(rates)), start, varied, END_TIME), strict=True))
        output = final["PLSp"].log() if self.dim == 6 else final["ET"]
        output = torch.stack([final[name].log() for name in self.output_names], -1) if self.output_names else output
        return output.view((*X.shape[:-1], *output.shape[1:])).to(X.dtype if X.is_floating_point() else output.dtype)
