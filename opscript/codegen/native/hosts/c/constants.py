"""The arrays that a library holds, as one block of bytes."""

from __future__ import annotations

import ctypes
import hashlib

import numpy as np

from opscript.codegen.native.llvm import Function, Val
from opscript.types import Array

ALIGNMENT = 64


class Constants:
    """Equal arrays are held once, though several functions, or versions of one, have packed them."""

    def __init__(self, symbol: str) -> None:
        self.symbol = symbol
        self.pieces: list[bytes] = []
        self._size = 0
        self._by_content: dict[bytes, int] = {}
        self._by_identity: dict[int, tuple[Array, int]] = {}

    def address(self, f: Function, array: Array) -> Val:
        if id(array) not in self._by_identity:
            self._by_identity[id(array)] = array, self._place(array)
        return f.offset(f.module.external(self.symbol), self._by_identity[id(array)][1])

    def _place(self, array: Array) -> int:
        low, high = np.lib.array_utils.byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        data = ctypes.string_at(low, high - low)
        if (key := hashlib.sha256(data).digest()) not in self._by_content:
            self._by_content[key] = self._size
            self.pieces += data, bytes(-len(data) % ALIGNMENT)
            self._size += len(data) + len(self.pieces[-1])
        return self._by_content[key] + array.ctypes.data - low
