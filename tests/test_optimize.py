import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from threadpoolctl import threadpool_info

from gpytorch_kb.optimize import minimize


def blas_threads():
    return {each["num_threads"] for each in threadpool_info() if each["internal_api"] == "openblas"}


def test_searches_that_overlap_leave_the_threads_as_they_were():
    before = blas_threads()
    first_started, second_started = threading.Event(), threading.Event()

    def search(announce, wait):
        def losses(points, _):
            announce.set()
            wait()
            return points.square().sum(1)

        return minimize(losses, torch.ones(1, 2, dtype=torch.float64), -2.0, 2.0, 3, 0.0)

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(search, first_started, second_started.wait)
        first_started.wait()
        pool.submit(search, second_started, first.result).result()
        assert blas_threads() == before
