"""What matching decides, and the one way to follow it: on graphs, on run-time values or on source text."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol, TypeVar

from opscript.schema.model import Argument, FunctionSchema
from opscript.types import GenericType, Type, members

V = TypeVar("V")


class Conversion(Enum):
    NONE = auto()  # pass the value as it is
    DEFAULT = auto()  # nothing was given: pass the argument's default
    ITEM = auto()  # the number in a one-element tensor
    TO_LIST = auto()  # list(value), from a tuple or a range
    TO_NUMBERS = auto()  # the same, from a sequence among whose items are tensors
    REPEAT = auto()  # [value] * size, for `int[2]`
    GATHER = auto()  # a list of several given values, as in `x.view(2, 3)`
    GATHER_NUMBERS = auto()  # the same, from values among which are tensors


class Source(NamedTuple):
    """Where one argument comes from. Positions count the positional values, then the keyword values."""

    positions: tuple[int, ...]
    conversion: Conversion


class Steps(Protocol[V]):
    """What conversions are made of, for one way to stand for values."""

    def default(self, argument: Argument) -> V: ...

    def number(self, value: V, wanted: Type) -> V:
        """The number in a one-element tensor, which must be an integer unless a float will do. A number as it is."""

    def new_list(self, items: Sequence[V], wanted: Type) -> V: ...

    def list_from(self, sequence: V, wanted: Type, as_numbers: bool) -> V: ...


class Match(NamedTuple):
    overload: int  # an index into the schemas that were tried
    schema: FunctionSchema
    sources: tuple[Source, ...]  # one for each argument, then one for each value that `...` takes
    returns: tuple[Type, ...]

    @property
    def result(self) -> Type:
        return self.schema.pack(self.returns)

    def arguments(self, given: Sequence[V], steps: Steps[V]) -> list[V]:
        """All that the overload takes, in its order, from the positional values and then the keywords' values."""
        return [
            given[positions[0]]
            if conversion is Conversion.NONE
            else _convert([given[at] for at in positions], conversion, self.schema.arguments[index], steps)
            for index, (positions, conversion) in enumerate(self.sources)
        ]


def _convert(values: list[V], conversion: Conversion, argument: Argument, steps: Steps[V]) -> V:
    if conversion is Conversion.DEFAULT:
        return steps.default(argument)
    if conversion is Conversion.ITEM:
        return steps.number(values[0], argument.type)
    item_type = list_item_type(argument.type)
    if conversion in (Conversion.TO_LIST, Conversion.TO_NUMBERS):
        return steps.list_from(values[0], item_type, conversion is Conversion.TO_NUMBERS)
    if conversion is Conversion.REPEAT:
        values = values * (argument.declared.size or 1)
    elif conversion is Conversion.GATHER_NUMBERS:
        values = [steps.number(value, item_type) for value in values]
    return steps.new_list(values, item_type)


def list_item_type(type_: Type) -> Type:
    """What the list holds, for a type that is a list or has one among its alternatives."""
    return next(each.arguments[0] for each in members(type_) if isinstance(each, GenericType) and each.name == "List")
