"""One description of any single-output model, ours or not, for designs, diagnostics and plots."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from gpytorch_kb.hosts.stock import StockGP
from gpytorch_kb.inputs import ArrayLike, Names, as_bounds, as_points
from gpytorch_kb.model import KnownBoundaryGP
from gpytorch_kb.processes.prediction import Prediction
from gpytorch_kb.state.current import ModelState


class Description(NamedTuple):
    """Everything in it is in the simulator's units."""

    X: Tensor
    """The `n x d` inputs of the runs."""
    bounds: Tensor
    boundaries: tuple[Any, ...]
    """Boundaries and samples."""
    names: Names
    predict: Callable[..., Prediction]
    source: ModelState | StockGP
    """It gives the `process`, whether or not the model has been fitted, and the noise of further runs."""

    def points(self, X: ArrayLike, name: str) -> Tensor:
        return as_points(X, name, self.X.shape[1], self.names).to(self.X.device)


def describe(model: Any, bounds: ArrayLike = None) -> Description:
    if isinstance(model, KnownBoundaryGP):
        state = model.state
        found = Description(state.data.runs.X, model.bounds, model.boundaries, model.input_names, model.predict, state)
    else:
        stock = StockGP(model)
        found = Description(stock.X, stock.bounds, stock.boundaries, None, stock.predict, stock)
    if found.X.ndim != 2 or len(getattr(model, "batch_shape", ())):
        raise ValueError("This model has a batch shape, as a fantasy model does. Pass an unbatched one.")
    box = found.bounds if bounds is None else as_bounds(bounds, found.X.shape[1], found.names, found.X).to(found.X)
    return found._replace(bounds=box)
