"""The views that are made of other views, and the `*_copy` form of each."""

import math
from collections.abc import Sequence

from opscript.ops.core.declare import composite
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Effect, Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import only_dtype, require_broadcasts
from opscript.ops.core.shapes import broadcast_shapes, with_size, wrap_dim, wrap_dims, wrap_index
from opscript.ops.core.staged import proved, require
from opscript.ops.primitives import views
from opscript.types import Array


@composite("aten::detach(Tensor(a) self) -> Tensor(a)", fast=views.alias)
def detach(x: Tensor) -> Tensor:
    return aten.alias(x)


@composite(
    "aten::detach_(Tensor(a) self) -> Tensor(a)",
    "aten::requires_grad_(Tensor(a) self, bool requires_grad=True) -> Tensor(a)",
    "aten::lift_fresh(Tensor(a) self) -> Tensor(a)",
    "aten::resolve_neg(Tensor(a) self) -> Tensor(a)",
)
def itself(x: Tensor, *_: object) -> Tensor:
    return x


def _swap_axes(x: Array, dim0: int, dim1: int) -> Tensor:
    return x.swapaxes(dim0, dim1) if x.ndim else transpose(x, dim0, dim1)


@composite(
    "aten::transpose.int(Tensor(a) self, int dim0, int dim1) -> Tensor(a)",
    "aten::swapaxes(Tensor(a) self, int axis0, int axis1) -> Tensor(a)",
    "aten::swapdims(Tensor(a) self, int dim0, int dim1) -> Tensor(a)",
    fast=_swap_axes,
    shape=only_dtype,
)
def transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    dim0, dim1 = wrap_dim(dim0, x.ndim), wrap_dim(dim1, x.ndim)
    return aten.permute(x, [dim1 if dim == dim0 else dim0 if dim == dim1 else dim for dim in range(x.ndim)])


@composite("aten::numpy_T(Tensor(a) self) -> Tensor(a)", fast=lambda x: x.T, shape=only_dtype)
def reverse_dims(x: Tensor) -> Tensor:
    return aten.permute(x, list(reversed(range(x.ndim))))


def _t(x: Array) -> Tensor:
    return x.T if x.ndim <= 2 else t(x)


@composite("aten::t(Tensor(a) self) -> Tensor(a)", fast=_t, shape=only_dtype)
def t(x: Tensor) -> Tensor:
    require(x.ndim <= 2, "t() is for tensors of rank 2 at most, not {}", x.ndim)
    return reverse_dims(x)


@composite("aten::mT(Tensor(a) self) -> Tensor(a)", shape=only_dtype)
def matrix_transpose(x: Tensor) -> Tensor:
    require(x.ndim != 1, "a tensor of rank 1 is not a matrix or a batch of matrices")
    return aten.transpose(x, -2, -1) if x.ndim else x


@composite("aten::mH(Tensor(a) self) -> Tensor(a)", "aten::adjoint(Tensor(a) self) -> Tensor(a)", traits=Trait.MAY_COPY)
def adjoint(x: Tensor) -> Tensor:
    return matrix_transpose(aten.conj(x) if x.dtype.kind == "c" else x)


@composite("aten::matrix_H(Tensor(a) self) -> Tensor(a)", traits=Trait.MAY_COPY)
def matrix_adjoint(x: Tensor) -> Tensor:
    require(x.ndim <= 2, "H is for matrices; use mH for a batch of them")
    return adjoint(x)


@composite(
    "aten::movedim.intlist(Tensor(a) self, int[] source, int[] destination) -> Tensor(a)",
    "aten::moveaxis.intlist(Tensor(a) self, int[] source, int[] destination) -> Tensor(a)",
    shape=only_dtype,
)
def move_dims(x: Tensor, sources: Sequence[int], destinations: Sequence[int]) -> Tensor:
    require(len(sources) == len(destinations), "{} and {} differ in length", sources, destinations)
    moved = wrap_dims(sources, x.ndim) if sources else ()
    wrap_dims(destinations, x.ndim)
    placed = {wrap_dim(to, x.ndim): wrap_dim(source, x.ndim) for source, to in zip(sources, destinations)}
    others = (dim for dim in range(x.ndim) if dim not in moved)
    return aten.permute(x, [placed[dim] if dim in placed else next(others) for dim in range(x.ndim)])


