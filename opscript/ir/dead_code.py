"""Removing the nodes, and the values that control flow merges, on which nothing depends."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from opscript.ir.flow import carried_inputs, carried_parameters, exits, merges
from opscript.ir.graph import Block, Exit, Graph, Node, Value
from opscript.ir.kinds import LOOPS, Kind


def remove_dead_code(
    graph: Graph,
    is_removable: Callable[[Node], bool],
    stored_into: Callable[[Node], Value | None] = lambda node: None,
) -> None:
    """A node stays unless it is removable and nothing that stays uses its outputs.

    A removable node with blocks also stays if anything in them does, or if they leave it by an exit that matters.
    A removable node without outputs stays if the value that `stored_into` gives for it does.
    """
    needs: defaultdict[Node | Value, list[Node | Value]] = defaultdict(list)
    holders: dict[Node, Node] = {}
    pending: list[Node | Value] = []
    blocks = list(exits(graph))
    for block, holder, loop, receivers in blocks:
        for node in block.body:
            if holder is not None:
                holders[node] = holder
            if node.kind == Kind.FOR:  # it has an output for each value that it carries, used or not
                for parameter, output in zip(carried_parameters(node), node.outputs):
                    needs[parameter].append(output)
            if not is_removable(node):
                pending.append(node)
            elif not node.outputs and (container := stored_into(node)) is not None:
                needs[container].append(node)
        if receivers is None:
            pending += block.results if holder is None else [*block.results, holder]
        elif block.exit is not Exit.YIELD and loop is not None and holder is not None:
            needs[loop].append(holder)
    for merged, source in merges(blocks):
        needs[merged].append(source)

    live: set[Node | Value] = set()
    while pending:
        if (item := pending.pop()) in live:
            continue
        live.add(item)
        if item in needs:
            pending += needs[item]
        if isinstance(item, Value):
            if item.node is not None:
                pending.append(item.node)
            continue
        pending += item.inputs[: len(item.inputs) - len(carried_inputs(item))] if item.blocks else item.inputs
        if item in holders:
            pending.append(holders[item])
    _sweep([(block, receivers) for block, _, _, receivers in blocks], live)


def _sweep(blocks: Sequence[tuple[Block, Sequence[Value] | None]], live: set[Node | Value]) -> None:
    def kept(values: Sequence[Value], receivers: Sequence[Value]) -> list[Value]:
        return [value for value, receiver in zip(values, receivers) if receiver in live]

    for block, receivers in blocks:
        block.body = [node for node in block.body if node in live]
        if receivers is not None:
            block.results = kept(block.results, receivers)
    for node in (node for block, _ in blocks for node in block.body if node.blocks):
        node.outputs = kept(node.outputs, node.outputs)
        if node.kind in LOOPS:
            carried = carried_parameters(node)
            start = len(node.inputs) - len(carried)
            node.inputs[start:] = kept(node.inputs[start:], carried)
            node.blocks[0].parameters[start:] = kept(carried, carried)
