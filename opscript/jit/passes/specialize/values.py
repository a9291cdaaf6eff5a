"""What the partial evaluator knows about a value.

An immutable constant stands for itself, and so does a tuple or a slice whose parts may be staged.
Everything else is a `Staged`, or one of the kinds below.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from opscript.ir import Block, Value
from opscript.ops.core.staged import Staged, StagedNumber
from opscript.types import NEVER, GenericType, TupleType, Type, type_of

_IMMUTABLE = (bool, int, float, complex, str, type(None), type(...), range, np.dtype, Enum, type)


class Fixed(NamedTuple):
    """An input whose value is known."""

    value: Any


class Rows(NamedTuple):
    """A sequence that is never built: its items are computed where they are read."""

    length: Callable[[], Any]
    item: Callable[[Any], Any]


class Unset(Staged):
    """The placeholder that `prim::Uninitialized` makes. It merges with anything."""

    __slots__ = ()


class StagedRange(Staged):
    __slots__ = ("start", "step", "stop")
    start: Any
    stop: Any
    step: Any


class StagedList(Staged):
    """A list. While its `items` are known it exists only here, and `value` is None unless it is a constant."""

    __slots__ = ("escaped", "home", "is_argument", "item_type", "items")
    type: GenericType

    def __init__(self, value: Value | None, type_: Type, home: Block, items: list[Any] | Rows | None) -> None:
        super().__init__(value, type_)
        self.home, self.items = home, items
        self.item_type: Type = NEVER if items is not None else self.type.arguments[0]
        self.escaped = items is None  # code that we cannot see may change it
        self.is_argument = False


def is_constant(value: Any) -> bool:
    """Whether an operator may be run on it while compiling."""
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    if isinstance(value, slice):
        return is_constant((value.start, value.stop, value.step))
    return isinstance(value, _IMMUTABLE)


def is_number(value: Any) -> bool:
    return type(value) in (bool, int, float) or isinstance(value, StagedNumber)


def formula(value: Any) -> Any:
    """The `Size` of an int, or None."""
    return value if type(value) is int else value.size if isinstance(value, StagedNumber) else None


def known_type(value: Any) -> Type:
    """A value's type, with the dtypes and shapes that are known."""
    if isinstance(value, Staged):
        return value.type
    found = type_of(value)
    if isinstance(found, TupleType):
        return TupleType(tuple(map(known_type, value)), found.fields, found.cls)
    return found


def is_same(left: Any, right: Any) -> bool:
    if left is right:
        return True
    if isinstance(left, Staged) or isinstance(right, Staged):
        return formula(left) is not None and formula(left) == formula(right)
    if isinstance(left, tuple) or not is_constant(left):
        return False
    return type(left) is type(right) and repr(left) == repr(right)  # -0.0 is not 0.0
