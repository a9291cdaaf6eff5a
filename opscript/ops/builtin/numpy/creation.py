"""New arrays, copies and conversions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opscript.ops.builtin.numpy._declaring import Does, function, left_to_numpy
from opscript.ops.builtin.numpy._operands import (
    ArrayLike,
    as_array,
    as_dtype,
    as_int,
    as_ints,
    common_dtype,
    converted,
    dtype_of,
    fresh,
    is_int,
    is_number,
    is_sequence,
    only_if,
)
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import known, require_broadcasts
from opscript.ops.core.staged import assume, greatest, is_tensor, proved, require
from opscript.types import NDARRAY, TupleType, Type, dtypes
from opscript.types.dtypes import FLOAT64, INT64

CONTIGUOUS = "contiguous_format"


def _declare_filled(name: str, *others: str) -> None:
    @function(f"{name}(shape, dtype=None, order='C')", *others)
    def new(shape: object, dtype: object) -> Tensor:
        return aten[name](as_ints(shape), dtype=as_dtype(dtype, FLOAT64))

    @function(f"{name}_like(a, dtype=None, order='K', subok=True, shape=None)")
    def like(a: ArrayLike, dtype: object, shape: object) -> Tensor:
        x = as_array(a)
        if shape is not None:
            return new(shape, as_dtype(dtype, x.dtype))
        return aten[f"{name}_like"](x, dtype=as_dtype(dtype, x.dtype))


_declare_filled("zeros")
_declare_filled("ones")
_declare_filled("empty", "ndarray(shape, dtype=None, *, order='C')")


@function("full(shape, fill_value, dtype=None, order='C')")
def full(shape: object, fill_value: ArrayLike, dtype: object) -> Tensor:
    value = _filling(fill_value, as_dtype(dtype, dtype_of(fill_value)))
    return aten.clone(aten.expand(value, _sizes(shape)), memory_format=CONTIGUOUS)


@function("full_like(a, fill_value, dtype=None, order='K', subok=True, shape=None)")
def full_like(a: ArrayLike, fill_value: ArrayLike, dtype: object) -> Tensor:
    x = as_array(a)
    value = _filling(fill_value, as_dtype(dtype, x.dtype))
    require_broadcasts(value.shape, x.shape)
    return aten.where(aten.ones_like(x, dtype=dtypes.BOOL), value, value)  # so it is laid out like `x`


def _filling(value: ArrayLike, dtype: dtypes.DType) -> Tensor:
    return as_array(value, dtype) if is_int(value) else converted(as_array(value), dtype)


def _sizes(shape: object) -> list[int]:
    sizes = as_ints(shape)
    for size in sizes:
        require(size >= 0, "negative dimensions are not allowed", error=ValueError)
    return sizes


def _offsets(rows: object, columns: object) -> Tensor:
    """How far each place in a matrix lies above the diagonal."""
    height, width = _sizes([rows, rows if columns is None else columns])
    return aten.sub(aten.arange(width), aten.unsqueeze(aten.arange(height), 1))


@function("eye(N, M=None, k=0, dtype=None, order='C')")
def eye(rows: object, M: object, k: object, dtype: object) -> Tensor:
    return converted(aten.eq(_offsets(rows, M), as_int(k)), as_dtype(dtype, FLOAT64))


@function("tri(N, M=None, k=0, dtype=None)")
def tri(rows: object, M: object, k: object, dtype: object) -> Tensor:
    only_if(all(size >= 0 for size in as_ints([rows, rows if M is None else M])), "a negative size")
    return converted(aten.le(_offsets(rows, M), as_int(k)), as_dtype(dtype, FLOAT64))


function("identity(n, dtype=None)")(lambda n, dtype: eye(n, None, 0, dtype))


def _arange(start: Any, stop: Any, step: Any, dtype: Any) -> object:
    return np.arange(start, stop, step, dtype=dtype)


@function("arange(start, stop=None, step=None, dtype=None)", kernel=_arange)
def arange(start: object, stop: object, step: object, dtype: object) -> Tensor:
    bounds = [*((0, start) if stop is None else (start, stop)), 1 if step is None else step]
    if all(map(is_int, bounds)):
        only_if(np.result_type(INT64, *map(dtype_of, bounds)) == INT64, "bounds that are unsigned")
        first, last, stride = as_ints(bounds)
        only_if(stride != 0, "a step of 0")
        count = greatest(-((first - last) // stride) if stride > 0 else -((last - first) // -stride), 0)
        only_if(as_dtype(dtype, INT64).itemsize >= 4, "a dtype that the bounds may not fit")
        return converted(aten.add(aten.mul(aten.arange(count), stride), first), as_dtype(dtype, INT64))
    only_if(all(map(is_number, bounds)) and as_dtype(dtype, FLOAT64) == FLOAT64, "bounds of another dtype")
    low, high, spacing = (as_array(each, FLOAT64) for each in bounds)
    length = aten.ceil(aten.div(aten.sub(high, low), spacing))
    require(aten.item(aten.ne(spacing, 0)), "division by zero", error=ZeroDivisionError)
    require(aten.item(aten.isfinite(length)), "arange: cannot compute length", error=ValueError)
    places = aten.arange(greatest(aten.item(converted(length, INT64)), 0), dtype=FLOAT64)
    return aten.add(aten.mul(places, aten.sub(aten.add(low, spacing), low)), low)


def _with_step(retstep: bool) -> Type:
    return TupleType((NDARRAY, NDARRAY)) if retstep else NDARRAY


@function("linspace(start, stop, num=50, endpoint=True, retstep=False, dtype=None, axis=0) -> Any", result=_with_step)
def linspace(start: ArrayLike, stop: ArrayLike, num: int, endpoint: bool, dtype: object) -> Tensor:
    common, count = common_dtype(start, stop, 0.0), as_int(num)
    low, high, result = as_array(start, common), as_array(stop, common), as_dtype(dtype, common)
    only_if(not low.ndim and not high.ndim and dtypes.is_inexact(result), "bounds that are arrays, or an integer dtype")
    require(count >= 0, "Number of samples, {}, must be non-negative.", count, error=ValueError)
    places, steps = aten.arange(count), greatest(count - 1 if known(endpoint) else count, 1)
    points = aten.add(aten.mul(converted(places, common), aten.div(aten.sub(high, low), steps)), low)
    return converted(aten.where(aten.eq(places, steps), high, points), result)


@function("array(object, dtype=None, *, copy=True, order='K', subok=False, ndmin=0)", does=Does.SHARE)
def array(value: ArrayLike, dtype: object, ndmin: int) -> Tensor:
    x = fresh(asarray(value, dtype), value)
    return aten.reshape(x, [*[1] * (ndmin - x.ndim), *x.shape]) if ndmin > x.ndim else x


@function("asarray(a, dtype=None, order=None, *, copy=None)", "asanyarray(a, dtype=None, order=None)", does=Does.VIEW)
def asarray(a: ArrayLike, dtype: object) -> Tensor:
    return as_array(a, None if dtype is None else as_dtype(dtype))


@function("ascontiguousarray(a, dtype=None)", does=Does.VIEW)
def ascontiguousarray(a: ArrayLike, dtype: object) -> Tensor:
    return aten.contiguous(asarray(a, dtype))


def _copy(x: Tensor, order: str) -> Tensor:
    only_if(known(order) in ("C", "K"), f"the order {order!r}")
    return aten.clone(x, memory_format=CONTIGUOUS if order == "C" else None)


function("copy(a, order='K')")(lambda a, order: _copy(as_array(a), order))
function("ndarray.copy(a, order='C')", does=Does.SCALARS)(lambda a, order: _copy(as_array(a), order))


@function(
    "ndarray.astype(a, dtype, order='K', casting='unsafe', subok=True, copy=True)",
    "astype(x, dtype, *, copy=True)",
    does=Does.SCALARS | Does.VIEW,
)
def astype(a: ArrayLike, dtype: object, copy: bool) -> Tensor:
    only_if(is_tensor(a), "a value that may be no array")
    x = as_array(a, as_dtype(dtype))
    return fresh(x, a) if known(copy) else x


def _spread(vectors: Sequence[Tensor], dims: Sequence[int], is_sparse: bool) -> list[Tensor]:
    """Each vector along its own dimension of a grid."""
    rank = len(vectors)
    thin = [aten.reshape(x, [x.size if at == dim else 1 for at in range(rank)]) for x, dim in zip(vectors, dims)]
    spread = thin if is_sparse else aten.broadcast_tensors(thin)
    return [aten.clone(each, memory_format=CONTIGUOUS) for each in spread]


def _starred(name: str, *options: str) -> Callable[..., object]:
    """The kernel of a function whose first argument holds all that NumPy takes by position."""
    return lambda items, *values: getattr(np, name)(*items, **dict(zip(options, values)))


@function(
    "meshgrid(starred, *, copy=True, sparse=False, indexing='xy') -> ((ndarray, ...))",
    kernel=_starred("meshgrid", "copy", "sparse", "indexing"),
    does=Does.SHARE,
)
def meshgrid(vectors: Sequence[ArrayLike], sparse: bool, indexing: str) -> tuple[Tensor, ...]:
    only_if(is_sequence(vectors) and known(indexing) in ("xy", "ij"), "an unknown indexing")
    dims = list(range(len(vectors)))
    dims[:2] = dims[:2][::-1] if indexing == "xy" else dims[:2]
    return tuple(_spread([as_array(each) for each in vectors], dims, known(sparse)))


def _parts(index: object) -> tuple[Any, ...]:
    """`np.r_` would take a lone string for code that names its caller's variables."""
    return index if isinstance(index, tuple) else (index,)


