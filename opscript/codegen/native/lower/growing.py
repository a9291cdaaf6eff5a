"""A tensor that a loop extends with `cat`, such as a KV cache. It is stored with room to spare, and grows in place.

The old tensor and the new one then share memory, and their rows have gaps, so this is only for those that the loop
just reads. What leaves the loop is a dense copy.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opscript.codegen.native.expressions import of_size
from opscript.codegen.native.lower import layouts, views
from opscript.codegen.native.lower.lowering import Lowering
from opscript.codegen.native.lower.tensors import Result, join_into
from opscript.codegen.native.lower.views import View
from opscript.codegen.native.plan import Assign, Branch, Move, Storage, dense_strides
from opscript.ir import Exit, Kind, Node, Value
from opscript.ir.editing import escaping_blocks
from opscript.ops.core.layouts import CONCATENATED
from opscript.ops.core.registry import maker_of
from opscript.ops.core.shapes import wrap_dim
from opscript.types import TensorType, sizes
from opscript.types.sizes import Size

_LEAST_ROOM = 16


class Growth(NamedTuple):
    cat: Node  # its first part is what the loop carries, and the next pass gets its result
    dim: int


def growths(loop: Node, users: Mapping[Value, Sequence[Node | None]]) -> dict[Value, Growth]:
    """By the parameters of the loop's body."""
    (body,), is_counted = loop.blocks, loop.kind == Kind.FOR
    exits = (Exit.CONTINUE, Exit.BREAK) if is_counted else (Exit.CONTINUE,)
    leaving = [body, *(block for node in body.body for block in escaping_blocks(node))]
    endings = [block for block in leaving if block.exit in exits]
    returned = {value for block in leaving if block.exit is Exit.RETURN for value in block.results}
    found = {}
    for position, carried in enumerate(body.parameters[is_counted:]):
        sent = {block.results[position] for block in endings} - {carried}
        if len(sent) == 1 and (growth := _growth(carried, longer := sent.pop())):
            if all(each not in returned and _is_only_read(each, users, may_travel=True) for each in (carried, longer)):
                found[carried] = growth
    return found


def _growth(old: Value, new: Value) -> Growth | None:
    if new.node is None or new.node.kind != "aten::cat":
        return None
    (parts, dim), before, after = new.node.inputs, old.type, new.type
    is_listed = parts.node and parts.node.kind == Kind.LIST_CONSTRUCT and parts.node.inputs[:1] == [old]
    if not (is_listed and dim.is_constant):
        return None
    if not (isinstance(before, TensorType) and isinstance(after, TensorType) and before.shape and after.shape):
        return None
    changed = [at for at, (one, other) in enumerate(zip(before.shape, after.shape)) if one != other]
    is_alike = before.dtype == after.dtype and len(before.shape) == len(after.shape)
    return Growth(new.node, changed[0]) if is_alike and changed == [wrap_dim(dim.constant, len(after.shape))] else None


def _is_only_read(value: Value, users: Mapping[Value, Sequence[Node | None]], may_travel: bool = False) -> bool:
    """Through its views too. If it `may_travel` to another block, it arrives there as a copy."""

    def only_reads(user: Node | None) -> bool:
        if user is None or user.blocks:
            return may_travel
        if user.kind == Kind.LIST_CONSTRUCT:
            return all(each and each.kind in ("aten::cat", "aten::stack") for each in users[user.output])
        if user.kind == layouts.LAID_OUT:
            return user.inputs[0] is not value or _is_only_read(user.output, users)
        operator = maker_of(user.outputs[0]) if user.outputs else None
        if operator is None or not (operator.is_primitive or operator.pointwise):
            return user.kind in ("aten::size", "aten::item")
        if any(user.inputs[write.argument] is value for write in operator.writes):
            return False
        is_aliased = operator.may_alias and user.inputs[0] is value
        return not is_aliased or all(_is_only_read(output, users) for output in user.outputs)

    return all(map(only_reads, users[value]))


def append(r: Lowering, merges: layouts.Merges, growth: Growth) -> tuple[View, Storage]:
    """The longer tensor, and a storage with no memory that stands for the one that Python would make."""
    parts, result = r.argument(growth.cat.inputs[0]), r.result_of(growth.cat.output.type)
    old, dim = parts[0], growth.dim
    with r.nested() as steps:
        _enlarge(r, old, dim, result, merges.order(old.storage))
    r.add(Branch(of_size(result.shape[dim]) > of_size(old.storage.shape[dim]), steps, []))
    longer = View(old.storage, result.shape)
    join_into(r, longer, parts[1:], dim, old.shape[dim])
    order = layouts.order_of(r, CONCATENATED, result.shape, [parts])
    r.aliasing.born(stand_in := Storage(result.dtype, result.shape, dense_strides(result.shape, order)))
    return longer, stand_in


def _enlarge(r: Lowering, old: View, dim: int, needed: Result, order: Sequence[int]) -> None:
    length: Size = needed.shape[dim]
    room = length + length // 2 + _LEAST_ROOM
    larger = r.allocate(old.dtype, [room if at == dim else size for at, size in enumerate(old.shape)], order)
    r.fill(views.narrow(larger, dim, 0, old.shape[dim]), functools.partial(r.read, old))
    capacity = sizes.as_symbol(old.storage.shape[dim])
    assert capacity is not None
    r.add(Move(old.storage, larger.storage))
    r.add(Assign({capacity: of_size(room)}))
