"""Notice noise that the user did not announce, by fitting twins of one GP with it and without it."""

import torch
from torch import Tensor

from gpytorch_kb.data.observations import Observations
from gpytorch_kb.fitting.calibration import conditioned
from gpytorch_kb.fitting.hyperparameters import Hyperparameters
from gpytorch_kb.fitting.pool import Pool
from gpytorch_kb.fitting.search import Candidate, Search

GAIN = 3.0
"""The log-likelihood that noise must add: odds of 20 to 1."""
SHARE = 0.25
"""Of the leave-one-out variance, that it must explain."""


def _affected(rows: Observations) -> dict[str, Tensor]:
    return {"gradient_noise": rows.from_gradients, "sample_noise": rows.source >= 0, "noise": rows.run_values}


def twins(pool: Pool, exact: Candidate) -> list[Candidate]:
    """With each kind of noise that is in doubt added in turn: in the gradients, the samples, and the values."""
    found, rows = [exact], pool.data.fitted_observations
    for name, present in _affected(rows).items():
        if name in pool.options.doubted - exact.hyper.values.keys() and present.sum() > 5:
            last, own = found[-1], pool.declared[name]
            level = own.default / own.unit * last.hyper.values["outputscale"]
            if name == "noise":  # Fewer rows have bounded it already, if this GP has been fitted to some.
                level = level.clamp_max(exact.left_out / 100)
            grows = name == "noise" and "shape" in pool.options.free
            added = ({"noise_growth": pool.declared["noise_growth"].default} if grows else {}) | {name: level}
            searched = {**last.searched, **{key: value > 0 for key, value in added.items()}}
            found.append(Candidate(last.hyper.updated(**added), searched))
    return found[1:]


def _share(search: Search, hyper: Hyperparameters, name: str) -> float:
    """Of the variance of a row given the others, how much this noise makes up, on average over its rows."""
    rows, posterior = search.likelihood.observations, conditioned(search, hyper)
    shares = posterior.layers[0].noise / posterior.left_out(torch.arange(len(rows), device=rows.run.device))[1]
    return shares[_affected(rows)[name]].nanmean().item()


def noticed(search: Search, exact: list[Candidate], noisy: list[Candidate]) -> Candidate | None:
    """The best of the `twins` of the first exact candidate, if its noise is plain."""
    best, least_risk = exact[0], min(candidate.risk for candidate in exact)
    for twin in noisy:
        name, gain = list(twin.searched)[-1], best.loss - twin.loss
        if not gain > GAIN:
            continue
        hyper = Hyperparameters(twin.hyper.kernel, twin.hyper.values, twin.hyper.box)
        # What one GP takes for noise, another may resolve.
        unresolved = name != "noise" or least_risk > 0.5 * hyper.values["noise"].item()
        if unresolved and (gain > 7 * GAIN or _share(search, hyper, name) > SHARE):
            best = twin
    return None if best is exact[0] else best


def pays(noisy: list[Candidate], exact: list[Candidate], many_slopes: bool) -> bool:
    """Noise that one GP needs must not leave the best GP far worse. Among many slopes it absorbs any misfit."""
    if many_slopes:
        return min(c.left_out for c in noisy) < 0.9 * min(c.left_out for c in exact)
    return min(c.score for c in noisy) < 2 * min(c.score for c in exact)
