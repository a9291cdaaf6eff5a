"""DLPack in and out. NumPy does the work, but knows neither bfloat16 nor the 8-bit floats."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Protocol

import numpy as np

from opscript.types import Array, dtypes

CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}  # by NumPy's kind
EXTRA_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e4m3fnuz": 11, "float8_e5m2": 12, "float8_e5m2fnuz": 13}
_EXTRA_NAMES = {code: name for name, code in EXTRA_CODES.items()}

# Byte offsets in a DLManagedTensorVersioned, and in the DLTensor that is part of it.
OWNER, DELETER, FLAGS, TENSOR = 8, 16, 24, 32
DATA, DEVICE, RANK, CODE, SHAPE, STRIDES, BYTE_OFFSET, TENSOR_BYTES = 0, 8, 16, 20, 24, 32, 40, 48
_READ_ONLY = 1
_VERSIONED = b"dltensor_versioned"

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Producer(Protocol):
    def __dlpack__(self, **options: object) -> object: ...


def address_in(capsule: object) -> int:
    return int(_capsule_pointer(capsule, _capsule_name(capsule)))


def tensor_in(capsule: object) -> int:
    return address_in(capsule) + TENSOR * bool(_capsule_name(capsule) == _VERSIONED)


def _code_in(capsule: object) -> ctypes.c_uint8:
    return ctypes.c_uint8.from_address(tensor_in(capsule) + CODE)


class _Relay:
    """Hands NumPy a producer's capsule, with unsigned integers in place of a dtype that it would refuse."""

    def __init__(self, producer: Producer) -> None:
        self._producer = producer
        self.extra_dtype: str | None = None
        self.is_writable = False

    def __dlpack__(self, **options: object) -> object:
        capsule = self._producer.__dlpack__(**options)
        if (code := _code_in(capsule)).value in _EXTRA_NAMES:
            self.extra_dtype, code.value = _EXTRA_NAMES[code.value], CODES["u"]
        if _capsule_name(capsule) == _VERSIONED:
            self.is_writable = not ctypes.c_uint64.from_address(address_in(capsule) + FLAGS).value & _READ_ONLY
        return capsule


def import_array(producer: Producer) -> Array:
    array: Array = np.from_dlpack(relay := _Relay(producer))  # type: ignore[arg-type]
    if relay.is_writable and not array.flags.writeable:  # before 2.2.5, NumPy ignores what the producer says
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return array.view(dtypes.named(relay.extra_dtype)) if relay.extra_dtype else array


def export_array(array: Array, **options: object) -> object:
    code = EXTRA_CODES.get(array.dtype.name)
    capsule = (array if code is None else array.view(f"u{array.itemsize}")).__dlpack__(**options)  # type: ignore[arg-type]
    if code is not None:
        _code_in(capsule).value = code
    return capsule
