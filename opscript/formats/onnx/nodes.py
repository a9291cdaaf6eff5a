"""What one node becomes: a constant, control flow, an operator of ours, or the body of a function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from opscript.errors import FormatError, did_you_mean
from opscript.formats.onnx import control
from opscript.formats.onnx.functions import expand, standard_function
from opscript.formats.onnx.protos import AttributeProto, NodeProto, attribute_value
from opscript.formats.onnx.scope import Inputs, Scope
from opscript.formats.onnx.tensors import declared_type, dtype_of
from opscript.ir import Kind, Value
from opscript.ops.builtin.onnx.forms import check_choice, find_dequantized_form, find_form
from opscript.ops.core.operator import Operator
from opscript.types import BOOL, DTYPE, FLOAT, INT, NONE, STR, TENSOR, Type, list_of, optional, without

_STORED_AS: dict[Type, int] = {
    INT: AttributeProto.INT,
    BOOL: AttributeProto.INT,
    DTYPE: AttributeProto.INT,
    FLOAT: AttributeProto.FLOAT,
    STR: AttributeProto.STRING,
    TENSOR: AttributeProto.TENSOR,
    list_of(INT): AttributeProto.INTS,
    list_of(FLOAT): AttributeProto.FLOATS,
    list_of(STR): AttributeProto.STRINGS,
}
# The attributes of a Constant node: their type, and the dtype of the tensor.
_CONSTANT_FORMS = {
    "value": (TENSOR, None),
    "value_int": (INT, np.int64),
    "value_ints": (list_of(INT), np.int64),
    "value_float": (FLOAT, np.float32),
    "value_floats": (list_of(FLOAT), np.float32),
}


def translate(scope: Scope, node: NodeProto, inputs: Inputs) -> Inputs:
    name, domain = str(node.op_type), "" if node.domain == "ai.onnx" else str(node.domain)
    if function := scope.shared.functions.get((node.domain, name, node.overload)):
        return expand(scope, function, node, inputs)
    if domain not in scope.opsets:
        raise FormatError(f"{name} is from the domain {domain!r}, which the model does not import")
    opset = scope.opsets[domain]
    if not domain and name in _STRUCTURAL:
        return _STRUCTURAL[name](scope, node, inputs)
    wanted = max((position + 1 for position, output in enumerate(node.output) if output), default=0)
    if operator := find_form(domain, name, opset, wanted):
        outputs = _call(scope, *_on_integers(operator, inputs), node)
        scope.shared.types.record(node, opset, inputs, outputs)
        return outputs
    if function := standard_function(scope, node, domain, inputs):
        return expand(scope, function, node, inputs)
    raise FormatError(f"the operator {domain + '.' * bool(domain) + name!r} of opset {opset} is not supported")


def _on_integers(operator: Operator, inputs: Inputs) -> tuple[Operator, Inputs]:
    """A product of two dequantised tensors can multiply their integers."""
    makers = [each.node for each in inputs[:2] if each and each.node and each.node.kind == "onnx::DequantizeLinear"]
    if len(makers) == 2 and (form := find_dequantized_form(operator)):
        return form, [*makers[0].inputs, *makers[1].inputs, *inputs[2:]]
    return operator, inputs


def _call(scope: Scope, operator: Operator, inputs: Inputs, node: NodeProto) -> list[Value]:
    """A node's inputs are the schema's positional arguments, and its attributes the keyword-only ones."""
    arguments = operator.schema.arguments
    declared = {argument.name: without(argument.type, NONE) for argument in arguments if argument.kwarg_only}
    keywords = _attributes_of(scope, node, declared)
    try:
        for attribute, value in keywords.items():
            check_choice(operator.name.removeprefix("onnx::"), attribute, value)
    except NotImplementedError as error:
        raise FormatError(str(error)) from None
    if arguments and arguments[0].name == "inputs":
        inputs = scope.add(Kind.LIST_CONSTRUCT, control.tensors(node, inputs), [list_of(TENSOR)])
    if node.op_type == "Split":
        keywords.setdefault("num_outputs", len(node.output))
    outputs = scope.call(
        operator.full_name if operator.overload_name else f"{operator.name}.default", *inputs, **keywords
    )
    if node.op_type == "Split":
        return scope.add(Kind.LIST_UNPACK, outputs, [TENSOR] * len(node.output))
    return outputs


def _attributes_of(scope: Scope, node: NodeProto, declared: dict[str, Type]) -> dict[str, Any]:
    found = {}
    for attribute in node.attribute:
        name = str(attribute.name)
        if name not in declared:
            message = f"the attribute {name!r} of {node.op_type} is not supported"
            raise FormatError(message, help=did_you_mean(name, declared))
        found[name] = _attribute_value(scope, attribute, declared[name])
    return found


def _attribute_value(scope: Scope, attribute: AttributeProto, type_: Type) -> object:
    if attribute.type != _STORED_AS[type_] or attribute.ref_attr_name:
        raise FormatError(f"the attribute {attribute.name!r} must be of type {type_}")
    value = attribute_value(attribute)
    if type_ == TENSOR:
        return scope.weight(scope.shared.weights.read(value))
    if type_ is DTYPE:
        return dtype_of(value) if value else None
    if type_ is STR:
        return value.decode(errors="replace")
    if type_ == list_of(STR):
        return [each.decode(errors="replace") for each in value]
    if type_ is BOOL:
        return bool(value)
    return scope.constant(value, type_) if value == [] else value


def _constant(scope: Scope, node: NodeProto, inputs: Inputs) -> Inputs:
    given = _attributes_of(scope, node, {name: type_ for name, (type_, _) in _CONSTANT_FORMS.items()})
    if len(given) != 1:
        raise FormatError("a Constant needs exactly one value")
    ((name, value),) = given.items()
    if name == "value":
        return [value]
    return [scope.weight(np.array(value.constant if isinstance(value, Value) else value, _CONSTANT_FORMS[name][1]))]


def _identity(scope: Scope, node: NodeProto, inputs: Inputs) -> Inputs:
    _attributes_of(scope, node, {})
    return inputs[:1]


def _optional(scope: Scope, node: NodeProto, inputs: Inputs) -> Inputs:
    held = control.graph_attributes(node, type=AttributeProto.TYPE_PROTO).get("type")
    if inputs and inputs[0]:
        return inputs[:1]  # a value is a subtype of its optional
    return [scope.constant(None, optional(declared_type(held) if held else TENSOR))]


_STRUCTURAL: dict[str, Callable[[Scope, NodeProto, Inputs], Inputs]] = {
    "Constant": _constant,
    "Identity": _identity,
    "Optional": _optional,
    "If": control.branch,
    "Loop": control.loop,
    "Scan": control.scan,
}
