"""How a tensor prints, in eager code and in scripts."""

import numpy as np

from opscript.types import Array


def tensor_repr(array: Array, device: str | None = None) -> str:
    parts = [np.array2string(array, precision=4, separator=", ", prefix="tensor(")]
    if device:
        parts.append(f"device={device!r}")
    if not array.size and array.ndim > 1:
        parts.append(f"size={array.shape}")
    if array.dtype.name not in ("float32", "int64", "bool", "complex64"):
        parts.append(f"dtype={array.dtype}")
    return f"tensor({', '.join(parts)})"
