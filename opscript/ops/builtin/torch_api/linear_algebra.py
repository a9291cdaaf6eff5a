"""Products, factorisations and transforms whose Python functions differ from their operators."""

import string
from types import EllipsisType
from typing import Any

from opscript.ops.builtin.aten.fourier import CENTRED_STFT, centred_stft
from opscript.ops.core.declare import OUT, composite
from opscript.ops.core.operands import Tensor
from opscript.ops.core.operator import Effect, Trait
from opscript.ops.core.registry import aten
from opscript.ops.core.staged import StagedNumber, is_tensor, require
from opscript.types import TENSOR, TupleType, Type


def _subscripts(labels: list[int | EllipsisType]) -> str:
    for label in labels:
        require(
            label is ... or 0 <= label < 52, "an einsum label must be from 0 to 51, not {}", label, error=ValueError
        )
    letters = string.ascii_uppercase + string.ascii_lowercase
    return "".join("..." if label is ... else letters[label] for label in labels)


@composite(
    "torch::einsum.list(str equation, Tensor[] operands) -> Tensor",
    "torch::einsum(str equation, Tensor operand, ...) -> Tensor",
    "torch::einsum.sublist(Tensor operand, ...) -> Tensor",
    effects=Effect.ALIASES,
)
def einsum(*given: Any) -> Tensor:
    if is_tensor(given[0]):  # each operand is followed by its labels, and the output's may come last
        output = f"->{_subscripts(given[-1])}" if len(given) % 2 else ""
        return aten.einsum(",".join(map(_subscripts, given[1::2])) + output, list(given[:-1:2]))
    return aten.einsum(given[0], list(given[1:] if is_tensor(given[1]) else given[1]))


@composite("torch::chain_matmul(Tensor matrix, ...) -> Tensor")
def chain_matmul(*matrices: Any) -> Tensor:
    return aten.chain_matmul(list(matrices))


@composite(
    "torch::tensordot(Tensor a, Tensor b, int dims=2) -> Tensor",
    "torch::tensordot.lists(Tensor a, Tensor b, int[][] dims) -> Tensor",
    "torch::tensordot.tuples(Tensor a, Tensor b, ((int, ...), (int, ...)) dims) -> Tensor",
    "torch::tensordot.Tensor(Tensor a, Tensor b, Tensor dims) -> Tensor",
    variants=OUT,
)
def tensordot(a: Tensor, b: Tensor, dims: Any) -> Tensor:
    if is_tensor(dims):
        dims = aten.item(dims) if dims.size == 1 else aten.tolist(dims)
    if isinstance(dims, int | StagedNumber):
        dims = int(dims)
        require(0 <= dims <= min(a.ndim, b.ndim), "cannot contract {} dimensions of {} and {}", dims, a.shape, b.shape)
        dims = range(-dims, 0), range(dims)
    return aten.tensordot(a, b, *map(list, dims))


_COMPUTE_MODES = ("use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist")


@composite(
    f'torch::cdist(Tensor x1, Tensor x2, float p=2.0, str compute_mode="{_COMPUTE_MODES[0]}") -> Tensor',
    traits=Trait.MULTI_PASS,
)
def cdist(a: Tensor, b: Tensor, p: float, mode: str) -> Tensor:
    require(mode in _COMPUTE_MODES, "compute_mode must be one of {}, not {!r}", _COMPUTE_MODES, mode, error=ValueError)
    return aten.cdist(a, b, p, _COMPUTE_MODES.index(mode))


def _lu_result(get_infos: bool) -> Type:
    return TupleType((TENSOR,) * 3, ("LU", "pivots", "info")) if get_infos else TupleType((TENSOR, TENSOR))


@composite(
    "torch::lu(Tensor A, bool pivot=True, bool get_infos=False)"
    " -> Union((Tensor, Tensor), (Tensor LU, Tensor pivots, Tensor info))",
    result=_lu_result,
)
def lu(a: Tensor, pivot: bool, get_infos: bool) -> tuple[Tensor, ...]:
    results = aten._lu_with_info(a, pivot)
    return results if get_infos else results[:2]


@composite(f"torch::stft({CENTRED_STFT}) -> Tensor")
def stft(*arguments: Any) -> Tensor:
    return centred_stft(*arguments)
