"""The schema that a Python function's annotations stand for."""

from __future__ import annotations

import collections.abc
import inspect
import json
import typing
from collections.abc import Callable, Iterable
from types import NoneType, UnionType
from typing import Any

import numpy as np

from opscript import types
from opscript.errors import SchemaError, did_you_mean
from opscript.ops.eager.tensor import Tensor, device
from opscript.types import TupleType, Type
from opscript.types.values import TYPE_OF_CLASS

_TYPES: dict[Any, Type] = {
    **TYPE_OF_CLASS,
    Tensor: types.TENSOR,
    np.dtype: types.DTYPE,
    device: types.DEVICE,
    np.random.Generator: types.GENERATOR,
    Any: types.ANY,
    None: types.NONE,
}
_SEQUENCES = (list, collections.abc.Sequence)


def infer_schema(function: Callable[..., object], *, mutates_args: Iterable[str] = (), op_name: str = "") -> str:
    """`op_name(arguments) -> returns`. A parameter with no annotation has its default's type, or is a Tensor."""
    title = getattr(function, "__name__", repr(function))
    try:
        signature = inspect.signature(function, eval_str=True)
        written = _written(signature, mutates_args)
        arguments = [_argument(parameter, written) for parameter in signature.parameters.values()]
        returns = _returns(signature.return_annotation)
    except (NameError, TypeError) as error:
        hint = 'write it out, as in @op("ns::name(Tensor x) -> Tensor")'
        raise SchemaError(f"cannot infer a schema for {title}: {error}", help=hint) from None
    positional = sum(parameter.kind is not parameter.KEYWORD_ONLY for parameter in signature.parameters.values())
    if positional < len(arguments):
        arguments.insert(positional, "*")
    return f"{op_name}({', '.join(arguments)}) -> {returns}"


def _written(signature: inspect.Signature, names: Iterable[str]) -> list[str]:
    written = [names] if isinstance(names, str) else list(names)
    for name in written:
        if name not in signature.parameters:
            raise TypeError(f"it has no parameter '{name}'; {did_you_mean(name, signature.parameters) or 'check it'}")
    return written


def _argument(parameter: inspect.Parameter, written: list[str]) -> str:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise TypeError(f"a schema has no place for {parameter}")
    has_default = parameter.default is not parameter.empty
    if parameter.annotation is not parameter.empty:
        type_ = _type(parameter.annotation)
    else:
        type_ = types.type_of(parameter.default) if has_default and parameter.default is not None else types.TENSOR
    spelling = str(types.optional(type_) if parameter.default is None else type_)
    if parameter.name in written:
        note = f"(a{written.index(parameter.name)}!)"
        spelling = spelling.replace("Tensor", f"Tensor{note}") if "Tensor" in spelling else spelling + note
    return f"{spelling} {parameter.name}" + (f"={_literal(parameter.default)}" if has_default else "")


def _returns(annotation: object) -> str:
    if annotation is inspect.Signature.empty:
        raise TypeError("it has no return annotation")
    type_ = _type(annotation)
    if isinstance(type_, TupleType) and len(type_.items) > 1:
        return str(type_)
    return "()" if type_ is types.NONE else f"({type_})"  # the parentheses keep a one-element tuple one


def _type(annotation: object) -> Type:
    origin, parameters = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is typing.Annotated:
        return _type(parameters[0])
    if origin in (typing.Union, UnionType):
        return types.join(*map(_type, parameters))
    if origin in _SEQUENCES and parameters:
        return types.list_of(_type(parameters[0]))
    if origin in (dict, collections.abc.Mapping) and parameters:
        return types.dict_of(*map(_type, parameters))
    if origin is tuple and annotation is not tuple:
        return types.tuple_of(_type(parameters[0])) if ... in parameters else TupleType(tuple(map(_type, parameters)))
    if hasattr(origin, "_fields"):
        hints = typing.get_type_hints(origin)
        return TupleType(tuple(_type(hints.get(name, Tensor)) for name in origin._fields), origin._fields)
    if hasattr(origin, "__value__"):  # an alias made by `type`, such as NumPy's NDArray
        return _type(origin.__value__)
    if isinstance(origin, type) and hasattr(origin, "__dlpack__"):
        return types.TENSOR
    if origin in _TYPES:
        return _TYPES[origin]
    raise TypeError(f"a schema has no type for {inspect.formatannotation(annotation)}")


def _literal(value: object) -> str:
    match value:
        case str():
            return json.dumps(value, ensure_ascii=False)
        case list() | tuple():
            return f"[{', '.join(map(_literal, value))}]"
        case np.dtype():
            return value.name
        case int() | float() | complex() | NoneType():
            return repr(value)
    raise TypeError(f"a schema has no way to write the default {value!r}")
