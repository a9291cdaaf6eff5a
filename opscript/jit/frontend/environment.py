"""What is known at one point of a function: its variables, and what tests have proved about its values."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

from opscript.ir import Value
from opscript.jit.frontend.items import Item, Static
from opscript.jit.frontend.records import record
from opscript.types import Type

Facts: TypeAlias = dict[Value, Type]  # the narrower types that some values are known to have
MAY_BE_UNSET = "may be unset here"


class Path(NamedTuple):
    """A place that can change: an attribute, a cell, an item. It maps to the value last seen there."""

    owner: Value
    name: str  # a write to any place of this name makes us forget them all, since owners may be aliases
    key: Hashable = None


@record
class Unset(Static):
    """A variable that cannot be read. With `value`, it can wherever there is a fact about that value."""

    problem: str  # follows the variable's name in a message
    help: str | None = None
    value: Value | None = None


@record
class InCell(Static):
    """A variable that lives in a cell, because a closure or a `finally` block shares it."""

    cell: Value

    def parts(self, b: object) -> tuple[Hashable, tuple[Value]]:
        return InCell, (self.cell,)

    def with_parts(self, parts: Sequence[Item]) -> Static:
        (cell,) = parts
        assert isinstance(cell, Value)
        return InCell(cell)


class Environment:
    """Maps variables to items, values to types and paths to values.

    A branch adds a layer, so that merging costs only as much as the branches changed.
    """

    __slots__ = ("entries", "parent")

    def __init__(self, parent: Environment | None = None, entries: dict[Hashable, Any] | None = None) -> None:
        self.parent, self.entries = parent, {} if entries is None else entries

    def get(self, key: Hashable) -> Any:
        layer: Environment | None = self
        while layer is not None:
            if key in layer.entries:
                return layer.entries[key]
            layer = layer.parent
        return None

    def since(self, base: Environment) -> Environment:
        """The same knowledge as one new layer on `base`."""
        layers, layer = [], self
        while layer is not base:
            assert layer.parent is not None
            layers.append(layer.entries)
            layer = layer.parent
        return Environment(base, {key: entry for entries in reversed(layers) for key, entry in entries.items()})
