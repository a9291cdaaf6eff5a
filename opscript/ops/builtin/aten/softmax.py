"""Softmax and the other operators that normalise exponentials."""

import math
from collections.abc import Callable

import numpy as np

from opscript.ops.core.accumulation import Dims, cast, count_along, reduced, require_floating, size_along, widened
from opscript.ops.core.declare import OUT, composite
from opscript.ops.core.layouts import CONTIGUOUS
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import wrap_dims
from opscript.ops.core.staged import known_to_hold, proved, require, tensor_type
from opscript.ops.primitives.summation import add_up, reduce
from opscript.types import Array, TensorType, dtypes
from opscript.types.dtypes import DType


def _softmax_shape(x: Tensor, dim: int, dtype: DType | None) -> TensorType:
    known = tensor_type(x)
    if known.shape is not None:
        size_along(x, dim)
    return known if dtype is None else TensorType(dtype, known.shape)


def _largest(x: Tensor, dims: Dims) -> Tensor:
    """`amax` that keeps its dimensions and gives -inf for no elements, since a loop's sizes may not tell which."""
    if known_to_hold(count_along(x, dims) > 0):
        return aten.amax(x, dims, True)
    axes = wrap_dims(dims, x.ndim)
    amounts = [amount for dim in reversed(range(x.ndim)) for amount in (0, int(dim in axes))]
    return aten.amax(aten.constant_pad_nd(x, amounts, -math.inf), dims, True)


def _shifted(x: Tensor, dim: int) -> Tensor:
    """`x` less its largest value, so that no exponential overflows."""
    require_floating(x.dtype, "softmax")
    x = widened(x)
    return x if proved(size_along(x, dim) == 0) else aten.sub(x, _largest(x, [dim]))


def _on_arrays(finish: Callable[[Array, tuple[int, ...]], Array]) -> Callable[..., Array]:
    def run(x: Array, dim: int, dtype: DType | None) -> Array:
        x = cast(x, dtype)
        axes = wrap_dims([dim], x.ndim)
        require_floating(x.dtype, "softmax")
        if not x.size:
            return x.copy()
        wide: Array = widened(x)
        return finish(np.asarray(wide - reduce(np.maximum, wide, axes, True)), axes).astype(x.dtype, copy=False)

    return run


def _normalise(shifted: Array, axes: tuple[int, ...]) -> Array:
    np.exp(shifted, shifted)
    shifted /= add_up(shifted, axes, True, shifted.dtype)
    return shifted


def _normalise_logarithms(shifted: Array, axes: tuple[int, ...]) -> Array:
    shifted -= np.log(add_up(np.exp(shifted), axes, True, shifted.dtype))
    return shifted


@composite(
    "aten::softmax.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor",
    "aten::special_softmax(Tensor self, int dim, ScalarType? dtype=None) -> Tensor",
    variants=OUT,
    fast=_on_arrays(_normalise),
    shape=_softmax_shape,
    traits=Trait.MULTI_PASS,
)
def softmax(x: Tensor, dim: int, dtype: DType | None) -> Tensor:
    x = cast(x, dtype)
    powers = aten.exp(_shifted(x, dim))
    return cast(aten.div(powers, aten.sum(powers, [dim], True)), x.dtype)


@composite(
    "aten::log_softmax.int(Tensor self, int dim, ScalarType? dtype=None) -> Tensor",
    "aten::special_log_softmax(Tensor self, int dim, *, ScalarType? dtype=None) -> Tensor",
    variants=OUT,
    fast=_on_arrays(_normalise_logarithms),
    shape=_softmax_shape,
    traits=Trait.MULTI_PASS,
)
def log_softmax(x: Tensor, dim: int, dtype: DType | None) -> Tensor:
    x = cast(x, dtype)
    shifted = _shifted(x, dim)
    return cast(aten.sub(shifted, aten.log(aten.sum(aten.exp(shifted), [dim], True))), x.dtype)


@composite("aten::_softmax(Tensor self, int dim, bool half_to_float) -> Tensor", layout=CONTIGUOUS)
def core_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return aten.softmax(x, dim, dtypes.FLOAT32 if half_to_float else None)


@composite("aten::_log_softmax(Tensor self, int dim, bool half_to_float) -> Tensor", layout=CONTIGUOUS)
def core_log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return aten.log_softmax(x, dim, dtypes.FLOAT32 if half_to_float else None)


@composite("aten::_safe_softmax(Tensor self, int dim, ScalarType? dtype=None) -> Tensor", layout=CONTIGUOUS)
def safe_softmax(x: Tensor, dim: int, dtype: DType | None) -> Tensor:
    """Gives zeros, not NaNs, for a row that is wholly masked."""
    return aten.masked_fill(aten.softmax(x, dim, dtype), aten.all(aten.isneginf(x), dim, True), 0)


@composite(
    "aten::_masked_softmax(Tensor self, Tensor mask, int? dim=None, int? mask_type=None) -> Tensor", layout=CONTIGUOUS
)
def masked_softmax(x: Tensor, mask: Tensor, dim: int | None, mask_type: int | None) -> Tensor:
    require(mask_type in (0, 1, 2), "mask_type must be 0 (attention), 1 (padding) or 2 (the input's shape)")
    if mask_type == 1 and mask.ndim == 2 and x.ndim == 4:
        mask = aten.unsqueeze(aten.unsqueeze(mask, 1), 1)
    return aten.softmax(aten.masked_fill(x, mask, -math.inf), -1 if dim is None else dim)


def _logsumexp_of_array(x: Array, dims: Dims, keepdim: bool) -> Tensor:
    if not x.size or x.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
        return logsumexp(x, dims, keepdim)
    axes = wrap_dims(dims, x.ndim)
    shift = reduce(np.maximum, x, axes, True)
    shift[~np.isfinite(shift)] = 0
    total = np.log(add_up(np.exp(x - shift), axes, True, x.dtype)) + shift
    return total if keepdim else total.squeeze(axes)


@composite(
    "aten::logsumexp(Tensor self, int[1] dim, bool keepdim=False) -> Tensor",
    variants=OUT,
    aliases=["special_logsumexp"],
    fast=_logsumexp_of_array,
    shape=lambda x, dims, keepdim: reduced(x, dims, keepdim, dtypes.to_inexact(x.dtype)),
    traits=Trait.MULTI_PASS,
)
def logsumexp(x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    dtype = dtypes.to_inexact(x.dtype)
    x = cast(x, dtypes.for_arithmetic(dtype))
    if proved(count_along(x, dims) == 0):
        return cast(aten.log(aten.sum(x, dims, keepdim)), dtype)
    shift = aten._replace_nonfinite(_largest(aten.real(x), dims), 0.0, 0.0, 0.0)
    total = aten.add(aten.log(aten.sum(aten.exp(aten.sub(x, shift)), dims, True)), shift)
    return cast(total if keepdim else aten.squeeze(total, list(wrap_dims(dims, x.ndim))), dtype)
