"""Values against types: testing that a value has a type as it stands, and converting one that nearly has."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np

from opscript.types import kinds
from opscript.types.kinds import ArrayType, ClassType, GenericType, TensorType, TupleType, Type, UnionType, members
from opscript.types.lattice import is_assignable
from opscript.types.values import MEMORY_FORMATS, TYPE_OF_CLASS, Array, class_type, tuple_class

Test = Callable[[Any], bool]

LEAF_CLASSES = frozenset(TYPE_OF_CLASS) - {np.ndarray}
_COLLECTIONS: dict[str, type] = {"List": list, "Set": set, "Tuple": tuple}
_ATOMIC_TESTS: dict[Type, Test] = {
    kinds.NEVER: lambda value: False,
    kinds.DTYPE: lambda value: isinstance(value, np.dtype),
    kinds.DEVICE: lambda value: type(value) is str and value == "cpu",
    kinds.LAYOUT: lambda value: type(value) is str and value == "strided",
    kinds.MEMORY_FORMAT: lambda value: type(value) is str and value in MEMORY_FORMATS,
    kinds.GENERATOR: lambda value: isinstance(value, np.random.Generator),
}


@functools.lru_cache(maxsize=256)
def leaf_classes(type_: Type) -> frozenset[type]:
    """The classes of a type's values, where the class says all there is to check. Empty otherwise."""
    if any(option not in map(TYPE_OF_CLASS.get, LEAF_CLASSES) for option in members(type_)):
        return frozenset()
    return frozenset(cls for cls in LEAF_CLASSES if is_assignable(TYPE_OF_CLASS[cls], type_))


def fits_tensor(array: Array, type_: TensorType) -> bool:
    if (type_.dtype is not None and array.dtype != type_.dtype) or (type_.device and array.device != type_.device):
        return False
    return type_.shape is None or (
        array.ndim == len(type_.shape)
        and all(have == want for have, want in zip(array.shape, type_.shape) if isinstance(want, int))
    )


def type_test(type_: Type, admits: Test = lambda value: True) -> Test:
    """A test that passes the values which have the type. Where the type leaves contents open, `admits` decides."""
    if classes := leaf_classes(type_):
        return lambda value: type(value) in classes
    match type_:
        case ArrayType():
            return lambda value: (
                (type(value) is np.ndarray or isinstance(value, np.generic)) and fits_tensor(np.asarray(value), type_)
            )
        case TensorType():
            return lambda value: type(value) is np.ndarray and value.dtype.isnative and fits_tensor(value, type_)
        case UnionType():
            options = [type_test(option, admits) for option in type_.children]
            return lambda value: any(option(value) for option in options)
        case TupleType(items, fields, cls):
            tests = [type_test(item, admits) for item in items]
            return lambda value: (
                isinstance(value, tuple)
                and (cls is None or issubclass(type(value), cls))
                and len(value) == len(tests)
                and fields in (None, getattr(value, "_fields", None))
                and all(test(item) for test, item in zip(tests, value))
            )
        case GenericType("List" | "Set" | "Tuple" as name, (item,)):
            collection: Any = _COLLECTIONS[name]
            every = _test_of_all(item, admits)
            return lambda value: isinstance(value, collection) and every(value)
        case GenericType("Dict", (key, item)):
            keys, values = _test_of_all(key, admits), _test_of_all(item, admits)
            return lambda value: isinstance(value, dict) and keys(value) and values(value.values())
        case GenericType("Callable"):
            return callable
        case GenericType("Iterator" | "Iterable" as name):
            protocol = Iterator if name == "Iterator" else Iterable
            return lambda value: isinstance(value, protocol) and admits(value)
        case ClassType(_, type() as cls):
            return lambda value: isinstance(value, cls) and admits(value)
        case ClassType(name):
            return lambda value: any(class_type(base).name == name for base in type(value).__mro__) and admits(value)
    return _ATOMIC_TESTS.get(type_, admits)


def _test_of_all(item: Type, admits: Test) -> Callable[[Collection[object]], bool]:
    if classes := leaf_classes(item):
        return lambda values: classes.issuperset(map(type, values))
    test = type_test(item, admits)
    return lambda values: all(map(test, values))


def has_type(value: object, type_: Type) -> bool:
    """`isinstance` that looks inside containers."""
    return type_test(type_)(value)


class WrongType(Exception):
    """The part of a value at `path` cannot have its type. `reason` says why, where its class is not the reason."""

    def __init__(self, path: str, expected: Type, found: object, reason: str = "") -> None:
        self.path, self.expected, self.found, self.reason = path, expected, found, reason


class Converter:
    """Follows a type through unions and containers. A subclass says what becomes of the leaves."""

    def convert(self, value: object, type_: Type, path: str = "") -> Any:
        """The value, made to have the type. Raises `WrongType`."""
        match value, type_:
            case _, UnionType():
                return self._convert_to_union(value, type_, path)
            case tuple(), TupleType(items) if len(value) == len(items):
                return tuple.__new__(self.class_for(value, type_, path), self.convert_items(value, items, path))
            case tuple(), GenericType("List" | "Tuple" as name, (item,)):
                return _COLLECTIONS[name](self.convert_items(value, itertools.repeat(item), path))
            case (list() as held, GenericType("List", (item,))) | (set() as held, GenericType("Set", (item,))):
                return self.rebuild(value, lambda: self.convert_items(held, itertools.repeat(item), path))
            case dict(), GenericType("Dict", (key, item)):
                return self.rebuild(value, lambda: self._convert_entries(value, key, item, path))
        return self.convert_leaf(value, type_, path)

    def convert_leaf(self, value: object, type_: Type, path: str) -> object:
        """Also gets a container that does not fit its type."""
        raise NotImplementedError

    def class_for(self, value: tuple[object, ...], type_: TupleType, path: str) -> Any:
        return tuple_class(type_)

    def rebuild(self, original: object, contents: Callable[[], Any]) -> object:
        """What stands for a list, a set or a dict. `contents` converts its items, to a list or a dict."""
        return set(contents()) if isinstance(original, set) else contents()

    def convert_to_option(self, value: object, option: Type, path: str) -> object:
        """One attempt at a union. Another follows if it fails."""
        return self.convert(value, option, path)

    def options(self, value: object, type_: UnionType) -> Iterable[Type]:
        """A union's members, in the order in which to try them."""
        return members(type_)

    def convert_items(self, items: Iterable[object], types: Iterable[Type], path: str) -> list[object]:
        return [self.convert(item, type_, f"{path}[{index}]") for index, (item, type_) in enumerate(zip(items, types))]

    def _convert_entries(self, entries: dict[object, object], key: Type, item: Type, path: str) -> dict[object, object]:
        return {
            self.convert(name, key, f"{path}.keys()"): self.convert(each, item, f"{path}[{name!r}]")
            for name, each in entries.items()
        }

    def _convert_to_union(self, value: object, type_: UnionType, path: str) -> object:
        nearest = None
        for option in self.options(value, type_):
            try:
                return self.convert_to_option(value, option, path)
            except WrongType as wrong:
                if nearest is None and (wrong.path != path or wrong.reason):
                    nearest = wrong
        raise nearest or WrongType(path, type_, value)
