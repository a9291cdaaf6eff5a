"""IREE compiles our MLIR, and its results are ours."""

import numpy as np
import pytest

import opscript
from opscript import jit

compiler, runtime = pytest.importorskip("iree.compiler"), pytest.importorskip("iree.runtime")

FLAGS = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
X = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)


@pytest.mark.parametrize(
    "body",
    [
        "y = x * 1; y[:, :5] *= 2; y[1] = 0; return y.t().flatten(), y[None].squeeze(0).max(1).indices, y.softmax(1)",
        "return 2 - x, torch.nn.functional.softplus(x), x.long() / 2 + (x > 0), x.sign() * x.abs() ** 0.3, x // 0.7",
        "y = x.abs(); while y.sum() > 1:;   y = y / 2;   if y.max() < 0.2: break; return y, x",
        "s = x[0]; for t in range(x.size(0) - 1, 0, -2):;   s = s * 0.5 + x[t] * (t % 3) / t; return s, x",
        "assert x.size(0) > 1; for row in x:;   if row.sum() > 0: return row, x; return x[0] * 0, -x",
        "n = len(x); return torch.cat([x, torch.ones(n, 2)], 1) / (math.sqrt(n) + 1), x[:, torch.tensor([2, 0])]",
    ],
)
def test_iree_gives_our_results_for_any_number_of_rows(body):
    source = "def f(x):\n" + "".join(f"    {line}\n" for line in body.split("; "))
    function = opscript.CompilationUnit(source, backend="python").f
    text = jit.to_mlir(function.graph, ["Float(n, 6)"])
    blob = compiler.compile_str(text, input_type="torch", extra_args=[*FLAGS, "--iree-llvmcpu-target-cpu=generic"])
    module = runtime.load_vm_flatbuffer(blob, driver="local-sync")
    for x in (X, -X[:3]):
        for got, want in zip(module.main(x), function(x), strict=True):
            np.testing.assert_allclose(np.asarray(got), want, rtol=1e-3, atol=1e-4)
