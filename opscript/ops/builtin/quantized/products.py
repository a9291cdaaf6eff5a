"""Linear layers, convolutions and embeddings. A dynamic one takes floats, and quantizes them by their own range."""

import functools
from typing import Any

import numpy as np

from opscript.ops.builtin.quantized.levels import (
    from_real,
    from_steps,
    levels_of,
    nearest_levels,
    real,
    rescaled,
    scheme_of,
)
from opscript.ops.builtin.quantized.packing import FILTERS, WEIGHTS, Filters, Packed, Weights
from opscript.ops.core.accumulation import cast
from opscript.ops.core.declare import composite
from opscript.ops.core.layouts import CHANNELS_LAST, CONTIGUOUS
from opscript.ops.core.operands import Tensor, Triple
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import require
from opscript.types.dtypes import FLOAT32, FLOAT64, UINT8

OUTPUT = "float output_scale, int output_zero_point"
_LEAST_SCALE = 6.1e-5  # torch keeps a scale within the normal range of float16


def _operand(x: Tensor) -> Triple:
    """The levels, the scale and the zero point."""
    levels, scale, zero_point = scheme_of(x)
    return levels_of(x), aten.full([], scale, dtype=FLOAT32), aten.full([], zero_point, dtype=levels)


def _dynamic_operand(x: Tensor, reduce_range: bool) -> Triple:
    require(x.dtype == FLOAT32, "a dynamically quantized layer needs float32, not {}", x.dtype)
    ranged = aten.zeros([1], dtype=FLOAT32) if x.size == 0 else x
    low, high = (
        cast(each, FLOAT64) for each in (aten.clamp(aten.amin(ranged), None, 0), aten.clamp(aten.amax(ranged), 0))
    )
    exact = aten.where(aten.eq(low, high), 0.1, aten.div(aten.sub(high, low), 127 if reduce_range else 255))
    scale, zero_point = cast(aten.clamp(exact, _LEAST_SCALE), FLOAT32), aten.round(aten.neg(aten.div(low, exact)))
    levels = nearest_levels(aten.mul(x, aten.reciprocal(scale)), cast(zero_point, FLOAT32), UINT8)
    return levels, scale, cast(zero_point, UINT8)


def _linear_sums(x: Tensor, zero_point: Tensor, weights: Weights) -> Tensor:
    rows = x if x.ndim > 1 else aten.unsqueeze(x, 0)
    sums = aten._quantized_matmul(rows, aten.t(weights.levels), zero_point, weights.zero_points)
    return cast(sums if x.ndim > 1 else aten.select(sums, 0, 0), FLOAT32)


def _convolution_sums(x: Tensor, zero_point: Tensor, filters: Filters, is_transposed: bool) -> Tensor:
    (weight, _, zero_points, _), *window, groups = filters
    rank = x.ndim - 2
    if rank == 1 and weight.ndim == 4:  # torch saves it as a convolution of one row
        weight = aten.select(weight, 2, 0)
    stride, padding, output_padding, dilation = (list(each)[-rank:] for each in window)
    if not is_transposed:
        return cast(
            aten._quantized_convolution(x, weight, zero_point, zero_points, stride, padding, dilation, groups), FLOAT32
        )
    signal = aten.sub(cast(x, FLOAT32), zero_point)
    kernels = aten.sub(cast(weight, FLOAT32), _along_channels(zero_points, rank))
    return aten.convolution(signal, kernels, None, stride, padding, dilation, True, output_padding, groups)


def _along_channels(each: Tensor, rank: int) -> Tensor:
    return aten.reshape(each, [each.size, *[1] * rank])


def _to_real(sums: Tensor, scale: Tensor, weights: Weights, rank: int = 0) -> Tensor:
    """`rank` counts the dimensions that follow the outputs."""
    result = aten.mul(sums, _along_channels(aten.mul(weights.scales, scale), rank))
    return result if weights.bias is None else aten.add(result, _along_channels(weights.bias, rank))


def _to_steps(sums: Tensor, scale: Tensor, weights: Weights, new_scale: float, rank: int = 0) -> Tensor:
    unit = aten.mul(weights.scales, scale)
    if weights.bias is not None:
        sums = aten.add(sums, _along_channels(aten.div(weights.bias, unit), rank))
    return aten.mul(sums, _along_channels(aten.div(unit, new_scale), rank))


def _linear(relu: bool, x: Tensor, packed: Packed, new_scale: float, new_zero_point: int) -> Tensor:
    (levels, scale, zero_point), weights = _operand(x), Weights(*packed)
    steps = _to_steps(_linear_sums(levels, zero_point, weights), scale, weights, new_scale)
    return from_steps(steps, rescaled(x, new_scale, new_zero_point), relu)


def dynamic_linear(x: Tensor, packed: Packed, reduce_range: bool = False) -> Tensor:
    weights = Weights(*packed)
    if weights.levels.dtype == FLOAT32:
        return aten.linear(x, weights.levels, weights.bias)
    levels, scale, zero_point = _dynamic_operand(x, reduce_range)
    return _to_real(_linear_sums(levels, zero_point, weights), scale, weights)


