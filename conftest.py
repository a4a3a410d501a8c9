"""Settings for the tests and for the examples in docstrings."""

import os

import pytest
import torch

os.environ["MPLBACKEND"] = "Agg"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
