"""ONNX's messages. Most models need no more of the package, which takes a third of a second to import."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from google.protobuf.internal import api_implementation

if TYPE_CHECKING:
    import onnx as messages

_GENERATED = "onnx_ml_pb2"


def _load_messages() -> ModuleType:
    """Their generated module needs only protobuf, whose usual runtime gives the package these very classes later."""
    package = None if "onnx" in sys.modules or api_implementation.Type() != "upb" else importlib.util.find_spec("onnx")
    path = package and package.origin and Path(package.origin).with_name(f"{_GENERATED}.py")
    spec = importlib.util.spec_from_file_location(_GENERATED, path) if path and path.is_file() else None
    if spec is None or spec.loader is None:
        return importlib.import_module("onnx")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


if not TYPE_CHECKING:
    messages = _load_messages()

AttributeProto = messages.AttributeProto
FunctionProto = messages.FunctionProto
GraphProto = messages.GraphProto
ModelProto = messages.ModelProto
NodeProto = messages.NodeProto
OperatorSetIdProto = messages.OperatorSetIdProto
TensorProto = messages.TensorProto
TensorShapeProto = messages.TensorShapeProto
TypeProto = messages.TypeProto
ValueInfoProto = messages.ValueInfoProto

_FIELDS = {
    **{AttributeProto.FLOAT: "f", AttributeProto.INT: "i", AttributeProto.STRING: "s", AttributeProto.TENSOR: "t"},
    **{AttributeProto.GRAPH: "g", AttributeProto.TYPE_PROTO: "tp"},
}
_LISTS = {AttributeProto.FLOATS: "floats", AttributeProto.INTS: "ints", AttributeProto.STRINGS: "strings"}


def attribute_value(attribute: AttributeProto) -> Any:
    """Of a type that the caller has checked."""
    if attribute.type in _LISTS:
        return list(getattr(attribute, _LISTS[attribute.type]))
    return getattr(attribute, _FIELDS[attribute.type])
