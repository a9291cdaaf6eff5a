"""Handing a failure to Python. Native code writes a few words, and Python rebuilds the graph's values from them."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import cast

import numpy as np

from opscript.codegen.native import llvm
from opscript.codegen.native.emit.frame import Frame
from opscript.codegen.native.expressions import Expr, of_size, parts
from opscript.codegen.native.hosts.cpython import api as py
from opscript.codegen.native.llvm import NULL, Val
from opscript.codegen.native.plan import (
    ArrayResult,
    BlankResult,
    Failure,
    Home,
    ListResult,
    ObjectResult,
    RangeResult,
    Result,
    SequenceResult,
    Storage,
    as_size,
)
from opscript.codegen.native.plan.values import leaves, sizes_in
from opscript.ir import Value
from opscript.types import Array, sizes
from opscript.types.sizes import Size

# Gets each failure with the values at its place. Raises the program's error, or returns the result of the call.
TakeOver = Callable[[Sequence[tuple[Failure, dict[Value, object]]]], object]

_WORD = 8


class FailureSite:
    """One place in the code where it may fail. Calling it with the address of its words ends the call."""

    def __init__(self, failures: Sequence[Failure], take_over: TakeOver) -> None:
        self._failures, self._take_over = failures, take_over
        results = [leaf for each in failures for result in (each.state or {}).values() for leaf in leaves(result)]
        symbols = sorted({symbol for result in results for size in sizes_in(result) for symbol in sizes.symbols(size)})
        self.symbols = {symbol: of_size(as_size(symbol)) for symbol in symbols}
        numbers = [part for result in results if isinstance(result, Expr) for part in parts(result)]
        self.numbers = list(dict.fromkeys([*self.symbols.values(), *numbers]))
        self.storages = list(dict.fromkeys(storage for each in failures for storage in each.storages()))

    def __call__(self, address: int) -> object:
        return self._take_over(self.candidates(Reader(self, address)))

    def candidates(self, reader: Reader) -> list[tuple[Failure, dict[Value, object]]]:
        states = [{value: reader.read(found) for value, found in (each.state or {}).items()} for each in self._failures]
        return list(zip(self._failures, states))


class FailureSites:
    """All the sites of a function. They share one buffer of words, and one call into Python."""

    def __init__(self, frame: Frame, objects: py.Objects) -> None:
        self.f, self.frame, self.objects = frame.f, frame, objects
        self._label, self._buffer, self._length = self.f.label(), Val("ptr", "%failure.words"), 0
        self._site = self.f.variable(NULL)
        self._has_sites = False

    def add(self, site: FailureSite) -> None:
        f, emitter = self.f, self.frame.emitter()
        words = [f.convert("zext", emitter.value(each), llvm.memory_type(each.dtype)) for each in site.numbers]
        words += [self.objects.array_of(s) if s.is_external else self.frame.pointer(s) for s in site.storages]
        for position, word in enumerate(words):
            f.store(word, self._buffer, _WORD * position)
        self._length, self._has_sites = max(self._length, len(words)), True
        self._site.set(self.objects.constant(site))
        f.jump(self._label)

    def place(self, hold_gil: Callable[[], None], result: Val, leave: str) -> None:
        if not self._has_sites:
            return
        f = self.f
        f.slots.append(f"{self._buffer.text} = alloca [{self._length} x i64]")
        f.place(self._label)
        hold_gil()
        address = self.objects.own(self.objects.number(f.convert("ptrtoint", self._buffer, "i64")))
        f.store(f.call("ptr", "PyObject_CallOneArg", self._site.get(), address), result)
        f.jump(leave)


class Reader:
    def __init__(self, site: FailureSite, address: int) -> None:
        self._words = {key: address + _WORD * at for at, key in enumerate([*site.numbers, *site.storages])}
        self._symbols: dict[sizes.Symbol, int] = {s: int(self._number(each)) for s, each in site.symbols.items()}
        self._owners: dict[Storage, Array] = {}
        self._lists: dict[Storage | Value, list[object]] = {}

    def _number(self, expr: Expr) -> float:
        number: float = np.frombuffer(ctypes.string_at(self._words[expr], expr.dtype.itemsize), expr.dtype).item()
        return number

    def _ints(self, formulas: Sequence[Size]) -> tuple[int, ...]:
        return tuple(sizes.evaluate(formula, self._symbols) for formula in formulas)

    def read(self, result: Result) -> object:
        match result:
            case Expr(op="complex"):
                return complex(*map(self._number, result.args))
            case Expr():
                return self._number(result)
            case ArrayResult():
                return self._view(result).copy("K") if result.has_gaps else self._view(result)
            case BlankResult(dtype, shape):
                return [None] * self._ints(shape)[0] if dtype is None else np.empty(self._ints(shape), dtype)
            case ListResult(storage):
                if storage not in self._lists:
                    self._lists[storage] = self._items(result)
                return self._lists[storage]
            case SequenceResult(cls, items, identity):
                found = list(map(self.read, items))
                if identity is not None:
                    return self._lists.setdefault(identity, found)
                return found if cls is list else tuple.__new__(cls, found)
            case RangeResult():
                return range(*self._ints(result))
            case ObjectResult(value):
                return value

    def _items(self, items: ListResult) -> list[object]:
        length, *shape = self._ints([items.length, *(items.item_shape or ())])
        if items.joined_along is not None:  # only their number and what they make together are ever asked
            whole = self._copy(items.storage, math.prod(shape)).reshape(shape)
            return [np.moveaxis(whole[:0] if at else whole, 0, items.joined_along) for at in range(length)]
        rows = self._copy(items.storage, length * math.prod(shape)).reshape(length, *shape)
        return rows.tolist() if items.item_shape is None else [np.array(row) for row in rows]

    def _copy(self, storage: Storage, count: int) -> Array:
        """Of memory that is given back when the call ends."""
        copy = np.empty(count, storage.dtype)
        ctypes.memmove(copy.ctypes.data, ctypes.c_void_p.from_address(self._words[storage]), copy.nbytes)
        return copy

    def _owner(self, storage: Storage) -> Array:
        if storage.is_external:
            return cast(Array, ctypes.py_object.from_address(self._words[storage]).value)
        if storage.home is Home.FROZEN and storage.array is not None:
            return storage.array
        return self._copy(storage, math.prod(self._ints(storage.shape)))

    def _view(self, view: ArrayResult) -> Array:
        storage = view.storage
        if storage not in self._owners:
            self._owners[storage] = self._owner(storage)
        owner, itemsize = self._owners[storage], storage.dtype.itemsize
        if storage.is_external and view.is_whole:
            return owner
        (offset,) = self._ints([view.offset * itemsize])
        interface = {
            "version": 3,
            "typestr": storage.dtype.str,
            "data": (owner.ctypes.data + offset, not owner.flags.writeable),
            "shape": self._ints(view.shape),
            "strides": self._ints([stride * itemsize for stride in view.strides]),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, base=owner)).view(storage.dtype)
