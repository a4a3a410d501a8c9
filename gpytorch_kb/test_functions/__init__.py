"""BoTorch test problems that carry their known boundaries and their gradients."""

from gpytorch_kb.hosts.problem import KnownBoundaryProblem
from gpytorch_kb.test_functions.arabidopsis import Arabidopsis
from gpytorch_kb.test_functions.toys import Borehole, StephensonExample, StephensonToy, Toy2D, Toy3D

__all__ = ["Arabidopsis", "Borehole", "KnownBoundaryProblem", "StephensonExample", "StephensonToy", "Toy2D", "Toy3D"]
