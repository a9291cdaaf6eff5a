"""Reversing dimensions, and padding them with a number."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opscript.ops.core.declare import primitive
from opscript.ops.core.layouts import LIKE_INPUT, PADDED
from opscript.ops.core.memory import ALL
from opscript.ops.core.operands import Scalar, Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.rules import fitted, require_fits, same_dtype
from opscript.ops.core.shapes import wrap_dims
from opscript.ops.core.staged import least, require
from opscript.types import Array

_BACKWARDS = slice(None, None, -1)


def _flipped(x: Tensor, dims: Sequence[int]) -> Sequence[int]:
    wrap_dims(dims, x.ndim)
    return list(x.shape)


@primitive(
    "aten::flip(Tensor self, int[] dims) -> Tensor",
    shape=same_dtype(_flipped),
    traits=Trait.SAME_BITS,
    layout=LIKE_INPUT,
)
def flip(x: Array, dims: Sequence[int]) -> Array:
    where: list[Any] = [ALL] * x.ndim
    for dim in wrap_dims(dims, x.ndim) if dims else ():
        where[dim] = _BACKWARDS
    return x[(*where, ...)].copy()


def _padded(x: Tensor, pad: Sequence[int], value: Scalar) -> Sequence[int]:
    require(len(pad) % 2 == 0 and len(pad) <= 2 * x.ndim, "{} cannot pad a tensor of rank {}", pad, x.ndim)
    require_fits(value, x.dtype)
    shape = list(x.shape)
    for back, (before, after) in enumerate(zip(pad[::2], pad[1::2]), 1):
        left = shape[-back] + least(before, 0) + least(after, 0)
        require(left >= 0, "{} would crop more than the tensor of shape {} has", pad, x.shape)
        shape[-back] = shape[-back] + before + after
    return shape


@primitive(
    "aten::constant_pad_nd(Tensor self, SymInt[] pad, Scalar value=0) -> Tensor",
    shape=same_dtype(_padded),
    layout=PADDED,
)
def constant_pad_nd(x: Array, pad: Sequence[int], value: Scalar) -> Array:
    result = np.empty(_padded(x, pad, value), x.dtype)
    result[...] = fitted(value, x.dtype)
    source, target = [], []
    for size, before, after in zip(reversed(x.shape), pad[::2], pad[1::2]):
        start, end = max(-before, 0), size + min(after, 0)
        source.append(slice(start, end))
        target.append(slice(start + before, end + before))
    result[(..., *reversed(target))] = x[(..., *reversed(source))]
    return result
