"""Cutting a loop in two at the pass where its tags settle.

`total = 0.0` is a float until the loop first adds one of NumPy's scalars to it, and from then on it is such a scalar.
The second loop is spared the tests of which it is, and so can be vectorised.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Container

from attrs import evolve

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Expr, of_size
from opscript.codegen.native.passes.variables import set_by
from opscript.codegen.native.plan import Assign, Branch, Jump, Let, Loop, Scope, Step, all_steps, as_size
from opscript.codegen.native.plan.steps import scalar_roots
from opscript.types import dtypes, sizes
from opscript.types.sizes import Symbol


def settled_values(loop: Scope) -> dict[Symbol, Expr]:
    """For each int that the loop tests and that can only keep its value or get one constant: that constant."""
    steps = list(all_steps(loop.steps))
    if any(isinstance(step, Scope) or (isinstance(step, Jump) and step.label is not loop.again) for step in steps):
        return {}
    sources: dict[Symbol, list[Expr]] = {}
    for step in steps:
        for symbol, value in zip(set_by(step), scalar_roots(step)) if isinstance(step, Let | Assign) else ():
            sources.setdefault(symbol, []).append(value)
    tests = (root.args[0] for step in steps for root in scalar_roots(step) if root.op == "eq")
    carried = loop.steps[-2].values if len(loop.steps) > 1 and isinstance(loop.steps[-2], Assign) else {}
    tags = [each.data for each in tests if each.op == "variable" and each.data in carried and each.dtype.kind == "i"]
    found = {tag: _origins(tag, sources, carried) for tag in tags}
    return {tag: origins[0] for tag, origins in found.items() if len(origins) == 1 and origins[0].op == "const"}


def _origins(tag: Symbol, sources: dict[Symbol, list[Expr]], carried: Container[Symbol]) -> list[Expr]:
    """What is assigned to it, directly or through variables that last for one pass."""
    seen, pending, origins = {tag}, list(sources[tag]), dict[Expr, None]()
    while pending:
        value = pending.pop()
        if value.op != "variable" or value.data not in sources or (value.data != tag and value.data in carried):
            origins[value] = None
        elif value.data not in seen:
            seen.add(value.data)
            pending += sources[value.data]
    return list(origins)


def cut_where_settled(loop: Scope, twin: Scope, settled: dict[Symbol, Expr]) -> list[Step]:
    """`twin` is a copy of the loop."""
    assert loop.counter is not None
    index, trips = loop.counter
    done, later = Symbol(f"{index.name}.done"), Symbol(f"{index.name}.later")
    tests = (expressions.variable(tag, dtypes.INT64) == value for tag, value in settled.items())
    leave = Branch(functools.reduce(operator.and_, tests), [Jump(loop.end)], [])
    first = evolve(loop, steps=[leave, Assign({done: of_size(as_size(index) + 1)}), *loop.steps])
    start = Assign({index: of_size(as_size(done) + as_size(later)), **settled})
    second = evolve(twin, steps=[start, *twin.steps], counter=Loop(later, sizes.maximum(trips - as_size(done), 0)))
    return [Assign({done: of_size(0)}), first, second]
