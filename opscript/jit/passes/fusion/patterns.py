"""What the user gives as a pattern, and its checked form."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from attrs import field, frozen

from opscript.errors import ScriptError
from opscript.ir import Graph, Kind, Node, Value
from opscript.jit import frontend
from opscript.jit.passes.fusion.literals import Literals, is_literal
from opscript.jit.passes.fusion.terms import Term, Terms, use_results_of_writes
from opscript.jit.passes.specialize import inline
from opscript.ops.core.overloads import Overloads
from opscript.ops.core.registry import get_overloads

Function: TypeAlias = Callable[..., object] | Graph


@frozen
class Pattern:
    """A pattern with options.

    `check` gets the type of each wildcard's value and says whether to take the match. `where` does the same,
    but gets the value itself where that is a constant. `operator`, or its name, takes the match's place instead of
    a `prim::Composite`: it gets the wildcards and returns the pattern's results. So does a scriptable function.
    """

    function: Function
    check: Callable[..., bool] | None = field(default=None, kw_only=True)
    where: Callable[..., bool] | None = field(default=None, kw_only=True)
    operator: str | Function | None = field(default=None, kw_only=True)


def rules_for(name: str, pattern: Pattern | Function) -> list[Rule]:
    """The pattern in its canonical form, and then as it is written, if that differs."""
    pattern = pattern if isinstance(pattern, Pattern) else Pattern(pattern)
    graph = inline(_graph_of(pattern.function))
    for node in graph.body:
        if node.blocks or "callee" in node.attributes:
            raise ScriptError(f"the pattern '{name}' must be straight-line code, with no branch or loop", node.span)
    use_results_of_writes(graph)
    replacement = None if pattern.operator is None else _replacement(pattern.operator)
    written, canonical = (Rule(name, pattern, graph, replacement, respell) for respell in (False, True))
    return [canonical, written] if any(term.call is not term.node for term in canonical.terms) else [written]


class Rule:
    def __init__(
        self, name: str, pattern: Pattern, graph: Graph, replacement: Overloads | Graph | None, respell: bool
    ) -> None:
        self.name, self.check, self.where, self.replacement = name, pattern.check, pattern.where, replacement
        self.wildcards, self.literals = graph.inputs, Literals(graph)
        packing: set[Value] = set()
        self.results = [leaf for value in graph.outputs for leaf in result_leaves(value, packing)]

        terms = Terms(graph, self.literals, respell)
        self.terms: list[Term] = []
        covered: set[Node] = set()
        for node in reversed(graph.body):
            if (
                node in covered
                or not packing.isdisjoint(node.outputs)
                or (is_literal(node) and node.output in self.literals)
            ):
                continue
            chosen = self._choose(terms.of_node[node])
            covered.update(*(term.nodes for term in chosen))
            self.terms[:0] = chosen
        self.producers = {value: term for term in self.terms for value in term.outputs}
        if not self.terms or any(value not in self.producers for value in self.results):
            message = f"the pattern '{name}' must compute each of its results"
            raise ScriptError(message, graph.exit_span, "leave out a result that is a parameter or a constant")
        operands = {value for term in self.terms for value in term.operands}
        if unused := [value.name for value in self.wildcards if value not in operands]:
            raise ScriptError(
                f"the pattern '{name}' never uses '{unused[0]}', so nothing can match it", graph.exit_span
            )

    def _choose(self, terms: list[Term]) -> list[Term]:
        """A node's items that are used, or else its last spelling that loses nothing of the pattern."""
        if terms and terms[0].is_item:
            return [term for term in terms if self.literals.uses[term.outputs[0]]]
        return [term for term in terms if self._loses_nothing(term)][-1:]

    def _loses_nothing(self, term: Term) -> bool:
        made = {value for node in term.nodes for value in node.outputs}
        read = [value for node in term.nodes for value in node.inputs]
        needed = {value for value in read if value not in made and value not in self.literals}
        needed.update(value for value in made if self.literals.uses[value] > read.count(value))
        return needed <= {*term.operands, *term.outputs}


def _replacement(given: str | Function) -> Overloads | Graph:
    if isinstance(given, str | Overloads) or hasattr(given, "__opscript_overloads__"):
        return overloads_of(given)
    return inline(_graph_of(given))


def overloads_of(operator: object) -> Overloads:
    """An operator, given as a user names one: "aten::relu", `opscript.relu`, or what `opscript.op` returned."""
    found = (
        get_overloads(operator) if isinstance(operator, str) else getattr(operator, "__opscript_overloads__", operator)
    )
    if not isinstance(found, Overloads):
        raise TypeError(f"expected an operator or its name, not a {type(operator).__name__}")
    return found


def _graph_of(function: Function) -> Graph:
    if isinstance(function, Graph):
        return function
    graph: Graph | None = getattr(function, "graph", None)
    return graph or frontend.compile_python_function(function)[0]


def result_leaves(value: Value, packing: set[Value]) -> list[Value]:
    """The results inside the tuples that a pattern returns. The graph need not build those tuples."""
    if value.node and value.node.kind == Kind.TUPLE_CONSTRUCT:
        packing.add(value)
        return [leaf for item in value.node.inputs for leaf in result_leaves(item, packing)]
    return [] if value.is_constant and value.constant is None else [value]
