"""Lowering a whole graph to a plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opscript.codegen.native import expressions, signature
from opscript.codegen.native.costs import Costs
from opscript.codegen.native.expressions import Expr, Refused, Unsupported, of_size
from opscript.codegen.native.lower import layouts
from opscript.codegen.native.lower.complex_tensors import storing_parts
from opscript.codegen.native.lower.control import Control
from opscript.codegen.native.lower.lists import BorrowedItems
from opscript.codegen.native.passes.checks import place_checks
from opscript.codegen.native.plan import (
    Cause,
    Check,
    Failure,
    Plan,
)
from opscript.ir import Graph, Value
from opscript.types import dtypes
from opscript.types.sizes import Size, Symbol


def lower_graph(
    graph: Graph,
    leaves: Sequence[signature.Leaf],
    formulas: Mapping[Value, Size],
    guards: Sequence[tuple[str, Size]],
    pinned: Mapping[Value, float],
    examples: Mapping[Symbol, int],
    costs: Costs,
    shares_results: bool,
) -> Plan:
    """Raises `Refused`, naming the node that has to stay in Python."""
    merges, may_grow = layouts.Merges(graph), True
    while True:
        r = Control(graph, formulas, examples, costs, merges, may_grow)
        try:
            return _lower(r, graph, leaves, guards, pinned, shares_results)
        except layouts.PathsDisagree:
            continue
        except Refused:
            if not r.growths:
                raise
            may_grow = False  # the gaps may be what was in the way, as for `view(-1)`


def _lower(
    r: Control,
    graph: Graph,
    leaves: Sequence[signature.Leaf],
    guards: Sequence[tuple[str, Size]],
    pinned: Mapping[Value, float],
    shares_results: bool,
) -> Plan:
    arguments = [r.receive(value, leaf) for value, leaf in zip(graph.inputs, leaves)]
    r.guards += [expressions.binary(relation, of_size(size), 0) for relation, size in guards]
    r.guards += [_is_same(r.values[value], number) for value, number in pinned.items()]
    r.inputs = frozenset(r.bound)
    try:
        r.check_fits(*(size for _, size in guards))
        r.lower_block(graph, {})
        r.aliasing.verify()
        for value in graph.inputs:
            if isinstance(items := r.values[value], BorrowedItems):
                items.verify()
        # Only now is it known what a loop's later passes bring to a return.
        for steps, results, place in r.returns if shares_results else ():
            failure = Failure(Cause.ASSUMPTION, "two of its results share memory", place)
            steps[-1:-1] = (Check(condition, failure) for condition in r.aliasing.apart(results))
    except Unsupported as error:
        raise Refused(None, str(error)) from None
    plan = Plan(r.steps, arguments, r.guards, r.example, r.inputs, r.int_formulas())
    for compute in plan.computes():
        compute.nests = [each for nest in compute.nests for each in storing_parts(nest)]
    place_checks(plan, r.capture)
    return plan


def _is_same(value: Expr, number: float) -> Expr:
    wanted = expressions.constant(number, value.dtype)
    if value.dtype.kind != "f":
        return value == wanted
    return Expr("bitcast", dtypes.INT64, value) == Expr("bitcast", dtypes.INT64, wanted)
