"""Weights as the quantized layers take them. Where torch has an object of a C++ class, here is a plain tuple."""

from typing import Any, NamedTuple

import numpy as np

from opscript.ops.core.declare import kernel
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Effect
from opscript.ops.core.staged import require
from opscript.types import Array
from opscript.types.dtypes import FLOAT16, FLOAT32
from opscript.types.quantization import ChannelQuantization, Quantization, quantization_of

# The types of those tuples, in schemas.
WEIGHTS = "(Tensor, Tensor, Tensor, Tensor?)"
_SIZES = "(int, int, int)"  # of the last three dimensions, or of as many as there are
FILTERS = (
    f"({WEIGHTS}, {_SIZES}, {_SIZES}, {_SIZES}, {_SIZES}, int)"  # stride, padding, output_padding, dilation, groups
)
CELL = f"({WEIGHTS}, {WEIGHTS}, bool)"  # for the input and for the hidden state, and whether to use 7 bits


class Weights(NamedTuple):
    levels: Tensor  # or float32, for weights that were rounded to float16
    scales: Tensor  # one, or one for each output
    zero_points: Tensor
    bias: Tensor | None


Packed = tuple[Tensor, Tensor, Tensor, Tensor | None]
Sizes = tuple[int, ...]
Filters = tuple[Packed, Sizes, Sizes, Sizes, Sizes, int]


@kernel(
    f"quantized::linear_prepack(Tensor W, Tensor? B=None) -> ({WEIGHTS})",
    shape=None,
    layout=None,
    effects=Effect.ALIASES,
)
def pack_weights(weight: Array, bias: Array | None, axis: int = 0) -> Packed:
    match quantization_of(weight.dtype):
        case Quantization(levels, scale, zero_point):
            return weight.view(levels), np.array([scale], FLOAT32), np.array([zero_point], levels), bias
        case ChannelQuantization(levels, scales, zero_points, along) if along == axis:
            are_whole = all(isinstance(each, int) for each in zero_points)
            return (
                weight.view(levels),
                np.array(scales, FLOAT32),
                np.array(zero_points, levels if are_whole else FLOAT32),
                bias,
            )
    raise RuntimeError("the weight must be quantized, as a whole or for each output")


@kernel(
    f"quantized::linear_prepack_fp16(Tensor W, Tensor? B=None) -> ({WEIGHTS})",
    shape=None,
    layout=None,
    effects=Effect.ALIASES,
)
def pack_halves(weight: Array, bias: Array | None) -> Packed:
    largest = np.finfo(FLOAT16).max
    rounded = weight.clip(-largest, largest).astype(FLOAT16).astype(FLOAT32)
    return rounded, np.ones(1, FLOAT32), np.zeros(1, FLOAT32), bias


def _unpack(packed: Packed) -> tuple[Array, Tensor | None]:
    levels, scales, zero_points = map(np.asarray, packed[:3])
    if levels.dtype == FLOAT32:
        return levels, packed[3]
    if scales.size == 1:
        return levels.view(Quantization(levels.dtype, scales.item(), zero_points.item()).dtype), packed[3]
    return levels.view(ChannelQuantization(levels.dtype, scales.tolist(), zero_points.tolist(), 0).dtype), packed[3]


def pack_filters(weight: Array, bias: Array | None, *window: Any, is_transposed: bool) -> Filters:
    stride, *_, groups = window
    require(weight.ndim == len(stride) + 2, "a weight of shape {} does not suit the stride {}", weight.shape, stride)
    weights = pack_weights(weight, bias, int(is_transposed))
    stride, padding, output_padding, dilation = ((0, 0, *sizes)[-3:] for sizes in window[:4])
    return weights, stride, padding, output_padding, dilation, groups


def _declare_filters(rank: int) -> None:
    facts: dict[str, Any] = {"shape": None, "layout": None, "effects": Effect.ALIASES}
    start, end = "Tensor weight, Tensor? bias, int[] stride, int[] padding", "int[] dilation, int groups"

    @kernel(f"quantized::conv{rank}d_prepack({start}, {end}) -> ({FILTERS})", **facts)
    def direct(weight: Array, bias: Array | None, stride: list[int], padding: list[int], *rest: object) -> Filters:
        return pack_filters(weight, bias, stride, padding, [0] * rank, *rest, is_transposed=False)

    @kernel(f"quantized::conv_transpose{rank}d_prepack({start}, int[] output_padding, {end}) -> ({FILTERS})", **facts)
    def transposed(*arguments: Any) -> Filters:
        return pack_filters(*arguments, is_transposed=True)

    results = "(Tensor, Tensor?)"

    @kernel(
        *(f"quantized::{name}{rank}d_unpack({FILTERS} packed) -> {results}" for name in ("conv", "conv_transpose")),
        **facts,
    )
    def unpack(filters: Filters) -> tuple[Array, Tensor | None]:
        return _unpack(filters[0])


for _rank in (1, 2, 3):
    _declare_filters(_rank)

kernel(
    f"quantized::linear_unpack({WEIGHTS} W_prepack) -> (Tensor, Tensor?)",
    aliases=["linear_unpack_fp16"],
    shape=None,
    layout=None,
    effects=Effect.ALIASES,
)(_unpack)
kernel(f"quantized::embedding_bag_unpack({WEIGHTS} W_prepack) -> Tensor", shape=None, effects=Effect.ALIASES)(
    lambda packed: _unpack(packed)[0]
)
kernel(f"quantized::embedding_bag_prepack(Tensor weight) -> ({WEIGHTS})", shape=None, effects=Effect.ALIASES)(
    lambda weight: pack_weights(weight, None)
)
