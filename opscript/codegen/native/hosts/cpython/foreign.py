"""A call of a kernel in C, whose failure is an exception."""

from __future__ import annotations

import ctypes

import numpy as np

from opscript.codegen.native.emit.foreign import call_kernel
from opscript.codegen.native.emit.frame import Frame
from opscript.codegen.native.hosts.cpython import api as py
from opscript.codegen.native.plan import Foreign


def emit_call(frame: Frame, objects: py.Objects, step: Foreign) -> None:
    f = frame.f
    kernel = f.load("ptr", f.load("ptr", objects.constant(np.array([step.address], np.uint64)), py.ARRAY_DATA))
    with call_kernel(frame, kernel, step) as (status, message):
        numbers = f.convert("sext", status, "i64"), f.convert("ptrtoint", message, "i64")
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
