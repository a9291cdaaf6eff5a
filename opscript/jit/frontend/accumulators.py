"""`total += x[i]` after `total = 0`.

Native code copies a tensor where paths meet, which it may not do if the tensor is also written in place.
"""

from __future__ import annotations

import ast
from functools import partial
from typing import TYPE_CHECKING

from opscript.ir import Value
from opscript.jit.frontend import flow, narrowing, operators
from opscript.jit.frontend.items import Item
from opscript.types import TensorType

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder


def is_private(b: FunctionBuilder, name: str, total: Value) -> bool:
    """Whether a variable starts as a number, and no other name can get its tensor before the last update."""
    if not narrowing.is_accumulator(b, total) or name not in b.definition.scope.variables:
        return False
    harmless: set[ast.AST] = set()
    uses: list[ast.Name] = []
    checked = 0  # the uses up to the end of the last statement that updates it
    for statement in b.definition.body:
        is_updated = False
        for node in ast.walk(statement):
            match node:
                case ast.Name(id) if id == name:
                    uses.append(node)
                case ast.AugAssign(ast.Name(id) as target) if id == name:
                    harmless.add(target)
                    is_updated = True
                case ast.Assign([target], ast.Constant()) | ast.AnnAssign(target, _, ast.Constant()):
                    harmless.add(target)
                case ast.BinOp() | ast.Compare():
                    harmless.update(ast.iter_child_nodes(node))
        checked = len(uses) if is_updated else checked
    return name not in b.definition.signature.parameters and harmless.issuperset(uses[:checked])


def update(b: FunctionBuilder, operator: str, total: Value, operand: Item) -> Item:
    """The augmented assignment. A tensor of rank 0 is replaced where the new one has its rank and dtype."""

    def is_single(tensor: Value) -> Value:
        return b.operator("py::eq", b.operator("aten::dim", tensor), b.constant(0))

    def on(option: Value) -> Item:
        in_place = partial(operators.binary, b, operator, option, operand, in_place=True)

        def replaced() -> Item:
            new = b.value(operators.binary(b, operator, option, operand))
            has_dtype = partial(b.operator, "py::eq", b.attribute(new, "dtype"), b.attribute(option, "dtype"))
            return flow.branch(b, flow.short_circuit(b, [partial(is_single, new), has_dtype]), lambda: new, in_place)

        return (
            flow.branch(b, is_single(option), replaced, in_place) if isinstance(option.type, TensorType) else in_place()
        )

    return narrowing.distribute(b, total, on)
