import gpytorch
import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.kernels import MaternKernel, PeriodicKernel, RBFKernel, RBFKernelGrad, ScaleKernel
from gpytorch.means import ConstantMean, ConstantMeanGrad, LinearMean
from helpers import PlainGP, adam, close, pair, points, rbf
from oracle import Oracle, Wave, row, stationary

from gpytorch_kb import (
    BoundaryAdjustedKernelGrad,
    DerivativeKernel,
    DerivativeMean,
    KnownBoundaryMeanGrad,
    ProductMaternKernel,
    derivative_rows,
)

LENGTHS = torch.tensor([0.4, 0.9, 0.6], dtype=torch.float64)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("wrapped", [False, True])
def test_the_interleaved_kernel_equals_gpytorchs(batch, wrapped):
    stock, base = (kind(ard_num_dims=3, batch_shape=torch.Size(batch)).double() for kind in (RBFKernelGrad, RBFKernel))
    stock.lengthscale = base.lengthscale = LENGTHS * (1 + torch.rand(*batch, 1, 3, dtype=torch.float64))
    ours = BoundaryAdjustedKernelGrad(pair([], base)[1] if wrapped else base)
    first, second = points(5, 3).expand(*batch, 5, 3), points(3, 3, 1).expand(*batch, 3, 3)
    close(ours(first, second).to_dense(), stock(first, second).to_dense(), 1e-12)
    close(ours(first).to_dense(), stock(first).to_dense(), 1e-12)
    close(ours(first, diag=True), stock(first).to_dense().diagonal(dim1=-2, dim2=-1), 1e-12)


@pytest.mark.parametrize("base", [RBFKernel(ard_num_dims=3), ProductMaternKernel(2.5, 3), ProductMaternKernel(1.5, 3)])
def test_every_block_against_finite_differences(base):
    covar = pair([Wave(3).boundary({0: 0.0}), Wave(3).boundary({1: 0.0, 2: 1.0})], rbf(LENGTHS, base=base))[1]
    first, second, step = points(3, 3), points(2, 3, 1), 1e-4
    stencils = [[(1.0, 0.0)]] + [
        [(s / (2 * step), s * step * e) for s in (1, -1)] for e in torch.eye(3, dtype=torch.float64)
    ]
    found = BoundaryAdjustedKernelGrad(covar)(first, second).to_dense().view(3, 4, 2, 4)
    for i, left in enumerate(stencils):
        for j, right in enumerate(stencils):
            close(
                found[:, i, :, j],
                sum(u * v * covar(first + a, second + b).to_dense() for u, a in left for v, b in right),
                1e-5,
            )


def test_mixed_orders_equal_an_autograd_covariance():
    X, wrts = points(4, 3), [(), (1,), (0, 0), (0, 2)]

    def entry(i, j):
        a, b = X[i].clone().requires_grad_(), X[j].clone().requires_grad_()
        value = torch.exp(-0.5 * ((a - b) / LENGTHS).square().sum())
        for point, column in [(a, c) for c in wrts[i]] + [(b, c) for c in wrts[j]]:
            value = torch.autograd.grad(value, point, create_graph=True)[0][column]
        return value.item()

    rows = torch.cat([derivative_rows(X[[i]], wrt) for i, wrt in enumerate(wrts)])
    expected = torch.tensor([[entry(i, j) for j in range(4)] for i in range(4)], dtype=torch.float64)
    kernel = DerivativeKernel(rbf(LENGTHS))
    close(kernel(rows).to_dense(), expected)
    close(kernel(torch.stack([rows, rows.flip(0)])).to_dense(), torch.stack([expected, expected.flip(0, 1)]))
    close(kernel(rows, rows.flip(0), diag=True), expected.flip(1).diagonal())


