"""The function that CPython calls: check the arguments, run the plan, box the results, clean up."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from opscript.codegen.native import llvm
from opscript.codegen.native.emit import cpython as py
from opscript.codegen.native.emit.host import Host
from opscript.codegen.native.expressions import Expr
from opscript.codegen.native.llvm import NULL, Module, Val, i32, i64
from opscript.codegen.native.plan import ArrayResult, Home, ListResult, Plan, SequenceResult, Storage, dense_strides
from opscript.codegen.native.signature import ArraySpec, FixedSpec, ListSpec, NumberSpec, Spec
from opscript.codegen.native.target import Target
from opscript.types import sizes
from opscript.types.sizes import Size, Symbol

_FOREIGN_ORDER = ord(">" if sys.byteorder == "little" else "<")


def emit_module(plan: Plan, specs: Sequence[Spec], target: Target) -> tuple[Module, list[Any]]:
    """A module whose `entry` is a METH_FASTCALL | METH_KEYWORDS function, and the list that must be its `self`."""
    writer = _Entry(plan, target)
    writer.write(specs)
    return writer.f.module, writer.frame.objects


class _Entry(Host):
    def __init__(self, plan: Plan, target: Target) -> None:
        super().__init__(plan, target)
        self.mismatch, self.leave = self.f.label(), self.f.label()
        self.result = self.f.slot("ptr", "null")
        self._bound: set[Symbol] = set()
        self._equalities: list[
            tuple[Val, Size, Val | None]
        ] = []  # a number, its formula, and a size that voids it if < 2
        self._lists: list[tuple[Val, type, Storage, Symbol]] = []

    def write(self, specs: Sequence[Spec]) -> None:
        f, frame = self.f, self.frame
        arguments, count, keywords = f.parameter("ptr"), f.parameter("i64"), f.parameter("ptr")
        passed_on = f.variable(NULL)
        self.expect(f.binary("and", f.compare("ule", count, len(specs)), f.compare("eq", keywords, NULL)))
        defaults = f.offset(frame.context_item(py.DEFAULTS), py.TUPLE_ITEMS)
        destinations = iter(self.plan.arguments)
        for position, spec in enumerate(specs):
            source = f.select(f.compare("ugt", count, position), arguments, defaults)
            self._receive(f.load("ptr", source, 8 * position), spec, destinations)
        self._settle()
        self.open()
        for source, cls, storage, length in self._lists:
            self._copy_list(source, cls, storage, length)
        self.run(self.plan.steps)
        for label, position in ((self.failure, py.ON_FAILURE), (self.mismatch, py.ON_MISMATCH)):
            f.place(label)
            passed_on.set(frame.context_item(position))
            f.jump(self.leave)
        f.place(self.out_of_memory)
        self.hold_gil()
        f.call("ptr", "PyErr_NoMemory")
        f.place(frame.error)
        f.place(self.leave)
        self.close(undo=f.compare("ne", passed_on.get(), NULL))
        frame.drop_all()
        with f.when(f.compare("ne", passed_on.get(), NULL), llvm.UNLIKELY):
            f.store(f.call("ptr", "PyObject_Vectorcall", passed_on.get(), arguments, count, keywords), self.result)
        f.do(f"ret {f.load('ptr', self.result)}")
        f.module.add(f, "entry")

    def expect(self, condition: Val) -> None:
        self.f.jump_unless(condition, self.mismatch)

    def _receive(self, value: Val, spec: Spec, destinations: Iterator[Any]) -> None:
        f, frame = self.f, self.frame
        if isinstance(spec, ArraySpec):
            self._receive_array(value, spec, next(destinations))
        elif isinstance(spec, NumberSpec):
            self.set(next(destinations), self._unbox(value, spec.cls))
        elif isinstance(spec, FixedSpec):
            with f.when(f.compare("ne", value, frame.object(spec.value)), llvm.UNLIKELY):
                self.expect(frame.is_a(value, str) if type(spec.value) is str else llvm.FALSE)
                self.expect(f.compare("eq", f.call("i32", "PyUnicode_Compare", value, frame.object(spec.value)), 0))
        elif isinstance(spec, ListSpec):
            self.expect(frame.is_a(value, list))
            with f.count(i64(0), f.load("i64", value, py.LENGTH)) as index:
                self._unbox(self._list_item(value, index), spec.cls)
            storage, length = next(destinations)
            self._lists.append((value, spec.cls, storage, length))
        else:
            self.expect(frame.is_a(value, spec.cls))
            self.expect(f.compare("eq", f.load("i64", value, py.LENGTH), len(spec.items)))
            for position, item in enumerate(spec.items):
                if spec.cls is list:  # another thread may empty the list while we run
                    found = frame.own(frame.retain(self._list_item(value, i64(position))))
                else:
                    found = f.load("ptr", value, py.TUPLE_ITEMS + 8 * position)
                self._receive(found, item, destinations)

    def _list_item(self, source: Val, index: Val) -> Val:
        return self.f.load("ptr", self.f.offset(self.f.load("ptr", source, py.LIST_ITEMS), index, "ptr"))

    def _unbox(self, value: Val, cls: type) -> Val:
        f = self.f
        self.expect(self.frame.is_a(value, cls))
        if cls is bool:
            return f.compare("eq", value, self.frame.object(True))
        if cls is float:
            return f.load("double", value, py.FLOAT_VALUE)
        overflow = f.slot("i32")
        number = f.call("i64", "PyLong_AsLongLongAndOverflow", value, overflow)
        self.expect(f.compare("eq", f.load("i32", overflow), 0))
        return number

    def _copy_list(self, source: Val, cls: type, storage: Storage, length: Symbol) -> None:
        f, element = self.f, llvm.memory_type(storage.dtype)
        self.set(length, count := f.load("i64", source, py.LENGTH))
        self.reserve(storage, f.binary("mul", count, storage.dtype.itemsize))
        with f.count(i64(0), count) as index:
            number = f.convert("zext", self._unbox(self._list_item(source, index), cls), element)
            f.store(number, f.offset(self.pointer(storage), index, element))

    def _receive_array(self, array: Val, spec: ArraySpec, storage: Storage) -> None:
        f, itemsize = self.f, spec.dtype.itemsize
        self.expect(self.frame.is_a(array, np.ndarray))
        descr = f.load("ptr", array, py.ARRAY_DESCR)
        self.expect(f.compare("eq", f.load("i32", descr, py.DESCR_TYPE_NUMBER), spec.dtype.num))
        self.expect(f.compare("ne", f.load("i8", descr, py.DESCR_BYTE_ORDER), _FOREIGN_ORDER))
        self.expect(f.compare("eq", f.load("i32", array, py.ARRAY_RANK), len(spec.shape)))
        self.expect(f.compare("ne", f.binary("and", f.load("i32", array, py.ARRAY_FLAGS), py.ALIGNED), 0))
        shape, strides = (f.load("ptr", array, at) for at in (py.ARRAY_SHAPE, py.ARRAY_STRIDES))
        for dim, (size, stride) in enumerate(zip(spec.shape, spec.strides)):
            self._match(extent := f.load("i64", shape, 8 * dim), size, None)
            if size != 1 and 0 not in spec.shape:
                self._match(
                    f.binary("ashr", f.load("i64", strides, 8 * dim), itemsize.bit_length() - 1), stride, extent
                )
        self.adopt(storage, array)

    def _match(self, found: Val, wanted: Size, extent: Val | None) -> None:
        symbol = sizes.as_symbol(wanted)
        if symbol is None or symbol in self._bound:
            self._equalities.append((found, wanted, extent))
            return
        self._bound.add(symbol)
        self.set(symbol, found)
        if symbol.low > float("-inf"):
            self.expect(self.f.compare("sge", found, int(symbol.low)))

    def _settle(self) -> None:
        """The checks that need every argument to have been seen."""
        f = self.f
        shared = sorted((s for s in self.layout.used if s.home is Home.SHARED), key=lambda storage: storage.serial)
        for storage in shared:  # its owner can reshape it in place
            self._receive_array(
                self.frame.object(storage.array), ArraySpec(storage.dtype, storage.shape, storage.strides), storage
            )
        emitter = self.emitter()
        for found, wanted, _ in self._equalities:
            self.expect(f.compare("eq", found, emitter.size(wanted)))
        for guard in self.plan.guards:
            self.expect(emitter.value(guard))
        external = [s for s in (*self.plan.arguments, *shared) if isinstance(s, Storage) and s in self.layout.used]
        for storage in (each for each in external if each.is_written):
            flags = f.load("i32", self.array_of(storage), py.ARRAY_FLAGS)
            f.jump_if(f.compare("eq", f.binary("and", flags, py.WRITEABLE), 0), self.failure)
            f.jump_if(self._overlaps_itself(storage), self.failure)
        for one, other in itertools.combinations(external, 2):
            if one.is_written or other.is_written:
                (low, high), (other_low, other_high) = self.extent_of(one), self.extent_of(other)
                f.jump_if(
                    f.binary("and", f.compare("ult", low, other_high), f.compare("ult", other_low, high)), self.failure
                )

    def _overlaps_itself(self, storage: Storage) -> Val:
        """False if, of any two dimensions, one steps over the whole of the other."""
        f, emitter = self.f, self.emitter()
        dims = [(sizes.maximum(step, -step), size) for size, step in zip(storage.shape, storage.strides) if size != 1]
        slack = [step - 1 for step, _ in dims]
        slack += [
            sizes.maximum(a - b * (m - 1), b - a * (n - 1)) - 1 for (a, n), (b, m) in itertools.combinations(dims, 2)
        ]
        found = llvm.FALSE
        for each in slack if 0 not in storage.shape else ():
            found = f.binary("or", found, f.compare("slt", emitter.size(each), 0))
        return found

    def finish(self, value: Any) -> None:
        self.hold_gil()
        self._boxed: dict[Any, Val] = {}
        self.f.store(self.frame.retain(self._box(value)), self.result)
        self.f.jump(self.leave)

    def _box(self, value: Any) -> Val:
        """A borrowed reference."""
        frame = self.frame
        if isinstance(value, Expr):
            return frame.own(frame.number(self.emitter().value(value)))
        if isinstance(value, SequenceResult):
            return frame.sequence(value.cls, [self._box(item) for item in value.items])
        if isinstance(value, ArrayResult | ListResult):
            if value not in self._boxed:
                self._boxed[value] = self._box_array(value) if isinstance(value, ArrayResult) else self._box_list(value)
            return self._boxed[value]
        return frame.object(value.value)

    def _box_array(self, view: ArrayResult) -> Val:
        f, emitter, (storage, shape, strides, offset) = self.f, self.emitter(), view
        owner = self.array_of(storage)
        is_laid_out_alike = all(size == 1 or a == b for size, a, b in zip(shape, strides, storage.strides))
        if shape == storage.shape and offset == 0 and is_laid_out_alike:
            return owner
        strides = tuple(dense if size == 1 else step for size, step, dense in zip(shape, strides, dense_strides(shape)))
        steps = [emitter.size(stride * storage.dtype.itemsize) for stride in strides]
        data = f.offset(self.pointer(storage), emitter.size(offset * storage.dtype.itemsize))
        flags = f.binary("and", f.load("i32", owner, py.ARRAY_FLAGS), py.WRITEABLE)
        array = self.frame.own(self.frame.new_array(storage.dtype, list(map(emitter.size, shape)), steps, data, flags))
        status = f.call("i32", "PyArray_SetBaseObject", array, self.frame.retain(owner))
        f.jump_if(f.compare("slt", status, i32(0)), self.frame.error)
        return array

    def _box_list(self, items: ListResult) -> Val:
        f, frame, emitter, storage = self.f, self.frame, self.emitter(), items.storage
        count, element = emitter.size(items.length), llvm.memory_type(storage.dtype)
        made = frame.own(f.call("ptr", "PyList_New", count))
        with f.count(i64(0), count) as index:
            if items.item_shape is None:
                number = f.load(element, f.offset(self.pointer(storage), index, element))
                item = frame.own(frame.number(f.convert("trunc", number, llvm.register_type(storage.dtype))))
            else:
                item = frame.own(frame.new_array(storage.dtype, list(map(emitter.size, items.item_shape)), None))
                size = emitter.size(sizes.product(items.item_shape) * storage.dtype.itemsize)
                source = f.offset(self.pointer(storage), f.binary("mul", index, size))
                f.copy(f.load("ptr", item, py.ARRAY_DATA), source, size)
            f.call("i32", "PyList_SetItem", made, index, frame.retain(item))
        return made
