"""Gaussian process emulators that are exact on known boundaries, for GPyTorch and BoTorch."""

import importlib
from types import ModuleType

from gpytorch_kb import acquisition, design, diagnostics, test_functions
from gpytorch_kb.boundaries import KnownBoundary
from gpytorch_kb.models import paths as _paths  # noqa: F401 (registers with BoTorch's pathwise sampling)
from gpytorch_kb.models.gp import KnownBoundaryGP
from gpytorch_kb.models.prediction import Prediction
from gpytorch_kb.models.runs import Derivatives
from gpytorch_kb.modules import pathwise as _pathwise  # noqa: F401 (likewise)
from gpytorch_kb.modules.derivatives import (
    BoundaryAdjustedKernelGrad,
    DerivativeKernel,
    DerivativeMean,
    KnownBoundaryMeanGrad,
    derivative_rows,
)
from gpytorch_kb.modules.kernel import BoundaryAdjustedKernel
from gpytorch_kb.modules.link import Units
from gpytorch_kb.modules.matern import ProductMaternKernel
from gpytorch_kb.modules.mean import KnownBoundaryMean
from gpytorch_kb.modules.training import BoundaryEvidence, NoiseFreeLikelihood

__version__ = "0.1.0"
__all__ = [
    "BoundaryAdjustedKernel",
    "BoundaryAdjustedKernelGrad",
    "BoundaryEvidence",
    "DerivativeKernel",
    "DerivativeMean",
    "Derivatives",
    "KnownBoundary",
    "KnownBoundaryGP",
    "KnownBoundaryMean",
    "KnownBoundaryMeanGrad",
    "NoiseFreeLikelihood",
    "Prediction",
    "ProductMaternKernel",
    "Units",
    "acquisition",
    "derivative_rows",
    "design",
    "diagnostics",
    "test_functions",
]


def __getattr__(name: str) -> ModuleType:
    if name != "plotting":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("gpytorch_kb.plotting")  # On first use, since matplotlib is an extra.
