"""`x.unsqueeze_(0)` and its relatives. An array keeps its shape, so they work only on a tensor with one name."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

from opscript.ir import Node, Value
from opscript.ir.kinds import FORMS
from opscript.jit.frontend import calls, flow, variables
from opscript.jit.frontend.items import Item
from opscript.ops.core.naming import SHAPE_WRITES
from opscript.ops.core.registry import find_operator
from opscript.types import TensorType

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

# `resize_` is left out: it may change the number of elements.
_VIEWS = {name: view for name, view in SHAPE_WRITES.items() if name == f"{view}_"}


def on_temporary(b: FunctionBuilder, owner: Value, name: str) -> Item | None:
    """The view that stands for the write in `torch.ones(3).unsqueeze_(0)`."""
    is_temporary = not owner.name and owner.node is not None and _makes_its_results(owner.node)
    return b.attribute(owner, _VIEWS[name]) if name in _VIEWS and is_temporary and not _users(b, owner) else None


def rebind(b: FunctionBuilder, statement: ast.expr) -> bool:
    """Compile `x.unsqueeze_(0)` as `x = x.unsqueeze(0)`, if this block made `x` and nothing else can hold it."""
    match statement:
        case ast.Call(ast.Attribute(ast.Name(name), method)) if method in _VIEWS and (variable := b.scope.find(name)):
            owner = flow.settled(b.env.get(variable), b.env)
        case _:
            return False
    if not isinstance(owner, Value) or not isinstance(owner.type, TensorType) or owner.node not in b.block.body:
        return False
    if owner.node is None or not all(map(_makes_its_results, [owner.node, *_users(b, owner)])):
        return False
    held = [each for each in b.env.entries.values() if isinstance(each, Item)]
    if sum(each is owner or (not isinstance(each, Value) and each.holds_values()) for each in held) != 1:
        return False
    variables.store(b, name, calls.call(b, statement, b.attribute(owner, _VIEWS[method]), None))
    return True


def _users(b: FunctionBuilder, value: Value) -> list[Node]:
    return [node for node in b.block.body if value in node.reads()]


def _makes_its_results(node: Node) -> bool:
    """Whether it is an operator that neither keeps an argument nor returns one."""
    if node.kind in FORMS:
        return False
    operator = find_operator(node.kind, node.overload)
    return node.kind.partition("::")[2] in _NEW_VIEWS or not operator.may_alias


_NEW_VIEWS = {*_VIEWS.values(), "view", "reshape", "permute", "expand", "select", "narrow"}  # never the same object
