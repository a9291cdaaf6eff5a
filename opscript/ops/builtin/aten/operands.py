"""Checks and casts that the linear-algebra and neural-network families share."""

from typing import Any

from opscript.ops.registry import aten
from opscript.ops.staged import require
from opscript.types import Array, dtypes
from opscript.types.dtypes import DType


def cast(x: Any, dtype: DType) -> Any:
    return x if x.dtype == dtype else aten._to_copy(x, dtype=dtype)


def widened(x: Any) -> Any:
    """A 16-bit float tensor as float32, so that a composite rounds only once, at its end."""
    return cast(x, dtypes.for_arithmetic(x.dtype))


def widened_array(x: Array) -> Array:
    return x.astype(dtypes.for_arithmetic(x.dtype), copy=False)


def require_dtype(name: str, x: Any, kinds: str) -> None:
    """`kinds` spells the accepted categories: b for bool, i for integer, f for float and c for complex."""
    if "bifc"[dtypes.category(x.dtype)] not in kinds:
        raise NotImplementedError(f"{name} does not support tensors of dtype {x.dtype}")


def require_same_dtype(name: str, first: Any, *others: Any) -> None:
    for other in others:
        if other is not None and other.dtype != first.dtype:
            raise RuntimeError(f"{name} needs tensors of one dtype, not {first.dtype} and {other.dtype}")


def require_rank(name: str, x: Any, *ranks: int, error: type[Exception] = RuntimeError) -> None:
    if x.ndim not in ranks:
        wanted = " or ".join(map(str, ranks))
        require(False, "{} needs a tensor of rank {}, not shape {}", name, wanted, list(x.shape), error=error)


def require_shape(name: str, x: Any, shape: Any, error: type[Exception] = RuntimeError) -> None:
    fits = x.ndim == len(shape)
    for have, want in zip(x.shape, shape):
        fits = fits & (have == want)
    require(fits, "{} must have shape {}, not {}", name, shape, x.shape, error=error)
