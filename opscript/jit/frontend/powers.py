"""The type of `a ** b`, which depends on signs: `2 ** -1` is a float, and `(-8) ** 0.5` is complex."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opscript.ir import Kind, Value
from opscript.types import BOOL, FLOAT, INT, is_assignable

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

_MAX_DEPTH = 6
_NEVER_NEGATIVE = {
    *("py::abs", "py::len", "math::sqrt", "math::exp", "math::fabs", "math::hypot"),
    *("aten::size", "aten::dim", "aten::numel", "aten::len", "tensor::size", "tensor::get_shape", "tensor::get_ndim"),
}
_NEGATIVE_ONLY_WITH_AN_INPUT = {
    *("py::add", "py::mul", "py::truediv", "py::floordiv", "py::mod", "py::int", "py::float", "py::min", "py::max"),
    *("py::range", Kind.REFINE, Kind.LIST_UNPACK),
}


def overload_for(b: FunctionBuilder, base: Value, exponent: Value) -> str | None:
    """The overload of `py::pow` whose result holds for every value, where matching on types would pick another."""
    if not is_assignable(base.type, FLOAT) or not is_assignable(exponent.type, FLOAT):
        return None
    if not is_assignable(exponent.type, INT):
        is_whole = exponent.is_constant and exponent.constant % 1 == 0
        return None if is_whole or _is_never_negative(b, base) else "Scalar"
    if not is_assignable(base.type, INT) or _is_never_negative(b, exponent):
        return None
    return "float" if exponent.is_constant else "Scalar"


def _is_never_negative(b: FunctionBuilder, value: Value, depth: int = _MAX_DEPTH) -> bool:
    """Whether a number, or each number in a sequence, is sure to be at least 0."""
    node = value.node
    if value.is_constant:
        return isinstance(value.constant, int | float) and value.constant >= 0
    if value.type is BOOL or depth == 0:
        return value.type is BOOL
    if node is None:
        parts = [b.iterables[value]] if value in b.iterables else []
    elif (
        node.kind in _NEVER_NEGATIVE
        or node.kind == "py::mul"
        and node.inputs[0] is node.inputs[1]
        or node.kind == "py::pow"
        and node.inputs[1].is_constant
        and node.inputs[1].constant % 2 == 0
    ):
        return True
    elif node.kind in ("py::pow", "py::getitem"):
        parts = node.inputs[:1]
    else:
        parts = node.inputs if node.kind in _NEGATIVE_ONLY_WITH_AN_INPUT else []
    return bool(parts) and all(_is_never_negative(b, part, depth - 1) for part in parts)
