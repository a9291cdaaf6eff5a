"""Giving results the layouts that their operators declare, wherever that could be seen."""

from __future__ import annotations

from collections.abc import Sequence

from opscript.codegen.native.lower import views
from opscript.codegen.native.lower.recorder import Recorder
from opscript.codegen.native.lower.views import View
from opscript.ir import Block, Graph, Kind, Node, Value
from opscript.ops.core.layouts import Geometry, Layout, of_result
from opscript.ops.core.memory import Order
from opscript.ops.core.operator import Operator, Trait
from opscript.ops.core.registry import find_overloads
from opscript.types import contains_tensor, sizes

LAID_OUT = "aten::_laid_out"  # (a composite's result, its layout, the layout's operands...)


def order_of(r: Recorder, layout: Layout, shape: Sequence[sizes.Size], operands: Sequence[object]) -> Order:
    """The order for the call in hand. Sizes that vary are 2 or more, so dense operands give every call the same."""

    def example(value: object) -> object:
        if isinstance(value, View):
            return Geometry(r.examples_of(value.shape), r.examples_of(value.strides), value.dtype)
        if isinstance(value, list):
            return list(map(example, value))
        return r.example(value) if isinstance(value, sizes.Sym) else value

    return layout.rule(r.examples_of(shape), *map(example, operands))


def laid_out(r: Recorder, x: View, layout: Layout | None, operands: Sequence[object]) -> View:
    """A copy is only a formula, which its readers take. It reaches memory where the layout is really needed."""
    if layout is None or len(x.shape) < 2:
        return x
    order = order_of(r, layout, x.shape, operands)
    return x if views.is_contiguous(views.permute(x, order)) else r.copy(x, order)


def follow(
    r: Recorder, operator: Operator, made: View | Sequence[View], arguments: Sequence[object], observed: Sequence[bool]
) -> View | list[View]:
    """What a primitive's rule has made, with each observed result laid out."""
    results = [made] if isinstance(made, View) else list(made)
    for position, is_observed in enumerate(observed):
        if is_observed and (layout := of_result(operator.layout, position)):
            results[position] = laid_out(r, results[position], layout, layout.select(arguments))
    return results[0] if isinstance(made, View) else results


def observed_values(graph: Graph) -> set[Value]:
    """The values whose layout may reach the caller, make `view` fail, or decide whether a write arrives."""
    operators = {node: _operator(node) for node in graph.nodes()}
    has_writes = any(
        operator and any(contains_tensor(node.inputs[write.argument].type) for write in operator.writes)
        for node, operator in operators.items()
    )
    observed: set[Value] = set()

    def seen_by(node: Node) -> Sequence[Value]:
        operator, is_observed = operators[node], not observed.isdisjoint(node.outputs)
        if operator is None:
            return node.inputs if is_observed or node.kind != Kind.LIST_CONSTRUCT else ()
        if node.kind == LAID_OUT:
            return node.inputs[2:] if is_observed else ()
        if operator.is_view and operator.is_primitive:
            may_fail, may_copy = Trait.MAY_FAIL in operator.traits, Trait.MAY_COPY in operator.traits
            return node.inputs if is_observed or may_fail or (may_copy and has_writes) else ()
        if operator.is_primitive or operator.pointwise:
            layouts = [of_result(operator.layout, at) for at, value in enumerate(node.outputs) if value in observed]
            return [value for layout in layouts if layout for value in layout.select(node.inputs)]
        return node.inputs if operator.address or operator.may_alias or operator.writes else ()

    def visit(block: Block) -> None:
        observed.update(block.results)
        for node in reversed(block.body):
            for inner in node.blocks:
                visit(inner)
            observed.update(seen_by(node))

    visit(graph)
    return observed


def _operator(node: Node) -> Operator | None:
    overloads = find_overloads(node.kind) if node.is_operator else None
    operators = overloads.operators if overloads else ()
    return next((each for each in operators if each.overload_name == node.overload), None)
