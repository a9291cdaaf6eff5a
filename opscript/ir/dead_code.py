"""Removing the nodes, and the values that control flow merges, on which nothing depends."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from opscript.ir.flow import BlockExit, carried_inputs, carried_parameters, exits, merges
from opscript.ir.graph import Exit, Graph, Node, Value
from opscript.ir.kinds import LOOPS, Kind


def remove_dead_code(
    graph: Graph,
    is_removable: Callable[[Node], bool],
    stored_into: Callable[[Node], Value | None] = lambda node: None,
    keep_merges: bool = False,
) -> None:
    """A node stays unless it is removable and nothing that stays uses its outputs.

    A removable node with blocks also stays if anything in them does, or if they leave it by an exit that matters.
    A removable node without outputs stays if the value that `stored_into` gives for it does.
    With `keep_merges`, every block keeps its parameters and results, for graphs whose types refer to them.
    """
    blocks = list(exits(graph))
    liveness = _Liveness()
    for each in blocks:
        liveness.note_block(each, is_removable, stored_into)
        if keep_merges and each.holder is not None:
            liveness.pending += [*each.block.parameters, *each.holder.outputs]
    for merged, source in merges(blocks):
        liveness.needs[merged].append(source)
    _sweep(blocks, liveness.solve())


class _Liveness:
    def __init__(self) -> None:
        self.live: set[Node | Value] = set()
        self.pending: list[Node | Value] = []
        self.needs: defaultdict[Node | Value, list[Node | Value]] = defaultdict(list)  # besides a node's inputs

    def note_block(
        self, where: BlockExit, is_removable: Callable[[Node], bool], stored_into: Callable[[Node], Value | None]
    ) -> None:
        block, holder, loop, receivers = where
        needs, has_roots = self.needs, receivers is None
        for node in block.body:
            if node.blocks and node.kind == Kind.FOR:  # it has an output for each value that it carries, used or not
                for parameter, output in zip(carried_parameters(node), node.outputs):
                    needs[parameter].append(output)
            if not is_removable(node):
                self._keep(node)
                has_roots = True
                continue
            if holder is not None:
                needs[node].append(holder)
            if not node.outputs and (container := stored_into(node)) is not None:
                needs[container].append(node)
        if receivers is None:
            self.pending += block.results
        if holder is not None and has_roots:
            self.pending.append(holder)
        elif holder is not None and loop is not None and block.exit is not Exit.YIELD:
            needs[loop].append(holder)

    def _keep(self, node: Node) -> None:
        self.live.add(node)
        self.pending += node.inputs[: len(node.inputs) - len(carried_inputs(node))] if node.blocks else node.inputs

    def solve(self) -> set[Node | Value]:
        live, pending, needs = self.live, self.pending, self.needs
        pending += [needed for item in live.intersection(needs) for needed in needs[item]]
        while pending:
            if (item := pending.pop()) in live:
                continue
            if isinstance(item, Node):
                self._keep(item)
            else:
                live.add(item)
                if item.node is not None and item.node not in live:
                    pending.append(item.node)
            if item in needs:
                pending += needs[item]
        return live


def _sweep(blocks: Sequence[BlockExit], live: set[Node | Value]) -> None:
    def kept(values: Sequence[Value], receivers: Sequence[Value]) -> list[Value]:
        return [value for value, receiver in zip(values, receivers) if receiver in live]

    for block, _, _, receivers in blocks:
        block.body = [node for node in block.body if node in live]
        if receivers is not None:
            block.results = kept(block.results, receivers)
    for node in (node for each in blocks for node in each.block.body if node.blocks):
        node.outputs = kept(node.outputs, node.outputs)
        if node.kind in LOOPS:
            carried = carried_parameters(node)
            start = len(node.inputs) - len(carried)
            node.inputs[start:] = kept(node.inputs[start:], carried)
            node.blocks[0].parameters[start:] = kept(carried, carried)
