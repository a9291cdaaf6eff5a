"""The script's own loops: choosing, from the outside in, which become nests and which lose their checks."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence

from opscript.codegen.native import expressions
from opscript.codegen.native.expressions import Expr, of_size
from opscript.codegen.native.passes import speculation
from opscript.codegen.native.passes.flattening import Attempt, Flattener, StaysALoop
from opscript.codegen.native.passes.hoisting import Hoister
from opscript.codegen.native.passes.nesting import nest_loop, without_dead_stores
from opscript.codegen.native.passes.promotion import with_elements_promoted
from opscript.codegen.native.passes.ranges import Ranges, as_test
from opscript.codegen.native.passes.recurrences import shorten_recurrences
from opscript.codegen.native.passes.settling import cut_where_settled, settled_values
from opscript.codegen.native.passes.variables import outliving_variables, remove_unread_variables, set_by, written_by
from opscript.codegen.native.plan import (
    Branch,
    Compute,
    Fold,
    Nest,
    Plan,
    Scope,
    Step,
    all_steps,
    as_size,
    bodies,
    stride_along,
)
from opscript.types import sizes
from opscript.types.sizes import Size

_MAX_STEPS = 400  # in a loop that is to have two versions
_WORTH_A_NEST = 4096  # instructions
_WORTH_A_GATHER = 16  # other instructions, for each


def improve_loops(plan: Plan, may_guard: bool) -> None:
    def may_assume(premise: Size) -> bool:
        return may_guard and sizes.symbols(premise) <= plan.inputs and plan.example(premise) >= 0

    # What the arguments settle becomes a guard of the whole plan, and so needs no second version of any loop.
    hoister, ranges = Hoister(follows_example=True), Ranges(plan.formulas, may_assume)
    plan.steps = hoister.steps(plan.steps, ranges)
    for storage, (shape, strides) in hoister.shapes.items():
        storage.shape, storage.strides = shape, strides
    remove_unread_variables(plan)
    improver = _Improver(plan)
    plan.steps = improver.steps(plan.steps, ranges)
    plan.guards += _tests([*hoister.premises, *improver.premises])


class _Improver:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.outliving = plan, outliving_variables(plan)
        self.premises: list[Size] = []

    def steps(self, steps: Sequence[Step], ranges: Ranges) -> list[Step]:
        return [improved for step in steps for improved in self._step(step, ranges)]

    def _step(self, step: Step, ranges: Ranges) -> list[Step]:
        if isinstance(step, Scope) and step.counter and sum(1 for _ in all_steps(step.steps)) <= _MAX_STEPS:
            fast, premises = self._hoisted(step)
            improved = self._loop(fast, ranges.knowing(premises))
            return [Branch(_conjunction(_tests(premises)), improved, [step])] if premises else improved
        for body in bodies(step):
            body[:] = self.steps(body, ranges)
        return [step]

    def _hoisted(self, loop: Scope) -> tuple[Scope, list[Size]]:
        """A loop of single elements without the checks that can be tested just ahead of it, and those tests."""
        if not _is_scalar(loop):
            return loop, []
        plan, changing = self.plan, {symbol for step in all_steps([loop]) for symbol in set_by(step)}

        def may_assume(premise: Size) -> bool:
            symbols = sizes.symbols(premise)
            return symbols.isdisjoint(changing) and (not symbols <= plan.inputs or plan.example(premise) >= 0)

        hoister = Hoister(follows_example=False)
        (fast,) = hoister.steps([loop], Ranges(plan.formulas, may_assume))
        assert isinstance(fast, Scope)
        return fast, list(hoister.premises)

    def _loop(self, loop: Scope, ranges: Ranges) -> list[Step]:
        assert loop.counter is not None
        try:
            return self._as_nests(loop, ranges)
        except StaysALoop:
            loop.steps = self.steps(loop.steps, ranges.inside(loop.counter))
            shorten_recurrences(loop.counter, loop.steps)
        if not _is_scalar(loop) or not (settled := settled_values(loop)):
            return with_elements_promoted(loop, ranges)
        (twin,) = Hoister(follows_example=False).steps([loop], Ranges({}, lambda _: False))
        assert isinstance(twin, Scope)
        return cut_where_settled(loop, twin, settled)

    def _as_nests(self, loop: Scope, ranges: Ranges) -> list[Step]:
        if self.outliving[loop.end]:
            raise StaysALoop
        steps = list(all_steps([loop]))
        indices = {step.counter.index for step in steps if isinstance(step, Scope) and step.counter}
        attempt = Attempt(self.plan.example, self.outliving, indices, {s for step in steps for s in written_by(step)})
        whole = Flattener(attempt, ranges, {}, nest_loop)
        nest_loop(whole, loop)
        made = without_dead_stores(whole.made)
        own = {symbol for step in steps for symbol in set_by(step)}
        if any(not own.isdisjoint(nest.free_symbols()) for nest in made.nests):
            raise StaysALoop
        if attempt.is_speculative:
            made.nests[:] = [speculation.made_safe(nest, attempt, ranges) for nest in made.nests]
        if not self._are_worthwhile(made.nests):
            raise StaysALoop
        made.nests[:] = map(_with_varying_states, made.nests)
        found = speculation.as_steps(made, loop, attempt, ranges)
        self.premises += attempt.premises
        return found

    def _are_worthwhile(self, nests: Sequence[Nest]) -> bool:
        """Otherwise LLVM does as well with the loop, and with less ado."""
        if not all(nest.loops and not (_mostly_gathers(nest) or _searches_rows(nest)) for nest in nests):
            return False
        counts = (sizes.product(loop.extent for loop in (*nest.loops, *nest.inner)) for nest in nests)
        work = sum(expressions.cost(nest.roots) * self.plan.example(count) for nest, count in zip(nests, counts))
        return work >= _WORTH_A_NEST


def _is_scalar(loop: Scope) -> bool:
    nests = (nest for step in all_steps(loop.steps) if isinstance(step, Compute) for nest in step.nests)
    return not any(nest.loops or nest.inner for nest in nests)


def _mostly_gathers(nest: Nest) -> bool:
    last = nest.loops[-1].index
    gathers = [load for load in nest.loads() if load.args and last in load.args[0].symbols]
    rest = expressions.walk(nest.roots, lambda each: each.op != "load")
    return sum(map(expressions.own_cost, rest)) < len(gathers) * _WORTH_A_GATHER


def _searches_rows(nest: Nest) -> bool:
    """Whether each lane would walk a row of its own, and wait for the last to stop."""
    if not isinstance(nest, Fold) or not nest.stops:
        return False
    walking = [load for load in nest.loads() if nest.inner[0].index in load.symbols]
    return any(load.args or stride_along(load.data.address, nest.loops[-1].index) not in (0, 1) for load in walking)


def _with_varying_states(nest: Nest) -> Nest:
    """A state differs at every index, which a schedule reads from its symbols."""
    if not isinstance(nest, Fold):
        return nest
    where = of_size(sum(as_size(loop.index) for loop in (*nest.loops, *nest.inner)))
    states = [expr for expr in nest.parts() if expr.op == "carried"]
    varying = {each: Expr(each.op, each.dtype, where, data=each.data) for each in states}
    return nest.with_roots(expressions.replace(nest.roots, varying))


def _tests(premises: Iterable[Size]) -> list[Expr]:
    """Of premises that differ only in their constants, the strictest stands for all."""
    strictest: dict[Size, int] = {}
    for premise in premises:
        fixed = sizes.terms(premise).get((), 0)
        strictest[premise - fixed] = min(fixed, strictest.get(premise - fixed, fixed))
    return [as_test(rest + fixed) for rest, fixed in strictest.items()]


def _conjunction(tests: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.and_, tests)
