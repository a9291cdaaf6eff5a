"""The matrix product, with batches that broadcast."""

from typing import Any

import numpy as np

from opscript.ops.core.accumulation import widened
from opscript.ops.core.checks import require_dtype, require_same_dtype
from opscript.ops.core.declare import OUT, primitive
from opscript.ops.core.operands import Tensor
from opscript.ops.core.shapes import broadcast_shapes
from opscript.ops.core.staged import meta, require
from opscript.types import Array, TensorType

_BLAS_DTYPES = frozenset(map(np.dtype, "fdFD"))
_FEW = 1024


def product_shape(a: Tensor, b: Tensor) -> list[int]:
    require(a.ndim > 0 and b.ndim > 0, "matmul needs tensors of rank 1 or more, not {} and {}", a.ndim, b.ndim)
    left, right = a.shape, b.shape
    require(left[-1] == right[-2:][0], "shapes {} and {} cannot be multiplied", list(left), list(right))
    return [*broadcast_shapes(left[:-2], right[:-2]), *left[-2:-1], *right[1:][-1:]]


def _product_rule(a: Tensor, b: Tensor) -> TensorType:
    require_same_dtype("matmul", a, b)
    require_dtype("matmul", a, "ifc")
    return meta(a.dtype, product_shape(a, b))


@primitive("aten::matmul(Tensor self, Tensor other) -> Tensor", shape=_product_rule, variants=OUT)
def matmul(a: Array, b: Array) -> Array:
    if a.dtype != b.dtype or a.dtype not in _BLAS_DTYPES:
        _product_rule(a, b)
        return np.asarray(_blas_product(widened(a), widened(b)), a.dtype)
    try:
        product: Array = _blas_product(a, b)
        return product
    except ValueError:
        product_shape(a, b)  # says which shapes
        raise


def _blas_product(a: Array, b: Array) -> Any:
    if a.ndim == b.ndim == 2 and len(b) > 1 and a.size + b.size <= _FEW:  # half the cost of a call of `matmul`
        return a.dot(b)
    if a.ndim > 2 and b.ndim == 2 and a.size:  # one large product beats a stack of small ones
        return np.matmul(a.reshape(-1, a.shape[-1]), b).reshape(*a.shape[:-1], b.shape[1])
    return np.matmul(a, b)
