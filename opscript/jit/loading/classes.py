"""The user's classes that a file mentions, found again without importing anything.

A NamedTuple or an enum is the user's own if its module is already imported and it still has the same
fields. Any other class runs code of its own when used, so it is the user's only if this process saved it
or a pickle brought it. Otherwise a stand-in takes its place, which accepts instances of the class it names.
"""

from __future__ import annotations

import builtins
import collections
import dataclasses
import enum
import functools
import inspect
import sys
import weakref
from typing import Any, NamedTuple, NoReturn

import numpy as np

_TRUSTED: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_ENUM_BASES: dict[str, Any] = {each.__name__: each for each in (enum.IntFlag, enum.Flag, enum.IntEnum, enum.StrEnum)}
_DATA_CLASSES: dict[str, type] = {
    cls.__name__: cls
    for cls in (
        bool,
        int,
        float,
        complex,
        str,
        list,
        tuple,
        dict,
        set,
        frozenset,
        range,
        slice,
        object,
        type,
        type(None),
        np.ndarray,
        np.dtype,
    )
}
_SEEN_BY_OPERATORS = {"__eq__", "__hash__", "__lt__", "__gt__", "__bool__", "__iter__", "__str__", "__format__"}
_HEAP_TYPE = 1 << 9


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def trust(cls: type) -> None:
    if not isinstance(cls, _StandIn):
        _TRUSTED[name_of(cls)] = cls


def imported(name: str) -> type | None:
    """The class `module:qualified.name`, read from dictionaries so that no hook runs."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = vars(found).get(part) if isinstance(found, type | type(sys)) else None
    return found if isinstance(found, type) else None


class _StandIn(type):
    def __subclasscheck__(cls, other: type) -> bool:
        return any(name_of(base) == name_of(cls) for base in other.__mro__)

    def __instancecheck__(cls, instance: object) -> bool:
        return issubclass(type(instance), cls)


def _names(name: str) -> tuple[str, dict[str, object]]:
    module, _, qualified = name.partition(":")
    return qualified.rpartition(".")[2], {"__module__": module, "__qualname__": qualified}


def named_tuple(name: str, fields: tuple[str, ...]) -> type:
    for cls in (_TRUSTED.get(name), imported(name)):
        if cls is not None and issubclass(cls, tuple) and getattr(cls, "_fields", None) == fields:
            return cls
    return _named_tuple_stand_in(name, fields)


@functools.cache
def _named_tuple_stand_in(name: str, fields: tuple[str, ...]) -> type:
    short, members = _names(name)
    members |= {"__slots__": (), "__reduce__": lambda self: (_make_tuple, (name, fields, tuple(self)))}
    return _StandIn(short, (collections.namedtuple("Fields", fields, rename=True),), members)


def _make_tuple(name: str, fields: tuple[str, ...], items: tuple[object, ...]) -> object:
    return tuple.__new__(named_tuple(name, fields), items)


def enum_base(cls: type) -> str:
    return next((name for name, base in _ENUM_BASES.items() if issubclass(cls, base)), "Enum")


def enumeration(name: str, base: str, members: tuple[tuple[str, object], ...]) -> Any:
    for cls in (_TRUSTED.get(name), imported(name)):
        if isinstance(cls, enum.EnumType) and members == members_of(cls):
            return cls
    return _enum_stand_in(name, base, members)


def members_of(cls: Any) -> tuple[tuple[str, object], ...]:
    return tuple((key, member.value) for key, member in cls.__members__.items())


@functools.cache
def _enum_stand_in(name: str, base: str, members: tuple[tuple[str, object], ...]) -> object:
    if any(key.startswith("_") and key.endswith("_") for key, _ in members):
        raise ValueError(f"{name} has a member with a reserved name")
    short, names = _names(name)
    parent = _ENUM_BASES.get(base, enum.Enum)
    cls = parent(short, list(members), module=names["__module__"], qualname=names["__qualname__"])
    cls.__reduce_ex__ = lambda self, _: (_make_member, (name, base, members, self.value))
    return cls


def _make_member(name: str, base: str, members: tuple[tuple[str, object], ...], value: object) -> object:
    return member(enumeration(name, base, members), value)


def member(cls: Any, value: object) -> object:
    """Calling an enum with a value that it lacks would run its `_missing_`, which only combined flags need."""
    return cls(value) if issubclass(cls, enum.Flag) else {each.value: each for each in cls.__members__.values()}[value]


def builtin(name: str) -> type | None:
    """One of Python's exceptions or types of data."""
    found = vars(builtins).get(name)
    return found if isinstance(found, type) and issubclass(found, BaseException) else _DATA_CLASSES.get(name)


def is_plain(cls: type) -> bool:
    """Whether it is written in Python, on `object` or an exception, so that its instances are only their fields."""
    return all(
        base.__flags__ & _HEAP_TYPE or base is object or issubclass(base, BaseException) for base in cls.__mro__
    ) and (issubclass(cls, BaseException) or (cls.__new__ is object.__new__ and not hasattr(cls, "__del__")))


class Traits(NamedTuple):
    """What a stand-in needs to behave as its class does, or to refuse where it cannot."""

    fields: tuple[str, ...]  # of a dataclass
    special_methods: tuple[str, ...]  # that the user wrote, and that Python's own operators would call


def traits_of(cls: type) -> Traits:
    fields = tuple(each.name for each in dataclasses.fields(cls)) if dataclasses.is_dataclass(cls) else ()
    made = {"__eq__", "__hash__"} if fields else set()
    defined = {name for name in _SEEN_BY_OPERATORS if inspect.isfunction(vars(cls).get(name))}
    return Traits(*vars(cls).get("__traits__", (fields, tuple(sorted(defined - made)))))


def plain_class(name: str, bases: tuple[type, ...], traits: Traits) -> type:
    if not all(map(is_plain, bases)):
        raise ValueError(f"{name} has a base that cannot be saved")
    return _TRUSTED.get(name) or _class_stand_in(name, bases, traits)


@functools.cache
def _class_stand_in(name: str, bases: tuple[type, ...], traits: Traits) -> type:
    def refuse(*_: object) -> NoReturn:
        raise NotImplementedError(f"this needs a special method of {name} in Python, which a saved file does not hold")

    def key(instance: object) -> tuple[object, ...]:
        return tuple(vars(instance)[field] for field in traits.fields)

    short, members = _names(name)
    members["__traits__"] = traits
    if not any(issubclass(base, BaseException) for base in bases):
        members["__repr__"] = lambda self: f"{short}({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"
        members["__reduce__"] = lambda self: (_make_instance, (name, traits), vars(self))
    if traits.fields:
        members["__eq__"] = lambda self, other: isinstance(other, type(self)) and key(self) == key(other)
        members["__hash__"] = lambda self: hash(key(self))
    members |= dict.fromkeys(_SEEN_BY_OPERATORS.intersection(traits.special_methods), refuse)
    return _StandIn(short, bases, members)


def _make_instance(name: str, traits: Traits) -> object:
    return object.__new__(plain_class(name, (object,), traits))


class Interface(type):
    """A TorchScript interface: its instances are those of the classes that implement it."""

    implementations: list[type]

    def __subclasscheck__(cls, other: type) -> bool:
        return other is cls or other in cls.implementations

    def __instancecheck__(cls, instance: object) -> bool:
        return type(instance) in cls.implementations
