"""Views: the same memory under another shape."""

import math
from collections.abc import Sequence

import numpy as np

from opscript.ops.core.declare import primitive
from opscript.ops.core.memory import ALL, restrided
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.rules import broadcasts, require_sizes, same_dtype
from opscript.ops.core.shapes import slice_bounds, with_size, wrap_dim, wrap_dims
from opscript.ops.core.staged import NativeBailout, Undecided, greatest, least, proved, require
from opscript.types import Array


@primitive(
    "aten::alias(Tensor(a) self) -> Tensor(a)",
    shape=same_dtype(lambda x: x.shape),
    traits=Trait.KEEPS_ORDER,
)
def alias(x: Array) -> Array:
    return x.view()


def _is_free(size: int) -> bool:
    try:
        return bool(size == -1)
    except Undecided:
        require(size != -1, "a size that comes from the data is not -1", error=NativeBailout)
        return False


def filled_in(shape: Sequence[int], count: int) -> list[int]:
    """A shape of `count` elements, with its -1 worked out."""
    sizes, message = list(shape), "shape {} is invalid for {} elements"
    free = [dim for dim, size in enumerate(sizes) if _is_free(size)]
    require(len(free) < 2, "only one size can be -1, not as in {}", shape)
    given = math.prod(require_sizes([size for dim, size in enumerate(sizes) if dim not in free]))
    if free:
        require(given != 0, message + ": the -1 could be anything", shape, count)
        require(count % given == 0, message, shape, count)
        sizes[free[0]] = count // given
    else:
        require(given == count, message, shape, count)
    return sizes


def _reshaped(x: Tensor, shape: Sequence[int]) -> Sequence[int]:
    return filled_in(shape, x.size)


@primitive(
    "aten::reshape(Tensor(a) self, SymInt[] shape) -> Tensor(a)",
    shape=same_dtype(_reshaped),
    traits=Trait.MAY_COPY | Trait.KEEPS_ORDER,
)
def reshape(x: Array, shape: list[int]) -> Array:
    if shape and min(shape) < -1:  # NumPy takes any negative size for -1
        filled_in(shape, x.size)
    return x.reshape(shape)


@primitive(
    "aten::view(Tensor(a) self, SymInt[] size) -> Tensor(a)",
    shape=same_dtype(_reshaped),
    traits=Trait.MAY_FAIL | Trait.KEEPS_ORDER,
)
def view(x: Array, shape: list[int]) -> Array:
    if shape and min(shape) < -1:
        filled_in(shape, x.size)
    try:
        return x.reshape(shape, copy=False)
    except ValueError:
        filled_in(shape, x.size)
        raise RuntimeError(f"the strides of this tensor allow no view of shape {shape}; use reshape") from None


def _permuted(x: Tensor, dims: Sequence[int]) -> Sequence[int]:
    require(len(dims) == x.ndim, "permute needs {} dimensions, not {}", x.ndim, dims)
    wrap_dims(dims, x.ndim)
    return [x.shape[int(dim)] for dim in dims]


@primitive("aten::permute(Tensor(a) self, int[] dims) -> Tensor(a)", shape=same_dtype(_permuted))
def permute(x: Array, dims: list[int]) -> Array:
    try:
        return x.transpose(dims)
    except ValueError:
        _permuted(x, dims)  # says what is wrong
        raise


def _expanded(x: Tensor, shape: Sequence[int], implicit: bool = False) -> Sequence[int]:
    added, message = len(shape) - x.ndim, "a tensor of shape {} cannot be expanded to {}"
    require(added >= 0, message, x.shape, shape)
    sizes = list(shape)
    for dim, have in enumerate(x.shape, added):
        if _is_free(sizes[dim]):
            sizes[dim] = have
        elif not proved(have == 1):
            require(broadcasts(have, sizes[dim]), message, x.shape, shape)
    return require_sizes(sizes)


@primitive(
    "aten::expand(Tensor(a) self, SymInt[] size, *, bool implicit=False) -> Tensor(a)",
    shape=same_dtype(_expanded),
    traits=Trait.OVERLAPS,
)
def expand(x: Array, shape: Sequence[int], implicit: bool = False) -> Array:
    sizes = _expanded(x, shape)
    strides = [0 if size == 1 else stride for size, stride in zip(x.shape, x.strides)]
    return restrided(x, sizes, [0] * (len(sizes) - x.ndim) + strides)


def _selected(x: Tensor, dim: int, index: int) -> Sequence[int]:
    require(x.ndim > 0, "a tensor of rank 0 cannot be indexed", error=IndexError)
    dim = wrap_dim(dim, x.ndim)
    size, message = x.shape[dim], "index {} is out of range for dimension {} of size {}"
    require((index >= -size) & (index < size), message, index, dim, size, error=IndexError)
    return [*x.shape[:dim], *x.shape[dim + 1 :]]


