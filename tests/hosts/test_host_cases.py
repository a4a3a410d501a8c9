"""GPyTorch's own test cases."""

import unittest

import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.means import ConstantMean
from gpytorch.test import base_kernel_test_case, base_mean_test_case

from gpytorch_kb import BoundaryAdjustedKernel, KnownBoundary, KnownBoundaryMean, ProductMaternKernel


def on_first_column(places, active_dims=(0,), **ignored):
    return [KnownBoundary({active_dims[0]: at}, 1.0) for at in places]


class TestOptionsOnTheBase(unittest.TestCase, base_kernel_test_case.BaseKernelTestCase):
    def create_kernel_no_ard(self, **kwargs):
        return BoundaryAdjustedKernel(RBFKernel(**kwargs), on_first_column([0], **kwargs))

    def create_kernel_ard(self, num_dims, **kwargs):
        return BoundaryAdjustedKernel(RBFKernel(ard_num_dims=num_dims, **kwargs), on_first_column([0], **kwargs))


class TestOptionsOnTheWrapper(unittest.TestCase, base_kernel_test_case.BaseKernelTestCase):
    def create_kernel_no_ard(self, **kwargs):
        return self.create_kernel_ard(None, **kwargs)

    def create_kernel_ard(self, num_dims, **kwargs):
        batch = {"batch_shape": kwargs.get("batch_shape", torch.Size())}
        base = ScaleKernel(ProductMaternKernel(2.5, num_dims, **batch), **batch)
        return BoundaryAdjustedKernel(base, on_first_column([0, 1], **kwargs), **kwargs)


class TestProductMatern(unittest.TestCase, base_kernel_test_case.BaseKernelTestCase):
    def create_kernel_no_ard(self, **kwargs):
        return ProductMaternKernel(**kwargs)

    def create_kernel_ard(self, num_dims, **kwargs):
        return ProductMaternKernel(1.5, num_dims, **kwargs)


class TestMean(base_mean_test_case.BaseMeanTestCase, unittest.TestCase):
    def create_mean(self):
        boundary = KnownBoundary({0: 0.0}, lambda x: x.sum(1).sin())
        return KnownBoundaryMean(ConstantMean(), BoundaryAdjustedKernel(RBFKernel(), [boundary]))
