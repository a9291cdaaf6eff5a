"""Small steps that many operators share. They work on arrays and on staged tensors alike."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import partly_known
from opscript.ops.core.shapes import wrap_dim
from opscript.ops.core.staged import StagedTensor, Undecided, current, require, tensor_type
from opscript.types import TensorType, dtypes
from opscript.types.dtypes import DType

_MAX_STAGED_ITEMS = 256


def items(x: Tensor | None) -> list[Any]:
    """The numbers in a small tensor, such as a shape. None has none."""
    if x is None or isinstance(x, np.ndarray):
        return [] if x is None else x.ravel().tolist()
    if x.size > _MAX_STAGED_ITEMS:
        raise Undecided("a long list of numbers")
    if isinstance(x, StagedTensor) and (known := current().contents_of(x)) is not None:
        return known
    flat = x if x.ndim == 1 else aten.reshape(x, [x.size])
    return [aten.item(aten.select(flat, 0, index)) for index in range(flat.shape[0])]


def item(x: Tensor | None, default: object = None) -> Any:
    if x is None:
        return default
    require(x.size == 1, "expected one number, not a tensor of shape {}", x.shape)
    return x.item() if isinstance(x, np.ndarray) else aten.item(x)


def scalar(number: float, dtype: DType = dtypes.INT64) -> Tensor:
    return aten.full([], number, dtype=dtype)


def vector(numbers: Sequence[int]) -> Tensor:
    return aten.stack([scalar(number) for number in numbers]) if numbers else aten.full([0], 0, dtype=dtypes.INT64)


def positions(count: int, dtype: DType = dtypes.INT64) -> Tensor:
    return aten.arange(0, count, 1, dtype=dtype)


def add_optional(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else aten.add(x, bias)


def product(sizes: Iterable[int]) -> int:
    return functools.reduce(operator.mul, sizes, 1)


def wrap_axes(axes: Iterable[int], rank: int) -> list[int]:
    """Axes counted from 0, in the order given."""
    wrapped = [wrap_dim(axis, rank) for axis in axes]
    require(len(set(wrapped)) == len(wrapped), "an axis appears twice in {}", wrapped)
    return wrapped


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, or one number, shaped to broadcast along an axis of a tensor of that rank."""
    return aten.reshape(x, [x.size if dim == wrap_dim(axis, rank) else 1 for dim in range(rank)])


def same_rank(x: Tensor, *_: object) -> TensorType:
    """A shape rule to fall back on, where even the axes that change are known only at run time."""
    return partly_known(tensor_type(x).dtype, lambda: [None] * x.ndim)


def extremes(dtype: DType) -> tuple[float, float]:
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (False, True) if dtype == dtypes.BOOL else (-np.inf, np.inf)


def pad_constant(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    """Pad the last dimensions. Negative amounts crop."""
    amounts = [amount for pair in reversed(list(zip(before, after))) for amount in pair]
    return (
        x if all(type(amount) is int and not amount for amount in amounts) else aten.constant_pad_nd(x, amounts, value)
    )
