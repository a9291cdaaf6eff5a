"""What an expression evaluates to: a value in the graph, or something that exists only while compiling."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, TypeAlias

from attrs import Factory, define

from opscript.ir import Value
from opscript.jit.frontend.records import record
from opscript.types import Type

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder


class BlockEnded(Exception):
    """The current block has its exit, so whatever was being compiled into it is never reached."""


class Static:
    """A module, a class, a function... It can be named and passed to other scripted functions."""

    __slots__ = ()

    def __str__(self) -> str:
        return "this object"

    def attribute(self, b: FunctionBuilder, name: str) -> Item:
        raise b.unsupported(f"{self} has no attribute '{name}' that a script can use")

    def set_attribute(self, b: FunctionBuilder, name: str, item: Item) -> None:
        raise b.unsupported(f"a script cannot set the attribute '{name}' of {self}")

    def subscript(self, b: FunctionBuilder, index: Item) -> Item | None:
        """None if it is a type's name, which takes arguments so."""
        return None

    def has_attribute(self, b: FunctionBuilder, name: str) -> Value | None:
        """None if the way to find out is to try."""
        return None

    def elements(self, b: FunctionBuilder) -> list[Item] | None:
        """What iterating over it gives, if that is known while compiling."""
        return None

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        raise b.unsupported(f"{self} cannot be called in a script")

    def is_function(self) -> bool:
        return type(self).call is not Static.call

    def is_true(self) -> bool:
        return True

    def python_class(self) -> type:
        return FunctionType if self.is_function() else object

    def as_type(self) -> Type | None:
        """What it means as an annotation."""
        return None

    def as_value(self, b: FunctionBuilder, expected: Type | None) -> Value:
        """Make it a value in the graph, as a function has to be when it is stored or chosen at run time."""
        if not self.is_function():
            raise b.unsupported(f"{self} cannot be used as a value in a script")
        return b.closure(self, expected)

    def parts(self, b: FunctionBuilder) -> tuple[Hashable, Sequence[Item]]:
        """What tells it from other python_objects, and the items that it holds."""
        return self, ()

    def with_parts(self, parts: Sequence[Item]) -> Static:
        return self

    def holds_values(self) -> bool:
        """Whether it is tied to the block in which it was made."""
        return type(self).parts is not Static.parts


Item: TypeAlias = Value | Static


@define
class Arguments:
    positional: list[Item]
    keywords: dict[str, Item] = Factory(dict)
    expected: Type | None = None  # what the result is declared to be, where that is known


@record
class Intrinsic(Static):
    """A function that the compiler expands itself."""

    expand: Callable[[FunctionBuilder, Arguments], Item]

    def __str__(self) -> str:
        return f"the function '{self.expand.__name__.strip('_')}'"

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        return self.expand(b, arguments)


def intrinsic(table: dict[Any, Static], /, *names: object) -> Callable[[Callable[..., Item]], Intrinsic]:
    """Register `function(b, ...)`, whose other parameters are those of the call."""

    def register(function: Callable[..., Item]) -> Intrinsic:
        @functools.wraps(function)
        def expand(b: FunctionBuilder, arguments: Arguments) -> Item:
            try:
                inspect.signature(function).bind(b, *arguments.positional, **arguments.keywords)
            except TypeError as error:
                raise b.error(f"{made} cannot take these arguments: {error}") from None
            return function(b, *arguments.positional, **arguments.keywords)

        table.update(dict.fromkeys(names, made := Intrinsic(expand)))
        return made

    return register


@record
class Partial(Static):
    """A function with some of its arguments: a bound method, or the result of `functools.partial`."""

    function: Item
    items: tuple[Item, ...]
    names: tuple[str, ...] = ()  # of the last items, which go by keyword

    def __str__(self) -> str:
        return "a method that is not called"

    def call(self, b: FunctionBuilder, arguments: Arguments) -> Item:
        split = len(self.items) - len(self.names)
        keywords = dict(zip(self.names, self.items[split:])) | arguments.keywords
        return b.call(
            self.function, Arguments([*self.items[:split], *arguments.positional], keywords, arguments.expected)
        )

    def parts(self, b: FunctionBuilder) -> tuple[Hashable, Sequence[Item]]:
        return (Partial, self.names), (self.function, *self.items)

    def with_parts(self, parts: Sequence[Item]) -> Static:
        return Partial(parts[0], tuple(parts[1:]), self.names)


@record
class Group(Static):
    """A tuple that holds statics, such as `(int, float)`; or, with names, a function's `**kwargs`."""

    items: tuple[Item, ...]
    names: tuple[str, ...] | None = None

    def __str__(self) -> str:
        return "this tuple" if self.names is None else "**kwargs"

    def is_true(self) -> bool:
        return bool(self.items)

    def python_class(self) -> type:
        return tuple if self.names is None else dict

    def elements(self, b: FunctionBuilder) -> list[Item]:
        return list(self.items) if self.names is None else list(map(b.constant, self.names))

    def attribute(self, b: FunctionBuilder, name: str) -> Item:
        return b.attribute(b.value(self), name)

    def as_value(self, b: FunctionBuilder, expected: Type | None) -> Value:
        values = [b.value(item) for item in self.items]
        if self.names is None:
            return b.make_tuple(values)
        return b.make_dict([b.constant(name) for name in self.names], values)

    def parts(self, b: FunctionBuilder) -> tuple[Hashable, Sequence[Item]]:
        return (Group, self.names), self.items

    def with_parts(self, parts: Sequence[Item]) -> Static:
        return Group(tuple(parts), self.names)


@record
class Spread(Static):
    """`*items` in a call, where the number of items shows only at run time."""

    iterable: Value

    def __str__(self) -> str:
        return "a starred argument of unknown length"


def flatten(b: FunctionBuilder, item: Item, values: list[Value]) -> tuple[Hashable, Callable[[Iterator[Value]], Item]]:
    """Add the values in an item to `values`. Returns the item's outline, and a way to rebuild it from other values."""
    if isinstance(item, Value):
        values.append(item)
        return None, next
    identity, parts = item.parts(b)
    inner = [flatten(b, part, values) for part in parts]
    outline = (identity, *(outline for outline, _ in inner))
    return outline, lambda others: item.with_parts([rebuild(others) for _, rebuild in inner])
