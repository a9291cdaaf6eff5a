"""Random numbers drawn as torch draws them on the CPU, so that a seed gives the same values.

Both use the Mersenne Twister. What is reproduced here is how its 32-bit words become numbers.
"""

from __future__ import annotations

import contextvars
import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from opscript.types import Array, dtypes
from opscript.types.dtypes import FLOAT64, DType

_BLOCK = 16  # normal numbers are made this many at a time, unless fewer are wanted
_WIDE_RANGE = 2**28  # integers from a range this wide take two words


class Generator(np.random.Generator):
    """A NumPy generator that is seeded as torch's is."""

    def __init__(self, device: str = "cpu") -> None:
        super().__init__(np.random.MT19937())
        self.manual_seed(67280421310721)  # torch's too

    def manual_seed(self, seed: int) -> Generator:
        if not -(2**63) <= seed < 2**64:
            raise RuntimeError(f"the seed {seed} does not fit in 64 bits")
        self.bit_generator.state = np.random.RandomState(seed % 2**32).get_state(legacy=False)
        self.last_seed = seed % 2**64
        self.spare_normals: list[float] = []  # they come in pairs
        return self

    def seed(self) -> int:
        return self.manual_seed(int.from_bytes(os.urandom(8))).initial_seed()

    def initial_seed(self) -> int:
        return self.last_seed


DEFAULT = Generator()
DEFAULT.seed()
_FIRST_SEED = DEFAULT.last_seed
# Gives the generator of calls that name none. A call on another library's tensors draws from that library's.
AMBIENT: contextvars.ContextVar[Callable[[], Generator] | None] = contextvars.ContextVar("generator", default=None)


def default_generator() -> Generator:
    borrow = AMBIENT.get()
    return DEFAULT if borrow is None else borrow()


def has_been_seeded() -> bool:
    return DEFAULT.last_seed != _FIRST_SEED


def _words(source: np.random.Generator, count: int, wide: bool) -> Array:
    """Words with at least 32 random bits, or 64 if they are wide."""
    words: Array = source.bit_generator.random_raw(2 * count if wide else count)
    return (words[::2] << 32) ^ words[1::2] if wide else words


def uniform(source: np.random.Generator, count: int, dtype: DType) -> Any:
    """Numbers in [0, 1), in float32 unless the dtype is float64."""
    digits = 53 if dtype == FLOAT64 else 24
    words = _words(source, count, digits > 32)
    words &= 2**digits - 1
    return words.view(np.int64).astype(dtypes.for_arithmetic(dtype)) * 2.0**-digits


def integers(source: np.random.Generator, count: int, low: int, high: int) -> Any:
    span = high - low
    words = _words(source, count, span >= _WIDE_RANGE)
    return ((words % span if span < 2**64 else words) + low % 2**64).view(np.int64)


def _box_muller(for_radius: Array, for_angle: Array) -> tuple[Array, Array]:
    radius, angle = np.sqrt(-2 * np.log(1 - for_radius)), 2 * math.pi * for_angle
    return radius * np.cos(angle), radius * np.sin(angle)


def _normal_blocks(uniforms: Array) -> Array:
    halves = uniforms.reshape(-1, 2, _BLOCK // 2)
    return np.stack(_box_muller(halves[:, 0], halves[:, 1]), 1).ravel()


def normal(source: np.random.Generator, count: int, dtype: DType) -> Any:
    if count < _BLOCK:
        return normal_one_by_one(source, count)
    values, whole = uniform(source, count, dtype), count - count % _BLOCK
    values[:whole] = _normal_blocks(values[:whole])
    if whole < count:
        values[-_BLOCK:] = _normal_blocks(uniform(source, _BLOCK, dtype))
    return values


def normal_one_by_one(source: np.random.Generator, count: int) -> Array:
    spare: Any = getattr(source, "spare_normals", [])
    pairs = uniform(source, (count - len(spare) + 1) // 2 * 2, FLOAT64).reshape(-1, 2)
    values = np.concatenate((spare, np.array(_box_muller(pairs[:, 1], pairs[:, 0])).T.ravel()))
    spare[:] = values[count:]
    return values[:count]
