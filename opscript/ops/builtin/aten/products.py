"""Products of matrices and vectors. All end in `matmul`."""

import functools
import math
from collections.abc import Callable
from typing import Any

from opscript.ops.core.accumulation import cast, widened
from opscript.ops.core.checks import require_rank, require_same_dtype
from opscript.ops.core.declare import OUT, UNARY, composite
from opscript.ops.core.layouts import CONTIGUOUS, LIKE_INPUT
from opscript.ops.core.operands import Scalar, Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.rules import number_class, require_broadcasts
from opscript.ops.core.shapes import wrap_dim
from opscript.ops.core.staged import proved, require
from opscript.ops.primitives.products import matmul
from opscript.types import Array, dtypes


def _declare_fixed_ranks(schema: str, left: int, right: int) -> None:
    name = schema.partition("(")[0]

    def check(a: Tensor, b: Tensor) -> None:
        require_rank(name, a, left)
        require_rank(name, b, right)
        if left == 3:
            require(a.shape[0] == b.shape[0], "{} needs one batch size, not {} and {}", name, a.shape[0], b.shape[0])

    def fast(a: Array, b: Array) -> Array:
        check(a, b)
        return matmul(a, b)

    @composite(f"aten::{schema} -> Tensor", variants=OUT, fast=fast)
    def product(a: Tensor, b: Tensor) -> Tensor:
        check(a, b)
        return aten.matmul(a, b)


_declare_fixed_ranks("mm(Tensor self, Tensor mat2)", 2, 2)
_declare_fixed_ranks("bmm(Tensor self, Tensor mat2)", 3, 3)
_declare_fixed_ranks("mv(Tensor self, Tensor vec)", 2, 1)
_declare_fixed_ranks("dot(Tensor self, Tensor tensor)", 1, 1)


@composite("aten::linalg_matmul(Tensor self, Tensor other) -> Tensor", variants=OUT)
def linalg_matmul(a: Tensor, b: Tensor) -> Tensor:
    return aten.matmul(a, b)


def conjugated(x: Tensor) -> Tensor:
    return aten.conj_physical(x) if x.dtype.kind == "c" else x


@composite("aten::vdot(Tensor self, Tensor other) -> Tensor", variants=OUT)
def vdot(a: Tensor, b: Tensor) -> Tensor:
    return aten.dot(conjugated(a), b)


@composite("aten::linalg_vecdot(Tensor x, Tensor y, *, int dim=-1) -> Tensor", variants=OUT)
def vecdot(x: Tensor, y: Tensor, dim: int) -> Tensor:
    require_same_dtype("vecdot", x, y)
    require(dtypes.is_inexact(x.dtype), "vecdot needs floating or complex tensors, not {}", x.dtype)
    return aten.sum(aten.mul(conjugated(x), y), [dim])


@composite("aten::inner(Tensor self, Tensor other) -> Tensor", variants=OUT)
def inner(a: Tensor, b: Tensor) -> Tensor:
    if a.ndim == 0 or b.ndim == 0:
        return aten.mul(a, b)
    require(a.shape[-1] == b.shape[-1], "inner needs the same last size, not shapes {} and {}", a.shape, b.shape)
    return aten.tensordot(a, b, [-1], [-1])


@composite("aten::outer(Tensor self, Tensor vec2) -> Tensor", variants=OUT, aliases=["ger"], traits=Trait.SAME_BITS)
def outer(a: Tensor, b: Tensor) -> Tensor:
    require_rank("outer", a, 1)
    require_rank("outer", b, 1)
    return aten.mul(aten.unsqueeze(a, 1), b)


def _scaled(x: Tensor, factor: Any) -> Tensor:
    if proved(factor == 1):
        return x
    if x.dtype == dtypes.BOOL:
        return aten.mul(x, factor != 0)
    return aten.mul(
        x, factor if dtypes.is_inexact(x.dtype) or number_class(factor) is not float else int(float(factor))
    )


