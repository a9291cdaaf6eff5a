"""Values that are written out in a graph: constants, and lists and tuples of them that nothing changes."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from opscript.ir import Graph, Kind, Node, Value
from opscript.ir.editing import count_uses
from opscript.jit.passes.effects import operator_of, written_inputs
from opscript.jit.passes.specialize.values import is_constant
from opscript.types import TensorType

_LISTING = (Kind.LIST_CONSTRUCT, "py::list")


def is_literal(node: Node) -> bool:
    """A constant, or a new list or tuple of constants."""
    if node.kind in (*_LISTING, Kind.TUPLE_CONSTRUCT):
        return all(value.node and value.node.kind not in _LISTING and is_literal(value.node) for value in node.inputs)
    return node.kind == Kind.CONSTANT


class Literals:
    """The literals of one graph. A list is one if it is used once, or only as an option of operators on tensors."""

    def __init__(self, graph: Graph) -> None:
        self.uses = count_uses(graph)
        self._other_uses = self.uses.copy()
        for node in graph.nodes():
            if any(value.node and value.node.kind in _LISTING for value in node.inputs) and _only_reads_lists(node):
                self._other_uses.subtract(node.inputs)

    def __contains__(self, value: Value) -> bool:
        node = value.node
        if node is None or not is_literal(node):
            return False
        if node.kind == "py::list" and not isinstance(self.read(node.inputs[0]), tuple | range):
            return False
        return node.kind not in _LISTING or self.uses[value] <= 1 or not self._other_uses[value]

    def read(self, value: Value) -> object:
        """The object that a literal stands for."""
        assert value.node is not None
        if value.is_constant:
            return value.constant
        if value.node.kind == "py::list":
            return list(self.read(value.node.inputs[0]))  # type: ignore[call-overload]
        items = [self.read(item) for item in value.node.inputs]
        return items if value.node.kind == Kind.LIST_CONSTRUCT else tuple(items)

    def is_fixed(self, value: Value) -> bool:
        """Whether it is a literal that is the same at every call. A constant array or list may be a shared global."""
        if value not in self or value.node is None:
            return False
        if value.is_constant:
            return is_constant(value.constant) or bool(value.node.attributes.get("frozen"))
        return all(map(self.is_fixed, value.node.inputs))

    def key(self, value: Value, in_float32: bool = False) -> Hashable | None:
        """Equal for literals that are the same, and None for any other value."""
        if value not in self:
            return None
        if value.is_constant and not self.is_fixed(value):
            return id(value.constant)
        return _key(self.read(value), in_float32)


def _only_reads_lists(node: Node) -> bool:
    gives_tensors = bool(node.outputs) and all(isinstance(value.type, TensorType) for value in node.outputs)
    if not gives_tensors or operator_of(node) is None:
        return False
    return all(isinstance(value.type, TensorType) for value in written_inputs(node))


def _key(constant: object, in_float32: bool) -> Hashable:
    if isinstance(constant, list | tuple):
        return isinstance(constant, list), *(_key(item, in_float32) for item in constant)
    if in_float32 and type(constant) is float and abs(constant) < float(np.finfo(np.float32).max):
        constant = float(np.float32(constant))
    return repr(constant) if is_constant(constant) else id(constant)  # 2 is not 2.0, nor 0.0 -0.0
