"""Run-time values: the type that one has, and the classes of named results."""

from __future__ import annotations

import collections
import functools
import keyword
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from opscript.types import kinds
from opscript.types.kinds import ClassType, GenericType, TensorType, TupleType, Type
from opscript.types.lattice import join

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

MEMORY_FORMATS = ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d")

TYPE_OF_CLASS: dict[type, Type] = {
    np.ndarray: kinds.TENSOR,
    bool: kinds.BOOL,
    int: kinds.INT,
    float: kinds.FLOAT,
    complex: kinds.COMPLEX,
    str: kinds.STR,
    type(None): kinds.NONE,
    range: kinds.RANGE,
    slice: kinds.SLICE,
    type(...): kinds.ELLIPSIS,
}


class Typed:
    """Base of the objects that stand for a value, such as a staged tensor, and so state their own type."""

    __slots__ = ()

    @property
    def static_type(self) -> Type:
        raise NotImplementedError


class NamedResult:
    """Base of the named tuples that opscript makes itself."""

    __slots__ = ()


def type_of(value: object) -> Type:
    """The type of a value, with tensors as plain `Tensor`. An empty container holds `Never`."""
    if (known := TYPE_OF_CLASS.get(type(value))) is not None:
        return known
    match value:
        case Typed():
            return value.static_type
        case tuple():
            fields = getattr(value, "_fields", None)
            cls = None if fields is None or isinstance(value, NamedResult) else type(value)
            return TupleType(tuple(map(type_of, value)), fields, cls)
        case list():
            return kinds.list_of(_type_of_items(value))
        case dict():
            return kinds.dict_of(_type_of_items(value), _type_of_items(value.values()))
        case set() | frozenset():
            return GenericType("Set", (_type_of_items(value),))
        case np.dtype():
            return kinds.DTYPE
        case np.random.Generator():
            return kinds.GENERATOR
        case _:
            return class_type(type(value))


def _type_of_items(items: Iterable[object]) -> Type:
    return join(*set(map(type_of, items)))


def class_type(cls: type) -> ClassType:
    return ClassType(f"{cls.__module__}.{cls.__qualname__}", cls)


def tensor_type_of(array: Array) -> TensorType:
    return TensorType(array.dtype, array.shape)


def python_name(name: str) -> str:
    """A schema's name as Python can spell it: `from` is `from_`."""
    return f"{name}_" if keyword.iskeyword(name) else name


@functools.cache
def named_tuple_class(fields: tuple[str, ...]) -> Any:
    """The one class for results with these fields. Its instances pickle by their field names."""
    base: Any = collections.namedtuple("Result", map(python_name, fields), rename=True)  # type: ignore[misc]
    members = {"__slots__": (), "__reduce__": lambda self: (_rebuild, (fields, tuple(self)))}
    return type("Result", (base, NamedResult), members)


def _rebuild(fields: tuple[str, ...], items: tuple[object, ...]) -> object:
    return named_tuple_class(fields)(*items)


def tuple_class(type_: TupleType) -> Any:
    """The class of a tuple type's values: `tuple.__new__(tuple_class(type_), items)` makes one."""
    return type_.cls or (tuple if type_.fields is None else named_tuple_class(type_.fields))
