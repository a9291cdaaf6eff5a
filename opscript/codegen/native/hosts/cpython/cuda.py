"""CPython as the host of a call on a GPU: its arrays are `CudaArray`s, and their stream orders the call's work."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np

from opscript.codegen.native.emit.frame import Frame
from opscript.codegen.native.hosts.cpython import api as py
from opscript.codegen.native.hosts.cpython.failures import FailureSite, Reader, TakeOver
from opscript.codegen.native.hosts.cpython.host import PythonHost
from opscript.codegen.native.llvm import NULL, UNLIKELY, Function, Module, Val, i32, i64
from opscript.codegen.native.plan import Failure, Storage
from opscript.cuda import arrays, driver
from opscript.cuda.arrays import CudaArray, Layout
from opscript.cuda.driver import Gpu, Stream
from opscript.ops.core.devices import placed
from opscript.ops.eager.mirrors import Mirror
from opscript.types import Array
from opscript.types.containers import map_leaves
from opscript.types.dtypes import DType
from opscript.types.sizes import Size

HANDLE, CONTEXT, ORDINAL = 0, 8, 16  # in a stream's words
_BYTES_DATA = bytes.__basicsize__ - 1


@functools.cache
def slot_offset(cls: type, name: str) -> int:
    instance: object = object.__new__(cls)
    setattr(instance, name, marker := object())
    offsets = range(0, cls.__basicsize__, 8)
    return next(at for at in offsets if ctypes.c_void_p.from_address(id(instance) + at).value == id(marker))


def stream_word(f: Function, stream: Val, at: int) -> Val:
    return f.load("ptr", f.load("ptr", stream, slot_offset(Stream, "words")), _BYTES_DATA + at)


def emit_destructor() -> Module:
    """Its `entry` frees a result. The capsule holds the address, and as its context a reference to the stream."""
    module = Module()
    with module.define("entry") as f:
        capsule = f.parameter("ptr")
        address, stream = (
            f.call("ptr", "PyCapsule_GetPointer", capsule, NULL),
            f.call("ptr", "PyCapsule_GetContext", capsule),
        )
        with f.when(f.compare("eq", f.call("i32", "opscript.cuCtxPushCurrent_v2", stream_word(f, stream, CONTEXT)), 0)):
            f.call("i32", "opscript.cuMemFreeAsync", address, stream_word(f, stream, HANDLE))
            f.call("i32", "opscript.cuCtxPopCurrent_v2", f.slot("ptr"))
        f.call("void", "Py_DecRef", stream)
    return module


class _Objects(py.Objects):
    array_class, struct_class = CudaArray, Layout

    def __init__(self, frame: Frame, context: Val, host: CudaHost) -> None:
        super().__init__(frame, context)
        self._host, self._stream = host, self.slot()
        self._parts = self.slot(), self.slot()  # of the array that is being made

    def struct(self, array: Val) -> Val:
        return self.f.load("ptr", array, slot_offset(CudaArray, "layout"))

    def accepts(self, array: Val) -> Val:
        """The first array gives the call its stream, and the others must have the same."""
        f, stream = self.f, self.f.load("ptr", array, slot_offset(CudaArray, "stream"))
        with f.when(f.compare("eq", f.load("ptr", self._stream), NULL)):
            f.store(self.retain(stream), self._stream)
        handles = (stream_word(f, each, HANDLE) for each in (stream, self.stream()))
        is_here = f.compare("eq", f.load("ptr", stream, slot_offset(Stream, "gpu")), self.constant(self._host.gpu))
        return f.binary("and", is_here, f.compare("eq", *handles))

    def stream(self) -> Val:
        f, given = self.f, self.f.load("ptr", self._stream)
        return f.select(f.compare("eq", given, NULL), self.constant(self._host.gpu.default_stream), given)

    def new_array(
        self,
        dtype: DType,
        shape: Sequence[Val],
        strides: Sequence[Val] | None,
        data: Val = NULL,
        flags: Val | None = None,
    ) -> Val:
        f = self.f
        if data == NULL:
            memory, data = self._allocate(
                functools.reduce(functools.partial(f.binary, "mul"), shape, i64(dtype.itemsize))
            )
            layout = self.own(super().new_array(dtype, shape, strides, data, i32(py.WRITEABLE)), self._parts[1])
            f.jump_if(
                f.compare("slt", f.call("i32", "PyArray_SetBaseObject", layout, self.retain(memory)), 0), self.error
            )
        else:
            layout = self.own(super().new_array(dtype, shape, strides, data, flags), self._parts[1])
        array = f.call("ptr", "PyType_GenericAlloc", self.constant(CudaArray), i64(0))
        f.jump_if(f.compare("eq", array, NULL), self.error)
        f.store(self.retain(layout), array, slot_offset(CudaArray, "layout"))
        f.store(self.retain(self.stream()), array, slot_offset(CudaArray, "stream"))
        return array

    def _allocate(self, size: Val) -> tuple[Val, Val]:
        """A capsule that owns so many bytes, and their address."""
        f, host, place = self.f, self._host, self.f.slot("ptr")
        status = f.call("i32", "opscript.cuMemAllocAsync", place, f.intrinsic("umax", size, i64(1)), host.stream())
        host.require(status, driver.check)
        address, destructor = f.load("ptr", place), f.load("ptr", host.constant(host.destructor))
        capsule = self.own(f.call("ptr", "PyCapsule_New", address, NULL, destructor), self._parts[0])
        f.call("i32", "PyCapsule_SetContext", capsule, self.retain(self.stream()))
        return capsule, address

    def fill(self, array: Val, source: Val, size: Val) -> None:
        f, target = self.f, self.f.load("ptr", self.struct(array), py.ARRAY_DATA)
        status = f.call("i32", "opscript.cuMemcpyDtoDAsync_v2", target, source, size, self._host.stream())
        self._host.require(status, driver.check)


class CudaHost(PythonHost):
    """`destructor` is the address of the code from `emit_destructor`."""

    objects: _Objects

    def __init__(self, gpu: Gpu, destructor: int, take_over: TakeOver, frame: Frame, context: Val) -> None:
        self.gpu, self.destructor = gpu, np.array([destructor], np.uint64)
        super().__init__(take_over, frame, context)
        self._refused = self.f.label()
        self._status, self._check = self.f.slot("i32"), self.f.slot("ptr")

    def _make_objects(self, frame: Frame, context: Val) -> py.Objects:
        return _Objects(frame, context, self)

    def stream(self) -> Val:
        return stream_word(self.f, self.objects.stream(), HANDLE)

    def context(self) -> Val:
        return stream_word(self.f, self.objects.stream(), CONTEXT)

    def require(self, status: Val, check: Callable[[int], None]) -> None:
        f = self.f
        with f.when(f.compare("ne", status, 0), UNLIKELY):
            f.store(status, self._status)
            f.store(self.objects.constant(check), self._check)
            f.jump(self._refused)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """The GIL is held at all other times, and so keeps threads from sharing cuBLAS's handle."""
        self._release_gil()
        yield
        self.hold_gil()

    @contextlib.contextmanager
    def _allocating(self, size: Size) -> Iterator[None]:
        yield

    def _site(self, failures: Sequence[Failure]) -> FailureSite:
        return _Site(failures, self._take_over, self.gpu)

    def place_failures(self) -> None:
        f, objects = self.f, self.objects
        super().place_failures()
        f.place(self._refused)
        status = objects.own(objects.number(f.convert("sext", f.load("i32", self._status), "i64")))
        f.call("ptr", "PyObject_CallOneArg", f.load("ptr", self._check), status)
        f.jump(objects.error)


