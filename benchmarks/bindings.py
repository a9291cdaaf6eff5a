"""The cost of a call through bindings and through the eager API, against torch's, and of generating bindings."""

import importlib
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import torch
import torchgen

import opscript

SCHEMA = "bench::kernel(Tensor x, int n=1) -> Tensor"
EAGER = [
    "x + y",
    "x * 2",
    "torch.tanh(x)",
    "x.add_(y)",
    "x @ y",
    "x.sum()",
    "x.max(dim=1)",
    "x.view(16)",
    "x[0]",
    "x[:, 1:]",
    "x.shape",
    "torch.cat([x, y])",
    "torch.zeros(4, 4)",
]
ARRAY, TENSOR = np.ones(4, np.float32), torch.ones(4)


def kernel(x, n):
    return ARRAY


def microseconds(statement, *scopes):
    """The best of many short runs in each scope, taken in turn so that all see the same noise."""
    timers = [timeit.Timer(statement, globals=scope, timer=time.process_time) for scope in scopes]
    return np.min([[timer.timeit(2000) / 2000 * 1e6 for timer in timers] for _ in range(15)], axis=0)


def report(title, ours, theirs):
    print(f"{title:28}{ours:9.2f}{theirs:9.2f}{ours / theirs:8.2f}")


def time_calls(folder):
    (folder / "ops.txt").write_text(SCHEMA)
    opscript.generate(folder / "ops.txt", "python", folder, kernels="__main__")
    sys.path.insert(0, str(folder))
    library = torch.library.Library("bench", "DEF")
    library.define(SCHEMA.removeprefix("bench::"))
    library.impl("kernel", lambda x, n=1: TENSOR, "CPU")
    print(f"{'microseconds a call':28}{'opscript':>9}{'torch':>9}{'ratio':>8}")
    scopes = {"bench": importlib.import_module("bench"), "x": ARRAY}, {"bench": torch.ops.bench, "x": TENSOR}
    for statement in ("bench.kernel(x, 2)", "bench.kernel(x, n=2)"):
        report(statement, *microseconds(statement, *scopes))
    scopes = [{"torch": module, "x": module.ones(4, 4), "y": module.zeros(4, 4)} for module in (opscript, torch)]
    for statement in EAGER:
        report(statement, *microseconds(statement, *scopes))


def time_c_kernels(folder):
    example = Path(__file__).parents[1] / "examples/c_kernels"
    opscript.generate(example / "ops.yaml", "c", folder)
    sources = [example / "kernels.c", folder / "audio_glue.c"]
    subprocess.run(["gcc", "-O2", "-shared", "-fPIC", f"-I{folder}", *sources, "-o", folder / "audio.so"], check=True)
    sys.path.insert(0, str(example))
    scope = {"audio": opscript.library.load_library(folder / "audio.so"), "x": np.ones((2, 4), np.float32)}
    for statement in ("audio.smooth_(x)", "audio.peak(x)"):
        print(f"{statement + ', in C':28}{microseconds(statement, scope)[0]:9.2f}")


def time_generation(folder):
    text = (Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml").read_text()
    for copies in (1, 10):
        listing = "".join(text.replace("- func: ", f"- func: copy{index}_") for index in range(copies))
        (folder / "aten.yaml").write_text(listing)
        start = time.process_time()
        opscript.generate(folder / "aten.yaml", "python", folder, namespace="every")
        print(f"generating {listing.count(chr(10) + '- func:'):,} entries: {time.process_time() - start:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        time_calls(Path(name))
        time_c_kernels(Path(name))
        time_generation(Path(name))
