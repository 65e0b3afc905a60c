"""Clocks, and running a peer."""

import os
import resource
import statistics
import subprocess
import time
from pathlib import Path

CORES = len(os.sched_getaffinity(0))
PEERS = Path(__file__).parent


def timed(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def median_time(function, inputs):
    """The median seconds of `function` over `inputs`, and its last result."""
    times = []
    for item in inputs:
        result = None  # no run pays for the memory of the one before
        seconds, result = timed(function, item)
        times.append(seconds)
    return statistics.median(times), result


def peak_gigabytes(who=resource.RUSAGE_SELF):
    return resource.getrusage(who).ru_maxrss * 1024 / 1e9


def peer_seconds(command, copies=1):
    """Run `copies` of a single-threaded peer at once. Each prints the seconds its work took; return the longest."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    options = {"env": environment, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(list(map(str, command)), **options) for _ in range(copies)]
    return max(float(process.communicate()[0].split()[-1]) for process in processes)


def require_agreement(difference, limit):
    if not difference < limit:
        raise SystemExit(f"The answers differ by {difference:g}, so their times cannot be compared.")
    return float(difference)
