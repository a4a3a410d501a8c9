"""Simulators that other processes can import."""

import os
import signal
from pathlib import Path

import torch


def smooth(x):
    return torch.sin(3 * x[:, 0]) + x[:, 0] * x[:, 1]


def logged(log, fatal_call, x):
    """Logs each finished run, and kills the process during one."""
    log = Path(log)
    if len(log.read_text().splitlines()) + 1 == fatal_call:
        os.kill(os.getpid(), signal.SIGKILL)
    with log.open("a") as file:
        print(x[0].tolist(), file=file)
    return smooth(x)


def traced(x):
    """Returns a value that still carries its graph."""
    return smooth(x.requires_grad_())
