"""Seeing through dicts whose keys are constants, such as a function's parameters by name."""

from __future__ import annotations

from collections import Counter

from attrs import define

from opscript import types
from opscript.ir import Block, Builder, Graph, Kind, Node, Value
from opscript.ir.editing import count_uses, replace_uses
from opscript.jit.passes.effects import written_inputs
from opscript.types import GenericType

ORDERED = "py::ordered"  # makes an OrderedDict of a dict


@define(eq=False)
class _Dict:
    nodes: list[Node]  # that make it
    items: dict[object, tuple[Value, Value]]  # by key: the key's value, and the item
    last_store: Node | None = None
    is_seen: bool = False  # by something that is not followed here, so it must not change any more


def making_of(value: Value) -> list[Node]:
    """The nodes that lead from a dict with constant keys to this value, if that is all it is."""
    if (node := value.node) is None:
        return []
    if node.kind in (Kind.REFINE, ORDERED):
        return (earlier := making_of(node.inputs[0])) and [*earlier, node]
    return [node] if node.kind == Kind.DICT_CONSTRUCT and all(map(_is_key, node.inputs[::2])) else []


def fold_dicts(graph: Graph) -> bool:
    """Replace each read of such a dict by the item, and make it whole at once. Returns whether anything changed."""
    homes = {node: block for block in graph.walk() for node in block.body}
    dicts = _find_dicts(graph, homes)
    stores = {node for node in homes if any(map(_is_dict, written_inputs(node)))}
    if not dicts or not all(node.inputs[0] in dicts for node in stores):  # any dict might be the one that is written
        return False
    for node in stores:
        if node.inputs[0] in dicts and not _is_plain_store(node, dicts[node.inputs[0]], homes):
            del dicts[node.inputs[0]]
    stores = {node for node in stores if node.inputs[0] in dicts}
    looped = Counter(node.inputs[0] for node in homes if node.kind == Kind.FOR)
    uses, reads, replaced = count_uses(graph), dict[Value, Value](), dict[Node, list[Node]]()
    for node in graph.nodes():
        known, seen = dicts.get(node.inputs[0]) if node.inputs else None, node.inputs
        if known and node in stores:
            if known.is_seen:
                return False
            known.items[node.inputs[1].constant] = node.inputs[1], node.inputs[2]
            known.last_store, replaced[node], seen = node, [], node.inputs[2:]
        elif known and node.kind == "py::getitem" and _is_key(key := node.inputs[1]) and key.constant in known.items:
            item = known.items[key.constant][1]
            reads[node.output], replaced[node], seen = reads.get(item, item), [], []
        elif known and node.kind in ("dict::values", "dict::items") and uses[node.output] == looped[node.output]:
            replaced[node] = _listed(known, node)
            reads[node.output] = replaced[node][-1].output
        for value in (*seen, *(each for outer in node.blocks for block in outer.walk() for each in block.results)):
            if value in dicts:
                dicts[value].is_seen = True
    for known in dicts.values():
        if known.last_store is not None:
            known.nodes[0].inputs = [each for pair in known.items.values() for each in pair]
            for node in known.nodes:
                node.output.type = known.nodes[-1].output.type
            replaced |= {node: [] for node in known.nodes} | {known.last_store: known.nodes}
    for block in graph.walk():
        block.body = [new for node in block.body for new in replaced.get(node, [node])]
    replace_uses(graph, reads)
    return bool(reads or stores)


def _find_dicts(graph: Graph, homes: dict[Node, Block]) -> dict[Value, _Dict]:
    """By the one name that each has."""
    uses, found = count_uses(graph), dict[Value, _Dict]()
    for node in homes:
        nodes = making_of(node.outputs[0]) if node.outputs else []
        if nodes and all(uses[each.output] == 1 and homes[each] is homes[node] for each in nodes[:-1]):
            pairs = zip(nodes[0].inputs[::2], nodes[0].inputs[1::2])
            found[node.output] = _Dict(nodes, {key.constant: (key, item) for key, item in pairs})
    for known in list(found.values()):
        for earlier in known.nodes[:-1]:
            found.pop(earlier.output, None)
    return found


def _listed(known: _Dict, view: Node) -> list[Node]:
    b, (item_type,) = Builder(Block(), view.span), view.output.type.children
    items = [
        b.add(Kind.TUPLE_CONSTRUCT, pair, item_type)[0] if view.kind == "dict::items" else pair[1]
        for pair in known.items.values()
    ]
    b.add(Kind.LIST_CONSTRUCT, items, types.list_of(item_type))
    return b.block.body


def _is_key(value: Value) -> bool:
    return value.is_constant and isinstance(value.constant, str | int)


def _is_dict(value: Value) -> bool:
    return isinstance(value.type, GenericType) and value.type.name == "Dict"


def _is_plain_store(node: Node, known: _Dict, homes: dict[Node, Block]) -> bool:
    return node.kind == "py::setitem" and _is_key(node.inputs[1]) and homes[node] is homes[known.nodes[0]]
