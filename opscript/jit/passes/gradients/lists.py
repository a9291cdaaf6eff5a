"""Lists that change at run time. The gradients of a list's items are the rows of one buffer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opscript.ir import Block, Builder, Kind, Node, Value
from opscript.ops.core.operands import Tensor
from opscript.ops.core.registry import aten
from opscript.ops.core.shapes import wrap_dim
from opscript.ops.core.staged import Undecided
from opscript.types import INT, GenericType, TensorType

if TYPE_CHECKING:
    from opscript.jit.passes.gradients.reversing import Reverser


def is_list(value: Value) -> bool:
    return isinstance(value.type, GenericType) and value.type.name == "List"


def length(block: Block, items: Value) -> Value:
    return block.add("py::len", [items], [INT], overload="list").output


def allocate(r: Reverser, items: Value) -> Value:
    if items.node is None or items.node.kind != Kind.LIST_CONSTRUCT:
        raise Undecided("a list of tensors whose making cannot be followed")
    stores = (node for node in r.graph.nodes() if node.full_name in _STORES and node.inputs[0] is items)
    type_, *others = {value.type for value in (*items.node.inputs, *(node.inputs[-1] for node in stores))}
    if others or not isinstance(type_, TensorType) or (shape := r.stager.invariant_shape(type_)) is None:
        raise Undecided("the shapes of the tensors in a list")
    buffer: Value = r.stager.run(r.frame.backward, aten.zeros, [length(r.frame.end, items), *shape], dtype=type_.dtype)
    return buffer


def reverse(r: Reverser, node: Node) -> None:
    if node.kind == Kind.LIST_CONSTRUCT:
        for index, item in enumerate(node.inputs):
            r.add(item, r.run(aten.select, r.buffers[id(node.output)], 0, index))
    elif node.full_name in _RULES and id(node.inputs[0]) in r.buffers:
        _RULES[node.full_name](r, node, r.buffers[id(node.inputs[0])], length(r.frame.before[node], node.inputs[0]))
    else:
        raise Undecided(f"what {node.kind} does with a list of tensors")


def _row(r: Reverser, node: Node, buffer: Value, count: Value) -> Value:
    """A negative index counts from where the end was at the time."""
    (index,) = Builder(r.frame.after[node]).add("py::mod", [node.inputs[1], count], INT, overload="int")
    row: Value = r.run(aten.select, buffer, 0, index)
    return row


def _append(r: Reverser, node: Node, buffer: Value, count: Value) -> None:
    r.add(node.inputs[1], r.run(aten.select, buffer, 0, count))


def _read(r: Reverser, node: Node, buffer: Value, count: Value) -> None:
    if gradient := r.take(node.output):
        r.run(aten.add_, _row(r, node, buffer, count), gradient)


def _replace(r: Reverser, node: Node, buffer: Value, count: Value) -> None:
    gradient = r.run(aten.clone, row := _row(r, node, buffer, count))
    r.run(aten.zero_, row)
    r.add(node.inputs[2], gradient)


def _join(r: Reverser, node: Node, buffer: Value, count: Value) -> None:
    def add_rows(rows: Tensor, gradient: Tensor, count: int, dim: int) -> None:
        dim = wrap_dim(dim, gradient.ndim)
        if gradient.ndim < rows.ndim:
            gradient = aten.reshape(gradient, [*rows.shape[1 : dim + 1], count, *rows.shape[dim + 1 :]])
        aten.add_(aten.slice(rows, 0, 0, count), aten.movedim(gradient, dim, 0))

    if gradient := r.take(node.output):
        r.run(add_rows, buffer, gradient, count, node.inputs[1])


_STORES = {"list::append": _append, "py::setitem.list": _replace}
_RULES = {**_STORES, "py::getitem.list": _read, "aten::stack": _join, "aten::cat": _join}
