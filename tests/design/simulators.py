"""Simulators that other processes can import."""

import json
import multiprocessing.util
import os
import random
import signal
import subprocess
import sys
import time
from functools import partial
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


def _fatal(point, x):
    if torch.allclose(x[0], x.new_tensor(point), atol=1e-3):
        os.kill(os.getpid(), signal.SIGKILL)
    return smooth(x)


def fatal_at(point):
    """A simulator that kills its process at one input."""
    return partial(_fatal, point)


def traced(x):
    """Returns a value that still carries its graph."""
    return smooth(x.requires_grad_())


def last_task(x):
    """Its worker exits as soon as the result is sent, with no slow clean-up to keep shared memory alive."""
    multiprocessing.util.Finalize(None, os._exit, (0,), exitpriority=100)
    return smooth(x)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "The awaited event never came."
        time.sleep(0.01)


def claim(path):
    """True for the first caller only, in any process."""
    try:
        Path(path).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def gated(folder, x):
    """The first run ends once a second has started. The others end a little after the gate opens."""
    if claim(folder / "first"):
        wait_until((folder / "second").exists)
    else:
        claim(folder / "second")
        wait_until((folder / "gate").exists)
        time.sleep(0.3)
    return smooth(x)


def solver(folder, x):
    """The first two runs wait on a subprocess, and do not say why it ended."""
    for name in ("a", "b"):
        if claim(folder / name):
            with subprocess.Popen(["sleep", "120"]):
                claim(folder / f"{name} started")
            raise RuntimeError("The solver wrote no output.")
    return smooth(x)


def diverges(x):
    return random.Random(str(x)).random() < 0.2


def paid_for(folder):
    return sorted(json.loads(path.read_text()) for path in folder.glob("paid-*"))


def eventful(folder, event, after, x):
    """Leaves a receipt for each finished run. Some inputs always fail, and `event` comes once `after` have finished."""
    point = x[0].tolist()
    time.sleep(random.Random(point[0]).random() / 50)
    if len(list(folder.glob("paid-*"))) >= after:
        if event == "outage":
            raise ConnectionError("The licence server is down.")
        if event == "exit" and claim(folder / f"exit-{after}"):
            sys.exit(1)
        if event == "killed solver" and claim(folder / f"killed-{after}"):
            raise subprocess.CalledProcessError(-signal.SIGINT, "solver")
    if diverges(point):
        raise ArithmeticError("It diverged.")
    (folder / f"paid-{os.urandom(8).hex()}").write_text(json.dumps(point))
    return smooth(x)
