"""Notice a boundary that the runs do not tend to, which is usually a mistake in its function."""

import warnings
from collections.abc import Sequence

import torch

from gpytorch_kb.fitting.hyperparameters import Hyperparameters
from gpytorch_kb.fitting.pool import Pool
from gpytorch_kb.inputs import column_label
from gpytorch_kb.kernels.rows import Segment


def _leaves_at_once(hyper: Hyperparameters, pool: Pool, column: int, at: float) -> bool:
    """Whether 3% of the way to the probes, the mean has made a fifth of its change from the face."""
    data, far = pool.data, pool.probes[0].points
    if (latent := hyper.posterior(data, data.observations)) is None:
        return False
    moved = [far.index_fill(1, far.new_tensor(column).long(), at).lerp(far, share) for share in (0.0, 0.03, 1.0)]
    face, near, away = hyper.process(data, latent).at([Segment(torch.cat(moved))]).mean.chunk(3)
    return bool((near - face).norm() > 0.2 * (away - face).norm())


def warn_if_detached(members: Sequence[Hyperparameters], pool: Pool) -> None:
    """Most of the weight may have gone to GPs that leave a face's values within about a hundredth of the box."""
    data = pool.data
    for column, at in (
        next(iter(b.fixed.items())) for b in data.layout.boundaries if len(b.fixed) == 1 and not b.error
    ):
        inwards = (
            0
            if pool.logged[column] or pool.limits[column]
            else int(at <= pool.box[0, column]) - int(at >= pool.box[1, column])
        )
        steepness = [
            m.values["approach"][column] if "approach" in m.values else 0.6 * inwards * m.values["stretch"][column]
            for m in members
            if m.values.keys() & {"approach", "stretch"}
        ]
        weights = [m.weight for m in members if m.values.keys() & {"approach", "stretch"}]
        suspect = sum(weight for weight, steep in zip(weights, steepness, strict=True) if steep > 5) > 0.5
        if suspect and _leaves_at_once(members[0], pool, column, at):
            warnings.warn(
                f"The runs do not tend to the boundary on {column_label(column, data.names)}, so the fit follows it "
                "only very close to it. That is right for a thin boundary layer. Otherwise check the boundary's "
                "function: its units, and that it takes the columns in the order of train_X.",
                stacklevel=2,
            )
