"""Which nodes do more than compute their outputs."""

from __future__ import annotations

from opscript.ir import Exit, Graph, Node
from opscript.ir.editing import escaping_blocks
from opscript.ir.kinds import DIRECT_CALLS, FORMS
from opscript.ops.core.registry import find_operator


class Effects:
    """Answers are remembered, so the graphs must not gain or lose effects meanwhile."""

    def __init__(self) -> None:
        self._of_operator: dict[str, bool] = {}
        self._of_graph: dict[Graph, bool] = {}

    def __call__(self, node: Node) -> bool:
        """Whether the node may write, draw random numbers, run unknown code, or leave by an exit."""
        if not node.blocks:
            return self._acts(node)
        blocks = [block for outer in node.blocks for block in outer.walk()]
        leaves = any(escaping_blocks(node)) or any(block.exit is Exit.RAISE for block in blocks)
        return leaves or any(self._acts(inner) for block in blocks for inner in block.body)

    def _acts(self, node: Node) -> bool:
        if node.kind not in DIRECT_CALLS:
            return self._acts_itself(node)
        if (callee := node.attributes["callee"]) not in self._of_graph:
            blocks = [block for graph in callee.callees() for block in graph.walk()]
            self._of_graph[callee] = any(b.exit is Exit.RAISE or any(map(self._acts_itself, b.body)) for b in blocks)
        return self._of_graph[callee]

    def _acts_itself(self, node: Node) -> bool:
        if not node.is_operator:
            return FORMS[node.kind].acts
        if node.full_name not in self._of_operator:
            try:
                self._of_operator[node.full_name] = not find_operator(node.kind, node.overload).is_pure
            except AttributeError:  # a missing operator fails when it is reached
                return True
        return self._of_operator[node.full_name]
