"""Writing to the elements that tensors of indices or masks pick out.

Every index is checked before the first write. Where indices repeat and nothing accumulates, the last one wins.
"""

from collections.abc import Callable, Sequence

import numpy as np

from opscript.ops.core.checks import decompose_only_if
from opscript.ops.core.declare import composite, kernel
from opscript.ops.core.layouts import LIKE_INPUT
from opscript.ops.core.memory import castable, require_writable
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import (
    fitted,
    known,
    require_broadcasts,
    same_dtype,
)
from opscript.ops.core.shapes import broadcast_shapes, wrap_dim
from opscript.ops.core.staged import is_tensor, require
from opscript.ops.primitives.gathering import require_in_range
from opscript.ops.primitives.scattering import (
    check_index_put,
    check_scatter,
    check_slices,
    index_copy,
    index_put,
    reduce_into,
    require_dtype_of,
    scatter,
    slices_along,
    updating,
)
from opscript.types import Array, dtypes
from opscript.types.dtypes import BOOL, INT64


def _require_reduction(reduce: str, *choices: str) -> None:
    require(known(reduce) in choices, "reduce must be one of {}, not '{}'", ", ".join(choices), reduce)


def _checking_reduction(check: Callable[..., None], *choices: str) -> Callable[..., None]:
    def check_both(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *_: object) -> None:
        _require_reduction(reduce, *choices)
        check(x, dim, index, source)

    return check_both


def _scatter_sums(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> None:
    decompose_only_if(reduce in ("sum", "mean"), f"a scatter that takes the {reduce}")
    if not include_self:
        aten.scatter_(x, dim, index, 0)
    aten.scatter_add_(x, dim, index, source)
    if reduce == "mean":
        counts = aten.scatter_add(aten.full(x.shape, int(include_self)), dim, index, aten.ones_like(index, dtype=INT64))
        aten.div_(x, aten.clamp_min(counts, 1), rounding_mode=None if dtypes.is_inexact(x.dtype) else "floor")


updating(
    "aten::scatter.reduce(Tensor self, int dim, Tensor index, Tensor src, *, str reduce) -> Tensor",
    "aten::scatter.value_reduce(Tensor self, int dim, Tensor index, Scalar value, *, str reduce) -> Tensor",
    check=_checking_reduction(check_scatter, "add", "multiply"),
)(scatter)
updating(
    "aten::scatter_reduce.two(Tensor self, int dim, Tensor index, Tensor src, str reduce, *, bool include_self=True)"
    " -> Tensor",
    check=_checking_reduction(check_scatter, "sum", "prod", "mean", "amax", "amin"),
    staged=_scatter_sums,
)(scatter)


updating(
    "aten::index_reduce(Tensor self, int dim, Tensor index, Tensor source, str reduce, *, bool include_self=True)"
    " -> Tensor",
    check=_checking_reduction(check_slices, "prod", "mean", "amax", "amin"),
)(index_copy)


def _check_index_fill(x: Tensor, dim: int, index: Tensor, value: Tensor | int) -> None:
    wrap_dim(dim, x.ndim)
    require(index.ndim <= 1, "the index must have rank 0 or 1, not {}", index.ndim)
    require(index.dtype == INT64, "the index must have dtype int64, not {}", index.dtype, error=IndexError)
    require(not is_tensor(value) or value.ndim == 0, "index_fill needs a value of rank 0")


def _fill_by_index_put(x: Tensor, dim: int, index: Tensor, value: Tensor | int) -> None:
    value = aten.to(value, x.dtype) if is_tensor(value) else aten.full([], value, dtype=x.dtype)
    aten.index_put_(x, [*[None] * wrap_dim(dim, x.ndim), aten.flatten(index)], value)


@updating(
    "aten::index_fill.int_Tensor(Tensor self, int dim, Tensor index, Tensor value) -> Tensor",
    "aten::index_fill.int_Scalar(Tensor self, int dim, Tensor index, Scalar value) -> Tensor",
    check=_check_index_fill,
    layout=LIKE_INPUT,
    traits=Trait.SAME_BITS,
    staged=_fill_by_index_put,
)
def index_fill(x: Array, dim: int, index: Array, value: Array | int) -> None:
    x, where = slices_along(x, dim, index, from_end=True)
    x[where] = castable(value, x.dtype) if is_tensor(value) else fitted(value, x.dtype)


def _check_put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> None:
    require(index.dtype == INT64, "the index must have dtype int64, not {}", index.dtype)
    require_dtype_of(source, x)
    require(index.size == source.size, "{} indices cannot place {} values", index.size, source.size, error=IndexError)


@updating(
    "aten::put(Tensor self, Tensor index, Tensor source, bool accumulate=False) -> Tensor",
    check=_check_put,
    layout=LIKE_INPUT,
)
def put(x: Array, index: Array, source: Array, accumulate: bool) -> None:
    if index.size:
        require_in_range(index, x.size, IndexError, -x.size)
        x = x if x.ndim else x[None]
        where = np.unravel_index(index.ravel() % x.size, x.shape)
        reduce_into(x, where, source.ravel(), "sum" if accumulate else None, True)


def _check_masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Sequence[int]:
    require(mask.dtype == BOOL, "a mask must have dtype bool, not {}", mask.dtype)
    require_dtype_of(source, x)
    require_broadcasts(mask.shape, x.shape)
    return list(x.shape)


@kernel(
    "aten::masked_scatter_(Tensor(a!) self, Tensor mask, Tensor source) -> Tensor(a!)",
    shape=same_dtype(_check_masked_scatter),
    traits=Trait.SAME_BITS,
)
def masked_scatter_(x: Array, mask: Array, source: Array) -> Array:
    _check_masked_scatter(x, mask, source)
    require_writable(x)
    mask = mask if mask.shape == x.shape else np.broadcast_to(mask, x.shape)
    count = np.count_nonzero(mask)
    require(count <= source.size, "the mask selects {} elements, but the source has {}", count, source.size)
    x[mask] = source.ravel()[:count]
    return x


def _masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    whole = x if x.shape == mask.shape else np.broadcast_to(x, broadcast_shapes(x.shape, mask.shape))
    return masked_scatter_(whole.copy(), mask, source)


@composite(
    "aten::masked_scatter(Tensor self, Tensor mask, Tensor source) -> Tensor",
    fast=_masked_scatter,
    shape=same_dtype(lambda x, mask, source: broadcast_shapes(x.shape, mask.shape)),
    traits=Trait.SAME_BITS,
)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = aten.broadcast_tensors([x, mask])
    _check_masked_scatter(x, mask, source)
    decompose_only_if(source.size > 0, "an empty source")
    places = aten.clamp_min(aten.sub(aten.cumsum(aten.flatten(mask), 0), 1), 0)
    return aten.where(mask, aten.reshape(aten.gather(aten.flatten(source), 0, places), x.shape), x)


updating(
    "aten::index_put.hacked_twin(Tensor self, Tensor[] indices, Tensor values, bool accumulate=False) -> Tensor",
    "aten::_index_put_impl(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False, bool unsafe=False)"
    " -> Tensor",
    check=check_index_put,
    layout=LIKE_INPUT,
    checks_itself=True,
)(index_put)
