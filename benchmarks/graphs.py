"""Time for each step on a graph, at about 1,000 and 10,000 operators. Linear steps take ten times as long."""

import gc
import time

import opscript
from opscript import jit
from opscript.codegen.python import compile_graph

STEP = "    a, b = x.split(4, 1)\n    x = (a + b) @ w\n"  # four nodes, besides constants
TYPES = ["Float(n, 8)", "Float(4, 8)"]


def split_add(x: opscript.Tensor, size: int, dim: int):
    parts = x.split(size, dim)
    return parts[0] + parts[1]


def timings(nodes: int) -> dict[str, float]:
    graph = opscript.CompilationUnit(f"def f(x, w):\n{STEP * (nodes // 4)}    return x").f.graph
    text = str(graph)
    steps = {
        "str": lambda: str(graph),
        "parse_ir": lambda: jit.parse_ir(text),
        "verify": lambda: jit.verify(graph),
        "generate Python": lambda: compile_graph(graph),
        "fuse_by_pattern": lambda: jit.fuse_by_pattern(graph, {"split_add": split_add}),
        "to_mlir": lambda: jit.to_mlir(graph, TYPES),
    }
    found = {}
    for name, step in steps.items():
        gc.collect()
        start = time.process_time()
        step()
        found[name] = time.process_time() - start
    return found


def main() -> None:
    timings(8)
    small, large = timings(1_000), timings(10_000)
    for name in small:
        print(f"{name:18}{small[name] * 1e3:7.0f} ms{large[name] * 1e3:8.0f} ms{large[name] / small[name]:7.1f}x")


if __name__ == "__main__":
    main()