@pytest.mark.parametrize("base", [ProductMaternKernel(2.5, 1), MaternKernel(2.5)])
def test_matern_blocks_at_zero_distance(base):
    rows = torch.cat([derivative_rows([[0.3]], wrt) for wrt in ((), (0,), (0, 0))])
    expected = [[1, 0, -5 / 3 / 0.25], [0, 5 / 3 / 0.25, 0], [-5 / 3 / 0.25, 0, 25 / 0.5**4]]
    close(DerivativeKernel(rbf([0.5], base=base))(rows).to_dense(), expected)


def test_rows_in_a_stock_model_equal_dense_conditioning():
    wave, X, new = Wave(3), points(4, 3), points(2, 3, 1)
    boundaries = [wave.boundary({0: 0.0}), wave.boundary({0: 1.0}, (0,))]
    mean, covar = pair(boundaries, rbf(LENGTHS))
    rows, targets = (
        torch.cat([derivative_rows(X), derivative_rows(X[:2], (1,))]),
        torch.cat([wave(X), wave(X[:2], (1,))]),
    )
    found = PlainGP(rows, targets, DerivativeMean(mean), DerivativeKernel(covar)).eval()(derivative_rows(new, (2,)))
    runs = [row(x) for x in X] + [row(x, (1,)) for x in X[:2]]
    expected = Oracle(stationary("rbf", LENGTHS), boundaries, wave).predict([row(x, (2,)) for x in new], runs, 1e-4)
    close(found.mean, expected[0], 1e-8)
    close(found.covariance_matrix, expected[1], 1e-8)


def test_gpytorchs_derivative_tutorial():
    wave, X = Wave(2), points(8, 2)
    boundary = wave.boundary({0: 0.0})
    mean, covar = pair([boundary], RBFKernel(ard_num_dims=2), LinearMean(2))

    class Model(gpytorch.models.ExactGP):
        def __init__(self):
            targets = torch.cat([wave(X)[:, None], wave.gradient(X)], 1)
            super().__init__(X, targets, gpytorch.likelihoods.MultitaskGaussianLikelihood(num_tasks=3))
            self.mean_module, self.covar_module = (
                KnownBoundaryMeanGrad(mean),
                ScaleKernel(BoundaryAdjustedKernelGrad(covar)),
            )

        def forward(self, x):
            return gpytorch.distributions.MultitaskMultivariateNormal(self.mean_module(x), self.covar_module(x))

    model, on = Model().double(), boundary.project(points(3, 2, 1))
    first, last = adam(model)
    assert last < first
    close(model(on).mean[:, [0, 2]], torch.stack([wave(on), wave(on, (1,))], 1))
    inside = X.clone().requires_grad_()
    close(model.mean_module(X)[:, 1:], torch.autograd.grad(mean(inside).sum(), inside)[0])


@pytest.mark.parametrize("transforms", [{}, {"outcome_transform": None, "input_transform": Normalize(4)}])
def test_stock_transforms_are_refused_with_derivative_rows(transforms):
    rows = derivative_rows(points(5, 2))
    modules = {"mean_module": DerivativeMean(ConstantMean()), "covar_module": DerivativeKernel(RBFKernel())}
    with pytest.raises(ValueError, match="KnownBoundaryGP"):
        SingleTaskGP(rows, rows[:, :1], **modules, **transforms)
    assert SingleTaskGP(rows, rows[:, :1], outcome_transform=None, **modules).posterior(rows).mean.isfinite().all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: DerivativeKernel(ProductMaternKernel(1.5))(derivative_rows([[0.5]], (0, 0))).to_dense(),
            "at most order 1",
        ),
        (lambda: DerivativeKernel(PeriodicKernel())(derivative_rows([[0.5]], (0,))).to_dense(), "at most order 0"),
        (lambda: DerivativeKernel(RBFKernel())(torch.rand(3, 2)).to_dense(), "derivative_rows"),
        (lambda: KnownBoundaryMeanGrad(ConstantMeanGrad())(torch.rand(3, 2)), "one value per point"),
        (lambda: derivative_rows(torch.rand(3, 2), (2,)), "column 2"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ValueError, match=message):
        build()
