"""The private names of GPyTorch, BoTorch and linear_operator that we rely on. A failure means that a host changed."""

import ast
import inspect
from pathlib import Path

import gpytorch
import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.test_functions import Branin
from linear_operator.operators import LinearOperator

import gpytorch_kb
from gpytorch_kb.hosts.deferred import DeferredCovariance

X = torch.rand(4, 2, dtype=torch.float64)
STOCK = SingleTaskGP(X, X[:, :1], input_transform=Normalize(2)).eval()
OPERATOR_METHODS = [
    name
    for name in vars(DeferredCovariance)
    if name[:1] == "_" != name[1] and name not in ("_dense", "_mapped", "_abc_impl")
]
RELIED_ON = {
    "_original_train_inputs": lambda: torch.equal(STOCK._original_train_inputs, X),
    "_has_transformed_inputs": lambda: STOCK._has_transformed_inputs is True,
    "_num_outputs": lambda: SingleTaskGP(X, X)._num_outputs == 2,
    "_d": lambda: Normalize(3, indices=[0])._d == 3,
    "_batch_shape": lambda: gpytorch.kernels.RBFKernel(batch_shape=torch.Size([2]))._batch_shape == (2,),
    "_priors": lambda: "lengthscale_prior" in STOCK.covar_module._priors,
    "_transform": lambda: gpytorch.priors.NormalPrior(0, 1)._transform is None,
    "_set_value": lambda: (
        list(inspect.signature(gpytorch.settings.min_variance._set_value).parameters)[1] == "double_value"
    ),
    "_GaussianLikelihoodBase": lambda: (
        "_GaussianLikelihoodBase" in inspect.getsource(gpytorch.mlls.ExactMarginalLogLikelihood)
    ),
    "_bounds": lambda: Branin()._bounds == [(-5.0, 10.0), (0.0, 15.0)],
    "_evaluate_true": lambda: "_evaluate_true" in inspect.getsource(Branin.evaluate_true),
    **{name: lambda name=name: callable(getattr(LinearOperator, name)) for name in OPERATOR_METHODS},
}


@pytest.mark.parametrize("name", RELIED_ON)
def test_the_host_still_has(name):
    assert RELIED_ON[name](), f"A host has changed {name}. Mend its use in gpytorch_kb/hosts."


def test_no_other_package_uses_them():
    root = Path(gpytorch_kb.__file__).parent
    for path in (path for path in root.rglob("*.py") if path.parent.name != "hosts"):
        nodes = ast.walk(ast.parse(path.read_text()))
        names = {getattr(node, field, None) for node in nodes for field in ("attr", "name", "id")}
        assert not names & RELIED_ON.keys(), path
