"""Calling a kernel that is written in C, by the convention of the generated header."""

from __future__ import annotations

import ctypes

import numpy as np

from opscript.codegen.native import llvm
from opscript.codegen.native.emit.frame import Frame
from opscript.codegen.native.expressions import Expr
from opscript.codegen.native.hosts.cpython import api as py
from opscript.codegen.native.llvm import NULL, Function, Module, Val, i64
from opscript.codegen.native.plan import ArrayResult, Foreign
from opscript.types.dtypes import DType

# A DLTensor, in words: data; device; rank and dtype; shape; strides; offset.
_DATA, _RANK_AND_DTYPE, _SHAPE, _TENSOR_BYTES = 0, 16, 24, 48
_CPU = 1
# A call: allocate; the message; then our own list of what was allocated.
_MESSAGE, _ALLOCATIONS = 8, 264


def _rank_and_dtype(rank: int, dtype: DType) -> int:
    return rank | {"i": 0, "u": 1, "f": 2, "b": 6}[dtype.kind] << 32 | dtype.itemsize * 8 << 40 | 1 << 48


def emit_call(frame: Frame, objects: py.Objects, step: Foreign) -> None:
    f, emitter = frame.f, frame.emitter()

    def data(array: ArrayResult) -> Val:
        return f.offset(frame.pointer(array.storage), emitter.size(array.offset * array.storage.dtype.itemsize))

    def box(value: ArrayResult | Expr | None) -> Val:
        if isinstance(value, Expr):
            return frame.words([f.convert("zext", emitter.value(value), llvm.memory_type(value.dtype))])
        if value is None:
            return NULL
        shape, strides = (frame.words(list(map(emitter.size, part))) for part in (value.shape, value.strides))
        return frame.words(
            [
                data(value),
                i64(_CPU),
                i64(_rank_and_dtype(len(value.shape), value.storage.dtype)),
                shape,
                strides,
                i64(0),
            ]
        )

    call, slots = f.slot(f"[{_ALLOCATIONS // 8 + 1} x i64]"), [frame.words([i64(0)]) for _ in step.results]
    for value, at in ((Val("ptr", f"@{_allocator(f.module)}"), 0), (i64(0), _MESSAGE), (NULL, _ALLOCATIONS)):
        f.store(value, call, at)
    kernel = f.load("ptr", f.load("ptr", objects.constant(np.array([step.address], np.uint64)), py.ARRAY_DATA))
    status = f.call("i32", kernel, call, frame.words(list(map(box, step.arguments))), frame.words(slots))
    is_right, done = f.variable(llvm.FALSE), f.label()
    f.jump_if(f.compare("ne", status, 0), done)
    for result, slot in zip(step.results, slots):
        if isinstance(result, Expr):
            frame.set(
                result.data,
                f.convert("trunc", f.load(llvm.memory_type(result.dtype), slot), llvm.register_type(result.dtype)),
            )
            continue
        f.jump_if(f.compare("eq", tensor := f.load("ptr", slot), NULL), done)
        wanted = _rank_and_dtype(len(result.shape), result.storage.dtype)
        f.jump_if(f.compare("ne", f.load("i64", tensor, _RANK_AND_DTYPE), wanted), done)
        for dim, size in enumerate(result.shape):
            f.jump_if(
                f.compare("ne", f.load("i64", f.load("ptr", tensor, _SHAPE), 8 * dim), frame.emitter().size(size)), done
            )
        f.copy(
            data(result),
            f.load("ptr", tensor, _DATA),
            emitter.size(result.storage.count * result.storage.dtype.itemsize),
        )
    is_right.set(llvm.TRUE)
    f.place(done)
    with f.forever() as end:
        f.jump_if(f.compare("eq", block := f.load("ptr", call, _ALLOCATIONS), NULL), end, "")
        f.store(f.load("ptr", block), call, _ALLOCATIONS)
        f.call("void", "free", block)
    with f.when(f.compare("eq", is_right.get(), 0), llvm.UNLIKELY):
        numbers = f.convert("sext", status, "i64"), f.convert("ptrtoint", f.offset(call, _MESSAGE), "i64")
        details = objects.sequence(tuple, [objects.own(objects.number(number)) for number in numbers])
        f.call("ptr", "PyObject_CallOneArg", objects.constant(_Complaint(step.node.full_name)), details)
        f.jump(objects.error)


class _Complaint:
    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, details: tuple[int, int]) -> None:
        from opscript.ops.library.conformance import KernelError

        status, message = details[0], ctypes.string_at(details[1]).decode(errors="replace")
        if status:
            raise RuntimeError(f"{self.name}: {message or f'failed with {status}'}")
        raise KernelError(f"{self.name} returned a tensor whose dtype or shape is not what its shape rule says")


def _allocator(module: Module) -> str:
    """One block for each tensor: a link to the one before, the DLTensor, its shape and strides, then the data."""
    f = Function(module, "ptr")
    call, dtype, short_rank, shape = f.parameter("ptr"), f.parameter("ptr"), f.parameter("i32"), f.parameter("ptr")
    rank, refuse = f.convert("sext", short_rank, "i64"), f.label()
    f.jump_if(f.compare("ugt", rank, 64), refuse)
    total = f.variable(f.binary("lshr", f.convert("zext", f.load("i8", dtype, 1), "i64"), 3))
    with f.count(i64(0), rank) as dim:
        pair = f.call(
            "{i64, i1}", "llvm.smul.with.overflow.i64", total.get(), size := f.load("i64", f.offset(shape, dim, "i64"))
        )
        f.jump_if(f.binary("or", f.op("i1", f"extractvalue {pair}, 1"), f.compare("slt", size, 0)), refuse)
        total.set(f.op("i64", f"extractvalue {pair}, 0"))
    header = f.binary("add", f.binary("mul", rank, 16), 16 + _TENSOR_BYTES)
    f.jump_if(f.compare("eq", block := f.call("ptr", "malloc", f.binary("add", header, total.get())), NULL), refuse)
    f.store(f.load("ptr", call, _ALLOCATIONS), block)
    f.store(block, call, _ALLOCATIONS)
    tensor = f.offset(block, 16)
    own_shape = f.offset(tensor, _TENSOR_BYTES)
    strides, step = f.offset(own_shape, rank, "i64"), f.variable(i64(1))
    with f.count(i64(0), rank) as turn:
        dim = f.binary("sub", f.binary("sub", rank, 1), turn)
        f.store(size := f.load("i64", f.offset(shape, dim, "i64")), f.offset(own_shape, dim, "i64"))
        f.store(step.get(), f.offset(strides, dim, "i64"))
        step.set(f.binary("mul", step.get(), size))
    fields = {0: f.offset(block, header), 8: i64(_CPU), 16: short_rank, 20: f.load("i32", dtype, align=1)}
    for at, value in {**fields, 24: own_shape, 32: strides, 40: i64(0)}.items():
        f.store(value, tensor, at)
    f.finish(f"ret {tensor}")
    f.place(refuse)
    f.do("ret ptr null")
    return module.add(f)
