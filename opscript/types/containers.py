"""Walking run-time containers. A leaf is anything but a list, a tuple or a dict, whose keys are left alone."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from opscript.types.values import Array

Change = Callable[[Any], object]
CONTAINER_CLASSES = (list, tuple, dict)


def items_of(container: Iterable[object]) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def leaves(value: object) -> Iterator[Any]:
    if isinstance(value, CONTAINER_CLASSES):
        for item in items_of(value):
            yield from leaves(item)
    else:
        yield value


def arrays_in(value: object) -> list[Array]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, np.ndarray)]


def map_items(change: Change, container: Iterable[object], *, copy: bool = False) -> Any:
    """A container of the same kind, with `change` applied to each item. A named tuple keeps its class.

    Unless `copy` is set, a list or dict in which nothing changes is returned itself, so that writes to it are seen.
    """
    if isinstance(container, tuple):
        return tuple.__new__(type(container) if hasattr(container, "_fields") else tuple, map(change, container))
    items = list(map(change, items_of(container)))
    if not copy and all(map(operator.is_, items, items_of(container))):
        return container
    return dict(zip(container, items)) if isinstance(container, dict) else items


def refill(container: list[object] | dict[object, object], contents: Any) -> None:
    """Give a list or a dict the contents of another, as when a write to a copy is carried back."""
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)


def map_leaves(change: Change, value: object, *, copy: bool = False) -> Any:
    if isinstance(value, CONTAINER_CLASSES):
        return map_items(lambda item: map_leaves(change, item, copy=copy), value, copy=copy)
    return change(value)


def map_arrays(change: Callable[[Array], object], value: object, *, copy: bool = False) -> Any:
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, np.ndarray) else leaf, value, copy=copy)


class Outline(NamedTuple):
    """Containers without their leaves. With no class, it stands for one leaf."""

    cls: Any = None
    items: tuple[Outline, ...] = ()
    keys: tuple[object, ...] = ()  # of a dict

    def count(self) -> int:  # type: ignore[override]
        return 1 if self.cls is None else sum(item.count() for item in self.items)

    def build(self, leaves: Iterable[object]) -> Any:
        leaves = iter(leaves)
        if self.cls is None:
            return next(leaves)
        items = [item.build(leaves) for item in self.items]
        if issubclass(self.cls, dict):
            return self.cls(zip(self.keys, items))
        return items if self.cls is list else tuple.__new__(self.cls, items)


LEAF = Outline()


def flatten(value: object) -> tuple[Outline, list[Any]]:
    found: list[Any] = []

    def outline(part: object) -> Outline:
        if not isinstance(part, CONTAINER_CLASSES):
            found.append(part)
            return LEAF
        items = tuple(map(outline, items_of(part)))
        if isinstance(part, dict):
            return Outline(dict, items, tuple(part))
        return Outline(list if isinstance(part, list) else type(part) if hasattr(part, "_fields") else tuple, items)

    return outline(value), found


def reachable(roots: Iterable[object], inside: Callable[[Any], Iterable[object] | None]) -> Iterator[Any]:
    """Each object that the roots lead to, once and in order, through cycles too.

    `inside` gives what an object holds, or None for an object that is of no interest itself.
    """
    pending, seen = list(roots)[::-1], set()
    while pending:
        value = pending.pop()
        if id(value) not in seen and (held := inside(value)) is not None:
            seen.add(id(value))
            yield value
            pending += list(held)[::-1]


def fields_of(instance: object) -> dict[str, Any]:
    """What an instance holds in its dict and its slots, found without running any of its code."""
    state: Any = object.__getstate__(instance)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}
