"""Element types: their names and codes in torch, and torch's promotion rules."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]

# NumPy's name -> (the name in a tensor type, torch's ScalarType code)
SPELLINGS = {
    "uint8": ("Byte", 0),
    "int8": ("Char", 1),
    "int16": ("Short", 2),
    "int32": ("Int", 3),
    "int64": ("Long", 4),
    "float16": ("Half", 5),
    "float32": ("Float", 6),
    "float64": ("Double", 7),
    "complex64": ("ComplexFloat", 9),
    "complex128": ("ComplexDouble", 10),
    "bool": ("Bool", 11),
    "bfloat16": ("BFloat16", 15),
    "float8_e5m2": ("Float8_e5m2", 23),
    "float8_e4m3fn": ("Float8_e4m3fn", 24),
    "float8_e5m2fnuz": ("Float8_e5m2fnuz", 25),
    "float8_e4m3fnuz": ("Float8_e4m3fnuz", 26),
    "uint16": ("UInt16", 27),
    "uint32": ("UInt32", 28),
    "uint64": ("UInt64", 29),
}
IN_ML_DTYPES = frozenset({"bfloat16", "float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e4m3fnuz"})
ALIASES = {
    "short": "int16",
    "int": "int32",
    "long": "int64",
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "cfloat": "complex64",
    "cdouble": "complex128",
}

BOOL: DType = np.dtype("bool")
INT8: DType = np.dtype("int8")
UINT8: DType = np.dtype("uint8")
INT32: DType = np.dtype("int32")
INT64: DType = np.dtype("int64")
FLOAT16: DType = np.dtype("float16")
FLOAT32: DType = np.dtype("float32")
FLOAT64: DType = np.dtype("float64")
COMPLEX64: DType = np.dtype("complex64")
COMPLEX128: DType = np.dtype("complex128")


class Category(IntEnum):
    BOOL = 0
    INTEGER = 1
    FLOAT = 2
    COMPLEX = 3


# The dtype that a Python number has when no tensor outranks it.
OF_NUMBER: dict[type, DType] = {bool: BOOL, int: INT64, float: FLOAT32, complex: COMPLEX64}


@functools.cache
def named(name: str) -> DType:
    """The dtype that torch calls `torch.<name>`."""
    if name in IN_ML_DTYPES:
        import ml_dtypes

        name = getattr(ml_dtypes, name).__name__  # importing it has taught NumPy the name
    return np.dtype(ALIASES.get(name, name))


def from_code(code: int) -> DType:
    for name, (_, known) in SPELLINGS.items():
        if known == code:
            return named(name)
    raise ValueError(f"ScalarType {code} is not supported")


@functools.cache
def category(dtype: DType) -> Category:
    if dtype.names:
        raise RuntimeError("this operator cannot compute with a quantized tensor, or with any array of records")
    return Category({"b": 0, "i": 1, "u": 1, "c": 3}.get(dtype.kind, 2))


def is_machine_real(dtype: DType) -> bool:
    """Whether it is a bool, an integer or an IEEE float. The `kind` of float8_e5m2 claims that it is one."""
    return dtype.char in "?bBhHiIlLqQefd"


def is_machine_number(dtype: DType) -> bool:
    return is_machine_real(dtype) or dtype.char in "FD" or is_bfloat16(dtype)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_floating(dtype: DType) -> bool:
    return category(dtype) is Category.FLOAT


def is_inexact(dtype: DType) -> bool:
    return category(dtype) >= Category.FLOAT


def to_inexact(dtype: DType) -> DType:
    return dtype if is_inexact(dtype) else FLOAT32


def to_real(dtype: DType) -> DType:
    return {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}.get(dtype, dtype)


def to_complex(dtype: DType) -> DType:
    return COMPLEX128 if to_real(dtype) == FLOAT64 else COMPLEX64


@functools.cache
def for_arithmetic(dtype: DType) -> DType:
    """16-bit floats are computed in float32, and rounded once for each operator."""
    return FLOAT32 if is_floating(dtype) and dtype.itemsize < 4 else dtype


def can_cast(source: DType, target: DType) -> bool:
    """Whether a result may be written into an existing tensor."""
    return category(source) <= category(target)


@functools.cache
def promote(left: DType, right: DType) -> DType:
    low, high = sorted((left, right), key=category)
    if left == right or (category(low) < category(high) and not is_inexact(low)):
        return high
    promoted = np.promote_types(for_arithmetic(low), for_arithmetic(high))
    if category(promoted) > category(high):
        raise RuntimeError(f"no dtype holds both {left} and {right}")
    return promoted


def result_type(ranked: Iterable[DType], rank_zero: Iterable[DType] = (), numbers: Iterable[type] = ()) -> DType:
    """Rank-0 tensors, then Python numbers, count only where their category is higher than all before them."""
    result: DType | None = None
    for group in (list(ranked), list(rank_zero), [OF_NUMBER[number] for number in numbers]):
        if group:
            found = functools.reduce(promote, group)
            if result is None:
                result = found
            elif category(found) > category(result):
                result = to_complex(result) if is_floating(result) else found
    assert result is not None
    return result
