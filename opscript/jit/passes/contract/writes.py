"""Value semantics. A write makes a new version of its root, and views are taken again from the latest version."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable

from opscript.errors import Span, VerifyError
from opscript.ir import Block, Exit, Graph, Kind, Node, Value
from opscript.ir.editing import copy_node
from opscript.jit.passes.contract.aliases import Aliases, holds_tensors, keeps_order
from opscript.jit.passes.contract.tidying import yielding_blocks
from opscript.jit.passes.effects import out_of_place, written_inputs
from opscript.types import INT, TensorType, list_of
from opscript.types.sizes import Size

# How each view's items are put back.
_SCATTERS = {
    "aten::select": "aten::select_scatter",
    "aten::slice": "aten::slice_scatter",
    "aten::diagonal": "aten::diagonal_scatter",
}
_REVERSED = "aten::_reversed"


def remove_writes(graph: Graph) -> None:
    _Versions(graph).block(graph)
    for node in graph.nodes():
        if node.kind == _REVERSED:  # with no writes left, torch's copy will do for NumPy's view
            node.kind = "aten::flip"


class _Versions:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.aliases = graph, Aliases(graph)
        self.current: Block = graph
        self.span: Span | None = None
        self.latest: ChainMap[Value, Value] = ChainMap()  # of each root that has been written to
        self.views: ChainMap[Value, tuple[Value, Value]] = ChainMap()  # a version of the root, and its view
        self.sources: dict[Value, list[Value]] = {}  # the original inputs of views and lists
        self.spoiled: dict[Value, Span | None] = {}  # roots that a write may have changed, and where

    def block(self, block: Block, versions: dict[Value, Value] | None = None) -> None:
        """The block's exit gives the latest versions of the roots in `versions` as well."""
        before = self.current, self.latest, self.views
        self.current, self.latest, self.views = (
            block,
            self.latest.new_child(dict(versions or {})),
            self.views.new_child(),
        )
        nodes, block.body = block.body, []
        self.define(block.parameters)
        for node in nodes:
            self.span = node.span or self.span
            if node.kind == Kind.IF and any(inner.exit is Exit.BREAK for inner in node.blocks):
                for inner in node.blocks:
                    inner.results = self.passed_on(inner.results, versions or ()) if inner.exit is Exit.BREAK else []
                block.body.append(node)
            elif node.blocks:
                self.control(node)
            elif written := written_inputs(node):
                self.write(node, written)
            else:
                self.step(node)
        self.span = block.exit_span or self.span
        block.results = self.passed_on(block.results, versions or ())
        self.current, self.latest, self.views = before

    def passed_on(self, results: Iterable[Value], roots: Iterable[Value]) -> list[Value]:
        """A spoiled root may travel on, since it stays spoiled for whoever reads it."""
        return [*map(self.read, results), *map(self.version, roots)]

    def define(self, values: list[Value]) -> None:
        for value in values:
            self.spoiled.pop(value, None)

    def step(self, node: Node) -> None:
        if node.kind == "aten::view" and not node.overload:
            node.kind = "aten::reshape"  # a value has no strides that could forbid it
        inputs = node.inputs
        if node.kind != "aten::size":
            node.inputs = list(map(self.read, inputs))
        self.current.body.append(node)
        self.define(node.outputs)
        if node.kind == Kind.LIST_CONSTRUCT or (node.outputs and node.outputs[0] in self.aliases.roots):
            self.sources[node.output] = inputs
            self.views[node.output] = self.version(node.output), node.output

    def version(self, value: Value) -> Value:
        root = self.aliases.root(value)
        return self.latest.get(root, root)

    def read(self, value: Value) -> Value:
        """What the value holds now."""
        if not holds_tensors(value):
            return value
        is_list = value in self.sources and value not in self.aliases.roots
        if (root := self.aliases.root(value)) in self.spoiled and not is_list:
            place = f" on line {span.line}" if (span := self.spoiled[root]) else ""
            message = f"cannot prove whether the write{place} changes {_named(root)}, which is read here"
            raise VerifyError(
                message, self.span, "the two may share memory: write to a clone(), or compute a new tensor"
            )
        if value not in self.sources:
            return self.version(value)
        assert value.node is not None
        if is_list or self.views[value][0] is not self.version(value):
            inputs = list(map(self.read, self.sources[value]))
            if inputs == value.node.inputs:
                return value
            again = copy_node(value.node, {})
            again.inputs = inputs
            self.current.body.append(again)
            self.views[value] = self.version(value), again.output
        return self.views[value][1]

    def control(self, node: Node) -> None:
        writes = [(inner, value) for block in node.blocks for inner in block.nodes() for value in written_inputs(inner)]
        inside = {value for block in node.blocks for each in block.walk() for value in _defined_in(each)}
        roots = [root for root in dict.fromkeys(self.aliases.root(value) for _, value in writes) if root not in inside]
        node.inputs = list(map(self.read, node.inputs))
        versions = {root: self.version(root) for root in roots}
        if node.kind != Kind.IF:
            node.inputs += map(self.version, roots)
            versions = {root: Value(root.type, root.name) for root in roots}
            node.blocks[0].parameters += versions.values()
            for writer, value in writes:  # a later pass comes after every write
                self.spoil(self.aliases.root(value), writer.span)
        for block in node.blocks:
            self.block(block, versions)
        self.define(node.outputs)
        if node.kind == Kind.FOR or yielding_blocks(node):
            node.outputs += (outputs := [Value(root.type, root.name, node) for root in roots])
            self.latest.update(zip(roots, outputs))
        self.current.body.append(node)

    def spoil(self, root: Value, span: Span | None) -> None:
        for other in self.aliases.spoiled_by(root):
            self.spoiled.setdefault(other, span)

    def write(self, node: Node, written: list[Value]) -> None:
        target, inputs = node.inputs[0], list(map(self.read, node.inputs))
        operator = out_of_place(node)
        if written != [target] or not isinstance(target.type, TensorType) or operator is None:
            message = f"{node.kind} writes to an argument, and has no form that returns a new value instead"
            raise VerifyError(message, self.span)
        self.check_owned(root := self.aliases.root(target))
        if node.kind == "aten::copy_" and inputs[1].type == target.type:
            new = inputs[1]
        else:
            new = self.emit(operator.name, inputs, target, operator.overload_name)
        written_view, view = new, target
        while view is not root:
            new, view = self.put_back(view, new), self.sources[view][0]
        self.latest[root] = new
        self.views[target] = new, written_view
        self.spoil(root, self.span)

    def check_owned(self, root: Value) -> None:
        for origin in (root, *sorted(self.aliases.origins[root], key=self.aliases.order.__getitem__)):
            if origin.is_constant or origin in self.graph.inputs:
                what = "a global tensor" if origin.is_constant else f"parameter '{origin.name}'"
                message = (
                    f"this {'writes' if origin is root else 'may write'} to {what}, but the contract has only values"
                )
                raise VerifyError(message, self.span, "write to a clone(), and return it")

    def put_back(self, view: Value, new: Value) -> Value:
        """The tensor that the view was taken from, with the view's items replaced."""
        assert view.node is not None
        kind, (parent, *options) = view.node.kind, self.sources[view]
        if kind in _SCATTERS:
            return self.emit(_SCATTERS[kind], [self.read(parent), new, *options], parent)
        if kind == _REVERSED:
            return self.emit(kind, [new, *options], parent)
        if view.type == parent.type and kind != "aten::permute":
            return new
        if kind == "aten::permute" and (dims := _constant_items(options[0])) is not None:
            order = [dim % len(dims) for dim in dims]
            inverse = [self.current.constant(order.index(dim)) for dim in range(len(order))]
            return self.emit(kind, [new, self.list_of(inverse)], parent)
        shape = parent.type.shape if isinstance(parent.type, TensorType) else None
        if keeps_order(view.node) and shape is not None:
            sizes = [self.size(parent, dim, size) for dim, size in enumerate(shape)]
            return self.emit("aten::reshape", [new, self.list_of(sizes)], parent)
        message = f"this writes through {kind}, whose items cannot be put back one for one"
        raise VerifyError(message, self.span, "write to a clone() of the view")

    def size(self, tensor: Value, dim: int, size: Size | None) -> Value:
        if isinstance(size, int):
            return self.current.constant(size)
        return self.current.add("aten::size", [tensor, self.current.constant(dim)], [INT], self.span, "int").output

    def list_of(self, items: list[Value]) -> Value:
        return self.current.add(Kind.LIST_CONSTRUCT, items, [list_of(INT)], self.span).output

    def emit(self, kind: str, inputs: list[Value], like: Value, overload: str = "") -> Value:
        value = self.current.add(kind, inputs, [like.type], self.span, overload).output
        value.name = like.name
        return value


def _defined_in(block: Block) -> list[Value]:
    return [*block.parameters, *(value for node in block.body for value in node.outputs)]


def _constant_items(value: Value) -> list[int] | None:
    node = value.node
    if node and node.kind == Kind.LIST_CONSTRUCT and all(item.is_constant for item in node.inputs):
        return [item.constant for item in node.inputs]
    return None


def _named(value: Value) -> str:
    return f"'{value.name}'" if value.name else "a tensor"
