"""Strides, layouts, casts and writes, as torch does them, for the kernels that handle NumPy arrays directly."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.lib.stride_tricks import as_strided

from opscript.ops.core.staged import require
from opscript.types import Array
from opscript.types.dtypes import DType

_LARGEST_E4M3 = 448
_RANK_OF_FORMAT = {"channels_last": 4, "channels_last_3d": 5}
ALL = slice(None)

Shape = tuple[int, ...]
Order = Sequence[int]  # the dimensions, from outermost to innermost


class Strided(Protocol):
    """An array, or what is known of one. Strides may be in bytes or in elements."""

    @property
    def shape(self) -> Shape: ...
    @property
    def strides(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...


def restrided(x: Array, shape: Sequence[int], byte_strides: Sequence[int]) -> Array:
    """A view from the first element of `x`, writable if `x` is. The caller keeps it within bounds."""
    if x.flags.forc and x.size:
        return np.ndarray(shape, x.dtype, x, 0, byte_strides)  # a fifth of the cost
    return as_strided(x, shape, byte_strides)


def storage_extent(x: Array) -> tuple[int, int]:
    """Where `x` starts in the array that it is a view of, and that array's length, both in elements."""
    root: Array = x
    owner: Any = x
    while (owner := getattr(owner, "base", None)) is not None:
        root = owner if isinstance(owner, np.ndarray) else root
    if not root.size:
        return 0, 0
    low, high = np.lib.array_utils.byte_bounds(root)
    return (x.__array_interface__["data"][0] - low) // x.itemsize, (high - low) // x.itemsize


def require_writable(x: Array, *, expanded_too: bool = False) -> None:
    if not x.flags.writeable:
        raise RuntimeError("this tensor is read-only, so it cannot be written to; clone it first")
    if 0 in x.strides and not expanded_too and x.size:
        shared = any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.strides))
        require(not shared, "an expanded tensor cannot be written to, since its elements share memory; clone it first")


def assign(x: Array, index: Any, values: Array) -> None:
    """`x[index] = values` for an index with arrays in it, where NumPy minds neither overlap nor leading 1s."""
    while values.ndim > 1 and len(values) == 1:
        values = values[0]
    x[index] = values.copy() if np.may_share_memory(x, values) else values


def castable(x: Array, dtype: DType) -> Array:
    """What to cast in place of `x`: torch drops an imaginary part in silence, where NumPy warns."""
    real = x.real if x.dtype.kind == "c" and dtype.kind not in "cb" else x
    if dtype.kind == "V" and dtype.itemsize == 1 and dtype.name == "float8_e4m3fn":  # torch saturates this one
        return np.asarray(real.astype(np.float32).clip(-_LARGEST_E4M3, _LARGEST_E4M3))
    return real


def memory_order(memory_format: str | None, rank: int) -> list[int] | None:
    """The dimensions from outermost to innermost, for the formats that put the channels last."""
    if memory_format in (None, "contiguous_format", "preserve_format"):
        return None
    require(memory_format in _RANK_OF_FORMAT, "there is no memory format '{}'", memory_format)
    wanted = _RANK_OF_FORMAT[str(memory_format)]
    require(rank == wanted, "{} is for tensors of rank {}, not {}", memory_format, wanted, rank)
    return [0, *range(2, rank), 1]


@functools.lru_cache(maxsize=1024)
def stride_order(shape: Shape, *operands: tuple[Shape, Shape]) -> Order:
    """The order in which torch walks operands of these shapes and strides, broadcast to `shape`.

    The first that steps along both of two dimensions decides between them. Where none does, they stay as they are.
    """
    steps = [
        [0] * (len(shape) - len(sizes)) + [0 if size == 1 else abs(step) for size, step in zip(sizes, strides)]
        for sizes, strides in operands
    ]

    def is_outside(one: int, other: int) -> bool | None:
        for step in steps:
            if step[one] and step[other]:
                if step[one] != step[other]:
                    return step[one] > step[other]
                if shape[one] > shape[other]:
                    return True
        return None

    inner_first = [dim for dim in reversed(range(len(shape))) if shape[dim] != 1]
    for moving in range(1, len(inner_first)):
        for at in reversed(range(moving)):
            verdict = is_outside(inner_first[at], inner_first[moving])
            if verdict:
                inner_first[at], inner_first[moving], moving = inner_first[moving], inner_first[at], at
            elif verdict is not None:
                break
    return tuple(dim if size == 1 else inner_first.pop() for dim, size in enumerate(shape))


def copy_in_order(x: Array, dtype: DType, order: Order) -> Array:
    return x.transpose(order).astype(dtype, "C").transpose(sorted(range(x.ndim), key=order.__getitem__))


def copy_of(x: Array, dtype: DType, memory_format: str | None = None) -> Array:
    """A copy in the given format; by default, in the order that `x` has."""
    source = x if dtype is x.dtype else castable(x, dtype)
    if memory_format is not None and memory_format != "preserve_format":
        order = memory_order(memory_format, x.ndim)
        return source.astype(dtype, "C") if order is None else copy_in_order(source, dtype, order)
    if x.flags.forc:
        return source.astype(dtype)
    return copy_in_order(source, dtype, stride_order(x.shape, (x.shape, x.strides)))


def has_format(x: Array, memory_format: str) -> bool:
    if memory_format not in _RANK_OF_FORMAT:
        return x.flags.c_contiguous
    return x.ndim == _RANK_OF_FORMAT[memory_format] and np.moveaxis(x, 1, -1).flags.c_contiguous
