"""IREE compiles our MLIR, and its results are ours."""

import numpy as np
import pytest

import opscript
from opscript import jit
from opscript.codegen.mlir.dialect import OPERATIONS
from opscript.ops.core.registry import find_overloads

compiler, runtime = pytest.importorskip("iree.compiler"), pytest.importorskip("iree.runtime")

FLAGS = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
X = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)


def compiled(body, parameters="x", input_types=("Float(n, 6)",)):
    source = f"def f({parameters}):\n" + "".join(f"    {line}\n" for line in body.split("; "))
    function = opscript.CompilationUnit(source, backend="python").f
    text = jit.to_mlir(function.graph, input_types)
    blob = compiler.compile_str(text, input_type="torch", extra_args=[*FLAGS, "--iree-llvmcpu-target-cpu=generic"])
    return function, runtime.load_vm_flatbuffer(blob, driver="local-sync")


@pytest.mark.parametrize(
    "body",
    [
        "y = x * 1; y[:, :5] *= 2; y[1] = 0; return y.t().flatten(), y[None].squeeze(0).max(1).indices, y.softmax(1)",
        "return 2 - x, torch.nn.functional.softplus(x), x.long() / 2 + (x > 0), x.sign() * x.abs() ** 0.3, x // 0.7",
        "y = x.abs(); while y.sum() > 1:;   y = y / 2;   if y.max() < 0.2: break; return y, x",
        "s = x[0]; for t in range(x.size(0) - 1, 0, -2):;   s = s * 0.5 + x[t] * (t % 3) / t; return s, x",
        "assert x.size(0) > 1; for row in x:;   if row.sum() > 0: return row, x; return x[0] * 0, -x",
        "return x.hypot(x * 1e30), (x * 0).hypot(x * 0), x.copysign(-2.0)",
        "n = len(x); return torch.cat([x, torch.ones(n, 2)], 1) / (math.sqrt(n) + 1), x[:, torch.tensor([2, 0])]",
    ],
)
def test_iree_gives_our_results_for_any_number_of_rows(body):
    function, module = compiled(body)
    for x in (X, -X[:3]):
        for got, want in zip(module.main(x), function(x), strict=True):
            np.testing.assert_allclose(np.asarray(got), want, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("body", "right", "wrong"),
    [
        ("return x[i]", [3, -4], [0, 4]),
        ("return x[:, i]", [5, -6], [-7, 0]),
        ("y = x * 1; y[i] = 0; return y", [-1, 0], [4, 0]),
        ("return x.index_select(1, i)", [5, 0], [6, 0]),
        ("return x.gather(0, i[None])", [3, 0], [-1, 0]),
        ("return x.scatter(1, i[None], x[:1, :2])", [5, 1], [0, 6]),
        ("return x.index_add(0, i, x[:2], alpha=2)", [3, 3], [4, 0]),
        ("return x.index_copy(1, i, x[:, :2])", [5, 0], [0, -1]),
        ("return x[int(i[0])]", [-4, 0], [4, 0]),
        ("y = x * 1; y[int(i[0])] = 0; return y", [-4, 0], [-5, 0]),
        ("return 7 // i", [2, -3], [2, 0]),
        ("return i % i.flip(0)", [2, -3], [2, 0]),
        ("return x * (7 // int(i[0]))", [2, 0], [0, 0]),
        ("return x * (7 / int(i[0]))", [2, 0], [0, 0]),
        ("return x * math.sqrt(int(i[0]))", [4, 0], [-1, 0]),
        ("return x * int(float(1 / i[0]))", [1, 0], [0, 0]),
    ],
)
def test_a_wrong_element_fails_there_as_it_does_here(body, right, wrong):
    function, module = compiled(body, "x, i", ["Float(n, 6)", "Long(2)"])
    np.testing.assert_allclose(np.asarray(module.main(X, np.array(right))), function(X, np.array(right)), rtol=1e-5)
    with pytest.raises((IndexError, RuntimeError, ArithmeticError, ValueError)):
        function(X, np.array(wrong))
    with pytest.raises(RuntimeError, match="out of range|by zero|domain|infinity"):
        module.main(X, np.array(wrong))


def test_the_dialect_has_every_operation_that_is_printed_with_as_many_operands():
    from iree.compiler import ir

    context = ir.Context()
    context.load_all_available_dialects()
    for name in sorted(OPERATIONS):
        assert context.is_registered_operation(f"torch.{name}")
        kind, _, overload = name.replace(".", "::", 1).partition(".")
        ours = [each for each in getattr(find_overloads(kind), "operators", ()) if each.overload_name == overload]
        for schema in (each.schema for each in ours):
            operands, nones = (", ".join([text] * len(schema.arguments)) for text in ("%0", "!torch.none"))
            results = ", ".join(["!torch.none"] * len(schema.returns))
            with pytest.raises(ir.MLIRError, match="(operand|result) #. must be|invalid kind"):
                ir.Module.parse(f"%0 = torch.constant.none\ntorch.{name} {operands} : {nones} -> {results}", context)
