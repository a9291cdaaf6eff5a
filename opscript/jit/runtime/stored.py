"""Graphs and the constants of native code in the cache.

They are pickles that name nothing: each class or function is a place in a fixed list, and each array a view of a block.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import io
import json
import pickle
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import NoReturn

import numpy as np

from opscript import types
from opscript.codegen.native.runtime import cache, keys
from opscript.errors import OutOfMemory, Span
from opscript.ir import Block, Exit, Graph, Kind, Node, Value
from opscript.ir.collector import collector_paused
from opscript.types import Array, dtypes, kinds, sizes
from opscript.types.dtypes import DType
from opscript.types.memory import address_of, owner_of
from opscript.types.quantization import quantization_of
from opscript.types.values import NamedResult

_CODES = "?bBhHiIlLqQefdFD"
_PLAIN = frozenset({type(None), bool, int, float, str, bytes, tuple, list, dict, frozenset})
_RECORDS = (
    *(complex, range, slice, Span, Value, Node, Block, Graph, sizes.Sym, sizes.Symbol, sizes.Apply),
    *(kinds.TensorType, kinds.ArrayType, kinds.TupleType, kinds.GenericType, kinds.UnionType, kinds.ClassType),
    *(each for _, each in sorted(vars(builtins).items()) if isinstance(each, type) and issubclass(each, Exception)),
    OutOfMemory,
)
_VOCABULARY = (
    *(*_RECORDS, *Kind, *Exit, *kinds.ATOMIC_TYPES.values(), bool, int, float, str, tuple, list, Ellipsis),
    *(np.ndarray, np.asarray, *(np.dtype(code).type for code in _CODES)),
)


class NotStorable(Exception):
    """Another process could not make such an object."""


def store(key: str, value: object, known: Sequence[object] = ()) -> None:
    """Whoever recalls it has objects of their own in place of those that are `known`, and views of their arrays."""
    if entry := _pickled(value, known):
        cache.write(key, *entry)


def stored_copy(key: str, value: object, is_valid: Callable[[], bool]) -> object:
    """Store it if it `is_valid`, and recall it at once."""
    entry = _pickled(value, ())
    return entry and _unpickled(cache.write_and_map(key, *entry, is_valid), ())


def recall(key: str, known: Sequence[object] = ()) -> object:
    """None if nothing is stored."""
    return _unpickled(cache.read_entry(key), known)


def _pickled(value: object, known: Sequence[object]) -> cache.Entry | None:
    pickler = _Pickler(file := io.BytesIO(), known)
    try:
        pickler.dump(value)
    except (NotStorable, RecursionError):
        return None
    return cache.Entry(file.getvalue(), pickler.blocks) if keys.is_current() else None


def _unpickled(entry: cache.Entry | None, known: Sequence[object]) -> object:
    with collector_paused():
        return entry and _Unpickler(entry, known).load()


def plain_signature(signature: inspect.Signature) -> tuple[list[str], dict[str, object]]:
    """The names and the defaults of one whose parameters can all be given by position or by name."""
    parameters = signature.parameters
    return list(parameters), {name: each.default for name, each in parameters.items() if each.default is not each.empty}


def signature_of(names: Sequence[str], defaults: Mapping[str, object]) -> inspect.Signature:
    kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
    return inspect.Signature([inspect.Parameter(name, kind, default=defaults.get(name, empty)) for name in names])


def dtype_name(dtype: DType) -> str:
    """It tells `long` from `long long`, as native code does."""
    if dtype.isnative and dtype.char in _CODES and dtype.isbuiltin < 2:
        return dtype.char
    if dtype.isnative and dtype.name in dtypes.IN_ML_DTYPES:
        return dtype.name
    if quantization_of(dtype):
        return json.dumps(dtype.descr)
    raise NotStorable


@functools.lru_cache(maxsize=1024)
def _dtype_named(name: str) -> DType:
    if name.startswith("["):
        return np.dtype(list(map(tuple, json.loads(name))))
    return dtypes.named(name) if name in dtypes.IN_ML_DTYPES else np.dtype(name)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, known: Sequence[object]) -> None:
        super().__init__(file, 4)
        self.blocks: list[Array] = []
        places = list(enumerate([*_VOCABULARY, *known]))[::-1]
        self._places = {id(each): place for place, each in places}
        # For each owner of memory: an array in it, and that array's place. Those of blocks are below zero.
        self._anchors = {id(owner_of(each)): (each, place) for place, each in places if type(each) is np.ndarray}

    def persistent_id(self, value: object) -> object:
        if id(value) in self._places and (type(value) not in _PLAIN or type(value) in (tuple, list, dict)):
            return self._places[id(value)]
        if type(value) in _PLAIN or type(value) in _RECORDS:
            return None
        match value:
            case np.ndarray() if type(value) is np.ndarray:
                return "array", id(value), *self._locate(value), *_layout(value)
            case np.dtype():
                return "dtype", dtype_name(value)
            case np.generic():
                return "scalar", dtype_name(value.dtype), value.tobytes()
            case type() if issubclass(value, NamedResult):
                return "class", value._fields  # type: ignore[attr-defined]
            case functools.partial() if value.func is tuple.__new__:
                return "maker", *value.args
        raise NotStorable

    def _locate(self, array: Array) -> tuple[int, int]:
        if id(owner := owner_of(array)) not in self._anchors:
            if not owner.flags.forc or owner.dtype.hasobject:
                raise NotStorable
            self.blocks.append(owner.reshape(-1, order="A").view(np.uint8))
            self._anchors[id(owner)] = owner, -len(self.blocks)
        anchor, place = self._anchors[id(owner)]
        return place, address_of(array) - address_of(anchor)


def _layout(array: Array) -> tuple[object, ...]:
    return dtype_name(array.dtype), array.shape, array.strides, array.flags.writeable


class _Unpickler(pickle.Unpickler):
    def __init__(self, entry: cache.Entry, known: Sequence[object]) -> None:
        super().__init__(io.BytesIO(entry.data))
        self._objects = [*_VOCABULARY, *known, *entry.blocks[::-1]]
        self._arrays: dict[int, Array] = {}

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"an entry of the cache names {module}.{name}")

    def persistent_load(self, reference: object) -> object:
        match reference:
            case int():
                return self._objects[reference]
            case "array", int(identity), int(place), int(offset), str(dtype), tuple(shape), tuple(strides), writes:
                if identity not in self._arrays:
                    self._arrays[identity] = self._view(place, offset, _dtype_named(dtype), shape, strides)
                    self._arrays[identity].flags.writeable &= bool(writes)
                return self._arrays[identity]
            case "dtype", str(name):
                return _dtype_named(name)
            case "scalar", str(name), bytes(data):
                return np.frombuffer(data, _dtype_named(name))[0]
            case "class", tuple(fields):
                return types.named_tuple_class(fields)
            case "maker", type() as cls:
                return functools.partial(tuple.__new__, cls)
        raise pickle.UnpicklingError("an entry of the cache holds an unknown kind of reference")

    def _view(self, place: int, offset: int, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
        anchor = self._objects[place]
        assert isinstance(anchor, np.ndarray)
        if 0 in shape:
            return np.empty(shape, dtype)
        if place < 0:
            return np.ndarray(shape, dtype, anchor, offset, strides)
        data = address_of(anchor) + offset, not anchor.flags.writeable
        interface = {"version": 3, "typestr": f"|V{dtype.itemsize}", "data": data, "shape": shape, "strides": strides}
        return np.asarray(SimpleNamespace(__array_interface__=interface, base=anchor)).view(dtype)
