"""A group is a generator of (name, answer). An answer is an array (compared by bits), plain data, or one of these."""

import functools
from pathlib import Path
from typing import NamedTuple

import libcuda
import numpy as np

GROUPS = {}


class Close(NamedTuple):
    values: np.ndarray
    relative: float
    absolute: float = 0


class Expected(NamedTuple):
    """An answer that is known without asking the hardware."""

    found: object
    wanted: object = True


def group(function):
    GROUPS[function.__name__] = function
    return function


def noise(count: int, seed: int = 0) -> np.ndarray:
    """Random bits that do not depend on NumPy's version."""
    x = (np.arange(count, dtype=np.uint64) + np.uint64(1 + (seed << 32))) * np.uint64(0x9E3779B97F4A7C15)
    for _ in range(3):
        x = (x ^ x >> np.uint64(29)) * np.uint64(0xD6E8FEB86659FD93)
    return x ^ x >> np.uint64(32)


def uniform(shape, seed: int = 0) -> np.ndarray:
    """Between -1 and 1."""
    return (noise(int(np.prod(shape)), seed).view(np.int64) / 2.0**63).reshape(shape)


def encode(values: np.ndarray, type_: str) -> np.ndarray:
    """The bits of floats of a PTX type."""
    with np.errstate(over="ignore"):
        if type_ == "bf16":
            return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        return values.astype(f"float{type_[-2:]}").view(f"uint{type_[-2:]}")


def decode(bits: np.ndarray, type_: str) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32) if type_ == "bf16" else bits.view(f"float{type_[-2:]}")


@functools.cache
def module() -> int:
    libcuda.start()
    return libcuda.load(libcuda.to_ptx(Path(__file__).with_name("kernels.ll").read_text()))


def kernel(name: str) -> int:
    """One of kernels.ll."""
    return libcuda.function(module(), name)