@primitive(
    "aten::select.int(Tensor(a) self, int dim, SymInt index) -> Tensor(a)",
    shape=same_dtype(_selected),
)
def select(x: Array, dim: int, index: int) -> Array:
    return x[(ALL,) * wrap_dim(dim, x.ndim) + (int(index), ...)]


def _check_slice(x: Tensor, dim: int, step: int) -> int:
    require(x.ndim > 0, "a tensor of rank 0 cannot be sliced", error=IndexError)
    require(step > 0, "a slice's step must be positive")
    return wrap_dim(dim, x.ndim)


def _sliced(x: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Sequence[int]:
    dim = _check_slice(x, dim, step)
    return with_size(x.shape, dim, slice_bounds(x.shape[dim], start, end, step)[1])


@primitive(
    "aten::slice.Tensor(Tensor(a) self, int dim=0, SymInt? start=None, SymInt? end=None, SymInt step=1) -> Tensor(a)",
    shape=same_dtype(_sliced),
)
def slice_(x: Array, dim: int, start: int | None, end: int | None, step: int) -> Array:
    return x[(ALL,) * _check_slice(x, dim, step) + (slice(start, end, step),)]


@primitive("aten::_reversed(Tensor(a) self, int[] dims) -> Tensor(a)", shape=same_dtype(lambda x, dims: x.shape))
def reversed_(x: Array, dims: list[int]) -> Array:
    """NumPy's negative step, which torch has no view for. The dimensions count from 0."""
    return x[(*(slice(None, None, -1) if dim in dims else ALL for dim in range(x.ndim)), ...)]


def _unsqueezed(x: Tensor, dim: int) -> Sequence[int]:
    dim = wrap_dim(dim, x.ndim + 1)
    return [*x.shape[:dim], 1, *x.shape[dim:]]


@primitive(
    "aten::unsqueeze(Tensor(a) self, int dim) -> Tensor(a)",
    shape=same_dtype(_unsqueezed),
    traits=Trait.KEEPS_ORDER,
)
def unsqueeze(x: Array, dim: int) -> Array:
    return x[(ALL,) * wrap_dim(dim, x.ndim + 1) + (None,)]


def _squeezed(x: Tensor, dims: Sequence[int]) -> Sequence[int]:
    chosen = wrap_dims(dims, x.ndim) if len(dims) else ()
    return [size for dim, size in enumerate(x.shape) if dim not in chosen or size != 1]


@primitive(
    "aten::squeeze.dims(Tensor(a) self, int[] dim) -> Tensor(a)",
    shape=same_dtype(_squeezed),
    traits=Trait.KEEPS_ORDER,
)
def squeeze_dims(x: Array, dims: list[int]) -> Array:
    return x.reshape(_squeezed(x, dims))


def _unfolded(x: Tensor, dim: int, size: int, step: int) -> Sequence[int]:
    dim = wrap_dim(dim, x.ndim)
    length = x.shape[dim] if x.ndim else 1
    require((size >= 0) & (size <= length), "a window of {} does not fit in size {}", size, length)
    require(step > 0, "unfold needs a positive step, not {}", step)
    return [*with_size(x.shape, dim, (length - size) // step + 1), size] if x.ndim else [size]


@primitive(
    "aten::unfold(Tensor(a) self, int dimension, int size, int step) -> Tensor(a)",
    shape=same_dtype(_unfolded),
    traits=Trait.OVERLAPS,
)
def unfold(x: Array, dim: int, size: int, step: int) -> Array:
    shape = _unfolded(x, dim, size, step)
    if not x.ndim:
        return x[None][:size]
    stride = x.strides[dim]
    return restrided(x, shape, [*with_size(x.strides, dim % x.ndim, stride * min(step, x.shape[dim])), stride])


def _diagonal_shape(x: Tensor, offset: int, dim1: int, dim2: int) -> Sequence[int]:
    dim1, dim2 = wrap_dim(dim1, x.ndim), wrap_dim(dim2, x.ndim)
    require(dim1 != dim2, "a diagonal needs two different dimensions")
    length = least(x.shape[dim1] + least(offset, 0), x.shape[dim2] - greatest(offset, 0))
    return [*(size for dim, size in enumerate(x.shape) if dim not in (dim1, dim2)), greatest(length, 0)]


@primitive(
    "aten::diagonal(Tensor(a) self, int offset=0, int dim1=0, int dim2=1) -> Tensor(a)",
    shape=same_dtype(_diagonal_shape),
)
def diagonal(x: Array, offset: int, dim1: int, dim2: int) -> Array:
    try:
        found = x.diagonal(offset, dim1, dim2)
    except OverflowError:  # NumPy takes these as 32-bit integers
        return np.empty(_diagonal_shape(x, offset, dim1, dim2), x.dtype)
    except ValueError:
        _diagonal_shape(x, offset, dim1, dim2)  # says what is wrong
        raise
    # NumPy's diagonal is read-only, so take its strides from the same first element.
    corner = x[(ALL,) * ((dim2 if offset > 0 else dim1) % x.ndim) + (slice(abs(offset), None),)] if offset else x
    return restrided(corner, found.shape, found.strides)
