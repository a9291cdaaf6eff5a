"""Products of 8-bit integers, and the levels of quantized tensors."""

from opscript.ops.core.accumulation import cast
from opscript.ops.core.declare import composite
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import require
from opscript.ops.primitives.quantized import is_byte
from opscript.types.dtypes import INT32


@composite("aten::_int_mm(Tensor self, Tensor mat2) -> Tensor")
def int_mm(a: Tensor, b: Tensor) -> Tensor:
    if not (is_byte(a.dtype) and is_byte(b.dtype)):
        return aten.mm(cast(a, INT32), cast(b, INT32))
    require(a.ndim == b.ndim == 2, "_int_mm needs two matrices, not tensors of rank {} and {}", a.ndim, b.ndim)
    return aten._quantized_matmul(a, b, aten.zeros([], dtype=a.dtype), aten.zeros([], dtype=b.dtype))
