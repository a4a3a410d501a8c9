"""What a user has left for the fit to decide."""

import math
from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class Learnt:
    """Which hyperparameters the user did not fix."""

    kernel: bool = False
    lengthscale: bool = False
    outputscale: bool = False
    calibration: bool = False
    noise: bool = False
    """The variance of a noise that was announced."""
    errors: bool = False
    """The variances of the boundaries' errors that are to be inferred."""
    error_lengths: bool = False
    shape: bool = False
    """Everything else: which parts each member has, and their numbers."""

    def __bool__(self) -> bool:
        return any(astuple(self))


@dataclass(frozen=True)
class Doubted:
    """Which kinds of row are taken to be exact only until they show noise."""

    values: bool = False
    gradients: bool = False
    samples: bool = False


@dataclass(frozen=True)
class FitOptions:
    learnt: Learnt
    doubted: Doubted = Doubted()
    log_inputs: tuple[int, ...] | None = None
    """Here and below, None stands for "auto"."""
    log_output: bool | None = None
    average: bool = True
    output_bounds: tuple[float, ...] = (-math.inf, math.inf)
    is_shared: bool = False
    """Whether the members are to serve other outputs too."""
