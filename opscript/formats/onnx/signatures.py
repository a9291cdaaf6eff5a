"""The types of a node's inputs as ONNX spells them, which the bodies of some standard functions depend on.

Few models call such a function, so nodes are only logged, and looked at once a body asks.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from opscript.formats.onnx.protos import NodeProto, TensorProto, TypeProto
from opscript.ir import Value
from opscript.types import GenericType, TensorType, Type


def refusals() -> tuple[type[Exception], ...]:
    """How the onnx package refuses a node."""
    from onnx import checker, defs, shape_inference

    own = defs.SchemaError, checker.ValidationError, shape_inference.InferenceError
    return *own, RuntimeError, TypeError, ValueError


class _Entry(NamedTuple):
    node: NodeProto
    opset: int
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]


def _spelled(type_: Type) -> TypeProto:
    from onnx import helper

    match type_:
        case GenericType("List", (item,)):
            return helper.make_sequence_type_proto(_spelled(item))
        case TensorType(dtype, shape):
            code = TensorProto.UNDEFINED if dtype is None else helper.np_dtype_to_tensor_dtype(dtype)
            known = None if shape is None else [size if isinstance(size, int) else None for size in shape]
            return helper.make_tensor_type_proto(code, known)
    return TypeProto()


class TypeLog:
    def __init__(self) -> None:
        self._pending: deque[_Entry] = deque()
        self._types: dict[Value, TypeProto] = {}

    def record(self, node: NodeProto, opset: int, inputs: Sequence[Value | None], outputs: Sequence[Value]) -> None:
        self._pending.append(_Entry(node, opset, inputs, outputs))

    def record_alike(self, sources: Sequence[Value], targets: Sequence[Value]) -> None:
        """Each target has the type of its source, though perhaps not its shape."""
        for source, target in zip(sources, targets):
            self.record(NodeProto(), 0, [source], [target])

    def types_of(self, values: Sequence[Value | None]) -> list[TypeProto]:
        while self._pending:
            self._infer(*self._pending.popleft())
        return [self._type_of(value) for value in values]

    def _type_of(self, value: Value | None) -> TypeProto:
        if value in self._types:
            return self._types[value]
        return _spelled(value.type) if value else TypeProto()

    def _infer(self, node: NodeProto, opset: int, inputs: Sequence[Value | None], outputs: Sequence[Value]) -> None:
        from onnx import defs, helper, shape_inference

        types = [self._type_of(value) for value in inputs]
        if not node.op_type:
            code = types[0].tensor_type.elem_type
            self._types[outputs[0]] = helper.make_tensor_type_proto(code, None) if code else types[0]
            return
        try:
            schema = defs.get_schema(node.op_type, opset)
            found = shape_inference.infer_node_outputs(schema, node, dict(zip(node.input, types)))
        except refusals():
            return  # a body that needs the type says so
        self._types.update((value, found[name]) for name, value in zip(node.output, outputs) if name in found)
