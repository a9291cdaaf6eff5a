"""Unboxing the arguments of a call, and testing that they are those that the code was compiled for."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from opscript.codegen.native import llvm
from opscript.codegen.native.emit.frame import Device, Frame
from opscript.codegen.native.hosts.cpython import api as py
from opscript.codegen.native.llvm import Val, i64
from opscript.codegen.native.plan import Home, Plan, Storage
from opscript.codegen.native.plan.steps import ArrayListDestination, ComplexDestination, Destination, ListDestination
from opscript.codegen.native.signature import MAX_SIZE, ArrayListSpec, ArraySpec, FixedSpec, ListSpec, NumberSpec, Spec
from opscript.types import sizes
from opscript.types.sizes import Size, Symbol

_FOREIGN_ORDER = ord(">" if sys.byteorder == "little" else "<")
_MAX_PAIRS = 1 << 22  # of arrays in two lists: to compare more would take longer than Python takes for the call


class Arguments:
    def __init__(self, plan: Plan, frame: Frame, objects: py.Objects, run_in_python: str) -> None:
        self.plan, self.f, self.frame, self.objects = plan, frame.f, frame, objects
        self.mismatch, self.run_in_python = self.f.label(), run_in_python
        self._bound: set[Symbol] = set()
        self._equalities: list[tuple[Val, Size]] = []  # a number, and the formula that it must equal
        self._lists: list[tuple[Val, type, ListDestination]] = []
        self._array_lists: dict[Storage, tuple[Symbol, ArraySpec]] = {}  # the length, and the items

    def receive(self, values: Iterator[Val], specs: Sequence[Spec], device: Device) -> None:
        """Opens the device, once the call is known to fit."""
        destinations = iter(self.plan.arguments)
        for value, spec in zip(values, specs):
            self._receive(value, spec, destinations)
        self._settle(device.used)
        device.open()
        for source, cls, items in self._lists:
            self._copy_list(device, source, cls, items)

    def expect(self, condition: Val) -> None:
        self.f.jump_unless(condition, self.mismatch)

    def _receive(self, value: Val, spec: Spec, destinations: Iterator[Destination]) -> None:
        f, objects = self.f, self.objects
        if isinstance(spec, ArraySpec):
            storage = next(destinations)
            assert isinstance(storage, Storage)
            if spec.is_scalar:
                self.expect(objects.is_a(value, spec.dtype.type))
                value = objects.own(f.call("ptr", "PyObject_CallOneArg", objects.constant(np.asarray), value))
            self._receive_array(value, spec, storage)
        elif spec == NumberSpec(complex):
            both = next(destinations)
            assert isinstance(both, ComplexDestination)
            self.expect(objects.is_a(value, complex))
            for at, part in enumerate(both):
                self.frame.set(part, f.load("double", value, py.FLOAT_VALUE + 8 * at))
        elif isinstance(spec, NumberSpec):
            symbol = next(destinations)
            assert isinstance(symbol, Symbol)
            self.frame.set(symbol, self._unbox(value, spec.cls))
        elif isinstance(spec, FixedSpec):
            with f.when(f.compare("ne", value, objects.constant(spec.value)), llvm.UNLIKELY):
                self.expect(objects.is_a(value, str) if type(spec.value) is str else llvm.FALSE)
                self.expect(f.compare("eq", f.call("i32", "PyUnicode_Compare", value, objects.constant(spec.value)), 0))
        elif isinstance(spec, ListSpec):
            self.expect(objects.is_a(value, list))
            with f.count(i64(0), f.load("i64", value, py.LENGTH)) as index:
                self._unbox(self._list_item(value, index), spec.cls)
            items = next(destinations)
            assert isinstance(items, ListDestination)
            self._lists.append((value, spec.cls, items))
        elif isinstance(spec, ArrayListSpec):
            arrays = next(destinations)
            assert isinstance(arrays, ArrayListDestination)
            self._receive_arrays(value, spec.item, arrays)
        else:
            self.expect(objects.is_a(value, spec.cls))
            self.expect(f.compare("eq", f.load("i64", value, py.LENGTH), len(spec.items)))
            first = objects.snapshot(value) if spec.cls is list and spec.items else f.offset(value, py.TUPLE_ITEMS)
            for position, item in enumerate(spec.items):
                self._receive(f.load("ptr", first, 8 * position), item, destinations)

    def _receive_arrays(self, value: Val, spec: ArraySpec, destination: ArrayListDestination) -> None:
        f, objects, (whole, length, items) = self.f, self.objects, destination
        self.expect(objects.is_a(value, list))
        self.frame.set(length, count := f.load("i64", value, py.LENGTH))
        self.expect(f.compare("sgt", count, 0))
        objects.adopt_list(whole, value)
        first = objects.item_of(whole, i64(0))
        self._receive_array(first, spec, Storage(spec.dtype, spec.shape, spec.strides))
        with f.count(i64(1), count) as index:
            self._expect_array(item := objects.item_of(whole, index), spec, py.ALIGNED | py.CONTIGUOUS)
            shapes = [f.load("ptr", objects.struct(array), py.ARRAY_SHAPE) for array in (item, first)]
            for dim in range(len(spec.shape)):
                self.expect(f.compare("eq", *(f.load("i64", shape, 8 * dim) for shape in shapes)))
        whole.is_written = any(item.is_written for item in items)
        self._array_lists[whole] = length, spec

    def _list_item(self, source: Val, index: Val) -> Val:
        return self.f.load("ptr", self.f.offset(self.f.load("ptr", source, py.LIST_ITEMS), index, "ptr"))

    def _unbox(self, value: Val, cls: type) -> Val:
        f = self.f
        self.expect(self.objects.is_a(value, cls))
        if cls is bool:
            return f.compare("eq", value, self.objects.constant(True))
        if cls is float:
            return f.load("double", value, py.FLOAT_VALUE)
        overflow = f.slot("i32")
        number = f.call("i64", "PyLong_AsLongLongAndOverflow", value, overflow)
        self.expect(f.compare("eq", f.load("i32", overflow), 0))
        return number

    def _copy_list(self, device: Device, source: Val, cls: type, items: ListDestination) -> None:
        storage, length = items
        f, element = self.f, llvm.memory_type(storage.dtype)
        self.frame.set(length, count := f.load("i64", source, py.LENGTH))
        device.reserve(storage, f.binary("mul", count, storage.dtype.itemsize))
        with f.count(i64(0), count) as index:
            number = f.convert("zext", self._unbox(self._list_item(source, index), cls), element)
            f.store(number, f.offset(self.frame.pointer(storage), index, element))

    def _expect_array(self, array: Val, spec: ArraySpec, flags: int) -> None:
        f = self.f
        self.expect(self.objects.is_a(array, self.objects.array_class))
        self.expect(self.objects.accepts(array))
        array = self.objects.struct(array)
        descr = f.load("ptr", array, py.ARRAY_DESCR)
        self.expect(f.compare("eq", f.load("i32", descr, py.DESCR_TYPE_NUMBER), spec.dtype.num))
        if spec.dtype.names:  # all quantized dtypes have one number
            self.expect(f.compare("eq", descr, self.objects.constant(spec.dtype)))
        self.expect(f.compare("ne", f.load("i8", descr, py.DESCR_BYTE_ORDER), _FOREIGN_ORDER))
        self.expect(f.compare("eq", f.load("i32", array, py.ARRAY_RANK), len(spec.shape)))
        self.expect(f.compare("eq", f.binary("and", f.load("i32", array, py.ARRAY_FLAGS), flags), flags))

    def _receive_array(self, array: Val, spec: ArraySpec, storage: Storage) -> None:
        f, itemsize = self.f, spec.dtype.itemsize
        self._expect_array(array, spec, py.ALIGNED)
        shape, strides = (f.load("ptr", self.objects.struct(array), at) for at in (py.ARRAY_SHAPE, py.ARRAY_STRIDES))
        for dim, (size, stride) in enumerate(zip(spec.shape, spec.strides)):
            self._match(extent := f.load("i64", shape, 8 * dim), size)
            if not isinstance(size, int):
                self.expect(f.compare("slt", extent, MAX_SIZE))
            if size != 1 and 0 not in spec.shape:
                step = f.load("i64", strides, 8 * dim)
                self._match(f.binary("ashr", step, itemsize.bit_length() - 1), stride)
                if spec.dtype.alignment < itemsize:
                    self.expect(f.compare("eq", f.binary("and", step, itemsize - 1), 0))
        self.objects.adopt(storage, array)
        if spec.alignment > 1:
            address = f.convert("ptrtoint", self.frame.pointer(storage), "i64")
            self.expect(f.compare("eq", f.binary("and", address, spec.alignment - 1), 0))

    def _match(self, found: Val, wanted: Size) -> None:
        symbol = sizes.as_symbol(wanted)
        if symbol is None or symbol in self._bound:
            self._equalities.append((found, wanted))
            return
        self._bound.add(symbol)
        self.frame.set(symbol, found)
        if symbol.low > float("-inf"):
            self.expect(self.f.compare("sge", found, int(symbol.low)))

    def _settle(self, used: set[Storage]) -> None:
        """The checks that need every argument to have been seen."""
        f = self.f
        shared = sorted((s for s in used if s.home is Home.SHARED), key=lambda storage: storage.serial)
        for storage in shared:  # its owner can reshape it in place
            self._receive_array(
                self.objects.constant(storage.array), ArraySpec(storage.dtype, storage.shape, storage.strides), storage
            )
        emitter = self.frame.emitter()
        for found, wanted in self._equalities:
            self.expect(f.compare("eq", found, emitter.size(wanted)))
        for guard in self.plan.guards:
            self.expect(emitter.value(guard))
        received = (*self.plan.arguments, *self._array_lists, *shared)
        external = [each for each in received if isinstance(each, Storage) and each in used]
        for written in (each for each in external if each.is_written):
            with self._each_array(written) as storage:
                flags = f.load("i32", self.objects.struct(self.objects.array_of(storage)), py.ARRAY_FLAGS)
                f.jump_if(f.compare("eq", f.binary("and", flags, py.WRITEABLE), 0), self.run_in_python)
                f.jump_if(self._overlaps_itself(storage), self.run_in_python)
        for one, other in itertools.combinations(external, 2):
            if one.is_written or other.is_written:
                self._keep_apart(one, other)

    def _keep_apart(self, one: Storage, other: Storage) -> None:
        f = self.f
        if one in self._array_lists and other in self._array_lists:
            lengths = (self.frame.symbol(self._array_lists[each][0], "i64") for each in (one, other))
            f.jump_if(f.compare("ugt", f.binary("mul", *lengths), _MAX_PAIRS), self.run_in_python)
        with self._each_array(one) as first, self._each_array(other) as second:
            f.jump_if(self.frame.overlap(first, second), self.run_in_python)

    @contextlib.contextmanager
    def _each_array(self, storage: Storage) -> Iterator[Storage]:
        """The storage itself, or for a list of arrays a loop over them."""
        if storage not in self._array_lists:
            yield storage
            return
        length, spec = self._array_lists[storage]
        with self.f.count(i64(0), self.frame.symbol(length, "i64")) as index:
            item = Storage(spec.dtype, spec.shape, spec.strides)
            self.objects.adopt(item, self.objects.item_of(storage, index))
            yield item

    def _overlaps_itself(self, storage: Storage) -> Val:
        """False if, of any two dimensions, one steps over the whole of the other."""
        f, emitter = self.f, self.frame.emitter()
        dims = [(sizes.maximum(step, -step), size) for size, step in zip(storage.shape, storage.strides) if size != 1]
        slack = [step - 1 for step, _ in dims]
        slack += [
            sizes.maximum(a - b * (m - 1), b - a * (n - 1)) - 1 for (a, n), (b, m) in itertools.combinations(dims, 2)
        ]
        found = llvm.FALSE
        for each in slack if 0 not in storage.shape else ():
            found = f.binary("or", found, f.compare("slt", emitter.size(each), 0))
        return found
