"""Giving results to a caller in C, and a stateful model's new state to its handle. Each tensor is contiguous."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np

from opscript import types
from opscript.codegen.native import llvm
from opscript.codegen.native.emit import dlpack
from opscript.codegen.native.emit.frame import Frame
from opscript.codegen.native.expressions import Expr, Unsupported, cast, constant
from opscript.codegen.native.hosts.c import state, tensors
from opscript.codegen.native.llvm import NULL, Val, i64
from opscript.codegen.native.plan import (
    ArrayResult,
    ListResult,
    ObjectResult,
    Plan,
    Result,
    Return,
    SequenceResult,
    Storage,
    all_steps,
    as_size,
    dense_strides,
)
from opscript.codegen.native.plan.values import leaves
from opscript.ops.library.c_types import c_type, field_offsets
from opscript.types import Type, dtypes, sizes
from opscript.types.sizes import Size, Symbol

NUMBER_DTYPES: dict[Type, dtypes.DType] = {
    types.BOOL: dtypes.BOOL,
    types.INT: dtypes.INT64,
    types.FLOAT: dtypes.FLOAT64,
}
_ITEM = Symbol("$item")


class Results:
    """The plan returns a tuple: a value for each of `returns`, then one for each attribute of the state."""

    def __init__(self, plan: Plan, frame: Frame, call: Val, places: Val, handle: Val, returns: Sequence[Type]) -> None:
        self.f, self.frame, self.plan, self.returns = frame.f, frame, plan, returns
        self._call, self._places, self._handle = call, places, handle
        self.private_call = state.private_call(self.f)  # what it holds is freed as the call ends
        self._made: dict[Storage, tuple[Val, tuple[Size, ...]]] = {}  # a slot for each DLTensor, and its shape
        self._given: set[Storage] = set()
        self.state: list[Storage | None] = []  # the tensors that the handle held as the call began

    def create(self, storage: Storage) -> None:
        """With the shape under which it is returned, if that needs no copy. Otherwise it is only a temporary."""
        returns = [step.value for step in all_steps(self.plan.steps) if isinstance(step, Return)]
        given = [item for each in returns for item in _items(each)[: len(self.returns)]]
        views = [leaf for item in given for leaf in leaves(item) if isinstance(leaf, ArrayResult)]
        known = sizes.symbols(storage.count)
        for view in views:
            covers = view.storage is storage and view.offset == 0 and sizes.product(view.shape) == storage.count
            if covers and tensors.is_dense(view) and all(sizes.symbols(size) <= known for size in view.shape):
                tensor = tensors.allocate(self.frame, self._call, storage.dtype, view.shape)
                self._made[storage] = self.f.variable(tensor).pointer, view.shape
                break
        else:
            tensor = tensors.allocate(self.frame, self.private_call, storage.dtype, storage.shape)
        self.frame.set(storage, self.f.load("ptr", tensor, dlpack.DATA))

    def give(self, value: Result) -> None:
        f, items, count = self.f, _items(value), len(self.returns)
        self._given = set()
        for position, (type_, item) in enumerate(zip(self.returns, items)):
            self._store(type_, item, f.load("ptr", self._places, 8 * position))
        if items[count:]:
            self._update_state(items[count:])

    def _update_state(self, attributes: Sequence[Result]) -> None:
        """All the memory is had before anything changes, so that a call which fails leaves the state as it was."""
        f, earlier = self.f, self.f.load("ptr", self.private_call, dlpack.ALLOCATIONS)
        changes: list[tuple[int, type, Val]] = []
        for position, item in enumerate(attributes):
            match item:
                case ArrayResult(storage) if item.is_whole and storage is self.state[position]:
                    continue
                case ArrayResult():
                    changes.append((position, np.ndarray, tensors.copy(self.frame, self.private_call, item)))
                case ObjectResult(None):
                    changes.append((position, type(None), NULL))
                case Expr() | ObjectResult(bool() | int() | float()):
                    number = _as_number(item)
                    word = f.convert("zext", self.frame.emitter().value(number), llvm.memory_type(number.dtype))
                    changes.append((position, type(number.dtype.type().item()), word))
                case _:
                    raise Unsupported("the state of a model in C holds only tensors, numbers and None")
        f.store(earlier, self.private_call, dlpack.ALLOCATIONS)  # the handle owns the new tensors
        for position, cls, word in changes:
            state.assign(f, state.slot(f, self._handle, position), cls, word)

    def _store(self, type_: Type, value: Result, place: Val) -> None:
        f, present = self.f, types.without(type_, types.NONE)
        if isinstance(value, ObjectResult) and value.value is None:
            f.store(NULL, place)
        elif present != type_ and not _is_pointer(present):
            f.store(cell := self._scratch(i64(_bytes_of(present))), place)
            self._store(present, value, cell)
        elif present in NUMBER_DTYPES:
            number = cast(_as_number(value), NUMBER_DTYPES[present])
            f.store(f.convert("zext", self.frame.emitter().value(number), llvm.memory_type(number.dtype)), place)
        else:
            self._store_object(present, value, place)

    def _store_object(self, type_: Type, value: Result, place: Val) -> None:
        f = self.f
        match value:
            case ArrayResult():
                f.store(self._tensor(value), place)
            case ListResult():
                self._store_list(value, place)
            case ObjectResult(str(text)):
                f.store(f.module.string(text), place)
            case ObjectResult(tuple(items) | list(items)):
                self._store_object(type_, SequenceResult(tuple, tuple(map(ObjectResult, items))), place)
            case SequenceResult(_, items) if isinstance(type_, types.TupleType):
                for item_type, item, offset in zip(type_.items, items, field_offsets(type_)):
                    self._store(item_type, item, f.offset(place, offset))
            case SequenceResult(_, items):
                (item_type,) = type_.children
                first = self._start_list(place, i64(len(items)), _bytes_of(item_type))
                for position, item in enumerate(items):
                    self._store(item_type, item, f.offset(first, position * _bytes_of(item_type)))
            case _:
                raise Unsupported(f"a library cannot return this {type_}")

    def _tensor(self, view: ArrayResult) -> Val:
        slot, shape = self._made.get(view.storage, (None, None))
        is_the_one_made = (view.shape, view.offset) == (shape, 0) and tensors.is_dense(view)
        if slot is None or not is_the_one_made or view.storage in self._given:
            return tensors.copy(self.frame, self._call, view)
        self._given.add(view.storage)
        return self.f.load("ptr", slot)

    def _scratch(self, size: Val) -> Val:
        self.frame.set(_ITEM, size)
        return self.f.load("ptr", tensors.allocate(self.frame, self._call, dtypes.UINT8, [as_size(_ITEM)]), dlpack.DATA)

    def _start_list(self, place: Val, count: Val, item_bytes: int) -> Val:
        self.f.store(first := self._scratch(self.f.binary("mul", count, item_bytes)), place)
        self.f.store(count, place, 8)
        return first

    def _store_list(self, items: ListResult, place: Val) -> None:
        f, storage, length, shape = self.f, items.storage, items.length, items.item_shape
        count = self.frame.emitter().size(length)
        if shape is None:
            first = self._start_list(place, count, storage.dtype.itemsize)
            f.copy(first, self.frame.pointer(storage), f.binary("mul", count, storage.dtype.itemsize))
            return
        first = self._start_list(place, count, 8)
        with f.count(i64(0), count) as index:
            self.frame.set(_ITEM, index)
            item = ArrayResult(storage, shape, dense_strides(shape), as_size(_ITEM) * sizes.product(shape))
            f.store(tensors.copy(self.frame, self._call, item), f.offset(first, index, "ptr"))


def _items(value: Result) -> Sequence[Result]:
    """A tuple of constants is itself a constant."""
    if isinstance(value, ObjectResult) and isinstance(value.value, tuple):
        return list(map(ObjectResult, value.value))
    assert isinstance(value, SequenceResult)
    return value.items


def _as_number(value: Result) -> Expr:
    if isinstance(value, Expr):
        return value
    assert isinstance(value, ObjectResult) and isinstance(value.value, int | float)
    if isinstance(value.value, int) and not -(2**63) <= value.value < 2**63:
        raise Unsupported("it returns an int of over 64 bits")
    return constant(value.value, NUMBER_DTYPES[types.type_of(value.value)])


def _is_pointer(type_: Type) -> bool:
    return (found := c_type(type_)) is not None and found.is_pointer


def _bytes_of(type_: Type) -> int:
    found = c_type(type_)
    assert found is not None
    return ctypes.sizeof(found.storage)
