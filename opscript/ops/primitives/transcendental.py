"""Taking a float apart into its fraction and its exponent."""

import numpy as np

from opscript.ops.core.declare import primitive
from opscript.ops.core.layouts import LIKE_INPUT
from opscript.ops.core.operands import Tensor
from opscript.ops.core.staged import require, tensor_type
from opscript.types import Array, TensorType, dtypes


def _frexp_shape(x: Tensor) -> tuple[TensorType, TensorType]:
    require(dtypes.is_floating(x.dtype), "frexp needs a floating-point tensor, not {}", x.dtype)
    return tensor_type(x), TensorType(dtypes.INT32, tensor_type(x).shape)


@primitive(
    "aten::frexp.Tensor(Tensor self) -> (Tensor mantissa, Tensor exponent)",
    shape=_frexp_shape,
    layout=LIKE_INPUT,
)
def frexp(x: Array) -> tuple[Array, Array]:
    _frexp_shape(x)
    return np.frexp(x)
