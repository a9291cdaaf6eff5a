"""The dtypes of quantized tensors. An element is a whole `level`, and stands for `(level - zero_point) * scale`.

The scale and the zero point are part of the dtype, so they follow the levels through every view, copy, list and
branch, and the compiler knows them wherever it knows the dtype.
"""

from __future__ import annotations

import functools
import json
from typing import NamedTuple

import numpy as np

from opscript.types.dtypes import INT8, INT32, UINT8, DType

LEVELS_OF_CODE = {12: INT8, 13: UINT8, 14: INT32}  # torch's qint8, quint8 and qint32


class Quantization(NamedTuple):
    levels: DType
    scale: float
    zero_point: int

    @property
    def dtype(self) -> DType:
        return _dtype(self.levels, json.dumps([float(self.scale), int(self.zero_point)]))


class ChannelQuantization(NamedTuple):
    """Only weights have it, until they are packed."""

    levels: DType
    scales: list[float]
    zero_points: list[float]
    axis: int

    @property
    def dtype(self) -> DType:
        return _dtype.__wrapped__(self.levels, json.dumps(self[1:]))


@functools.lru_cache(maxsize=4096)  # native code tells them apart by identity
def _dtype(levels: DType, parameters: str) -> DType:
    """The second field is empty. It keeps NumPy from taking a level for a number."""
    return np.dtype([("level", levels), (parameters, UINT8, (0,))])


@functools.lru_cache(maxsize=1024)
def quantization_of(dtype: DType) -> Quantization | ChannelQuantization | None:
    match dtype.names:
        case ("level", str(text)) if text.startswith("[") and dtype[1].itemsize == 0:
            parameters = json.loads(text)
            return (Quantization if len(parameters) == 2 else ChannelQuantization)(dtype[0], *parameters)
    return None
