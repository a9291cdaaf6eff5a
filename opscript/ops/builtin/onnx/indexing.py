"""Gathering, scattering and masking."""

import numpy as np

from opscript.ops.builtin.onnx.forms import onnx_op
from opscript.ops.builtin.onnx.helpers import along, item, positions, product, wrap_axes
from opscript.ops.core.accumulation import cast
from opscript.ops.core.declare import kernel
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import with_size, wrap_dim
from opscript.ops.core.staged import meta, require
from opscript.types import Array, TensorType, dtypes

_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _indices(indices: Tensor) -> Tensor:
    require(indices.dtype.kind == "i", "indices must be signed integers, not {}", indices.dtype)
    return cast(indices, dtypes.INT64)


def _from_start(indices: Tensor, size: int) -> Tensor:
    """Negative indices count from the end. One that is out of range stays so."""
    indices = _indices(indices)
    return aten.where(aten.lt(indices, 0), aten.add(indices, size), indices)


@onnx_op("Gather(Tensor data, Tensor indices, *, int axis=0) -> Tensor")
def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    axis, indices = wrap_dim(axis, x.ndim), _indices(indices)
    if indices.ndim == 0:
        return aten.select(x, axis, item(indices))
    if indices.ndim == 1:  # the compiler follows sizes through this one
        return aten.index_select(x, axis, _from_start(indices, x.shape[axis]))
    return aten.index(x, [*[None] * axis, indices])


@onnx_op("GatherElements(Tensor data, Tensor indices, *, int axis=0) -> Tensor")
def gather_elements(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return aten.gather(x, axis, _from_start(indices, x.shape[wrap_dim(axis, x.ndim)]))


def _coordinates(indices: Tensor) -> list[Tensor]:
    return [aten.select(_indices(indices), -1, column) for column in range(indices.shape[-1])]


@onnx_op("GatherND(Tensor data, Tensor indices, *, int batch_dims=0) -> Tensor")
def gather_nd(x: Tensor, indices: Tensor, batch_dims: int) -> Tensor:
    require(0 <= batch_dims < min(x.ndim, indices.ndim), "batch_dims={} is out of range", batch_dims)
    batch = [along(positions(x.shape[axis]), axis, indices.ndim - 1) for axis in range(batch_dims)]
    return aten.index(x, [*batch, *_coordinates(indices)])


@onnx_op(
    'ScatterElements(Tensor data, Tensor indices, Tensor updates, *, int axis=0, str reduction="none") -> Tensor',
    "Scatter(Tensor data, Tensor indices, Tensor updates, *, int axis=0) -> Tensor",
    reduction=_REDUCTIONS,
)
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str = "none") -> Tensor:
    indices = _from_start(indices, x.shape[wrap_dim(axis, x.ndim)])
    if reduction == "none":
        return aten.scatter(x, axis, indices, updates)
    return aten.scatter_reduce(x, axis, indices, updates, _REDUCTIONS[reduction])


@onnx_op(
    'ScatterND(Tensor data, Tensor indices, Tensor updates, *, str reduction="none") -> Tensor', reduction=_REDUCTIONS
)
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str) -> Tensor:
    coordinates = _coordinates(indices)
    if reduction in ("none", "add"):
        return aten.index_put(x, coordinates, updates, reduction == "add")
    offsets = aten.reshape(aten.index(aten.reshape(positions(x.size), x.shape), coordinates), [updates.size])
    flat = aten.reshape(x, [x.size]), 0, offsets, aten.reshape(updates, [updates.size])
    return aten.reshape(aten.scatter_reduce(*flat, _REDUCTIONS[reduction]), x.shape)


@onnx_op(
    'TensorScatter(Tensor past_cache, Tensor update, Tensor? write_indices=None, *, int axis=-2, str mode="linear")'
    " -> Tensor",
    mode=("linear", "circular"),
)
def tensor_scatter(cache: Tensor, update: Tensor, starts: Tensor | None, axis: int, mode: str) -> Tensor:
    axis = wrap_dim(axis, cache.ndim)
    index = along(positions(update.shape[axis]), axis, cache.ndim)
    if starts is not None:
        index = aten.add(index, along(starts, 0, cache.ndim))
    if mode == "circular":
        index = aten.remainder(index, cache.shape[axis])
    return aten.scatter(cache, axis, aten.expand(index, update.shape), update)


@onnx_op("OneHot(Tensor indices, Tensor depth, Tensor values, *, int axis=-1) -> Tensor")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, axis: int) -> Tensor:
    count, rank = item(cast(depth, dtypes.INT64)), indices.ndim + 1
    wanted = aten.unsqueeze(_from_start(cast(indices, dtypes.INT64), count), axis)
    hot = aten.eq(wanted, along(positions(count), axis, rank))
    return aten.where(hot, aten.select(values, 0, 1), aten.select(values, 0, 0))


@onnx_op("Trilu(Tensor input, Tensor? k=None, *, bool upper=True) -> Tensor")
def triangle(x: Tensor, diagonal: Tensor | None, upper: bool) -> Tensor:
    return (aten.triu if upper else aten.tril)(x, item(diagonal, 0))


@onnx_op("ReverseSequence(Tensor input, Tensor sequence_lens, *, int batch_axis=1, int time_axis=0) -> Tensor")
def reverse_sequence(x: Tensor, lengths: Tensor, batch_axis: int, time_axis: int) -> Tensor:
    batch_axis, time_axis = wrap_axes([batch_axis, time_axis], x.ndim)
    time, lengths = along(positions(x.shape[time_axis]), time_axis, x.ndim), along(lengths, batch_axis, x.ndim)
    source = aten.where(aten.lt(time, lengths), aten.sub(aten.sub(lengths, 1), time), time)
    return aten.gather(x, time_axis, aten.expand(source, x.shape))


@onnx_op("NonZero(Tensor X) -> Tensor")
def nonzero(x: Tensor) -> Tensor:
    return aten.permute(aten.nonzero(x), [1, 0])


@onnx_op("Compress(Tensor input, Tensor condition, *, int? axis=None) -> Tensor")
def compress(x: Tensor, condition: Tensor, axis: int | None) -> Tensor:
    x = aten.reshape(x, [product(x.shape)]) if axis is None else x
    return aten.index_select(x, axis or 0, aten.select(aten.nonzero(condition), 1, 0))


def _unique_shapes(x: Tensor, axis: int | None, _: bool) -> tuple[TensorType, ...]:
    shape = [None] if axis is None else with_size(x.shape, wrap_dim(axis, x.ndim), None)
    some, each = meta(dtypes.INT64, [None]), meta(dtypes.INT64, [x.size if axis is None else x.shape[axis]])
    return meta(x.dtype, shape), some, each, some


@kernel(
    "onnx::Unique(Tensor X, *, int? axis=None, bool sorted=True)"
    " -> (Tensor Y, Tensor indices, Tensor inverse_indices, Tensor counts)",
    shape=_unique_shapes,
)
def unique(x: Array, axis: int | None, ascending: bool) -> tuple[Array, ...]:
    values, first, inverse, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(first)) if ascending else np.argsort(first)
    return np.take(values, order, axis or 0), first[order], np.argsort(order)[inverse.ravel()], counts[order]
