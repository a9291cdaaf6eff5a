"""The two ways in which NumPy code could lose a gradient unseen: Python's floats, and iteration over an array."""

from __future__ import annotations

from opscript import types
from opscript.ir import Block, Graph, Kind, Node, Value
from opscript.ir.editing import copy_with_callees
from opscript.ir.kinds import GRAD_MODE
from opscript.jit.passes.effects import operator_of
from opscript.jit.passes.specialize.builtins import is_pythons
from opscript.types import ArrayType, Type

_REFUSAL = "a gradient cannot pass through one of Python's numbers: keep NumPy's, as with np.exp in place of math.exp"


def _speaks_numpy(graph: Graph) -> bool:
    return any(
        types.contains_ndarray(value.type) for each in graph.callees() for node in each.nodes() for value in node.inputs
    )


def refusing_floats(graph: Graph) -> Graph:
    """In torch, `float(x)` means to detach. In NumPy it means nothing, so it is refused unless it is only tested."""
    if not _speaks_numpy(graph):
        return graph
    copies = copy_with_callees(graph)
    for copy in copies:
        used = {value for block in copy.walk() for value in block.results}
        for node in copy.nodes():
            is_test = (
                node.is_operator and node.outputs and all(each.type in (types.BOOL, types.STR) for each in node.outputs)
            )
            used.update(() if is_test or node.kind == "py::print" else node.inputs)
        for node in copy.nodes():
            takes_array = node.is_operator and any(isinstance(value.type, ArrayType) for value in node.inputs)
            if takes_array and any(value in used and _holds_floats(value.type) for value in node.outputs):
                node.attributes.setdefault(GRAD_MODE, _REFUSAL)
    return copies[0]


def _holds_floats(type_: Type) -> bool:
    is_float = types.contains(type_, lambda part: part in (types.FLOAT, types.COMPLEX, types.SCALAR, types.ANY))
    return is_float and not types.contains_tensor(type_)


def with_rows_listed(graph: Graph) -> Graph:
    """Python would take an array's rows behind the back of a tape."""
    if not _speaks_numpy(graph):
        return graph
    copies = copy_with_callees(graph)
    for block in (block for copy in copies for block in copy.walk()):
        nodes, block.body = block.body, []
        for node in nodes:
            node.inputs = [
                _rows(value, block) if _iterates(node, at) else value for at, value in enumerate(node.inputs)
            ]
            block.body.append(node)
    return copies[0]


def _iterates(node: Node, position: int) -> bool:
    if not isinstance(node.inputs[position].type, ArrayType):
        return False
    if (operator := operator_of(node)) is None:
        return node.kind == Kind.FOR and position == 0
    if not is_pythons(operator):
        return False
    if position >= len(operator.schema.arguments):
        return any(types.contains_ndarray(value.type) for value in node.outputs) and operator.is_pure
    return getattr(operator.schema.arguments[position].type, "name", None) == "Iterable"


def _rows(array: Value, block: Block) -> Value:
    count = block.add("aten::size", [array, block.constant(0)], [types.INT], overload="int").output
    return block.add("numpy::operator_unpack", [array, count], [types.list_of(types.NDARRAY)]).output
