"""Keep a loaded model constant wherever its code allows, so that compiled code can rely on it.

Everything starts frozen. Methods are compiled on first use, and each thaws what it turns out to change.
Whenever that happens, or Python assigns to what is frozen, the code made so far is dropped.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from opscript import forks
from opscript.codegen.native.runtime import cache
from opscript.cuda.arrays import CudaArray
from opscript.jit.modules.tracking import is_loaded_module
from opscript.jit.modules.writes import Writes
from opscript.jit.runtime.function import ScriptFunction
from opscript.types import Array
from opscript.types.containers import CONTAINER_CLASSES, items_of, reachable

_Tensor = np.ndarray | CudaArray


def _refuse(*_: object, **__: object) -> NoReturn:
    raise TypeError("this attribute is compiled into the model: assign a changed copy in place of changing it")


class FrozenList(list[Any]):
    """As a read-only array does, it refuses a change that compiled code would not see."""

    append = clear = extend = insert = pop = remove = reverse = sort = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class FrozenDict(dict[Any, Any]):
    clear = pop = popitem = setdefault = update = __setitem__ = __delitem__ = __ior__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _rebuilder(is_frozen: bool, change: Callable[[Any], object] = lambda array: array) -> Callable[[Any], Any]:
    """Gives values new containers, frozen or plain, and applies `change` to each array. What was shared still is."""
    made: dict[int, tuple[Any, Any]] = {}

    def fresh(value: Any) -> object:
        if isinstance(value, _Tensor):
            return change(value)
        if isinstance(value, dict):
            return (FrozenDict if is_frozen else dict)((key, rebuild(item)) for key, item in value.items())
        if isinstance(value, list):
            return (FrozenList if is_frozen else list)([rebuild(item) for item in value])
        return tuple.__new__(type(value), [rebuild(item) for item in value])

    def rebuild(value: object) -> Any:
        if not isinstance(value, _Tensor | dict | list | tuple):
            return value
        if id(value) not in made:
            made[id(value)] = value, fresh(value)
        return made[id(value)][1]

    return rebuild


def _own_copy(array: Array) -> Array:
    return array.astype(array.dtype.newbyteorder("="))


def parts_of(*values: object, stop: Callable[[Any], bool] = lambda _: False) -> Iterator[Any]:
    """Every array, container and loaded object that can be reached, once each, without going into `stop`."""
    return reachable(values, lambda value: () if stop(value) else _inside(value))


def _inside(value: Any) -> Iterable[object] | None:
    if isinstance(value, CONTAINER_CLASSES):
        return items_of(value)
    if hasattr(type(value), "__layout__"):
        return [vars(value).get(name) for name in value.__layout__.attributes]
    return () if isinstance(value, _Tensor) else None


def _memory(part: object) -> object:
    """What a write to this part changes. Arrays on one storage share it."""
    return part.base if isinstance(part, _Tensor) and part.base is not None else part


class Model:
    """What the objects from one file share: a backend, the functions made so far, and what is thawed."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.roots: list[Any] = []
        self.missing_operators: set[str] = set()
        self.find_missing: Callable[[], set[str]] = set  # looks through the code that is not compiled yet
        self.lock = forks.new_lock()
        self._functions: weakref.WeakSet[ScriptFunction] = weakref.WeakSet()
        self._written: dict[int, Any] = {}

    def freeze(self, *roots: object) -> None:
        """End the loading, during which `__setstate__` may write anywhere."""
        self.roots += roots
        frozen = _rebuilder(True)
        for module in self._modules():
            type(module).__frozen_attributes__ = frozenset(module.__layout__.attributes)
            for name in module.__layout__.attributes.keys() & vars(module).keys():
                vars(module)[name] = frozen(vars(module)[name])
        self._thaw(set(), ())

    def track(self, function: ScriptFunction) -> None:
        """Account for what a new function changes."""
        with self.lock:
            self._functions.add(function)
            if self._thaw_for([function]):
                self.refresh()
            self._mark_constants([function])

    def assign(self, owner: object, name: str, value: object) -> None:
        """Set a frozen attribute. Arrays are copied, since the caller could change its own."""
        with self.lock:
            vars(owner)[name] = _rebuilder(True, _own_copy)(value)
            self._thaw(set(), ())
            self.refresh()

    def replace(self, arrays: Mapping[int, object]) -> None:
        """Put other arrays in the place of those with these ids, wherever a module holds them."""
        with self.lock:
            frozen, plain = (_rebuilder(is_frozen, lambda old: arrays.get(id(old), old)) for is_frozen in (True, False))
            for module in self._modules():
                for name in module.__layout__.attributes.keys() & vars(module).keys():
                    rebuild = frozen if name in module.__frozen_attributes__ else plain
                    if any(id(part) in arrays for part in parts_of(vars(module)[name], stop=is_loaded_module)):
                        vars(module)[name] = rebuild(vars(module)[name])
            self._thaw(set(), ())
            self.refresh()

    def refresh(self) -> None:
        """Drop all compiled code, because something that it relies on has changed."""
        with self.lock:
            while self._thaw_for(self._functions):
                pass
            self._mark_constants(self._functions)
            for function in self._functions:
                function.recompile()

    def _modules(self) -> list[Any]:
        return list(filter(is_loaded_module, parts_of(*self.roots)))

    def _thaw_for(self, functions: Iterable[ScriptFunction]) -> bool:
        writes = Writes(self._modules())
        for function in functions:
            writes.call(function.graph)
        assigned = {(cls, name) for cls, name in writes.assigned if name in getattr(cls, "__frozen_attributes__", ())}
        written = [each for each in parts_of(*writes.written.values(), stop=is_loaded_module) if self._can_thaw(each)]
        if assigned or written:
            self._thaw(assigned, written)
        return bool(assigned or written)

    def _can_thaw(self, part: object) -> bool:
        return isinstance(part, _Tensor | FrozenList | FrozenDict) and id(_memory(part)) not in self._written

    def _thaw(self, assigned: set[tuple[type, str]], written: Iterable[object]) -> None:
        """Thaw these, and then every attribute that shares memory with something thawed."""
        everything = list(parts_of(*self.roots))
        objects = [each for each in everything if hasattr(type(each), "__layout__") and not is_loaded_module(each)]
        slots = [
            (module, name, list(parts_of(vars(module)[name], stop=is_loaded_module)))
            for module in filter(is_loaded_module, everything)
            for name in module.__layout__.attributes.keys() & vars(module).keys()
        ]
        # What the model no longer holds must not be kept alive.
        alive = {id(_memory(part)) for part in everything}
        self._written = {key: memory for key, memory in self._written.items() if key in alive}
        news = [*written, *parts_of(*objects, stop=is_loaded_module)]
        while True:
            self._written |= {id(_memory(part)): _memory(part) for part in news if self._can_thaw(part)}
            for module, name, parts in slots:
                if (type(module), name) in assigned or any(id(_memory(part)) in self._written for part in parts):
                    type(module).__frozen_attributes__ -= {name}
            loose = [parts for module, name, parts in slots if name not in module.__frozen_attributes__]
            if not (news := [part for parts in loose for part in parts if self._can_thaw(part)]):
                break
        plain = _rebuilder(False)
        for module, name, parts in slots:
            if name not in module.__frozen_attributes__ and any(isinstance(p, FrozenList | FrozenDict) for p in parts):
                vars(module)[name] = plain(vars(module)[name])
        for memory in self._written.values():
            cache.unsettle(memory)
        for array in everything:
            if isinstance(array, _Tensor) and array.flags.writeable != (id(_memory(array)) in self._written):
                array.flags.writeable = not array.flags.writeable

    def _mark_constants(self, functions: Iterable[ScriptFunction]) -> None:
        for graph in {callee for function in functions for callee in function.graph.callees()}:
            for node in graph.nodes():
                if "frozen" in node.attributes:
                    node.attributes["frozen"] = id(_memory(node.attributes["value"])) not in self._written
