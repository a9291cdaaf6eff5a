"""Working out, while compiling, the names and indices that choose among things that are not values."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opscript.ir import Kind, Value
from opscript.jit.frontend.items import Item
from opscript.ops.core.registry import find_operator
from opscript.types.containers import reachable

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

UNKNOWN = object()
_IMMUTABLE = (int, float, str, slice, type(None))


def evaluated(item: Item) -> object:
    """What `f"layer{1 + 1}"` and the like come to, or `UNKNOWN`."""
    if not isinstance(item, Value) or (node := item.node) is None or node.blocks or len(node.outputs) != 1:
        return UNKNOWN
    if item.is_constant:
        return item.constant if isinstance(item.constant, (*_IMMUTABLE, tuple)) else UNKNOWN
    inputs = list(map(evaluated, node.inputs))
    if any(each is UNKNOWN for each in inputs):
        return UNKNOWN
    if node.kind == Kind.TUPLE_CONSTRUCT:
        return tuple(inputs)
    if node.kind == Kind.DICT_CONSTRUCT and not inputs and not item.name:  # the keywords of `str.format`
        return {}
    if not node.is_operator or not (operator := find_operator(node.kind, node.overload)).is_pure:
        return UNKNOWN
    try:
        result = operator.kernel(*inputs)
    except (ArithmeticError, LookupError, ValueError):  # it is left to run time
        return UNKNOWN
    return result if isinstance(result, _IMMUTABLE) else UNKNOWN


def unroll_loops_behind(b: FunctionBuilder, item: Item) -> None:
    """Have the next pass unroll each loop over constants that a value depends on, which may make it a constant."""
    for value in reachable([item], lambda each: each.node.inputs if getattr(each, "node", None) else ()):
        if key := b.unrollable.get(value):
            b.session.note(key, True, b.span)
