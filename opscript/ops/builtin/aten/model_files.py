"""Internal operators that nobody calls by hand, but that tracing, scripting or decomposing leaves in model files."""

import itertools
from typing import Any

from opscript.ops.core.declare import composite, kernel
from opscript.ops.core.layouts import CONTIGUOUS
from opscript.ops.core.operands import Pair, Scalar, Tensor
from opscript.ops.core.operator import Effect
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import known
from opscript.ops.core.staged import require
from opscript.types.dtypes import DType


@composite(
    "aten::_trilinear(Tensor i1, Tensor i2, Tensor i3, int[] expand1, int[] expand2, int[] expand3, int[] sumdim, "
    "int unroll_dim=1) -> Tensor",
    layout=CONTIGUOUS,
)
def trilinear(*arguments: Any) -> Tensor:
    *factors, summed, _ = arguments
    for index, dims in enumerate(factors[3:]):
        for dim in sorted(dims):
            factors[index] = aten.unsqueeze(factors[index], dim)
    product = aten.mul(aten.mul(factors[0], factors[1]), factors[2])
    return aten.sum(product, summed) if summed else product


@composite("aten::embedding_renorm(Tensor self, Tensor indices, float max_norm, float norm_type) -> Tensor")
def embedding_renorm(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    return aten.embedding_renorm_(aten.clone(weight), indices, max_norm, norm_type)


@composite(
    "aten::rrelu_with_noise_functional(Tensor self, Tensor noise, Scalar lower=0.125, Scalar upper=0.3333333333333333, "
    "bool training=False, Generator? generator=None) -> (Tensor, Tensor noise_out)",
    effects=Effect.ALIASES,
)
def rrelu_with_noise_functional(
    x: Tensor, noise: Tensor, lower: float, upper: float, training: bool, generator: Any
) -> Pair:
    if training:
        noise = aten.where(aten.le(x, 0), aten.uniform_(aten.empty_like(x), lower, upper, generator=generator), 1)
    return aten.mul(x, noise) if training else aten.leaky_relu(x, (lower + upper) / 2), noise


@composite(
    "aten::_grouped_mm(Tensor self, Tensor mat2, Tensor? offs=None, Tensor? bias=None, ScalarType? out_dtype=None)"
    " -> Tensor"
)
def grouped_mm(a: Tensor, b: Tensor, ends: Tensor | None, bias: Tensor | None, dtype: DType | None) -> Tensor:
    """One product for each expert. A matrix holds all their parts side by side, and `ends` says where each stops."""
    require(bias is None and (dtype is None or dtype == a.dtype), "_grouped_mm takes no bias and no other dtype")
    require((ends is None) == (a.ndim == b.ndim == 3), "_grouped_mm needs offsets exactly if an operand is a matrix")
    if ends is None:
        return aten.bmm(a, b)
    bounds = [0, *(aten.Int(aten.select(ends, 0, group)) for group in range(known(ends.shape[0])))]
    spans = list(itertools.pairwise(bounds))
    if a.ndim == b.ndim:
        return aten.stack([aten.mm(aten.slice(a, 1, *span), aten.slice(b, 0, *span)) for span in spans])
    # What lies past the last end belongs to no expert, and torch leaves its result undefined.
    spans[-1] = spans[-1][0], a.shape[0] if a.ndim == 2 else b.shape[1]
    if a.ndim == 2:
        return aten.cat([aten.mm(aten.slice(a, 0, *span), aten.select(b, 0, i)) for i, span in enumerate(spans)])
    return aten.cat([aten.mm(aten.select(a, 0, i), aten.slice(b, 1, *span)) for i, span in enumerate(spans)], 1)


@composite("aten::_dim_arange(Tensor like, int dim) -> Tensor")
def dim_arange(like: Tensor, dim: int) -> Tensor:
    return aten.arange(aten.size(like, dim))


@composite("aten::get_device(Tensor self) -> int")
def get_device(x: Tensor) -> int:
    return -1


@composite("aten::_assert_async(Tensor self) -> ()", "aten::_assert_async.msg(Tensor self, str assert_msg) -> ()")
def assert_async(condition: Tensor, message: str = "an assertion of the model failed") -> None:
    require(aten.Bool(condition), "{}", message)


@composite("aten::_linalg_check_errors(Tensor info, str api_name, *, bool is_matrix) -> ()")
def linalg_check_errors(info: Tensor, name: str, is_matrix: bool) -> None:
    require(aten.Bool(aten.all(aten.eq(info, 0))), "{}: the input is singular or not positive-definite", name)


@kernel("aten::_print(str s) -> ()", shape=None, effects=Effect.EXTERNAL)
def print_text(text: str) -> None:
    print(text)


@composite("aten::_add_relu.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor", variants=("inplace",))
def add_relu(x: Tensor, y: Tensor, alpha: Scalar) -> Tensor:
    return aten.relu(aten.add(x, y, alpha=alpha))
