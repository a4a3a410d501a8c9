"""Check an emulator, and rule out inputs with it."""

from gpytorch_kb.diagnostics.matching import implausibility
from gpytorch_kb.diagnostics.report import Report, Reports
from gpytorch_kb.diagnostics.validation import leave_one_out, validate

__all__ = ["Report", "Reports", "implausibility", "leave_one_out", "validate"]
