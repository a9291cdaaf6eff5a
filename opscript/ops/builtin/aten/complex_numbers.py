"""Complex numbers and their parts. There is no lazy conjugate bit as in torch: `conj` gives a read-only copy."""

import numpy as np

from opscript.ops.core.declare import OUT, UNARY, composite, kernel, pointwise
from opscript.ops.core.layouts import POINTWISE
from opscript.ops.core.math import Math
from opscript.ops.core.operands import Element, Tensor
from opscript.ops.core.operator import Effect, Trait
from opscript.ops.core.pointwise import Promotion
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import broadcast_shapes
from opscript.ops.core.staged import meta, require, tensor_type
from opscript.types import Array, TensorType, dtypes


def _complex_shape(real: Tensor, imag: Tensor) -> TensorType:
    require(real.dtype in (dtypes.FLOAT32, dtypes.FLOAT64), "the parts must be float32 or float64, not {}", real.dtype)
    require(real.dtype == imag.dtype, "the parts must have one dtype, not {} and {}", real.dtype, imag.dtype)
    return meta(dtypes.to_complex(real.dtype), broadcast_shapes(real.shape, imag.shape))


@kernel("aten::complex(Tensor real, Tensor imag) -> Tensor", shape=_complex_shape, variants=OUT, layout=POINTWISE)
def complex_(real: Array, imag: Array) -> Array:
    result = np.empty(np.broadcast(real, imag).shape, _complex_shape(real, imag).dtype)
    result.real, result.imag = real, imag
    return result


@composite("aten::polar(Tensor abs, Tensor angle) -> Tensor", variants=OUT, layout=POINTWISE)
def polar(size: Tensor, angle: Tensor) -> Tensor:
    _complex_shape(size, angle)
    return aten.complex(aten.mul(size, aten.cos(angle)), aten.mul(size, aten.sin(angle)))


@pointwise("aten::angle(Tensor self) -> Tensor", promotion=Promotion.TO_FLOAT | Promotion.TO_REAL, variants=OUT)
def angle(m: Math, x: Element) -> Element:
    return m.angle(x) if x.dtype.kind == "c" else m.where(x != x, x, m.cast(x < 0, x.dtype) * np.pi)


@pointwise("aten::_conj_physical(Tensor self) -> Tensor", variants=UNARY)
def conjugate(m: Math, x: Element) -> Element:
    return m.conjugate(x) if x.dtype.kind == "c" else x


@composite("aten::conj_physical(Tensor self) -> Tensor", variants=UNARY, effects=Effect.ALIASES)
def conj_physical(x: Tensor) -> Tensor:
    return aten._conj_physical(x) if x.dtype.kind == "c" else x


@kernel("aten::_conj(Tensor(a) self) -> Tensor(a)", shape=tensor_type, traits=Trait.MAY_COPY)
def read_only_conjugate(x: Array) -> Array:
    """A write to it could not reach `x`, as it does in torch, so it takes none."""
    result = np.asarray(np.conjugate(x))
    result.flags.writeable = False
    return result


@composite("aten::conj(Tensor(a) self) -> Tensor(a)", traits=Trait.MAY_COPY)
def conj(x: Tensor) -> Tensor:
    return aten._conj(x) if x.dtype.kind == "c" else x


@composite(
    "aten::resolve_conj(Tensor(a) self) -> Tensor(a)",
    fast=lambda x: x.copy("K") if x.dtype.kind == "c" and not x.flags.writeable else x,
    traits=Trait.MAY_COPY,
)
def resolve_conj(x: Tensor) -> Tensor:
    """Only an array can be read-only."""
    return x


@composite("aten::is_conj(Tensor self) -> bool", aliases=["is_neg"])
def is_conj(x: Tensor) -> bool:
    return False


@pointwise("aten::isreal(Tensor self) -> Tensor", promotion=Promotion.TO_BOOL)
def isreal(m: Math, x: Element) -> Element:
    return m.imag(x) == 0 if x.dtype.kind == "c" else (x == x) | (x != x)
