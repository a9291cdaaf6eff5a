"""What generated code knows of CPython's and NumPy's objects, and the references that a call owns."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from opscript.codegen.native.emit.frame import Frame
from opscript.codegen.native.hosts.cpython.context import BROKEN_ASSUMPTIONS
from opscript.codegen.native.llvm import NULL, TRUE, Val, i32, i64
from opscript.codegen.native.plan import Storage
from opscript.types.dtypes import DType

# Byte offsets in the structs, which both projects keep stable on 64-bit builds with a GIL.
TYPE, LENGTH, FLOAT_VALUE, LIST_ITEMS = 8, 16, 16, 24
TUPLE_ITEMS = tuple.__basicsize__
ARRAY_DATA, ARRAY_RANK, ARRAY_SHAPE, ARRAY_STRIDES, ARRAY_DESCR, ARRAY_FLAGS = 16, 24, 32, 40, 56, 64
DESCR_BYTE_ORDER, DESCR_TYPE_NUMBER = 26, 28
CONTIGUOUS, ALIGNED, WRITEABLE = 0x1, 0x100, 0x400

# Every exit merges every owned reference, which takes LLVM quadratic time. So most of them stay in one array.
_MAX_OWNED_IN_REGISTERS = 8
_SPILLED = Val("ptr", "%owned")


class Objects:
    """The references that a call holds. All are dropped when it ends, however it ends."""

    array_class: type = np.ndarray
    struct_class: type = np.ndarray

    def __init__(self, frame: Frame, context: Val) -> None:
        self.f, self.frame, self._context = frame.f, frame, context
        self.constants: list[object] = [*[None] * BROKEN_ASSUMPTIONS, {}]
        self.error = self.f.label()  # an exception is set
        self._owned: list[Val] = []
        self._spilled: list[str] = []  # the instructions that name further slots
        self._positions: dict[int, int] = {}
        self._arrays: dict[Storage, Val] = {}

    def context_item(self, position: int) -> Val:
        return self.f.load("ptr", self.f.load("ptr", self._context, LIST_ITEMS), 8 * position)

    def constant(self, value: object) -> Val:
        """A borrowed reference to an object that exists now. Its address stays out of the code, which is cached."""
        if id(value) not in self._positions:
            self._positions[id(value)] = len(self.constants)
            self.constants.append(value)
        return self.context_item(self._positions[id(value)])

    def is_a(self, value: Val, cls: type) -> Val:
        return self.f.compare("eq", self.f.load("ptr", value, TYPE), self.constant(cls))

    def retain(self, value: Val) -> Val:
        self.f.call("void", "Py_IncRef", value)
        return value

    def slot(self) -> Val:
        if len(self._owned) < _MAX_OWNED_IN_REGISTERS:
            self._owned.append(self.f.slot("ptr", "null"))
            return self._owned[-1]
        name = f"{_SPILLED.text}.{len(self._spilled)}"
        self._spilled.append(f"{name} = getelementptr ptr, {_SPILLED}, i64 {len(self._spilled)}")
        return Val("ptr", name)

    def own(self, value: Val, slot: Val | None = None) -> Val:
        """Take over a new reference, or leave with the error that left it null."""
        slot = slot or self.slot()
        self._drop(slot)
        self.f.store(value, slot)
        self.f.jump_if(self.f.compare("eq", value, NULL), self.error)
        return value

    def _drop(self, slot: Val) -> None:
        held = self.f.load("ptr", slot)
        with self.f.when(self.f.compare("ne", held, NULL)):
            self.f.call("void", "Py_DecRef", held)

    def drop_all(self) -> None:
        f = self.f
        for slot in self._owned:
            self._drop(slot)
        if self._spilled:
            array = f"[{len(self._spilled)} x ptr]"
            f.slots += [f"{_SPILLED.text} = alloca {array}", f"store {array} zeroinitializer, {_SPILLED}"]
            f.slots += self._spilled
            with f.count(i64(0), i64(len(self._spilled))) as index:
                self._drop(f.offset(_SPILLED, index, "ptr"))

    def struct(self, array: Val) -> Val:
        """The ndarray that has an array's address, shape and strides."""
        return array

    def accepts(self, array: Val) -> Val:
        """Whether the code can use the memory of an instance of `array_class`."""
        return TRUE

    def adopt(self, storage: Storage, array: Val) -> None:
        """Let a storage be an array's memory."""
        self.f.store(array, self._array_slot(storage))
        self.frame.set(storage, self.f.load("ptr", self.struct(array), ARRAY_DATA))

    def snapshot(self, items: Val) -> Val:
        """The address of a list's items as they are now. Another thread may change the list while we run."""
        return self.f.offset(self.own(self.f.call("ptr", "PyList_AsTuple", items)), TUPLE_ITEMS)

    def adopt_list(self, storage: Storage, items: Val) -> None:
        """Let a storage stand for a list of arrays."""
        self.f.store(items, self._array_slot(storage))
        self.frame.set(storage, self.snapshot(items))

    def item_of(self, storage: Storage, index: Val) -> Val:
        return self.f.load("ptr", self.f.offset(self.frame.pointer(storage), index, "ptr"))

    def array_of(self, storage: Storage) -> Val:
        return self.f.load("ptr", self._array_slot(storage))

    def _array_slot(self, storage: Storage) -> Val:
        if storage not in self._arrays:
            self._arrays[storage] = self.f.slot("ptr", "null")
        return self._arrays[storage]

    def new_array(
        self,
        dtype: DType,
        shape: Sequence[Val],
        strides: Sequence[Val] | None,
        data: Val = NULL,
        flags: Val | None = None,
    ) -> Val:
        """A new reference, or null. Strides are in bytes; with no `data`, NumPy allocates."""
        head = (
            self.constant(self.struct_class),
            self.retain(self.constant(dtype)),
            i32(len(shape)),
            self.frame.words(shape),
        )
        steps = NULL if strides is None else self.frame.words(strides)
        return self.f.call("ptr", "PyArray_NewFromDescr", *head, steps, data, flags or i32(0), NULL)

    def fill(self, array: Val, source: Val, size: Val) -> None:
        """Copy bytes into a new array."""
        self.f.copy(self.f.load("ptr", array, ARRAY_DATA), source, size)

    def number(self, value: Val) -> Val:
        """A new reference, or null."""
        if value.type == "i1":
            return self.retain(self.f.select(value, self.constant(True), self.constant(False)))
        return self.f.call("ptr", "PyLong_FromLongLong" if value.type == "i64" else "PyFloat_FromDouble", value)

    def sequence(self, cls: type, items: Sequence[Val]) -> Val:
        """An owned list or tuple of borrowed items."""
        f, kind = self.f, "List" if cls is list else "Tuple"
        made = self.own(f.call("ptr", f"Py{kind}_New", i64(len(items))))
        for position, item in enumerate(items):
            f.call("i32", f"Py{kind}_SetItem", made, i64(position), self.retain(item))
        if cls in (list, tuple):
            return made
        convert = self.constant(functools.partial(tuple.__new__, cls))
        return self.own(f.call("ptr", "PyObject_CallOneArg", convert, made))
