"""A call to a kernel that is written in C, as a step of the plan."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from opscript import types
from opscript.codegen.native.expressions import Expr, Unsupported, cast, variable
from opscript.codegen.native.lower import views
from opscript.codegen.native.lower.recorder import NUMBER_DTYPES
from opscript.codegen.native.lower.views import View
from opscript.codegen.native.plan import ArrayResult, Foreign, dense_strides
from opscript.ir import Node
from opscript.ops.core.operator import Operator
from opscript.types import sizes

if TYPE_CHECKING:
    from opscript.codegen.native.lower.lowering import Lowering


def lower_call(r: Lowering, node: Node, operator: Operator) -> Any:
    schema = operator.schema
    arguments: list[ArrayResult | Expr | None] = []
    if any(item.alias_info for item in schema.returns):
        raise Unsupported("it may return one of its arguments")
    for formal, value in zip(schema.arguments, node.inputs):
        given, type_ = r.values[value], types.without(formal.type, types.NONE)
        if isinstance(given, View):
            is_plain = views.is_contiguous(given)
            if formal.is_write and not is_plain:
                raise Unsupported("it writes to a tensor that is not contiguous")
            arguments.append(_array(given if is_plain else r.copy(given)))
        elif given is None or type_ in NUMBER_DTYPES:
            arguments.append(None if given is None else cast(r.scalar(value), NUMBER_DTYPES[type_]))
        else:
            raise Unsupported(f"native code does not pass a {type_} to C")
    results: list[Any] = []
    for value in node.outputs:
        if value.type in NUMBER_DTYPES:
            r.bound.add(symbol := sizes.as_symbol(r.formulas.get(value)) or r.symbol())
            results.append(variable(symbol, NUMBER_DTYPES[value.type]))
        else:
            results.append(r.allocate(*r.result_of(value.type)))
    assert operator.address is not None
    slots = [each if isinstance(each, Expr) else _array(each) for each in results]
    r.add(Foreign(node, operator.address, arguments, slots, operator.is_pure))
    for formal, value in zip(schema.arguments, node.inputs):
        if formal.is_write and r.values[value] is not None:
            r.check_writable(r.values[value])
            r.note_write(r.values[value].storage)
    return results[0] if len(results) == 1 else results


def _array(x: View) -> ArrayResult:
    return ArrayResult(x.storage, x.shape, dense_strides(x.shape), x.address([0] * len(x.shape)))
