"""Giving results the layouts that their operators declare, wherever that could be seen."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from opscript.codegen.native.expressions import Expr, Unsupported, of_size
from opscript.codegen.native.lower import views
from opscript.codegen.native.lower.recorder import Recorder
from opscript.codegen.native.lower.views import View
from opscript.codegen.native.plan import Storage, dense_strides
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


def same_order(r: Recorder, argument: View) -> Iterator[Expr]:
    """Guards that an argument whose strides vary from call to call has its dimensions in this call's order."""
    of_shape = set().union(*map(sizes.symbols, argument.shape))
    steps = [sizes.maximum(step, -step) for step in argument.strides if step != 0]
    for inner, outer in itertools.pairwise(sorted(steps, key=r.example)):
        if not sizes.symbols(inner) | sizes.symbols(outer) <= of_shape:
            yield of_size(inner) <= of_size(outer)


def laid_out(r: Recorder, x: View, layout: Layout | None, operands: Sequence[object]) -> View:
    """A copy is only a formula, which its readers take. It reaches memory where the layout is really needed."""
    if layout is None or len(x.shape) < 2:
        return x
    order = order_of(r, layout, x.shape, operands)
    if views.is_contiguous(views.permute(x, order)):
        return x
    source = r.as_computed(x)
    r.add_twin(copy := r.copy(source, order), source)
    return copy


def read_freely(r: Recorder, operator: Operator, arguments: Sequence[object]) -> list[object]:
    """The arguments for an operator's rule. Those that it only reads need not have their declared layouts."""

    def free(argument: object) -> object:
        if isinstance(argument, list):
            return list(map(free, argument))
        return r.as_computed(argument) if isinstance(argument, View) else argument

    return [each if at == 0 and operator.may_alias else free(each) for at, each in enumerate(arguments)]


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
    has_writes = any(map(_writes_tensors, operators))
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


class PathsDisagree(Exception):
    """A merged tensor took a layout that another of its paths does not have. Lower the graph again."""


class Merges:
    """The layouts of the tensors that several paths give: that of the paths if they agree, or else contiguous."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._mixed: set[Value] = set()
        self._values: dict[Storage, Value] = {}
        self._orders: dict[Storage, list[int]] = {}

    def add(self, storage: Storage, value: Value) -> None:
        self._values[storage] = value

    def order(self, storage: Storage, sent: list[int] | None = None) -> list[int]:
        """The order to store it in. The first path to send it a tensor decides, before anything has read it."""
        value, row_major = self._values[storage], list(range(len(storage.shape)))
        if storage not in self._orders:
            self._orders[storage] = row_major if sent is None or value in self._mixed else sent
            storage.strides = dense_strides(storage.shape, self._orders[storage])
        order = self._orders[storage]
        if sent is not None and sent != order:
            if self._may_redirect_a_write():
                raise Unsupported("its paths lay a tensor out differently, which may decide whether a write arrives")
            if order != row_major:
                self._mixed.add(value)
                raise PathsDisagree
        return order

    def _may_redirect_a_write(self) -> bool:
        nodes = list(self._graph.nodes())
        viewing = (operator for operator in map(_operator, nodes) if operator and operator.is_view)
        return any(Trait.MAY_COPY in view.traits for view in viewing) and any(map(_writes_tensors, nodes))


def _writes_tensors(node: Node) -> bool:
    operator = _operator(node)
    return bool(operator and any(contains_tensor(node.inputs[write.argument].type) for write in operator.writes))


def _operator(node: Node) -> Operator | None:
    overloads = find_overloads(node.kind) if node.is_operator else None
    operators = overloads.operators if overloads else ()
    return next((each for each in operators if each.overload_name == node.overload), None)
