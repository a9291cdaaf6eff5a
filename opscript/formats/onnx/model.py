"""A whole model: its header, and the inputs and outputs that its caller sees."""

from __future__ import annotations

import inspect
import keyword
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

from google.protobuf.message import DecodeError

from opscript.errors import FormatError
from opscript.formats.onnx.nodes import translate
from opscript.formats.onnx.protos import ModelProto
from opscript.formats.onnx.scope import Scope, Shared, imported_opsets
from opscript.formats.onnx.tensors import Weights, declared_type
from opscript.formats.onnx.wire import FileBytes, without_weights
from opscript.ir import Exit, Graph, Kind, Value
from opscript.types import NONE, TupleType, is_subtype, optional

# Until this IR version every weight had to be listed as an input. Since then, that makes it an input's default.
_FIRST_WITH_DEFAULTS = 4


def read_model(stream: IO[bytes], find: Callable[[str], Path]) -> tuple[Graph, inspect.Signature]:
    model = _parse(data := FileBytes(stream))
    weights = {tensor.name for tensor in model.graph.initializer}
    ports = [port for port in model.graph.input if port.name not in weights]
    inputs = [Value(declared_type(port.type), str(port.name)) for port in ports]
    if model.ir_version >= _FIRST_WITH_DEFAULTS:
        replaceable = [port for port in model.graph.input if port.name in weights]
        inputs += [Value(optional(declared_type(port.type)), str(port.name)) for port in replaceable]
        ports += replaceable
    graph = Graph(inputs, name="forward")

    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    scope = Scope(Shared(Weights(data, find), functions, translate), graph, imported_opsets(model.opset_import))
    results = scope.run(model.graph, dict(zip((port.name for port in ports), graph.inputs)))
    if len(results) > 1:
        fields = tuple(port.name for port in model.graph.output)
        named = all(map(_is_field_name, fields)) and len(set(fields)) == len(fields)
        packed = TupleType(tuple(result.type for result in results), fields if named else None)
        results = graph.add(Kind.TUPLE_CONSTRUCT, results, [packed]).outputs
    graph.body[:0] = scope.shared.prologue.body
    graph.close(Exit.RETURN, results)
    return graph, _signature(_parameter_names(port.name for port in ports), inputs)


def _signature(names: list[str], inputs: list[Value]) -> inspect.Signature:
    """Python wants a default for all that follows an optional input. Where None does not fit, the call is refused."""
    kind, parameters = inspect.Parameter.POSITIONAL_OR_KEYWORD, []
    has_default = False
    for name, value in zip(names, inputs):
        has_default = has_default or is_subtype(NONE, value.type)
        parameters.append(inspect.Parameter(name, kind, default=None if has_default else inspect.Parameter.empty))
    return inspect.Signature(parameters)


def _parse(data: FileBytes) -> ModelProto:
    try:
        model: ModelProto = ModelProto.FromString(without_weights(data))
    except DecodeError as error:
        raise FormatError(f"the ONNX model is damaged: {error}", help="download or export it again") from None
    if not model.graph.output or not model.opset_import:
        missing = "opset" if model.graph.output else "outputs"
        raise FormatError(f"the ONNX model has no {missing}: it may be truncated", help="download or export it again")
    return model


def _parameter_names(names: Iterable[str]) -> list[str]:
    """Names that Python can spell: `input.1` is `input_1`."""
    given = list(map(str, names))  # protobuf gives bytes where a name is not UTF-8
    reserved, taken = set(given), dict[str, None]()
    for position, original in enumerate(given):
        # Python would read some identifiers that are not ASCII as others.
        name = re.sub(r"\W|^(?=\d)|^$", "_", original, flags=re.ASCII) + "_" * keyword.iskeyword(original)
        name += "_" * (name == "__debug__")
        while name in taken or (name != original and name in reserved):
            name += f"_{position}"
        taken[name] = None
    return list(taken)


def _is_field_name(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name) and name[0] != "_"