for _suffix, _relu in (("", False), ("_relu", True)):
    composite(f"quantized::linear{_suffix}(Tensor X, {WEIGHTS} W_prepack, {OUTPUT}) -> Tensor", layout=CONTIGUOUS)(
        lambda *arguments, relu=_relu: _linear(relu, *arguments)
    )
    composite(
        f"quantized::linear{_suffix}_dynamic(Tensor X, {WEIGHTS} W_prepack, bool reduce_range=False) -> Tensor",
        f"quantized::linear{_suffix}_dynamic_fp16(Tensor X, {WEIGHTS} W_prepack) -> Tensor",
        layout=CONTIGUOUS,
    )((lambda *arguments: aten.relu(dynamic_linear(*arguments))) if _relu else dynamic_linear)


def _declare_convolution(name: str, rank: int, is_transposed: bool) -> None:
    operands, layout = f"Tensor qx, {FILTERS} packed_weight", CHANNELS_LAST if rank > 1 else CONTIGUOUS

    def sums_of(levels: Tensor, zero_point: Tensor, filters: Filters) -> Tensor:
        require(levels.ndim == rank + 2, "{} needs a tensor of rank {}, not {}", name, rank + 2, levels.ndim)
        return _convolution_sums(levels, zero_point, filters, is_transposed)

    @composite(f"quantized::{name}({operands}, {OUTPUT}) -> Tensor", layout=layout)
    def static(x: Tensor, filters: Filters, new_scale: float, new_zero_point: int, relu: bool = False) -> Tensor:
        levels, scale, zero_point = _operand(x)
        steps = _to_steps(sums_of(levels, zero_point, filters), scale, Weights(*filters[0]), new_scale, rank)
        return from_steps(steps, rescaled(x, new_scale, new_zero_point), relu)

    @composite(f"quantized::{name}_dynamic({operands}, bool reduce_range=False) -> Tensor", layout=layout)
    def dynamic(x: Tensor, filters: Filters, reduce_range: bool) -> Tensor:
        """As in torch, the result is rounded to the input's levels."""
        levels, scale, zero_point = _dynamic_operand(x, reduce_range)
        steps = aten.div(_to_real(sums_of(levels, zero_point, filters), scale, Weights(*filters[0]), rank), scale)
        shift = cast(zero_point, FLOAT32)
        return aten.mul(aten.sub(cast(nearest_levels(steps, shift, UINT8), FLOAT32), shift), scale)

    if not is_transposed:
        composite(f"quantized::{name}_relu({operands}, {OUTPUT}) -> Tensor", layout=layout)(
            functools.wraps(static)(functools.partial(static, relu=True))
        )


for _rank in (1, 2, 3):
    _declare_convolution(f"conv{_rank}d", _rank, False)
    _declare_convolution(f"conv_transpose{_rank}d", _rank, True)


@composite(f"quantized::matmul(Tensor qa, Tensor qb, {OUTPUT}) -> Tensor", layout=CONTIGUOUS)
def matmul(a: Tensor, b: Tensor, new_scale: float, new_zero_point: int) -> Tensor:
    scheme = rescaled(a, new_scale, new_zero_point)
    if min(a.ndim, b.ndim) < 2:
        return from_real(aten.matmul(real(a), real(b)), scheme)
    (left, _, left_zero), (right, _, right_zero) = _operand(a), _operand(b)
    sums = cast(aten._quantized_matmul(left, right, left_zero, right_zero), FLOAT32)
    return from_steps(aten.mul(sums, float(np.float32(scheme_of(a).scale * scheme_of(b).scale / scheme.scale))), scheme)


@composite(f"quantized::embedding_byte({WEIGHTS} weight, Tensor indices, bool pruned_weights=False) -> Tensor")
def embedding(packed: Packed, indices: Tensor, _: bool = False) -> Tensor:
    tables = (packed[0], *(aten.unsqueeze(each, 1) for each in packed[1:3]))
    levels, scales, zero_points = (aten.embedding(table, indices) for table in tables)
    return aten.sub(aten.mul(cast(levels, FLOAT32), scales), aten.mul(zero_points, scales))


@composite(
    f"quantized::embedding_bag_byte({WEIGHTS} weight, Tensor indices, Tensor? offsets=None, "
    "bool scale_grad_by_freq=False, int mode=0, bool pruned_weights=False, Tensor? per_sample_weights=None, "
    "NoneType compressed_indices_mapping=None, bool include_last_offset=False) -> Tensor"
)
def embedding_bag(packed: Packed, indices: Tensor, offsets: Tensor | None, *options: Any) -> Tensor:
    """As in torch, each bag is summed whatever the mode."""
    rows, (*_, factors, _, has_end) = embedding(packed, indices), options
    rows = rows if factors is None else aten.mul(rows, aten.unsqueeze(aten.reshape(factors, indices.shape), -1))
    if offsets is None:
        return aten.sum(rows, 1)
    positions = aten.arange(0, indices.size, 1, dtype=offsets.dtype)
    return aten.embedding_bag(rows, positions, offsets, False, 0, False, None, has_end)[0]
