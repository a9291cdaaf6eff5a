"""The state of a translation: the names that a node can see, and the block that it is added to."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from attrs import Factory, define, evolve

from opscript.errors import FormatError, Span
from opscript.formats.onnx.ordering import when_ready
from opscript.formats.onnx.protos import AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto
from opscript.formats.onnx.signatures import TypeLog
from opscript.formats.onnx.tensors import Weights
from opscript.ir import Block, Builder, Exit, Kind, Value
from opscript.ops.core.registry import get_overloads
from opscript.schema import Argument
from opscript.types import NONE, Array, Type, erase_shapes, join, type_of, without
from opscript.types.values import tensor_type_of

NEWEST_OPSET = 29
MAX_NESTING = 64  # subgraphs and functions together
MAX_EXPANDED_NODES = 200_000
_FEW_ITEMS = 8

Inputs = Sequence[Value | None]  # None is an optional input that was left out


def imported_opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    opsets = {"" if each.domain == "ai.onnx" else each.domain: each.version for each in imports}
    if not all(0 <= version < 2**31 for version in opsets.values()) or opsets.get("", 0) > NEWEST_OPSET:
        raise FormatError(f"the opsets {opsets} are not supported: the newest standard one is {NEWEST_OPSET}")
    return opsets


@define
class Shared:
    """What all the scopes of one model have in common."""

    weights: Weights
    functions: Mapping[tuple[str, str, str], FunctionProto]
    translate: Callable[[Scope, NodeProto, Inputs], Inputs]
    prologue: Block = Factory(Block)  # holds each attribute's value once
    constants: dict[Hashable, Value] = Factory(dict)
    types: TypeLog = Factory(TypeLog)
    numbered: int = 0
    expanded: int = 0


@define
class Scope:
    shared: Shared
    block: Block
    opsets: Mapping[str, int]
    values: ChainMap[str, Value] = Factory(ChainMap)
    arguments: Mapping[str, AttributeProto] | None = None  # inside a function, the attributes of its call
    span: Span | None = None
    depth: int = 0

    def nested(self, block: Block, **changes: Any) -> Scope:
        if self.depth >= MAX_NESTING:
            raise FormatError(f"subgraphs and functions nest past the limit of {MAX_NESTING} levels")
        return evolve(evolve(self, block=block, values=self.values.new_child(), depth=self.depth + 1), **changes)

    def run(self, graph: GraphProto, inputs: Mapping[str, Value]) -> list[Value]:
        """Translate a graph into this scope's block, and return its outputs."""
        if graph.sparse_initializer:
            raise FormatError("sparse initializers are not supported", help="export the model with dense weights")
        defaults = {tensor.name for tensor in graph.initializer}
        for tensor in graph.initializer:
            self._define(tensor.name, self.weight(self.shared.weights.read(tensor)))
        for name, value in inputs.items():
            self.values[name] = self._given_or(value, self.values[name]) if name in defaults else value
        self.run_nodes(graph.node)
        return [self.find(port.name) for port in graph.output]

    def _given_or(self, given: Value, default: Value) -> Value:
        """An input that has an initializer. Code compiled for calls that leave it out sees a constant."""
        omitted, passed = Block(exit=Exit.YIELD, results=[default]), Block()
        passed.close(Exit.YIELD, passed.add(Kind.REFINE, [given], [without(given.type, NONE)]).outputs)
        is_omitted = self.call("py::is_", given, None)
        chosen = self.add(
            Kind.IF, is_omitted, [erase_shapes(join(default.type, passed.results[0].type))], omitted, passed
        )
        self.shared.types.record_alike([default], chosen)
        return chosen[0]

    def run_nodes(self, nodes: Iterable[NodeProto]) -> None:
        for node in when_ready(nodes, self.values):
            if self.arguments is None:
                self.shared.numbered += 1
                self.span = _span_of(node, self.shared.numbered)
            else:
                node = self._expand(node, self.arguments)
            try:
                outputs = self.shared.translate(self, node, [self.find(name) if name else None for name in node.input])
                for position, name in enumerate(node.output):
                    if name and (value := outputs[position] if position < len(outputs) else None):
                        self._define(name, value)
                    elif name:
                        raise FormatError(f"{node.op_type} has no output {position}")
            except FormatError as error:
                error.span = error.span or self.span
                raise

    def _expand(self, node: NodeProto, arguments: Mapping[str, AttributeProto]) -> NodeProto:
        """A node of a function's body, with the attributes that it takes from the call filled in."""
        self.shared.expanded += 1
        if self.shared.expanded > MAX_EXPANDED_NODES:
            raise FormatError(f"functions expand past the limit of {MAX_EXPANDED_NODES} nodes")
        if not any(attribute.ref_attr_name for attribute in node.attribute):
            return node
        filled = NodeProto()
        filled.CopyFrom(node)
        del filled.attribute[:]
        for attribute in node.attribute:
            if source := arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
                filled.attribute.append(source)
                filled.attribute[-1].name = str(attribute.name)
        return filled

    def find(self, name: str) -> Value:
        if name not in self.values:
            raise FormatError(f"the value {name!r} is used before anything defines it")
        return self.values[name]

    def _define(self, name: str, value: Value) -> None:
        value.name = value.name or str(name)
        self.values[name] = value

    def weight(self, array: Array) -> Value:
        """Exporters write the same few small tensors thousands of times, and each is kept once."""
        array.flags.writeable = False
        if array.size > _FEW_ITEMS or array.dtype.kind not in "bif":
            return _frozen(self.block, array)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self.shared.constants:
            self.shared.constants[key] = _frozen(self.shared.prologue, array)
        return self.shared.constants[key]

    def constant(self, value: object, type_: Type | None = None) -> Value:
        key = (repr(value), type_)
        if key not in self.shared.constants:
            marks: dict[str, Any] = {"frozen": True} if isinstance(value, list) else {}
            node = self.shared.prologue.add(Kind.CONSTANT, (), [type_ or type_of(value)], value=value, **marks)
            self.shared.constants[key] = node.output
        return self.shared.constants[key]

    def add(self, kind: str, inputs: Sequence[Value], types: Sequence[Type], *blocks: Block) -> list[Value]:
        return self.block.add(kind, inputs, types, self.span, blocks=blocks).outputs

    def call(self, name: str, *given: object, **keywords: object) -> list[Value]:
        """Add a call of an operator, on values of the graph or on Python's."""
        values = [each if isinstance(each, Value) else self.constant(each) for each in (*given, *keywords.values())]
        types = [value.type for value in values]
        try:
            _, plan = get_overloads(name).match(types[: len(given)], list(zip(keywords, types[len(given) :])))
        except TypeError as mismatch:
            raise FormatError(str(mismatch).partition("\n")[0]) from None
        return _Calls(self).follow(plan, values)


class _Calls(Builder):
    """Takes defaults from the model's shared constants."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope.block, scope.span)
        self.scope = scope

    def default(self, argument: Argument) -> Value:
        return self.scope.constant(argument.default_value)


def _frozen(block: Block, array: Array) -> Value:
    return block.add(Kind.CONSTANT, (), [tensor_type_of(array)], value=array, frozen=True).output


def _span_of(node: NodeProto, number: int) -> Span:
    """A model has no source, so a node's number serves as its line, and its usual text form as the line's text."""
    text = f"{', '.join(map(str, node.output))} = {node.op_type}({', '.join(map(str, node.input))})"
    text = ascii(text)[1:-1]
    return Span("<onnx>", number, 0, len(text), text)
