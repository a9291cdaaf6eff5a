"""The packed weights of quantized layers, which torch keeps in objects of C++ classes. Each becomes a tuple."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opscript.errors import FormatError
from opscript.ops.builtin.quantized import packing
from opscript.schema import parse_schema
from opscript.types import Type
from opscript.types.dtypes import FLOAT32


def _linear(state: Any) -> packing.Packed:
    weight, bias = state
    return packing.pack_halves(weight, bias) if weight.dtype == FLOAT32 else packing.pack_weights(weight, bias)


def _convolution(state: Any) -> packing.Filters:
    match state:
        case "2", [numbers, weight], [bias]:
            rank, *sizes, groups, is_transposed = numbers.tolist()
        case 3, numbers, [_, weight, bias]:
            rank, *sizes, groups, is_transposed = numbers
        case weight, bias, stride, padding, dilation, np.ndarray() as count:
            rank, groups, is_transposed = len(stride), int(count), False
            sizes = [*map(int, (*stride, *padding, *dilation)), *[0] * rank]
        case _:
            raise FormatError("the model holds a quantized convolution in a form that opscript does not know")
    stride, padding, dilation, extra = (sizes[at * rank : (at + 1) * rank] for at in range(4))
    return packing.pack_filters(
        weight, bias, stride, padding, extra, dilation, groups, is_transposed=bool(is_transposed)
    )


def _cell(state: Any) -> object:
    kind, _, _, flags, matrices = state
    if kind not in ("quantized_dynamic", "quantized_fp16"):
        raise FormatError("the model holds a quantized RNN from before torch 1.6", help="quantize the model again")
    for_input, for_hidden = (_linear(each.state) for each in matrices)
    return for_input, for_hidden, any(flags)


def _embedding(state: Any) -> packing.Packed:
    _, [weight], *_ = state
    return packing.pack_weights(weight, None)


class PackedClass(NamedTuple):
    spelling: str  # of its type, in a schema
    from_state: Callable[[Any], object]

    @property
    def type(self) -> Type:
        return _parsed(self.spelling)


@functools.cache
def _parsed(spelling: str) -> Type:
    return parse_schema(f"f({spelling} x) -> ()").arguments[0].type


PACKED_CLASSES = {
    f"__torch__.torch.classes.{name}": packed
    for name, packed in {
        "quantized.LinearPackedParamsBase": PackedClass(packing.WEIGHTS, _linear),
        "quantized.Conv2dPackedParamsBase": PackedClass(packing.FILTERS, _convolution),
        "quantized.Conv3dPackedParamsBase": PackedClass(packing.FILTERS, _convolution),
        "quantized.EmbeddingPackedParamsBase": PackedClass(packing.WEIGHTS, _embedding),
        "rnn.CellParamsBase": PackedClass(packing.CELL, _cell),
    }.items()
}