def _accumulate(name: str, addend: Tensor, product: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
    """beta * addend + alpha * product. The addend may not enlarge the product, and its NaNs vanish with beta=0."""
    require_same_dtype(name, addend, product)
    require_broadcasts(addend.shape, product.shape)
    product = _scaled(product, alpha)
    return product if beta == 0 else aten.add(product, _scaled(addend, beta))


def _summed_products(a: Tensor, b: Tensor) -> Tensor:
    require_rank("addbmm", a, 3)
    require_rank("addbmm", b, 3)
    require((a.shape[0] == b.shape[0]) & (a.shape[2] == b.shape[1]), "shapes {} and {} do not fit", a.shape, b.shape)
    return aten.tensordot(a, b, [0, 2], [0, 1])


def _declare_accumulating(name: str, operands: str, multiply: Callable[[Tensor, Tensor], Tensor]) -> None:
    schema = f"aten::{name}(Tensor self, {operands}, *, Scalar beta=1, Scalar alpha=1) -> Tensor"

    @composite(schema, variants=UNARY, layout=LIKE_INPUT if name == "addr" else CONTIGUOUS)
    def accumulating(addend: Tensor, a: Tensor, b: Tensor, beta: Scalar, alpha: Scalar) -> Tensor:
        if name == "addr":
            dtype = functools.reduce(dtypes.promote, (addend.dtype, a.dtype, b.dtype))
            addend, a, b = (cast(each, dtype) for each in (addend, a, b))
        require_same_dtype(name, addend, a, b)
        return cast(_accumulate(name, widened(addend), multiply(widened(a), widened(b)), beta, alpha), a.dtype)


_declare_accumulating("addmm", "Tensor mat1, Tensor mat2", lambda a, b: aten.mm(a, b))
_declare_accumulating("addmv", "Tensor mat, Tensor vec", lambda a, b: aten.mv(a, b))
_declare_accumulating("baddbmm", "Tensor batch1, Tensor batch2", lambda a, b: aten.bmm(a, b))
_declare_accumulating("addbmm", "Tensor batch1, Tensor batch2", _summed_products)
_declare_accumulating("addr", "Tensor vec1, Tensor vec2", outer)


@composite(
    "aten::_addmm_activation(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1,"
    " bool use_gelu=False) -> Tensor"
)
def addmm_activation(addend: Tensor, a: Tensor, b: Tensor, beta: Scalar, alpha: Scalar, use_gelu: bool) -> Tensor:
    return (aten.gelu if use_gelu else aten.relu)(aten.addmm(addend, a, b, beta=beta, alpha=alpha))


def linear_on_arrays(x: Array, weight: Array, bias: Array | None) -> Tensor:
    if weight.ndim != 2 or (bias is not None and (bias.shape != weight.shape[:1] or bias.dtype != x.dtype)):
        return linear(x, weight, bias)
    out = matmul(x, weight.T)
    if bias is not None:
        out += bias
    return out


@composite("aten::linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor", fast=linear_on_arrays)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    require_rank("linear's weight", weight, 1, 2)
    product = aten.matmul(x, aten.permute(weight, [1, 0]) if weight.ndim == 2 else weight)
    return product if bias is None else _accumulate("linear", bias, product, 1, 1)


@composite("aten::bilinear(Tensor input1, Tensor input2, Tensor weight, Tensor? bias=None) -> Tensor")
def bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    require_rank("bilinear's weight", weight, 3)
    require(left.ndim > 0 and right.ndim > 0, "bilinear needs tensors of rank 1 or more")
    fits = (left.ndim == right.ndim) & (left.shape[-1] == weight.shape[1]) & (right.shape[-1] == weight.shape[2])
    for one, other in zip(left.shape[:-1], right.shape):
        fits = fits & (one == other)
    require(fits, "bilinear: shapes {} and {} do not fit a weight of shape {}", left.shape, right.shape, weight.shape)
    product = aten.einsum("...i,oij,...j->...o", [widened(left), widened(weight), widened(right)])
    return cast(product if bias is None else _accumulate("bilinear", widened(bias), product, 1, 1), left.dtype)


@composite("aten::kron(Tensor self, Tensor other) -> Tensor", variants=OUT)
def kron(a: Tensor, b: Tensor) -> Tensor:
    rank = max(a.ndim, b.ndim)
    left, right = ([1] * (rank - each.ndim) + list(each.shape) for each in (a, b))
    a = aten.reshape(a, [part for size in left for part in (size, 1)])
    b = aten.reshape(b, [part for size in right for part in (1, size)])
    return aten.reshape(aten.mul(a, b), [one * other for one, other in zip(left, right)])


@composite(
    "aten::linalg_cross(Tensor self, Tensor other, *, int dim=-1) -> Tensor",
    variants=OUT,
    traits=Trait.SAME_BITS,
    layout=CONTIGUOUS,
)
def linalg_cross(a: Tensor, b: Tensor, dim: int) -> Tensor:
    require_same_dtype("cross", a, b)
    require(a.ndim == b.ndim > 0, "cross needs tensors of one rank, not {} and {}", a.ndim, b.ndim)
    dim = wrap_dim(dim, a.ndim)
    require((a.shape[dim] == 3) & (b.shape[dim] == 3), "cross needs size 3, not {} and {}", a.shape[dim], b.shape[dim])
    left, right = ([aten.select(each, dim, axis) for axis in range(3)] for each in (widened(a), widened(b)))
    parts = [aten.sub(aten.mul(left[i], right[j]), aten.mul(left[j], right[i])) for i, j in ((1, 2), (2, 0), (0, 1))]
    return cast(aten.stack(parts, dim), a.dtype)


@composite("aten::cross(Tensor self, Tensor other, int? dim=None) -> Tensor", variants=OUT, traits=Trait.SAME_BITS)
def cross(a: Tensor, b: Tensor, dim: int | None) -> Tensor:
    if dim is None:
        dim = next((dim for dim, size in enumerate(a.shape) if size == 3), None)
        require(dim is not None, "cross needs a dimension of size 3, and shape {} has none", a.shape)
    return aten.linalg_cross(a, b, dim=dim)


def _chain(matrices: list[Tensor]) -> Tensor:
    """Multiply in the order that costs least; sizes that are not known yet count as 64."""
    edges = [matrices[0].shape[0], *(matrix.shape[1] for matrix in matrices)]
    sizes = [size if isinstance(size, int) else 64 for size in edges]
    count = len(matrices)
    best = {(start, start + 1): (0, 0) for start in range(count)}  # (start, end) -> (cost, where to split)
    for length in range(2, count + 1):
        for start, end in enumerate(range(length, count + 1)):
            best[start, end] = min(
                (best[start, at][0] + best[at, end][0] + math.prod(sizes[i] for i in (start, at, end)), -at)
                for at in range(start + 1, end)
            )

    def multiply(start: int, end: int) -> Tensor:
        at = -best[start, end][1]
        return aten.mm(multiply(start, at), multiply(at, end)) if at else matrices[start]

    return multiply(0, count)


@composite("aten::linalg_multi_dot(Tensor[] tensors) -> Tensor", variants=OUT)
def multi_dot(tensors: list[Tensor]) -> Tensor:
    require(len(tensors) >= 2, "multi_dot needs at least 2 tensors, not {}", len(tensors))
    first, *middle, last = tensors
    matrices = [aten.unsqueeze(first, 0) if first.ndim == 1 else first, *middle]
    matrices.append(aten.unsqueeze(last, 1) if last.ndim == 1 else last)
    for matrix in matrices:
        require_rank("multi_dot", matrix, 2)
    return aten.reshape(_chain(matrices), [*first.shape[:-1], *last.shape[1:]])


@composite("aten::chain_matmul(Tensor[] matrices) -> Tensor", variants=OUT)
def chain_matmul(matrices: list[Tensor]) -> Tensor:
    require(len(matrices) > 0, "chain_matmul needs at least one matrix")
    for matrix in matrices:
        require_rank("chain_matmul", matrix, 2)
    return _chain(matrices) if len(matrices) > 1 else aten.clone(matrices[0])
