"""Timing, peak memory (on Linux) and Markdown tables."""

import ctypes
import gc
import re
import time
from pathlib import Path


def seconds(job, budget=1.0):
    """The median of as many calls as fit in the budget, after a warm-up. A slow job is timed once."""
    times = []
    while sum(times) < budget:
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    times = sorted(times[1:] or times)
    return times[len(times) // 2]


def _status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def megabytes(job):
    """How far the job raises the process's resident memory."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    job()
    return _status("VmHWM") - before


def seconds_and_megabytes(job):
    """Of one call."""
    taken = []
    peak = megabytes(lambda: taken.append(seconds(job, 1e-9)))
    return taken[0], peak


def duration(value):
    return f"{value:.3g} s" if value >= 1 else f"{1000 * value:.3g} ms"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(title, *cells):
    print(f"\n### {title}\n")
    row(*cells)
    row(*["---"] * len(cells))
