"""What a call of a graph may touch, as far as a library whose tensors are passed to it has to be told."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

from opscript.ir import Exit, Graph, Kind, Node, Value
from opscript.ir.flow import exits, merges
from opscript.ir.kinds import DIRECT_CALLS
from opscript.jit.passes.effects import operator_of, shared_inputs, takes_function, written_inputs
from opscript.jit.runtime.arguments import may_hold_tensors
from opscript.ops.core.operator import Effect, Operator
from opscript.ops.eager.frameworks import Conduct
from opscript.types import GenericType, TensorType, contains_tensor, members
from opscript.types.containers import reachable


def inlined(graph: Graph) -> Graph:
    """The graph with its calls inlined, and with a model's weights as constants."""
    if not any(node.kind in (Kind.CALL_FUNCTION, Kind.GET_ATTR) for node in graph.nodes()):
        return graph
    from opscript.jit.passes.inlining import inline_everywhere

    return inline_everywhere(graph)[0]


class Footprint:
    """The answers are the more precise if calls have been inlined, and constant conditions folded."""

    def __init__(self, graph: Graph) -> None:
        nodes = [node for callee in graph.callees() for node in callee.nodes()]
        flow = _Flow(graph)
        written, changed = flow.origins(flow.written), flow.origins(holder for holder, _ in flow.stores)
        constants = [node.output for node in nodes if node.kind == Kind.CONSTANT and may_hold_tensors(node.output.type)]
        self.constants = [value.constant for value in constants]
        self.written_constants = [value.constant for value in constants if value in written]
        self.written_inputs = [index for index, value in enumerate(graph.inputs) if value in written]
        self.changed_inputs = [index for index, value in enumerate(graph.inputs) if value in changed]  # as containers
        operators = [(node, operator) for node in nodes if (operator := operator_of(node))]
        self.result_types = graph.result_types()
        self.runs_unknown_code = any(Effect.EXTERNAL in operator.effects for _, operator in operators)
        self.conduct = Conduct(
            graph.name,
            makes_tensors=any(map(may_hold_tensors, self.result_types))
            or bool(flow.written or flow.stores)
            or self.runs_unknown_code,
            is_random=any(operator.is_random for _, operator in operators),
            is_elementwise=all(_is_elementwise(node, operator) for node, operator in operators),
        )


def _is_elementwise(node: Node, operator: Operator) -> bool:
    return (
        bool(operator.pointwise) or operator.is_view or not any(contains_tensor(value.type) for value in node.outputs)
    )


class _Flow:
    """For each value, those that it may be, hold, or be an item or a view of."""

    def __init__(self, graph: Graph) -> None:
        self._sources: dict[Value, list[Value]] = collections.defaultdict(list)
        self.written: list[Value] = []
        self.stores: list[tuple[Value, Sequence[Value]]] = []  # a container or an object, and what may be put in it
        graphs = graph.callees()
        self._results = {each: [Value(type_) for type_ in each.result_types()] for each in graphs}
        self._closures = [n.attributes["callee"] for each in graphs for n in each.nodes() if n.kind == Kind.CLOSURE]
        for each in graphs:
            self._follow(each)
        for holder, stored in self.stores:
            for alias in self.origins([holder]):
                if not isinstance(alias.type, TensorType):
                    self._sources[alias] += stored

    def origins(self, values: Iterable[Value]) -> set[Value]:
        return set(reachable(values, lambda value: self._sources[value] if may_hold_tensors(value.type) else ()))

    def _pass(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        """The two line up at their ends, since a closure has what it captured in front."""
        for target, source in zip(reversed(targets), reversed(sources)):
            self._sources[target].append(source)

    def _follow(self, graph: Graph) -> None:
        for merged, source in merges(exits(graph)):
            self._sources[merged].append(source)
        for block in graph.walk():
            if block.exit is Exit.RETURN:
                self._pass(self._results[graph], block.results)
        for node in graph.nodes():
            if node.kind == Kind.FOR:
                self._sources[node.blocks[0].parameters[0]].append(node.inputs[0])
            elif not node.blocks:
                self._step(node)

    def _step(self, node: Node) -> None:
        if node.kind in DIRECT_CALLS or node.kind == Kind.CALL_VALUE:
            is_direct = node.kind in DIRECT_CALLS
            for callee in [node.attributes["callee"]] if is_direct else self._closures:
                self._pass(callee.inputs, node.inputs if is_direct else node.inputs[1:])
                self._pass(node.outputs, self._results[callee])
            return
        if node.kind == Kind.CLOSURE:
            self._pass(node.attributes["callee"].inputs[: len(node.inputs)], node.inputs)
        for callee in self._closures if takes_function(node) else ():
            for parameter in callee.inputs:
                self._sources[parameter] += node.inputs
            for output in node.outputs:
                self._sources[output] += self._results[callee]
        for index, output in enumerate(node.outputs):
            self._sources[output] += shared_inputs(node, index)
        if node.kind == Kind.SET_ATTR:
            self.stores.append((node.inputs[0], node.inputs[1:]))
        for value in written_inputs(node):
            if _writes_to_container(node, value):
                self.stores.append((value, node.inputs))
            else:
                self.written.append(value)


def _writes_to_container(node: Node, value: Value) -> bool:
    """A list that is marked as written has its tensors written if the operator is `_foreach_add_` or the like."""
    operator = operator_of(node)
    is_container = any(isinstance(option, GenericType) for option in members(value.type))
    declared = operator.schema.arguments[node.inputs.index(value)].type if operator else value.type
    return is_container and not contains_tensor(declared)
