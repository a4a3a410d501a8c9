"""Where a boundary lies, what is known there, and guarded calls to the user's function."""

from gpytorch_kb.boundaries.boundary import KnownBoundary, resolve_boundaries
from gpytorch_kb.boundaries.function import KnownFunction
from gpytorch_kb.boundaries.samples import BoundarySamples

__all__ = ["BoundarySamples", "KnownBoundary", "KnownFunction", "resolve_boundaries"]
