"""One tensor cut into several views."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from opscript.ops.builtin.aten.derived_views import slice_within
from opscript.ops.core.declare import composite, kernel
from opscript.ops.core.memory import ALL
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Effect
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import require_sizes
from opscript.ops.core.shapes import with_size, wrap_dim
from opscript.ops.core.staged import CURRENT, greatest, least, meta, proved, require, tensor_type
from opscript.types import Array, TensorType, dtypes

_SELF = "Tensor(a -> *) self"


def _length(x: Tensor, dim: int) -> int:
    require(x.ndim > 0, "a tensor of rank 0 cannot be split")
    return x.shape[wrap_dim(dim, x.ndim)]


def _cut(x: Tensor, dim: int, bounds: Sequence[int], *, all_fit: bool = False) -> list[Tensor]:
    """The pieces between each bound and the next."""
    pairs = itertools.pairwise(bounds)
    if CURRENT.get() is not None:
        return [slice_within(x, dim, a, b - a) if all_fit else aten.slice(x, dim, a, b) for a, b in pairs]
    array, before = np.asarray(x), (ALL,) * (dim % x.ndim)
    return [array[(*before, slice(start, end))] for start, end in pairs]


def _split_bounds(length: int, size: int) -> list[int]:
    require((size > 0) | ((size == 0) & (length == 0)), "a size of {} cannot be split into pieces of {}", length, size)
    count = 1 if proved(size == 0) else int(greatest((length + size - 1) // size, 1))
    return [*(size * piece for piece in range(count)), length]


def _split_types(x: Tensor, size: int, dim: int) -> list[TensorType]:
    bounds, dim = _split_bounds(_length(x, dim), size), wrap_dim(dim, x.ndim)
    dtype = tensor_type(x).dtype
    return [meta(dtype, with_size(x.shape, dim, end - start)) for start, end in itertools.pairwise(bounds)]


@kernel(f"aten::split.Tensor({_SELF}, SymInt split_size, int dim=0) -> Tensor(a)[]", shape=_split_types)
def split(x: Array, size: int, dim: int) -> list[Tensor]:
    return _cut(x, dim, _split_bounds(_length(x, dim), size))


@composite(
    f"aten::split.sizes({_SELF}, SymInt[] split_size, int dim=0) -> Tensor(a)[]",
    f"aten::split({_SELF}, int[] split_sizes, int dim=0) -> Tensor(a)[]",
    f"aten::split_with_sizes({_SELF}, SymInt[] split_sizes, int dim=0) -> Tensor(a)[]",
)
@composite(
    "aten::unsafe_split_with_sizes(Tensor self, SymInt[] split_sizes, int dim=0) -> Tensor[]", effects=Effect.ALIASES
)
def split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int) -> list[Tensor]:
    length, bounds = _length(x, dim), [0, *itertools.accumulate(require_sizes(sizes))]
    require(bounds[-1] == length, "the sizes {} do not add up to {}", sizes, length)
    return _cut(x, dim, bounds, all_fit=True)


@composite("aten::unsafe_split.Tensor(Tensor self, SymInt split_size, int dim=0) -> Tensor[]", effects=Effect.ALIASES)
def unsafe_split(x: Tensor, size: int, dim: int) -> list[Tensor]:
    return aten.split(x, size, dim)


@composite(f"aten::chunk({_SELF}, int chunks, int dim=0) -> Tensor(a)[]")
@composite("aten::unsafe_chunk(Tensor self, int chunks, int dim=0) -> Tensor[]", effects=Effect.ALIASES)
def chunk(x: Tensor, chunks: int, dim: int) -> list[Tensor]:
    """All pieces but the last have the size rounded up, so there may be fewer than were asked for."""
    length, chunks = _length(x, dim), int(chunks)
    require(chunks > 0, "the number of chunks must be positive, not {}", chunks)
    size = (length + chunks - 1) // chunks
    if not ((size * chunks == length) | (size * (chunks - 1) < length)):
        chunks = int((length + size - 1) // size)
    return _cut(x, dim, [*(size * piece for piece in range(chunks)), length])


@composite(f"aten::tensor_split.sections({_SELF}, SymInt sections, int dim=0) -> Tensor(a)[]")
def split_sections(x: Tensor, sections: int, dim: int) -> list[Tensor]:
    length, sections = _length(x, dim), int(sections)
    require(sections > 0, "the number of sections must be positive, not {}", sections)
    size, extra = length // sections, length % sections
    return _cut(x, dim, [*(size * piece + least(piece, extra) for piece in range(sections)), length])


@composite(f"aten::tensor_split.indices({_SELF}, SymInt[] indices, int dim=0) -> Tensor(a)[]")
def split_at(x: Tensor, indices: Sequence[int], dim: int) -> list[Tensor]:
    return _cut(x, dim, [0, *indices, _length(x, dim)])


@composite(
    f"aten::tensor_split.tensor_indices_or_sections({_SELF}, Tensor tensor_indices_or_sections, int dim=0)"
    " -> Tensor(a)[]"
)
def split_by_tensor(x: Tensor, where: Tensor, dim: int) -> list[Tensor]:
    require(where.dtype == dtypes.INT64 and where.ndim < 2, "tensor_split needs an int64 tensor of rank 0 or 1")
    if where.ndim == 0:
        return split_sections(x, aten.item(where), dim)
    return split_at(x, [aten.item(index) for index in aten.unbind(where)], dim)


def _declare_along(name: str, least_rank: int, dim_of: Callable[[Tensor], int]) -> None:
    def checked_dim(x: Tensor) -> int:
        require(x.ndim >= least_rank, "{} needs a tensor of rank {} or more", name, least_rank)
        return dim_of(x)

    @composite(f"aten::{name}.int({_SELF}, int sections) -> Tensor(a)[]")
    def equal_parts(x: Tensor, sections: int) -> list[Tensor]:
        length = x.shape[checked_dim(x)]
        require(sections > 0 and length % sections == 0, "a size of {} has no {} equal parts", length, sections)
        return split_sections(x, sections, dim_of(x))

    @composite(f"aten::{name}.array({_SELF}, int[] indices) -> Tensor(a)[]")
    def at_indices(x: Tensor, indices: Sequence[int]) -> list[Tensor]:
        return split_at(x, indices, checked_dim(x))


_declare_along("vsplit", 2, lambda x: 0)
_declare_along("hsplit", 1, lambda x: min(x.ndim - 1, 1))
_declare_along("dsplit", 3, lambda x: 2)


def _unbound_dim(x: Tensor, dim: int) -> int:
    require(x.ndim > 0, "a tensor of rank 0 has no dimension to unbind", error=IndexError)
    return wrap_dim(dim, x.ndim)


def _unbind_types(x: Tensor, dim: int) -> list[TensorType]:
    dim = _unbound_dim(x, dim)
    return [meta(tensor_type(x).dtype, [*x.shape[:dim], *x.shape[dim + 1 :]])] * int(x.shape[dim])


@kernel(f"aten::unbind.int({_SELF}, int dim=0) -> Tensor(a)[]", shape=_unbind_types)
def unbind(x: Array, dim: int) -> list[Array]:
    dim = _unbound_dim(x, dim)
    if x.ndim == 1:  # iterating would give NumPy's scalars, which are copies
        return [x[index, ...] for index in range(len(x))]
    return list(x.transpose(dim, *range(dim), *range(dim + 1, x.ndim)) if dim else x)
