"""What the user gives as a pattern, and its checked form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from attrs import field, frozen

from opscript.errors import ScriptError
from opscript.ir import Graph, Kind, Value
from opscript.ir.editing import count_uses
from opscript.jit.passes.fusion.terms import is_literal, literal_key, terms_of
from opscript.jit.passes.specialize import inline
from opscript.ops.core.overloads import Overloads
from opscript.ops.core.registry import get_overloads


@frozen
class Pattern:
    """A pattern with options.

    `check` gets the type of each wildcard's value and says whether to take the match. `operator`, or its name,
    takes the match's place instead of a `prim::Composite`: it gets the wildcards and returns the pattern's results.
    """

    function: Callable[..., Any] | Graph
    check: Callable[..., bool] | None = field(default=None, kw_only=True)
    operator: Any = field(default=None, kw_only=True)


class Rule:
    def __init__(self, name: str, pattern: Pattern) -> None:
        self.name, self.check = name, pattern.check
        self.operator: Overloads | None = None
        if pattern.operator is not None:
            self.operator = get_overloads(
                pattern.operator if isinstance(pattern.operator, str) else pattern.operator.name
            )

        graph = inline(_graph_of(pattern.function))
        for node in graph.body:
            if node.blocks or "callee" in node.attributes:
                raise ScriptError(f"the pattern '{name}' must be straight-line code, with no branch or loop", node.span)
        self.wildcards = graph.inputs
        packing: set[Value] = set()
        self.results = [leaf for value in graph.outputs for leaf in _leaves(value, packing)]

        self.uses = uses = count_uses(graph)
        nodes = [node for node in graph.body if not is_literal(node) or literal_key(node.output, uses) is None]
        self.terms = [
            term
            for term in terms_of(node for node in nodes if packing.isdisjoint(node.outputs))
            if not term.is_item or uses[term.outputs[0]]
        ]
        self.producers = {value: term for term in self.terms for value in term.outputs}
        if not self.terms or any(value not in self.producers for value in self.results):
            message = f"the pattern '{name}' must compute each of its results"
            raise ScriptError(message, graph.exit_span, "leave out a result that is a parameter or a constant")
        operands = {value for term in self.terms for value in term.operands}
        if unused := [value.name for value in self.wildcards if value not in operands]:
            raise ScriptError(
                f"the pattern '{name}' never uses '{unused[0]}', so nothing can match it", graph.exit_span
            )


def _graph_of(function: Callable[..., Any] | Graph) -> Graph:
    from opscript.jit.api import script

    if isinstance(function, Graph):
        return function
    graph: Graph = function.graph if hasattr(function, "graph") else script(function, backend="interpreter").graph
    return graph


def _leaves(value: Value, packing: set[Value]) -> list[Value]:
    """The results inside the tuples that a pattern returns. The graph need not build those tuples."""
    if value.node and value.node.kind == Kind.TUPLE_CONSTRUCT:
        packing.add(value)
        return [leaf for item in value.node.inputs for leaf in _leaves(item, packing)]
    return [] if value.is_constant and value.constant is None else [value]
