"""Running a graph on a tape."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opscript.ir import Graph, Node
from opscript.ir.kinds import GRAD_MODE, merged_mode
from opscript.jit.runtime.interpreter import evaluate, interpret
from opscript.ops.core.registry import find_operator
from opscript.ops.derivatives.tape import Tape, staging


class GraphTape(Tape):
    def run(self, graph: Graph, arguments: Sequence[object]) -> Any:
        with staging(self), np.errstate(all="ignore"):
            return interpret(graph, *arguments)

    def evaluate(self, node: Node, arguments: Sequence[object]) -> Sequence[Any]:
        """The interpreter calls this for each node without blocks."""
        before, self.span = self.mode, node.span or self.span
        self.mode = merged_mode(before, node.attributes.get(GRAD_MODE))
        try:
            if not node.is_operator:
                return evaluate(node, arguments)
            result = self.call(find_operator(node.kind, node.overload), arguments)
        finally:
            self.mode = before
        return [result] if len(node.outputs) == 1 else result if node.outputs else ()