class _Site(FailureSite):
    """The interpreter goes on with copies on the host."""

    def __init__(self, failures: Sequence[Failure], take_over: TakeOver, gpu: Gpu) -> None:
        super().__init__(failures, take_over)
        self._gpu = gpu

    def __call__(self, address: int) -> object:
        self._gpu.synchronize()
        reader = _Reader(self, address, self._gpu.default_stream)
        try:
            with placed(self._gpu.name):
                result = self._take_over(self.candidates(reader))
        finally:
            for storage, array in reader.given.items():
                if storage.is_written:
                    reader.mirror.write_back(array)
        return map_leaves(lambda leaf: reader.mirror.leave(leaf, self._gpu.default_stream), result)


class _Reader(Reader):
    def __init__(self, site: FailureSite, address: int, stream: Stream) -> None:
        super().__init__(site, address)
        external = (storage for storage in site.storages if storage.is_external)
        self.given = {s: cast(CudaArray, ctypes.py_object.from_address(self._words[s]).value) for s in external}
        self.mirror, self._stream = Mirror(self.given.values()), stream

    def _copy(self, storage: Storage, count: int) -> Array:
        copy, source = np.empty(count, storage.dtype), ctypes.c_uint64.from_address(self._words[storage]).value
        arrays.copy_bytes(arrays.address_of(copy), source, copy.nbytes, self._stream)
        return copy

    def _owner(self, storage: Storage) -> Array:
        return self.mirror.copy_of(self.given[storage]) if storage.is_external else super()._owner(storage)
