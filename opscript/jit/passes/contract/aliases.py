"""Which tensors of a graph without exits share memory: for certain, as views, or possibly."""

from __future__ import annotations

from collections import defaultdict

from opscript.ir import Block, Graph, Kind, Node, Value
from opscript.jit.passes.contract.tidying import incoming
from opscript.ops.core.operator import Effect
from opscript.ops.core.registry import find_operator
from opscript.types import contains_tensor

_KEEP_DENSE = (
    "aten::alias",
    "aten::view",
    "aten::unsqueeze",
    "aten::squeeze.dims",
    "aten::reshape",
    "aten::contiguous",
)
_VIEWS_IF_DENSE = ("aten::reshape", "aten::contiguous")  # of any other tensor they may be copies
_VIEWS = (*_KEEP_DENSE, "aten::permute", "aten::select.int", "aten::slice.Tensor", "aten::diagonal")
_OVERLAPPING_VIEWS = ("aten::expand", "aten::unfold")


def holds_tensors(value: Value) -> bool:
    return contains_tensor(value.type)


def written_by(node: Node) -> list[Value]:
    if not node.is_operator:
        return []
    arguments = find_operator(node.kind, node.overload).schema.arguments
    return [value for value, argument in zip(node.inputs, arguments) if argument.is_write]


class Aliases:
    """Each tensor is a view or a root. A root has memory of its own, or may be any of its `origins`, which do."""

    def __init__(self, graph: Graph) -> None:
        self.roots: dict[Value, Value] = {}  # of the views
        self.order: dict[Value, int] = {}  # of the roots
        self._dense = set(graph.inputs)  # the contract has no strides, so inputs count as dense
        self._feeds: dict[Value, list[Value]] = defaultdict(list)
        self._visit(graph)

        self.origins: dict[Value, set[Value]] = defaultdict(set)
        self._copies: dict[Value, set[Value]] = defaultdict(set)  # the inverse of `origins`
        written = {self.root(value) for node in graph.nodes() for value in written_by(node)}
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
                for value, sources in incoming(node):
                    self._may_be(value, sources)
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
        name, is_dense = node.full_name, all(v in self._dense for v in node.inputs if holds_tensors(v))
        if name in (*_VIEWS, *_OVERLAPPING_VIEWS) and (is_dense or name not in _VIEWS_IF_DENSE):
            self.roots[node.output] = self.root(node.inputs[0])
            if is_dense and (name in _KEEP_DENSE or _takes_rows(node)):
                self._dense.add(node.output)
            return
        if not node.is_operator:
            may_alias = True
        else:
            operator = find_operator(node.kind, node.overload)
            may_alias = Effect.ALIASES in operator.effects or any(each.alias_info for each in operator.schema.returns)
        for value in node.outputs if may_alias and not written_by(node) else ():
            self._may_be(value, node.inputs)
        if name == "aten::contiguous" or (is_dense and (not may_alias or node.kind == Kind.LIST_CONSTRUCT)):
            self._dense.update(node.outputs)


def _takes_rows(node: Node) -> bool:
    known = [value.constant if value.is_constant else None for value in node.inputs]
    return known[1:2] == [0] and (node.kind == "aten::select" or (node.kind == "aten::slice" and known[4] == 1))
