import pytest
from helpers import RAW_BOUNDS, close, points, raw_simulator, single_task
from matplotlib import pyplot

from gpytorch_kb import KnownBoundaryGP, plotting
from gpytorch_kb.diagnostics import validate
from gpytorch_kb.test_functions import Toy3D

PROBLEM = Toy3D()
X = points(10, PROBLEM.bounds)
MODEL = KnownBoundaryGP(
    X, PROBLEM(X), PROBLEM.boundaries, bounds=PROBLEM.bounds, lengthscale=[2, 0.3, 2], outputscale=2.0
)


@pytest.fixture(autouse=True)
def closed():
    yield
    pyplot.close("all")


@pytest.mark.parametrize(("at", "drawn"), [({1: 0.0}, 3), ({1: 0.3}, 1)])
def test_a_slice_draws_the_boundaries_that_meet_it(at, drawn):
    axes = pyplot.subplots(1, 3)[1]
    assert plotting.plot_slice(MODEL, (0, 2), at, PROBLEM, axes, resolution=10) == list(axes)
    assert len(axes[0].lines) == drawn
    close(axes[1].collections[-1].get_offsets().data, X[:, [0, 2]])


def test_a_stock_model_is_drawn_in_raw_units():
    ax = plotting.plot_slice(single_task().eval(), truth=raw_simulator, resolution=10)[0]
    close(ax.get_ylim(), RAW_BOUNDS[:, 1])
    close(ax.collections[-1].get_offsets().data, points(12, RAW_BOUNDS))


def test_a_band_shows_the_predicted_derivative():
    x, y = plotting.plot_band(MODEL, 2, wrt=(2,), at=[1.0, 0.2, 0.0]).lines[0].get_data()
    close(y[7], MODEL.predict([1.0, 0.2, float(x[7])], (2,)).mean[0])


def test_the_validation_and_design_panels():
    fresh = points(15, PROBLEM.bounds, 1)
    report = validate(MODEL, fresh, PROBLEM(fresh))
    close(plotting.plot_validation(report)[2].lines[0].get_ydata(), report.pivoted_errors)
    close(plotting.plot_design(MODEL, fresh, (2, 0)).collections[-1].get_offsets().data, fresh[:, [2, 0]])
    with pytest.raises(ValueError, match="2 different columns"):
        plotting.plot_design(MODEL, fresh, (1, 1))
