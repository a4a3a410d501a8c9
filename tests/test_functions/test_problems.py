import math

import pytest
import torch
from helpers import close, figures, points

from gpytorch_kb.test_functions import Arabidopsis, Borehole, StephensonExample, StephensonToy, Toy2D, Toy3D

PROBLEMS = [Toy2D(), Toy2D("parallel", negate=True), Toy3D(), Borehole(), Arabidopsis(), Arabidopsis(38, negate=True)]


@pytest.mark.parametrize("problem", PROBLEMS)
def test_the_closed_forms_equal_the_simulator(problem):
    for boundary in problem.boundaries:
        on = boundary.project(torch.cat([points(6, problem.bounds), problem.bounds.mean(0, keepdim=True)]))
        close(boundary.function(on, (), problem.bounds), problem(on), 1e-9)


@pytest.mark.parametrize("problem", [*PROBLEMS, *map(StephensonToy, range(1, 6)), StephensonExample()])
def test_gradients_against_finite_differences(problem):
    x, width = points(1, problem.bounds), problem.bounds[1] - problem.bounds[0]
    ahead, behind = problem(torch.stack([x + 1e-5 * width.diag(), x - 1e-5 * width.diag()]))
    close(problem.gradient(x)[0] * width, (ahead - behind) / 2e-5, 1e-6, 1e-5)


@pytest.mark.parametrize(("x", "output"), figures("arabidopsis"))
def test_arabidopsis_against_an_independent_integration(x, output):
    close(Arabidopsis(len(x))([x]), [output], 1e-10)


def test_published_numbers():
    example = StephensonExample()
    close(example(example.design), [-3.87, -3.00, 2.21, 2.52, 2.84], 0.015)
    close(example.gradient(example.design)[:, 0], [-0.39, 1.75, 0.98, -0.27, 1.38], 0.005)
    close(Toy2D()([[0.0, 0.3]]), [-1.9 * math.sin(0.6 * math.pi)])
    close(StephensonToy(5)([[0.1, 5000, 1200]]), Borehole()([[0.1, 100, 63_070, 990, 63.1, 700, 1200, 5000]]))
