"""Linear algebra on small matrices, and counting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opscript.jit.passes.specialize.values import is_same, known_type
from opscript.ops.core.operator import Operator
from opscript.types import TensorType, dtypes

_MAX_ORDER = 32

_LINEAR_ALGEBRA = """
def is_clear_of_zero(pivot: Tensor, scale: Tensor):
    return bool((pivot > scale * (1e-5 if pivot.dtype == torch.float32 else 1e-12)).all())  # or LAPACK decides

def eliminate(a: Tensor, b: Tensor):
    rows, m, scale = torch.arange(a.size(-1))[:, None], torch.cat([a, b], -1), a.abs().amax([-2, -1], True)
    determinant = torch.ones_like(scale)
    for k in range(a.size(-1)):
        best = torch.where(rows >= k, m[..., k, None].abs(), -1).argmax(-2, True)
        lead = torch.where(rows == best, m, 0).sum(-2, True)
        pivot = lead[..., k, None]
        assert is_clear_of_zero(pivot.abs(), scale)
        m, lead = torch.where(rows == best, m[..., k, None, :], m), lead / pivot
        m = torch.where(rows == k, lead, m - m[..., k, None] * lead)
        determinant = determinant * torch.where(best == k, pivot, -pivot)
    return m[..., a.size(-1) :].clone(), determinant[..., 0, 0].clone()

def cholesky(a: Tensor):
    places, rest, factor = torch.arange(a.size(-1)), a, torch.zeros_like(a)
    for k in range(a.size(-1)):
        pivot = rest[..., k, k, None, None]
        assert is_clear_of_zero(pivot, a[..., k, k, None, None].abs())
        column = torch.where(places[:, None] >= k, rest[..., k, None] / pivot.sqrt(), 0)
        rest, factor = rest - column * column.mT, torch.where(places == k, column, factor)
    return factor

def f(a: Tensor, b: Tensor):
    return """
_SOLVE = "eliminate(a, b[:, None])[0][:, 0] if b.dim() == 1 else eliminate(a, b)[0]"
_INVERSE = "eliminate(a, torch.eye(a.size(-1), dtype=a.dtype).expand(a.shape))[0]"
# name -> its result, and the options that this stands for
_ON_MATRICES: dict[str, tuple[str, list[bool]]] = {
    "aten::linalg_solve": (_SOLVE, [True]),
    **dict.fromkeys(["aten::linalg_inv", "aten::inverse"], (_INVERSE, [])),
    **dict.fromkeys(["aten::linalg_det", "aten::det"], ("eliminate(a, a[..., :0])[1]", [])),
    **dict.fromkeys(["aten::linalg_cholesky", "aten::cholesky"], ("cholesky(a)", [False])),
}
_BINCOUNT = """
def f(x: Tensor, least: int):
    assert least >= 0
    counts = torch.zeros([max(int(x.max()) + 1, least)], dtype=torch.int64)
    return counts.index_add(0, x.long(), torch.ones_like(x, dtype=torch.int64))
"""
NAMES = {*_ON_MATRICES, "aten::bincount"}


def find(operator: Operator, arguments: Sequence[Any]) -> tuple[str, Sequence[Any]] | None:
    if operator.full_name in _ON_MATRICES:
        result, options = _ON_MATRICES[operator.full_name]
        operands = arguments[: len(arguments) - len(options)]
        if all(map(is_same, arguments[len(operands) :], options)) and _is_small_system(*map(known_type, operands)):
            return _LINEAR_ALGEBRA + result, [operands[0], operands[-1]]
    if operator.full_name == "aten::bincount" and arguments[1] is None:
        if (x := arguments[0]).ndim == 1 and x.dtype in (dtypes.UINT8, dtypes.INT32, dtypes.INT64):
            return _BINCOUNT, [x, arguments[2]]
    return None


def _is_small_system(*operands: Any) -> bool:
    matrix, sides = operands[0], operands[-1]
    if not all(isinstance(each, TensorType) and each.shape and each.dtype == matrix.dtype for each in operands):
        return False
    order, is_real = matrix.shape[-1], matrix.dtype in (dtypes.FLOAT32, dtypes.FLOAT64)
    fits = sides.shape[:-1] == matrix.shape[:-1] or (sides.shape, matrix.shape) == ((order,), (order, order))
    return is_real and fits and matrix.shape[-2:] == (order, order) and order in range(1, _MAX_ORDER + 1)
