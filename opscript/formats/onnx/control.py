"""If, Loop and Scan, as structured control flow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from opscript.errors import FormatError
from opscript.formats.onnx.protos import AttributeProto, GraphProto, NodeProto, ValueInfoProto, attribute_value
from opscript.formats.onnx.scope import Inputs, Scope
from opscript.formats.onnx.tensors import declared_type
from opscript.ir import Block, Exit, Kind, Value
from opscript.types import INT, NONE, TENSOR, TensorType, Type, dtypes, erase_shapes, is_subtype, join, list_of

_ENDLESS = 2**63 - 1
_SCAN_OPTIONS = ("scan_input_axes", "scan_input_directions", "scan_output_axes", "scan_output_directions")


def graph_attributes(node: NodeProto, *required: str, **kinds: int) -> dict[str, Any]:
    """The attributes of a structural node, which may have only those of `kinds`."""
    for attribute in node.attribute:
        if kinds.get(attribute.name) != attribute.type or attribute.ref_attr_name:
            raise FormatError(f"the attribute {attribute.name!r} of {node.op_type} is not supported")
    found = {attribute.name: attribute_value(attribute) for attribute in node.attribute}
    for name in required:
        if name not in found:
            raise FormatError(f"{node.op_type} lacks its attribute {name!r}")
    return found


def tensors(node: NodeProto, inputs: Inputs) -> list[Value]:
    found = [value for value in inputs if value and is_subtype(value.type, TENSOR)]
    _expect(bool(found) and len(found) == len(inputs), f"the inputs of {node.op_type} must be tensors")
    return found


def branch(scope: Scope, node: NodeProto, inputs: Inputs) -> Inputs:
    names = ("then_branch", "else_branch")
    graphs = graph_attributes(node, *names, **dict.fromkeys(names, AttributeProto.GRAPH))
    condition = scope.call("aten::Bool", *tensors(node, inputs))
    blocks = Block(), Block()
    for name, block in zip(names, blocks):
        block.close(Exit.YIELD, _run(scope.nested(block), graphs[name], []))
        _expect(len(block.results) == len(node.output), f"the {name} of If must have {len(node.output)} outputs")
    types = [erase_shapes(join(one.type, other.type)) for one, other in zip(blocks[0].results, blocks[1].results)]
    outputs = scope.add(Kind.IF, condition, types, *blocks)
    scope.shared.types.record_alike(blocks[0].results, outputs)
    return outputs


def loop(scope: Scope, node: NodeProto, inputs: Inputs) -> Inputs:
    graph = graph_attributes(node, "body", body=AttributeProto.GRAPH)["body"]
    given = [None if value and value.type is NONE else value for value in inputs]  # a function's caller left it out
    limit, condition, *rest = [*given, None, None][: max(2, len(inputs))]
    state = [value for value in rest if value]
    _expect(len(state) == len(rest), "Loop needs a first value for everything that it carries")
    count = scope.call("aten::Int", limit)[0] if limit else scope.constant(_ENDLESS)
    always = scope.weight(np.array(True))
    repetition = _Repetition(scope, graph, [condition or always, *state], graph.input[1:])
    body, (proceed, *_) = repetition.body, repetition.carried
    step = body.call("aten::full", body.constant([], list_of(INT)), repetition.step, dtype=dtypes.INT64)
    results = _run(body, graph, [*step, *repetition.carried])
    # With no `cond` input the standard's table ignores the body's, but onnxruntime heeds it and exporters rely on that.
    if condition or not (results[0] is proceed or _is_true(results[0])):
        test, stop = scope.nested(Block()), Block(exit=Exit.BREAK, results=repetition.carried)
        test.add(Kind.IF, test.call("aten::Bool", proceed), [], Block(), stop)
        body.block.body[:0] = test.block.body
    final = repetition.finish(count, results)
    return [*final[1:], *(repetition.stacked(position) for position in range(len(repetition.collected)))]


def _is_true(value: Value) -> bool:
    return value.is_constant and np.array_equal(value.constant, True)


def scan(scope: Scope, node: NodeProto, inputs: Inputs) -> Inputs:
    _expect(scope.opsets[""] >= 9, "Scan is supported from opset 9")
    kinds = {"body": AttributeProto.GRAPH, "num_scan_inputs": AttributeProto.INT}
    given = graph_attributes(node, *kinds, **kinds, **dict.fromkeys(_SCAN_OPTIONS, AttributeProto.INTS))
    graph, values, scanned = given["body"], tensors(node, inputs), given["num_scan_inputs"]
    _expect(0 < scanned <= len(values), f"Scan cannot take {scanned} sequences from {len(values)} inputs")
    state, sequences = values[:-scanned], values[-scanned:]

    def layouts(side: str, count: int) -> list[tuple[int, bool]]:
        axes, directions = (given.get(f"scan_{side}_{option}", [0] * count) for option in ("axes", "directions"))
        _expect(len(axes) == len(directions) == count, f"Scan needs an axis and a direction for each {side}")
        return [(axis, bool(direction)) for axis, direction in zip(axes, directions)]

    for position, (axis, backwards) in enumerate(layouts("input", scanned)):
        (moved,) = scope.call("aten::movedim", sequences[position], axis, 0)
        sequences[position] = scope.call("aten::flip", moved, [0])[0] if backwards else moved
    (count,) = scope.call("onnx::scan_length", *scope.add(Kind.LIST_CONSTRUCT, sequences, [list_of(TENSOR)]))
    repetition = _Repetition(scope, graph, state, graph.input)
    rows = [repetition.body.call("aten::select", sequence, 0, repetition.step)[0] for sequence in sequences]
    scope.shared.types.record_alike(values[-scanned:], rows)
    outputs = repetition.finish(count, _run(repetition.body, graph, [*repetition.carried, *rows]))
    for position, (axis, backwards) in enumerate(layouts("output", len(repetition.collected))):
        stacked = repetition.stacked(position)
        stacked = scope.call("aten::flip", stacked, [0])[0] if backwards else stacked
        outputs += scope.call("aten::movedim", stacked, 0, axis) if axis else [stacked]
    scope.shared.types.record_alike(repetition.results, outputs)
    return outputs


class _Repetition:
    """A counted loop whose body first gives the next state, then tensors to be stacked over all steps."""

    def __init__(self, scope: Scope, graph: GraphProto, state: list[Value], ports: Sequence[ValueInfoProto]) -> None:
        _expect(min(len(ports), len(graph.output)) >= len(state), "a loop's body must take and give its whole state")
        self.scope, self.state, self.step = scope, state, Value(INT, "step")
        self.carried = [Value(_carried_type(value, port)) for value, port in zip(state, ports)]
        self.body = scope.nested(Block([self.step, *self.carried]))
        self.ports = graph.output[len(state) :]
        self.collected = [scope.add(Kind.LIST_CONSTRUCT, [], [list_of(TENSOR)])[0] for _ in self.ports]
        self.results: list[Value] = []
        scope.shared.types.record_alike(state, self.carried)

    def finish(self, count: Value, results: list[Value]) -> list[Value]:
        self.results = results
        for carried, result in zip(self.carried, results):
            _expect(is_subtype(result.type, carried.type), f"a loop carries {carried.type}, but gets {result.type}")
        for collected, result in zip(self.collected, results[len(self.state) :]):
            self.body.call("list::append", collected, result)
        self.body.block.close(Exit.CONTINUE, results[: len(self.state)])
        steps, types = self.scope.call("py::range", count), [value.type for value in self.carried]
        outputs = self.scope.add(Kind.FOR, [*steps, *self.state], types, self.body.block)
        self.scope.shared.types.record_alike(self.state, outputs)
        return list(outputs)

    def stacked(self, position: int) -> Value:
        """With no steps there is nothing to stack, and only the declared type tells what the result is like."""
        row = declared_type(self.ports[position].type)
        row = row if isinstance(row, TensorType) else TENSOR
        shape = [size if isinstance(size, int) else 0 for size in row.shape or ()]
        dtype = dtypes.FLOAT32 if row.dtype is None else row.dtype
        sizes = self.scope.constant(shape, list_of(INT))
        (stacked,) = self.scope.call("onnx::scan_output", self.collected[position], shape=sizes, dtype=dtype)
        self.scope.shared.types.record_alike([self.results[len(self.state) + position]], [stacked])
        return stacked


def _carried_type(first: Value, port: ValueInfoProto) -> Type:
    return erase_shapes(join(first.type, declared_type(port.type)) if port.type.ByteSize() else first.type)


def _run(scope: Scope, graph: GraphProto, inputs: list[Value]) -> list[Value]:
    weights = {tensor.name for tensor in graph.initializer}
    names = [port.name for port in graph.input if port.name not in weights]
    _expect(len(names) == len(inputs), f"the subgraph {graph.name!r} must have {len(inputs)} inputs")
    return scope.run(graph, dict(zip(names, inputs)))


def _expect(condition: bool, message: str) -> None:
    if not condition:
        raise FormatError(message)
