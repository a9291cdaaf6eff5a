"""The memory behind arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds

from opscript.types.values import Array

CACHE_LINE = 64


def rounded_up(size: int, unit: int) -> int:
    return size + -size % unit


def new_block(size: int) -> Array:
    """Zeros that begin on a cache line. The array is the owner of all its views."""
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    return np.frombuffer(memory.data, np.uint8, size, -memory.ctypes.data % CACHE_LINE)


def address_of(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def owner_of(array: Array) -> Array:
    """The array that has all the memory which this one is a view of."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def overlapping_groups(arrays: Sequence[Array]) -> list[list[int]]:
    """The indices of the arrays, in groups that may share memory."""
    groups: list[list[int]] = []
    end = 0
    for (low, high), index in sorted((byte_bounds(array), index) for index, array in enumerate(arrays) if array.size):
        if low >= end:
            groups.append([])
        groups[-1].append(index)
        end = max(end, high)
    groups += [[index] for index, array in enumerate(arrays) if not array.size]
    return sorted(groups, key=min)
