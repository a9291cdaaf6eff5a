"""What a node writes, what its outputs share with its inputs, and whether it does anything else.

Every pass asks here. The answers come from the facts that node kinds and operators declare.
"""

from __future__ import annotations

from collections.abc import Callable

from opscript.ir import Exit, Graph, Kind, Node, Value
from opscript.ir.editing import escaping_blocks
from opscript.ir.kinds import DIRECT_CALLS
from opscript.ops.core.declare import out_of_place_twin
from opscript.ops.core.operator import Effect, Operator
from opscript.ops.core.registry import find_operator
from opscript.types import NONE, GenericType, TensorType, contains_tensor, without


def operator_of(node: Node) -> Operator | None:
    """None for a structural node, and for an operator that is missing, which fails when it is reached."""
    if not node.is_operator:
        return None
    try:
        return find_operator(node.kind, node.overload)
    except AttributeError:
        return None


def is_off(flag: object) -> bool:
    """Whether this value of its flag rules a conditional write out."""
    return flag is None or flag is False


def _is_constantly_off(flag: Value) -> bool:
    return flag.is_constant and is_off(flag.constant)


def written_inputs(node: Node, is_known_off: Callable[[Value], bool] = _is_constantly_off) -> list[Value]:
    """The inputs that an operator may write to. A batch norm whose `training` is known to be off writes none."""
    if (operator := operator_of(node)) is None:
        return []
    writes = (
        each for each in operator.writes if each.condition is None or not is_known_off(node.inputs[each.condition])
    )
    return [node.inputs[write.argument] for write in writes]


def writes_tensors(operator: Operator) -> bool:
    """Whether any call of it may change a tensor."""
    written = (operator.schema.arguments[write.argument].type for write in operator.writes)
    return Effect.EXTERNAL in operator.effects or any(map(contains_tensor, written))


def may_write_tensors(graph: Graph) -> bool:
    """Whether anything in the graph, or in its callees, may change a tensor."""
    nodes = {node.full_name: node for callee in graph.callees() for node in callee.nodes()}
    return Kind.CALL_VALUE in nodes or any(map(writes_tensors, filter(None, map(operator_of, nodes.values()))))


def shared_inputs(node: Node, output: int) -> list[Value]:
    """The inputs that an output of a node without blocks may be, hold, be an item of, or be a view of."""
    operator = operator_of(node)
    if operator is None or Effect.ALIASES in operator.effects or output >= len(operator.schema.returns):
        return node.inputs
    if aliases := operator.aliases[output]:
        return [node.inputs[alias.argument] for alias in aliases]
    # Alias notes speak only of tensors. Any other result may be, or hold, an item of a container.
    return [] if isinstance(without(operator.schema.returns[output].type, NONE), TensorType) else node.inputs


def takes_function(node: Node) -> bool:
    """Whether it is an operator that may call one of its inputs on what the others hold, as `map` does."""
    return node.is_operator and any(
        isinstance(each.type, GenericType) and each.type.name == "Callable" for each in node.inputs
    )


def returns_first_input(node: Node) -> bool:
    """Whether it writes to its first input, and its one output is that very object."""
    operator = operator_of(node)
    return operator is not None and operator.is_in_place


def out_of_place(node: Node) -> Operator | None:
    operator = operator_of(node)
    return operator and out_of_place_twin(operator)


class Effects:
    """Answers about callees are remembered, so those must not gain or lose effects meanwhile."""

    def __init__(self) -> None:
        self._of_graph: dict[Graph, bool] = {}

    def __call__(self, node: Node) -> bool:
        """Whether the node may write, draw random numbers, run unknown code, or leave by an exit."""
        if not node.blocks:
            return self._acts(node)
        blocks = [block for outer in node.blocks for block in outer.walk()]
        leaves = any(escaping_blocks(node)) or any(block.exit is Exit.RAISE for block in blocks)
        return leaves or any(self._acts(inner) for block in blocks for inner in block.body)

    def _acts(self, node: Node) -> bool:
        if node.kind not in DIRECT_CALLS:
            return acts_itself(node)
        if (callee := node.attributes["callee"]) not in self._of_graph:
            blocks = [block for graph in callee.callees() for block in graph.walk()]
            self._of_graph[callee] = any(b.exit is Exit.RAISE or any(map(acts_itself, b.body)) for b in blocks)
        return self._of_graph[callee]


def acts_itself(node: Node) -> bool:
    """Whether it may write, draw random numbers or run unknown code, leaving its blocks and its callee aside."""
    if not node.is_operator:
        return node.form.acts
    if (operator := operator_of(node)) is None:
        return True
    return not operator.is_pure and bool(operator.effects & (Effect.RANDOM | Effect.EXTERNAL) or written_inputs(node))
