"""Constants and classes in IR text: which of them have a literal, and how it is written and read."""

from __future__ import annotations

import builtins
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from attrs import evolve, frozen

from opscript.errors import VerifyError
from opscript.ir.graph import Value
from opscript.types import Array, ClassType, GenericType, TupleType, Type, UnionType, dtypes, join
from opscript.types.dtypes import DType

MAX_INLINE_ITEMS = 256
MAX_DEPTH = 50

WORDS = {"None": None, "True": True, "False": False, "inf": float("inf"), "nan": float("nan")}

# The only classes that text can name. Any other comes from the table of objects.
_CLASSES: dict[str, type] = {
    f"{cls.__module__}.{cls.__qualname__}": cls
    for cls in (
        *(bool, int, float, complex, str, list, tuple, dict, set, frozenset, range, slice, object),
        *(type(None), np.ndarray, np.dtype),
        *(each for each in vars(builtins).values() if isinstance(each, type) and issubclass(each, BaseException)),
    )
}


@frozen
class Missing:
    """Stands for an object that the text only describes. A graph that holds one can be read but not run."""

    description: str


def refuse_missing(constant: Value) -> None:
    pending = [constant.constant]
    while pending:
        if isinstance(value := pending.pop(), Missing):
            message = f"this graph cannot run, because its text only describes the {value.description}"
            advice = "keep the graph itself, or use opscript.save and opscript.load"
            raise VerifyError(message, constant.node.span if constant.node else None, advice)
        pending += value if type(value) is tuple else ()


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())


def describe(value: object) -> str:
    if isinstance(value, Missing):
        return value.description
    if isinstance(value, np.ndarray):
        return f"{value.dtype} array of shape {list(value.shape)}"
    name = getattr(value, "__qualname__", None) if callable(value) else None
    return name if isinstance(name, str) else f"{type(value).__qualname__} instance"


def write_literal(value: Any, refer: Callable[[object], str], shared: bool, depth: int = 0) -> str:
    """`refer` spells what has no literal. With `shared`, that includes all that can be written to."""

    def items(values: Iterable[object]) -> str:
        return ", ".join(write_literal(item, refer, shared, depth + 1) for item in values)

    cls = type(value)
    if cls is int:
        return str(value) if value.bit_length() < 2000 else hex(value)  # Python limits decimal digits
    if value is None or cls in (bool, float):
        return repr(value)
    if value is ...:
        return "..."
    if cls is str:
        return quote(value)
    if cls is complex:
        return f"complex({value.real!r}, {value.imag!r})"
    if isinstance(value, np.dtype) and value.name in dtypes.SPELLINGS and value.isnative:
        return f"dtype({quote(value.name)})"
    if isinstance(value, type) and _CLASSES.get(name := f"{value.__module__}.{value.__qualname__}") is value:
        return f"class({quote(name)})"
    if depth < MAX_DEPTH - 3:
        if cls in (slice, range):
            return f"{cls.__name__}({items((value.start, value.stop, value.step))})"
        if cls is tuple:
            return f"({items(value)})"
        if not shared and cls in (list, dict) and depth < 3 and len(value) <= MAX_INLINE_ITEMS:
            if cls is list:
                return f"[{items(value)}]"
            return f"{{{', '.join(f'{items([key])}: {items([item])}' for key, item in value.items())}}}"
        if not shared and cls is np.ndarray and value.size <= MAX_INLINE_ITEMS and value.dtype.name in dtypes.SPELLINGS:
            return f"array({quote(value.dtype.name)}, [{items(value.shape)}], [{items(_shortest(value))}])"
    return refer(value)


def _shortest(array: Array) -> list[Any]:
    """The items, each with no more digits than its dtype needs."""
    items: list[Any] = array.ravel().tolist()
    if array.dtype.name in ("float16", "float32"):
        short = [float(str(item)) for item in array.ravel()]
        return short if np.array(short, array.dtype).tobytes() == array.tobytes() else items
    return items


def _dtype(name: str) -> DType:
    if name not in dtypes.SPELLINGS:
        raise ValueError(f"there is no dtype {name!r}")
    return dtypes.named(name)


def _class(name: str) -> type:
    if name not in _CLASSES:
        raise ValueError(f"{name!r} is not a class that text can name")
    return _CLASSES[name]


def _array(dtype: str, shape: list[int], items: list[object]) -> Array:
    if not all(isinstance(item, int | float | complex) for item in items):
        raise ValueError("its items must be numbers")
    with np.errstate(all="ignore"):
        return np.array(items, _dtype(dtype)).reshape(shape)


CONSTRUCTORS: dict[str, Callable[..., object]] = {
    "array": _array,
    "class": _class,
    "complex": complex,
    "dtype": _dtype,
    "range": range,
    "slice": slice,
}


def classes_in(type_: Type) -> Iterator[type | None]:
    """What a type's text leaves out: the class of each tuple and class type in it, in the order written."""
    if isinstance(type_, TupleType | ClassType):
        yield None if isinstance(type_, ClassType) and _CLASSES.get(type_.name) is type_.cls else type_.cls
    for child in type_.children:
        yield from classes_in(child)


def with_classes(type_: Type, classes: Sequence[type | None]) -> Type:
    """The inverse of `classes_in`."""
    remaining = itertools.chain(classes, itertools.repeat(None))

    def restore(part: Type) -> Type:
        match part:
            case ClassType(name):
                return ClassType(name, next(remaining) or _CLASSES.get(name))
            case TupleType():
                return evolve(part, cls=next(remaining)).map(restore)
            case UnionType():
                return join(*map(restore, part.children))
        return part.map(restore) if isinstance(part, GenericType) else part

    return restore(type_)
