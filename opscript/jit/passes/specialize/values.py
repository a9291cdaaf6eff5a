"""What the partial evaluator knows about a value.

An immutable constant stands for itself, and so does a tuple or a slice whose parts may be staged.
Everything else is a `Staged`, or one of the kinds below.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import numpy as np

from opscript.ir import Block, Value
from opscript.ops.core.operator import Operator
from opscript.ops.core.staged import CURRENT, Int, Staged, StagedNumber, Undecided, greatest, proved
from opscript.types import (
    BOOL,
    COMPLEX,
    FLOAT,
    INT,
    NEVER,
    NONE,
    RANGE,
    GenericType,
    TensorType,
    TupleType,
    Type,
    join,
    members,
    type_of,
)
from opscript.types.sizes import Size

Known: TypeAlias = object

_TAGGED = (NONE, BOOL, INT, FLOAT, COMPLEX)
_IMMUTABLE = (bool, int, float, complex, str, type(None), type(...), range, np.dtype, Enum, type)


class Fixed(NamedTuple):
    """An input whose value is known."""

    value: object


class Rows(NamedTuple):
    """A sequence that is never built: its items are computed where they are read."""

    length: Callable[[], Int]
    item: Callable[[Int], Known]


class Unset(Staged):
    """The placeholder that `Kind.UNINITIALIZED` makes. It merges with anything."""

    __slots__ = ()


class Variant(Staged):
    """A value that is None, a number of some class, or a tensor of rank 0 and some dtype: its tag says which.

    `value` is the tag. Each alternative has a value of the graph to itself, which is valid only under its tag.
    """

    __slots__ = ("alternatives", "tag")

    def __init__(self, tag: StagedNumber, alternatives: dict[int, Known]) -> None:
        super().__init__(tag.value, join(*map(known_type, alternatives.values())))
        self.tag, self.alternatives = tag, alternatives


def tag_of(type_: Type) -> int | None:
    """The tag under which a `Variant` holds this type, if it can."""
    if isinstance(type_, TensorType):
        return len(_TAGGED) + type_.dtype.num if type_.dtype is not None and type_.shape == () else None
    return _TAGGED.index(type_) if type_ in _TAGGED else None


class StagedRange(Staged):
    __slots__ = ("start", "step", "stop")

    def __init__(self, value: Value, start: Int, stop: Int, step: Int) -> None:
        super().__init__(value, RANGE)
        self.start, self.stop, self.step = start, stop, step


class StagedList(Staged):
    """A list. While its `items` are known it exists only here, and `value` is None unless it is a constant."""

    __slots__ = ("escaped", "fixed_length", "home", "is_argument", "item_type", "items")
    type: GenericType

    def __init__(self, value: Value | None, type_: Type, home: Block, items: list[Known] | Rows | None) -> None:
        super().__init__(value, type_)
        self.home, self.items = home, items
        self.item_type: Type = NEVER if items is not None else self.type.arguments[0]
        self.escaped = items is None  # code that we cannot see may change it
        self.is_argument = False
        self.fixed_length: Int | None = None  # of the caller's list of like tensors, which native code never changes


def is_constant(value: Known) -> bool:
    """Whether an operator may be run on it while compiling."""
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    if isinstance(value, slice):
        return is_constant((value.start, value.stop, value.step))
    return isinstance(value, _IMMUTABLE)


def is_frozen(value: Value | None) -> TypeGuard[Value]:
    """Whether it is a constant array or list that nothing changes."""
    return value is not None and value.node is not None and "frozen" in value.node.attributes


def is_number(value: Known) -> TypeGuard[Int]:
    return type(value) in (bool, int, float) or isinstance(value, StagedNumber)


def as_int(value: Known) -> Int:
    assert isinstance(value, int | StagedNumber)
    return value


def formula(value: Known) -> Size | None:
    return value if type(value) is int else value.size if isinstance(value, StagedNumber) else None


def known_type(value: Known) -> Type:
    """A value's type, with the dtypes and shapes that are known."""
    if isinstance(value, Staged):
        return value.type
    found = type_of(value)
    if isinstance(value, tuple) and isinstance(found, TupleType):
        return TupleType(tuple(map(known_type, value)), found.fields, found.cls)
    return found


def list_member(type_: Type) -> GenericType | None:
    """The type itself if it is a list's, or the first list in a union."""
    return next((each for each in members(type_) if isinstance(each, GenericType) and each.name == "List"), None)


def is_same(left: Known, right: Known) -> bool:
    if left is right:
        return True
    if isinstance(left, Staged) or isinstance(right, Staged):
        return formula(left) is not None and formula(left) == formula(right)
    if isinstance(left, tuple) or not is_constant(left):
        return False
    return type(left) is type(right) and repr(left) == repr(right)  # -0.0 is not 0.0


def tuple_like(model: tuple[Known, ...], items: Iterable[Known]) -> tuple[Known, ...]:
    return tuple.__new__(type(model), items)


def packed(results: Sequence[Known]) -> Known:
    """An operator's results as its kernel returns them."""
    return tuple(results) if len(results) > 1 else results[0] if results else None


def unpacked(result: Known, count: int) -> list[Known]:
    if count < 2:
        return [result][:count]
    assert isinstance(result, tuple | list)
    return list(result)


def rows_of_range(numbers: range | StagedRange) -> Rows:
    start, stop, step = numbers.start, numbers.stop, numbers.step
    distance, stride = (start - stop, -step) if proved(step < 0) else (stop - start, step)
    count = greatest((distance + stride - 1) // stride, 0)
    return Rows(lambda: count, lambda index: start + index * step)


def fold(operator: Operator, constants: Iterable[object]) -> Any:
    """Run a kernel now. What it raises is not lost: the call stays in the graph, and raises that when it is reached."""
    token = CURRENT.set(None)
    try:
        return operator.kernel(*constants)
    except Exception as error:
        raise Undecided(f"a call that raises {error!r}") from None
    finally:
        CURRENT.reset(token)
