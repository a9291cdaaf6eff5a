"""Numerical functions that choose among several ATen operators, and methods that reorder their arguments."""

from collections.abc import Sequence

from opscript.ops.core.accumulation import cast
from opscript.ops.core.declare import OUT, composite
from opscript.ops.core.operands import Operand, Scalar, Tensor
from opscript.ops.core.operator import Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import require
from opscript.types import TENSOR, TupleType, Type
from opscript.types.dtypes import DType

_FLAGS = "bool return_inverse=False, bool return_counts=False, int? dim=None"
_RESULTS = "Union(Tensor, (Tensor, Tensor), (Tensor, Tensor, Tensor))"


def _result_type(return_inverse: bool, return_counts: bool) -> Type:
    extra = bool(return_inverse) + bool(return_counts)
    return TupleType((TENSOR,) * (1 + extra)) if extra else TENSOR


def _asked_for(results: Sequence[Tensor], with_inverse: bool, with_counts: bool) -> Tensor | tuple[Tensor, ...]:
    kept = tuple(result for result, wanted in zip(results, (True, with_inverse, with_counts)) if wanted)
    return kept if len(kept) > 1 else kept[0]


@composite(f"torch::unique(Tensor self, bool sorted=True, {_FLAGS}) -> {_RESULTS}", result=_result_type)
def unique(
    x: Tensor, in_order: bool, with_inverse: bool, with_counts: bool, dim: int | None
) -> Tensor | tuple[Tensor, ...]:
    flags = in_order, with_inverse, with_counts
    return _asked_for(aten._unique2(x, *flags) if dim is None else aten.unique_dim(x, dim, *flags), *flags[1:])


@composite(f"torch::unique_consecutive(Tensor self, {_FLAGS}) -> {_RESULTS}", result=_result_type)
def unique_consecutive(
    x: Tensor, with_inverse: bool, with_counts: bool, dim: int | None
) -> Tensor | tuple[Tensor, ...]:
    return _asked_for(aten.unique_consecutive(x, with_inverse, with_counts, dim), with_inverse, with_counts)


_NORM_OPTIONS = "int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None"


@composite(
    f"torch::norm(Tensor self, Scalar? p=None, {_NORM_OPTIONS}) -> Tensor", variants=OUT, traits=Trait.MULTI_PASS
)
def norm(x: Tensor, order: Scalar | None, dims: list[int] | None, keepdim: bool, dtype: DType | None) -> Tensor:
    return aten.linalg_vector_norm(x, 2 if order is None else order, dims, keepdim, dtype=dtype)


@composite(f"torch::norm.str(Tensor self, str p, {_NORM_OPTIONS}) -> Tensor", variants=OUT, traits=Trait.MULTI_PASS)
def named_norm(x: Tensor, order: str, dims: list[int] | None, keepdim: bool, dtype: DType | None) -> Tensor:
    require(order in ("fro", "nuc"), "p must be a number, 'fro' or 'nuc', not {!r}", order)
    if order == "fro":
        return norm(x, 2, dims, keepdim, dtype)
    require(dims is not None or x.ndim == 2, "a nuclear norm needs a matrix, or the two dimensions to take")
    return aten.linalg_matrix_norm(cast(x, dtype), order, dims or [-2, -1], keepdim)


@composite(
    "tensor::where(Tensor self, Tensor condition, Tensor other) -> Tensor",
    "tensor::where.Scalar(Tensor self, Tensor condition, Scalar other) -> Tensor",
    traits=Trait.SAME_BITS,
)
def where(x: Tensor, condition: Tensor, other: Operand) -> Tensor:
    return aten.where(condition, x, other)


@composite("tensor::polygamma(Tensor self, int n) -> Tensor")
def polygamma(x: Tensor, n: int) -> Tensor:
    return aten.polygamma(n, x)
