"""Matrix products."""

from opscript.ops.builtin.onnx.forms import onnx_op
from opscript.ops.core.accumulation import cast
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import require

GEMM = "float alpha=1.0, float beta=1.0, bool transA=False, bool transB=False"


@onnx_op("MatMul(Tensor A, Tensor B) -> Tensor")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return aten.matmul(a, b)


@onnx_op(f"Gemm(Tensor A, Tensor B, Tensor? C=None, *, {GEMM}) -> Tensor")
def gemm(
    a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float, transpose_a: bool, transpose_b: bool
) -> Tensor:
    require(b.ndim == 2, "Gemm needs a matrix as B, not a tensor of shape {}", b.shape)
    left = aten.transpose(a, -1, -2) if transpose_a and a.ndim > 1 else a
    return cast(scaled_sum(aten.matmul(left, aten.t(b) if transpose_b else b), c, alpha, beta), a.dtype)


def scaled_sum(product: Tensor, c: Tensor | None, alpha: float, beta: float) -> Tensor:
    result = _scaled(product, alpha)
    return result if c is None or beta == 0 else aten.add(result, aten.expand(_scaled(c, beta), product.shape))


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else aten.mul(x, int(factor) if factor % 1 == 0 and abs(factor) < 2**31 else factor)


@onnx_op("Einsum(Tensor[] inputs, *, str equation) -> Tensor")
def einsum(inputs: list[Tensor], equation: str) -> Tensor:
    return cast(aten.einsum(equation, inputs), inputs[0].dtype)


@onnx_op("Det(Tensor X) -> Tensor")
def determinant(x: Tensor) -> Tensor:
    return aten.linalg_det(x)
