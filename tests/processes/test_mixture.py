import torch
from helpers import close

from gpytorch_kb.processes.mixture import mixture_mean


def test_a_wild_member_with_no_weight_costs_no_digits():
    weights = torch.tensor([[0.0, 0.25, 0.75], [1.0, 0.0, 0.0]], dtype=torch.float64)
    means = torch.tensor([[[1e29], [1.0], [2.0]], [[3.0], [-1e29], [5.0]]], dtype=torch.float64)
    close(mixture_mean(weights, means), [[1.75], [3.0]])
