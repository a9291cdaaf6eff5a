"""Keeping what threads and builtins may still use while the interpreter shuts down."""

import ctypes
from typing import TypeVar

Kept = TypeVar("Kept")


def immortal(value: Kept) -> Kept:
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))(value)
    return value
