"""Seeing through dicts whose keys are constants, such as a function's parameters by name."""

from __future__ import annotations

from opscript.ir import Block, Graph, Kind, Node, Value
from opscript.ir.editing import replace_uses
from opscript.jit.passes.effects import written_inputs
from opscript.types import GenericType


def fold_dicts(graph: Graph) -> bool:
    """Replace each read of such a dict by the item. Returns whether there was one."""
    homes = {node: block for block in graph.walk() for node in block.body}
    made = {
        node.output: node for node in homes if node.kind == Kind.DICT_CONSTRUCT and _are_constants(node.inputs[::2])
    }
    stores = [node for node in homes if any(map(_is_dict, written_inputs(node)))]
    if not made or not all(_is_plain_store(node, made, homes) for node in stores):
        return False
    items: dict[Value, dict[object, tuple[Value, Value]]] = {}
    seen: set[Value] = set()  # something that is not followed here has it
    reads: dict[Value, Value] = {}
    final: dict[Node, list[Value]] = {}
    last_store: dict[Value, Node] = {}
    for node in graph.nodes():
        target = node.inputs[0] if node.inputs else None
        if node.outputs and node.outputs[0] in made:
            items[node.output] = {key.constant: (key, item) for key, item in zip(node.inputs[::2], node.inputs[1::2])}
        if target is not None and node in stores:
            if target in seen:
                return False
            items[target][node.inputs[1].constant] = node.inputs[1], node.inputs[2]
            last_store[target], final[made[target]] = node, [each for pair in items[target].values() for each in pair]
            seen.add(node.inputs[2])
        elif node.kind == "py::getitem" and target in items and _has_key(items[target], node.inputs[1]):
            reads[node.output] = items[target][node.inputs[1].constant][1]
        else:
            seen.update(node.inputs, *(block.results for outer in node.blocks for block in outer.walk()))
    moved = {store: made[target] for target, store in last_store.items()}
    for construct, inputs in final.items():
        construct.inputs = inputs
    gone = {*final, *stores, *(value.node for value in reads)}
    for block in graph.walk():
        block.body = [moved.get(node, node) for node in block.body if node in moved or node not in gone]
    for value, item in reads.items():
        reads[value] = reads.get(item, item)
    replace_uses(graph, reads)
    return bool(reads)


def _are_constants(values: list[Value]) -> bool:
    return all(value.is_constant and isinstance(value.constant, str | int) for value in values)


def _has_key(items: dict[object, tuple[Value, Value]], key: Value) -> bool:
    return _are_constants([key]) and key.constant in items


def _is_dict(value: Value) -> bool:
    return isinstance(value.type, GenericType) and value.type.name == "Dict"


def _is_plain_store(node: Node, made: dict[Value, Node], homes: dict[Node, Block]) -> bool:
    if node.kind != "py::setitem" or node.inputs[0] not in made:
        return False
    return _are_constants(node.inputs[1:2]) and homes[node] is homes[made[node.inputs[0]]]
