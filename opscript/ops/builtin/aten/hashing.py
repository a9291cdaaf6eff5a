"""A checksum of a tensor's elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opscript.ops.core.declare import kernel
from opscript.ops.core.operands import Tensor
from opscript.ops.core.shapes import reduced_shape, wrap_dims
from opscript.ops.core.staged import meta, require
from opscript.types import Array, TensorType, dtypes


def _hash_type(x: Tensor, dims: Sequence[int], keepdim: bool, mode: int) -> TensorType:
    require(mode == 0, "hash_tensor has only mode 0, not {}", mode)
    require(x.dtype.kind != "c", "hash_tensor does not support complex tensors", error=NotImplementedError)
    return meta(dtypes.named("uint64"), reduced_shape(x.shape, wrap_dims(dims, x.ndim), bool(keepdim)))


@kernel("aten::hash_tensor(Tensor self, int[1] dim=[], *, bool keepdim=False, int mode=0) -> Tensor", shape=_hash_type)
def hash_tensor(x: Array, dims: Sequence[int], keepdim: bool, mode: int) -> Array:
    """The exclusive or of the elements' bits, once each is widened to 64."""
    shape: Any = _hash_type(x, dims, keepdim, mode).shape
    bits = x.astype(np.float64 if dtypes.is_floating(x.dtype) else np.int64).view(np.uint64)
    return np.bitwise_xor.reduce(bits, wrap_dims(dims, x.ndim), keepdims=True).reshape(shape)
