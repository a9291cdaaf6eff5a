"""`total += x[i]` after `total = 0`.

Native code copies a tensor where paths meet, which it may not do if the tensor is also written in place.
"""

from __future__ import annotations

import ast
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
    """The augmented assignment, made on a copy where that is only one element."""

    def on(option: Value) -> Item:
        if isinstance(option.type, TensorType):
            is_single = b.operator("py::eq", b.operator("aten::dim", option), b.constant(0))
            option = flow.branch(b, is_single, lambda: b.operator("aten::clone", option), lambda: option)
        return operators.binary(b, operator, option, operand, in_place=True)

    updated: Item = narrowing.distribute(b, total, on)
    return updated
