"""What an emulator is for: matching observations, and ranking inputs."""

from gpytorch_kb.analysis.history import HistoryMatch
from gpytorch_kb.analysis.sobol import Estimate, SobolIndices, sobol_indices

__all__ = ["Estimate", "HistoryMatch", "SobolIndices", "sobol_indices"]
