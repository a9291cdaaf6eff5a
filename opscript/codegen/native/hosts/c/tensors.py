"""Making DLTensors from a call's memory."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from opscript.codegen.native import llvm
from opscript.codegen.native.emit import dlpack
from opscript.codegen.native.emit.frame import Frame
from opscript.codegen.native.llvm import NULL, Val, i32, i64
from opscript.codegen.native.plan import ArrayResult, dense_strides
from opscript.types import sizes
from opscript.types.dtypes import DType
from opscript.types.sizes import Size


def allocate(frame: Frame, call: Val, dtype: DType, shape: Sequence[Size]) -> Val:
    f, emitter = frame.f, frame.emitter()
    boxed_dtype, extents = frame.words([i64(dlpack.packed_dtype(dtype))]), frame.words(list(map(emitter.size, shape)))
    tensor = f.call("ptr", f.load("ptr", call), call, boxed_dtype, i32(len(shape)), extents)
    f.jump_if(f.compare("eq", tensor, NULL), frame.out_of_memory)
    return tensor


def is_dense(view: ArrayResult) -> bool:
    steps = zip(view.shape, view.strides, dense_strides(view.shape))
    return all(size == 1 or step == dense for size, step, dense in steps)


def copy(frame: Frame, call: Val, view: ArrayResult) -> Val:
    """A contiguous tensor with the view's elements."""
    f, emitter, dtype = frame.f, frame.emitter(), view.storage.dtype
    tensor, element = allocate(frame, call, dtype, view.shape), llvm.memory_type(dtype)
    target = f.load("ptr", tensor, dlpack.DATA)
    source = f.offset(frame.pointer(view.storage), emitter.size(view.offset), element)
    if is_dense(view):
        f.copy(target, source, emitter.size(sizes.product(view.shape) * dtype.itemsize))
        return tensor
    dims = [list(map(emitter.size, dim)) for dim in zip(view.shape, view.strides, dense_strides(view.shape))]
    with contextlib.ExitStack() as loops:
        for size, step, dense in dims:
            index = loops.enter_context(f.count(i64(0), size))
            source = f.offset(source, f.binary("mul", index, step), element)
            target = f.offset(target, f.binary("mul", index, dense), element)
        f.store(f.load(element, source), target)
    return tensor
