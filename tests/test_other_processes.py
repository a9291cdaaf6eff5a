import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import opscript

EXAMPLES = Path(__file__).parents[1] / "examples"
MAIN = """\
import multiprocessing, numpy, opscript
@opscript.op("spawned::bounds(Tensor x) -> (Tensor low, Tensor high)")
def bounds(x): return x.min(), x.max()
@opscript.script
def doubled(x): return bounds(x * 2)
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print([int(pool.apply(f, [numpy.arange(4)]).high) for f in (bounds, doubled)])
"""


def output_of(*arguments):
    return subprocess.run(
        [sys.executable, *arguments], stdout=subprocess.PIPE, text=True, check=True, timeout=120
    ).stdout


def test_spawn_with_an_operator_of_the_main_module(tmp_path):
    (tmp_path / "main.py").write_text(MAIN)
    assert output_of(tmp_path / "main.py") == "[3, 6]\n"


def test_an_operator_travels_to_a_process_that_never_defined_it():
    opscript.op("travelling::parts(Tensor x) -> (Tensor fraction, Tensor whole)")(np.modf)
    f = opscript.CompilationUnit("def f(x): return torch.ops.travelling.parts(x * 2)", backend="python").f
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(f, np.array([1.25])).result().whole.tolist() == [2]
        assert pool.submit(opscript.ops.travelling.parts, opscript.tensor([1.25])).result().fraction.item() == 0.25


def test_the_dask_example():
    pytest.importorskip("distributed")
    assert output_of(EXAMPLES / "on_dask.py").startswith("8 blocks, mean score 2.")


def test_the_named_results_example():
    assert output_of(EXAMPLES / "named_results.py").splitlines()[0].endswith("[1 0]")
