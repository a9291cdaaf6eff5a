"""The handle of a stateful model: two words for each attribute, which are its kind and its value."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from opscript.codegen.native import llvm
from opscript.codegen.native.emit import dlpack
from opscript.codegen.native.emit.frame import Frame
from opscript.codegen.native.hosts.c.constants import Constants
from opscript.codegen.native.hosts.c.tensors import allocate
from opscript.codegen.native.llvm import NULL, Function, Module, Val, i64
from opscript.types import Array, dtypes

KINDS: list[type] = [type(None), bool, int, float, np.ndarray]
SLOT_BYTES, VALUE = 16, 8


def slot(f: Function, state: Val, position: int) -> Val:
    return f.offset(state, SLOT_BYTES * position)


def private_call(f: Function) -> Val:
    """A call on the stack, whose tensors outlive it unless they are freed."""
    call = f.slot(f"[{dlpack.CALL_BYTES // 8} x i64]")
    dlpack.start_call(f, call)
    return call


def assign(f: Function, place: Val, cls: type, value: Val) -> None:
    """A tensor must come from a private call. The slot then owns it."""
    with f.when(f.compare("eq", f.load("i64", place), KINDS.index(np.ndarray))):
        f.call("void", "free", f.offset(f.load("ptr", place, VALUE), -dlpack.LINK_BYTES))
    f.store(i64(KINDS.index(cls)), place)
    f.store(value, place, VALUE)


def define_handle(namespace: str, initial: Sequence[Array | float | None], constants: Constants) -> Module:
    module = Module()
    with module.define(f"{namespace}_state_free") as f, f.when(f.compare("ne", state := f.parameter("ptr"), NULL)):
        for position in range(len(initial)):
            assign(f, slot(f, state, position), type(None), NULL)
        f.call("void", "free", state)

    with module.define(f"{namespace}_state_new", "ptr") as f:
        frame, call = Frame(f), private_call(f)
        state = f.call("ptr", "calloc", i64(len(initial)), i64(SLOT_BYTES))
        f.jump_if(f.compare("eq", state, NULL), frame.out_of_memory)
        for position, value in enumerate(initial):
            if isinstance(value, np.ndarray):
                word = allocate(frame, call, value.dtype, value.shape)
                f.copy(f.load("ptr", word, dlpack.DATA), constants.address(f, value.copy("C")), i64(value.nbytes))
            else:
                word = llvm.literal(value or 0, dtypes.FLOAT64 if isinstance(value, float) else dtypes.INT64)
            assign(f, slot(f, state, position), type(value), word)
        f.finish(f"ret {state}")
        f.place(frame.out_of_memory)
        f.call("void", f"{namespace}_state_free", state)
        f.finish("ret ptr null")
    return module