@composite(
    "aten::movedim.int(Tensor(a) self, int source, int destination) -> Tensor(a)",
    "aten::moveaxis.int(Tensor(a) self, int source, int destination) -> Tensor(a)",
    shape=only_dtype,
)
def move_dim(x: Tensor, source: int, destination: int) -> Tensor:
    source, destination, order = wrap_dim(source, x.ndim), wrap_dim(destination, x.ndim), list(range(x.ndim))
    if order:
        order.insert(destination, order.pop(source))
    return aten.permute(x, order)


def slice_within(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    """A slice that is known to fit. Its type shows a constant length, which a slice that may be cut short cannot."""
    part = aten.slice(x, dim, start, start + length)
    if isinstance(length, int) and not proved(part.shape[dim] == length):
        return aten.expand(part, with_size(part.shape, dim % x.ndim, length))
    return part


def _narrow_start(x: Tensor, dim: int, start: int, length: int) -> int:
    require(x.ndim > 0, "a tensor of rank 0 cannot be narrowed")
    size = x.shape[wrap_dim(dim, x.ndim)]
    require((start >= -size) & (start <= size), "start {} is out of range for size {}", start, size, error=IndexError)
    start = wrap_index(start, size)
    require((length >= 0) & (start + length <= size), "{} items from {} do not fit in size {}", length, start, size)
    return start


def _narrow(x: Array, dim: int, start: int, length: int) -> Array:
    start = _narrow_start(x, dim, start, length)
    return views.slice_(x, dim, start, start + length, 1)


@composite(
    "aten::narrow(Tensor(a) self, int dim, SymInt start, SymInt length) -> Tensor(a)", fast=_narrow, shape=only_dtype
)
def narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    start = _narrow_start(x, dim, start, length)
    return slice_within(x, dim, start, length)


@composite("aten::narrow.Tensor(Tensor(a) self, int dim, Tensor start, SymInt length) -> Tensor(a)")
def narrow_from_tensor(x: Tensor, dim: int, start: Tensor, length: int) -> Tensor:
    require(start.ndim == 0 and start.dtype.kind in "iu", "narrow's start must be an integer tensor of rank 0")
    return narrow(x, dim, aten.item(start), length)


def _flattened(x: Tensor, start: int, end: int) -> list[int]:
    start, end, shape = wrap_dim(start, x.ndim), wrap_dim(end, x.ndim), x.shape
    require(start <= end, "flatten's start_dim cannot come after its end_dim")
    return [*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]]


@composite(
    "aten::flatten.using_ints(Tensor(a) self, int start_dim=0, int end_dim=-1) -> Tensor(a)",
    fast=lambda x, start, end: x.reshape(-1 if start == 0 and end == -1 else _flattened(x, start, end)),
    shape=only_dtype,
    traits=Trait.MAY_COPY,
)
def flatten(x: Tensor, start: int, end: int) -> Tensor:
    return aten.reshape(x, _flattened(x, start, end))


@composite(
    "aten::ravel(Tensor(a) self) -> Tensor(a)", fast=lambda x: x.ravel(), shape=only_dtype, traits=Trait.MAY_COPY
)
def ravel(x: Tensor) -> Tensor:
    return aten.view(aten.contiguous(x), [x.size])


def _unflattened(x: Tensor, dim: int, sizes: Sequence[int]) -> list[int]:
    dim = wrap_dim(dim, x.ndim)
    require(x.ndim > 0, "a tensor of rank 0 cannot be unflattened")
    require(len(sizes) > 0, "unflatten needs at least one size")
    return [*x.shape[:dim], *views.filled_in(sizes, x.shape[dim]), *x.shape[dim + 1 :]]


