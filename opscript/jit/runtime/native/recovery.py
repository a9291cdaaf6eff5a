"""Where native code has failed, the interpreter goes on: it raises the program's error, or finishes the call."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opscript.codegen.native.lower.failures import native_length
from opscript.codegen.native.plan import Cause, Failure
from opscript.ir import Graph, Value
from opscript.jit.runtime import interpreter


class Recovery:
    """For one specialised graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.limits: dict[Failure, None] = {}  # those that calls have gone past

    @np.errstate(all="ignore")
    def __call__(self, candidates: Sequence[tuple[Failure, dict[Value, object]]]) -> object:
        for failure, values in candidates:
            block, index = failure.place
            if failure.cause is Cause.LIMIT:
                self.limits[failure] = None
            if failure.cause is Cause.LIMIT or index >= native_length(block):
                return interpreter.resume(self._graph, block, index, values)
            interpreter.run_node(block.body[index], values)  # it raises, unless a later one is what failed
        raise RuntimeError(candidates[0][0].reason)
