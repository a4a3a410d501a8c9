"""Known boundaries in Ax."""

from gpytorch_kb.integrations.ax.strategy import generation_strategy

__all__ = ["generation_strategy"]
