"""Which tensors of a graph without exits share memory: for certain, as views, or possibly."""

from __future__ import annotations

from collections import defaultdict

from opscript.ir import Block, Graph, Kind, Node, Value
from opscript.ir.flow import exits, merges
from opscript.jit.passes.effects import operator_of, shared_inputs, written_inputs
from opscript.ops.core.operator import Trait
from opscript.types import TensorType, contains_tensor


def holds_tensors(value: Value) -> bool:
    return contains_tensor(value.type)


class Aliases:
    """Each tensor is a view or a root. A root has memory of its own, or may be any of its `origins`, which do."""

    def __init__(self, graph: Graph, has_strides: bool = False) -> None:
        """If tensors `has_strides`, any `reshape` may be a copy."""
        self.roots: dict[Value, Value] = {}  # of the views
        self.order: dict[Value, int] = {}  # of the roots
        self._has_strides = has_strides
        self._dense = set(graph.inputs)  # the contract has no strides, so inputs count as dense
        self._feeds: dict[Value, list[Value]] = defaultdict(list)
        self._visit(graph)
        for merged, source in merges(exits(graph)):
            self._may_be(merged, [source])

        self.origins: dict[Value, set[Value]] = defaultdict(set)
        self._copies: dict[Value, set[Value]] = defaultdict(set)  # the inverse of `origins`
        written = {self.root(value) for node in graph.nodes() for value in written_inputs(node)}
        for origin in self.order if written else ():
            pending = list(self._feeds.get(origin, ()))
            while pending:
                if (value := pending.pop()) not in self._copies[origin]:
                    self._copies[origin].add(value)
                    self.origins[value].add(origin)
                    pending += self._feeds.get(value, ())

    def root(self, value: Value) -> Value:
        return self.roots.get(value, value)

    def spoiled_by(self, root: Value) -> set[Value]:
        """The other roots that a write to this one may or may not change."""
        # A value that was merged before a root was computed holds, at most, that root from an earlier pass.
        origins = {root, *(each for each in self.origins[root] if self.order[each] < self.order[root])}
        later = {each for origin in origins for each in self._copies[origin] if self.order[each] > self.order[origin]}
        through_loops = {each for origin in self.origins[root] for each in self._copies[origin]}
        return (origins | later | through_loops) - {root}

    def _visit(self, block: Block) -> None:
        self._add_roots(block.parameters)
        for node in block.body:
            if node.blocks:
                for inner in node.blocks:
                    self._visit(inner)
            elif node.outputs and holds_tensors(node.outputs[0]):
                self._classify(node)
            self._add_roots(node.outputs)

    def _add_roots(self, values: list[Value]) -> None:
        for value in values:
            if value not in self.roots and holds_tensors(value):
                self.order[value] = len(self.order)

    def _may_be(self, value: Value, sources: list[Value]) -> None:
        for source in filter(holds_tensors, sources):
            self._feeds[self.root(source)].append(value)

    def _classify(self, node: Node) -> None:
        is_dense = all(value in self._dense for value in node.inputs if holds_tensors(value))
        if _is_plain_view(node, is_dense and not self._has_strides):
            self.roots[node.output] = self.root(node.inputs[0])
            if is_dense and (keeps_order(node) or _takes_rows(node)):
                self._dense.add(node.output)
            return
        for index, value in enumerate(node.outputs):
            shared = shared_inputs(node, index)
            if not written_inputs(node):
                self._may_be(value, shared)
            if node.kind == "aten::contiguous" or (is_dense and (not shared or node.kind == Kind.LIST_CONSTRUCT)):
                self._dense.add(value)


def keeps_order(node: Node) -> bool:
    operator = operator_of(node)
    return operator is not None and Trait.KEEPS_ORDER in operator.traits


def _is_plain_view(node: Node, is_dense: bool) -> bool:
    """Whether its one output is certainly some of the elements of its first input."""
    operator = operator_of(node)
    if operator is None or not (operator.is_primitive and operator.is_view) or len(node.outputs) != 1:
        return False
    view, base = node.output.type, node.inputs[0].type
    if (
        not isinstance(view, TensorType)
        or not isinstance(base, TensorType)
        or TensorType(view.dtype) != TensorType(base.dtype)
    ):
        return False
    return Trait.MAY_COPY not in operator.traits or (is_dense and keeps_order(node))


def _takes_rows(node: Node) -> bool:
    known = [value.constant if value.is_constant else None for value in node.inputs]
    return known[1:2] == [0] and (node.kind == "aten::select" or (node.kind == "aten::slice" and known[4] == 1))
