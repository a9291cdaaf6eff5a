"""What `script` and `freeze` make of a live module: another module of the same library."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar

from opscript.jit import frontend
from opscript.jit.frontend.assumptions import base_class, is_module
from opscript.jit.modules.live import LiveFunction, LiveProgram
from opscript.jit.modules.module import Module
from opscript.jit.modules.snapshots import exported_names, method_names, snapshot_module
from opscript.jit.runtime.function import ScriptFunction, check_backend

AnyModule = TypeVar("AnyModule")


class ScriptModule:
    """The base of scripted and frozen modules. They have `save`, and `graph` and the like from their `forward`."""

    __slots__ = ()
    __scripts_its_base__ = True
    forward: ScriptFunction

    def __getattr__(self, name: str) -> Any:
        """The module's own attributes of these names come first."""
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            if name == "save":
                return functools.partial(ScriptFunction.save, self)
            if name not in ("graph", "code", "schema", "signature", "explain", "profile"):
                raise
        return getattr(self.forward, name)


class _Methods(dict[str, LiveFunction]):
    """They are tied to one module, so a copy of that makes its own."""

    def __deepcopy__(self, memo: object) -> _Methods:
        return _Methods()


class _Scripted(ScriptModule):
    """An instance has the very `__dict__` of the module that it was made from, and so all its state and its hooks."""

    __slots__ = ()
    __backend__: ClassVar[str]
    __original__: ClassVar[type]
    __scripts_its_base__ = True

    def __reduce_ex__(self, protocol: Any) -> tuple[object, ...]:
        plain = sharing(self.__original__, self)
        original = vars(self.__original__).get("__pickled_as__", self.__original__)  # if it has no name to import
        return (_blank, (original, self.__backend__), *plain.__reduce_ex__(max(protocol, 2))[2:])


def _blank(original: type, backend: str) -> object:
    """Stored pickles name this function. The methods are scripted when first used."""
    return object.__new__(_scripted_class(original, backend))


def sharing(cls: type, module: object) -> Any:
    """An instance of the class that has the module's own `__dict__`."""
    made: object = object.__new__(cls)
    object.__setattr__(made, "__dict__", vars(module))
    return made


class _ScriptedMethod:
    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, cls: type | None = None) -> Any:
        if module is None:
            return self
        return _methods_of(module).get(self.name) or getattr(module.__original__, self.name).__get__(module)

    def __set__(self, module: object, value: object) -> None:
        vars(module)[self.name] = value


def _methods_of(module: Any) -> _Methods:
    slot = type(module).__methods__
    try:
        methods: _Methods = slot.__get__(module)
    except AttributeError:
        slot.__set__(module, methods := _Methods())
    if not methods and (names := method_names(module)):
        sources = [frontend.Method(module, name) for name in names]
        methods.update(zip(names, LiveProgram(sources, module.__backend__).functions))
    return methods


_CLASSES: weakref.WeakValueDictionary[tuple[int, str], type] = weakref.WeakValueDictionary()


def _scripted_class(original: type, backend: str) -> type:
    if (cls := _CLASSES.get((id(original), backend))) is None:
        members: dict[str, object] = {name: _ScriptedMethod(name) for name in ("forward", *exported_names(original))}
        members |= {"__slots__": ("__methods__",), "__module__": original.__module__, "__scripts_its_base__": True}
        members |= {"__backend__": backend, "__original__": original}
        cls = _CLASSES[id(original), backend] = type(original)(original.__name__, (_Scripted, original), members)
    return cls


def script_module(module: AnyModule, backend: str) -> AnyModule:
    check_backend(backend)
    if isinstance(module, _Frozen):
        return module
    scripted: AnyModule = sharing(_scripted_class(getattr(type(module), "__original__", type(module)), backend), module)
    _methods_of(scripted)
    return scripted


class _Frozen(ScriptModule):
    """A module with no state of its own, around a snapshot whose methods and attributes it offers."""

    __slots__ = ()
    _snapshot: Module

    def __getattr__(self, name: str) -> Any:
        if "_snapshot" in vars(self) and not name.startswith("_") and hasattr(self._snapshot, name):
            return getattr(self._snapshot, name)
        return super().__getattr__(name)

    def __reduce__(self) -> tuple[object, ...]:
        return _frozen, (base_class(self), self._snapshot)


@functools.cache
def _frozen_class(base: type) -> type:
    return type("FrozenModule", (_Frozen, base), {})


def _frozen(base: type, snapshot: Module) -> object:
    """Stored pickles name this function."""
    frozen = _frozen_class(base)().train(vars(snapshot)["training"])
    frozen._snapshot = snapshot
    if "forward" in snapshot.__layout__.methods:
        frozen.forward = snapshot.__call_target__
    return frozen


def freeze(mod: object, preserved_attrs: Iterable[str] | None = None, optimize_numerics: bool = True) -> Any:
    """A copy of a module whose weights and mode are constants, so that they can be folded and packed.

    Every attribute is preserved. `preserved_attrs` may name methods to script besides the exported ones.
    """
    if isinstance(mod, Module | _Frozen):
        return copy.deepcopy(mod)
    if not is_module(mod):
        raise TypeError(f"freeze takes a module, not {type(mod).__name__}")
    extra = [name for name in preserved_attrs or () if callable(getattr(type(mod), name, None))]
    return _frozen(base_class(mod), snapshot_module(mod, getattr(mod, "__backend__", "native"), True, extra))


def saved_form(module: Any) -> Module:
    return module._snapshot if isinstance(module, _Frozen) else snapshot_module(module, module.__backend__)