def _ranges(index: object) -> list[Tensor]:
    parts = _parts(index)
    only_if(all(isinstance(part, slice) and is_int(part.stop) for part in parts), "an index that is not of ints")
    return [arange(0 if part.start is None else part.start, part.stop, part.step, INT64) for part in parts]


@function("mgrid.getitem(index)", kernel=lambda index: np.mgrid[index])
def mgrid(index: object) -> Tensor:
    ranges = _ranges(index)
    for each in ranges:
        only_if(not proved(each.size == 0), "a range that is empty")
        assume(each.size > 0, "no range of a grid is empty")
    return aten.stack(_spread(ranges, range(len(ranges)), False), 0) if isinstance(index, tuple) else ranges[0]


@function(
    "ogrid.getitem:one(Slice index)", "ogrid.getitem(index) -> ((ndarray, ...))", kernel=lambda index: np.ogrid[index]
)
def ogrid(index: object) -> object:
    ranges = _ranges(index)
    return tuple(_spread(ranges, range(len(ranges)), True)) if isinstance(index, tuple) else ranges[0]


@function("ix_(starred) -> ((ndarray, ...))", kernel=_starred("ix_"), does=Does.SHARE)
def cross_index(vectors: Sequence[ArrayLike]) -> tuple[Tensor, ...]:
    arrays = [as_array(each) for each in vectors]
    only_if(all(x.ndim == 1 and x.dtype.kind in "iu" for x in arrays), "indices that are no vectors of integers")
    return tuple(aten.reshape(x, [*[1] * at, x.size, *[1] * (len(arrays) - 1 - at)]) for at, x in enumerate(arrays))


left_to_numpy("r_.getitem(index)", kernel=lambda index: np.r_[_parts(index)])
left_to_numpy("c_.getitem(index)", kernel=lambda index: np.c_[_parts(index)])
left_to_numpy("asfortranarray(a, dtype=None)", "ndarray.view(a, dtype=None)", does=Does.VIEW)
left_to_numpy(
    "logspace(start, stop, num=50, endpoint=True, base=10.0, dtype=None, axis=0)",
    "geomspace(start, stop, num=50, endpoint=True, dtype=None, axis=0)",
    "indices(dimensions, dtype=None)",
    "fromiter(iter, dtype, count=-1)",
    "vander(x, N=None, increasing=False)",
    "diagflat(v, k=0)",
    *(f"{name}(M)" for name in ("bartlett", "blackman", "hamming", "hanning")),
    "kaiser(M, beta)",
)
