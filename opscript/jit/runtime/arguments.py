"""Calls from Python into a graph: the real signature, and a quick test that the arguments can go in as they are.

Arguments that fail the test take the slow way, in `crossing`, which converts them or says what is wrong.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from enum import Enum
from typing import Any

import numpy as np

from opscript.ir import Graph
from opscript.ir.literals import refuse_missing
from opscript.ir.names import Names
from opscript.schema.defaults import MEMORY_FORMATS
from opscript.types import (
    ANY,
    DEVICE,
    DTYPE,
    GENERATOR,
    LAYOUT,
    MEMORY_FORMAT,
    ClassType,
    GenericType,
    TensorType,
    TupleType,
    Type,
    UnionType,
    contains,
    is_assignable,
    members,
    sizes,
)
from opscript.types.values import TYPE_OF_CLASS

Test = Callable[[Any], bool]
_LEAVES = frozenset(TYPE_OF_CLASS) - {np.ndarray}


def make_adapter(graph: Graph, signature: inspect.Signature | None, run: Callable[..., Any]) -> Callable[..., Any]:
    """A function with this signature that checks and converts its arguments, then passes them to `run` in order."""
    signature = signature or default_signature(graph)
    boundary = Boundary(graph, list(signature.parameters))
    if boundary.has_tensors:
        run = np.errstate(all="ignore")(run)

    prefix = "_"
    while any(name.startswith(prefix) for name in boundary.names):
        prefix += "_"
    namespace: dict[str, Any] = {}

    def bind(value: object) -> str:
        namespace[name := f"{prefix}{len(namespace)}"] = value
        return name

    def quick_test(name: str, type_: Type) -> str:
        if classes := leaf_classes(type_):
            return f"{bind(type)}({name}) in {bind(classes)}"
        if type_ == TensorType():
            return f"{bind(type)}({name}) is {bind(np.ndarray)} and {name}.dtype.isnative"
        return f"{bind(boundary.test(type_))}({name})"

    def slow_way(*arguments: Any) -> Any:
        from opscript.jit.runtime.conversion import Crossing

        return Crossing(boundary).call(run, arguments)

    arguments = ", ".join(boundary.names)
    tests = list(map(quick_test, boundary.names, boundary.types))
    if boundary.shared_sizes:
        tests.append(f"not {bind(boundary.size_conflict)}({arguments})")
    parameters = list(signature.parameters.values())
    bare = inspect.Signature([inspect.Parameter(each.name, each.kind) for each in parameters])
    body = f"{bind(run)}({arguments}) if {' and '.join(tests) or True} else {bind(slow_way)}({arguments})"
    exec(compile(f"def adapter{bare}: return {body}", "<opscript call>", "exec"), namespace)

    adapter = namespace.pop("adapter")
    defaulted = [each for each in parameters if each.default is not each.empty]
    adapter.__defaults__ = tuple(each.default for each in defaulted if each.kind is not each.KEYWORD_ONLY)
    adapter.__kwdefaults__ = {each.name: each.default for each in defaulted if each.kind is each.KEYWORD_ONLY}
    adapter.__name__ = adapter.__qualname__ = graph.name
    # A model's input may have a name that Python cannot spell, which a caller can still pass with `**`.
    spelled = {value.name: name for value, name in zip(graph.inputs, boundary.names)}
    spelled = {given: name for given, name in spelled.items() if given and given not in boundary.names}
    if spelled:
        return lambda *args, **kwargs: adapter(*args, **{spelled.get(key, key): each for key, each in kwargs.items()})
    return adapter  # type: ignore[no-any-return]


def default_signature(graph: Graph) -> inspect.Signature:
    names, kind = Names(), inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature([inspect.Parameter(names.fresh(value.name or "input"), kind) for value in graph.inputs])


@functools.lru_cache(maxsize=256)
def leaf_classes(type_: Type) -> frozenset[type]:
    """The classes of a type's values, where the class says all there is to check. Empty otherwise."""
    if any(option not in map(TYPE_OF_CLASS.get, _LEAVES) for option in members(type_)):
        return frozenset()
    return frozenset(cls for cls in _LEAVES if is_assignable(TYPE_OF_CLASS[cls], type_))


