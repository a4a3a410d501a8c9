"""Gaussian process emulators that are exact on known boundaries, for GPyTorch and BoTorch."""

import importlib
from types import ModuleType

from gpytorch_kb import acquisition, analysis, design, diagnostics, test_functions
from gpytorch_kb.boundaries import BoundarySamples, KnownBoundary
from gpytorch_kb.data.runs import Derivatives
from gpytorch_kb.hosts import pathwise as _pathwise  # noqa: F401 (registers with BoTorch's pathwise sampling)
from gpytorch_kb.hosts.derivatives import (
    BoundaryAdjustedKernelGrad,
    DerivativeKernel,
    DerivativeMean,
    KnownBoundaryMeanGrad,
    derivative_rows,
)
from gpytorch_kb.hosts.kernel import BoundaryAdjustedKernel
from gpytorch_kb.hosts.mean import KnownBoundaryMean
from gpytorch_kb.hosts.stationary import ProductMaternKernel
from gpytorch_kb.hosts.training import BoundaryEvidence, NoiseFreeLikelihood
from gpytorch_kb.hosts.units import Units
from gpytorch_kb.hosts.warped import WarpedKernel
from gpytorch_kb.model import KnownBoundaryGP
from gpytorch_kb.processes.prediction import Prediction

__version__ = "0.2.0"
__all__ = [
    "BoundaryAdjustedKernel",
    "BoundaryAdjustedKernelGrad",
    "BoundaryEvidence",
    "BoundarySamples",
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
    "WarpedKernel",
    "acquisition",
    "analysis",
    "derivative_rows",
    "design",
    "diagnostics",
    "test_functions",
]


def __getattr__(name: str) -> ModuleType:
    if name != "plotting":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("gpytorch_kb.plotting")  # On first use, since matplotlib is an extra.
