"""A user's namespace may have the name of one of our own modules."""

import subprocess
import sys

PROGRAM = """
import pickle
import opscript

for namespace in ("core", "library", "eager", "builtin", "primitives", "registry", "memory", "_C"):
    for name in ("same", "declare", "tensor"):
        opscript.op(f"{namespace}::{name}(int n) -> int")(abs)
        assert getattr(getattr(opscript.ops, namespace), name)(-3) == 3

@opscript.script
def f(x: opscript.Tensor) -> opscript.Tensor:
    return x.softmax(0) * opscript.ops.core.declare(-2)

assert f(opscript.ones(2)).tolist() == [1, 1]
assert pickle.loads(pickle.dumps(opscript.ops.library.same))(-3) == opscript.ops.eager.tensor(3) == 3
"""


def test_namespaces_named_like_our_modules(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    subprocess.run([sys.executable, tmp_path / "program.py"], check=True)