def fits_tensor(array: Any, type_: TensorType) -> bool:
    if type_.dtype is not None and array.dtype != type_.dtype:
        return False
    return type_.shape is None or (
        array.ndim == len(type_.shape)
        and all(have == want for have, want in zip(array.shape, type_.shape) if isinstance(want, int))
    )


def needs_conversion(value: object) -> bool:
    if type(value) is np.ndarray:
        return not value.dtype.isnative
    return isinstance(value, np.generic) or hasattr(type(value), "__dlpack__")


def fields_of(instance: object) -> dict[str, Any]:
    """What an instance holds in its dict and its slots, found without running any of its code."""
    state: Any = object.__getstate__(instance)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return {**(in_dict or {}), **(in_slots or {})}


def may_hold_tensors(type_: Type) -> bool:
    return contains(type_, lambda part: part is ANY or isinstance(part, TensorType | ClassType))


def _parts(type_: Type) -> Iterator[Type]:
    yield type_
    for child in type_.children:
        yield from _parts(child)


class Boundary:
    """What a graph asks of its arguments."""

    def __init__(self, graph: Graph, names: Sequence[str]) -> None:
        if len(names) != len(graph.inputs):
            raise TypeError(f"{graph.name} has {len(graph.inputs)} inputs, but its signature has {len(names)}")
        self.name, self.names, self.types = graph.name, names, [value.type for value in graph.inputs]
        values = [value for callee in graph.callees() for node in callee.nodes() for value in node.outputs]
        for value in values:
            if value.is_constant:
                refuse_missing(value)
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
        self.test = functools.cache(self._test)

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
        pending, seen = list(roots), set()
        while pending:
            value = pending.pop()
            if type(value) in _LEAVES or id(value) in seen:
                continue
            seen.add(id(value))
            yield value
            if isinstance(value, list | tuple | set):
                pending += value
            elif isinstance(value, dict):
                pending += [*value, *value.values()]
            elif isinstance(value, self.classes):
                pending += fields_of(value).values()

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

    def _test(self, type_: Type) -> Test:
        """A test that passes only values which have the type and need no conversion."""
        if classes := leaf_classes(type_):
            return lambda value: type(value) in classes
        match type_:
            case TensorType():
                return lambda value: type(value) is np.ndarray and value.dtype.isnative and fits_tensor(value, type_)
            case UnionType():
                options = list(map(self.test, type_.children))
                return lambda value: any(option(value) for option in options)
            case TupleType(items, fields, cls):
                tests = list(map(self.test, items))
                return lambda value: (
                    isinstance(value, tuple)
                    and (cls is None or issubclass(type(value), cls))
                    and len(value) == len(tests)
                    and fields in (None, getattr(value, "_fields", None))
                    and all(test(item) for test, item in zip(tests, value))
                )
            case GenericType("List" | "Set" | "Tuple" as name, (item,)):
                container, every = CONTAINERS[name], self._test_items(item)
                return lambda value: isinstance(value, container) and every(value)
            case GenericType("Dict", (key, item)):
                keys, values = self._test_items(key), self._test_items(item)
                return lambda value: isinstance(value, dict) and keys(value) and values(value.values())
            case GenericType("Callable"):
                return callable
            case GenericType("Iterator" | "Iterable" as name):
                protocol = Iterator if name == "Iterator" else Iterable
                return lambda value: isinstance(value, protocol) and self.is_plain(value)
            case ClassType(_, type() as cls):
                return lambda value: isinstance(value, cls) and self.is_plain(value)
        if type_ in OPAQUE:
            return OPAQUE[type_]
        return self.is_plain

    def _test_items(self, item: Type) -> Callable[[Collection[Any]], bool]:
        if classes := leaf_classes(item):
            return lambda values: classes.issuperset(map(type, values))
        test = self.test(item)
        return lambda values: all(map(test, values))


CONTAINERS: dict[str, Any] = {"List": list, "Set": set, "Tuple": tuple}
OPAQUE: dict[Type, Test] = {
    DTYPE: lambda value: isinstance(value, np.dtype),
    DEVICE: lambda value: type(value) is str and value == "cpu",
    LAYOUT: lambda value: type(value) is str and value == "strided",
    MEMORY_FORMAT: lambda value: type(value) is str and value in MEMORY_FORMATS,
    GENERATOR: lambda value: isinstance(value, np.random.Generator),
}
