"""Between real numbers and quantized tensors."""

import numpy as np

from opscript.ops.core.accumulation import cast
from opscript.ops.core.declare import composite
from opscript.ops.core.layouts import LIKE_INPUT
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import require
from opscript.types.dtypes import FLOAT32, FLOAT64, DType
from opscript.types.quantization import LEVELS_OF_CODE, Quantization, quantization_of


def scheme_of(x: Tensor) -> Quantization:
    scheme = quantization_of(x.dtype)
    if not isinstance(scheme, Quantization):
        raise RuntimeError(f"expected a tensor with one scale and one zero point, not one of {x.dtype.name}")
    return scheme


def rescaled(x: Tensor, scale: float, zero_point: int) -> Quantization:
    """The scheme of a result that has the same kind of levels as `x`."""
    return Quantization(scheme_of(x).levels, float(scale), int(zero_point))


def centred(x: Tensor) -> Tensor:
    """The levels less the zero point, as floats."""
    return aten.sub(cast(levels_of(x), FLOAT32), scheme_of(x).zero_point)


def nearest_levels(steps: Tensor, zero_point: Tensor | int, dtype: DType, least: int | None = None) -> Tensor:
    """`steps` are real numbers in units of the scale."""
    limits, rounded = np.iinfo(dtype), cast(aten.round(steps), FLOAT32 if dtype.itemsize < 4 else FLOAT64)
    return cast(aten.clamp(aten.add(rounded, zero_point), limits.min if least is None else least, limits.max), dtype)


def from_steps(steps: Tensor, scheme: Quantization, relu: bool = False) -> Tensor:
    levels = nearest_levels(steps, scheme.zero_point, scheme.levels, scheme.zero_point if relu else None)
    return aten._bitcast(levels, scheme.dtype)


def from_real(x: Tensor, scheme: Quantization, relu: bool = False) -> Tensor:
    return from_steps(aten.mul(x, float(1 / np.float32(scheme.scale))), scheme, relu)


@composite("quantized_aten::int_repr(Tensor self) -> Tensor")
def levels_of(x: Tensor) -> Tensor:
    return aten._bitcast(x, scheme_of(x).levels)


@composite("quantized_aten::dequantize(Tensor self) -> Tensor")
def real(x: Tensor) -> Tensor:
    return cast(x, FLOAT32) if quantization_of(x.dtype) is None else aten.mul(centred(x), scheme_of(x).scale)


@composite(
    "quantized_aten::quantize_per_tensor(Tensor self, float scale, int zero_point, int dtype) -> Tensor",
    layout=LIKE_INPUT,
)
def quantize(x: Tensor, scale: float, zero_point: int, code: int) -> Tensor:
    require(x.dtype == FLOAT32, "only float32 can be quantized, not {}", x.dtype)
    require(int(code) in LEVELS_OF_CODE, "ScalarType {} is not qint8, quint8 or qint32", code)
    scheme = Quantization(LEVELS_OF_CODE[int(code)], float(scale), int(zero_point))
    limits = np.iinfo(scheme.levels)
    require(limits.min <= scheme.zero_point <= limits.max, "the zero point {} is out of range", zero_point)
    return from_real(x, scheme)


@composite(
    "quantized_aten::quantize_per_tensor.tensor_qparams(Tensor self, Tensor scale, Tensor zero_point, int dtype)"
    " -> Tensor",
    layout=LIKE_INPUT,
)
def quantize_by_tensors(x: Tensor, scale: Tensor, zero_point: Tensor, code: int) -> Tensor:
    return quantize(x, aten.item(scale), aten.item(zero_point), code)


@composite("quantized_aten::is_quantized(Tensor self) -> bool")
def is_quantized(x: Tensor) -> bool:
    return quantization_of(x.dtype) is not None


@composite("quantized_aten::q_scale(Tensor self) -> float")
def scale_of(x: Tensor) -> float:
    return scheme_of(x).scale


@composite("quantized_aten::q_zero_point(Tensor self) -> int")
def zero_point_of(x: Tensor) -> int:
    return scheme_of(x).zero_point
