"""Calling a kernel that is written in C, by the convention of the generated header."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from opscript.codegen.native import llvm
from opscript.codegen.native.emit import dlpack
from opscript.codegen.native.emit.frame import Frame
from opscript.codegen.native.expressions import Expr
from opscript.codegen.native.llvm import NULL, Val, i64
from opscript.codegen.native.plan import ArrayResult, Foreign


@contextlib.contextmanager
def call_kernel(frame: Frame, kernel: Val, step: Foreign) -> Iterator[tuple[Val, Val]]:
    """What is emitted inside runs if the call fails. It gets the status, which is 0 for a result that breaks the
    shape rule, and the message."""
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
                i64(dlpack.CPU),
                i64(dlpack.rank_and_dtype(len(value.shape), value.storage.dtype)),
                shape,
                strides,
                i64(0),
            ]
        )

    call, slots = f.slot(f"[{dlpack.CALL_BYTES // 8} x i64]"), [frame.words([i64(0)]) for _ in step.results]
    dlpack.start_call(f, call)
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
        wanted = dlpack.rank_and_dtype(len(result.shape), result.storage.dtype)
        f.jump_if(f.compare("ne", f.load("i64", tensor, dlpack.RANK), wanted), done)
        for dim, size in enumerate(result.shape):
            f.jump_if(
                f.compare(
                    "ne", f.load("i64", f.load("ptr", tensor, dlpack.SHAPE), 8 * dim), frame.emitter().size(size)
                ),
                done,
            )
        f.copy(
            data(result),
            f.load("ptr", tensor, dlpack.DATA),
            emitter.size(result.storage.count * result.storage.dtype.itemsize),
        )
    is_right.set(llvm.TRUE)
    f.place(done)
    dlpack.free_allocations(f, call)
    with f.when(f.compare("eq", is_right.get(), 0), llvm.UNLIKELY):
        yield status, f.offset(call, dlpack.MESSAGE)
