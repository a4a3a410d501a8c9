import numpy as np
from scipy import stats
from scipy.special import ndtr

from gpytorch_kb.analysis.sampler import Sampler


def test_a_thin_posterior_in_twenty_parameters_keeps_its_symmetry():
    mixing = np.random.default_rng(0).normal(size=(20, 20)) * np.logspace(1.4, -0.6, 20)[:, None]

    def cost(normal, level):
        return np.square((ndtr(normal) - 0.5) @ mixing.T).sum(1) / 2

    sampler = Sampler(cost, 20, 1024, np.random.default_rng(1))
    points = sampler.refilled(sampler.tempered(sampler.start(4096), heat=1.0), 4096, 0.15, 30).points
    assert stats.ks_2samp(points, -points).statistic.max() < 2 * 0.06  # A mirror image doubles any error.
