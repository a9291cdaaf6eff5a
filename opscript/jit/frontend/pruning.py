"""Drop what the front end emits in case it is needed: merged and carried variables, cells, constants."""

from __future__ import annotations

from opscript.ir import Graph, Kind, Node, Value
from opscript.ir.dead_code import remove_dead_code
from opscript.ir.kinds import INERT


def prune(graph: Graph) -> None:
    remove_dead_code(graph, _is_optional, stored_into=_cell_of)


def _is_optional(node: Node) -> bool:
    return node.kind in INERT or (node.kind in ("py::load", "py::store") and _is_mirror(_cell_of(node)))


def _cell_of(access: Node) -> Value:
    return access.inputs[0]


def _is_mirror(cell: Value) -> bool:
    """Whether a cell starts out with a value, as those do that only keep a copy for an exception handler."""
    return cell.node is not None and cell.node.kind == Kind.LIST_CONSTRUCT and bool(cell.node.inputs)
