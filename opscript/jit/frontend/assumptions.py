"""What a script has taken for granted about live modules, so that each call can tell whether it still holds.

A module is whatever keeps its state as torch's do, in the dicts `_parameters`, `_buffers` and `_modules`.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeGuard

from attrs import Factory, define, field

from opscript.ir import Kind, Node
from opscript.jit.frontend.records import record

Table = dict[Any, Any]
EXPORTED = "__opscript_export__"
_REGISTRIES = ("_parameters", "_buffers", "_modules")


class Live(Protocol):
    training: bool
    _parameters: dict[str, object]
    _buffers: dict[str, object]
    _modules: dict[str, Live | None]


def is_module(thing: object) -> TypeGuard[Live]:
    own = getattr(thing, "__dict__", None)
    return isinstance(own, dict) and all(isinstance(own.get(name), dict) for name in _REGISTRIES)


def base_class(module: Live) -> type:
    """The `Module` class of the library that it comes from."""
    return next(base for base in type(module).__mro__[::-1] if "named_modules" in vars(base))


def named_modules(module: Live, prefix: str = "") -> Iterator[tuple[str, Live]]:
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None:
            yield from named_modules(child, f"{prefix}{name}.")


@record
class Slot:
    """One attribute of one module."""

    module: Live = field(eq=id)
    name: str

    @property
    def table(self) -> Table:
        """The dict that holds it, or that would if it were assigned."""
        own = vars(self.module)
        return next((own[registry] for registry in _REGISTRIES if self.name in own[registry]), own)

    @property
    def exists(self) -> bool:
        return self.name in self.table

    @property
    def value(self) -> Any:
        return self.table.get(self.name)


def slot_of(node: Node) -> Slot | None:
    """The attribute of a live module that a node reads or assigns."""
    if node.kind not in (Kind.GET_ATTR, Kind.SET_ATTR) or not node.inputs[0].is_constant:
        return None
    return Slot(owner, node.attributes["name"]) if is_module(owner := node.inputs[0].constant) else None


@define
class Assumptions:
    has_modules: bool = False
    varying: set[Slot] = Factory(set)  # numbers and lists that have been seen to change, and so are read at each call
    fixed: dict[Slot, object] = Factory(dict)  # attributes that are compiled in
    present: set[Slot] = Factory(set)  # those that are read at each call, and only have to keep their class
    # Dicts and lists whose items are compiled in, such as a container's children, each with a copy.
    contents: dict[int, tuple[Table | list[object], list[object]]] = Factory(dict)

    def forget(self) -> None:
        self.fixed, self.present, self.contents = {}, set(), {}

    def fix(self, slot: Slot) -> Any:
        self.fixed[slot] = slot.value
        return slot.value

    def fix_contents(self, container: Table | list[object]) -> None:
        self.contents[id(container)] = container, _items(container)

    def changed(self) -> list[Slot]:
        edited = {key for key, (now, then) in self.contents.items() if not _are_same(_items(now), then)}
        return [slot for slot, value in self.fixed.items() if slot.value is not value or id(value) in edited]

    def guard(self) -> Callable[[], bool]:
        """A test of them all. It runs before every call, so its loops are in C."""
        entries = [(slot.table, slot.name, value) for slot, value in self.fixed.items()]
        tables = [(table, len(table)) for table, _ in self.contents.values() if isinstance(table, dict)]
        entries += [(table, key, value) for table, _ in tables for key, value in table.items()]
        readers = [functools.partial(table.get, key) for table, key, _ in entries]
        expected = [value for _, _, value in entries]
        lists = [(each, items) for each, items in self.contents.values() if isinstance(each, list)]
        sized, sizes = [table for table, _ in tables], [size for _, size in tables]
        needed = [functools.partial(slot.table.get, slot.name) for slot in self.present]
        classes = [type(slot.value) for slot in self.present]
        call, is_ = operator.call, operator.is_

        def holds() -> bool:
            return (
                all(map(is_, map(call, readers), expected))
                and list(map(len, sized)) == sizes
                and list(map(type, map(call, needed))) == classes
                and (not lists or all(itertools.starmap(_are_same, lists)))
            )

        return holds


def _are_same(now: list[object], then: list[object]) -> bool:
    return len(now) == len(then) and all(map(operator.is_, now, then))


def _items(container: Table | list[object]) -> list[object]:
    return list(container.values() if isinstance(container, dict) else container)
