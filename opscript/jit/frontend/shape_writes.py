"""`x.unsqueeze_(0)` and its relatives. An array keeps its shape, so they work only on a tensor with one name."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING

from opscript.ir import Kind, Node, Value
from opscript.ir.kinds import FORMS
from opscript.jit.frontend import variables
from opscript.jit.frontend.items import Arguments, Intrinsic, Item, Static
from opscript.ops.core.naming import SHAPE_WRITES
from opscript.ops.core.registry import find_operator

if TYPE_CHECKING:
    from opscript.jit.frontend.builder import FunctionBuilder

# `resize_` is left out: it may change the number of elements.
_VIEWS = {name: view for name, view in SHAPE_WRITES.items() if name == f"{view}_"}


def as_view(b: FunctionBuilder, owner: Value, name: str) -> Item | None:
    """The method that stands for a write to a shape, where nothing can tell it from a view."""
    if name not in _VIEWS or owner.node is None or owner.node not in b.block.body:
        return None
    if not _makes_its_results(owner.node) or not all(map(_makes_its_results, _users(b, owner))):
        return None
    view = b.attribute(owner, _VIEWS[name])
    match b.at:
        case ast.Attribute(ast.Name(variable)) if b.called is b.at and _is_only_name(b, variable, owner):

            def rebind(b: FunctionBuilder, arguments: Arguments) -> Item:
                variables.store(b, variable, result := b.call(view, arguments))
                return result

            return Intrinsic(rebind)
    return None if owner.name else view


def assign_shape(b: FunctionBuilder, owner: Value, shape: Item) -> None:
    """`a.shape = shape` gives the variable a view, where nothing can tell that from a write to the ndarray."""
    maker = owner.node.inputs[0].node if owner.node is not None and owner.node.kind == Kind.LIST_UNPACK else owner.node
    is_new = maker is not None and maker in b.block.body and all(map(_makes_its_results, [maker, *_users(b, owner)]))
    match b.at:
        case ast.Attribute(ast.Name(variable)) if is_new and _holders(b, owner) == [owner]:
            variables.store(b, variable, b.operator("numpy::ndarray_set_shape", owner, shape))
        case _:
            raise b.unsupported("a script can set the shape only of a new array with one name", "use reshape")


def _holders(b: FunctionBuilder, value: Value) -> list[Item]:
    held = [each for each in b.env.entries.values() if isinstance(each, Item)]
    return [each for each in held if each is value or (isinstance(each, Static) and each.holds_values())]


def _is_only_name(b: FunctionBuilder, name: str, value: Value) -> bool:
    """Whether one variable holds the value, and the current statement reads that just once."""
    names = [node for node in ast.walk(b.statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    return _holders(b, value) == [value] and sum(node.id == name for node in names) == 1


def _users(b: FunctionBuilder, value: Value) -> list[Node]:
    return [node for node in b.block.body if value in node.reads()]


def _makes_its_results(node: Node) -> bool:
    """Whether it is an operator that neither keeps an argument nor returns one."""
    if node.kind in FORMS:
        return False
    operator = find_operator(node.kind, node.overload)
    return node.kind.partition("::")[2] in _NEW_VIEWS or not operator.may_alias


_NEW_VIEWS = {*_VIEWS.values(), "view", "reshape", "permute", "expand", "select", "narrow"}  # never the same object
_NEW_VIEWS |= {"operator_getitem", "operator_unpack", "ndarray_get_T", "ndarray_set_shape"}
