"""What a graph asks of its arguments, and whether a value can go in as it is."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from typing import Any

import numpy as np

from opscript.ir import Graph
from opscript.ir.literals import refuse_missing
from opscript.types import (
    ANY,
    ClassType,
    TensorType,
    TupleType,
    Type,
    contains,
    sizes,
)
from opscript.types.checking import LEAF_CLASSES, type_test
from opscript.types.containers import fields_of, reachable


def needs_conversion(value: object) -> bool:
    if type(value) is np.ndarray:
        return not value.dtype.isnative
    return isinstance(value, np.generic) or hasattr(type(value), "__dlpack__")


def may_hold_tensors(type_: Type) -> bool:
    return contains(type_, lambda part: part is ANY or isinstance(part, TensorType | ClassType))


def _parts(type_: Type) -> Iterator[Type]:
    yield type_
    for child in type_.children:
        yield from _parts(child)


class Parameters:
    """What a graph asks of its arguments."""

    def __init__(self, graph: Graph, names: Sequence[str]) -> None:
        if len(names) != len(graph.inputs):
            raise TypeError(f"{graph.name} has {len(graph.inputs)} inputs, but its signature has {len(names)}")
        self.name, self.names, self.types = graph.name, names, [value.type for value in graph.inputs]
        results = graph.result_types()
        self.result = results[0] if len(results) == 1 else TupleType(tuple(results))
        values = [value for callee in graph.callees() for node in callee.nodes() for value in node.outputs]
        for value in values:
            if value.is_constant:
                refuse_missing(value)
        self.constants = [value.constant for value in values if value.is_constant and may_hold_tensors(value.type)]
        used = {value.type for value in values}
        parts = {part for type_ in used.union(self.types) for part in _parts(type_)}
        self.has_tensors = any(part is ANY or isinstance(part, TensorType) for part in parts)
        # Only instances of the classes that the graph knows are looked into.
        self.classes = tuple(
            part.cls
            for part in parts
            if isinstance(part, ClassType) and part.cls and not issubclass(part.cls, Enum | BaseException)
            if part.cls.__new__ is object.__new__ and part.cls is not object
        )
        places: dict[sizes.Sym, list[tuple[int, int]]] = {}
        for index, type_ in enumerate(self.types):
            for dim, size in enumerate(type_.shape or () if isinstance(type_, TensorType) else ()):
                if isinstance(size, sizes.Sym):
                    places.setdefault(size, []).append((index, dim))
        self.shared_sizes = {size: found for size, found in places.items() if len(found) > 1}
        self.providers = [entry for callee in graph.callees() for entry in callee.providers.items()]
        self.test = functools.cache(lambda type_: type_test(type_, self.is_plain))  # passes what needs no conversion

    def size_conflict(self, *arguments: Any) -> str | None:
        """Says where one symbolic size stands for two different sizes, if it does."""
        for size, ((first, first_dim), *rest) in self.shared_sizes.items():
            expected = arguments[first].shape[first_dim]
            for index, dim in rest:
                if (found := arguments[index].shape[dim]) != expected:
                    return f"'{self.names[index]}' has {size} = {found}, but '{self.names[first]}' has {expected}"
        return None

    def reachable(self, *roots: object) -> Iterator[Any]:
        """The roots and all that they hold, apart from plain numbers, strings and the like."""
        return reachable(roots, self._inside)

    def _inside(self, value: object) -> Iterable[object] | None:
        if type(value) in LEAF_CLASSES:
            return None
        if isinstance(value, list | tuple | set):
            return value
        if isinstance(value, dict):
            return [*value, *value.values()]
        return fields_of(value).values() if isinstance(value, self.classes) else ()

    def is_plain(self, value: object) -> bool:
        return not any(needs_conversion(part) or self.late_override(part) for part in self.reachable(value))

    def late_override(self, value: object) -> str | None:
        """The member, if any, that the value's class overrides in a way that the graph has never seen."""
        if not isinstance(value, self.classes):
            return None
        for (cls, name), compiled in self.providers:
            if type(value) is not cls and isinstance(value, cls):
                provider = next((base for base in type(value).__mro__ if name in vars(base)), None)
                if provider is not None and provider not in compiled:
                    return f"{provider.__name__}.{name}"
        return None