@composite(
    "aten::unflatten.int(Tensor(a) self, int dim, SymInt[] sizes) -> Tensor(a)",
    fast=lambda x, dim, sizes: x.reshape(_unflattened(x, dim, sizes)),
    shape=only_dtype,
)
def unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    return aten.view(x, _unflattened(x, dim, sizes))


@composite(
    "aten::view_as(Tensor(a) self, Tensor other) -> Tensor(a)",
    fast=lambda x, y: views.view(x, y.shape),
    shape=only_dtype,
)
def view_as(x: Tensor, other: Tensor) -> Tensor:
    return aten.view(x, list(other.shape))


@composite(
    "aten::reshape_as(Tensor(a) self, Tensor other) -> Tensor(a)",
    fast=lambda x, y: x.reshape(y.shape),
    shape=only_dtype,
    traits=Trait.MAY_COPY,
)
def reshape_as(x: Tensor, other: Tensor) -> Tensor:
    return aten.reshape(x, list(other.shape))


@composite(
    "aten::_unsafe_view(Tensor self, SymInt[] size) -> Tensor",
    "aten::_reshape_alias(Tensor(a) self, SymInt[] size, SymInt[] stride) -> Tensor(a)",
    effects=Effect.ALIASES,
    traits=Trait.MAY_COPY,
)
def unchecked_view(x: Tensor, shape: Sequence[int], *_: object) -> Tensor:
    return aten.reshape(x, shape)


@composite(
    "aten::expand_as(Tensor(a) self, Tensor other) -> Tensor(a)",
    fast=lambda x, y: views.expand(x, y.shape),
    shape=only_dtype,
    traits=Trait.OVERLAPS,
)
def expand_as(x: Tensor, other: Tensor) -> Tensor:
    return aten.expand(x, list(other.shape))


@composite("aten::broadcast_to(Tensor(a) self, SymInt[] size) -> Tensor(a)", fast=views.expand, traits=Trait.OVERLAPS)
def broadcast_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    return aten.expand(x, shape)


@composite("aten::broadcast_tensors(Tensor[] tensors) -> Tensor[]", effects=Effect.ALIASES)
def broadcast_tensors(tensors: Sequence[Tensor]) -> list[Tensor]:
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return [aten.expand(x, shape) for x in tensors]


@composite("aten::sum_to_size(Tensor self, SymInt[] size) -> Tensor", effects=Effect.ALIASES)
def sum_to_size(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Undo a broadcast."""
    require_broadcasts(shape, x.shape)
    if not shape:
        return aten.sum(x)
    added = x.ndim - len(shape)
    dims = [dim for dim in range(x.ndim) if dim < added or (shape[dim - added] == 1 and x.shape[dim] != 1)]
    return aten.view(aten.sum(x, dims, True), shape) if dims else x


def with_rank(x: Tensor, rank: int) -> Tensor:
    """`x` with enough dimensions of size 1: in front up to rank 2, and behind for the third."""
    while x.ndim < rank:
        x = aten.unsqueeze(x, 0 if x.ndim < 2 else -1)
    return x


def _declare_at_least(rank: int) -> None:
    name = f"aten::atleast_{rank}d"
    composite(f"{name}(Tensor self) -> Tensor", effects=Effect.ALIASES)(lambda x: with_rank(x, rank))
    composite(f"{name}.Sequence(Tensor[] tensors) -> Tensor[]", effects=Effect.ALIASES)(
        lambda tensors: [with_rank(x, rank) for x in tensors]
    )


for _rank in (1, 2, 3):
    _declare_at_least(_rank)


@composite("aten::real(Tensor(a) self) -> Tensor(a)", fast=lambda x: x.real)
def real(x: Tensor) -> Tensor:
    return aten.select(aten.view_as_real(x), -1, 0) if x.dtype.kind == "c" else x


@composite("aten::imag(Tensor(a) self) -> Tensor(a)")
def imag(x: Tensor) -> Tensor:
    require(x.dtype.kind == "c", "a tensor of dtype {} has no imaginary part", x.dtype)
    return aten.select(aten.view_as_real(x), -1, 1)
