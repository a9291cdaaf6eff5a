"""Time a new process to its first result, and scripting a long function, beside TorchScript. Needs torch."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FIRST = """
import numpy
import {0} as torch
@torch.jit.script
def f(x):
    return x.max(dim=1).indices + torch.max(x.tanh(), dim=1).indices
f(torch.from_numpy(numpy.ones((20, 20, 20), "float32")))
"""
STATEMENTS = "".join(f"    x = torch.tanh(x * {i}.5 + y).max(0, True).values\n" for i in range(1000))
SCRIPTING = f"""
import time
import {{0}} as torch
def small(x): return x.tanh() * 2.0 + x
def large(x, y):
{STATEMENTS}    return x
torch.jit.script(small)
start = time.perf_counter()
torch.jit.script(large)
print(time.perf_counter() - start)
"""


def seconds(source, cache):
    """Of the whole process, unless it prints a time of its own."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "job.py")).write_text(source)
        start, environment = time.perf_counter(), os.environ | {"OPSCRIPT_CACHE_DIR": cache or folder}
        said = subprocess.check_output([sys.executable, "-W", "ignore", path], env=environment)
        return float(said) if said else time.perf_counter() - start


if __name__ == "__main__":
    print("| milliseconds | opscript | TorchScript | speed-up |\n| --- | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as kept:
        jobs = {
            "First result in a new process": (FIRST, None),
            "The same, with the disk cache": (FIRST, kept),
            "Scripting 1,000 statements": (SCRIPTING, None),
        }
        for name, (job, cache) in jobs.items():
            rounds = [[seconds(job.format(package), cache) for package in ("opscript", "torch")] for _ in range(7)]
            ours, theirs = map(statistics.median, zip(*rounds))
            print(f"| {name} | {ours * 1e3:,.0f} | {theirs * 1e3:,.0f} | {theirs / ours:.1f} |")
