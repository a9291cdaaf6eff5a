"""Complex numbers and their parts. Conjugating copies: there is no lazy conjugate bit as in torch."""

from typing import Any

import numpy as np

from opscript.ops.declare import OUT, UNARY, composite, kernel, pointwise
from opscript.ops.math import Math
from opscript.ops.pointwise import Promotion
from opscript.ops.registry import aten
from opscript.ops.shapes import broadcast_shapes
from opscript.ops.staged import meta, require
from opscript.types import Array, TensorType, dtypes


def _as_real_shape(x: Any) -> TensorType:
    require(x.dtype.kind == "c", "this needs a complex tensor, not {}", x.dtype)
    return meta(dtypes.to_real(x.dtype), [*x.shape, 2])


@kernel("aten::view_as_real(Tensor(a) self) -> Tensor(a)", shape=_as_real_shape)
def view_as_real(x: Array) -> Array:
    return x[..., None].view(_as_real_shape(x).dtype)


def _require_part(dtype: dtypes.DType) -> None:
    require(dtype in (dtypes.FLOAT32, dtypes.FLOAT64), "the parts must be float32 or float64, not {}", dtype)


def _as_complex_shape(x: Any) -> TensorType:
    _require_part(x.dtype)
    require(x.ndim > 0 and x.shape[-1] == 2, "view_as_complex needs a last dimension of size 2")
    return meta(dtypes.to_complex(x.dtype), x.shape[:-1])


@kernel("aten::view_as_complex(Tensor(a) self) -> Tensor(a)", shape=_as_complex_shape)
def view_as_complex(x: Array) -> Array:
    dtype = _as_complex_shape(x).dtype
    require(x.strides[-1] == x.itemsize or not x.size, "view_as_complex needs a last dimension of stride 1")
    return x.view(dtype)[..., 0]


@composite("aten::real(Tensor(a) self) -> Tensor(a)", fast=lambda x: x.real)
def real(x: Any) -> Any:
    return aten.select(aten.view_as_real(x), -1, 0) if x.dtype.kind == "c" else x


@composite("aten::imag(Tensor(a) self) -> Tensor(a)")
def imag(x: Any) -> Any:
    return aten.select(aten.view_as_real(x), -1, 1)


def _complex_shape(real: Any, imag: Any) -> TensorType:
    _require_part(real.dtype)
    require(real.dtype == imag.dtype, "the parts must have one dtype, not {} and {}", real.dtype, imag.dtype)
    return meta(dtypes.to_complex(real.dtype), broadcast_shapes(real.shape, imag.shape))


@kernel("aten::complex(Tensor real, Tensor imag) -> Tensor", shape=_complex_shape, variants=OUT)
def complex_(real: Array, imag: Array) -> Array:
    result = np.empty(np.broadcast(real, imag).shape, _complex_shape(real, imag).dtype)
    result.real, result.imag = real, imag
    return result


@composite("aten::polar(Tensor abs, Tensor angle) -> Tensor", variants=OUT)
def polar(size: Any, angle: Any) -> Any:
    _complex_shape(size, angle)
    return aten.complex(aten.mul(size, aten.cos(angle)), aten.mul(size, aten.sin(angle)))


@pointwise("aten::angle(Tensor self) -> Tensor", promotion=Promotion.TO_FLOAT | Promotion.TO_REAL, variants=OUT)
def angle(m: Math, x: Any) -> Any:
    return m.angle(x) if x.dtype.kind == "c" else m.where(x != x, x, m.cast(x < 0, x.dtype) * np.pi)


@pointwise("aten::conj_physical(Tensor self) -> Tensor", variants=UNARY)
def conj_physical(m: Math, x: Any) -> Any:
    return m.conjugate(x) if x.dtype.kind == "c" else x


@composite("aten::conj(Tensor(a) self) -> Tensor(a)", aliases=["_conj"])
def conj(x: Any) -> Any:
    return aten.conj_physical(x) if x.dtype.kind == "c" else x


@composite("aten::resolve_conj(Tensor(a) self) -> Tensor(a)", aliases=["resolve_neg"])
def resolve_conj(x: Any) -> Any:
    return x


@composite("aten::is_conj(Tensor self) -> bool", aliases=["is_neg"])
def is_conj(x: Any) -> bool:
    return False


@pointwise("aten::isreal(Tensor self) -> Tensor", promotion=Promotion.TO_BOOL)
def isreal(m: Math, x: Any) -> Any:
    return m.imag(x) == 0 if x.dtype.kind == "c" else (x == x) | (x != x)
