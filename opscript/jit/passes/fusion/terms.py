"""The form in which patterns and graphs are compared, where the many ways to write one thing are one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable

from attrs import define

from opscript.ir import Kind, Node, Value
from opscript.jit.passes.specialize.values import is_constant

_UNPACKING = (Kind.TUPLE_UNPACK, Kind.LIST_UNPACK)
_INDEXING = (Kind.TUPLE_INDEX, "py::getitem.list", "py::getitem.tuple")
_LISTING = (Kind.LIST_CONSTRUCT, "py::list")


@define(eq=False)
class Term:
    """A node, or one item of a tuple or a list, be it taken by index, by field or by unpacking."""

    key: Hashable
    operands: list[Value]
    outputs: list[Value]
    node: Node
    is_item: bool = False


def terms_of(nodes: Iterable[Node]) -> list[Term]:
    terms = []
    for node in nodes:
        if node.kind in _UNPACKING:
            terms += [Term(index, node.inputs, [value], node, True) for index, value in enumerate(node.outputs)]
        elif node.full_name in _INDEXING and node.inputs[1].is_constant:
            terms.append(Term(node.inputs[1].constant, node.inputs[:1], node.outputs, node, True))
        elif node.kind != Kind.CONSTANT and not node.blocks and "callee" not in node.attributes:
            key = (node.full_name, len(node.inputs), node.attributes.get("name"))
            terms.append(Term(key, node.inputs, node.outputs, node))
    return terms


def is_literal(node: Node) -> bool:
    """A constant, or a new list or tuple of constants."""
    if node.kind in (*_LISTING, Kind.TUPLE_CONSTRUCT):
        return all(value.node and value.node.kind not in _LISTING and is_literal(value.node) for value in node.inputs)
    return node.kind == Kind.CONSTANT


def literal_key(value: Value, uses: Counter[Value]) -> Hashable | None:
    """Equal for literals that are the same. None for any other value, and for a list that something else can change."""
    node = value.node
    if node is None or not is_literal(node) or (node.kind in _LISTING and uses[value] > 1):
        return None
    if value.is_constant:
        return _constant_key(value.constant)
    items = tuple(literal_key(item, uses) for item in node.inputs)
    if node.kind == "py::list":
        return ("list", items[0]) if isinstance(items[0], tuple) else None
    return ("list", items) if node.kind == Kind.LIST_CONSTRUCT else items


def _constant_key(constant: object) -> Hashable:
    if isinstance(constant, tuple):
        return tuple(map(_constant_key, constant))
    return repr(constant) if is_constant(constant) else id(constant)  # 2 is not 2.0, nor 0.0 -0.0
