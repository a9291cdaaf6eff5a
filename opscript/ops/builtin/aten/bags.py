"""Embedding bags: rows of a table, reduced in groups."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opscript.ops.core.accumulation import cast, widened
from opscript.ops.core.checks import (
    decompose_only_if,
    require_all,
    require_dtype,
    require_rank,
    require_same_dtype,
    require_shape,
)
from opscript.ops.core.declare import composite, kernel
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import meta, require
from opscript.types import Array, TensorType

_SUM, _MEAN, _MAX = range(3)
_TABLE = "Tensor weight, Tensor indices, Tensor offsets"
_OPTIONS = (
    "bool scale_grad_by_freq=False, int mode=0, bool sparse=False, Tensor? per_sample_weights=None,"
    " bool include_last_offset=False"
)
_RESULTS = "(Tensor, Tensor, Tensor, Tensor)"


def _check_rows(weight: Array, indices: Array) -> None:
    require(indices.dtype.name in ("int32", "int64"), "indices must be int32 or int64, not {}", indices.dtype)
    fits = not indices.size or (indices.min() >= 0 and indices.max() < len(weight))
    require(fits, "an index is outside the {} rows of the table", len(weight))


def _bag_rule(
    weight: Tensor, indices: Tensor, offsets: Tensor, *options: object
) -> tuple[TensorType, TensorType, TensorType, TensorType]:
    require_rank("embedding_bag's weight", weight, 2)
    require_rank("embedding_bag's indices", indices, 1)
    require_rank("embedding_bag's offsets", offsets, 1)
    require_dtype("embedding_bag", weight, "f")
    bags, dtype = offsets.shape[0] - bool(options[4]), np.promote_types(indices.dtype, offsets.dtype)
    require(bags >= 0, "include_last_offset needs at least one offset")
    shape = (bags, weight.shape[1])
    chosen = shape if options[1] == _MAX else (bags,)
    return meta(weight.dtype, shape), meta(dtype, indices.shape), meta(dtype, (bags,)), meta(dtype, chosen)


def _check_factors(weight: Tensor, indices: Tensor, factors: Tensor, mode: int | None) -> None:
    require(mode == _SUM, "per_sample_weights need the mode 'sum'")
    require_same_dtype("embedding_bag", weight, factors)
    require_shape("per_sample_weights", factors, indices.shape)


def _embedding_bag(weight: Array, indices: Array, offsets: Array, *options: Any) -> tuple[Array, ...]:
    """Returns the bags; the bag of each index; the size of each bag; and the rows that the maxima came from."""
    _, mode, _, factors, has_end, padding = (*options, None)[:6]
    described: Sequence[Any] = _bag_rule(weight, indices, offsets, *options)
    results = [np.zeros(each.shape, each.dtype) for each in described]
    out, bag_of, sizes, chosen = results
    _check_rows(weight, indices)
    require(mode in (_SUM, _MEAN, _MAX), "the mode of embedding_bag must be 0, 1 or 2, not {}", mode)
    lengths = np.diff(offsets, append=len(indices))
    fits = not offsets.size or (offsets[0] == 0 and lengths.min() >= 0)
    require(fits, "offsets must rise from 0 to at most {}", len(indices))
    owners = np.repeat(np.arange(len(out)), lengths[: len(out)])
    kept = np.arange(len(owners))
    bag_of[kept] = owners
    if padding is not None:
        require(-len(weight) <= padding < len(weight), "padding_idx {} is not one of {} rows", padding, len(weight))
        kept = kept[indices[kept] != padding % len(weight)]
    owners, rows = owners[kept], widened(weight.take(indices[kept], 0))
    if factors is not None:
        _check_factors(weight, indices, factors, mode)
        rows *= factors[kept, None]
    sizes[:] = np.bincount(owners, minlength=len(out))
    filled = sizes > 0
    starts = (np.cumsum(sizes) - sizes)[filled]
    reduced = (np.maximum if mode == _MAX else np.add).reduceat(rows, starts)
    out[filled] = reduced / sizes[filled, None] if mode == _MEAN else reduced
    if mode == _MAX:
        candidates = np.where(rows < out[owners], len(indices), kept[:, None])
        chosen[filled] = indices[np.minimum.reduceat(candidates, starts)]
    return tuple(results)


@composite(
    f"aten::embedding_bag({_TABLE}, {_OPTIONS}) -> {_RESULTS}",
    f"aten::embedding_bag.padding_idx({_TABLE}, bool scale_grad_by_freq, int mode, bool sparse,"
    f" Tensor? per_sample_weights, bool include_last_offset, int? padding_idx) -> {_RESULTS}",
    fast=_embedding_bag,
    shape=_bag_rule,
)
def embedding_bag(
    weight: Tensor, indices: Tensor, offsets: Tensor, *options: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    _, mode, _, factors, has_end, padding = (*options, None)[:6]
    dtype, bags, count = _bag_rule(weight, indices, offsets, *options)[1].dtype, offsets.shape[0], indices.shape[0]
    is_plain = mode in (_SUM, _MEAN) and padding is None and not has_end and bags > 0
    decompose_only_if(is_plain, "maxima, padding or a last offset")
    lengths = aten.diff(cast(offsets, dtype), append=aten.full([1], count, dtype=dtype))
    require_all(
        aten.bitwise_and(aten.ge(lengths, 0), aten.eq(aten.select(offsets, 0, 0), 0)), "offsets must rise from 0"
    )
    starts = aten.index_add(aten.zeros([count + 1], dtype=dtype), 0, offsets, aten.ones([bags], dtype=dtype))
    owners = aten.sub(aten.cumsum(aten.narrow(starts, 0, 0, count), 0, dtype=dtype), 1)
    rows = widened(aten.embedding(weight, indices))
    if factors is not None:
        _check_factors(weight, indices, factors, mode)
        rows = aten.mul(rows, aten.unsqueeze(factors, 1))
    out = aten.index_add(aten.new_zeros(rows, [bags, weight.shape[1]]), 0, owners, rows)
    out = aten.div(out, aten.unsqueeze(aten.clamp_min(lengths, 1), 1)) if mode == _MEAN else out
    return cast(out, weight.dtype), owners, lengths, aten.zeros([bags], dtype=dtype)


@composite(
    f"aten::_embedding_bag({_TABLE}, {_OPTIONS}, int padding_idx=-1) -> {_RESULTS}",
    aliases=["_embedding_bag_forward_only"],
    shape=_bag_rule,
)
def core_embedding_bag(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return aten.embedding_bag(*arguments[:-1], None if arguments[-1] < 0 else arguments[-1])


@kernel(
    "aten::embedding_renorm_(Tensor(a!) self, Tensor indices, float max_norm, float norm_type) -> Tensor(a!)",
    shape=lambda weight, *_: meta(weight.dtype, weight.shape),
)
def embedding_renorm_(weight: Array, indices: Array, limit: float, p: float) -> Array:
    require_rank("embedding_renorm_", weight, 2)
    require_dtype("embedding_renorm_'s indices", indices, "i")
    used = np.unique(indices)
    norms = np.linalg.norm(weight[used].astype(np.float64), p, axis=1)
    weight[used[norms > limit]] *= (limit / (norms[norms > limit, None] + 1e-7)).astype(weight.dtype)
    return weight
